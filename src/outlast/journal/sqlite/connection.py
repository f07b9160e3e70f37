"""SQLite connections, and the classification and translation of their errors."""

import errno
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from outlast.core.errors import JournalError
from outlast.journal.base import Journal
from outlast.journal.sqlite import schema
from outlast.journal.sqlite.wal import WAL_SIZE_LIMIT_BYTES
from outlast.system import forks

_creation_lock = forks.create_lock()
_inherited_connections: list[sqlite3.Connection] = []


class _Connection(sqlite3.Connection):
    def reset_after_fork(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # it is closed already
            self.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            _inherited_connections.append(self)


def open_connection(uri: str) -> sqlite3.Connection:
    """Open `uri`. Call this, and use the connection, only inside `forks.postpone_fork()`."""
    with _creation_lock:
        # A process's connections to a file share one record of its locks, and a child holds none
        # of the locks in its inherited record. Closing the last such connection discards it.
        while _inherited_connections:
            _inherited_connections.pop().close()
    connection = sqlite3.connect(
        uri, timeout=0, isolation_level=None, check_same_thread=False, factory=_Connection, uri=True
    )
    forks.register(connection)
    return connection


def connect(path: Path) -> sqlite3.Connection:
    """Open a connection with no busy timeout, and no automatic flushes or checkpoints."""
    db = open_connection(path.as_uri())
    try:
        db.executescript(
            "PRAGMA synchronous=NORMAL; PRAGMA wal_autocheckpoint=0;"
            f"PRAGMA checkpoint_fullfsync=ON; PRAGMA journal_size_limit={WAL_SIZE_LIMIT_BYTES}"
        )
    except BaseException:
        db.close()
        raise
    return db


def open_database(path: Path, journal: Journal) -> sqlite3.Connection:
    """Connect to `path`, and create or migrate the database if necessary."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of the file releases SQLite's locks, so no other thread may connect
    # during the creation.
    with _creation_lock, suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    # Otherwise SQLite would continue, and leave read-only files beside the database.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file or its disk is read-only")
    db = connect(path)
    try:
        version = schema.read_version(db, journal)
        if version == 0:
            path.chmod(0o600)  # the WAL file inherits this mode
            db.execute("PRAGMA auto_vacuum=INCREMENTAL")
        if db.execute("PRAGMA journal_mode=WAL").fetchone() != ("wal",):
            raise JournalError(
                f"The file system of {path} does not support SQLite's WAL mode. "
                "Move the journal to a local disk."
            )
        if version < len(schema.MIGRATIONS):
            schema.apply_migrations(db, journal)
    except BaseException:
        db.close()
        raise
    return db


def is_busy(error: Exception) -> bool:
    return _get_error_code(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL"))


def is_full(error: Exception) -> bool:
    codes = "ENOSPC", "EDQUOT", "SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHM"
    return _get_error_code(error).startswith(codes)


def is_unwritable(error: Exception) -> bool:
    codes = "EROFS", "EACCES", "EPERM", "SQLITE_READONLY", "SQLITE_CANTOPEN"
    return is_full(error) or _get_error_code(error).startswith(codes)


def translate_error(error: Exception, journal: Journal) -> JournalError:
    """Return a JournalError that describes `error` and how to fix it."""
    code = _get_error_code(error)
    if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such" in str(error):
        return journal.build_corruption_error(str(error))
    if is_busy(error):
        problem = "is locked by another program. Close that program or end its transaction"
    elif code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "ENOSPC", "EDQUOT", "EIO")):
        problem = f"can't be written: the disk is full or failing ({error}). Free some space"
    else:
        problem = (
            f"can't be used ({error}). Check that it is a writable file, "
            "or set OUTLAST_JOURNAL to one"
        )
    return JournalError(
        f"The journal {journal.name} {problem}, then try again. No stored data was lost."
    )


def _get_error_code(error: Exception) -> str:
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0, "")
    return getattr(error, "sqlite_errorname", "")
