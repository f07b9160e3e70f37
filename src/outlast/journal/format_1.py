"""The upgrade of format 1 events, whose text contains data that format 2 stores in fields.

The upgrade is applied on decoding, so it covers every database, read-only journals and exports, and
rewrites no stored data. The strings here are those that format 1 wrote: they must not be updated
when the current code's strings change.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.guardrails import REQUIRED_TOOLS_PREFIX
from outlast.core.notes import escape_user_key

_ATTACHED_LINE = re.compile(r"^\[Attached, in the workspace: (.*)\]$", re.MULTILINE)
_INLINE_FILE = re.compile(r'\n\n<file name="([^"\n]+)">\n')
_PARTIAL_READ = re.compile(r"^\[There is more\. Read on with start=(\d{1,18})\.\]$", re.MULTILINE)
_PATHS_PREFIX = "In the workspace: "
_RUN_PREFIX = "Ran without error after the last change: "

AffectedEvent = e.RunStarted | e.MessageSent | e.Checked | e.ToolFinished | e.Noted


def upgrade_event(event: AffectedEvent) -> e.Event:
    match event:
        case e.RunStarted():
            factory = "outlast.assistant:assistant" if event.agent == "assistant" else ""
            origin = replace(event.origin, factory=factory)
            return replace(event, origin=origin, attachments=_parse_attachments(event.prompt))
        case e.MessageSent():
            return replace(event, attachments=_parse_attachments(event.text))
        case e.Checked():
            return _upgrade_verdict(event)
        case e.ToolFinished():
            return _upgrade_result(event)
        case e.Noted():
            return event if _is_internal(event) else replace(event, key=escape_user_key(event.key))


def find_failed_models(reason: str, specs: Sequence[str]) -> list[str]:
    """Return those of `specs` that a failed run's `reason` blames. It has no `RequestFailed`."""
    return [spec for spec in specs if re.search(rf"(?m)^{re.escape(spec)}[: ]", reason)]


def _parse_attachments(text: str) -> e.Attachments | None:
    if text.endswith("\n</file>") and (first_file := _INLINE_FILE.search(text)):
        return e.Attachments(_INLINE_FILE.findall(text), text[: first_file.start()], True)
    if not (lines := list(_ATTACHED_LINE.finditer(text))):
        return None
    names = [name for line in lines for name in line[1].split(", ")]
    ends_with_line = lines[-1].end() == len(text)  # an edited message may have one further up
    user_text = text[: lines[-1].start()].removesuffix("\n\n") if ends_with_line else text
    return e.Attachments(names, user_text)


def _upgrade_verdict(event: e.Checked) -> e.Checked:
    name, reason = event.guardrail.partition(" ")[0], event.reason  # a repeated name has a number
    match event.subject, event.action:
        case "prompt", "revise" if name == "name_files" and reason.startswith(_PATHS_PREFIX):
            return replace(event, paths=tuple(reason.removeprefix(_PATHS_PREFIX).split(", ")))
        case "answer", "revise":
            is_unverified = name == "self_check" and reason.startswith("Not finished yet: ")
            _, prefix, names = reason.rpartition(REQUIRED_TOOLS_PREFIX)
            tools = tuple(names.split(", ")) if prefix else ()
            return replace(event, required_tools=tools, code="unverified" if is_unverified else "")
        case "answer", "pass" if name == "self_check" and event.verified is False:
            return replace(event, reason=reason.removeprefix("Not verified: "))
        case "answer", "pass" if name == "self_check" and reason.startswith(_RUN_PREFIX):
            return replace(event, reason=reason.removeprefix(_RUN_PREFIX), code="ran_without_error")
    return event


def _upgrade_result(event: e.ToolFinished) -> e.ToolFinished:
    details = event.details or {}
    output = event.output
    if event.name == "read_file" and (match := _PARTIAL_READ.search(output)):
        return replace(event, details=details | {"next_line": int(match[1])})
    if event.name == "run_command" and "exit_code" in details:
        details = details | {"has_output": not output.startswith("(no output)")}
        if (exit_line := f"\n[exit code {details['exit_code']}]") in output:
            details["exit_line"] = exit_line
        return replace(event, details=details)
    return event


def _is_internal(note: e.Noted) -> bool:
    """Return True if Outlast wrote `note`.

    Format 1 shared these keys with user code, so only the value identifies the writer.
    """
    match note.key, note.value:
        case (
            ("workspace", {"path": str(), "run": str()})
            | ("snapshot", {"before": str()})
            | ("work", {"untried": str(), "last_run": str()})
            | ("trace", {"run": str()})
            | ("completion", {"turn": str(), "after": int()})
            | ("host", "server" | "")
            | ("background", True | None)
            | ("own files" | "own credential files", list())
        ):
            return True
        case "attached", dict(names_by_root):
            return all(isinstance(names, list) for names in names_by_root.values())
    return False
