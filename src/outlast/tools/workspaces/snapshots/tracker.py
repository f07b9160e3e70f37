"""A run's use of its snapshots: around tool calls, between them, and to fill a fork."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from outlast.core.errors import ToolError
from outlast.core.events import Notice
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.core.toolset import Scope
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces import exclusions
from outlast.tools.workspaces.record import get_workspace_record
from outlast.tools.workspaces.snapshots import disk, store
from outlast.tools.workspaces.snapshots.attribution import find_excluded_root
from outlast.tools.workspaces.snapshots.recorder import (
    SNAPSHOT_NOTE,
    Recorder,
    RecordKind,
    SnapshotRecord,
)
from outlast.tools.workspaces.snapshots.restore import restore_paths
from outlast.tools.workspaces.snapshots.store import Edit, SnapshotError, SnapshotStore
from outlast.tools.workspaces.write_log import get_file_version

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Change:
    paths: list[str] = field(default_factory=list)
    """What the call alone changed, relative to the workspace. Filled in when the call has ended."""
    created_paths: list[str] = field(default_factory=list)
    """The paths that the call created, including those that snapshots exclude."""


class Tracker:
    """Records the snapshots that a run needs to undo its changes to `root`, and to be forked."""

    def __init__(self, scope: Scope, root: Path) -> None:
        self._scope = scope
        self._root = root
        self._lock = asyncio.Lock()

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(SnapshotStore(self._scope.folder), self._root.resolve(), self._scope.note)

    @property
    def write_log_path(self) -> Path:
        return self._recorder.log_path

    @asynccontextmanager
    async def track_call(
        self, call_id: str, kind: RecordKind = "unconfined", path: str | None = None
    ) -> AsyncIterator[Change]:
        """Wrap a call that may change files. If they can't be saved first, it does not run.

        `path` is the file that a call of the kind "file" writes.
        """
        async with self._lock:
            recorder = self._recorder
            change = Change()
            try:
                checkpoint = await self._take_checkpoint()
                record = await run_in_thread(
                    recorder.create_record, checkpoint, kind, call_id, path
                )
            except (OSError, SnapshotError) as error:
                raise ToolError(f"Nothing was done, as it could not be undone. {error}") from None
            try:
                async with recorder.record_change(record):
                    yield change
            finally:
                if record.get("after", record["before"]) != record["before"]:
                    self._warn_about_exclusions(
                        await run_in_thread(self._describe_change, record["after"], change)
                    )

    async def take_checkpoint(self, step: int | None = None) -> None:
        """Record the files as they are, so that a fork from this point gets them.

        It closes a record that a crash left open. `step` is for a step that has already ended.
        """
        if self._lock.locked() or not self._root.is_dir():  # the lock's holder takes a snapshot
            return
        async with self._lock:
            try:
                await self._take_checkpoint(step)
            except (OSError, SnapshotError) as error:  # the next changing call reports it
                logger.warning("No snapshot of %s could be taken: %s", self._root, error)

    async def can_restore(self, path: str) -> bool:
        """Return False if `path` is a file whose content snapshots exclude."""
        version = get_file_version(self._root / path)
        if not version or not version.size:
            return True
        if version.size > store.MAX_FILE_BYTES:
            return False
        async with self._lock:
            snapshots = self._recorder.store
            last_record = self._scope.notes.get(SNAPSHOT_NOTE, {})
            if "after" in last_record:
                tree = await run_in_thread(snapshots.get_tree, last_record["after"])
                if path in tree:
                    return tree[path].kind != "left out"
            tree = await run_in_thread(snapshots.get_tree, (await self._take_checkpoint())["after"])
            return find_excluded_root(tree, path) is None

    async def restore_fork(self) -> list[str]:
        """Fill the root with the source's files at the fork's point. Safe to repeat.

        Return the paths that the source had there, but snapshots exclude.
        """
        last_record = self._scope.notes.get(SNAPSHOT_NOTE)
        source = get_workspace_record(self._scope.notes)
        snapshots = self._recorder.store
        root = self._recorder.root

        def fill_root() -> list[str]:
            self.write_log_path.unlink(missing_ok=True)  # it describes the source's files
            # Format 1 took no snapshot before a run's first change.
            id = (
                last_record.get("after", last_record["before"])
                if last_record
                else snapshots.get_first_id()
            )
            if id is None and source:
                id = snapshots.take_snapshot(source.root.resolve(), None)
            tree = snapshots.get_tree(id) if id else {}
            included = {path: entry for path, entry in tree.items() if entry.kind != "left out"}
            restore_paths(root, {}, included, snapshots.read_chunks)
            missing = tree.keys() - included.keys()
            return sorted(
                sanitize_for_storage(p) for p in missing if not exclusions.is_generated_path(p)
            )

        try:
            missing_paths = await run_in_thread(fill_root)
        except OSError as error:
            raise SnapshotError(f"The fork's files can't be put in {root}: {error}.") from None
        if (
            last_record and "after" not in last_record
        ):  # what that call did never reached this directory
            await self._scope.note(SNAPSHOT_NOTE, {**last_record, "after": last_record["before"]})
        return missing_paths

    async def _take_checkpoint(self, step: int | None = None) -> SnapshotRecord:
        last_record = self._scope.notes.get(SNAPSHOT_NOTE)
        checkpoint = await self._recorder.take_checkpoint(last_record, step)
        if last_record is None or checkpoint["after"] != checkpoint["before"]:
            self._warn_about_exclusions(
                await run_in_thread(self._recorder.store.get_edits, checkpoint["after"])
            )
        return checkpoint

    def _describe_change(self, id: str, change: Change) -> list[Edit]:
        """Fill `change` from the snapshot `id`, and return all of that snapshot's edits."""
        edits = self._recorder.store.get_edits(id)
        attribution = self._recorder.store.get_attribution(id)
        external_paths = attribution.external_paths | attribution.mixed_paths
        run_edits = [edit for edit in edits if os.fsencode(edit.path) not in external_paths]
        change.paths = list_display_paths(run_edits)
        change.created_paths = [edit.path for edit in run_edits if edit.old is None]
        return edits

    def _warn_about_exclusions(self, edits: list[Edit]) -> None:
        new_exclusions = [
            (e.path, e.new.reason)
            for e in edits
            if e.new and e.new.reason and not (e.old and e.old.reason)
        ]
        if new_exclusions:
            path, reason = new_exclusions[0]
            if new_exclusions[1:] and reason == disk.TOO_MANY_ENTRIES.reason:
                reason = f"its directory has over {disk.MAX_DIRECTORY_ENTRIES:,} files"
            remainder = f", and {len(new_exclusions) - 1:,} more" if new_exclusions[1:] else ""
            self._scope.emit(
                Notice(f"Undo leaves out {truncate_to_line(path)} ({reason}){remainder}.")
            )


def list_display_paths(edits: Iterable[Edit]) -> list[str]:
    """Return the edited paths. A directory ends in `/`, and is listed only if no descendant is."""
    visible_edits = [edit for edit in edits if {edit.old, edit.new} - {None, disk.IGNORED}]
    implied_directories = {
        parent for edit in visible_edits for parent in disk.iter_parents(edit.path)
    }
    return sorted(
        sanitize_for_storage(path) + ("/" if disk.has_kind("folder", new or old) else "")
        for path, old, new in visible_edits
        if path not in implied_directories
        or any(entry and entry.kind != "folder" for entry in (old, new))
    )


def format_paths(paths: Sequence[str], limit: int = 20) -> str:
    """Join the first `limit` paths for a message, and count the rest."""
    remainder = f" and {len(paths) - limit:,} more" if len(paths) > limit else ""
    return ", ".join(map(truncate_to_line, paths[:limit])) + remainder
