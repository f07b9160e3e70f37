"""The PostgreSQL journal, which any number of machines share.

All pending writes of a process are sent in one autocommitted statement. Concurrent runs therefore
share a commit, and a frozen process never leaves a transaction open that blocks others.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from outlast.core.errors import JournalError, UnknownRunError, UsageError
from outlast.core.events import LiveEvent
from outlast.core.metadata import NO_METADATA, compute_digests
from outlast.core.run_info import RunInfo
from outlast.core.text import sanitize_for_storage
from outlast.journal.base import (
    ABRIDGING_PATCH,
    COLUMNS,
    MAX_UNABRIDGED_BYTES,
    RUN_SEPARATOR,
    Journal,
    Listener,
    encode_run_row,
)
from outlast.journal.postgres import schema
from outlast.journal.postgres.connection import (
    DATABASE_ERRORS,
    Connection,
    Database,
    ReconnectingConnection,
)
from outlast.journal.postgres.lock_session import IS_RUN_LOCK, LOCK_KEY, LockSession
from outlast.journal.postgres.notifications import Inbox, Outbox
from outlast.system.settings import get_data_directory, get_setting

_READER_COUNT = 3
_MAX_BATCH_BYTES = 8_000_000
_DELETE_BATCH_SIZE = 200
_LIVE_EVENT_DELAY_SECONDS = 0.03
_CLOSE_TIMEOUT_SECONDS = 3
_FROZEN_AFTER_SECONDS = 3
_FROZEN_KEYS_TTL_SECONDS = 0.05

_APPEND = "SELECT outlast_append($1, $2, $3, $4, $5, $6)"
_SELECT_EVENTS = """SELECT body FROM events WHERE run = (SELECT number FROM runs WHERE id = $1)
    AND seq > $2::bigint ORDER BY seq LIMIT $3"""
# Each body starts with `{"type":"`, so the rest of it need not be parsed.
_SELECT_EVENTS_OF_TYPES = """SELECT id, body FROM runs, LATERAL (
    SELECT body FROM events WHERE run = number
    AND split_part(substr(body, 10, 32), '"', 1) = ANY($2) ORDER BY seq
) AS matches WHERE id = ANY($1)"""
_CONCATENATE_EVENTS = f"""SELECT string_agg(coalesce((
    SELECT string_agg(
        CASE WHEN octet_length(body) > {MAX_UNABRIDGED_BYTES}
        THEN (body::jsonb || '{ABRIDGING_PATCH}')::text ELSE body END, ',' ORDER BY seq
    ) FROM events WHERE run = number AND seq > after AND seq <= after + $3::integer
), ''), '{RUN_SEPARATOR}' ORDER BY position)
FROM unnest($1::bigint[], $2::integer[]) WITH ORDINALITY AS cursors (number, after, position)"""
# The server hides the timestamps of other users' sessions, so those never count as responsive.
_SELECT_FROZEN_LOCKS = f"""SELECT {LOCK_KEY} FROM pg_locks WHERE {IS_RUN_LOCK} AND NOT EXISTS (
    SELECT FROM pg_stat_activity AS activity WHERE activity.pid = pg_locks.pid
    AND state_change >= now() - interval '{_FROZEN_AFTER_SECONDS} seconds')"""
_SELECT_CAN_WRITE = """SELECT has_table_privilege('runs', 'INSERT')
    AND has_table_privilege('runs', 'UPDATE') AND has_table_privilege('events', 'INSERT')
    AND has_table_privilege('run_metadata', 'INSERT')"""


@dataclass(slots=True)
class _PendingAppend:
    info: RunInfo
    seq: int
    bodies: Sequence[bytes]
    stored: asyncio.Future[bool]

    def build_header(self) -> tuple[object, int, int, list[str]]:
        """Return the entry for `outlast_append`. Only a run's first append needs its metadata."""
        info = self.info
        if self.seq > 1:
            return replace(info, metadata=NO_METADATA), self.seq - 1, len(self.bodies), []
        row = dict(zip(COLUMNS, encode_run_row(info), strict=True))
        return row, 0, len(self.bodies), compute_digests(info.metadata)


