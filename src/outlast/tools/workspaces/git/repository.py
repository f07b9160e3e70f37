"""Running git outside the sandbox, without the repository's hooks and configuration.

A model may have written any repository, in an earlier conversation or through an included file.
So git gets a temporary common directory, which links to the objects and refs but has no hooks, and
a configuration of plain values. No key that names a program, present or future, reaches it.
All functions block.
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.system.settings import get_projects_directory
from outlast.tools.workspaces.access_rules import Access
from outlast.tools.workspaces.files.operations import FileOperations

_TIMEOUT_SECONDS = 120
_SCRATCH_PREFIX = "outlast-git-"
_MAX_SCRATCH_AGE_SECONDS = 3600  # longer than the timeouts of all commands in one call
_LINKED_NAMES = ("objects", "refs", "packed-refs", "reftable", "logs", "info", "shallow")
_COPIED_KEY = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|filemode|symlinks|ignorecase"
    r"|precomposeunicode|excludesfile|attributesfile|sharedrepository|logallrefupdates)"
)
_FORMAT_EXTENSIONS = ("objectformat", "compatobjectformat", "refstorage")
_FILTER_KEY = re.compile(r"filter\.(.+)\.(clean|process|required)")
_INHERITED_VARIABLE = re.compile(
    r"HOME|XDG_CONFIG_HOME|TZ|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|GIT_CONFIG_(GLOBAL|(NO)?SYSTEM)"
)
_DEFAULT_SETTINGS = {
    "user.name": "Outlast",
    "user.email": "outlast@localhost",
    "core.quotepath": "false",
}
_UNFINISHED_OPERATIONS = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


@dataclass(frozen=True, slots=True)
class Repository:
    work_tree: Path
    git_directory: Path
    common_directory: Path
    """Differs from `git_directory` in a linked work tree."""


def find_repository(files: FileOperations, start: Path) -> Repository:
    """Return the user's repository that contains `start`, which may also contain the workspace."""
    work_tree = next((p for p in (start, *start.parents) if os.path.lexists(p / ".git")), None)
    if work_tree is None or _is_unrelated_ancestor(work_tree, files.root):
        raise ToolError(
            "That path is in no repository of the user's. In one that you create with `git init`, "
            "git commands work."
        )
    marker = work_tree / ".git"
    git_directory = common_directory = marker.resolve()
    if marker.is_file():
        git_directory = common_directory = _read_path_file(marker)
    if (git_directory / "commondir").is_file():
        common_directory = _read_path_file(git_directory / "commondir")
    for path in (marker, git_directory, common_directory):
        if files.access_rules.get_access(path) is Access.WRITE:
            raise ToolError(
                "That repository is not the user's: you created it, and can write to it. "
                "Use git through run_command."
            )
    if git_directory != common_directory and git_directory.parent.parent != common_directory:
        raise ToolError(f"{git_directory} is not a work tree of {common_directory}.")
    if not work_tree.is_relative_to(files.root) and marker.stat().st_uid != os.getuid():
        raise ToolError(f"{marker} belongs to another user.")
    return Repository(work_tree, git_directory, common_directory)


def _is_unrelated_ancestor(work_tree: Path, workspace: Path) -> bool:
    """Return True for a repository of dotfiles, or one around every conversation's workspace."""
    projects = get_projects_directory()
    return Path.home().resolve().is_relative_to(work_tree) or (
        workspace.is_relative_to(projects) and projects.is_relative_to(work_tree)
    )


def _read_path_file(path: Path) -> Path:
    with path.open("rb") as file:
        target = os.fsdecode(file.read(8192)).removeprefix("gitdir: ").rstrip("\r\n")
    return (path.parent / target).resolve()


