"""The syscall broker: the supervisor's parent, which handles the calls Landlock cannot filter.

Landlock restricts both processes. The supervisor, and therefore every command, cannot change a file
or open a connection directly: seccomp forwards those system calls to the broker.
"""

import errno
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from outlast.net import address_policy
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.sandbox import kernel
from outlast.tools.workspaces.sandbox.file_broker import (
    AT_EMPTY_PATH,
    AT_SYMLINK_NOFOLLOW,
    WRITE_FLAGS,
    FileBroker,
)
from outlast.tools.workspaces.sandbox.hidden_files import HiddenFiles
from outlast.tools.workspaces.sandbox.kernel import (
    ALLOW,
    NOTIFY,
    BpfProgram,
    branch_on_flags,
    return_errno,
)
from outlast.tools.workspaces.sandbox.network_broker import NetworkBroker
from outlast.tools.workspaces.sandbox.recording import WriteRecorder
from outlast.tools.workspaces.sandbox.syscall_request import (
    CONTINUE,
    SyscallRequest,
    SyscallResponse,
    create_os_error,
    enable_sync_wakeup,
    to_c_int,
)
from outlast.tools.workspaces.shell import processes
from outlast.tools.workspaces.shell.protocol import LaunchConfig

_SKIPPED_SYSCALLS_BY_ERRNO = {
    # These would bypass the broker, or reach state shared with the user's other programs.
    errno.ENOSYS: """
        openat2 io_uring_setup utime utimes futimesat bpf perf_event_open userfaultfd fanotify_init
        add_key request_key keyctl mq_open mq_unlink shmget shmat shmctl
        semget semop semctl semtimedop msgget msgsnd msgrcv msgctl""",
    errno.EOPNOTSUPP: "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
    0: "chown fchown lchown fchownat",
}


def _build_seccomp_rules(
    access_rules: AccessRules, brokered_syscalls: Iterable[str]
) -> dict[str, BpfProgram]:
    rules = dict.fromkeys(brokered_syscalls, NOTIFY)
    rules |= {
        name: return_errno(code)
        for code, names in _SKIPPED_SYSCALLS_BY_ERRNO.items()
        for name in names.split()
    }
    # Reading is left to Landlock, unless a secret lies within a tree that it grants.
    read_action = NOTIFY if Access.NONE in access_rules.rules.values() else ALLOW
    for name, flags_index in (("open", 1), ("openat", 2)):
        open_action = branch_on_flags(flags_index, WRITE_FLAGS | os.O_CREAT, NOTIFY, read_action)
        rules[name] = branch_on_flags(flags_index, os.O_PATH, ALLOW, open_action)
    for name, flags_index in (("newfstatat", 3), ("statx", 2)):
        # `lstat` and `fstat` do not need the broker.
        if name in rules:
            rules[name] = branch_on_flags(
                flags_index, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH, ALLOW, NOTIFY
            )
    # With MSG_FASTOPEN, these calls would open a connection.
    for name, flags_index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        rules[name] = branch_on_flags(
            flags_index, socket.MSG_FASTOPEN, return_errno(errno.EOPNOTSUPP), ALLOW
        )
    # No command may set another process's limits, or install its own seccomp listener.
    rules["prlimit64"] = branch_on_flags(0, 0xFFFFFFFF, return_errno(errno.EPERM), ALLOW)
    rules["seccomp"] = branch_on_flags(1, kernel.NEW_LISTENER, return_errno(errno.EPERM), ALLOW)
    if "kill" in rules:
        rules["pidfd_send_signal"] = return_errno(errno.ENOSYS)
    return rules


def _handle_signal(request: SyscallRequest, target: int, *_: int) -> SyscallResponse:
    """Allow signals only to processes in the sandbox. Newer kernels enforce this with Landlock."""
    target = to_c_int(target)
    sandbox_processes = processes.list_process_tree(os.getpid())[1:]
    if target == 0 or any(
        target in (process.pid, -process.group_id) for process in sandbox_processes
    ):
        return CONTINUE
    if request.name == "tkill" and any(
        Path(f"/proc/{p.pid}/task/{target}").exists() for p in sandbox_processes
    ):
        return CONTINUE
    raise create_os_error(errno.ESRCH)


def run_sandboxed(launch: LaunchConfig, serve: Callable[[LaunchConfig], None]) -> None:
    """Run `serve` in a sandboxed child, and broker its system calls until it or Outlast exits."""
    access_rules = AccessRules(launch.rules or {})
    shared_memory = Path(launch.temporary, "shm")
    shared_memory.mkdir()
    recorder = WriteRecorder(launch.root, launch.write_log)
    file_broker = FileBroker(
        access_rules, str(shared_memory), recorder, HiddenFiles(access_rules, launch.root)
    )
    handlers = (
        file_broker.handlers
        | NetworkBroker(address_policy.parse_policy(launch.allow_hosts), file_broker).handlers
    )
    if kernel.get_landlock_version() < kernel.SIGNAL_SCOPE_VERSION:
        signal_syscalls = "kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"
        handlers |= dict.fromkeys(signal_syscalls, _handle_signal)
    kernel.drop_privileges()
    kernel.apply_landlock(access_rules, is_broker=True)
    broker_socket, supervisor_socket = socket.socketpair()
    if (supervisor_pid := os.fork()) == 0:
        try:
            recorder.close()
            os.setsid()
            # This makes the C library send DNS queries over TCP.
            os.environ["RES_OPTIONS"] = "use-vc"
            kernel.apply_landlock(access_rules, is_broker=False)
            listener = kernel.install_seccomp_filter(_build_seccomp_rules(access_rules, handlers))
            # `send_fds` imports a module, and every `open` blocks until the listener is sent.
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder)
            supervisor_socket.sendmsg([b"."], [rights])
            for fd in (listener, broker_socket.detach(), supervisor_socket.detach()):
                os.close(fd)
            serve(launch)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    supervisor_socket.close()
    with broker_socket:
        for listener in socket.recv_fds(broker_socket, 1, 1)[1]:
            _serve_syscalls(listener, handlers, supervisor_pid, recorder)
    processes.kill_descendants(os.getpid())
    recorder.finish()


def _serve_syscalls(
    listener: int,
    handlers: dict[str, Callable[..., SyscallResponse]],
    supervisor_pid: int,
    recorder: WriteRecorder,
) -> None:
    enable_sync_wakeup(listener)
    poller = select.poll()
    for fd in (
        listener,
        *(kernel.invoke_syscall("pidfd_open", pid, 0) for pid in (supervisor_pid, os.getppid())),
    ):
        poller.register(fd, select.POLLIN)
    poller.register(sys.stdin, select.POLLHUP)
    # Ignoring SIGCHLD reaps reparented orphans, so they leave no zombies.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if recorder.inotify_fd:
        poller.register(recorder.inotify_fd, select.POLLIN)
    while events := dict(poller.poll()):
        if events.pop(recorder.inotify_fd or -1, None):
            recorder.process_events()
        if not events:
            continue
        if events != {listener: select.POLLIN}:
            return
        # These errors mean that the calling process has exited.
        with suppress(FileNotFoundError, InterruptedError):
            request = SyscallRequest(listener)
            request.send_response(partial(handlers[request.name], request, *request.arguments))