class PostgresJournal(Journal):
    shares_live_events = True
    id: str
    """Identifies the journal, independently of the URL that is used to reach it."""
    _session: LockSession

    def __init__(self, database: Database, db: Connection) -> None:
        super().__init__()
        self.name = database.name
        self.on_idle: Callable[[str | None], None] = lambda id: None
        """Called with the id of each run that ends or waits, or None if any may be missed."""
        self._database = database
        self._sender_id = secrets.token_hex(6)
        self._writer = ReconnectingConnection(database)
        self._readers = [
            *(ReconnectingConnection(database) for _ in range(_READER_COUNT - 1)),
            ReconnectingConnection(database, db),
        ]
        self._idle_readers: asyncio.LifoQueue[ReconnectingConnection] = asyncio.LifoQueue()
        for reader in self._readers:
            self._idle_readers.put_nowait(reader)
        self._pending_appends: list[_PendingAppend] = []
        self._outbox = Outbox()
        self._inbox = Inbox()
        self._write_task: asyncio.Task[None] | None = None
        self._live_timer: asyncio.TimerHandle | None = None
        self._frozen_keys: set[int] = set()
        self._frozen_keys_expiry = 0.0
        self._frozen_keys_lock = asyncio.Lock()

    @classmethod
    async def open(cls, url: str) -> Self:
        """Connect to `url`. An unavailable server is an error here; later outages are retried."""
        database = Database(url)
        db = None
        try:
            db = await database.connect_and_detect_pooler()
            self = cls(database, db)
            self.id = await schema.apply_migrations(db, self)
            await self._open_session(database, db)
        except BaseException as error:
            if db:
                db.terminate()
            if isinstance(error, DATABASE_ERRORS):
                raise database.translate_error(error) from None
            raise error from None
        files = Path(get_setting("OUTLAST_FILES") or get_data_directory() / f"files-{self.id}")
        self.files_directory = files.expanduser().resolve()
        self.private_paths = [self.files_directory]
        return self

    async def _open_session(self, database: Database, db: Connection) -> None:
        direct_url = get_setting("OUTLAST_JOURNAL_DIRECT") if database.is_pooled else None
        if direct_url:
            database = await self._validate_direct_database(Database(direct_url))
        channel = f"outlast_{self.id}"
        self._session = LockSession(
            database, channel, self._listeners, self._handle_notification, self._catch_up
        )
        try:
            await self._session.open(db)
        except BaseException:
            await self._session.close()
            raise

    async def _validate_direct_database(self, direct: Database) -> Database:
        try:
            db = await direct.connect_and_detect_pooler()
        except DATABASE_ERRORS as error:
            raise direct.translate_error(error) from None
        try:
            if await schema.read_journal_id(db) != self.id:
                raise UsageError(
                    f"OUTLAST_JOURNAL_DIRECT ({direct.name}) is not the journal {self.name}. "
                    "Set it to a URL of the same database."
                )
        finally:
            await db.close()
        return direct

    async def append(
        self, before: RunInfo | None, after: RunInfo, seq: int, bodies: Sequence[bytes]
    ) -> bool:
        append = _PendingAppend(after, seq, bodies, asyncio.get_running_loop().create_future())
        self._pending_appends.append(append)
        self._schedule_write()
        if await append.stored:
            return True
        if before and not await self._select("id = $1 AND created = $2", after.id, after.created):
            raise UnknownRunError(after.id)
        return False

    def broadcast(self, id: str, event: LiveEvent) -> None:
        self.notify(id, event)
        if self._session.is_connected:  # during an outage, live events reach only this process
            self._outbox.add(id, event)
            if not self._live_timer:
                loop = asyncio.get_running_loop()
                self._live_timer = loop.call_later(_LIVE_EVENT_DELAY_SECONDS, self._schedule_write)

    def _schedule_write(self) -> None:
        if self._live_timer:
            self._live_timer.cancel()
            self._live_timer = None
        self._write_task = self._write_task or asyncio.create_task(self._write_pending())

    async def _write_pending(self) -> None:
        try:
            while self._pending_appends or (self._outbox and not self._live_timer):
                await self._write_batch(self._take_batch())
        finally:
            self._write_task = None

    def _take_batch(self) -> list[_PendingAppend]:
        size = count = 0
        while count < len(self._pending_appends) and size < _MAX_BATCH_BYTES:
            size += sum(map(len, self._pending_appends[count].bodies))
            count += 1
        batch, self._pending_appends = self._pending_appends[:count], self._pending_appends[count:]
        # All processes lock rows in id order, so two batches can't deadlock.
        pending = (append for append in batch if not append.stored.done())
        return sorted(pending, key=lambda append: append.info.id)

    async def _write_batch(self, batch: list[_PendingAppend]) -> None:
        try:
            outcomes = await self._commit_batch(batch)
        except Exception as error:
            # One invalid append must not fail the others.
            if len(batch) > 1 and self._session.is_connected:
                for append in batch:
                    await self._write_batch([append])
                return
            for append in batch:
                if not append.stored.done():
                    append.stored.set_exception(error)
            return
        for append, stored in zip(batch, outcomes, strict=True):
            if not append.stored.done():
                append.stored.set_result(stored)
            elif stored:  # the writer was cancelled, so it will not notify the listeners
                self.notify(append.info.id, append.seq + len(append.bodies) - 1)

    async def _commit_batch(self, batch: list[_PendingAppend]) -> list[bool]:
        headers = msgspec.json.encode([append.build_header() for append in batch]).decode()
        bodies = [body.decode() for append in batch for body in append.bodies]
        live_chunks = list(self._outbox.drain_chunks())
        channels = [self._session.get_run_channel(id) for id, _ in live_chunks]
        messages = [f"{self._sender_id} {chunk}" for _, chunk in live_chunks]
        arguments = (headers, bodies, self._session.channel, self._sender_id, channels, messages)
        reconnect_count = self._writer.reconnect_count
        rows = await self._writer.execute_with_retry(lambda db: db.fetch(_APPEND, *arguments))
        if self._writer.reconnect_count == reconnect_count:
            return [stored for (stored,) in rows]
        # The attempt whose response was lost may have committed. Each event contains its timestamp,
        # so no other writer can have stored the same bytes.
        return [
            stored or await self._is_stored(append)
            for append, (stored,) in zip(batch, rows, strict=True)
        ]

    async def _is_stored(self, append: _PendingAppend) -> bool:
        bodies = await self._fetch_bodies(append.info.id, append.seq - 1, len(append.bodies))
        return bodies == list(append.bodies)

    def _handle_notification(self, channel_run_id: str | None, message: str) -> None:
        sender_id, _, payload = message.partition(" ")
        if channel_run_id is None:
            seq, status, id = payload.split(" ", 2)
            if sender_id != self._sender_id:
                self.notify(id, int(seq))
            if status not in ("queued", "running"):
                self.on_idle(id)
        elif sender_id != self._sender_id:
            for event in self._inbox.add(payload):
                self.notify(channel_run_id, event)

    async def _catch_up(self, db: Connection) -> None:
        """Notify the listeners of the appends that were missed while the session was down."""
        for id, seq in await db.fetch(
            "SELECT id, seq FROM runs WHERE id = ANY($1)", [*self._listeners]
        ):
            self.notify(id, seq)
        self.on_idle(None)

    @contextmanager
    def watch(self, id: str, listener: Listener) -> Iterator[None]:
        if id not in self._session.acquired_ids:
            self._session.request_sync()
        with super().watch(id, listener):
            yield

    async def flush(self) -> None:
        """Do nothing: every commit is flushed before it becomes visible."""

    async def _fetch_bodies(self, id: str, after: int, limit: int) -> list[bytes]:
        return [body.encode() for (body,) in await self._query(_SELECT_EVENTS, id, after, limit)]

    async def read_events_of_types(self, ids: Sequence[str], types: Sequence[str]) -> list[Any]:
        rows = await self._query(_SELECT_EVENTS_OF_TYPES, ids, types)
        return [(run_id, body.encode()) for run_id, body in rows]

    async def _concatenate_events(self, cursors: Sequence[tuple[int, int]], limit: int) -> bytes:
        [(text,)] = await self._query(_CONCATENATE_EVENTS, *zip(*cursors, strict=True), limit)
        return str(text).encode()

    async def read_encoded_events(self, id: str, after: int, limit: int) -> list[bytes]:
        bodies = await self._fetch_bodies(id, after, limit)
        if bodies and id in self._listeners and id not in self._session.desired_ids:
            await self._session.synchronize()  # a reply must not overtake its deltas
        return bodies

    async def _query(self, sql: str, *parameters: Any) -> list[Any]:
        values = [
            sanitize_for_storage(value) if isinstance(value, str) else value for value in parameters
        ]
        reader = await self._idle_readers.get()
        try:
            rows = await reader.execute_with_retry(lambda db: db.fetch(sql, *values))
            return [tuple(row) for row in rows]
        finally:
            self._idle_readers.put_nowait(reader)

    async def delete(self, ids: Sequence[str]) -> None:
        for start in range(0, len(ids), _DELETE_BATCH_SIZE):
            batch = ids[start : start + _DELETE_BATCH_SIZE]
            await self._query("DELETE FROM runs WHERE id = ANY($1)", batch)

    async def try_acquire_lock(self, id: str) -> bool:
        session = self._session
        is_acquired = False
        if id in session.desired_ids:
            return False
        session.desired_ids.add(id)
        try:
            await session.synchronize()
            is_acquired = id in session.acquired_ids
            if not is_acquired and session.lock_error:
                raise self._database.translate_error(session.lock_error)
        finally:
            if not is_acquired:
                session.desired_ids.discard(id)
                session.request_sync()  # the lock may have been requested already
        return is_acquired

    async def take_over_stale_lock(self, id: str) -> bool:
        """Like `try_acquire_lock`, but also return True if the lock's holder is frozen.

        The lock itself is then acquired later, once it is free.
        """
        if await self.try_acquire_lock(id):
            return True
        frozen_keys = await self._fetch_frozen_keys()
        if id in self._session.desired_ids or self._session.get_lock_key(id) not in frozen_keys:
            return False
        self._session.desired_ids.add(id)
        return True

    async def _fetch_frozen_keys(self) -> set[int]:
        """Return the lock keys of frozen sessions. Concurrent callers share one query."""
        async with self._frozen_keys_lock:
            if time.monotonic() > self._frozen_keys_expiry:
                self._frozen_keys = {key for (key,) in await self._query(_SELECT_FROZEN_LOCKS)}
                self._frozen_keys_expiry = time.monotonic() + _FROZEN_KEYS_TTL_SECONDS
            return self._frozen_keys

    async def release_lock(self, id: str) -> None:
        await self._session.release_locks({id})

    async def is_locked(self, id: str) -> bool:
        return await self._session.is_locked(id)

    async def verify_writable(self) -> None:
        if await self._query(_SELECT_CAN_WRITE) != [(True,)]:
            raise JournalError(
                f"The database user can't write to the journal {self.name}. "
                "Grant it all privileges on the tables."
            )

    async def close(self) -> None:
        self._schedule_write()
        if self._write_task:
            await asyncio.wait([self._write_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        await self._session.close()
        self._database.is_closed = True  # this fails the appends that are still being retried
        for connection in (self._writer, *self._readers):
            connection.close()
