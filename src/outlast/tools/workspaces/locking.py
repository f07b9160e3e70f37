"""Workspace locks: one run tree at a time may use a directory, its ancestors or descendants.

Each lock has a marker file that contains the directory's path, so that other processes can detect
an overlap. A stale marker file left by a crash has no lock and is ignored.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from outlast.core.errors import UsageError
from outlast.system import forks
from outlast.system.file_locks import LockFile
from outlast.system.settings import get_data_directory

_MAX_HASHED_COMPONENTS = 20
_lock_owners: dict[Path, list[str | None]] = {}
"""The run trees in this process that have locked each directory."""
_owners_lock = forks.create_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock_owners.clear)


class BusyError(UsageError):
    """Raised when another run has locked the workspace or a directory that overlaps it."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.directory = directory

    def __str__(self) -> str:
        return (
            f"Another run is working in {self.directory}. Wait for it to end, or stop it with "
            "`outlast cancel`, and try again."
        )


@contextmanager
def lock_workspace(root: Path, tree_key: str | None = None) -> Iterator[None]:
    """Lock `root` until the block or the process exits. Runs with one `tree_key` share the lock."""
    root = root.resolve()
    locks = LockFile(get_data_directory() / "workspaces.lock")
    marker_directory = get_data_directory() / "workspaces"
    marker_file = marker_directory / f"{_hash_path_prefix(root)}-{sha256(bytes(root)).hexdigest()}"

    def is_locked_by_run_tree(directory: Path) -> bool:
        return tree_key is not None and tree_key in _lock_owners.get(directory, ())

    with _owners_lock:
        if not is_locked_by_run_tree(root) and not locks.try_acquire(str(root)):
            raise BusyError(root)
        _lock_owners.setdefault(root, []).append(tree_key)
    try:
        # Write the marker before reading others, so one of two concurrent callers sees the other.
        marker_directory.mkdir(exist_ok=True)
        if len(_lock_owners[root]) == 1:
            marker_file.write_bytes(bytes(root) + b"\0")
        for other_directory in _find_overlapping_directories(root, marker_directory):
            if not is_locked_by_run_tree(other_directory) and locks.is_held(str(other_directory)):
                raise BusyError(other_directory)
        yield
    finally:
        with _owners_lock:
            _lock_owners[root].remove(tree_key)
            if not _lock_owners[root]:
                del _lock_owners[root]
                with suppress(OSError):
                    marker_file.unlink()
                locks.release(str(root))


def _hash_path_prefix(directory: Path) -> str:
    """Hash each path component. An ancestor's hash is a prefix, so most markers are never read."""
    return "".join(
        sha256(os.fsencode(part)).hexdigest()[:4]
        for part in directory.parts[:_MAX_HASHED_COMPONENTS]
    )


def _find_overlapping_directories(root: Path, marker_directory: Path) -> Iterator[Path]:
    """Yield the ancestors and descendants of `root` that have a marker file."""
    root_hash = _hash_path_prefix(root)
    for marker_file in os.listdir(marker_directory):  # noqa: PTH208
        if not (
            marker_file.startswith(root_hash) or root_hash.startswith(marker_file.partition("-")[0])
        ):
            continue
        with suppress(FileNotFoundError):
            name, is_complete, _ = os.fsdecode(
                (marker_directory / marker_file).read_bytes()
            ).partition("\0")
            inner, outer = sorted((name, str(root)), key=len, reverse=True)
            if is_complete and inner.startswith(outer + os.sep):
                yield Path(name)
