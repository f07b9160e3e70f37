"""The `Journal` interface, and the logic that all databases share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple

from outlast.core.errors import JournalError, UsageError
from outlast.core.events import Event, LiveEvent
from outlast.core.metadata import NO_METADATA, freeze_metadata
from outlast.core.run_info import RunInfo
from outlast.journal.codec import decode

Listener = Callable[[int | LiveEvent], None]
"""Receives a live event, or a `seq` that the run's journal has reached."""

NO_LIMIT = 2**31 - 1
MAX_UNABRIDGED_BYTES = 8192
ABRIDGING_PATCH = (
    '{"prompt":"","text":"","output":"","images":[],"history":[],"details":null,"value":0}'
)
"""Merged into a large event, this JSON empties the fields that hold its content."""
RUN_SEPARATOR = "\x1e\x1f"
"""JSON cannot contain these characters unescaped."""
COLUMNS = RunInfo.__struct_fields__
_METADATA_INDEX = COLUMNS.index("metadata")
_BOOLEAN_INDEXES = COLUMNS.index("is_sleeping"), COLUMNS.index("is_workflow")


class Journal(ABC):
    """An append-only list of events for each run, a summary row, and a lock."""

    name: str
    """The journal's location for use in messages, without any password."""
    files_directory: Path
    """Contains a directory for each run that has files."""
    private_paths: Sequence[Path]
    shares_live_events = False
    """Whether watchers in other processes receive live events."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[Listener]] = {}

    @abstractmethod
    async def append(
        self, before: RunInfo | None, after: RunInfo, seq: int, bodies: Sequence[bytes]
    ) -> bool:
        """Store `bodies` starting at `seq`, and the summary `after`, atomically.

        The write survives `kill -9`. Return False if another writer has already stored `seq`; this
        is the only coordination between writers. If `before` is None, create the run. Raise
        UnknownRunError if the run was deleted.
        """

    @abstractmethod
    async def flush(self) -> None:
        """Wait until every event appended or read here would survive a power loss."""

    @abstractmethod
    async def read_events_of_types(
        self, ids: Sequence[str], types: Sequence[str]
    ) -> Sequence[Sequence[Any]]:
        """Return (run id, encoded event) pairs for the events of `types`, in each run's order."""

    @abstractmethod
    async def read_encoded_events(self, id: str, after: int, limit: int) -> Sequence[bytes]: ...

    async def read_abridged_events(
        self, cursors: Sequence[tuple[int, int]], limit: int
    ) -> list[bytes]:
        """For each run number and `seq`, return a JSON array of up to `limit` events after it.

        An event over `MAX_UNABRIDGED_BYTES` lacks its content, so the result has a bounded size.
        """
        text = await self._concatenate_events(cursors, limit)
        return [b"[%b]" % events for events in text.split(RUN_SEPARATOR.encode())]

    @abstractmethod
    async def _concatenate_events(self, cursors: Sequence[tuple[int, int]], limit: int) -> bytes:
        """Return the abridged events, joined by commas within a run and by `RUN_SEPARATOR`.

        A single value is several times faster to fetch than a row for each event.
        """

    @abstractmethod
    async def _query(self, sql: str, *parameters: Any) -> Sequence[Sequence[Any]]:
        """Run a query that is valid in both databases. Placeholders are $1, $2 and so on."""

    async def _poll(self, sql: str, *parameters: Any) -> Sequence[Sequence[Any]]:
        """Like `_query`, for a frequent index lookup."""
        return await self._query(sql, *parameters)

    async def _write(self, sql: str, *parameters: Any) -> Sequence[Sequence[Any]]:
        """Like `_query`, for a statement that writes. It may be executed twice after an outage."""
        return await self._query(sql, *parameters)

    @abstractmethod
    async def delete(self, ids: Sequence[str]) -> None: ...

    @abstractmethod
    async def try_acquire_lock(self, id: str) -> bool:
        """Acquire the run's lock, or return False if it is held. The run need not exist yet."""

    @abstractmethod
    async def release_lock(self, id: str) -> None: ...

    @abstractmethod
    async def is_locked(self, id: str) -> bool: ...

    @abstractmethod
    async def close(self) -> None: ...

    def is_removed(self) -> bool:
        """Return True if the journal's files were removed while it was open."""
        return False

    async def verify_writable(self) -> None:
        """Raise JournalError if a run could not be written to this journal."""
        await self._query("SELECT 1")

    async def read(self, id: str, after: int = 0, limit: int = NO_LIMIT) -> list[Event]:
        return self.decode_events(id, after, await self.read_encoded_events(id, after, limit))

    def decode_events(self, id: str, after: int, bodies: Sequence[bytes]) -> list[Event]:
        """Decode the events that follow `after`. Raise JournalError if one is corrupt or absent."""
        events: list[Event] = []
        for seq, body in enumerate(bodies, after + 1):
            try:
                events.append(decode(body))
            except (TypeError, ValueError) as error:
                raise self.build_corruption_error(
                    f"event {seq} of run {id} can't be read: {error}"
                ) from None
            if events[-1].seq != seq:
                raise self.build_corruption_error(f"run {id} lacks event {seq}")
        return events

    async def get_run_info(self, id: str) -> RunInfo | None:
        return next(iter(await self._select("id = $1", id)), None)

    async def _select(self, condition: str, *parameters: Any) -> list[RunInfo]:
        """Return the runs that match an SQL condition.

        The status is the stored one, so it is `running` for a run whose driver has died.
        """
        sql = f"SELECT {', '.join(COLUMNS)} FROM runs WHERE {condition}"
        return list(map(decode_run_row, await self._query(sql, *parameters)))

    def get_run_directory(self, id: str) -> Path:
        # The hash distinguishes ids that differ only in case, or in characters that are invalid in
        # a file name.
        readable_prefix = re.sub(r"[^\w-]", "_", id[:40], flags=re.ASCII)
        return (
            self.files_directory
            / f"{readable_prefix}-{blake2b(id.encode(), digest_size=6).hexdigest()}"
        )

    @contextmanager
    def watch(self, id: str, listener: Listener) -> Iterator[None]:
        """Call `listener` for appends by any process.

        Earlier events are not reported, so read them after entering the context.
        """
        listeners = self._listeners.setdefault(id, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[id]

    def notify(self, id: str, notification: int | LiveEvent) -> None:
        """Call the run's listeners in this process."""
        for listener in self._listeners.get(id, ()):
            listener(notification)

    def broadcast(self, id: str, event: LiveEvent) -> None:
        """Send a live event to every reachable watcher."""
        self.notify(id, event)

    def build_inherited_error(self) -> UsageError:
        return UsageError(
            f"This connection to the journal {self.name} was opened before fork(), and belongs to "
            "the parent process. Repeat the call on the Runtime or the Run, which reconnect."
        )

    def build_corruption_error(self, detail: str) -> JournalError:
        return JournalError(
            f"The journal {self.name} is damaged ({detail}). Restore it from a backup, or keep it "
            "for recovery and set OUTLAST_JOURNAL to a new one."
        )

    def build_version_error(self, version: int, max_version: int) -> JournalError:
        return JournalError(
            f"The journal {self.name} has format {version}, from a newer version of Outlast; this "
            f"one reads up to {max_version}. Upgrade Outlast, or set OUTLAST_JOURNAL to another "
            "journal."
        )


def encode_run_row(info: RunInfo) -> list[Any]:
    """Return the values of COLUMNS for `info`."""
    row = list(astuple(info))
    row[_METADATA_INDEX] = msgspec.json.encode(info.metadata).decode()
    return row


def decode_run_row(row: Sequence[Any]) -> RunInfo:
    values = list(row)
    text = values[_METADATA_INDEX]
    values[_METADATA_INDEX] = (
        NO_METADATA if text == "{}" else freeze_metadata(msgspec.json.decode(text))
    )
    for index in _BOOLEAN_INDEXES:  # SQLite returns integers
        values[index] = bool(values[index])
    return RunInfo(*values)


def find_changed_columns(before: RunInfo, after: RunInfo) -> dict[str, Any]:
    """Return the columns whose values differ, so that a write skips unaffected indexes."""
    if before is after:
        return {}
    columns = zip(COLUMNS, astuple(before), astuple(after), strict=True)
    return {name: new for name, old, new in columns if new != old}