class Git:
    def __init__(self, repository: Repository, files: FileOperations, scratch: Path) -> None:
        self.repository = repository
        self.scratch_directory = scratch
        self.filter_names: set[str] = set()
        """The filters that the user's git would run."""
        search_path = os.pathsep.join(
            directory
            for directory in os.get_exec_path()
            if Path(directory).is_absolute()
            and not Path(directory).resolve().is_relative_to(files.root)
        )
        if not (executable := shutil.which("git", path=search_path)):
            raise ToolError("git is not installed. Tell the user.")
        self._executable = executable
        self._variables = {
            name: value for name, value in os.environ.items() if _INHERITED_VARIABLE.fullmatch(name)
        } | {"PATH": search_path, "GIT_DIR": str(repository.git_directory)}
        settings = self._read_settings(files)
        self._verify_back_reference(settings.get("core.worktree", ""))
        self._isolate(settings)

    def _read_settings(self, files: FileOperations) -> dict[str, str]:
        """Return the effective configuration, without the files that the model can write."""
        settings = {}
        fields = self.list_fields("config", "--list", "--show-origin", "-z")
        for origin, entry in zip(fields[::2], fields[1::2], strict=True):
            key, separator, value = entry.partition("\n")
            if match := _FILTER_KEY.fullmatch(key):
                self.filter_names.add(match[1])
            source = (self.repository.work_tree / origin.removeprefix("file:")).resolve()
            if files.access_rules.get_access(source) is not Access.WRITE:
                settings[key] = value if separator else "true"
        return settings

    def _verify_back_reference(self, configured_work_tree: str) -> None:
        """Raise ToolError if `.git` leads to the repository of another work tree."""
        work_tree, git_directory = self.repository.work_tree, self.repository.git_directory
        marker = work_tree / ".git"
        back_reference = git_directory / "gitdir"
        if not (
            git_directory == self.repository.common_directory == marker
            or (back_reference.is_file() and _read_path_file(back_reference) == marker)
            or (git_directory / configured_work_tree).resolve() == work_tree
        ):
            raise ToolError(
                f"{marker} leads to {git_directory}, which does not name this work tree as its "
                "own. Leave git to the user."
            )

    def _isolate(self, settings: dict[str, str]) -> None:
        common_directory = self.scratch_directory / "common"
        common_directory.mkdir()
        for name in _LINKED_NAMES:
            (common_directory / name).symlink_to(self.repository.common_directory / name)
        lines = ["[core]", "repositoryformatversion = 1", "[extensions]"]
        for name in _FORMAT_EXTENSIONS:
            if (value := settings.get(f"extensions.{name}", "")).isalnum():
                lines.append(f"{name} = {value}")
        (common_directory / "config").write_text("\n".join(lines), encoding="utf-8")
        copied = _DEFAULT_SETTINGS | {k: v for k, v in settings.items() if _COPIED_KEY.fullmatch(k)}
        for index, (key, value) in enumerate(copied.items()):
            self._variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        self._variables |= {
            "GIT_CONFIG_COUNT": str(len(copied)),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_COMMON_DIR": str(common_directory),
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
        }

    def discard_new_objects(self) -> None:
        """Write later objects to the scratch directory, so that the repository does not change."""
        objects = self.scratch_directory / "objects"
        (objects / "info").mkdir(parents=True)
        (objects / "info/alternates").write_text("../common/objects\n", encoding="utf-8")
        self._variables["GIT_OBJECT_DIRECTORY"] = str(objects)

    def run(
        self,
        *arguments: str,
        input: str = "",
        work_tree: Path | None = None,
        index: Path | None = None,
    ) -> str:
        """Return git's output, or raise ToolError. A query that finds nothing returns ""."""
        work_tree = work_tree or self.repository.work_tree
        variables = self._variables | {"GIT_WORK_TREE": str(work_tree)}
        if index:
            variables["GIT_INDEX_FILE"] = str(index)
        try:
            process = subprocess.run(
                [self._executable, *arguments],
                input=os.fsencode(input),
                capture_output=True,
                cwd=work_tree,
                env=variables,
                timeout=_TIMEOUT_SECONDS,
                # If Outlast's process group is killed, git still releases its lock files.
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"git {arguments[0]} timed out after {_TIMEOUT_SECONDS} s.") from None
        if process.returncode and (process.returncode != 1 or process.stderr):
            reason = truncate_to_line(sanitize_for_storage(os.fsdecode(process.stderr)), 400)
            raise ToolError(f"git {arguments[0]} failed: {reason}")
        return os.fsdecode(process.stdout)

    def list_fields(self, *arguments: str, input: str = "", index: Path | None = None) -> list[str]:
        """Return the NUL-terminated fields of git's output."""
        return self.run(*arguments, input=input, index=index).split("\0")[:-1]

    def resolve_commit(self, ref: str) -> str:
        """Return the id of the commit that `ref` names, or "" if there is none."""
        return self.run("rev-parse", "--quiet", "--verify", f"{ref}^{{commit}}").strip()

    def validate_update(self, ref: str) -> None:
        """Raise ToolError unless `ref`, HEAD and the index can be updated."""
        git_directory = self.repository.git_directory
        common_directory = self.repository.common_directory
        for name, operation in _UNFINISHED_OPERATIONS.items():
            if (git_directory / name).exists():
                raise ToolError(f"A {operation} is in progress. The user must finish it first.")
        if (git_directory / "index.lock").exists():
            raise ToolError(
                f"{git_directory}/index.lock exists, so another git process may be running. "
                "Try again, or tell the user."
            )
        written_paths = [
            *(git_directory / name for name in ("HEAD", "index", "logs/HEAD")),
            *(common_directory / name for name in ("objects", "reftable", ref, f"logs/{ref}")),
        ]
        for path in written_paths:
            if not path.resolve().is_relative_to(common_directory):
                raise ToolError(f"{path} links out of the repository. Leave git to the user.")


def _remove_stale_scratch_directories() -> None:
    """Remove those of crashed processes, which may have copies of the workspace's files."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if time.time() - directory.lstat().st_mtime > _MAX_SCRATCH_AGE_SECONDS:
                shutil.rmtree(directory)


@contextmanager
def open_git(files: FileOperations, start: Path) -> Iterator[Git]:
    """Yield git for the user's repository that contains `start`."""
    try:
        repository = find_repository(files, start)
        _remove_stale_scratch_directories()
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch:
            yield Git(repository, files, Path(scratch).resolve())
    except (OSError, ValueError) as error:
        raise ToolError(f"git could not be used: {error}.") from None
