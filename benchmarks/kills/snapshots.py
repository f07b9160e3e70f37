"""The contents of a journal, read with SQL and without changing the journal."""

import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from outlast.events import Event
from outlast.journal import codec

JOURNAL_NAME = "journal.db"
JOURNAL_FILE_NAMES = [JOURNAL_NAME + suffix for suffix in ("", "-wal", "-journal")]


@dataclass(frozen=True)
class Snapshot:
    histories: dict[str, list[Event]] = field(default_factory=dict)
    statuses: dict[str, str] = field(default_factory=dict)
    memories: dict[str, str] = field(default_factory=dict)
    """The texts, by id."""

    def select_events[E](self, event_class: type[E], run_id: str | None = None) -> Iterator[E]:
        """Yield the events of `event_class` in one run, or in all of them."""
        histories = [self.histories.get(run_id, [])] if run_id else self.histories.values()
        return (event for items in histories for event in items if isinstance(event, event_class))


def _build_snapshot(event_rows: Iterable, memory_rows: Iterable) -> Snapshot:
    snapshot = Snapshot(memories=dict(memory_rows))
    for run_id, status, body in event_rows:
        snapshot.statuses[run_id] = status
        snapshot.histories.setdefault(run_id, []).append(codec.decode(body))
    return snapshot


def read_journal_files(directory: Path) -> dict[str, bytes]:
    paths = (directory / name for name in JOURNAL_FILE_NAMES)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def read_sqlite_snapshot(files: Mapping[str, bytes]) -> Snapshot:
    """Open a copy of `files`, so that the next victim has to recover the originals itself.

    Raise sqlite3.DatabaseError if they are corrupt.
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        with closing(sqlite3.connect(Path(directory, JOURNAL_NAME))) as db:
            if (problems := db.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                raise sqlite3.DatabaseError(problems)
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                return Snapshot()
            events = "SELECT id, status, body FROM events JOIN runs ON number = key >> 32"
            return _build_snapshot(
                db.execute(f"{events} ORDER BY key"), db.execute("SELECT id, text FROM memories")
            )


def read_postgres_snapshot(postgres, url: str) -> Snapshot:
    """Read both tables in one statement, and so at one instant."""
    query = """SELECT json_build_array(
        (SELECT json_agg(json_build_array(id, status, body) ORDER BY run, events.seq)
            FROM events JOIN runs ON number = run),
        (SELECT json_agg(json_build_array(id, text)) FROM memories))"""
    event_rows, memory_rows = (rows or [] for rows in json.loads(postgres.sql(query, url)))
    return _build_snapshot(
        [(run_id, status, body.encode()) for run_id, status, body in event_rows], memory_rows
    )
