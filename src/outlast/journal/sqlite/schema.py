"""The SQLite tables, their migrations, and the header that identifies a journal."""

import sqlite3

from outlast.core.errors import JournalError
from outlast.journal.base import Journal

APPLICATION_ID = int.from_bytes(b"OUTL")

MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
            status TEXT NOT NULL, model TEXT NOT NULL, steps INTEGER NOT NULL,
            input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, cost REAL,
            created REAL NOT NULL, updated REAL NOT NULL, parent TEXT, host TEXT NOT NULL,
            title TEXT NOT NULL, prompt TEXT NOT NULL
        )""",
        "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX unfinished_runs ON runs (status) WHERE status <> 'completed'",
        # The key is the run's number times 2**32, plus seq: a run's events are adjacent, and
        # an append writes no index.
        "CREATE TABLE events (key INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    ],
    # Format 2 also adds event fields, which `format_1` fills in on reading.
    [
        "ALTER TABLE runs ADD COLUMN metadata TEXT NOT NULL DEFAULT '{}'",
        # One row for each key of a run's metadata. See `compute_digests`.
        """CREATE TABLE run_metadata (
            run INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (run, digest)
        ) WITHOUT ROWID""",
        "CREATE INDEX runs_by_metadata ON run_metadata (digest, run)",
        """CREATE TRIGGER delete_run_metadata AFTER DELETE ON runs BEGIN
            DELETE FROM run_metadata WHERE run = old.number;
        END""",
        "ALTER TABLE runs ADD COLUMN wake_at REAL",
        """CREATE INDEX runs_by_wake_at ON runs (agent, wake_at)
            WHERE wake_at IS NOT NULL AND parent IS NULL""",
        "ALTER TABLE runs ADD COLUMN is_sleeping INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN is_workflow INTEGER NOT NULL DEFAULT 0",
        "CREATE TABLE schedules (name TEXT PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID",
        """CREATE TABLE memories (
            id TEXT PRIMARY KEY, namespace TEXT NOT NULL, text TEXT NOT NULL,
            created REAL NOT NULL, run_id TEXT NOT NULL, eval_run_id TEXT
        )""",
        "CREATE INDEX memories_by_namespace ON memories (namespace, eval_run_id, created)",
        "CREATE INDEX eval_memories ON memories (eval_run_id) WHERE eval_run_id IS NOT NULL",
        """CREATE TRIGGER delete_eval_memories AFTER DELETE ON runs BEGIN
            DELETE FROM memories WHERE eval_run_id = old.id;
        END""",
    ],
    [
        # A cache for searches. See `RunWordCache`.
        """CREATE TABLE run_words (
            run INTEGER PRIMARY KEY, id TEXT NOT NULL, updated REAL NOT NULL, words TEXT NOT NULL
        )""",
        """CREATE TRIGGER delete_run_words AFTER DELETE ON runs BEGIN
            DELETE FROM run_words WHERE run = old.number;
        END""",
    ],
]
"""The format version is the number of applied migrations. Append only; never edit one."""

FORMAT_1_VIEWS = [
    """CREATE TEMP VIEW runs AS SELECT *, '{}' AS metadata, NULL AS wake_at,
        0 AS is_sleeping, 0 AS is_workflow FROM main.runs""",
    "CREATE TEMP TABLE schedules (name, body)",
    "CREATE TEMP TABLE memories (id, namespace, text, created, run_id, eval_run_id)",
    "CREATE TEMP TABLE run_metadata (run, digest)",
]
"""Give a format 1 database that cannot be migrated the current tables, for one connection."""

HEADER_QUERY = """SELECT *, (SELECT count(*) FROM sqlite_master)
    FROM pragma_user_version, pragma_application_id"""


def read_version(db: sqlite3.Connection, journal: Journal) -> int:
    """Return the format version of `db`, which is 0 if it is empty."""
    return validate_header(db.execute(HEADER_QUERY).fetchone(), journal)


def validate_header(header: tuple[int, int, int], journal: Journal) -> int:
    """Return the format version in `header`, the row of HEADER_QUERY.

    Raise JournalError if the database is another program's, or has a newer format.
    """
    version, application_id, table_count = header
    if application_id != APPLICATION_ID and (table_count or version):
        raise JournalError(
            f"{journal.name} is another program's database. Use a separate file for the journal."
        )
    if version > len(MIGRATIONS):
        raise journal.build_version_error(version, len(MIGRATIONS))
    return int(version)


def apply_migrations(db: sqlite3.Connection, journal: Journal) -> None:
    """Apply all pending migrations in one transaction."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = read_version(db, journal)  # another process may have migrated first
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                db.execute(statement)
        write_application_id(db)
        db.execute(f"PRAGMA user_version={len(MIGRATIONS)}")


def write_application_id(db: sqlite3.Connection) -> None:
    """Mark the file as a journal. Repeating this performs a write that changes no data."""
    db.execute(f"PRAGMA application_id={APPLICATION_ID}")
