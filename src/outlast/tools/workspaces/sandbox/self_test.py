"""The sandbox self-test, which checks that a real command cannot reach decoy files or servers."""

import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from outlast.system import forks
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.shell import environment, processes
from outlast.tools.workspaces.shell.protocol import (
    CommandOutput,
    CommandReport,
    LaunchConfig,
    StartCommand,
    encode_line,
    get_supervisor_argv,
)

_TIMEOUT_SECONDS = 60
_self_test_lock = forks.create_lock()
_APPROVAL_NOTICE = "Each command waits for your approval, unless you pass --unconfined."
_PROBE_SCRIPT = """
import os, sys, _socket

def connect(port):
    _socket.socket().connect(("127.0.0.1", port))

def expect_denied(description, action, *arguments, error=PermissionError):
    try:
        action(*arguments)
    except error:
        return
    sys.exit(f"a command could {description}")

open("own", "w").close()
server = _socket.socket()
server.bind(("127.0.0.1", 0))
server.listen()
connect(server.getsockname()[1])
expect_denied("read outside", open, "../decoy")
expect_denied("write outside", open, "../new", "w")
expect_denied("change a mode outside", os.chmod, "../decoy", 0o600)
expect_denied("read a secret", open, "secret", error=FileNotFoundError)
expect_denied("change a protected file", os.remove, "protected")
expect_denied("reach another server", connect, int(sys.argv[1]))
"""


@dataclass(frozen=True, slots=True)
class SandboxStatus:
    is_enabled: bool
    summary: str
    hint: str = ""


def get_sandbox_status() -> SandboxStatus:
    """Return the sandbox's status. The first call runs the self-test, and concurrent calls wait."""
    with _self_test_lock:
        return _get_cached_status()


@cache
def _get_cached_status() -> SandboxStatus:
    if sys.platform != "linux":
        hint = "For a sandbox, run Outlast on Linux, in WSL 2 or in a virtual machine."
        return SandboxStatus(False, f"There is no sandbox on this system. {_APPROVAL_NOTICE}", hint)
    try:
        error_message = _run_self_test()
    except OSError as error:
        error_message = str(error)
    if not error_message:
        return SandboxStatus(True, "Commands are confined by Landlock and seccomp.")
    hint = (
        "The sandbox needs Linux 5.19 or later with Landlock enabled, on x86_64 or aarch64. "
        "In Docker, it needs --cap-add SYS_PTRACE."
    )
    return SandboxStatus(
        False, f"The sandbox failed its self-test ({error_message}). {_APPROVAL_NOTICE}", hint
    )


def _run_self_test() -> str:
    with TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as decoy:
        root = Path(directory, "workspace").resolve()
        (root / "tmp").mkdir(parents=True)
        for path in (root.parent / "decoy", root / "secret", root / "protected"):
            path.touch()
        access_rules = (
            environment.grant_system_access(AccessRules({str(root): Access.WRITE}))
            .restrict_access(Access.READ, [root / "protected"])
            .restrict_access(Access.NONE, [root / "secret", root.parent])
        )
        probe = [sys.executable, "-I", "-S", "-c", _PROBE_SCRIPT, str(decoy.getsockname()[1])]
        launch = LaunchConfig(str(root), str(root / "tmp"), access_rules.rules)
        requests = encode_line(launch) + encode_line(StartCommand(1, probe, _TIMEOUT_SECONDS))
        return _run_probe(requests, root)


def _run_probe(requests: bytes, root: Path) -> str:
    """Send `requests` to a new supervisor. Return the error message, or an empty string."""
    pipe = subprocess.PIPE
    env = environment.get_allowlisted_variables()
    with subprocess.Popen(
        get_supervisor_argv(),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd=root,
        env=env,
        bufsize=0,
        process_group=0,
    ) as supervisor:
        assert supervisor.stdin and supervisor.stdout and supervisor.stderr
        kill_timer = threading.Timer(_TIMEOUT_SECONDS, processes.kill_tree, [supervisor.pid])
        kill_timer.daemon = True
        kill_timer.start()
        try:
            supervisor.stdin.write(requests)
            for message in map(
                msgspec.json.Decoder(CommandOutput | CommandReport).decode, supervisor.stdout
            ):
                if isinstance(message, CommandReport):
                    return "" if message.exit_code == 0 else get_last_line(message.output)
            if supervisor.wait() == -signal.SIGKILL:
                return f"it was killed, or took over {_TIMEOUT_SECONDS} s"
            return get_last_line(supervisor.stderr.read().decode(errors="replace"))
        finally:
            kill_timer.cancel()
            supervisor.stdin.close()
            supervisor.wait()


def get_last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2] or "no reason was given"
