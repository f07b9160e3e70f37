"""The base class and helpers for parsing responses in every wire format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from outlast.core.events import ReasoningDelta, TextDelta, ToolCallDelta
from outlast.core.messages import (
    Json,
    ModelTurn,
    Reply,
    Request,
    ToolCall,
    Turn,
    Usage,
    generate_call_id,
)
from outlast.core.model import EmitCallback
from outlast.models.formats.finish_reasons import Finish
from outlast.models.formats.inline_markup import (
    find_stray_call,
    parse_inline_calls,
    split_reasoning,
)
from outlast.models.json_codec import decode, encode
from outlast.models.remote.errors import IncompleteReplyError


class Part(Struct):
    """A text segment, a tool call, or opaque provider state (kind "own")."""

    kind: Literal["text", "call", "own"]
    chunks: list[Any] = []
    """The chunks of the text, or of the call's arguments."""
    attachments: Json = {}
    """Provider fields that must be replayed with this part, such as a signature."""
    name: str = ""
    id: str = ""
    call_id: str = ""
    """Outlast's id for a call. Its first delta assigns it."""
    emitted_length: int = 0
    """The number of characters of the arguments that listeners have received."""


class ResponseParser(ABC):
    """Accumulates a reply from a complete response or from stream events."""

    may_contain_markup: ClassVar[bool] = True
    """Whether a server of this format may leave reasoning or tool call markup in the text."""

    def __init__(
        self, spec: str, origin: str, emit: EmitCallback | None, tool_names: Mapping[str, str]
    ) -> None:
        """`tool_names` maps the results of `sanitize_tool_name` to the original names."""
        self.finish: Finish | None = None
        """None until the provider has signalled the end of the reply."""
        self.has_ended = False
        """Whether the end marker has arrived, after which no usage data follows."""
        self.is_reasoning = False
        """Whether the provider has opened a reasoning block, in which it may send nothing."""
        self.continuation: Json | None = None
        """If the provider paused the reply, the extra fields of the request that continues it."""
        self.preceding_text = ""
        """The text of the paused reply that this one continues."""
        self.expects_calls = False
        """Whether the finish reason announces a tool call."""
        self.warning = ""
        """A warning for the user."""
        self.parts: list[Part] = []
        self.reasoning_chunks: list[str] = []
        self.counts: Json = {}
        self._spec = spec
        self._origin = origin
        self._tool_names = tool_names
        self.emit = emit
        self.has_emitted_text = False
        """Whether further text and reasoning only repeat the deltas that listeners received."""
        self.initialize_state()

    def initialize_state(self) -> None:  # noqa: B027
        """Initialize format-specific state."""

    @abstractmethod
    def read_event(self, event: Json) -> bool:
        """Parse an event or a complete response. Return False if it is only a keep-alive."""

    @abstractmethod
    def get_usage(self) -> Usage: ...

    def has_output(self) -> bool:
        return bool(self.parts or self.reasoning_chunks)

    def get_context_tokens(self, usage: Usage) -> int:
        """Return the size of the request, without input that the provider's own tools added."""
        return usage.input_tokens

    def prepend_content(self, paused: ResponseParser) -> None:
        """Insert the content of `paused`, the reply that this one continues."""
        self.parts[:0] = paused.parts
        self.reasoning_chunks[:0] = paused.reasoning_chunks

    def truncate_paused_reply(self) -> None:
        """Mark a paused reply that will not be continued as truncated."""
        self.finish = "length"
        self.continuation = None

    def mark_ended(self) -> None:
        self.finish = self.finish or "stop"
        self.has_ended = True

    def read_done_marker(self) -> None:
        """Handle `[DONE]`. A gateway also appends it to truncated streams of other formats."""
        self.has_ended = True

    def append_text(self, text: str, part: Part | None = None) -> None:
        """Append `text` to `part`, or by default to a trailing text part without attachments."""
        if part is None:
            if not self.parts or self.parts[-1].kind != "text" or self.parts[-1].attachments:
                self.parts.append(Part("text"))
            part = self.parts[-1]
        part.chunks.append(text)
        if self.emit and text and not self.has_emitted_text:
            self.emit(TextDelta(text))

    def append_reasoning(self, text: str) -> None:
        self.reasoning_chunks.append(text)
        if self.emit and text and not self.has_emitted_text:
            self.emit(ReasoningDelta(text))

    def append_arguments(self, chunk: Any, call: Part) -> None:
        """Append a streamed `chunk` to the arguments of `call`, and emit it if it is text."""
        call.chunks.append(chunk)
        if not (self.emit and call.name and isinstance(chunk, str)):
            return
        if call.emitted_length:
            self._emit_arguments(chunk, call)
        elif chunk != "{}":  # This may be a placeholder that the real arguments replace.
            self._emit_arguments(_join_arguments(call), call)

    def _emit_arguments(self, text: str, call: Part) -> None:
        call.call_id = call.call_id or generate_call_id()
        if self.emit and text:
            call.emitted_length += len(text)
            name = self._tool_names.get(call.name, call.name)
            self.emit(ToolCallDelta(call.call_id, name, text))

    def _finish_call(self, part: Part) -> ToolCall:
        """Return the call with the id of its deltas, and emit the arguments that they lack."""
        call = self.build_call(part)
        if self.emit:
            has_raw_text = part.emitted_length or call.unreadable is not None
            text = _join_arguments(part) if has_raw_text else encode(call.arguments).decode()
            self._emit_arguments(text[part.emitted_length :], part)
        return replace(call, call_id=part.call_id) if part.call_id else call

    def add_part(self, part: Part) -> Part:
        self.parts.append(part)
        return part

    def update_counts(self, counts: Json | None) -> None:
        """Merge `counts`. Streamed counts are cumulative, so the latest value of each applies."""
        if counts:
            self.counts.update({name: value for name, value in counts.items() if value is not None})

    def get_token_count(self, name: str, detail: str = "") -> int:
        if name not in self.counts:
            return 0
        value = self.counts[name]
        if detail:
            value = value.get(detail) if type(value) is dict else None
        return int(value) if type(value) in (int, float) else 0

    def get_reported_cost(self) -> float | None:
        """Return the cost that a router reports, which is more accurate than a list price."""
        cost = self.counts.get("cost")
        if not isinstance(cost, int | float) or self.counts.get("is_byok"):
            return None
        return float(cost)

    def build_call(self, part: Part) -> ToolCall:
        raw_arguments = _join_arguments(part)
        # Only valid JSON text proves that a call is complete, because a provider may close a
        # truncated object itself.
        is_truncated = self.finish in ("length", "refused") and part is self.parts[-1]
        if is_truncated and not (_has_text_chunks(part) and raw_arguments.strip()):
            return ToolCall(part.name, id=part.id, unreadable=raw_arguments or "(cut off)")
        try:
            arguments = decode(raw_arguments.strip() or "null")
            if isinstance(arguments, str):  # The arguments were encoded twice.
                arguments = decode(arguments or "null")
        except ValueError:
            arguments = raw_arguments
        if arguments is None or isinstance(arguments, dict):
            return ToolCall(part.name, arguments or {}, part.id)
        return ToolCall(part.name, id=part.id, unreadable=raw_arguments)

    def build_reply(self, request: Request) -> Reply:
        first_text = next((part for part in self.parts if part.kind == "text"), None)
        if first_text and self.may_contain_markup and not first_text.attachments:
            self._read_markup(first_text, request)
        texts = []
        calls = []
        layout: list[list[Any]] = []
        for part in self.parts:
            if part.kind == "text":
                texts.append("".join(part.chunks))
            elif part.kind == "call":
                calls.append(self._finish_call(part))
            # The reply already holds the texts and arguments, so the layout stores only positions.
            layout.append([len(texts[-1]) if part.kind == "text" else part.kind, part.attachments])
        if self.expects_calls and not calls:
            message = "the reply is incomplete: its finish reason announces a missing tool call"
            raise IncompleteReplyError(message, "unavailable")
        has_attachments = any(part.attachments for part in self.parts)
        return Reply(
            "".join(texts),
            _normalize_calls(calls, request) if calls else [],
            self.get_usage(),
            "".join(self.reasoning_chunks),
            self.finish or "stop",
            self._spec,
            {"origin": self._origin, "parts": layout} if has_attachments else None,
        )

    def _read_markup(self, part: Part, request: Request) -> None:
        thought, text = split_reasoning("".join(part.chunks))
        self.reasoning_chunks.append(thought)
        part.chunks = [text]
        kinds = [item.kind for item in self.parts]
        if not (request.tools and request.may_call) or kinds.count("text") > 1:
            return
        tool_names = {sanitize_tool_name(tool.name) for tool in request.tools}
        if inline_calls := parse_inline_calls(text, tool_names):
            self.parts.remove(part)
            if "call" not in kinds:
                self.parts += [
                    Part("call", [arguments], name=name) for name, arguments in inline_calls
                ]
        elif "call" not in kinds and (stray_call := find_stray_call(text, tool_names)):
            # Its markup is no valid JSON, so the call is sent back.
            part.chunks = [stray_call.preceding_text]
            self.parts.append(Part("call", [stray_call.source], name=stray_call.name))
            self.warning = (
                "the model wrote a tool call into its text, so the server's tool parser may be "
                "wrong. Check the server's chat template, or use protocol='react'."
            )


