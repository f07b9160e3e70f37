"""Workspace paths protected from the model: credentials, and code executed outside the sandbox."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.util import cache_from_source
from pathlib import Path

from outlast.core.errors import UsageError
from outlast.core.text import sanitize_for_storage
from outlast.core.toolset import Scope
from outlast.system.secret_detection import classify_file_name
from outlast.system.settings import get_data_directory
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.access_rules import HOST_EXECUTED_PATHS, Access, AccessRules
from outlast.tools.workspaces.credential_files import (
    compute_digest,
    is_credential_file,
    register_file_secrets,
)
from outlast.tools.workspaces.files.safe_io import walk_directory
from outlast.tools.workspaces.shell.environment import get_installation_paths

_MODEL_REPOSITORIES_NOTE = "own files"
_MODEL_DIGESTS_NOTE = "own credential files"
REPOSITORY_NAMES = (".git", ".hg", ".jj")


def is_protected_path(path: str) -> bool:
    """Return True if `path` names a repository, or a file that may hold credentials."""
    return os.path.basename(path) in REPOSITORY_NAMES or classify_file_name(path) is not None  # noqa: PTH119


def validate_workspace_root(root: Path, private_paths: Iterable[Path]) -> None:
    for description, path in [
        ("your home directory", Path.home()),
        ("Outlast's own data", get_data_directory()),
        *(("the journal", path) for path in private_paths),
    ]:
        if path.resolve().is_relative_to(root):
            raise UsageError(
                f"{root} can't be a workspace, because it contains {description} ({path}). "
                "Specify a directory that contains only the project."
            )
    for path in {*private_paths, *get_installation_paths()} - {get_data_directory()}:
        if root.is_relative_to(path.resolve()):
            raise UsageError(
                f"{root} can't be a workspace, because it is inside {path}. "
                "Specify another directory."
            )
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} can't be a workspace, because it is a file. Specify a directory.")


class ProtectedPaths:
    """The paths protected from the model during one turn. The workspace is scanned on first use."""

    def __init__(
        self, scope: Scope, root: Path, protect: Iterable[Path], share: Iterable[Path]
    ) -> None:
        self._scope = scope
        self._root = root
        self._protect = protect
        self._shared_paths = {path.resolve() for path in share}
        self._scan_result: tuple[list[Path], list[Path]] | None = None
        self.credential_files: list[Path] = []
        """The credential files that the latest scan found."""
        self._hidden_digests: set[str] = set()

    async def restrict_access(self, access_rules: AccessRules) -> AccessRules:
        """Return `access_rules` with protected paths made read-only and credential files hidden."""
        if self._scan_result is None:
            self._scan_result = await run_in_thread(self._scan)
        read_only_paths, hidden_paths = self._scan_result
        return await run_in_thread(
            lambda: access_rules.restrict_access(Access.READ, read_only_paths).restrict_access(
                Access.NONE, hidden_paths
            )
        )

    def invalidate(self) -> None:
        """Scan the workspace again at the next use."""
        self._scan_result = None

    def is_hidden(self, path: Path) -> bool:
        """Return True if `path` holds credentials that the user, not the model, put there."""
        if not is_credential_file(path) or path.resolve() in self._shared_paths:
            return False
        return compute_digest(path) not in self._scope.notes.get(_MODEL_DIGESTS_NOTE, ())

    async def record_model_files(
        self,
        created_paths: Collection[str],
        changed_paths: Iterable[str],
        access_rules: AccessRules,
    ) -> None:
        """Record the repositories and credential files that a call wrote, as the model's own.

        A credential file is recorded by its digest, so it is hidden once the user fills it in.
        """

        def filter_writable(names: Iterable[str]) -> list[str]:
            return [
                name for name in names if access_rules.get_access(self._root / name) is Access.WRITE
            ]

        repositories = filter_writable(
            name for name in created_paths if Path(name).name in REPOSITORY_NAMES
        )
        await self._extend_note(
            _MODEL_REPOSITORIES_NOTE, set(map(sanitize_for_storage, repositories))
        )
        if names := filter_writable(filter(classify_file_name, {*created_paths, *changed_paths})):
            paths = filter(is_credential_file, (self._root / name for name in names))
            digests = await run_in_thread(lambda: set(map(compute_digest, paths)))
            await self._extend_note(_MODEL_DIGESTS_NOTE, digests - self._hidden_digests)

    async def _extend_note(self, key: str, values: set[str]) -> None:
        recorded_values = set(self._scope.notes.get(key, ()))
        if not values <= recorded_values:
            await self._scope.note(key, sorted(values | recorded_values))

    def _scan(self) -> tuple[list[Path], list[Path]]:
        """Return the read-only and the hidden paths, and register the secrets in the latter."""
        root = self._root
        entries = walk_directory(root, enter_environments=True)
        paths = [Path(entry.path) for entry in entries if is_protected_path(entry.path)]
        model_repositories = self._scope.notes.get(_MODEL_REPOSITORIES_NOTE, ())
        repositories = [
            path
            for path in paths
            if path.name in REPOSITORY_NAMES
            and sanitize_for_storage(path.relative_to(root).as_posix()) not in model_repositories
        ]
        paths += [Path.cwd() / ".env", *self._list_shared_candidates()]
        credential_files = self.credential_files = list(filter(self.is_hidden, paths))
        for path in [*credential_files, *(repository / "config" for repository in repositories)]:
            register_file_secrets(path)
        self._hidden_digests.update(map(compute_digest, credential_files))
        loaded_files = _add_bytecode_caches(filter(None, [self._scope.agent_file, *self._protect]))
        read_only_paths = [
            *repositories,
            *get_installation_paths(),
            *HOST_EXECUTED_PATHS,
            *_list_loaded_files(root),
        ]
        if Path(sys.prefix).resolve().is_relative_to(root) and Path(sys.prefix).resolve() != root:
            read_only_paths.append(Path(sys.prefix))
        private_paths = [
            get_data_directory(),
            get_data_directory() / ".env",
            *self._scope.private_paths,
        ]
        return read_only_paths + loaded_files, credential_files + private_paths

    def _list_shared_candidates(self) -> Iterator[Path]:
        """Yield the top two levels of each shared directory, as in `~/.cargo/credentials.toml`."""
        for directory in self._shared_paths:
            for pattern in ("*", "*/*"):
                yield from (
                    path for path in directory.glob(pattern) if is_protected_path(str(path))
                )


def _list_loaded_files(root: Path) -> list[Path]:
    """Return the files of the modules that this process has imported from under `root`."""
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    names = {spec.origin for spec in specs if spec and spec.has_location}
    names.add(getattr(sys.modules["__main__"], "__file__", None))
    directories = {Path(name).parent for name in names if name}
    workspace_directories = {
        directory for directory in directories if directory.resolve().is_relative_to(root)
    }
    loaded_paths = [
        Path(name) for name in names if name and Path(name).parent in workspace_directories
    ]
    return _add_bytecode_caches([*loaded_paths, *_list_lazy_import_files(root)])


def _list_lazy_import_files(root: Path) -> list[Path]:
    """Return the files under `root` that a pending `lazy import` could read after an edit."""
    search_paths = (Path(entry).resolve() for entry in sys.path)
    directories = [path for path in search_paths if path.is_relative_to(root)]
    stems = [
        directory_path.joinpath(*name.split("."))
        for directory_path in directories
        for name in list(sys.lazy_modules)
    ]
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return [file for file in files if file.is_file()]


def _add_bytecode_caches(files: Iterable[Path]) -> list[Path]:
    """Return `files` and their bytecode caches, since Python would execute a forged cache."""
    files = list(files)
    return files + [Path(cache_from_source(file)) for file in files if file.suffix == ".py"]
