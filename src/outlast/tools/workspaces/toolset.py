"""The `workspace(path)` toolset: directory selection, locking and model instructions."""

import itertools
import os
import platform
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from outlast.core.attachments import get_delivered_names
from outlast.core.errors import ToolError, UsageError
from outlast.core.events import Notice
from outlast.core.text import sanitize_for_storage, truncate_middle
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.system import import_guard
from outlast.system.settings import get_projects_directory
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces import protection
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.credential_files import is_credential_file, register_workspace_secrets
from outlast.tools.workspaces.files.operations import FileOperations
from outlast.tools.workspaces.locking import BusyError, lock_workspace
from outlast.tools.workspaces.record import (
    WorkspaceRecord,
    get_workspace_record,
    save_workspace_record,
)
from outlast.tools.workspaces.servers import get_run_tree_key
from outlast.tools.workspaces.session import WorkspaceOptions, WorkspaceSession
from outlast.tools.workspaces.shell import environment
from outlast.tools.workspaces.snapshots.recorder import SNAPSHOT_NOTE
from outlast.tools.workspaces.snapshots.store import SnapshotError, SnapshotStore
from outlast.tools.workspaces.snapshots.tracker import format_paths

MAX_GUIDE_CHARACTERS = 20_000

StrPath = str | os.PathLike[str]

_root_sessions: dict[str, WorkspaceSession] = {}
"""The open session of each run tree's root run."""


def workspace(
    path: StrPath | None = None,
    *,
    protect: Iterable[StrPath] = (),
    share: Iterable[StrPath] = (),
    unconfined: bool = False,
) -> Workspace:
    """Return file and shell tools that are confined to one directory and support undo.

    Args:
        path: The directory. None creates one per conversation under the projects directory.
        protect: Files and directories in the workspace that must not change.
        share: Files and directories outside it that may be read, such as a toolchain.
        unconfined: Run commands with no sandbox and no approval. A resumed run keeps this.
    """
    root = None if path is None else _make_absolute(path).resolve()
    if root:
        protection.validate_workspace_root(root, ())
        import_guard.block_imports_from(root)
        # A prompt may quote a secret before any tool runs.
        register_workspace_secrets(root)
    return Workspace(
        root, WorkspaceOptions(_normalize_paths(protect), _normalize_paths(share), unconfined)
    )


def _make_absolute(path: StrPath) -> Path:
    return Path(path).expanduser().absolute()


def _normalize_paths(paths: Iterable[StrPath]) -> list[Path]:
    return list(map(_make_absolute, [paths] if isinstance(paths, str | os.PathLike) else paths))


class Workspace(Toolset):
    def __init__(self, root: Path | None, options: WorkspaceOptions) -> None:
        self.root = root
        self._options = options
        self.list_implicit_shares: Callable[[], list[Path]] = list
        """Returns paths to add to `share` for one turn. They are not recorded."""

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        scope = scope.internal
        saved_record = get_workspace_record(scope.notes)
        tree_key = _get_run_tree_key(scope)
        with ExitStack() as exit_stack:
            root, is_pending_creation = self._select_directory(scope, saved_record, exit_stack)
            protection.validate_workspace_root(root, scope.private_paths)
            import_guard.block_imports_from(root)
            exit_stack.enter_context(lock_workspace(root, tree_key))
            root_session = (
                _root_sessions[tree_key]
                if tree_key in _root_sessions and _root_sessions[tree_key].root == root
                else None
            )
            unconfined = self._options.unconfined or bool(saved_record and saved_record.unconfined)
            shared_paths = [*self._options.share, *await run_in_thread(self.list_implicit_shares)]
            options = replace(self._options, unconfined=unconfined, share=shared_paths)
            session = WorkspaceSession(scope, root, options, root_session)
            if not is_pending_creation:
                await run_in_thread(_create_directory, root)
                if saved_record and saved_record.run != scope.run_id:
                    await _restore_fork_files(scope, session)
            share = list(map(str, self._options.share))
            record = WorkspaceRecord(
                str(root),
                scope.run_id,
                is_pending_creation,
                _has_files(root),
                bool(unconfined),
                share,
                is_fixed=bool(self.root) or session.has_fixed_record(),
            )
            if record != saved_record:
                await save_workspace_record(scope, record)
            if scope.run_id == scope.root_id:
                _root_sessions[tree_key] = session
                exit_stack.callback(_root_sessions.pop, tree_key, None)
            if not root_session:
                await session.tracker.take_checkpoint()
                await session.deliver_attachments()
            yield await _build_kit(scope, session)
            if not root_session:
                await session.end_turn()

    @asynccontextmanager
    async def open_preview(self, scope: Scope) -> AsyncIterator[Kit]:
        scope = scope.internal
        root = self.root or get_projects_directory() / scope.run_id
        await save_workspace_record(scope, WorkspaceRecord(str(root), scope.run_id))
        yield await _build_kit(scope, WorkspaceSession(scope, root, self._options, None))

    def _select_directory(
        self, scope: Scope, saved_record: WorkspaceRecord | None, exit_stack: ExitStack
    ) -> tuple[Path, bool]:
        """Return the run's workspace directory, and whether its creation is still pending."""
        if saved_record:
            is_fork = saved_record.run != scope.run_id
            root = (
                _reserve_new_directory(scope, exit_stack)
                if is_fork
                else _validate_recorded_directory(scope, saved_record)
            )
            return root, saved_record.unmade and not root.exists()
        if self.root:
            return self.root, False
        root_session = _root_sessions.get(_get_run_tree_key(scope))
        root = root_session.root if root_session else _reserve_new_directory(scope, exit_stack)
        return root, not root.exists()


