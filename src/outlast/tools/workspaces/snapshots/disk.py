"""Snapshot entries, and directory access that is safe against concurrent symlink swaps.

Paths are relative and use `/`. Each component is opened through its parent's descriptor, without
following symlinks. Windows has no `dir_fd`, so there each component is checked just before use.
"""

import ctypes
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from msgspec import Struct

MAX_DIRECTORY_ENTRIES = 100_000
MAX_DEPTH = 100

_MAX_FILES_FLUSHED_SINGLY = 30
_JUNCTION_REPARSE_TAG = 0xA0000003
_HAS_DESCRIPTORS = os.open in os.supports_dir_fd
# Without O_NONBLOCK, opening a named pipe would block.
_SAFE_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """One version of a path."""

    kind: Literal["file", "link", "folder", "left out"]
    mode: int = 0
    data: tuple[bytes, ...] = ()
    """The digests of a file's chunks, or a link's target."""
    reason: str = ""
    """Why the path is excluded. Empty if it is always excluded, as a cache is."""


IGNORED = Entry("left out")
UNREADABLE = Entry("left out", reason="it can't be read")
SPECIAL = Entry("left out", reason="it is a pipe, socket or device")
TOO_MANY_ENTRIES = Entry("left out", reason=f"it holds over {MAX_DIRECTORY_ENTRIES:,} files")
TOO_DEEP = Entry("left out", reason=f"it lies over {MAX_DEPTH} folders deep")

Tree = Mapping[str, Entry]
FileStat = tuple[int, int, int, int, int]
"""The mode, size, mtime and ctime in nanoseconds, and inode of a path."""


def has_kind(kind: str, entry: Entry | None) -> bool:
    return entry is not None and entry.kind == kind


def iter_parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class DirectoryHandle:
    """An open directory, identified by its descriptor or, on Windows, by its path."""

    def __init__(self, handle: int | str) -> None:
        self.handle = handle
        self.fd = handle if isinstance(handle, int) else None

    def __enter__(self) -> DirectoryHandle:
        return self

    def __exit__(self, *_: object) -> None:
        if self.fd is not None:
            os.close(self.fd)

    def get_child_path(self, name: str) -> str:
        """Return the path argument for the child `name`, to pass with `dir_fd=self.fd`."""
        return f"{self.handle}{os.sep}{name}" if self.fd is None else name

    def open(self, name: str, mode: Literal["rb", "xb"]) -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | _SAFE_OPEN_FLAGS, 0o600, dir_fd=self.fd)

        return open(self.get_child_path(name), mode, opener=opener)

    def open_child(self, name: str) -> DirectoryHandle:
        path = self.get_child_path(name)
        if _HAS_DESCRIPTORS:
            return DirectoryHandle(os.open(path, os.O_DIRECTORY | _SAFE_OPEN_FLAGS, dir_fd=self.fd))
        file_stat = os.lstat(path)
        if (
            not stat.S_ISDIR(file_stat.st_mode)
            or getattr(file_stat, "st_reparse_tag", 0) == _JUNCTION_REPARSE_TAG
        ):
            raise NotADirectoryError(f"{path} is not a folder")
        return DirectoryHandle(path)

    def flush(self) -> None:
        """Make the directory's entries durable."""
        if self.fd is not None:
            os.fsync(self.fd)

    def flush_file_system(self) -> None:
        """Make all data on this directory's file system durable. Linux only."""
        if ctypes.CDLL(None, use_errno=True).syncfs(self.fd):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    @contextmanager
    def open_descendant(self, path: str) -> Iterator[DirectoryHandle]:
        first, _, rest = path.partition("/")
        if not first:
            yield self
            return
        with self.open_child(first) as child, child.open_descendant(rest) as directory:
            yield directory


@contextmanager
def open_directory(root: Path, path: str = "") -> Iterator[DirectoryHandle]:
    with DirectoryHandle(str(root.parent)).open_descendant(f"{root.name}/{path}") as directory:
        yield directory


def group_by_directory(paths: Iterable[str]) -> dict[str, list[tuple[str, str]]]:
    """Return (path, name) pairs grouped by parent directory, with ancestors first."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        groups.setdefault(parent, []).append((path, name))
    return dict(sorted(groups.items()))


def should_flush_together(file_count: int) -> bool:
    """Flushing a file system waits for other programs' data, so it pays only for many files."""
    return sys.platform == "linux" and file_count > _MAX_FILES_FLUSHED_SINGLY
