"""Recording a victim's system calls with strace, and replaying them on a model of the disk."""

import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from . import effects
from .disk import Disk, Inode, Link, Truncation, Write

_FLUSH_CALLS = ("fsync", "fdatasync")
# A change by any other call shows as a difference between the model and the real files.
_TRACED_CALLS = ("openat", "write", "pwrite64", "ftruncate", "?unlink", "unlinkat", *_FLUSH_CALLS)
_LINE = re.compile(r"(\d+) +(?:<\.\.\. \w+ resumed>|(\w+)\()(.*)")
_RETURN_VALUE = re.compile(r" = (-?\d+)")
_HEX_STRING = re.compile(r'[<"]([\\x0-9a-f]+)[>"]')


@contextmanager
def trace_process(pid: int, paths: Sequence[Path], output_path: Path) -> Iterator[None]:
    """Record the calls that the threads of `pid` make on `paths`. It must exit inside the block."""
    command = ["strace", "-f", "-b", "execve", "-y", "-xx", "-s", "9999999", "-e", "signal=none"]
    command += ["-e", f"trace={','.join(_TRACED_CALLS)}", "-o", output_path, "-p", str(pid)]
    command += [f"--trace-path={path}" for path in paths]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        if "attached" not in (message := tracer.stderr.readline()):
            raise RuntimeError(f"strace could not attach to process {pid}: {message}")
        yield
        tracer.stderr.read()


class _SystemCall(NamedTuple):
    name: str
    arguments: str
    file_name: str
    data: bytes
    complete_flush: Callable[[], None] | None


class TraceReplay:
    """Applies a trace to `disk`, the model of `directory`.

    An effect counts from the entry of its system call, and a write or a flush from its exit. So
    of two calls that overlap, the order that is worse for the product is assumed.
    """

    def __init__(self, disk: Disk, directory: Path) -> None:
        self._disk = disk
        self._directory_name = directory.name
        self._open_calls: dict[str, _SystemCall] = {}
        self.flush_count = 0
        self.is_exact = True
        """False if the kill interrupted a call, which then may have changed the real files."""

    def replay(self, trace: str) -> Iterator[effects.Effect]:
        """Yield each effect, with the disk in the state that it had at that instant."""
        for line in trace.splitlines():
            if not (match := _LINE.match(line)):
                continue
            thread_id, name, text = match.groups()
            if name and (call := self._enter_call(name, text)):
                self._open_calls[thread_id] = call
                if call.file_name == effects.FILE_NAME:
                    yield from effects.decode_effects(call.data)
            return_value = _RETURN_VALUE.search(text)
            if return_value and (call := self._open_calls.pop(thread_id, None)):
                self._exit_call(call, int(return_value[1]))
        self.is_exact = not self._open_calls

    def _enter_call(self, name: str, text: str) -> _SystemCall | None:
        arguments = text.partition(" = ")[0]
        strings = [
            bytes.fromhex(item.replace("\\x", "")) for item in _HEX_STRING.findall(arguments)
        ]
        if name.endswith("at"):
            strings = strings[1:]  # the first is the directory that the path is relative to
        if not strings:  # the process died before strace could read the arguments
            return None
        file_name = Path(strings[0].decode()).name
        complete_flush = self._get_inode(file_name).start_flush() if name in _FLUSH_CALLS else None
        return _SystemCall(name, arguments, file_name, b"".join(strings[1:]), complete_flush)

    def _get_inode(self, file_name: str) -> Inode:
        directory = self._disk.directory
        return directory if file_name == self._directory_name else directory.cached[file_name]

    def _exit_call(self, call: _SystemCall, return_value: int) -> None:
        if return_value < 0 or call.file_name == effects.FILE_NAME:
            return
        directory = self._disk.directory
        match call.name:
            case "openat":
                if "O_CREAT" in call.arguments and call.file_name not in directory.cached:
                    directory.apply_change(Link(call.file_name, Inode(bytearray())))
            case "unlink" | "unlinkat":
                directory.apply_change(Link(call.file_name, None))
            case "write":  # the journal uses it only with O_APPEND
                file = self._get_inode(call.file_name)
                file.apply_change(Write(len(file.cached), call.data[:return_value]))
            case "pwrite64":
                write = Write(_parse_last_argument(call), call.data[:return_value])
                self._get_inode(call.file_name).apply_change(write)
            case "ftruncate":
                self._get_inode(call.file_name).apply_change(Truncation(_parse_last_argument(call)))
            case _:
                call.complete_flush()
                self.flush_count += 1


def _parse_last_argument(call: _SystemCall) -> int:
    return int(re.match(r"\d+", call.arguments.rpartition(", ")[2])[0])
