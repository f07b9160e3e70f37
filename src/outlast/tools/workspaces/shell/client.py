"""The client that starts the supervisor process and sends it commands."""

import asyncio
import itertools
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from outlast.core.errors import ToolError
from outlast.net import address_policy
from outlast.system.settings import get_setting
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.sandbox.self_test import get_last_line
from outlast.tools.workspaces.shell import environment, processes
from outlast.tools.workspaces.shell.logs import LOGS_ALIAS, LOGS_VARIABLE, save_log
from outlast.tools.workspaces.shell.protocol import (
    CommandOutput,
    CommandReport,
    LaunchConfig,
    StartCommand,
    StopCommand,
    encode_line,
    get_supervisor_argv,
)
lazy from outlast.net.filtering_proxy import FilteringProxy

_GRACE_SECONDS = 30
_TEMPORARY_PREFIX = "outlast-shell-"
_MESSAGE_DECODER = msgspec.json.Decoder(CommandOutput | CommandReport)


@dataclass(frozen=True, slots=True)
class ShellConfig:
    root: Path
    venv: Path
    rules: dict[str, Access] | None
    """None runs commands unconfined."""
    inode: int = 0
    """Landlock rules bind to an inode, so a recreated directory needs a new sandbox."""
    write_log: Path | None = None
    logs_directory: Path | None = None


