"""Parsing of reasoning and tool call markup that a server left in the reply text."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from outlast.core.messages import Json
from outlast.models.json_codec import decode

_THINK_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
}
_OPENING_TAG = re.compile("|".join(map(re.escape, _THINK_TAGS)))
_OPENING_TAG_PREFIXES = {tag[:length] for tag in _THINK_TAGS for length in range(len(tag))}
_CODE_SPAN = re.compile(r"(`+).*?\1", re.DOTALL)
_CALL_MARKER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
_WRAPPING = re.compile(
    r"</?tool_calls?>|\[TOOL_CALLS\]|<\|python_tag\|>|\A```(?:json|tool_call)?|```\Z"
)
_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*)</function>", re.DOTALL)


class ReasoningSplitter:
    """Split a leading think block from the answer, regardless of chunk boundaries."""

    def __init__(self) -> None:
        self._buffer = ""
        self._closing_tag: str | None = None
        """The closing tag: None before a block opens, and empty after it closes."""
        self._is_in_answer = False

    def feed(self, text: str) -> tuple[str, str]:
        """Return the reasoning text and the answer text that this chunk adds."""
        if self._is_in_answer:
            return "", text
        thought, text, self._buffer = "", self._buffer + text, ""
        if self._closing_tag is None:
            start = text.lstrip()
            if opening_tag := _OPENING_TAG.match(start):
                self._closing_tag, text = _THINK_TAGS[opening_tag[0]], start[opening_tag.end() :]
            elif start in _OPENING_TAG_PREFIXES:
                self._buffer = text
                return "", ""
        if self._closing_tag:
            thought, closed, text = text.partition(self._closing_tag)
            if not closed:
                suffix_length = len(self._closing_tag) - 1  # This suffix may start the closing tag.
                thought, self._buffer = thought[:-suffix_length], thought[-suffix_length:]
            self._closing_tag = "" if closed else self._closing_tag
        if self._closing_tag == "":
            text = text.lstrip()
        self._is_in_answer = bool(text)
        return thought, text

    def close(self) -> tuple[str, str]:
        """Return the text that was buffered as a possible tag prefix."""
        return (self._buffer, "") if self._closing_tag else ("", self._buffer)


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the leading think block and the remainder of `text`.

    A chat template may have opened the block.
    """
    thought, closed, remainder = text.partition("\n</think>\n")
    if closed and "<think>" not in thought and thought.count("```") % 2 == 0:
        return thought, remainder.lstrip()
    splitter = ReasoningSplitter()
    (thought, answer), (last_thought, last_answer) = splitter.feed(text), splitter.close()
    return thought + last_thought, answer + last_answer


def parse_inline_calls(text: str, tool_names: Collection[str]) -> list[tuple[str, Any]]:
    """Return (name, arguments) pairs if `text` consists only of calls to `tool_names`."""
    text = text.strip()
    if not text.startswith(("{", "[", "<", "```")):
        return []
    try:
        segments = filter(None, map(str.strip, _WRAPPING.split(text)))
        calls = [_unpack_call(call) for segment in segments for call in _parse_segment(segment)]
        return calls if all(name in tool_names for name, _ in calls) else []
    except AttributeError, KeyError, TypeError, ValueError:
        return []


class StrayCall(NamedTuple):
    preceding_text: str
    name: str
    source: str


def find_stray_call(text: str, tool_names: Collection[str]) -> StrayCall | None:
    """Return the first call of one of `tool_names` that `text` has outside code spans.

    It must not be executed, since it may be a quotation.
    """
    if not _CALL_MARKER.search(text):
        return None
    prose = _CODE_SPAN.sub(lambda span: " " * len(span[0]), text)
    for marker in _CALL_MARKER.finditer(prose):
        words = re.findall(r"[\w.-]+", text[marker.end() : marker.end() + 120])[:3]
        if name := next((word for word in words if word in tool_names), None):
            return StrayCall(text[: marker.start()].rstrip(), name, text[marker.start() :])
    return None


def _parse_segment(segment: str) -> list[Json]:
    if not (function := _FUNCTION.fullmatch(segment)):
        value = decode(segment)
        return value if isinstance(value, list) else [value]
    name = function[1]
    body = function[2].strip()
    if body.startswith("{"):
        return [{"name": name, "arguments": decode(body)}]
    *parameters, remainder = body.split("</parameter>")
    if remainder.strip():
        raise ValueError("unexpected text after the parameters")
    pairs = (
        parameter.strip().removeprefix("<parameter=").split(">", 1) for parameter in parameters
    )
    return [{"name": name, "arguments": {key: value.strip("\n") for key, value in pairs}}]


def _unpack_call(call: Json) -> tuple[str, Any]:
    call = call.get("function", call)
    if call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("the object has fields that a tool call does not have")
    return call["name"], call["arguments" if "arguments" in call else "parameters"]
