"""Listing and killing a command's processes, including those that have daemonized."""

import ctypes
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


class Process(NamedTuple):
    pid: int
    state: str
    parent_pid: int
    group_id: int


def become_subreaper() -> None:
    """Reparent orphaned descendants to this process. The setting persists across `exec`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def initialize_supervisor() -> None:
    """Name this process and, on Windows, put it in a job that kills its children when it exits."""
    # With this name, `pkill python` does not match the supervisor.
    _prctl(_PR_SET_NAME, b"outlast-shell", 0, 0, 0)
    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        job = kernel.CreateJobObjectW(None, None)
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, 0x2000)  # kill on close
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))


def _iter_processes() -> Iterator[Process]:
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
            with suppress(OSError, ValueError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                state, parent, group = fields[:3]
                yield Process(int(pid), state.decode(), int(parent), int(group))
    elif sys.platform != "win32":
        command = ["ps", "-axo", "pid=,state=,ppid=,pgid="]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ps:
            for pid, state, parent, group in map(str.split, ps.stdout or ()):
                if int(pid) != ps.pid:
                    yield Process(int(pid), state[0], int(parent), int(group))


def list_process_tree(root_pid: int) -> list[Process]:
    """Return the process `root_pid` and its descendants, excluding zombies."""
    children = defaultdict(list)
    processes = []
    for process in _iter_processes():
        children[process.parent_pid].append(process)
        if process.pid == root_pid:
            processes.append(process)
    for process in processes:
        processes += children.pop(process.pid, ())
    return [process for process in processes if process.state != "Z"]


def kill_descendants(root_pid: int) -> None:
    killed = {root_pid}
    while new_pids := {process.pid for process in list_process_tree(root_pid)} - killed:
        for pid in new_pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= new_pids


def kill_group(group: Sequence[Process]) -> None:
    """Kill the processes of one group, whose leader may have exited, and their descendants."""
    with suppress(OSError):
        os.killpg(group[0].group_id, signal.SIGSTOP)
        for process in group:
            kill_descendants(process.pid)
        os.killpg(group[0].group_id, signal.SIGKILL)


def kill_tree(root_pid: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(root_pid)], capture_output=True)
        return
    with suppress(OSError):
        # Stop the group first, so that it cannot fork and remains the reaper of its orphans.
        os.killpg(root_pid, signal.SIGSTOP)
        kill_descendants(root_pid)
        os.killpg(root_pid, signal.SIGKILL)


def get_listening_ports() -> dict[int, int]:
    """Return the port of each listening TCP socket on this machine, keyed by socket inode."""
    ports = {}
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/net", table).open() as rows:
            rows.readline()
            for fields in map(str.split, rows):
                # The kernel lists the sockets in state 0A (LISTEN) first.
                if fields[3] != "0A":
                    break
                ports[int(fields[9])] = int(fields[1].rpartition(":")[2], 16)
    return ports


def get_process_ports(processes: Iterable[Process], is_exclusive: bool = False) -> list[int]:
    """Return the ports on which `processes` listen.

    If `is_exclusive`, omit a port on which another process also listens, on another address.
    """
    port_by_socket = {f"socket:[{inode}]": port for inode, port in get_listening_ports().items()}
    descriptor_targets = set()
    for process in processes:
        with suppress(OSError):
            for fd in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):  # it was closed since the listing
                    descriptor_targets.add(str(fd.readlink()))
    ports = {port for name, port in port_by_socket.items() if name in descriptor_targets}
    if is_exclusive:
        ports -= {port for name, port in port_by_socket.items() if name not in descriptor_targets}
    return sorted(ports)
