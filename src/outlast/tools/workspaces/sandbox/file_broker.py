"""Broker handlers that perform file system calls on a command's behalf.

Each opens the path first and then checks the descriptor's real path, so neither a symlink nor a
race can bypass the check.
"""

# ruff: noqa: PTH110, PTH114, PTH115, PTH116, PTH118, PTH120
# pathlib would rewrite the paths that it is given, and double the cost of each call.

import errno
import os
import re
import stat
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.sandbox import kernel
from outlast.tools.workspaces.sandbox.hidden_files import GIT_INDEX_SUFFIX, HiddenFiles
from outlast.tools.workspaces.sandbox.recording import WriteRecorder
from outlast.tools.workspaces.sandbox.syscall_request import (
    CONTINUE,
    DescriptorResponse,
    SyscallRequest,
    SyscallResponse,
    create_os_error,
    to_c_int,
)

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC

_AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
_AT_REMOVEDIR = 0x200
_AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000
_STANDARD_STREAM_PATHS = {
    "/dev/stdin": "/dev/fd/0",
    "/dev/stdout": "/dev/fd/1",
    "/dev/stderr": "/dev/fd/2",
}
_SELF_PATH_PREFIX = re.compile(r"/proc/(?:thread-)?self(?=/|$)|/dev(?=/fd(?:/|$))")
_PROCESS_PATH = re.compile(r"/proc/(\d+)(.*)", re.DOTALL)
_MAX_LINKS = 40
_RENAME_EXCHANGE = 2


class ResolvedPath(NamedTuple):
    handle: str
    """A `/proc/self/fd` path that refers to the file even if it is renamed."""
    real_path: str


