"""Descriptor-owned shared locks that mark a SQLite file as in use.

SQLite's locks belong to the process: all are released when any code in it opens and closes the
file. The next process to close the journal would then act as the last connection, and delete the
WAL that this process still writes to. On Linux these locks prevent that. On other systems the next
flush detects it and fails.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from outlast.system import file_locks, forks

# The byte ranges on which every connection holds a read lock, as (file suffix, start, length).
_LOCKED_RANGES = (("", 0x40000002, 510), ("-shm", 128, 1))


@dataclass
class _SharedLock:
    descriptors: list[int]
    reference_count: int = 0


# One entry per file for the whole process, since closing a descriptor releases SQLite's locks too.
_locks: dict[tuple[int, int], _SharedLock] = {}
_mutex = forks.create_lock()


def _close_inherited_locks() -> None:
    """Close the descriptors without unlocking, which would release the parent's locks."""
    while _locks:
        for descriptor in _locks.popitem()[1].descriptors:
            os.close(descriptor)


if file_locks.OWNED_BY_DESCRIPTOR:
    os.register_at_fork(after_in_child=_close_inherited_locks)


def acquire_lock(path: Path) -> tuple[int, int]:
    """Lock the database at `path`, which must be connected. Return the key for `release_lock`."""
    status = path.stat()
    key = (status.st_dev, status.st_ino)
    with forks.postpone_fork(), _mutex:
        if file_locks.OWNED_BY_DESCRIPTOR and key not in _locks:
            _locks[key] = _SharedLock(
                [os.open(f"{path}{suffix}", os.O_RDONLY) for suffix, *_ in _LOCKED_RANGES]
            )
            for descriptor, (_, start, length) in zip(
                _locks[key].descriptors, _LOCKED_RANGES, strict=True
            ):
                file_locks.lock_range(descriptor, start, length, shared=True)
        if key in _locks:
            _locks[key].reference_count += 1
    return key


def release_lock(key: tuple[int, int], close_connections: Callable[[], None]) -> None:
    """Release the lock, then call `close_connections`, which can then remove the WAL."""
    with forks.postpone_fork(), _mutex:
        descriptors = []
        if entry := _locks.get(key):
            entry.reference_count -= 1
            if not entry.reference_count:
                descriptors = _locks.pop(key).descriptors
        for descriptor, (_, start, length) in zip(descriptors, _LOCKED_RANGES, strict=False):
            file_locks.unlock_range(descriptor, start, length)
        close_connections()
        for descriptor in descriptors:
            os.close(descriptor)
