"""A model that returns scripted replies, for tests of the real loop, tools and journal."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from outlast.core.errors import ModelError, UsageError
from outlast.core.events import TextDelta, ToolCallDelta
from outlast.core.history import estimate_text_tokens, estimate_turn_tokens
from outlast.core.messages import ModelTurn, Reply, Request, ToolCall, Turn, Usage
from outlast.core.model import EmitCallback, LanguageModel
from outlast.models import json_codec

ScriptEntry = (
    str | ToolCall | Sequence[ToolCall] | Reply | Exception | Callable[[Request], Any] | None
)
"""None holds the index of a step that another agent's model takes."""

_MIN_CHUNK_LENGTH = 16
_MAX_CHUNK_COUNT = 100


def build_reply(entry: ScriptEntry) -> Reply:
    """Convert a script entry to a `Reply`. Its tool calls get new ids each time."""
    match entry:
        case Exception():
            raise entry
        case str():
            return Reply(entry)
        case ToolCall():
            return build_reply([entry])
        case Reply():
            calls = [
                ToolCall(call.name, call.arguments, call.id, call.unreadable)
                for call in entry.tool_calls
            ]
            calls = [replace(call, id=call.id or call.call_id) for call in calls]
            return replace(entry, tool_calls=calls)
        case [*calls] if all(isinstance(call, ToolCall) for call in calls):
            return build_reply(Reply(tool_calls=list(calls)))
    raise UsageError(
        f"A scripted reply must be a str, a ToolCall, a list of calls or a Reply, got {entry!r}."
    )


class ScriptedModel(LanguageModel):
    """Returns the nth reply at a run's nth step, so it works for many runs, and resumed ones.

    A reply is a string, a `ToolCall`, a list of calls, a `Reply`, an exception to raise, or a
    function that takes the request and returns one of those. A function in the last position
    handles all later requests, and summary requests. Without one, a summary is a fixed string.
    """

    spec = "scripted"

    def __init__(self, *script: ScriptEntry, window: int = 120_000) -> None:
        is_single_list = len(script) == 1 and isinstance(script[0], list)
        entries: Any = script[0] if is_single_list else ()
        is_parallel_calls = all(isinstance(entry, ToolCall) for entry in entries)
        self.script: Sequence[ScriptEntry] = script if is_parallel_calls else entries
        self.requests: list[Request] = []
        self._window = window

    async def get_context_window(self) -> int:
        return self._window

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        self.requests.append(request)
        entry = (
            self._get_summary_line() if request.is_summary else self.get_script_entry(request.step)
        )
        if callable(entry):
            result = entry(request)
            entry = await result if inspect.isawaitable(result) else result
        reply = build_reply(entry)
        if emit and reply.text:
            emit(TextDelta(reply.text))
        if emit:
            for call in reply.tool_calls:
                _emit_arguments(call, emit)
        if reply.usage == Usage():
            input_tokens = estimate_text_tokens(request.instructions) + sum(
                map(_estimate_cached_tokens, request.turns)
            )
            reply = replace(
                reply, usage=Usage(input_tokens, estimate_turn_tokens(ModelTurn(reply)), cost=0.0)
            )
        return reply

    def get_script_entry(self, index: int) -> ScriptEntry:
        if index < len(self.script):
            return self.script[index]
        if self.script and callable(self.script[-1]):
            return self.script[-1]
        raise ModelError(f"The script has {len(self.script)} replies, and the run needs one more.")

    def _get_summary_line(self) -> ScriptEntry:
        return self.script[-1] if self.script and callable(self.script[-1]) else "A summary."


def _emit_arguments(call: ToolCall, emit: EmitCallback) -> None:
    """Emit the arguments in chunks, as a provider does, so that a test sees incomplete JSON."""
    text = call.unreadable or json_codec.encode(call.arguments).decode()
    size = max(_MIN_CHUNK_LENGTH, len(text) // _MAX_CHUNK_COUNT + 1)
    for start in range(0, len(text), size):
        emit(ToolCallDelta(call.call_id, call.name, text[start : start + size]))


def _estimate_cached_tokens(turn: Turn) -> int:
    """Return the turn's token estimate. It is cached, or a run's cost would be quadratic."""
    if "size" not in turn.rendered:
        turn.rendered["size"] = estimate_turn_tokens(turn)
    return int(turn.rendered["size"])
