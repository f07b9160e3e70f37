"""The state of the user's latest request, derived from the conversation's calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from outlast.core.messages import (
    CallResult,
    Json,
    ResultsTurn,
    ToolCall,
    Turn,
    UserTurn,
    generate_id,
)

READ_TOOL = "read_file"
WRITE_TOOL = "write_file"
EDIT_TOOL = "edit_file"
RUN_TOOL = "run_command"

MAX_GUIDED_CHANGES = 3
"""The guide's attempts at one request. Each takes about a minute on a CPU."""

_GUIDED_ID_PREFIX = "guided_"
_FORBIDDEN_ID_PREFIX = f"{_GUIDED_ID_PREFIX}forbidden_"
_MAX_REWRITE_LENGTH = 2000  # characters, which take about a minute to write
_MAX_EXCERPT_LENGTH = 600
_PREVIEW_LINES = 5


def create_guided_call(name: str, arguments: Json) -> ToolCall:
    """Return a call that later steps can tell from those that the model chose."""
    return ToolCall(name, arguments, _GUIDED_ID_PREFIX + generate_id())


def create_forbidden_run(command: str) -> ToolCall:
    """Return a call that a guardrail denies, which journals that the user forbade `command`."""
    return ToolCall(RUN_TOOL, {"command": command}, _FORBIDDEN_ID_PREFIX + generate_id())


def is_forbidden_call(call: ToolCall) -> bool:
    return call.id.startswith(_FORBIDDEN_ID_PREFIX)


def _is_guided_call(call: ToolCall) -> bool:
    return call.id.startswith(_GUIDED_ID_PREFIX)


def has_exhausted_guide(results: Sequence[CallResult]) -> bool:
    changes = [result.call for result in results if result.call.name in (WRITE_TOOL, EDIT_TOOL)]
    return sum(map(_is_guided_call, changes)) >= MAX_GUIDED_CHANGES


@dataclass
class TaskState:
    files: dict[str, str] = field(default_factory=dict)
    """The full content of each short file that the conversation contains, by path."""
    request: str = ""
    request_index: int = 0
    previews: dict[str, str] = field(default_factory=dict)
    """The first lines of each file that was read for this request, by path."""
    results: list[CallResult] = field(default_factory=list)
    script: str = ""
    """The path of the file that the guide last changed for this request."""
    is_script_new: bool = False
    change_count: int = 0
    last_error: str = ""
    """The latest command's failure since the last change."""
    is_guided: bool = True
    """False once the request has a step that the guide did not plan, which ends the guidance."""

    @classmethod
    def from_turns(cls, turns: Sequence[Turn]) -> TaskState:
        state = cls()
        for index, turn in enumerate(turns):
            match turn:
                case UserTurn(from_person=True):
                    request = (turn.text_without_paths or "") if turn.paths else turn.text
                    state = cls(state.files, request, index, last_error=state.last_error)
                case UserTurn():  # a revision, or a summary
                    state.is_guided = False
                case ResultsTurn():
                    for result in turn.results:
                        state._apply_result(result)
        return state

    def _apply_result(self, result: CallResult) -> None:
        call = result.call
        details = result.details or {}
        self.results.append(result)
        self.is_guided &= _is_guided_call(call)
        if call.name == RUN_TOOL:
            changed_paths = details.get("changed")
            for path in changed_paths if isinstance(changed_paths, list) else ():
                self.files.pop(str(path), None)
            output_tail = result.text[-_MAX_EXCERPT_LENGTH:]
            error_text = f"`{call.arguments.get('command')}` fails with:\n{output_tail}"
            self.last_error = error_text if details.get("exit_code") else ""
        elif call.name in (READ_TOOL, WRITE_TOOL, EDIT_TOOL):
            path = str(details.get("path") or PurePath(str(call.arguments.get("path"))).as_posix())
            # The cached content is dropped, since it may be stale after a failure.
            previous_content = self.files.pop(path, "")
            if call.name != READ_TOOL and _is_guided_call(call):
                self.script = path
                self.is_script_new |= not previous_content
                self.change_count += 1
            content = "" if result.failed else self._derive_content(path, previous_content, result)
            if 0 < len(content) <= _MAX_REWRITE_LENGTH:
                self.files[path] = content

    def _derive_content(self, path: str, previous_content: str, result: CallResult) -> str:
        """Return the file's full content after `result`, or "" if unknown.

        A read also stores the file's preview, and a write or edit clears `last_error`.
        """
        arguments = result.call.arguments
        if result.call.name == READ_TOOL:
            rows = [row.partition("\t") for row in result.text.split("\n")]
            lines = [
                line for index, (number, _, line) in enumerate(rows, 1) if number == str(index)
            ]
            self.previews[path] = "\n".join(lines[:_PREVIEW_LINES])[:_MAX_EXCERPT_LENGTH]
            return "\n".join(lines) if len(lines) == len(rows) else ""
        self.last_error = ""
        if result.call.name == EDIT_TOOL:
            old = str(arguments.get("old", ""))
            new = str(arguments.get("new", ""))
            return previous_content.replace(old, new) if previous_content.count(old) == 1 else ""
        return str(arguments.get("content", "")).removesuffix("\n")
