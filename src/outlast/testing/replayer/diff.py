"""Short diffs between the current agent and a recording. An empty string means no difference."""

import json
import re
from contextlib import suppress
from difflib import SequenceMatcher, unified_diff

from msgspec import to_builtins
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.formatting import format_event
from outlast.core.guardrails import REQUIRED_TOOLS_PREFIX
from outlast.core.messages import FINAL_ANSWER
from outlast.core.text import get_common_prefix_length, sanitize_for_terminal
from outlast.core.tool import encode_compact_json
from outlast.journal.codec import decode, encode, sanitize_value

_MAX_LINES = 20
_MAX_LINE_WIDTH = 160
_UNCHANGED_PREFIX_BONUS = 0.3


class Difference(Exception):
    """The current agent differs from the recording."""


class MissingRunDifference(Difference):
    """The recording lacks a child run."""


def diff_setups(recorded: e.Setup, current: e.Setup, agent_instructions: str) -> str:
    """Return the first difference between the setups.

    `agent_instructions` is the prefix of the current instructions. The remainder comes from
    toolsets, and may change.
    """
    old = _extract_agent_instructions(
        recorded.instructions,
        agent_instructions,
        current.instructions.removeprefix(agent_instructions).strip(),
    )
    if old != agent_instructions:
        return format_diff("the instructions", old, agent_instructions)
    if recorded.tool_choice != current.tool_choice:
        return format_diff("tool_choice", recorded.tool_choice, current.tool_choice)
    old_tools = _serialize_tools(recorded)
    new_tools = _serialize_tools(current)
    if old_tools.keys() != new_tools.keys():
        return format_diff("the tools", "\n".join(sorted(old_tools)), "\n".join(sorted(new_tools)))
    for name, definition in old_tools.items():
        if definition != new_tools[name]:
            subject = "the answer's type" if name == FINAL_ANSWER else f"the tool {name}"
            return format_diff(subject, definition, new_tools[name])
    return ""


def _extract_agent_instructions(
    recorded: str, agent_instructions: str, toolset_instructions: str
) -> str:
    """Return the agent's part of the `recorded` instructions, which are stored as one string.

    The toolsets' part starts at the paragraph that is most similar to `toolset_instructions`.
    """
    if not toolset_instructions:
        return recorded

    def score_split(offset: int) -> float:
        old, new = (
            text.strip().partition("\n")[0][:_MAX_LINE_WIDTH]
            for text in (recorded[offset:], toolset_instructions)
        )
        is_unchanged = offset == len(agent_instructions) and recorded.startswith(agent_instructions)
        bonus = _UNCHANGED_PREFIX_BONUS if is_unchanged else 0
        return SequenceMatcher(None, old, new).ratio() + bonus

    offsets = [
        0,
        *(separator.start() for separator in re.finditer("(?=\n\n)", recorded)),
        len(recorded),
    ]
    return recorded[: max(offsets, key=score_split)]


def _serialize_tools(setup: e.Setup) -> dict[str, str]:
    definitions = sanitize_value(to_builtins(setup.tools))
    options = {"indent": 1, "sort_keys": True, "ensure_ascii": False}
    return {tool["name"]: json.dumps(tool, **options) for tool in definitions}  # type: ignore[arg-type]


def diff_events(recorded: e.Event, current: e.Event) -> str:
    if not isinstance(current, e.LiveEvent):
        current = decode(encode(current))  # redacts secrets, as in the recording
    if _get_comparison_key(recorded) == _get_comparison_key(current):
        return ""
    match recorded, current:
        case (e.Checked(guardrail=name), _) | (_, e.Checked(guardrail=name)):
            subject = f"the verdict of {name}"
        case (e.ApprovalRequested(), _) | (_, e.ApprovalRequested()):
            subject = "the need for approval"
        case (e.ToolFinished(name=name), _) | (_, e.ToolFinished(name=name)):
            subject = f"the result of {name}"
        case e.RunFinished(status="completed"), _:
            subject = "the answer"
        case (e.ModelReplied() | e.Nudged() | e.Compacted(), _):
            subject = "the request"
        case _:
            subject = "the course of the run"
    return format_diff(subject, _format_full_event(recorded), _format_full_event(current))


def _get_comparison_key(event: e.Event) -> object:
    if isinstance(event, e.ToolFinished):  # details may contain timestamps and process ids
        output_lines = list(map(_remove_json_spaces, event.output.split("\n")))
        return event.call_id, event.outcome, output_lines, list(event.images), event.is_final
    if isinstance(event, e.ApprovalRequested):  # deadlines depend on the clock
        return event.call_id, [replace(pending, expires_at=None) for pending in event.pending]
    if isinstance(event, e.RunWaiting | e.ChildWaiting):
        return event.type
    if isinstance(event, e.Checked) and REQUIRED_TOOLS_PREFIX in event.reason:
        event = replace(event, required_tools=())  # format 1 derives them from the reason
    return replace(event, seq=0, at=0.0)


def _remove_json_spaces(line: str) -> str:
    """Return `line` compacted if it is JSON. Version 0.1 recorded a space after each separator."""
    if line.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return encode_compact_json(json.loads(line))
    return line


def _format_full_event(event: e.Event) -> str:
    match event:
        case e.ToolFinished():
            outcome = "" if event.outcome == "ok" else f"({event.outcome}) "
            outcome += "(final) " if event.is_final else ""
            images = (f"{image!r} #{hash(image.data) % 10_000}" for image in event.images)
            return "\n".join([outcome + event.output, *images])
        case e.Checked():
            verified = "" if event.verified is None else f" (verified={event.verified})"
            return f"{format_event(replace(event, reason=''))}{verified}\n{event.reason}".strip()
        case e.ToolStarted(child=str()):
            return f"{event} as a sub-agent"
        case e.ModelReplied():
            return "asks the model"
    return format_event(event)


def format_diff(subject: str, recorded: str, current: str) -> str:
    """Return a diff that starts shortly before the first difference, and has a bounded size."""
    prefix_length = get_common_prefix_length(recorded, current)
    line = recorded.rfind("\n", 0, prefix_length) + 1
    start = recorded.rfind("\n", 0, max(line - 1, 0)) + 1
    ellipsis = ""
    if prefix_length - line > _MAX_LINE_WIDTH // 2:
        start = prefix_length - _MAX_LINE_WIDTH // 4
        ellipsis = "…"
    old, new = (
        (ellipsis + text[start:]).split("\n")[: _MAX_LINES * 10] for text in (recorded, current)
    )
    lines = [line for line in unified_diff(old, new, n=1) if not line.startswith("@@")][2:]
    if len(lines) > _MAX_LINES:  # keep some added lines, so that both sides are visible
        added_lines = [line for line in lines[_MAX_LINES // 2 :] if line.startswith("+")]
        lines = [*lines[: _MAX_LINES // 2], " …", *added_lines[:8]]
    return sanitize_for_terminal(
        "\n".join([f"{subject} (- recorded, + today)", *map(_format_diff_line, lines)])
    )


def _format_diff_line(line: str) -> str:
    ellipsis = "…" if len(line) > _MAX_LINE_WIDTH else ""
    return f"{line[0]} {line[1:_MAX_LINE_WIDTH]}{ellipsis}".replace("\r", "␍")
