"""The default journal: one SQLite file that any number of processes share.

A commit only writes to the operating system's page cache, which takes microseconds, so it runs on
the event loop. Operations that block on the disk (flushes, checkpoints, searches) run in threads.
"""

import asyncio
import json
import logging
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from outlast.core.errors import JournalError, UnknownRunError
from outlast.core.metadata import compute_digests
from outlast.core.run_info import RunInfo
from outlast.journal.base import (
    ABRIDGING_PATCH,
    COLUMNS,
    MAX_UNABRIDGED_BYTES,
    RUN_SEPARATOR,
    Journal,
    Listener,
    decode_run_row,
    encode_run_row,
    find_changed_columns,
)
from outlast.journal.sqlite import connection, deletion, schema, shared_lock
from outlast.journal.sqlite.readonly import ReadOnlyDatabase
from outlast.journal.sqlite.reserved_space import SpaceReserve
from outlast.journal.sqlite.wal import WriteAheadLog
from outlast.system import forks
from outlast.system.file_locks import LockFile
from outlast.system.threads import run_in_thread

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 15.0
_POLL_INTERVAL_SECONDS = 0.04
_RUN_BATCH_SIZE = 200
_EVENT_BATCH_SIZE = 4000
_PAGE_BATCH_SIZE = 4000
_PAGE_BYTES = 4096

_RUN_KEY_RANGE = "key BETWEEN (number << 32) + ?2 + 1 AND (number << 32) + 0xFFFFFFFF"
_INSERT_RUN = f"""INSERT INTO runs (number, {", ".join(COLUMNS)})
    VALUES ({deletion.NEXT_RUN_NUMBER}, {", ".join("?" * len(COLUMNS))})"""
_INSERT_DIGEST = "INSERT INTO run_metadata VALUES (?, ?)"
# `created` distinguishes a run from a deleted one with the same id.
_INSERT_EVENT = (
    "INSERT INTO events SELECT (number << 32) + ?, ? FROM runs WHERE id = ? AND created = ?"
)
_SELECT_EVENTS = (
    f"SELECT body FROM runs, events WHERE id = ?1 AND {_RUN_KEY_RANGE} ORDER BY key LIMIT ?3"
)
# Each body starts with `{"type":"`, so the rest of it need not be parsed.
_SELECT_EVENTS_OF_TYPES = """SELECT runs.id, body
    FROM json_each($1) CROSS JOIN runs CROSS JOIN events
    WHERE runs.id = value AND events.key BETWEEN number << 32 AND (number << 32) + 0xFFFFFFFF
    AND CAST(substr(body, 10, instr(substr(body, 10, 32), x'22') - 1) AS TEXT)
        IN (SELECT value FROM json_each($2))"""
_CONCATENATE_EVENTS = f"""SELECT CAST(group_concat(coalesce((
    SELECT group_concat(
        CASE WHEN length(body) > {MAX_UNABRIDGED_BYTES} AND json_valid(CAST(body AS TEXT))
        THEN json_patch(CAST(body AS TEXT), '{ABRIDGING_PATCH}') ELSE body END
    ) FROM events WHERE events.key BETWEEN cursors.value + 1 AND cursors.value + $2
), ''), $3) AS BLOB) FROM json_each($1) AS cursors"""
_SELECT_INFO = f"SELECT {', '.join(COLUMNS)} FROM runs WHERE id = ?"
_SELECT_LATEST_SEQS = f"""SELECT id,
    (SELECT max(key) FROM events WHERE {_RUN_KEY_RANGE}) & 0xFFFFFFFF
    FROM runs WHERE id IN (SELECT value FROM json_each(?1))"""


class _PendingWrite(msgspec.Struct, eq=False):
    before: RunInfo | None
    after: RunInfo
    seq: int
    bodies: Sequence[bytes]
    is_stored: bool | None = None
    is_run_deleted: bool = False


