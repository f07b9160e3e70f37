"""Building, describing and publishing a commit, with git's plumbing commands. They block."""

import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage, truncate_middle, truncate_to_line
from outlast.system import redaction
from outlast.tools.workspaces.files.operations import MAX_DIFF_CHARACTERS, FileOperations
from outlast.tools.workspaces.files.safe_io import open_regular_file
from outlast.tools.workspaces.git.repository import Git

MAX_FILES = 2000
MAX_TOTAL_BYTES = 200_000_000
BRANCH_PREFIX = "refs/heads/"

_MAX_LISTED_OMISSIONS = 20
_STAGED_REASON = "the user has staged it"


@dataclass(frozen=True, slots=True)
class CommitPlan:
    ref: str
    parent: str
    """Empty for a branch's first commit."""
    tree: str
    omissions: dict[str, str]
    """By path, the reason why it is not committed."""


def resolve_paths(files: FileOperations, names: Sequence[str]) -> list[Path]:
    """Return `names` as absolute paths in the workspace. A final symlink is not followed."""
    if not names:
        raise ToolError('`paths` is empty. Name files or directories, or "." for all changes.')
    paths = []
    for name in names:
        path = Path(os.path.normpath(files.root / name))
        paths.append(path.parent.resolve() / path.name)
        if not paths[-1].is_relative_to(files.root):
            raise ToolError(f"{name} is outside the workspace.")
    return paths


def plan_commit(git: Git, files: FileOperations, paths: Sequence[Path]) -> CommitPlan:
    """Write the tree that is HEAD's plus the changes under `paths`. The index does not change."""
    ref = git.run("symbolic-ref", "--quiet", "HEAD").strip()
    if not ref.startswith(BRANCH_PREFIX):
        raise ToolError("HEAD is detached. Create a branch with git_branch first.")
    git.validate_update(ref)
    parent = git.resolve_commit(ref)
    base_tree = _get_tree(git, parent)
    index = git.scratch_directory / "index"
    git.run("read-tree", base_tree, index=index)
    names, omissions = _select_changes(git, files, paths, base_tree)
    omissions |= _find_filtered_files(git, names, index)
    _update_index(git, [name for name in names if name not in omissions], index)
    tree = git.run("write-tree", "--missing-ok", index=index).strip()
    if tree == base_tree:
        raise ToolError(f"There is nothing to commit.{_format_omissions(omissions)}")
    return CommitPlan(ref, parent, tree, omissions)


def _get_tree(git: Git, commit: str) -> str:
    """Return the tree of `commit`, or the empty tree if `commit` is empty."""
    if commit:
        return git.run("rev-parse", f"{commit}^{{tree}}").strip()
    return git.run("hash-object", "-t", "tree", "--stdin").strip()


def _list_staged_names(git: Git, base_tree: str, *pathspecs: str) -> set[str]:
    options = "--cached", "--name-only", "-z", "--ita-invisible-in-index"
    return set(git.list_fields("diff-index", *options, base_tree, "--", *pathspecs))


def _list_ancestors(name: str) -> list[str]:
    return list(map(str, PurePosixPath(name).parents))


def _select_changes(
    git: Git, files: FileOperations, paths: Sequence[Path], base_tree: str
) -> tuple[list[str], dict[str, str]]:
    """Return the changed files under `paths` that may be committed, and why the others may not."""
    work_tree = git.repository.work_tree
    pathspecs = [path.relative_to(work_tree).as_posix() for path in paths]
    options = "-z", "--modified", "--others", "--exclude-standard"
    unstaged = set(git.list_fields("ls-files", *options, "--", *pathspecs))
    if len(unstaged) > MAX_FILES:
        raise ToolError(
            f"{len(unstaged):,} files have changed, over the limit of {MAX_FILES:,}. Name fewer "
            "paths, or add generated directories to .gitignore."
        )
    changed = unstaged | _list_staged_names(git, base_tree, *pathspecs)
    staged = _list_staged_names(git, base_tree)
    staged_directories = {directory for name in staged for directory in _list_ancestors(name)}
    covered = changed.union(*map(_list_ancestors, changed))
    omissions = {name: "unchanged, or ignored" for name in pathspecs if name not in covered}
    for name in sorted(changed):
        path = work_tree / name
        if not files.get_access(path):
            omissions[name] = "it holds the user's secrets"
        elif not path.is_symlink() and os.path.lexists(path / ".git"):
            omissions[name] = "it is another repository"
        elif name in staged and name in unstaged:
            omissions[name] = "the user has staged another version"
        elif name in staged and name not in pathspecs:
            omissions[name] = _STAGED_REASON
        elif name in staged_directories or not staged.isdisjoint(_list_ancestors(name)):
            omissions[name] = _STAGED_REASON  # a file has replaced a directory, or the reverse
    return sorted(changed - omissions.keys()), omissions


