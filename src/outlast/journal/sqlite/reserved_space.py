"""Disk space that is reserved, so that runs can be deleted when the disk is full.

A deletion writes to the log before it frees anything, and the log is emptied only by a checkpoint,
which first grows the database by the pages that are new in the log. The reserve covers both.
"""

import os
import shutil
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from outlast.journal.sqlite.connection import is_full

_DELETION_BYTES = 256 << 10
_GROWTH_STEP_BYTES = 128 << 10


class SpaceReserve:
    def __init__(self, database_path: Path) -> None:
        self._database_path = database_path
        self._path = Path(f"{database_path}-reserve")
        self._remaining_bytes = 0

    def reserve_bytes(self, connection: sqlite3.Connection, byte_count: int) -> None:
        """Reserve space for a write. Raises OSError if the disk has none."""
        if byte_count > self._remaining_bytes:
            [(database_bytes,)] = connection.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            )
            try:
                unmerged_bytes = max(database_bytes - self._database_path.stat().st_size, 0)
                self._resize(_DELETION_BYTES + unmerged_bytes + byte_count + _GROWTH_STEP_BYTES)
            except OSError as error:
                if is_full(error):
                    raise
            self._remaining_bytes = byte_count + _GROWTH_STEP_BYTES
        self._remaining_bytes -= byte_count

    def release_for_checkpoint(self) -> None:
        """If the disk is too full for a checkpoint, free the part that is reserved for one."""
        with suppress(OSError):
            if shutil.disk_usage(self._path.parent).free < self._path.stat().st_size:
                self.reset()

    def release(self) -> None:
        """Free the entire reserve. Call this only to delete runs: another program may use it."""
        self._remaining_bytes = 0
        with suppress(OSError):
            os.truncate(self._path, 0)

    def reset(self) -> None:
        """Shrink the reserve to what a deletion needs, when the log is or will soon be merged."""
        self._remaining_bytes = 0
        with suppress(OSError):
            self._resize(_DELETION_BYTES)

    def _resize(self, size: int) -> None:
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
            if (current_size := file.tell()) > size:
                file.truncate(size)
            elif sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.write(bytes(size - current_size))
