"""The model-facing tools of an open workspace."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from outlast.core.attachments import ATTACHMENTS_DIRECTORY, DELIVERED_NOTE, get_delivered_names
from outlast.core.errors import ToolError
from outlast.core.events import Notice
from outlast.core.messages import Json
from outlast.core.tool import Context, Tool, ToolResult, tool
from outlast.core.toolset import Scope
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.files.operations import FileOperations
from outlast.tools.workspaces.files.safe_io import copy_into_directory
from outlast.tools.workspaces.files.search import SearchQuery
from outlast.tools.workspaces.git.tools import GitTools
from outlast.tools.workspaces.model_profile import has_embedded_model, simplify_tool
from outlast.tools.workspaces.protection import ProtectedPaths
from outlast.tools.workspaces.record import get_workspace_record, save_workspace_record
from outlast.tools.workspaces.sandbox.self_test import get_sandbox_status
from outlast.tools.workspaces.servers import register_shell
from outlast.tools.workspaces.shell import environment
from outlast.tools.workspaces.shell.client import Shell, ShellConfig
from outlast.tools.workspaces.shell.logs import LOGS_DIRECTORY, get_log_name
from outlast.tools.workspaces.shell.protocol import CommandReport
from outlast.tools.workspaces.snapshots import Change, Tracker
from outlast.tools.workspaces.snapshots.recorder import RecordKind

MAX_TIMEOUT_SECONDS = 3600

_BROKEN_PIPE_EXIT_CODE = 141
_ERREXIT_PATTERN = re.compile(r"\bset (?:-[a-z]*e|-o errexit)")
_GIT_DENIAL = re.compile(
    r"\.git\b.{0,300}Permission denied|insufficient permission for adding an object"
    r"|\.git/\S{1,300}\.lock\b"  # in any language
)
_MAX_REPORTED_PATHS = 200


@dataclass(frozen=True, slots=True)
class WorkspaceOptions:
    protect: Sequence[Path] = ()
    share: Sequence[Path] = ()
    unconfined: bool = False


class WorkspaceSession:
    """One run's session in a workspace. The directory and the shell are created on first use."""

    def __init__(
        self,
        scope: Scope,
        root: Path,
        options: WorkspaceOptions,
        root_session: WorkspaceSession | None,
    ) -> None:
        """A sub-agent's changes are recorded in `root_session`, so that its undo covers them."""
        self.root = root
        self.tracker: Tracker = root_session.tracker if root_session else Tracker(scope, root)
        self._scope: Scope = root_session._scope if root_session else scope
        self._root_session: WorkspaceSession = root_session or self
        self._agent_scope = scope
        self._checkpoint_step: int | None = None
        self.has_embedded_model = has_embedded_model(scope)
        # Unconfined commands can commit, as can those on Windows, which has no sandbox.
        self.has_git_tools = not (
            self.has_embedded_model or options.unconfined or sys.platform == "win32"
        )
        self._options = options
        self._protected_paths = ProtectedPaths(self._scope, root, options.protect, options.share)
        self._base_access_rules = AccessRules({str(root): Access.WRITE}).grant_access(
            Access.READ, options.share
        )
        self._attachment_lock = asyncio.Lock()
        self._shell_key = f"shell in {root}"
        self._shell_to_close: Shell | None = None
        self._sandbox_rules: dict[str, Access] | None = None
        is_host_venv = (root / ".venv").resolve() == Path(sys.prefix).resolve()
        self.venv = root / (".venv-project" if is_host_venv else ".venv")

    def has_fixed_record(self) -> bool:
        """Return the `is_fixed` of a fork's source, or of a sub-agent's root run."""
        record = get_workspace_record(self._scope.notes)
        return bool(record and record.is_fixed)

    def build_tools(self) -> list[Tool]:
        write_file = tool(
            self.write_file, in_order=True, on_crash="retry", approval=self._is_irreversible
        )
        edit_file = tool(self.edit_file, in_order=True, approval=self._is_irreversible)
        write_file.accepts_placeholders = edit_file.accepts_placeholders = True
        read_file = tool(self.read_file, on_crash="retry")
        search_files = tool(self.search_files, on_crash="retry")
        if self.has_embedded_model:
            simplify_tool(edit_file, edit_file.description, "replace_all")
            simplify_tool(read_file, "Read a text file, with line numbers.")
            search_description = "Find the lines that hold a literal text, in any case."
            simplify_tool(search_files, search_description, "regex", "context_lines")
        return [
            write_file,
            tool(self.run_command, in_order=True, timeout=None, approval=self._needs_approval),
            edit_file,
            read_file,
            tool(self.list_files, on_crash="retry"),
            search_files,
        ]

    def build_git_tools(self) -> list[Tool]:
        git_tools = GitTools(self._agent_scope, self._create_file_operations)
        return git_tools.build_tools(self.has_git_tools)

    @property
    def git_rule(self) -> str:
        """What the model is told about the user's repository, also whenever a write is denied."""
        alternative = "Use git_commit and git_branch" if self.has_git_tools else "The user commits"
        return f"The user's .git is read-only: git status, diff and log work. {alternative}."

    async def end_turn(self) -> None:
        """Take the turn's final checkpoint, and release the shell if no command is running."""
        await self.tracker.take_checkpoint(self._scope.step)
        if self._shell_to_close:
            await self._shell_to_close.close_if_idle()
        # The shell has no temporary directory if it is closed or has never run a command.
        if not (await self._get_shell()).temporary_directory:
            await self._scope.release(self._shell_key)

    def _needs_approval(self) -> bool:
        return not self._options.unconfined and not get_sandbox_status().is_enabled

    async def _is_irreversible(self, path: str) -> bool:
        """Return True if writing `path` would overwrite content that snapshots exclude."""
        relative_path = self._resolve_relative(path)
        if not relative_path or not os.path.isfile(self.root / relative_path):  # noqa: PTH113
            return False
        if await self.tracker.can_restore(relative_path):
            return False
        # A protected file is refused, so there is nothing to approve.
        access_rules = await self._protected_paths.restrict_access(self._base_access_rules)
        return access_rules.get_access(self.root / relative_path) is Access.WRITE

    def _resolve_relative(self, path: str) -> str | None:
        """Return the file that a tool writes for `path`, relative to the root, or None."""
        try:
            real_path = Path(os.path.realpath(self.root / os.path.expanduser(path)))  # noqa: PTH111
            return real_path.relative_to(self.root).as_posix()
        except OSError, ValueError:
            return None

    async def run_command(
        self,
        context: Context,
        command: str,
        input: str = "",
        timeout: float = 120,
        background: bool = False,
    ) -> ToolResult:
        """Run a shell command. Write a script before you run it.

        Args:
            input: Text for stdin.
            timeout: Seconds.
            background: For a server: leave it running.
        """
        if not 0 < timeout <= MAX_TIMEOUT_SECONDS:
            raise ToolError(f"`timeout` is in seconds, above 0 and up to {MAX_TIMEOUT_SECONDS}.")
        shell = await self._get_shell()
        is_sandboxed = (
            not self._options.unconfined and (await run_in_thread(get_sandbox_status)).is_enabled
        )
        kind: RecordKind = "sandboxed" if is_sandboxed else "unconfined"
        async with self._track_change(context, kind) as change:
            restarted = await self._prepare_shell(shell)
            # If commands need approval, the turn ends at each one, so the shell must stay open.
            if self._sandbox_rules or self._options.unconfined:
                self._root_session._shell_to_close = shell
            saved_log = self._create_logs_directory() / get_log_name(context.call_id)
            report = await shell.run_command(
                command, input, timeout, background, context.emit, saved_log
            )
        text, details = _format_report(report, command, timeout)
        text += self._describe_hidden_files(f"{command}\n{report.output}")
        if self._sandbox_rules and _GIT_DENIAL.search(report.output):
            text += f"\n[{self.git_rule}]"
        if restarted and self._scope.notes.get("background"):
            text += "\nEarlier background commands have ended. Start again any that you need."
        is_running = True if "pid" in details else None
        if (restarted or is_running) and self._scope.notes.get("background") != is_running:
            await self._scope.note("background", is_running)
        change_details = {"changed": change.paths[:_MAX_REPORTED_PATHS]} if change.paths else {}
        return ToolResult(text, details=details | change_details)

    async def write_file(self, context: Context, path: str, content: str) -> ToolResult:
        """Write a script or any other file, with its folders."""
        async with self._track_change(context, "file", self._resolve_relative(path)):
            files = await self._create_file_operations()
            return await run_in_thread(files.write_file, path, content, context.has_redactions)

    async def edit_file(
        self, context: Context, path: str, old: str, new: str, replace_all: bool = False
    ) -> ToolResult:
        """Replace the text `old`, which must occur once, with `new`.

        Args:
            replace_all: Replace every occurrence.
        """
        async with self._track_change(context, "file", self._resolve_relative(path)):
            files = await self._create_file_operations()
            return await run_in_thread(
                files.edit_file, path, old, new, context.has_redactions, replace_all
            )

    async def read_file(self, path: str, start: int = 1, lines: int = 1000) -> ToolResult:
        """Read a text file with line numbers, or view an image or a PDF."""
        await self._take_step_checkpoint()
        files = await self._create_file_operations()
        media = None
        if not self.has_embedded_model:
            media = await run_in_thread(files.read_media_file, path)
        return media or await run_in_thread(files.read_file, path, start, lines)

    async def list_files(self, path: str = ".", glob: str = "") -> str:
        """List the files in and below a folder."""
        return await self._run_query(lambda files: files.list_files(path, glob))

    async def search_files(
        self,
        text: str,
        path: str = ".",
        glob: str = "",
        regex: bool = False,
        context_lines: int = 0,
    ) -> str:
        """Find the lines that match a literal text or a Python regex, in any case."""
        query = SearchQuery(text, regex, context_lines)
        return await self._run_query(lambda files: files.search_files(query, path, glob))

    async def _run_query(self, query: Callable[[FileOperations], str]) -> str:
        await self._take_step_checkpoint()
        files = await self._create_file_operations()
        return (
            await run_in_thread(query, files) if self.root.exists() else "The workspace is empty."
        )

    async def _take_step_checkpoint(self) -> None:
        """Record the files once in a step that reads them, so that a fork gets what it read."""
        if self._checkpoint_step != self._agent_scope.step:
            self._checkpoint_step = self._agent_scope.step
            await self.tracker.take_checkpoint()

    def _create_logs_directory(self) -> Path:
        directory = self._scope.folder.resolve() / LOGS_DIRECTORY
        directory.mkdir(exist_ok=True)
        return directory

    async def _restrict_access(self, access_rules: AccessRules) -> AccessRules:
        """Return the rules for a tool, which may read the run's logs but no other private path."""
        access_rules = await self._protected_paths.restrict_access(access_rules)
        return access_rules.grant_access(Access.READ, [self._create_logs_directory()])

    async def _get_shell(self) -> Shell:
        return await self._scope.keep(self._shell_key, lambda: aclosing(Shell()))

    async def _create_pending_directory(self) -> None:
        record = get_workspace_record(self._scope.notes)
        if record and record.unmade:
            await run_in_thread(self.root.mkdir, parents=True, exist_ok=True)
            await save_workspace_record(self._scope, structs.replace(record, unmade=False))
            self._scope.emit(Notice(f"Working in {self.root}"))

    async def deliver_attachments(self) -> None:
        """Copy each of the user's attachments into the workspace, exactly once."""
        async with self._attachment_lock:
            delivered_names = get_delivered_names(self._scope.notes)
            new_paths = [
                path
                for path in (self._scope.folder / ATTACHMENTS_DIRECTORY).glob("*")
                if path.name not in delivered_names and not path.name.startswith(".partial-")
            ]
            if not new_paths:
                return
            await self._create_pending_directory()
            # A fork that replaces the message needs a snapshot without its attachments.
            await self.tracker.take_checkpoint()
            for path in new_paths:
                await run_in_thread(copy_into_directory, self.root, path)
            delivered_names += (path.name for path in new_paths)
            await self._scope.note(DELIVERED_NOTE, {str(self.root): delivered_names})
            await self.tracker.take_checkpoint()

    @asynccontextmanager
    async def _track_change(
        self, context: Context, kind: RecordKind, path: str | None = None
    ) -> AsyncIterator[Change]:
        await self._create_pending_directory()
        await self.deliver_attachments()
        access_rules = await self._protected_paths.restrict_access(self._base_access_rules)
        async with self.tracker.track_call(context.call_id, kind, path) as change:
            yield change
        await self._protected_paths.record_model_files(
            change.created_paths, change.paths, access_rules
        )

    async def _create_file_operations(self) -> FileOperations:
        await self.deliver_attachments()
        access_rules = self._base_access_rules
        if temporary_directory := (await self._get_shell()).temporary_directory:
            access_rules = AccessRules(access_rules.rules | {str(temporary_directory): Access.READ})
        return FileOperations(
            self.root,
            await self._restrict_access(access_rules),
            self._protected_paths.is_hidden,
            self.git_rule,
            self._create_logs_directory(),
        )

    async def _prepare_shell(self, shell: Shell) -> bool:
        """Return True if a new shell was started."""
        register_shell(shell, self._scope)
        has_run_commands = self._sandbox_rules is not None or shell.temporary_directory is not None
        restarted = await shell.ensure_started(await self._build_shell_config())
        if restarted and has_run_commands:
            # The previous shell's commands may have moved a hidden file since the last scan.
            self._protected_paths.invalidate()
            self._sandbox_rules = None
            await shell.ensure_started(await self._build_shell_config())
        return restarted

    def _describe_hidden_files(self, transcript: str) -> str:
        """Return a note on the hidden files that a confined command or its output names."""
        names = (
            {path.name for path in self._protected_paths.credential_files}
            if self._sandbox_rules
            else set()
        )
        names = {n for n in names if re.search(rf"(?<![\w.]){re.escape(n)}(?!\.?\w)", transcript)}
        if not names:
            return ""
        return f"\n[Access is denied to the user's secrets in: {', '.join(sorted(names))}]"

    async def _build_shell_config(self) -> ShellConfig:
        needs_rules = self._sandbox_rules is None and not self._options.unconfined
        if needs_rules and (await run_in_thread(get_sandbox_status)).is_enabled:
            access_rules = await run_in_thread(
                environment.grant_system_access, self._base_access_rules
            )
            self._sandbox_rules = (await self._restrict_access(access_rules)).rules
        inode = self.root.stat().st_ino
        return ShellConfig(
            self.root,
            self.venv,
            self._sandbox_rules,
            inode,
            self.tracker.write_log_path,
            self._create_logs_directory(),
        )


