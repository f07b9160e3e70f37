"""Flushing and preallocation of SQLite's write-ahead log (WAL), which receives every commit."""

import asyncio
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from outlast.system import threads

WAL_SIZE_LIMIT_BYTES = 16_000_000
"""A checkpoint truncates the WAL to this size, so a larger WAL needs another checkpoint."""
_PREALLOCATION_BYTES = 256 << 10
# Linux caches a write in folios of up to its size, and counts a whole folio as written each time
# a commit dirties part of it. The extension is therefore written in small chunks.
_ZERO_CHUNK = bytes(16 << 10)

Waiter = asyncio.Future[BaseException | None]


class WriteAheadLog:
    """Runs one flush at a time, in a thread. A flush covers all commits that preceded its start."""

    def __init__(self, database_path: Path) -> None:
        # SQLite never locks the WAL, so closing this extra descriptor releases no locks.
        binary_flag = getattr(os, "O_BINARY", 0)  # otherwise Windows strips a trailing Ctrl-Z byte
        self._descriptor = os.open(f"{database_path}-wal", os.O_RDWR | os.O_APPEND | binary_flag)
        self.is_dirty = False
        """Set this when the WAL may contain data that no started flush covers."""
        self._active_waiters: list[Waiter] = []
        self._queued_waiters: list[Waiter] = []
        self._size = sys.maxsize
        self._checkpoint_threshold = WAL_SIZE_LIMIT_BYTES

    async def flush(self) -> None:
        """Flush the WAL. Raise OSError on failure: FileNotFoundError if the WAL was removed."""
        if not (self.is_dirty or self._active_waiters):
            return
        waiter: Waiter = asyncio.Future()
        (self._queued_waiters if self.is_dirty else self._active_waiters).append(waiter)
        if not self._active_waiters:
            self._start_flush()
        if error := await waiter:
            raise error

    def _start_flush(self) -> None:
        threads.submit_job(partial(sync_file, self._descriptor), self._finish_flush)
        self._active_waiters = self._queued_waiters
        self._queued_waiters = []
        self.is_dirty = False

    def _finish_flush(self, status: os.stat_result, error: BaseException | None) -> None:
        if not error and not status.st_nlink:
            error = FileNotFoundError()
        if error:
            self.is_dirty = True
        waiters = self._active_waiters
        self._active_waiters = []
        try:
            if self._queued_waiters:
                self._start_flush()
        except RuntimeError as thread_error:
            waiters = waiters + self._queued_waiters
            self._queued_waiters = []
            error = thread_error
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(error)

    def preallocate(self) -> None:
        """Extend the WAL with zeros, which SQLite ignores.

        A flush takes half the time if the file has not grown. The caller must hold the database's
        write lock, so that no other connection is appending.
        """
        previous_size, self._size = self._size, os.lseek(self._descriptor, 0, os.SEEK_END)
        if previous_size < self._size <= WAL_SIZE_LIMIT_BYTES - _PREALLOCATION_BYTES:
            with suppress(OSError):  # on a full disk, the commit reports the error
                for _ in range(_PREALLOCATION_BYTES // len(_ZERO_CHUNK)):
                    self._size += os.write(self._descriptor, _ZERO_CHUNK)

    def needs_checkpoint(self) -> bool:
        """Return True once each time the WAL exceeds its size limit, whichever process wrote."""
        if self._size <= WAL_SIZE_LIMIT_BYTES:
            self._checkpoint_threshold = WAL_SIZE_LIMIT_BYTES
        if is_full := self._size > self._checkpoint_threshold:
            # A reader may prevent the truncation.
            self._checkpoint_threshold = self._size + WAL_SIZE_LIMIT_BYTES
        return is_full

    def is_gone(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def close(self) -> None:
        os.close(self._descriptor)


def sync_file(descriptor: int) -> os.stat_result:
    """Flush the file to the disk, and return its status afterwards."""
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # plain fsync leaves data in the drive's cache
    elif sys.platform == "win32":
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)
    return os.fstat(descriptor)