class FileBroker:
    def __init__(
        self,
        access_rules: AccessRules,
        shared_memory: str,
        recorder: WriteRecorder,
        hidden_files: HiddenFiles,
    ) -> None:
        self._recorder = recorder
        self._access_rules = access_rules
        self._hidden_files = hidden_files
        self._shared_memory = shared_memory
        create_flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        self.handlers: dict[str, Callable[..., SyscallResponse]] = {
            "openat": self.open,
            "mkdirat": self.mkdir,
            "mknodat": self.mknod,
            "unlinkat": self.unlink,
            "renameat2": self.rename,
            "linkat": self.link,
            "symlinkat": self.symlink,
            "fchmodat": self.chmod,
            "utimensat": self.utime,
            "truncate": self.truncate,
            # Legacy system calls, expressed through their `*at` equivalents.
            "open": lambda r, *args: self.open(r, _AT_FDCWD, *args),
            "creat": lambda r, path, mode, *_: self.open(r, _AT_FDCWD, path, create_flags, mode),
            "mkdir": lambda r, *args: self.mkdir(r, _AT_FDCWD, *args),
            "mknod": lambda r, *args: self.mknod(r, _AT_FDCWD, *args),
            "unlink": lambda r, path, *_: self.unlink(r, _AT_FDCWD, path, 0),
            "rmdir": lambda r, path, *_: self.unlink(r, _AT_FDCWD, path, _AT_REMOVEDIR),
            "rename": lambda r, old, new, *_: self.rename(r, _AT_FDCWD, old, _AT_FDCWD, new, 0),
            "renameat": lambda r, *args: self.rename(r, *args[:4], 0),
            "link": lambda r, old, new, *_: self.link(r, _AT_FDCWD, old, _AT_FDCWD, new, 0),
            "symlink": lambda r, target, path, *_: self.symlink(r, target, _AT_FDCWD, path),
            "chmod": lambda r, *args: self.chmod(r, _AT_FDCWD, *args),
            "fchmod": lambda r, fd, mode, *_: self.chmod(r, fd, 0, mode),
        }
        if hidden_files.paths:
            for name in ("newfstatat", "statx", "faccessat", "faccessat2"):
                self.handlers[name] = self.stat
            for name in ("stat", "access"):
                self.handlers[name] = lambda r, path, *_: self.stat(r, _AT_FDCWD, path)

    def _read_path(
        self,
        request: SyscallRequest,
        directory_fd: int,
        address: int,
        *,
        may_be_empty: bool = False,
    ) -> str:
        """Read the path at `address` in the caller's memory, and translate it for this process."""
        path = request.read_string(address) if address else ""
        if address and not path and not may_be_empty:
            raise create_os_error(errno.ENOENT)
        path = _STANDARD_STREAM_PATHS.get(path, path)
        if self_match := _SELF_PATH_PREFIX.match(path):
            return f"/proc/{request.read_status_field(b'Tgid')}{path[self_match.end() :]}"
        # multiprocessing needs /dev/shm, so it is redirected to a private directory.
        if path.startswith("/dev/shm/"):
            return self._shared_memory + path.removeprefix("/dev/shm")
        if path.startswith("/"):
            return path
        start = "cwd" if to_c_int(directory_fd) == _AT_FDCWD else f"fd/{to_c_int(directory_fd)}"
        separator = "/" if path else ""
        return f"/proc/{request.thread_id}/{start}{separator}{path}"

    def _resolve_path(self, request: SyscallRequest, path: str, flags: int = 0) -> ResolvedPath:
        handle = f"/proc/self/fd/{request.defer_close(os.open(path, os.O_PATH | flags))}"
        real_path = os.readlink(handle).removesuffix(" (deleted)")
        process_match = _PROCESS_PATH.match(real_path)
        if process_match and os.path.exists(f"/proc/self/task/{process_match[1]}"):
            # A symlink through /proc/self resolved to the broker, whose memory must stay private.
            return self._resolve_path(
                request, f"/proc/{request.thread_id}{process_match[2]}", flags
            )
        return ResolvedPath(handle, real_path)

    def _require_access(self, resolved: ResolvedPath, access: Access) -> str:
        on_disk = resolved.real_path.startswith("/") and not resolved.real_path.startswith(
            "/memfd:"
        )
        if on_disk and self._access_rules.get_access(resolved.real_path) < access:
            raise create_os_error(errno.EACCES)
        return resolved.handle

    def resolve_writable(self, request: SyscallRequest, path: str, flags: int = 0) -> str:
        """Return a handle for `path` if its mode, times and links may change, or raise EACCES."""
        resolved = self._resolve_path(request, path, flags)
        if stat.S_ISCHR(os.stat(resolved.handle).st_mode):
            raise create_os_error(errno.EACCES)
        return self._require_access(resolved, Access.WRITE)

    def _locate_entry(self, request: SyscallRequest, path: str) -> ResolvedPath:
        """Resolve the directory of `path`, but not its last component."""
        directory, _, name = path.rstrip("/").rpartition("/")
        parent = self._resolve_path(request, directory or "/", os.O_DIRECTORY)
        trailing_slash = "/" if path.endswith("/") else ""
        handle = f"{parent.handle}/{name}{trailing_slash}"
        # No rule grants the empty path, so `.` and `..` are refused.
        return ResolvedPath(
            handle, "" if name in ("", ".", "..") else os.path.join(parent.real_path, name)
        )

    def _resolve_movable_entry(
        self, request: SyscallRequest, path: str, *, new: bool = False
    ) -> str:
        """Return a handle for a directory entry that may be created, renamed or removed."""
        return self._require_movable(self._locate_entry(request, path), new=new)

    def _require_movable(self, entry: ResolvedPath, *, new: bool = False) -> str:
        if not self._access_rules.can_move(entry.real_path):
            raise create_os_error(
                errno.EEXIST if new and os.path.lexists(entry.handle) else errno.EACCES
            )
        return entry.handle

    def _resolve_new_entry(self, request: SyscallRequest, path: str) -> str:
        os.umask(request.read_status_field(b"Umask", 8))
        return self._resolve_movable_entry(request, path, new=True)

    def open(
        self,
        request: SyscallRequest,
        directory_fd: int,
        address: int,
        flags: int,
        mode: int,
        *_: int,
    ) -> SyscallResponse:
        path = self._read_path(request, directory_fd, address)
        flags = to_c_int(flags)
        mode = mode & 0o777

        def open_handle(handle: str, flags: int) -> DescriptorResponse:
            fd = self._recorder.open(handle, flags | os.O_NOCTTY, mode)
            return DescriptorResponse(request.defer_close(fd), flags)

        if flags & os.O_CREAT and flags & os.O_EXCL:
            return open_handle(self._resolve_new_entry(request, path), flags)
        for _link in range(_MAX_LINKS):
            try:
                resolved = self._resolve_path(request, path, flags & os.O_NOFOLLOW)
            except FileNotFoundError:
                if not flags & os.O_CREAT:
                    raise
                if not os.path.islink(path):
                    return open_handle(self._resolve_new_entry(request, path), flags | os.O_EXCL)
                path = os.path.join(os.path.dirname(path), os.readlink(path))
            else:
                if not flags & WRITE_FLAGS and resolved.real_path in self._hidden_files.paths:
                    return DescriptorResponse(
                        self._hidden_files.open_hidden_file(request, resolved.real_path), flags
                    )
                handle = self._require_access(
                    resolved, Access.WRITE if flags & WRITE_FLAGS else Access.READ
                )
                if not flags & WRITE_FLAGS and resolved.real_path.endswith(GIT_INDEX_SUFFIX):
                    index_fd = self._hidden_files.open_git_index(
                        request, handle, resolved.real_path
                    )
                    if index_fd is not None:
                        return DescriptorResponse(index_fd, flags)
                reopen = partial(open_handle, handle, flags & ~os.O_NOFOLLOW)
                return reopen if stat.S_ISFIFO(os.stat(handle).st_mode) else reopen()
        raise create_os_error(errno.ELOOP)

    def stat(
        self, request: SyscallRequest, directory_fd: int, address: int, *_: int
    ) -> SyscallResponse:
        """Report a hidden file as absent. Metadata is not secret, so a race here is harmless."""
        if (
            address
            and request.read_string(address).rpartition("/")[2] in self._hidden_files.base_names
        ):
            real_path = self._resolve_path(
                request, self._read_path(request, directory_fd, address)
            ).real_path
            if self._hidden_files.is_absent_for(request, real_path):
                raise create_os_error(errno.ENOENT)
        return CONTINUE

    def _apply_change(self, operation: Callable[..., object], handle: str, *arguments: int) -> int:
        with self._recorder.record_change(handle):
            operation(handle, *arguments)
        return 0

    def mkdir(
        self, request: SyscallRequest, directory_fd: int, path: int, mode: int, *_: int
    ) -> int:
        entry = self._resolve_new_entry(request, self._read_path(request, directory_fd, path))
        return self._apply_change(os.mkdir, entry, mode & 0o7777)

    def mknod(
        self, request: SyscallRequest, directory_fd: int, path: int, mode: int, *_: int
    ) -> int:
        entry = self._resolve_new_entry(request, self._read_path(request, directory_fd, path))
        return self._apply_change(os.mknod, entry, mode & 0o170777)

    def symlink(
        self, request: SyscallRequest, target: int, directory_fd: int, path: int, *_: int
    ) -> int:
        create_link = partial(os.symlink, request.read_string(target))
        return self._apply_change(
            create_link,
            self._resolve_new_entry(request, self._read_path(request, directory_fd, path)),
        )

    def unlink(
        self, request: SyscallRequest, directory_fd: int, path: int, flags: int, *_: int
    ) -> int:
        entry = self._resolve_movable_entry(request, self._read_path(request, directory_fd, path))
        with self._recorder.record_change(entry):
            return kernel.invoke_syscall("unlinkat", _AT_FDCWD, os.fsencode(entry), flags)

    def rename(self, request: SyscallRequest, *arguments: int) -> int:
        old, source = self._locate_entry(request, self._read_path(request, *arguments[0:2]))
        new_entry = self._locate_entry(request, self._read_path(request, *arguments[2:4]))
        new = self._require_movable(new_entry)
        target = new_entry.real_path
        moves_hidden_files = not self._access_rules.can_move(source)
        if moves_hidden_files and (
            arguments[4] & _RENAME_EXCHANGE
            or not self._hidden_files.can_follow_rename(source, target)
        ):
            raise create_os_error(errno.EACCES)
        with self._recorder.record_rename(old, new):
            kernel.invoke_syscall(
                "renameat2", _AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), arguments[4]
            )
        if moves_hidden_files:
            self._hidden_files.follow_rename(source, target)
        return 0

    def link(self, request: SyscallRequest, *arguments: int) -> int:
        follow = 0 if arguments[4] & _AT_SYMLINK_FOLLOW else os.O_NOFOLLOW
        old = self.resolve_writable(request, self._read_path(request, *arguments[0:2]), follow)
        new = self._resolve_new_entry(request, self._read_path(request, *arguments[2:4]))
        with self._recorder.record_change(new):
            return kernel.invoke_syscall(
                "linkat",
                _AT_FDCWD,
                os.fsencode(old),
                _AT_FDCWD,
                os.fsencode(new),
                _AT_SYMLINK_FOLLOW,
            )

    def chmod(
        self, request: SyscallRequest, directory_fd: int, path: int, mode: int, *_: int
    ) -> int:
        handle = self.resolve_writable(request, self._read_path(request, directory_fd, path))
        return self._apply_change(os.chmod, handle, mode & 0o3777)  # no setuid

    def truncate(self, request: SyscallRequest, path: int, length: int, *_: int) -> int:
        return self._apply_change(
            os.truncate,
            self.resolve_writable(request, self._read_path(request, _AT_FDCWD, path)),
            length,
        )

    def utime(
        self, request: SyscallRequest, directory_fd: int, path: int, times: int, flags: int, *_: int
    ) -> int:
        name = self._read_path(
            request, directory_fd, path, may_be_empty=bool(flags & AT_EMPTY_PATH)
        )
        handle = self.resolve_writable(
            request, name, os.O_NOFOLLOW if flags & AT_SYMLINK_NOFOLLOW else 0
        )
        timestamps = request.read_memory(times, 32).ljust(32) if times else None
        with self._recorder.record_change(handle):
            return kernel.invoke_syscall("utimensat", _AT_FDCWD, os.fsencode(handle), timestamps, 0)
