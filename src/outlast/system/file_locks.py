"""Named file locks that the operating system releases when their process exits."""

import errno
import os
import struct
import sys
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

from outlast.system import forks

OWNED_BY_DESCRIPTOR = sys.platform == "linux"
"""Elsewhere on POSIX a process loses its locks when it closes any descriptor of the file."""

if sys.platform == "win32":
    import msvcrt

    def lock_range(descriptor: int, start: int, length: int, shared: bool) -> None:
        os.lseek(descriptor, start, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, length)

    def unlock_range(descriptor: int, start: int, length: int) -> None:
        os.lseek(descriptor, start, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, length)

else:
    import fcntl

    def _set_lock(descriptor: int, lock_type: int, start: int, length: int) -> None:
        if sys.platform == "linux":
            request = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        else:
            modes = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX}
            mode = modes[lock_type] | fcntl.LOCK_NB if lock_type in modes else fcntl.LOCK_UN
            fcntl.lockf(descriptor, mode, length, start)

    def lock_range(descriptor: int, start: int, length: int, shared: bool) -> None:
        _set_lock(descriptor, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, start, length)

    def unlock_range(descriptor: int, start: int, length: int) -> None:
        _set_lock(descriptor, fcntl.F_UNLCK, start, length)

    def _close_files_in_child() -> None:
        """Close inherited lock files, so that a forked child cannot hold a dead parent's locks."""
        while _open_files:
            os.close(_open_files.popitem()[1].descriptor)

    os.register_at_fork(after_in_child=_close_files_in_child)


@dataclass
class _OpenFile:
    descriptor: int
    acquired_names: set[str] = field(default_factory=set)


# The process has one descriptor per file, because closing a second one could release all of its
# locks.
_open_files: dict[Path, _OpenFile] = {}
_open_files_lock = forks.create_lock()


class LockFile:
    """Any number of locks in one empty file. Each name maps to one byte offset.

    A lock also excludes other holders in this process. No method blocks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def try_acquire(self, name: str) -> bool:
        with forks.postpone_fork(), _open_files_lock:
            return self._acquire(name)

    def release(self, name: str) -> None:
        with forks.postpone_fork(), _open_files_lock:
            self._release(name)

    def is_held(self, name: str) -> bool:
        """Return True if any process holds the lock `name`.

        The probe can briefly make another process's `try_acquire` fail, so that should be retried.
        """
        with forks.postpone_fork(), _open_files_lock:
            if file := _open_files.get(self.path):
                return name in file.acquired_names or _is_locked(file.descriptor, name)
            try:
                # Open read-only, because the file system may be read-only.
                descriptor = os.open(self.path, os.O_RDONLY)
            except FileNotFoundError:
                return False
            try:
                return _is_locked(descriptor, name)
            finally:
                os.close(descriptor)

    def _acquire(self, name: str) -> bool:
        if (file := _open_files.get(self.path)) is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = _open_files[self.path] = _OpenFile(
                os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            )
        if name in file.acquired_names:
            return False
        try:
            if acquired := _try_lock(file.descriptor, name, shared=False):
                file.acquired_names.add(name)
        finally:
            self._close_if_unused(file)
        return acquired

    def _release(self, name: str) -> None:
        file = _open_files.get(self.path)
        if file and name in file.acquired_names:
            file.acquired_names.remove(name)
            unlock_range(file.descriptor, _get_lock_offset(name), 1)
            self._close_if_unused(file)

    def _close_if_unused(self, file: _OpenFile) -> None:
        if not file.acquired_names:
            os.close(_open_files.pop(self.path).descriptor)


def _try_lock(descriptor: int, name: str, shared: bool) -> bool:
    try:
        lock_range(descriptor, _get_lock_offset(name), 1, shared)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _is_locked(descriptor: int, name: str) -> bool:
    if is_free := _try_lock(descriptor, name, shared=True):
        unlock_range(descriptor, _get_lock_offset(name), 1)
    return not is_free


def _get_lock_offset(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=7).digest())
