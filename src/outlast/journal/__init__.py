"""Storage of runs: SQLite by default, or PostgreSQL."""

import os
from pathlib import Path

from outlast.core.errors import UsageError
from outlast.journal.base import Journal
from outlast.system.settings import get_data_directory, get_setting
lazy from outlast.journal.postgres.journal import PostgresJournal
lazy from outlast.journal.sqlite.journal import SQLiteJournal

Location = str | os.PathLike[str]


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def get_default_path() -> Path:
    return get_data_directory() / "journal.db"


def resolve_location(location: Location | None = None) -> str:
    """Return `location`, or the default journal's, as an absolute path or a PostgreSQL URL."""
    raw_location = os.fspath(location or get_setting("OUTLAST_JOURNAL") or get_default_path())
    if is_postgres(raw_location):
        return raw_location
    if "://" in raw_location or raw_location == ":memory:":
        scheme = raw_location.partition("://")[0]
        raise UsageError(
            f"journal must be a file path or a postgresql:// URL; '{scheme}' is not supported."
        )
    return str(Path(raw_location).expanduser().absolute())


async def open_journal(location: str) -> Journal:
    if is_postgres(location):
        return await PostgresJournal.open(location)
    return await SQLiteJournal.open(Path(location))
