"""Reading a SQLite journal without writing any file, as on a read-only or a full disk."""

import sqlite3
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from outlast.journal.sqlite.connection import open_connection
from outlast.journal.sqlite.schema import APPLICATION_ID, FORMAT_1_VIEWS, HEADER_QUERY

_VFS_WITHOUT_LOCKS = "win32-none" if sys.platform == "win32" else "unix-none"

type _Snapshot = dict[str, tuple[int, ...]]
"""The status of each of the database's files that exists, by its suffix."""


class ReadOnlyDatabase:
    """SQLite can coordinate with writers only through an existing `-shm` file.

    Without one there is no writer, but one may start, through another mount or as another user. So
    a query is repeated on a new connection if the files have changed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._snapshot: _Snapshot | None = None
        self._has_format_1_views = False

    def fetch(self, sql: str, parameters: Any = ()) -> list[Any]:
        with self._lock:
            while True:
                snapshot = self._take_snapshot()
                try:
                    rows = self._connect(snapshot).execute(sql, parameters).fetchall()
                except sqlite3.Error:
                    if self._take_snapshot() == snapshot:
                        raise
                else:
                    if self._take_snapshot() == snapshot:
                        return rows

    def _take_snapshot(self) -> _Snapshot:
        snapshot: _Snapshot = {}
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                status = Path(f"{self._path}{suffix}").stat()
                snapshot[suffix] = status.st_ino, status.st_size, status.st_mtime_ns
        if "-wal" in snapshot and "-shm" in snapshot:  # SQLite follows changes of the content
            return {suffix: status[:1] for suffix, status in snapshot.items()}
        return snapshot

    def _connect(self, snapshot: _Snapshot) -> sqlite3.Connection:
        if self._connection and snapshot == self._snapshot:
            # A writer may have migrated the database, whose new tables the views would hide.
            is_migrated = self._has_format_1_views and not _has_format_1(self._connection)
            if not is_migrated:
                return self._connection
        self._disconnect()
        uri = f"{self._path.as_uri()}?mode=ro"
        if "-wal" not in snapshot:
            connection = open_connection(f"{uri}&immutable=1")
        elif "-shm" in snapshot:
            connection = open_connection(f"{uri}&readonly_shm=1")
        else:
            # In this mode the index of the log is built in memory.
            connection = open_connection(f"{uri}&vfs={_VFS_WITHOUT_LOCKS}")
            connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        connection.execute("PRAGMA temp_store=MEMORY")
        self._connection = connection
        self._snapshot = None
        self._has_format_1_views = _has_format_1(connection)
        if self._has_format_1_views:
            for statement in FORMAT_1_VIEWS:
                connection.execute(statement)
        self._snapshot = snapshot
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        """Close the connection. The next `fetch` reconnects."""
        with self._lock:
            self._disconnect()


def _has_format_1(connection: sqlite3.Connection) -> bool:
    [(version, application_id, _)] = connection.execute(HEADER_QUERY)
    return (version, application_id) == (1, APPLICATION_ID)