def _may_skip_after_pipe(command: str) -> bool:
    """Return True if a broken pipe, a failure under pipefail, could skip part of `command`."""
    after_pipe = command.replace("||", "").partition("|")[2]
    return "&&" in after_pipe or _ERREXIT_PATTERN.search(command) is not None


def _format_report(report: CommandReport, command: str, timeout: float) -> tuple[str, Json]:
    stripped_output = report.output.rstrip()
    output = stripped_output or "(no output)"
    exit_code = report.exit_code
    if exit_code == _BROKEN_PIPE_EXIT_CODE and _may_skip_after_pipe(command):
        output += "\n[A reader such as head closed its pipe, so later commands may not have run.]"
    elif (
        exit_code == _BROKEN_PIPE_EXIT_CODE
    ):  # A reader such as `head` exited early, which is not a failure.
        exit_code = 0
    details: Json = {"exit_code": exit_code, "has_output": bool(stripped_output)}
    if report.is_log_saved:
        details["has_log"] = True
    if report.stopped:
        hint = "For a server, use background=true; for a prompt, use input."
        return f"{output}\n[Killed after {timeout:g} s. {hint}]", details | {"timed_out": True}
    if exit_code is not None:
        # Not an offset, which redaction and truncation of the output would invalidate.
        exit_line = f"\n[exit code {exit_code}]"
        return output + exit_line, details | {"exit_line": exit_line}
    details |= {"pid": report.pid, "log": report.log}
    state = "Running in the background"
    if report.ports:
        urls = [f"http://localhost:{port}" for port in report.ports]
        details |= {"url": urls[0], "ports": report.ports}
        state += f" at {', '.join(urls)}"
    stop_command = "taskkill /T /F /PID" if sys.platform == "win32" else "kill"
    return f"{output}\n[{state}. Output: {report.log} Stop: {stop_command} {report.pid}]", details
