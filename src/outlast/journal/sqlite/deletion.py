"""Deleting runs from SQLite, in transactions that are small enough for a full disk.

A run is removed in one transaction, which leaves a tombstone: a row of `events` whose key is the
run's negated number. Its events are then purged in batches, and the tombstone last. Until then
no new run gets that number, and after a crash the next deletion finishes the purge.
"""

import sqlite3
from collections.abc import Callable
from contextlib import suppress

from outlast.journal.sqlite.connection import is_full
from outlast.journal.sqlite.reserved_space import SpaceReserve

NEXT_RUN_NUMBER = """1 + max(
    coalesce((SELECT max(number) FROM runs), 0), coalesce(-(SELECT min(key) FROM events), 0))"""

type Step = Callable[[sqlite3.Connection, int], bool]
"""Processes up to `max_count` items in one transaction, and returns True if more may remain."""

_INSERT_TOMBSTONE = "INSERT INTO events SELECT -number, x'' FROM runs WHERE id = ?"
_PURGE = """DELETE FROM events WHERE key IN (
    SELECT key FROM events WHERE key BETWEEN ?1 << 32 AND (?1 << 32) + 0xFFFFFFFF LIMIT ?2)"""


def remove_runs(ids: list[str], connection: sqlite3.Connection, max_count: int) -> bool:
    """Delete the last `max_count` runs of `ids`, and remove them from that list."""
    batch = list(zip(ids[-max_count:]))
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        connection.executemany(_INSERT_TOMBSTONE, batch)
        connection.executemany("DELETE FROM runs WHERE id = ?", batch)
    del ids[-max_count:]
    return bool(ids)


def purge_events(connection: sqlite3.Connection, max_count: int) -> bool:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        while max_count > 0:
            [(key,)] = connection.execute("SELECT min(key) FROM events WHERE key < 0")
            if key is None:
                return False
            max_count -= connection.execute(_PURGE, (-key, max_count)).rowcount
            if max_count > 0:
                max_count -= connection.execute("DELETE FROM events WHERE key = ?", [key]).rowcount
    return True


def free_pages(connection: sqlite3.Connection, max_count: int) -> bool:
    [(count_before,)] = connection.execute("PRAGMA freelist_count")
    connection.executescript(f"PRAGMA incremental_vacuum({max_count})")
    [(count_after,)] = connection.execute("PRAGMA freelist_count")
    return bool(0 < count_after < count_before)


def truncate_log(connection: sqlite3.Connection) -> None:
    """Merge the log into the database, unless a reader or the lack of space prevents it."""
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def execute_step(
    step: Step, batch_size: int, reserve: SpaceReserve, connection: sqlite3.Connection
) -> bool:
    """Execute `step`. On a full disk, release `reserve` and retry with smaller batches."""
    while True:
        try:
            return step(connection, max(batch_size, 1))
        except sqlite3.Error as error:
            if not is_full(error) or batch_size == 0:
                raise
        reserve.release()
        truncate_log(connection)
        batch_size //= 4
