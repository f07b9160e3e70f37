"""Whether a task's changed code has run cleanly, derived from the results of its calls."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from outlast.assistant.parsing.file_names import get_base_name, is_code_file
from outlast.assistant.parsing.shell_parser import parse_commands
from outlast.core.messages import CallResult
from outlast.core.text import truncate_to_line

_FAILURE_OUTPUT = re.compile(
    r"Traceback \(most recent call last\)|^\w*(Error|Exception):|\berror:|^FAIL|\b[1-9]\d* failed\b"
    r"|command not found|No such file or directory|^curl: \(\d+\)|(?i:\bexit\D{0,8}[1-9]\d*$)",
    re.MULTILINE,
)
_SERVER_ERROR = re.compile(r"Internal Server Error|^HTTP/[\d.]+ 5\d\d", re.MULTILINE)
_EDITING_COMMAND = re.compile(r"^(sed|tee|cp|mv|git) |>")
_LINE_NUMBER = re.compile(r"^ *\d+\t", re.MULTILINE)
_INCOMPLETE_OUTCOMES = "unknown", "cancelled", "timeout"


@dataclass
class WorkState:
    changed_paths: list[str] = field(default_factory=list)
    """The source files that changed."""
    untested_path: str = ""
    """The path of a file that has changed since code was last run."""
    last_run: str = ""
    is_last_run_in_browser: bool = False
    has_failed: bool = False
    is_denied: bool = False
    """Whether the latest command was denied."""
    has_effect: bool = False
    """Whether a run since the last change printed anything or wrote a file."""

    @classmethod
    def from_results(cls, results: Iterable[CallResult]) -> WorkState:
        work = cls()
        for result in results:
            work._apply_result(result)
        return work

    def _apply_result(self, result: CallResult) -> None:
        paths = get_changed_code_paths(result)
        for path in paths:
            if path not in self.changed_paths:
                self.changed_paths.append(path)
            self.untested_path = path
            self.has_effect = False
        if result.call.name == "run_command":
            self.is_denied = result.outcome == "denied"
            self._add_command(result, paths)
        details = result.details or {}
        # Other browser actions use the page as it was loaded, which may precede the last change.
        is_page_current = result.call.arguments.get("action") == "open" or not self.untested_path
        if details.get("is_own_server") and is_page_current:
            self._add_page_visit(details["url"], details["has_failed"])

    def _add_page_visit(self, url: str, has_failed: bool) -> None:
        """Count a use of the conversation's own server in the browser as a run."""
        self.last_run = truncate_to_line(url, 80)
        self.is_last_run_in_browser = True
        self.has_failed = has_failed
        self.has_effect = self.has_effect or not has_failed
        self.untested_path = ""

    def _add_command(self, result: CallResult, paths: list[str]) -> None:
        command = get_command(result)
        details = result.details or {}
        commands = list(parse_commands(command))
        run_indexes = [
            index for index, simple_command in enumerate(commands) if simple_command.runs_code
        ]
        # An incomplete command may have changed code, so it counts as a failed run.
        if result.outcome in _INCOMPLETE_OUTCOMES and (run_indexes or self.changed_paths):
            self.last_run = truncate_to_line(command, 80)
            self.is_last_run_in_browser = False
            self.has_failed = True
        # Starting a server verifies little, so only a request to it counts as a run.
        if not run_indexes or "exit_code" not in details or "pid" in details:
            return
        last_command = commands[run_indexes[-1]]
        later_commands = commands[run_indexes[-1] + 1 :]
        operators = {simple_command.operator for simple_command in later_commands}
        has_masked_failure = operators - {"&&", "|"} and _FAILURE_OUTPUT.search(result.text)
        is_http_request = last_command.text.startswith(("curl ", "wget "))
        has_server_error = is_http_request and _SERVER_ERROR.search(result.text)
        self.has_failed = details["exit_code"] != 0 or bool(has_masked_failure or has_server_error)
        self.last_run = truncate_to_line(command, 80)
        self.is_last_run_in_browser = False
        if not self.has_failed and ("changed" in details or details.get("has_output", True)):
            self.has_effect = True
        # A success that `|| true` may have forced verifies nothing.
        if self.has_failed or not (later_commands and later_commands[0].operator == "||"):
            edits = " ".join(
                simple_command.text
                for simple_command in later_commands
                if _EDITING_COMMAND.search(simple_command.text)
            )
            self.untested_path = next((path for path in paths if get_base_name(path) in edits), "")


def get_changed_code_paths(result: CallResult) -> list[str]:
    details = result.details or {}
    arguments = result.call.arguments
    if result.call.name in ("write_file", "edit_file") and result.outcome in _INCOMPLETE_OUTCOMES:
        paths = [str(arguments.get("path", ""))]
    else:
        paths = [details["path"]] if "diff" in details else details.get("changed", [])
    is_script = str(arguments.get("content", "")).startswith("#!")
    return [path for path in paths if is_script or is_code_file(path)]


def get_command(result: CallResult) -> str:
    """Return the command line of a `run_command` call, or "" for another tool."""
    is_command = result.call.name == "run_command"
    return str(result.call.arguments.get("command", "")) if is_command else ""


def get_command_output(result: CallResult) -> str:
    """Return the text of a `run_command` result without the line that reports its exit code."""
    details = result.details or {}
    if not details.get("has_output", True):
        return ""
    return result.text.replace(details.get("exit_line", ""), "")


def get_file_text(result: CallResult) -> str:
    """Return the part of a file's content that a successful call read or wrote."""
    if result.failed:
        return ""
    if result.call.name == "read_file":
        return _LINE_NUMBER.sub("", result.text)
    arguments = result.call.arguments
    is_write = result.call.name in ("write_file", "edit_file")
    return str(arguments.get("content", arguments.get("new", ""))) if is_write else ""