class SQLiteJournal(Journal):
    _db: sqlite3.Connection
    _shared_lock_key: tuple[int, int]
    _wal: WriteAheadLog

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path = path.resolve()
        self.name = str(path)
        self.files_directory = Path(f"{path}-files")
        suffixes = ("", "-wal", "-shm", "-locks", "-reserve", "-files")
        self.private_paths = [Path(f"{path}{suffix}") for suffix in suffixes]
        self._locks = LockFile(Path(f"{path}-locks"))
        self._reserve = SpaceReserve(path)
        self._read_only: ReadOnlyDatabase | None = None
        """Set while the disk is read-only or full. `_db`, `_pin` and `_wal` are then unset."""
        self._locked_ids: set[str] = set()
        self._pending_writes: list[_PendingWrite] = []
        self._can_commit = asyncio.Event()
        self._can_commit.set()
        self._background_connection: sqlite3.Connection | None = None
        self._background_lock = threading.Lock()
        self._flushed_version = self._polled_version = -1
        self._checkpoint_task: asyncio.Task[None] | None = None
        self._poll_timer: asyncio.TimerHandle | None = None
        self._is_inherited = self._is_closed = False
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._is_inherited = True
        self._locked_ids.clear()

    def _call_without_fork[T](self, operation: Callable[..., T], *args: Any) -> T:
        """Call `operation` with fork() postponed, so that no child inherits a held lock.

        Every use of a connection must go through this method.
        """
        if self._is_inherited:
            raise self.build_inherited_error()
        with forks.postpone_fork():
            return operation(*args)

    @classmethod
    async def open(cls, path: Path) -> Self:
        self = cls(path)
        await self._execute_with_retry(self._connect, threaded=True)
        return self

    def _connect(self) -> None:
        try:
            self._connect_for_writing()
        except (sqlite3.Error, OSError) as error:
            if not (connection.is_unwritable(error) and self.path.is_file()):
                raise
            with ExitStack() as cleanup:
                database = ReadOnlyDatabase(self.path)
                cleanup.callback(database.close)
                [header] = database.fetch(schema.HEADER_QUERY)
                if not schema.validate_header(header, self):  # it has no tables yet
                    raise
                cleanup.pop_all()
            self._read_only = database

    def _connect_for_writing(self) -> None:
        with ExitStack() as cleanup:
            db = connection.open_database(self.path, self)
            cleanup.callback(db.close)
            db.execute(_SELECT_INFO, [""]).fetchall()  # the first read creates the WAL files
            wal = WriteAheadLog(self.path)
            cleanup.callback(wal.close)
            self._db, self._wal, self._shared_lock_key = (
                db,
                wal,
                shared_lock.acquire_lock(self.path),
            )
            cleanup.pop_all()

    def _upgrade_connection(self) -> None:
        """Make a read-only journal writable, or raise the error that still prevents that."""
        if self._read_only:
            self._read_only.close()
            self._connect_for_writing()
            self._read_only = None

    async def _execute_with_retry[T](
        self,
        operation: Callable[..., T],
        *args: Any,
        threaded: bool = False,
        start_time: float = 0.0,
    ) -> T:
        """Call `operation`, retrying while the database is busy, without blocking the event loop.

        Raise JournalError for any other error, or LOCK_TIMEOUT_SECONDS after `start_time`, which
        defaults to the time of the first failure.
        """
        delay_seconds = 0.0005
        while True:
            try:
                if threaded:
                    return await run_in_thread(self._call_without_fork, operation, *args)
                return self._call_without_fork(operation, *args)
            except (sqlite3.Error, OSError) as error:
                start_time = start_time or time.monotonic()
                if (
                    not connection.is_busy(error)
                    or time.monotonic() > start_time + LOCK_TIMEOUT_SECONDS
                ):
                    raise connection.translate_error(error, self) from None
            await asyncio.sleep(delay_seconds * random.random())
            delay_seconds = min(delay_seconds * 2, 0.02)

    def _run_on_background_connection[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        with self._background_lock:
            if not self._background_connection:
                self._background_connection = connection.connect(self.path)
                # Keep the cache small: any thread may fill it, and each thread's allocator retains
                # that memory.
                self._background_connection.execute("PRAGMA cache_size=-200")
                # Overwrite a deleted row in the page that it shared with other rows.
                self._background_connection.execute("PRAGMA secure_delete=FAST")
            return operation(self._background_connection)

    async def append(
        self, before: RunInfo | None, after: RunInfo, seq: int, bodies: Sequence[bytes]
    ) -> bool:
        if self._read_only:
            await self._execute_with_retry(self._upgrade_connection)
        write = _PendingWrite(before, after, seq, bodies)
        start_time = time.monotonic()
        self._pending_writes.append(write)
        try:
            if len(self._locked_ids) > 1:
                await asyncio.sleep(0)  # let other runs add their writes to the same commit
            while write.is_stored is None and not self._can_commit.is_set():
                await self._can_commit.wait()  # only one task retries a busy database
            if write.is_stored is None:
                self._can_commit.clear()
                try:
                    await self._execute_with_retry(
                        self._commit_with_recovery, start_time=start_time
                    )
                finally:
                    self._can_commit.set()
        finally:
            if write.is_stored is None:
                self._pending_writes.remove(write)
        if write.is_run_deleted:
            raise UnknownRunError(after.id)
        return bool(write.is_stored)

    def _commit_with_recovery(self) -> None:
        try:
            self._commit_writes()
        except (sqlite3.Error, OSError) as error:
            if not connection.is_full(error):
                raise
            self._reserve.reset()
            deletion.truncate_log(self._db)  # the log itself may be what fills the disk
            self._commit_writes()

    def _commit_writes(self) -> None:
        writes = self._pending_writes
        sizes = [len(body) for write in writes for body in write.bodies]
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            # A row that does not fit in a page leaves up to its own size unused there.
            self._reserve.reserve_bytes(db, sum(size + min(size, _PAGE_BYTES) for size in sizes))
            self._wal.preallocate()
            outcomes = [self._execute_write(write) for write in writes]
        for write, is_stored in zip(writes, outcomes, strict=True):
            write.is_stored = is_stored
        self._pending_writes = []
        self._record_commit()

    def _record_commit(self) -> None:
        self._wal.is_dirty = True
        if not self._checkpoint_task and self._wal.needs_checkpoint():
            self._checkpoint_task = asyncio.create_task(self._run_checkpoint())

    def _execute_write(self, write: _PendingWrite) -> bool:
        """Execute `write`, and return False on a conflict.

        A conflict fails the first statement, so there is nothing to roll back.
        """
        db = self._db
        before = write.before
        after = write.after
        try:
            if before is None:
                number = db.execute(_INSERT_RUN, encode_run_row(after)).lastrowid
                for digest in compute_digests(after.metadata):
                    db.execute(_INSERT_DIGEST, (number, digest))
            rows = [(*row, after.id, after.created) for row in enumerate(write.bodies, write.seq)]
            if not db.executemany(_INSERT_EVENT, rows).rowcount:
                write.is_run_deleted = True
                return False
        except sqlite3.IntegrityError:
            return False
        if before and (changed_columns := find_changed_columns(before, after)):
            update = f"UPDATE runs SET {' = ?, '.join(changed_columns)} = ? WHERE id = ?"
            db.execute(update, (*changed_columns.values(), after.id))
        return True

    async def _run_checkpoint(self) -> None:
        def checkpoint(db: sqlite3.Connection) -> None:
            self._reserve.release_for_checkpoint()
            # Copies most pages without blocking writers.
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            db.execute("PRAGMA busy_timeout=100")
            try:
                db.execute("PRAGMA wal_checkpoint(RESTART)")
                # Trigger the WAL's reset in this thread, since that write blocks on the disk.
                schema.write_application_id(db)
            finally:
                db.execute("PRAGMA busy_timeout=0")

        with suppress(sqlite3.Error):  # the WAL retains the data until the next checkpoint
            await run_in_thread(
                self._call_without_fork, self._run_on_background_connection, checkpoint
            )
        self._checkpoint_task = None

    async def flush(self) -> None:
        if self._read_only:
            return
        try:
            await self._wal.flush()
        except FileNotFoundError:
            raise JournalError(
                f"The journal {self.name} was removed while in use, so the latest steps were "
                "not stored. Restart the program."
            ) from None
        except OSError as error:
            raise connection.translate_error(error, self) from None

    def is_removed(self) -> bool:
        return not self.path.exists() if self._read_only else self._wal.is_gone()

    def _fetch_rows(self, sql: str, *parameters: Any) -> list[Any]:
        if self._read_only:
            return self._read_only.fetch(sql, parameters)
        return self._db.execute(sql, parameters).fetchall()

    def _get_data_version(self) -> int:
        """Return a number that changes whenever another connection commits."""
        return int(self._fetch_rows("PRAGMA data_version")[0][0])

    async def _record_read(self, rows: Sequence[Any]) -> None:
        """Make the next flush cover `rows`, which another process may not have flushed yet."""
        if rows and not (self._read_only or self._is_closed):
            version = await self._execute_with_retry(self._get_data_version)
            if version != self._flushed_version:
                self._flushed_version = version
                self._wal.is_dirty = True

    async def read_encoded_events(self, id: str, after: int, limit: int) -> list[bytes]:
        rows = await self._execute_with_retry(self._fetch_rows, _SELECT_EVENTS, id, after, limit)
        await self._record_read(rows)
        return [body for (body,) in rows]

    async def read_events_of_types(self, ids: Sequence[str], types: Sequence[str]) -> list[Any]:
        return await self._query(_SELECT_EVENTS_OF_TYPES, json.dumps(ids), json.dumps(types))

    async def _concatenate_events(self, cursors: Sequence[tuple[int, int]], limit: int) -> bytes:
        keys = json.dumps([(number << 32) + seq for number, seq in cursors])
        [(text,)] = await self._query(_CONCATENATE_EVENTS, keys, limit, RUN_SEPARATOR)
        return text or b""

    async def get_run_info(self, id: str) -> RunInfo | None:
        rows = await self._execute_with_retry(self._fetch_rows, _SELECT_INFO, id)
        await self._record_read(rows)
        return decode_run_row(rows[0]) if rows else None

    async def _query(self, sql: str, *parameters: Any) -> list[Any]:
        values = {str(number): value for number, value in enumerate(parameters, 1)}
        if self._read_only:  # not in a thread, where it could overlap `_upgrade_connection`
            return await self._execute_with_retry(self._read_only.fetch, sql, values)
        rows: list[Any] = await self._execute_with_retry(
            self._run_on_background_connection,
            lambda db: db.execute(sql, values).fetchall(),
            threaded=True,
        )
        await self._record_read(rows)
        return rows

    async def _poll(self, sql: str, *parameters: Any) -> list[Any]:
        # On the event loop, since the switch to a thread would cost more than the lookup.
        return await self._execute_with_retry(self._fetch_rows, sql.replace("$", "?"), *parameters)

    async def _write(self, sql: str, *parameters: Any) -> list[Any]:
        await self._execute_with_retry(self._upgrade_connection)
        rows = await self._query(sql, *parameters)
        self._record_commit()
        return rows

    async def delete(self, ids: Sequence[str]) -> None:
        try:
            if self._read_only:
                self._reserve.release()
                await self._execute_with_retry(self._upgrade_connection)
            remove_runs = partial(deletion.remove_runs, list(reversed(ids)))
            await self._execute_in_batches(remove_runs, _RUN_BATCH_SIZE)
            try:
                await self._execute_in_batches(deletion.purge_events, _EVENT_BATCH_SIZE)
                await self._execute_in_batches(deletion.free_pages, _PAGE_BATCH_SIZE)
            except JournalError as error:
                logger.warning("The next deletion will free these runs' space. %s", error)
            await self._execute_with_retry(
                self._run_on_background_connection, deletion.truncate_log, threaded=True
            )
        finally:
            self._reserve.reset()

    async def _execute_in_batches(self, step: deletion.Step, batch_size: int) -> None:
        execute = partial(deletion.execute_step, step, batch_size, self._reserve)
        while await self._execute_with_retry(
            self._run_on_background_connection, execute, threaded=True
        ):
            await asyncio.sleep(0.002)  # let other writers acquire the lock

    async def verify_writable(self) -> None:
        ((check_result,),) = await self._query("PRAGMA quick_check(1)")
        if check_result != "ok":
            raise self.build_corruption_error(" ".join(check_result.split()))
        await self._execute_with_retry(self._upgrade_connection)
        await self._execute_with_retry(
            self._run_on_background_connection, schema.write_application_id, threaded=True
        )

    async def try_acquire_lock(self, id: str) -> bool:
        if is_acquired := await self._execute_with_retry(self._locks.try_acquire, id):
            self._locked_ids.add(id)
        return is_acquired

    async def release_lock(self, id: str) -> None:
        if id in self._locked_ids:
            self._locked_ids.remove(id)
            self._locks.release(id)

    async def is_locked(self, id: str) -> bool:
        return await self._execute_with_retry(self._locks.is_held, id)

    @contextmanager
    def watch(self, id: str, listener: Listener) -> Iterator[None]:
        self._schedule_poll()
        with super().watch(id, listener):
            yield

    def _schedule_poll(self) -> None:
        if not self._poll_timer:
            self._poll_timer = asyncio.get_running_loop().call_later(
                _POLL_INTERVAL_SECONDS, self._poll_changes
            )

    def _poll_changes(self) -> None:
        """Notify all listeners with one query, which is skipped unless another connection wrote."""
        self._poll_timer = None
        if not self._listeners or self._is_inherited:
            return
        self._schedule_poll()
        # A persistent error is raised by the listener's next read.
        with suppress(sqlite3.Error), forks.postpone_fork():
            version = -1 if self._read_only else self._get_data_version()
            if self._read_only or version != self._polled_version:
                ids = msgspec.json.encode(list(self._listeners)).decode()
                for id, seq in self._fetch_rows(_SELECT_LATEST_SEQS, ids, 0):
                    self.notify(id, seq or 0)
                self._polled_version = version

    async def close(self) -> None:
        if self._is_closed or self._is_inherited:
            return
        self._is_closed = True
        if self._poll_timer:
            self._poll_timer.cancel()
        for id in list(self._locked_ids):
            await self.release_lock(id)
        if self._read_only:
            self._call_without_fork(self._read_only.close)
            return
        if self._checkpoint_task:
            await asyncio.wait([self._checkpoint_task])
        try:
            with suppress(JournalError):
                await self.flush()
            await run_in_thread(
                shared_lock.release_lock, self._shared_lock_key, self._close_connections
            )
        except RuntimeError:  # no thread can start while Python exits
            shared_lock.release_lock(self._shared_lock_key, self._close_connections)

    def _close_connections(self) -> None:
        self._wal.close()
        self._reserve.release_for_checkpoint()
        with self._background_lock:
            for db in filter(None, (self._background_connection, self._db)):
                db.close()
        if self.path.exists() and not Path(f"{self.path}-wal").exists():
            self._reserve.reset()  # this was the last connection, and it has merged the log
