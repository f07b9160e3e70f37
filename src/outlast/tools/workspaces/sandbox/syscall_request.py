"""A seccomp notification: a command's system call that is blocked until the broker responds."""

import errno
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from outlast.tools.workspaces.sandbox import kernel

_NOTIF_RECV = 0xC0502100
_NOTIF_SEND = 0xC0182101
_NOTIF_ADDFD = 0x40182103
_NOTIF_SET_FLAGS = 0x40082104
_SYSCALL_NAMES = {number: name for name, number in kernel.SYSCALL_NUMBERS.items()}
_PATH_MAX = 4096


class DescriptorResponse(NamedTuple):
    """A response that duplicates `fd` into the calling process."""

    fd: int
    flags: int


CONTINUE = None
"""A response that lets the kernel execute the call.

It is safe only if the decision read none of the caller's memory, which another thread can change.
"""

SyscallResponse = int | DescriptorResponse | None | Callable[[], "SyscallResponse"]
"""A callable response may block, so it is evaluated in its own thread."""


def create_os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def to_c_int(argument: int) -> int:
    """Convert a 64-bit register value to a signed 32-bit C `int`."""
    return (argument & 0x7FFFFFFF) - (argument & 0x80000000)


def enable_sync_wakeup(listener: int) -> None:
    """Ask the kernel to wake the broker on the caller's CPU, if it supports that."""
    with suppress(OSError):
        kernel.invoke_syscall("ioctl", listener, _NOTIF_SET_FLAGS, 1)


class SyscallRequest:
    def __init__(self, listener: int) -> None:
        notification = kernel.create_buffer(80)
        kernel.invoke_syscall("ioctl", listener, _NOTIF_RECV, notification)
        self._listener = listener
        self._open_fds: list[int] = []
        self._id, self.thread_id, number, *self.arguments = struct.unpack(
            "QI4xi12x6Q", notification
        )
        self.name = _SYSCALL_NAMES[number]

    def defer_close(self, fd: int) -> int:
        """Close `fd` when the response is sent, and return it."""
        self._open_fds.append(fd)
        return fd

    def _read_proc_file(self, name: str, size: int, offset: int = 0) -> bytes:
        fd = os.open(f"/proc/{self.thread_id}/{name}", os.O_RDONLY)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)

    def read_memory(self, address: int, size: int) -> bytes:
        return self._read_proc_file("mem", size, address)

    def read_string(self, address: int) -> str:
        text, end, _ = self.read_memory(address, _PATH_MAX).partition(b"\0")
        if not end:
            raise create_os_error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def read_status_field(self, field: bytes, base: int = 10) -> int:
        return int(self._read_proc_file("status", 512).split(b"\n%b:" % field)[1].split()[0], base)

    def get_command_line(self) -> list[bytes]:
        return self._read_proc_file("cmdline", _PATH_MAX).split(b"\0")

    def duplicate_descriptor(self, fd: int) -> int:
        """Return a duplicate, in this process, of the caller's descriptor `fd`."""
        process = self.defer_close(
            kernel.invoke_syscall("pidfd_open", self.read_status_field(b"Tgid"), 0)
        )
        return self.defer_close(kernel.invoke_syscall("pidfd_getfd", process, to_c_int(fd), 0))

    def send_response(self, compute_response: Callable[[], SyscallResponse]) -> None:
        value = 0
        error = 0
        flags = 0
        try:
            match compute_response():
                case None:
                    flags = 1
                case int(value):
                    pass
                case DescriptorResponse(fd, open_flags):
                    request = struct.pack("Q4I", self._id, 0, fd, 0, open_flags & os.O_CLOEXEC)
                    value = kernel.invoke_syscall("ioctl", self._listener, _NOTIF_ADDFD, request)
                case blocking_operation:
                    threading.Thread(
                        target=self.send_response, args=(blocking_operation,), daemon=True
                    ).start()
                    return
        # The broker must survive any arguments that a command passes.
        except Exception as exception:
            error = getattr(exception, "errno", None) or errno.EINVAL
        # Close before responding: a file that is still open for writing cannot be executed.
        for fd in self._open_fds:
            os.close(fd)
        with suppress(OSError):  # the caller has died
            reply = struct.pack("QqiI", self._id, value, -error, flags)
            kernel.invoke_syscall("ioctl", self._listener, _NOTIF_SEND, reply)