async def _build_kit(scope: Scope, session: WorkspaceSession) -> Kit:
    instructions = await run_in_thread(_render_instructions, session)
    instructions += f"{session.git_rule}\n" if session.has_git_tools else ""
    instructions += await _load_guide(scope, session)
    return Kit(session.build_tools(), instructions, generic_tools=session.build_git_tools())


async def _restore_fork_files(scope: Scope, session: WorkspaceSession) -> None:
    if missing_paths := await session.tracker.restore_fork():
        await scope.add_system_message(
            "This conversation was forked into a new workspace. It has the original's files, "
            f"except these, which snapshots exclude: {format_paths(missing_paths)}. "
            "Recreate any that are needed."
        )


def _get_run_tree_key(scope: Scope) -> str:
    return get_run_tree_key(scope.root_id, scope.private_paths)


def _validate_recorded_directory(scope: Scope, saved_record: WorkspaceRecord) -> Path:
    root = saved_record.root
    if (
        not saved_record.unmade
        and not _has_files(root)
        and (not root.is_dir() or _had_files(scope, saved_record))
    ):
        raise UsageError(
            f"This run's workspace, {root}, is {'empty' if root.is_dir() else 'gone'} on this "
            "machine. Put its files back, or share it between workers, and resume; or fork the "
            "run to get them in a new directory."
        )
    return root


def _has_files(root: Path) -> bool:
    return root.is_dir() and any(root.iterdir())


def _had_files(scope: Scope, record: WorkspaceRecord) -> bool:
    """Return True if the last snapshot has files other than attachments. An undo may remove all."""
    if not (last_record := scope.notes.get(SNAPSHOT_NOTE)):
        return record.filled
    with suppress(OSError, SnapshotError):
        tree = SnapshotStore(scope.folder).get_tree(last_record.get("after", last_record["before"]))
        return bool(tree.keys() - set(get_delivered_names(scope.notes)))
    # The snapshots are unreadable, so they are probably on another machine too.
    return True


def _reserve_new_directory(scope: Scope, exit_stack: ExitStack) -> Path:
    """Lock an unused path. The first change creates the directory, so a read-only run has none."""
    label = re.sub(r"[^\w-]+", "-", scope.run_id)[-60:]
    for number in itertools.count(1):
        suffix = f"-{number}" if number > 1 else ""
        root = get_projects_directory() / f"{date.today()}-{label}{suffix}"
        try:
            if not root.exists():
                exit_stack.enter_context(lock_workspace(root, _get_run_tree_key(scope)))
                break
        except BusyError as error:
            # If an ancestor is locked, every other name would fail too.
            if not error.directory.is_relative_to(root):
                raise
    return root


def _create_directory(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The workspace {root} can't be created: {error}. Specify another directory."
        ) from None


def _render_instructions(session: WorkspaceSession) -> str:
    """Return the instructions. They omit the path, so all conversations share one cached prompt."""
    shell = Path(environment.get_shell_argv()[0]).stem
    return (
        Path(__file__)
        .with_name("instructions.md")
        .read_text(encoding="utf-8")
        .format(
            system=f"{platform.system().replace('Darwin', 'macOS')} {platform.machine()}",
            shell="PowerShell" if shell in ("pwsh", "powershell") else shell,
            python=platform.python_version(),
            date=date.today(),
            venv=session.venv.name,
        )
    )


async def _load_guide(scope: Scope, session: WorkspaceSession) -> str:
    """Return the project's instructions. If they can't be read, tell the user and the model."""
    root = session.root
    candidates = ["AGENTS.md"] if session.has_embedded_model else ["AGENTS.md", "CLAUDE.md"]
    name = next((name for name in candidates if os.path.lexists(root / name)), None)
    if name is None:
        return ""
    files = FileOperations(root, AccessRules({str(root): Access.READ}), is_credential_file)
    try:
        text = await run_in_thread(files.read_text, name)
    except ToolError as error:
        scope.emit(Notice(f"{name} was not loaded: {error}"))
        return f"\nThe project's {name} could not be loaded: {error}\n"
    if text != sanitize_for_storage(text):
        scope.emit(Notice(f"{name} is not UTF-8, so some characters are lost. Save it as UTF-8."))
    guide = truncate_middle(
        sanitize_for_storage(text).strip(), MAX_GUIDE_CHARACTERS, "; read_file has them"
    )
    return f"\nThe project's {name}:\n{guide}\n"
