"""The broker's side of the write log.

The broker performs every change to a name or a mode itself. It does not see the writes through a
descriptor that it handed out, so it logs the file's version when inotify reports the last close.
"""

# ruff: noqa: PTH115, PTH120
# pathlib would rewrite the paths that it is given, and double the cost of each call.

import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from outlast.tools.workspaces.exclusions import has_excluded_name
from outlast.tools.workspaces.sandbox import kernel
from outlast.tools.workspaces.shell.protocol import encode_line
from outlast.tools.workspaces.write_log import (
    BrokerStarted,
    ExternalWrite,
    FileClosed,
    FileVersion,
    LogRecord,
    PathChanged,
    get_file_version,
)

_IN_CLOSE_WRITE = 0x8
_EVENT_HEADER = struct.Struct("iIII")
_HANDLE = re.compile(r"(/proc/self/fd/\d+)(.*?)/?", re.DOTALL)
# Descriptors and watches are limited resources. Writes to an unwatched file count as external.
_MAX_OPEN_FILES = 256
_MAX_CLOSED_FILES = 512


@dataclass(slots=True)
class _OpenFile:
    path_fd: int
    """An `O_PATH` descriptor, which follows the file through renames."""
    open_count: int = 0


class WriteRecorder:
    """Logs changes under `root`. Its methods take handles: `/proc/self/fd/N`, or a name in one."""

    def __init__(self, root: str, log_path: str) -> None:
        self._prefix = f"{root}/"
        self._log_fd = os.open(log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._open_files: dict[int, _OpenFile] = {}
        self._closed_inodes: dict[int, int] = {}
        self.inotify_fd: int | None = None
        with suppress(OSError):
            fcntl.flock(self._log_fd, fcntl.LOCK_SH)
            self.inotify_fd = kernel.invoke_syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
            os.write(self._log_fd, b"\n")  # terminates a truncated record
        self._append_record(BrokerStarted())

    def close(self) -> None:
        """Close the descriptors. A forked child must not keep them."""
        for fd in filter(None, (self._log_fd, self.inotify_fd)):
            os.close(fd)

    @contextmanager
    def record_change(self, handle: str) -> Iterator[None]:
        """Log what the block does to `handle`, unless it raises."""
        path = self._resolve_handle(handle)
        before = get_file_version(path)
        yield
        self._append_change(path, before, get_file_version(path))

    @contextmanager
    def record_rename(self, old_handle: str, new_handle: str) -> Iterator[None]:
        """Log a rename as a change to both names, and to every path in a renamed directory."""
        paths = self._resolve_handle(old_handle), self._resolve_handle(new_handle)
        is_relevant = any(path.startswith(self._prefix) for path in paths)
        before = [_list_versions(path) if is_relevant else {} for path in paths]
        yield
        # Both names remain after an exchange, and after a rename between links to one file.
        is_unchanged = get_file_version(paths[0]) == before[0].get("")
        remainder = before[1] if os.path.lexists(paths[0]) else {}
        after = before if is_unchanged else [remainder, before[0]]
        for path, old, new in zip(paths, before, after, strict=True):
            for suffix in old | new:
                self._append_change(path + suffix, old.get(suffix), new.get(suffix))

    def open(self, handle: str, flags: int, mode: int) -> int:
        """Call `os.open`, and log it if it can change a regular file in the workspace."""
        is_writable = flags & os.O_ACCMODE != os.O_RDONLY
        if not (is_writable or flags & (os.O_CREAT | os.O_TRUNC)):
            return os.open(handle, flags, mode)
        real_path = _get_real_path(handle)
        before = get_file_version(real_path)
        if not real_path.startswith(self._prefix) or (before and not stat.S_ISREG(before.mode)):
            return os.open(handle, flags, mode)
        self.process_events()
        fd = os.open(handle, flags, mode)
        after = FileVersion.from_stat(os.fstat(fd))
        # No snapshot has an excluded file's content, so who writes it does not matter.
        needs_watch = is_writable and not has_excluded_name(real_path.removeprefix(self._prefix))
        is_watched = needs_watch and self._watch_file(fd)
        if is_writable or before != after:
            self._append_record(
                PathChanged(self._encode_path(real_path), before, after, is_watched)
            )
        return fd

    def process_events(self) -> None:
        """Log the closes that inotify has queued."""
        with suppress(BlockingIOError):
            while self.inotify_fd and (events := os.read(self.inotify_fd, 1 << 16)):
                offset = 0
                while offset < len(events):
                    watch, mask, _, name_size = _EVENT_HEADER.unpack_from(events, offset)
                    offset += _EVENT_HEADER.size + name_size
                    if mask & _IN_CLOSE_WRITE:
                        self._handle_close(watch)

    def finish(self) -> None:
        """Log the final version of each file that is still open. Call it once no command runs."""
        self.process_events()
        for file in self._open_files.values():
            self._append_record(FileClosed(FileVersion.from_stat(os.fstat(file.path_fd))))

    def _resolve_handle(self, handle: str) -> str:
        self.process_events()  # a close is logged before the next change to its file
        return _get_real_path(handle)

    def _watch_file(self, fd: int) -> bool:
        """Watch for the close of `fd`'s file, and return False if that is impossible."""
        if not self.inotify_fd or len(self._open_files) >= _MAX_OPEN_FILES:
            return False
        handle = f"/proc/self/fd/{fd}"
        try:
            watch = self._add_watch(handle)
            if watch in self._open_files:
                # inotify merges identical consecutive events. The directory's events separate them.
                self._add_watch(os.path.dirname(os.readlink(handle)))
            else:
                self._open_files[watch] = _OpenFile(os.open(handle, os.O_PATH))
        except OSError:
            return False
        self._closed_inodes.pop(watch, None)
        self._open_files[watch].open_count += 1
        return True

    def _add_watch(self, path: str) -> int:
        return kernel.invoke_syscall(
            "inotify_add_watch", self.inotify_fd, os.fsencode(path), _IN_CLOSE_WRITE
        )

    def _handle_close(self, watch: int) -> None:
        if watch in self._closed_inodes:
            self._append_record(ExternalWrite(self._closed_inodes[watch]))
        if not (file := self._open_files.get(watch)):
            return
        file.open_count -= 1
        if file.open_count:
            return
        version = FileVersion.from_stat(os.fstat(file.path_fd))
        os.close(self._open_files.pop(watch).path_fd)
        self._append_record(FileClosed(version))
        self._closed_inodes[watch] = version.inode
        if len(self._closed_inodes) > _MAX_CLOSED_FILES:
            oldest = next(iter(self._closed_inodes))
            del self._closed_inodes[oldest]
            with suppress(OSError):  # the watch ended when its file was deleted
                kernel.invoke_syscall("inotify_rm_watch", self.inotify_fd, oldest)

    def _append_change(
        self, path: str, before: FileVersion | None, after: FileVersion | None
    ) -> None:
        if path.startswith(self._prefix) and before != after:
            self._append_record(PathChanged(self._encode_path(path), before, after))

    def _encode_path(self, path: str) -> bytes:
        return os.fsencode(path.removeprefix(self._prefix))

    def _append_record(self, record: LogRecord) -> None:
        with suppress(OSError):  # on a full disk, the change counts as external
            os.write(self._log_fd, encode_line(record))


def _get_real_path(handle: str) -> str:
    match = _HANDLE.fullmatch(handle)
    assert match
    return os.readlink(match[1]) + match[2]


def _list_versions(path: str) -> dict[str, FileVersion]:
    """Return the versions of `path` and all paths under it, keyed by what they add to `path`."""
    versions = {}
    suffixes = [""]
    for suffix in suffixes:
        if version := get_file_version(path + suffix):
            versions[suffix] = version
            if stat.S_ISDIR(version.mode):
                with suppress(OSError), os.scandir(path + suffix) as children:
                    suffixes += (f"{suffix}/{child.name}" for child in children)
    return versions
