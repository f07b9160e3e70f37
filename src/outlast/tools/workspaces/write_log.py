"""The log of the file changes that the sandbox's broker performs for commands.

The broker appends one JSON line per record, and holds a shared lock on the file while it runs. The
file is in the run's directory, so it outlives a killed process and no command can reach it.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import fcntl

import msgspec
from msgspec import Struct


class FileVersion(NamedTuple):
    """The `stat` fields that identify one version of a file. A rename changes none of them."""

    inode: int
    mode: int
    size: int
    mtime_ns: int

    @classmethod
    def create(cls, inode: int, mode: int, size: int, mtime_ns: int) -> FileVersion:
        """A directory's size and mtime follow its children, so they are dropped."""
        return cls(inode, mode, 0, 0) if stat.S_ISDIR(mode) else cls(inode, mode, size, mtime_ns)

    @classmethod
    def from_stat(cls, result: os.stat_result) -> FileVersion:
        return cls.create(result.st_ino, result.st_mode, result.st_size, result.st_mtime_ns)

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) and self.size > 0


class BrokerStarted(Struct, array_like=True, tag=0):
    """Files that earlier records leave open are no longer watched."""


class PathChanged(Struct, array_like=True, tag=1):
    """A command created, removed, replaced or opened `path`, which is relative to the workspace."""

    path: bytes
    before: FileVersion | None
    after: FileVersion | None
    is_open: bool = False
    """Whether the command got a descriptor for writing whose close is logged as `FileClosed`."""


class FileClosed(Struct, array_like=True, tag=2):
    """The last descriptor that commands had for writing to the file was closed."""

    version: FileVersion


class ExternalWrite(Struct, array_like=True, tag=3):
    """A process outside the sandbox had a file open for writing after a command did."""

    inode: int


LogRecord = BrokerStarted | PathChanged | FileClosed | ExternalWrite

_DECODER = msgspec.json.Decoder(LogRecord)


def get_file_version(path: str | bytes | Path) -> FileVersion | None:
    """Return the version of `path` without following a final link, or None if there is none."""
    try:
        return FileVersion.from_stat(os.lstat(path))
    except OSError:
        return None


def read_records(log_path: Path, offset: int) -> Iterator[tuple[LogRecord, int]]:
    """Yield each complete record after `offset`, with the offset of its end."""
    with suppress(FileNotFoundError), log_path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            with suppress(msgspec.DecodeError):  # truncated by a power loss or a full disk
                yield _DECODER.decode(line), offset


def has_live_writer(log_path: Path) -> bool:
    """Return True if a broker has `log_path` open."""
    try:
        with log_path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
