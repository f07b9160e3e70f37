"""Takes snapshots around each change, and writes the notes that link them to the journal."""

import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.snapshots.attribution import (
    Attributor,
    LogPosition,
    find_excluded_root,
)
from outlast.tools.workspaces.snapshots.disk import iter_parents
from outlast.tools.workspaces.snapshots.inventory import Inventory, read_inventory, take_inventory
from outlast.tools.workspaces.snapshots.store import SnapshotError, SnapshotStore
from outlast.tools.workspaces.write_log import has_live_writer

SNAPSHOT_NOTE = "snapshot"

_HEARTBEAT_INTERVAL_SECONDS = 0.05
_HEARTBEAT_TOLERANCE_NS = 300_000_000

logger = logging.getLogger(__name__)

RecordKind = Literal["checkpoint", "file", "sandboxed", "unconfined", "undo"]
"""What can have changed files between a record's snapshots: nothing but background commands, a
file tool, a command with or without the sandbox, or an undo."""


class SnapshotRecord(TypedDict):
    """Noted when a change begins, and again with `after` when it has ended.

    A checkpoint is noted once. Format 1 has only `call`, `before` and `after`.
    """

    call: str | None
    """None for an undo or a checkpoint."""
    before: str
    after: NotRequired[str]
    kind: NotRequired[RecordKind]
    log: NotRequired[tuple[Any, ...]]
    """The `LogPosition` of the record's latest snapshot."""
    path: NotRequired[str]
    """The file that a file tool writes."""
    step: NotRequired[int]
    """Set on a checkpoint that is noted after the last event of this step, but belongs to it."""
    redo: NotRequired[int]
    """The number of the undo that this one reverts."""
    failed: NotRequired[bool]
    """Set on an undo that did not finish."""


class Recorder:
    """Records the changes to one directory, one at a time."""

    def __init__(
        self, store: SnapshotStore, root: Path, note: Callable[[str, object], Awaitable[object]]
    ) -> None:
        self.store = store
        self.root = root
        self.log_path = store.directory / "writes"
        self._inventory_path = store.directory / "inventory"
        self._heartbeat_path = store.directory / "pulse"
        self._write_note = note
        self._previous_inventory: Inventory = {}

    async def take_checkpoint(
        self, last_record: SnapshotRecord | None, step: int | None = None
    ) -> SnapshotRecord:
        """Snapshot the files as they are now, and note that if they differ from `last`."""
        if last_record:
            last_record = await self.recover_record(last_record)
        parent = last_record["after"] if last_record else None
        position = last_record.get("log", ()) if last_record else ()
        attributor = await run_in_thread(
            Attributor, self.root, self.log_path, LogPosition(*position)
        )
        attribute = attributor.attribute if parent else None
        id = await run_in_thread(self.store.take_snapshot, self.root, parent, attribute=attribute)
        record = SnapshotRecord(call=None, kind="checkpoint", before=parent or id, after=id)
        record["log"] = tuple(attributor.position)
        if step is not None:
            record["step"] = step
        if id != parent:
            await self._write_note(SNAPSHOT_NOTE, record)
        return record

    async def recover_record(self, last_record: SnapshotRecord) -> SnapshotRecord:
        """Close the record, if a crash left it open."""
        if "after" in last_record:
            return last_record
        await run_in_thread(self.store.remove_partial_files)
        last_record = await run_in_thread(self.close_interrupted_record, last_record)
        await self._write_note(SNAPSHOT_NOTE, last_record)
        return last_record

    def close_interrupted_record(self, record: SnapshotRecord) -> SnapshotRecord:
        """Return `record`, closed with what its change had done when the process died."""
        if record.get("kind") == "sandboxed":
            return self._close_record(record)
        paths = self._heartbeat_path, self.store.directory / record["before"]
        died_ns = max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)
        return self._close_record(record, until=died_ns + _HEARTBEAT_TOLERANCE_NS)

    def create_record(
        self,
        checkpoint: SnapshotRecord,
        kind: RecordKind,
        call: str | None = None,
        path: str | None = None,
    ) -> SnapshotRecord:
        """Prepare for a change that starts at `checkpoint`. This blocks."""
        record = SnapshotRecord(call=call, kind=kind, before=checkpoint["after"])
        if has_live_writer(self.log_path):
            record["log"] = checkpoint["log"]
        else:  # the checkpoint has consumed the whole log
            self.log_path.unlink(missing_ok=True)
        excluded_paths = []
        if kind == "unconfined":
            tree = self.store.get_tree(record["before"])
            excluded_paths = [path for path, entry in tree.items() if entry.kind == "left out"]
        elif path:
            record["path"] = path
            if find_excluded_root(self.store.get_tree(record["before"]), path):
                excluded_paths = [path]
        self._inventory_path.unlink(missing_ok=True)
        if inventory := take_inventory(self.root, excluded_paths, self._previous_inventory):
            self._previous_inventory = inventory
            self._inventory_path.write_bytes(msgspec.msgpack.encode(inventory))
        return record

    @asynccontextmanager
    async def record_change(
        self, record: SnapshotRecord, target_paths: Collection[str] | None = None
    ) -> AsyncIterator[None]:
        """Note `record`, run the block, and update `record` with the snapshot after it.

        `target_paths` are the only paths that an undo writes.
        """
        await self._write_note(SNAPSHOT_NOTE, record)
        try:
            with self._emit_heartbeat():
                yield
        finally:
            try:
                closed_record = await run_in_thread(self._close_record, record, target_paths)
                record.update(closed_record)
                await self._write_note(SNAPSHOT_NOTE, record)
            except (OSError, SnapshotError) as error:
                # The change has happened, so its result is retained. The next snapshot includes it.
                logger.warning("No snapshot of %s could be taken: %s", self.root, error)

    def _close_record(
        self,
        record: SnapshotRecord,
        target_paths: Collection[str] | None = None,
        until: int | None = None,
    ) -> SnapshotRecord:
        if record.get("kind") in ("file", "sandboxed"):
            target_paths = (
                [record["path"], *iter_parents(record["path"])] if "path" in record else []
            )
        position = LogPosition(*record.get("log", ()))
        inventory = read_inventory(self._inventory_path)
        attributor = Attributor(self.root, self.log_path, position, target_paths, inventory)
        after = self.store.take_snapshot(self.root, record["before"], until, attributor.attribute)
        return {**record, "after": after, "log": tuple(attributor.position)}

    @contextmanager
    def _emit_heartbeat(self) -> Iterator[None]:
        """Keep touching a file. After a crash, its mtime is the time of the crash."""
        stopped = threading.Event()

        def touch_repeatedly() -> None:
            with suppress(OSError):
                self._heartbeat_path.touch()
                while not stopped.wait(_HEARTBEAT_INTERVAL_SECONDS):
                    self._heartbeat_path.touch()

        threading.Thread(target=touch_repeatedly, name="outlast-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