def build_call_delta(call: ToolCall) -> ToolCallDelta:
    """Return the only delta of a call whose arguments were not streamed."""
    return ToolCallDelta(
        call.call_id, call.name, call.unreadable or encode(call.arguments).decode()
    )


def _has_text_chunks(call: Part) -> bool:
    return set(map(type, call.chunks)) <= {str}


def _join_arguments(call: Part) -> str:
    """Return the arguments as text. A chunk that is not text holds all of them."""
    return "".join(call.chunks) if _has_text_chunks(call) else encode(call.chunks[-1]).decode()


@lru_cache(maxsize=1024)
def sanitize_tool_name(name: str) -> str:
    """Return `name` restricted to the characters and length that providers accept."""
    return re.sub(r"[^\w-]", "__", name, flags=re.ASCII)[:64] or "unnamed"


def _normalize_calls(calls: list[ToolCall], request: Request) -> list[ToolCall]:
    """Give each call an id that is unique in the conversation, and restore its tool name."""
    previous_ids = _collect_call_ids(request.turns)
    assigned_ids = set()
    for index, call in enumerate(calls):
        if not call.id or call.id in previous_ids or call.id in assigned_ids:
            call = replace(call, id=call.call_id)
        if "__" in call.name and all(tool.name != call.name for tool in request.tools):
            names = {sanitize_tool_name(tool.name): tool.name for tool in request.tools}
            call = replace(call, name=names.get(call.name, call.name))
        assigned_ids.add(call.id)
        calls[index] = call
    return calls


def _collect_call_ids(turns: Sequence[Turn]) -> set[str]:
    """Return the call ids in `turns`.

    The set is cached on the last turn and moved forward, so each turn is scanned once.
    """
    start = len(turns)
    ids = None
    while start:
        ids = turns[start - 1].rendered.pop(("call ids", start), None)
        if ids is not None:
            break
        start -= 1
    ids = ids or set()
    for turn in turns[start:]:
        if isinstance(turn, ModelTurn):
            ids.update([call.id for call in turn.reply.tool_calls])
    if turns:
        turns[-1].rendered["call ids", len(turns)] = ids
    return ids
