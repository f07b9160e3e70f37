"""Victims: processes that are forked from the campaign, and killed at a chosen point."""

import ctypes
import itertools
import logging
import os
import random
import select
import signal
import struct
import sys
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outlast.runtime.run_log import RunLog

TIMEOUT_SECONDS = 300
_ORPHAN_TIMEOUT_SECONDS = 20
_DELAY_EXPONENTS = (-4, -0.5)  # from 0.1 ms to 0.3 s
_MAX_CPU_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_SIGEV_SIGNAL = 0


def _call_libc(name: str, *arguments) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


@dataclass(frozen=True)
class KillPoint:
    """A delay after a process's nth write to the journal, or after its start, until SIGKILL.

    Counting writes spreads the kills over the work, whatever the machine's load. A delay in CPU
    time ends anywhere in the code that follows, and one in elapsed time also in a wait.
    """

    write_count: int
    delay_seconds: float = 0.0
    clock: int = time.CLOCK_MONOTONIC

    @classmethod
    def draw(cls, generator: random.Random, max_write_count: int) -> Self:
        write_count = generator.randint(0, max_write_count)
        if write_count and generator.random() < 0.5:
            return cls(write_count, 10 ** generator.uniform(*_DELAY_EXPONENTS))
        cpu_seconds = generator.uniform(0, _MAX_CPU_SECONDS)
        return cls(write_count, cpu_seconds, time.CLOCK_PROCESS_CPUTIME_ID)

    def install(self) -> None:
        commit, numbers = RunLog.commit, itertools.count(1)

        async def count_commit(log: RunLog, select_events) -> bool:
            is_written = await commit(log, select_events)
            if is_written and next(numbers) == self.write_count:
                self._start_timer()
            return is_written

        RunLog.commit = count_commit
        if not self.write_count:
            self._start_timer()

    def _start_timer(self) -> None:
        """The kernel sends the signal, so it can interrupt any instruction of any thread."""
        timer = ctypes.c_void_p()
        sigevent = struct.pack("Pii48x", 0, signal.SIGKILL, _SIGEV_SIGNAL)
        _call_libc("timer_create", self.clock, sigevent, ctypes.byref(timer))
        nanoseconds = max(round(self.delay_seconds * 1e9), 1)  # 0 would disarm the timer
        itimerspec = struct.pack("4l", 0, 0, *divmod(nanoseconds, 10**9))
        _call_libc("timer_settime", timer, 0, itimerspec, None)


class Process:
    """A fork that calls `function` in `directory`, after `start`. It has the parent's imports."""

    def __init__(
        self, function: Callable[[], object], directory: Path, kill_point: KillPoint | None = None
    ) -> None:
        start_reader, self._start_writer = os.pipe()
        self._exit_reader, exit_writer = os.pipe()  # it reaches EOF when the child exits
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._start_writer)
                os.chdir(directory)
                os.environ["OUTLAST_HOME"] = str(directory / "home")
                logging.basicConfig(filename="log", format="%(asctime)s %(process)d %(message)s")
                # With Yama, this allows a tracer that the parent starts. Without it, it fails.
                with suppress(OSError):
                    _call_libc("prctl", _PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))
                if os.read(start_reader, 1):
                    if kill_point:
                        kill_point.install()
                    function()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(start_reader)
        os.close(exit_writer)

    def start(self) -> Self:
        os.write(self._start_writer, b"1")
        return self

    def fileno(self) -> int:
        return self._exit_reader

    def wait(self) -> int:
        """Return the exit code, which is that of SIGTERM if it had to be stopped for a timeout."""
        if not wait_for_any([self]):
            self.kill()
            return -signal.SIGTERM
        return self._reap()

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        self._reap()

    def _reap(self) -> int:
        os.close(self._exit_reader)
        os.close(self._start_writer)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def wait_for_any(processes: Sequence[Process]) -> Process | None:
    """Return the first of `processes` that has exited, or None after TIMEOUT_SECONDS."""
    return next(iter(select.select(processes, [], [], TIMEOUT_SECONDS)[0]), None)


def adopt_orphans() -> None:
    """Become the parent of each process that outlives its victim."""
    _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def reap_orphans(excluded_pids: Collection[int] = ()) -> list[str]:
    """Wait for the adopted processes to exit. Kill those that do not, and return their commands."""
    children_path = Path(f"/proc/self/task/{os.getpid()}/children")
    deadline = time.monotonic() + _ORPHAN_TIMEOUT_SECONDS
    commands = []
    while pids := set(map(int, children_path.read_text().split())) - set(excluded_pids):
        for pid in pids:
            if not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() > deadline:
                commands.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        time.sleep(0.005)
    return commands