def _join_names(names: Iterable[str]) -> str:
    return "".join(f"{name}\0" for name in names)


def _find_filtered_files(git: Git, names: Sequence[str], base_index: Path) -> dict[str, str]:
    """Return omissions for the files that need a filter, which may be what encrypts them.

    The committed attributes count too, since the model can edit those in the work tree.
    """
    omissions = {}
    for source in ([], ["--cached"]) if git.filter_names else ():
        arguments = "check-attr", "-z", "--stdin", *source, "filter"
        fields = git.list_fields(*arguments, input=_join_names(names), index=base_index)
        for name, filter_name in zip(fields[::3], fields[2::3], strict=True):
            if filter_name in git.filter_names:
                omissions[name] = f"it needs the filter {filter_name}, which only the user runs"
    return omissions


def _update_index(git: Git, names: Sequence[str], index: Path) -> None:
    """Make `index` match the files `names`.

    git reads copies, because a running command could replace a file's directory with a symlink.
    """
    copies = git.scratch_directory / "copies"
    copies.mkdir()
    removed_names, copied_names = [], []
    total_bytes = 0
    for name in names:
        source, copy = git.repository.work_tree / name, copies / name
        is_present = source.is_symlink() or source.is_file()
        if not is_present or source.parent.resolve() != source.parent:
            removed_names.append(name)
            continue
        copied_names.append(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.parent.resolve().is_relative_to(copies):
            raise ToolError(f"{name} was moved while it was being read. Try again.")
        if source.is_symlink():
            copy.symlink_to(source.readlink())
            continue
        with open_regular_file(source) as original, copy.open("xb") as target:
            file_stat = os.fstat(original.fileno())
            total_bytes += file_stat.st_size
            if total_bytes > MAX_TOTAL_BYTES:
                raise ToolError(f"With {name}, the commit exceeds {MAX_TOTAL_BYTES:,} bytes.")
            shutil.copyfileobj(original, target)
        copy.chmod(0o700 if file_stat.st_mode & stat.S_IXUSR else 0o600)
    for options, group in (
        (["--force-remove"], removed_names),
        (["--add", "--replace"], copied_names),
    ):
        arguments = "update-index", *options, "-z", "--stdin"
        git.run(*arguments, input=_join_names(group), work_tree=copies, index=index)


def _format_omissions(omissions: dict[str, str]) -> str:
    lines = [
        f"\nLeft out: {truncate_to_line(name, 300)} ({why})" for name, why in omissions.items()
    ]
    if (unlisted_count := len(lines) - _MAX_LISTED_OMISSIONS) > 0:
        lines[_MAX_LISTED_OMISSIONS:] = [f"\nLeft out: {unlisted_count:,} more"]
    return "".join(lines)


def _run_diff(git: Git, plan: CommitPlan, option: str) -> str:
    """Compare without a work tree or an index, whose attributes could mark a text as binary."""
    empty = git.scratch_directory / "empty"
    empty.mkdir(exist_ok=True)
    trees = _get_tree(git, plan.parent), plan.tree
    return git.run("diff-tree", "-r", option, *trees, work_tree=empty, index=empty / "index")


def describe_plan(git: Git, plan: CommitPlan) -> str:
    """Return the branch, each changed file, and the omissions."""
    branch = plan.ref.removeprefix(BRANCH_PREFIX)
    changes = _run_diff(git, plan, "--name-status").rstrip("\n")
    return sanitize_for_storage(
        f"Branch {branch} of {git.repository.work_tree}, without hooks or a signature:\n"
        f"{changes}{_format_omissions(plan.omissions)}"
    )


def format_diff(git: Git, plan: CommitPlan) -> str:
    # Truncation could split a secret, which would then not be recognized.
    diff = redaction.redact_secrets(sanitize_for_storage(_run_diff(git, plan, "--patch")))
    return truncate_middle(diff, MAX_DIFF_CHARACTERS)


def write_commit(git: Git, plan: CommitPlan, message: str) -> str:
    """Write the commit object, which no ref names yet, and return its id."""
    parent_options = ["-p", plan.parent] if plan.parent else []
    return git.run("commit-tree", *parent_options, plan.tree, input=f"{message.strip()}\n").strip()


def publish_commit(git: Git, ref: str, commit: str) -> None:
    """Advance `ref` to `commit`, and update the index. Repeating it has no further effect."""
    parent = git.resolve_commit(f"{commit}^")
    if not _contains_commit(git, ref, commit):
        git.validate_update(ref)
        subject = git.run("cat-file", "commit", commit).partition("\n\n")[2].partition("\n")[0]
        try:
            git.run("update-ref", "-m", f"commit: {subject}", ref, commit, parent)
        except ToolError:
            # The git process of a crashed attempt may have just done it.
            if not _contains_commit(git, ref, commit):
                raise
    if git.resolve_commit("HEAD") == commit:
        _synchronize_index(git, _get_tree(git, parent), commit)


def _contains_commit(git: Git, ref: str, commit: str) -> bool:
    tip = git.resolve_commit(ref)
    return bool(tip) and git.run("merge-base", commit, tip).strip() == commit


def _synchronize_index(git: Git, base_tree: str, commit: str) -> None:
    """Give the index the committed version of each file for which the user has staged none."""
    staged = _list_staged_names(git, base_tree)
    fields = git.list_fields("diff-tree", "-r", "-z", base_tree, commit)
    entries = []
    for change, name in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, object_id, _ = change.split()
        if name not in staged:
            entries.append(f"{mode} {object_id}\t{name}")
    try:
        git.run("update-index", "-z", "--index-info", input=_join_names(entries))
    except ToolError as error:
        raise ToolError(
            f"The commit {commit[:12]} was made, but the index still has the previous files: "
            f"{error} Tell the user to run `git reset` on the committed paths."
        ) from None


def _list_checked_out_refs(git: Git) -> list[str]:
    linked = git.repository.common_directory.glob("worktrees/*")
    work_trees = "main-worktree", *(f"worktrees/{path.name}" for path in linked)
    return [git.run("symbolic-ref", "--quiet", f"{name}/HEAD").strip() for name in work_trees]


def switch_branch(git: Git, name: str) -> str:
    """Make `name` the current branch, at the current commit. No file changes."""
    ref = BRANCH_PREFIX + name
    if (
        name.startswith("-")
        or name == "HEAD"
        or git.run("check-ref-format", "--normalize", ref) != f"{ref}\n"
    ):
        raise ToolError(f"{name!r} is not a valid branch name. Use one like fix-login.")
    git.validate_update(ref)
    head, tip = git.resolve_commit("HEAD"), git.resolve_commit(ref)
    if tip and tip != head:
        raise ToolError(
            f"The branch {name} exists at another commit, and only the user can check it out. "
            "Choose a new name."
        )
    previous_ref = git.run("symbolic-ref", "--quiet", "HEAD").strip()
    if previous_ref != ref:
        if tip and ref in _list_checked_out_refs(git):
            raise ToolError(f"The branch {name} is checked out elsewhere. Choose a new name.")
        if head and not tip:
            git.run("update-ref", "-m", "branch: Created from HEAD", ref, head, "")
        reason = (
            f"checkout: moving from {previous_ref.removeprefix(BRANCH_PREFIX) or head} to {name}"
        )
        git.run("symbolic-ref", "-m", reason, "HEAD", ref)
    return f"On branch {name}."
