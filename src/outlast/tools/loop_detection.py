"""A guardrail against a model that repeats the same tool call."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence

from outlast.core.guardrails import Guardrail, Verdict, check_call
from outlast.core.messages import CallResult, ToolCall, Turn, UserTurn, collect_call_results
from outlast.core.tool import Context

_MAX_IDENTICAL_RESULTS = 2
_MAX_WARNINGS = 2

_MAX_TURNS_SCANNED = 60
_REPEAT_WARNING = (
    "Not run: you have made this same call twice with the same result, and nothing has changed "
    "since. Use that result, try something else, or tell the user what is in the way."
)
# The location of long output and a test run's duration differ on every call, so they are ignored.
_VOLATILE_OUTPUT = re.compile(r'\b\w+\.log has |read_result\("\w+", start|(?<= in )\d+\.\d+s\b')
_POLLING_TOOL = re.compile(r"(?<![a-z])(sleep|wait|poll|status|progress)(?![a-z])", re.IGNORECASE)
_POLLING_COMMAND = re.compile(r"\b(sleep[ (]|timeout /t)", re.IGNORECASE)


def stop_repeats(polling: Collection[str] = ()) -> Guardrail:
    """Warn a model that repeats a call with the same result, and stop the run if it continues.

    Polling is not a repeat: a command that sleeps, a tool with a name such as `job_status` or
    `wait`, or a tool that is named in `polling`.
    """

    def is_polling(call: ToolCall) -> bool:
        command = str(call.arguments.get("command", ""))
        is_polling_tool = call.name in polling or _POLLING_TOOL.search(call.name)
        return bool(is_polling_tool or _POLLING_COMMAND.search(command))

    def count_repeats(history: Sequence[Turn]) -> tuple[Counter[str], int]:
        """Return the count of each call, and of the warnings, since the last new result."""
        seen: set[object] = set()
        call_counts: Counter[str] = Counter()
        warning_count = 0
        for result in _get_recent_results(history):
            key = _get_call_key(result.call)
            if _REPEAT_WARNING in result.text:
                warning_count += 1
                continue
            outcome = key, _VOLATILE_OUTPUT.sub("", result.text), tuple(result.images)
            if is_polling(result.call) or outcome not in seen:
                seen.add(outcome)
                call_counts = Counter()
                warning_count = 0
            call_counts[key] += 1
        return call_counts, warning_count

    def repeats(call: ToolCall, context: Context) -> Verdict | None:
        # All calls of a reply have the same history, so the counts are cached on its last turn.
        cache = context.history[-1].rendered if context.history else {}
        if count_repeats not in cache:
            cache[count_repeats] = count_repeats(context.history)
        call_counts, warning_count = cache[count_repeats]
        if is_polling(call) or call_counts[_get_call_key(call)] < _MAX_IDENTICAL_RESULTS:
            return None
        if warning_count < _MAX_WARNINGS:
            return Verdict("revise", _REPEAT_WARNING)
        return Verdict("stop", f"The model keeps calling {call.name} with the same result.")

    return check_call(repeats, name="repeats")


def _get_call_key(call: ToolCall) -> str:
    return json.dumps([call.name, call.arguments], sort_keys=True)


def _get_recent_results(history: Sequence[Turn]) -> list[CallResult]:
    """Return the results since the last user message, which may have asked for a repeat."""
    turns = history[-_MAX_TURNS_SCANNED:]
    user_indexes = [
        i for i, turn in enumerate(turns) if isinstance(turn, UserTurn) and turn.from_person
    ]
    return collect_call_results(turns[user_indexes[-1] if user_indexes else 0 :])
