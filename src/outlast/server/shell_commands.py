"""The shell commands that do what this server cannot, since it does not serve the agent."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from outlast.core.run_state import RunState
from outlast.core.schedule_info import ScheduleInfo
from outlast.journal import get_default_path, is_postgres
from outlast.journal.base import Journal
from outlast.runtime.loader import is_assistant_run
from outlast.server.schemas import MissingInput, ShellCommand
from outlast.system.settings import get_data_directory, get_setting

_AGENT_PLACEHOLDER = "FILE.py:NAME"


class ShellCommands:
    """Builds commands that use this server's journal from any shell on its machine."""

    def __init__(self, journal: Journal, temporal: str | None) -> None:
        self._journal = journal
        self._temporal = temporal

    def build_resume_command(self, state: RunState) -> ShellCommand:
        origin = state.started.origin
        missing: list[MissingInput] = ["deps"] if origin.has_deps else []
        options = []
        if Path(origin.file).is_file():
            if not Path(origin.folder).is_dir():
                options = ["--agent", f"{origin.file}:{origin.variable or state.started.agent}"]
        elif origin.file or not is_assistant_run(state):
            options = ["--agent", _AGENT_PLACEHOLDER]
            missing = ["agent", *missing]
        return self._build_command(["resume", *options], state.id, missing)

    def build_schedule_command(self, info: ScheduleInfo) -> ShellCommand:
        if Path(info.file).is_file():
            return self._build_command(["schedules", "run"], info.name, [])
        arguments = ["schedules", "run", "--agent", _AGENT_PLACEHOLDER]
        return self._build_command(arguments, info.name, ["agent"])

    def _build_command(
        self, arguments: Sequence[str], operand: str, missing: list[MissingInput]
    ) -> ShellCommand:
        variables = {}
        if os.environ.get("OUTLAST_HOME"):
            variables["OUTLAST_HOME"] = str(get_data_directory())
        if is_postgres(self._journal.name):  # the URL has a password
            missing = [*missing, "journal"]
        elif self._journal.name != str(get_default_path()) or get_setting("OUTLAST_JOURNAL"):
            variables["OUTLAST_JOURNAL"] = self._journal.name
        if self._temporal:
            variables["OUTLAST_TEMPORAL"] = self._temporal
        prefix = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
        separator = ["--"] if operand.startswith("-") else []
        argv = ["outlast", *arguments, *separator, operand]
        return ShellCommand(prefix + shlex.join(argv), missing)