class Shell:
    """Runs a conversation's commands sequentially, in a supervisor started on first use."""

    def __init__(self) -> None:
        self.temporary_directory: Path | None = None
        self._supervisor: asyncio.subprocess.Process | None = None
        self._config: ShellConfig | None = None
        self._exit_stack = AsyncExitStack()
        self._command_ids = itertools.count(1)
        self._server_reports: list[CommandReport] = []

    async def ensure_started(self, config: ShellConfig) -> bool:
        """Return True if a new supervisor was started, so no earlier command is running."""
        if self._supervisor and self._supervisor.returncode is None and config == self._config:
            return False
        await self.aclose()
        try:
            await self._start_supervisor(config)
        except BaseException:
            await self.aclose()
            raise
        return True

    async def _start_supervisor(self, config: ShellConfig) -> None:
        await run_in_thread(_remove_stale_directories)
        temporary_directory = self.temporary_directory = Path(
            tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX)
        ).resolve()
        self._exit_stack.push_async_callback(
            lambda: run_in_thread(shutil.rmtree, temporary_directory, ignore_errors=True)
        )
        launch = LaunchConfig(str(config.root), str(temporary_directory))
        if config.rules is None:
            variables = await run_in_thread(
                environment.build_unconfined_environment, config.venv, temporary_directory
            )
        else:
            # Parse the allowlist now, so that a malformed one raises its own error.
            address_policy.get_configured_policy()
            indexes = await run_in_thread(environment.get_index_hosts)
            proxy = FilteringProxy(address_policy.parse_policy(",".join(indexes)).hosts)
            await self._exit_stack.enter_async_context(proxy.listen())
            access_rules = AccessRules(config.rules).grant_access(
                Access.WRITE, [temporary_directory]
            )
            launch.rules = access_rules.rules
            launch.write_log = str(config.write_log or launch.write_log)
            launch.allow_hosts = ",".join(
                [proxy.url, *indexes, get_setting("OUTLAST_ALLOW_HOSTS") or ""]
            )
            variables = await run_in_thread(
                environment.build_confined_environment,
                config.venv,
                temporary_directory,
                access_rules,
                proxy.url,
            )
        if config.logs_directory:
            variables[LOGS_VARIABLE] = str(config.logs_directory)
        pipe = asyncio.subprocess.PIPE
        self._supervisor = await asyncio.create_subprocess_exec(
            *get_supervisor_argv(),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            # Not the workspace, where an empty entry of LD_LIBRARY_PATH would look for libraries.
            cwd=temporary_directory.anchor,
            env=variables,
            limit=1 << 20,
            # The supervisor must outlive this process in order to kill the commands.
            start_new_session=True,
        )
        self._config = config
        self._exit_stack.push_async_callback(_stop_supervisor, self._supervisor)
        self._send_message(launch)

    def _send_message(self, message: LaunchConfig | StartCommand | StopCommand) -> None:
        if self._supervisor and self._supervisor.stdin:
            self._supervisor.stdin.write(encode_line(message))

    async def run_command(
        self,
        command: str,
        input: str,
        timeout: float,
        background: bool,
        emit: Callable[[str], None],
        saved_log: Path | None = None,
    ) -> CommandReport:
        """Run `command`. If its output is long or it is cancelled, copy that to `saved_log`."""
        start = StartCommand(
            next(self._command_ids),
            [*environment.get_shell_argv(), command],
            timeout,
            input,
            background,
        )
        self._send_message(start)
        log = Path(self.temporary_directory or "", "output", f"{start.id}.log")
        try:
            report = await self._wait_for_report(start.id, timeout + _GRACE_SECONDS, emit)
        except asyncio.CancelledError:
            self._send_message(StopCommand(start.id))
            # Wait for the command to exit, so that it changes nothing after its call has ended.
            with suppress(ToolError):
                await self._wait_for_report(start.id, 5, emit)
            if saved_log:
                await run_in_thread(save_log, log, saved_log)
            raise
        has_ended = report.exit_code is not None or report.stopped
        if report.ports and not has_ended:
            self._server_reports.append(report)
        report.is_log_saved = (
            saved_log is not None
            and has_ended
            and str(log) in report.output  # the notice of omitted output names it
            and await run_in_thread(save_log, log, saved_log)
        )
        if saved_log and report.is_log_saved:
            report.output = report.output.replace(str(log), f"{LOGS_ALIAS}/{saved_log.name}")
        return report

    async def _wait_for_report(
        self, id: int, timeout_seconds: float, emit: Callable[[str], None]
    ) -> CommandReport:
        supervisor = self._supervisor
        assert supervisor and supervisor.stdout and supervisor.stderr
        # The supervisor is inside the sandbox, so it may be killed or send arbitrary data.
        stderr_output = b""
        with suppress(TimeoutError, ValueError, msgspec.MsgspecError):
            async with asyncio.timeout(timeout_seconds):
                async for text in supervisor.stdout:
                    match _MESSAGE_DECODER.decode(text):
                        case CommandReport() as report if report.id == id:
                            return report
                        case CommandOutput() as output if output.id == id:
                            emit(output.text)
                stderr_output = await supervisor.stderr.read(1 << 16)
        await self.aclose()
        detail = (
            f" ({get_last_line(stderr_output.decode(errors='replace'))})" if stderr_output else ""
        )
        raise ToolError(
            f"The shell itself ended{detail}, and all commands with it. The next command starts a "
            "new one. Stop processes by their id, not by name."
        )

    def list_listening_ports(self) -> list[int]:
        """Return the ports on which only this shell's commands listen. It blocks."""
        if sys.platform != "linux":
            return []
        return processes.get_process_ports(self._list_processes(), is_exclusive=True)

    def list_app_ports(self) -> list[int]:
        """Like `list_listening_ports`, but outside Linux, the ports that commands printed.

        Those are unverified, so they must not grant access. It blocks.
        """
        if sys.platform == "linux":
            return self.list_listening_ports()
        return [port for report in self._list_live_reports() for port in report.ports]

    def kill_servers(self) -> None:
        """Kill each command that listens on a port, with everything that it started. It blocks."""
        if sys.platform != "linux":
            for report in self._list_live_reports():
                processes.kill_tree(report.pid)
            self._server_reports = []
            return
        # Each command has its own process group, which includes any process that restarts a server.
        groups = defaultdict(list)
        for process in self._list_processes():
            groups[process.group_id].append(process)
        for group in filter(processes.get_process_ports, groups.values()):
            processes.kill_group(group)

    def _list_processes(self) -> list[processes.Process]:
        supervisor = self._supervisor
        if not supervisor or supervisor.returncode is not None:
            return []
        # The first process is not a command. In a sandbox it is the broker, which serves DNS.
        return processes.list_process_tree(supervisor.pid)[1:]

    def _list_live_reports(self) -> list[CommandReport]:
        """Return the reports of the servers that still run. Windows cannot list processes."""
        pids = {process.pid for process in self._list_processes()}
        return [
            report
            for report in self._server_reports
            if report.pid in pids or sys.platform == "win32"
        ]

    async def close_if_idle(self) -> None:
        """Stop the supervisor if no command is running, so idle conversations use no processes."""
        if self._supervisor and self._config and sys.platform == "linux":
            helper_process_count = 2 if self._config.rules else 1
            if (
                len(await run_in_thread(processes.list_process_tree, self._supervisor.pid))
                <= helper_process_count
            ):
                await self.aclose()

    async def aclose(self) -> None:
        self._supervisor = self.temporary_directory = None
        self._server_reports = []
        await self._exit_stack.aclose()


@cache
def _remove_stale_directories() -> None:
    """Remove the empty temporary directories of crashed processes.

    The broker empties its directory but cannot remove it. A directory in use is never empty.
    """
    for directory in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if time.time() - directory.stat().st_ctime > _GRACE_SECONDS:
                directory.rmdir()


async def _stop_supervisor(supervisor: asyncio.subprocess.Process) -> None:
    assert supervisor.stdin
    supervisor.stdin.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(supervisor.communicate(), _GRACE_SECONDS)
    if supervisor.returncode is None:
        await run_in_thread(processes.kill_tree, supervisor.pid)
        await supervisor.wait()
