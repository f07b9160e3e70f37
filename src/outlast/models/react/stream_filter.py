"""Filtering of a ReAct reply's deltas for listeners."""

import json
import re

from msgspec.structs import replace

from outlast.core.events import LiveEvent, ReasoningDelta, Retrying, TextDelta, ToolCallDelta
from outlast.core.messages import ToolCall, generate_call_id
from outlast.core.model import EmitCallback
from outlast.models.formats.response_parser import build_call_delta
from outlast.models.react.parser import (
    MAX_PREAMBLE_LENGTH,
    ParsedReply,
    Tools,
    parse_reply,
    starts_as_json,
)

# This matches a suffix that further text may turn into a label or a code fence.
_AMBIGUOUS_SUFFIX = re.compile(
    r"(?:^|\n|(?<=[.!?] ))(?:[ >#*`-]*|[ >#*-]*[AFOPTafot][\w *]*:?\*{0,2})\Z"
)
# This matches the start of an action in the requested format, up to its JSON arguments.
_ARGUMENTS_START = re.compile(
    r'^Action:\s*+(?:\{\s*+"function_name":\s*+"(?P<name>[^"]++)",\s*+"function_parms":'
    r'|(?P<line_name>[\w.-]++):)\s*+(?=\{\s*+"(?P<key>[^"]*+)")',
    re.MULTILINE,
)
_decoder = json.JSONDecoder(strict=False)


class StreamFilter:
    """Emit reasoning, answer and argument deltas as they arrive, without the protocol's markup."""

    def __init__(self, emit: EmitCallback, tools: Tools, follows_result: bool) -> None:
        self._emit = emit
        self._tools = tools
        self._follows_result = follows_result
        self._reset()

    def _reset(self) -> None:
        self._chunks: list[str] = []
        self._call_id = generate_call_id()
        self._call_name = ""
        self._emitted_argument_length = 0
        self._unparsed_length = self._total_length = 0
        self._emitted_lengths: dict[type[ReasoningDelta | TextDelta], int] = {
            ReasoningDelta: 0,
            TextDelta: 0,
        }

    def __call__(self, event: LiveEvent) -> None:
        if not isinstance(event, TextDelta):
            if isinstance(event, Retrying):
                self._reset()
            self._emit(event)
            return
        self._chunks.append(event.text)
        self._total_length += len(event.text)
        self._unparsed_length += len(event.text)
        # Parsing again only after 1% of growth keeps the total time linear.
        if self._unparsed_length * 100 >= self._total_length:
            self._chunks = ["".join(self._chunks)]
            self._unparsed_length = 0
            self._emit_stable_prefix(self._chunks[0])

    def _emit_stable_prefix(self, text: str) -> None:
        if self._tools and starts_as_json(text):
            return
        if suffix_match := _AMBIGUOUS_SUFFIX.search(text, max(0, len(text) - 32)):
            text = text[: suffix_match.start()]
        parsed = parse_reply(text, self._tools, follows_result=self._follows_result)
        may_be_preamble = parsed.text == text.strip() and len(text) <= MAX_PREAMBLE_LENGTH
        may_be_call = parsed.text.startswith(("{", "[", "`", "<"))
        if self._tools and (may_be_preamble or may_be_call):
            parsed = parsed._replace(text="")
        self.emit_new_text(parsed)
        if parsed.calls:
            self._emit_new_arguments(text)

    def _emit_new_arguments(self, text: str) -> None:
        """Emit the new arguments of the first action. A typed answer is always the first."""
        match = _ARGUMENTS_START.search(text)
        if not match or "Action" in text[: match.start()]:
            return
        tool = self._tools.get(match["name"] or match["line_name"])
        if not tool or match["key"] not in tool.parameters.get("properties", ()):
            return
        try:
            end = _decoder.raw_decode(text, match.end())[1]
        except ValueError, RecursionError:
            end = len(text)
        if new_text := text[match.end() + self._emitted_argument_length : end]:
            self._call_name = tool.name
            self._emitted_argument_length += len(new_text)
            self._emit(ToolCallDelta(self._call_id, tool.name, new_text))

    def finish_calls(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Emit the remaining arguments, and return `calls` with the ids of their deltas."""
        streamed_calls = []
        if calls and calls[0].name == self._call_name:
            self._emit_new_arguments("".join(self._chunks))
            streamed_calls.append(replace(calls[0], call_id=self._call_id))
        remaining_calls = calls[len(streamed_calls) :]
        for call in remaining_calls:
            self._emit(build_call_delta(call))
        return streamed_calls + remaining_calls

    def emit_new_text(self, parsed: ParsedReply) -> None:
        for event_class, text in zip(
            self._emitted_lengths, (parsed.thought, parsed.text), strict=True
        ):
            if new_text := text[self._emitted_lengths[event_class] :]:
                self._emitted_lengths[event_class] = len(text)
                self._emit(event_class(new_text))
