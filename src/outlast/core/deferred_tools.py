"""Calls of deferred tools, whose definitions `tool_search` keeps out of a request's tool list.

Adding a tool to that list would invalidate the provider's prompt cache and signed reasoning. So the
model calls a deferred tool through one fixed tool, the dispatcher. Only the model sees that form:
the journal, and so every other reader, has a call of the real tool.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from outlast.core.events import LiveEvent, Retrying, ToolCallDelta
from outlast.core.json_schema import normalize_schema
from outlast.core.messages import ModelTurn, Reply, Request, ResultsTurn, ToolCall, ToolSpec, Turn
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.tool_choice import append_instruction

FOUND_TOOLS_KEY = "found_tools"
"""The key, in a search result's `details`, of the names of the tools that it defines."""

_ARGUMENTS_START = re.compile(r'\s*\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_MAX_HEADER_LENGTH = 200
_STRUCTURAL_CHARACTER = re.compile(r'\\.?|["{}]', re.DOTALL)


def format_definitions(specs: Sequence[ToolSpec]) -> str:
    """Return one line of JSON for each of `specs`."""
    lines = []
    for spec in specs:
        schema = normalize_schema(spec.parameters)
        parameters = {key: schema[key] for key in schema if key not in ("$schema", "$id")}
        lines.append(msgspec.json.encode(ToolSpec(spec.name, spec.description, parameters)))
    return b"\n".join(lines).decode()


async def complete_with_dispatcher(
    model: LanguageModel, request: Request, emit: EmitCallback | None
) -> Reply:
    """Return the reply of `model`, with calls of real tools in place of the dispatcher's."""
    dispatcher = _get_dispatcher_name(request)
    specs = [*request.tools, *request.builtin_tools, *request.deferred_tools]
    names = {spec.name for spec in specs} - {dispatcher}
    delta_filter = _DeltaFilter(emit, dispatcher, names) if emit else None
    reply = await model.complete(wrap_request(request), delta_filter)
    calls = [
        _unwrap_call(call, names) if call.name == dispatcher else call for call in reply.tool_calls
    ]
    if delta_filter:
        delta_filter.emit_unstreamed_calls(calls)
    return replace(reply, tool_calls=calls, tool_prompt=_format_tool_prompt(request))


def wrap_request(request: Request) -> Request:
    """Return `request` as the model receives it, with its earlier calls as the model wrote them."""
    turns: list[Turn] = []
    for turn in request.turns:
        if isinstance(turn, ModelTurn) and turn.reply.tool_prompt:
            turns = append_instruction(turns, turn.reply.tool_prompt)
        if "dispatched" not in turn.rendered:
            turn.rendered["dispatched"] = _wrap_turn(turn)
        turns.append(turn.rendered["dispatched"] or turn)
    if tool_prompt := _format_tool_prompt(request):
        *turns, last_turn = append_instruction(turns, tool_prompt)
        turns.append(replace(last_turn, required_tools=request.required_tools))
    deferred_names = {spec.name for spec in request.deferred_tools}
    dispatcher = _get_dispatcher_name(request)
    names = (dispatcher if name in deferred_names else name for name in request.required_tools)
    return replace(request, turns=turns, required_tools=tuple(dict.fromkeys(names)))


def _get_dispatcher_name(request: Request) -> str:
    return next(spec.name for spec in request.tools if spec.kind == "dispatcher")


def _format_tool_prompt(request: Request) -> str:
    """Return a message that defines the required deferred tools, or "" if none is needed."""
    dispatcher = _get_dispatcher_name(request)
    if not request.required_tools or dispatcher in request.required_tools:
        return ""
    specs = [spec for spec in request.deferred_tools if spec.name in request.required_tools]
    return f"Call one of these tools now:\n{format_definitions(specs)}" if specs else ""


def _wrap_turn(turn: Turn) -> Turn | None:
    """Return `turn` with its calls in the dispatcher's form, or None if it has no such calls."""
    if isinstance(turn, ModelTurn):
        if any(call.dispatcher for call in turn.reply.tool_calls):
            calls = list(map(_wrap_call, turn.reply.tool_calls))
            return ModelTurn(replace(turn.reply, tool_calls=calls))
    elif isinstance(turn, ResultsTurn) and any(item.call.dispatcher for item in turn.results):
        return ResultsTurn([replace(item, call=_wrap_call(item.call)) for item in turn.results])
    return None


def _wrap_call(call: ToolCall) -> ToolCall:
    if not call.dispatcher:
        return call
    arguments = {"name": call.name, "arguments": call.arguments} if call.unreadable is None else {}
    return replace(call, name=call.dispatcher, arguments=arguments, dispatcher="")


def _unwrap_call(call: ToolCall, names: Collection[str]) -> ToolCall:
    """Return the call that a dispatcher's `call` contains, or `call`, which then gets an error."""
    if call.unreadable is not None:
        match = _ARGUMENTS_START.match(call.unreadable)
        if match and match[1] in names:
            return replace(call, name=match[1], dispatcher=call.name)
        return call
    fields = dict(call.arguments)
    name = fields.pop("name", None)
    # Some models write the arguments beside the name, or as a string of JSON.
    arguments = fields
    if "arguments" in fields:
        arguments = {} if fields["arguments"] in (None, "") else fields["arguments"]
        if len(fields) > 1:
            return call
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    if not (isinstance(name, str) and name in names and isinstance(arguments, dict)):
        return call
    return replace(call, name=name, arguments=arguments, dispatcher=call.name)


class _ArgumentStream:
    """Extracts the inner `arguments` object from the chunks of one dispatcher call."""

    def __init__(self) -> None:
        self.name = ""
        self._header = ""
        self._depth = 0
        self._is_in_string = self._is_complete = False
        self._escape = ""
        """A backslash, if the previous chunk ended inside an escape sequence."""

    def extract_text(self, chunk: str) -> str:
        if not self.name:
            if len(self._header) > _MAX_HEADER_LENGTH:  # the keys have another order
                return ""
            self._header += chunk
            if not (header := _ARGUMENTS_START.match(self._header)):
                return ""
            self.name, chunk = header[1], self._header[header.end() :]
        if self._is_complete:
            return ""
        offset = len(self._escape)
        text, self._escape = self._escape + chunk, ""
        for match in _STRUCTURAL_CHARACTER.finditer(text):
            if match[0] == "\\":
                self._escape = "\\"
            elif match[0] == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    self._is_complete = True
                    return text[offset : match.end()]
        return chunk


class _DeltaFilter:
    """Emits the deltas of a dispatcher's call as those of the real tool's."""

    def __init__(self, emit: EmitCallback, dispatcher: str, names: Collection[str]) -> None:
        self._emit = emit
        self._dispatcher = dispatcher
        self._names = names
        self._streams: defaultdict[str, _ArgumentStream] = defaultdict(_ArgumentStream)

    def __call__(self, event: LiveEvent) -> None:
        if isinstance(event, ToolCallDelta) and event.name == self._dispatcher:
            stream = self._streams[event.call_id]
            text = stream.extract_text(event.text)
            if text and stream.name in self._names:
                self._emit(ToolCallDelta(event.call_id, stream.name, text))
            return
        if isinstance(event, Retrying):
            self._streams.clear()
        self._emit(event)

    def emit_unstreamed_calls(self, calls: Sequence[ToolCall]) -> None:
        for call in calls:
            if call.dispatcher and not self._streams[call.call_id].name:
                text = call.unreadable or msgspec.json.encode(call.arguments).decode()
                self._emit(ToolCallDelta(call.call_id, call.name, text))
