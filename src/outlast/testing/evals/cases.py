"""An eval case, and its checks of the answer and the tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import normalize

from msgspec import UNSET, Struct, UnsetType

from outlast.core.formatting import format_tool_call
from outlast.core.messages import Json, ToolCall
from outlast.core.output_schema import decode_answer
from outlast.core.text import truncate_to_line


class ExpectedCall(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    arguments: Json = {}

    def __str__(self) -> str:
        return format_tool_call(self.name, self.arguments) if self.arguments else self.name


class Case(Struct, frozen=True):
    prompt: str
    name: str
    equals: Any = UNSET
    contains: list[str] = []
    not_contains: list[str] = []
    regex: list[str] = []
    json: Any = UNSET
    tools: list[ExpectedCall] | UnsetType = UNSET
    not_tools: list[str] = []
    no_tools: bool = False

    @property
    def checks_calls_only(self) -> bool:
        texts = self.contains or self.not_contains or self.regex
        return bool(self.tools) and not texts and self.equals is UNSET and self.json is UNSET

    def iter_failures(self, answer: str, calls: Sequence[ToolCall]) -> Iterator[str]:
        """Yield a message for each check that fails."""
        value = decode_answer(answer)
        if isinstance(self.equals, str):
            texts = (text for text in (answer.strip(), value) if isinstance(text, str))
            if _normalize_unicode(self.equals.strip()) not in map(_normalize_unicode, texts):
                yield f"The answer is not {_format_value(self.equals)}."
        elif self.equals is not UNSET and not _matches_expected(self.equals, value, exactly=True):
            yield f"The answer is not {_format_value(self.equals)}."
        if self.json is not UNSET and not _matches_expected(self.json, value):
            yield f"The answer is not JSON that has {_format_value(self.json)}."
        for text in self.contains:
            if not _contains_text(answer, text):
                yield f"The answer lacks {_format_value(text)}."
        for text in self.not_contains:
            if _contains_text(answer, text):
                yield f"The answer has {_format_value(text)}."
        for pattern in self.regex:
            if not re.search(pattern, answer):
                yield f"The answer does not match /{pattern}/."
        calls_text = truncate_to_line(
            ", ".join(format_tool_call(call.name, call.arguments) for call in calls), 300
        )
        if calls and (self.no_tools or self.tools == []):
            yield f"No call was expected. It called {calls_text}."
        for expected in _find_unmatched_calls(self.tools or [], calls):
            yield f"A call to {expected} is missing. It called {calls_text or 'nothing'}."
        for name in sorted({call.name for call in calls} & {*self.not_tools}):
            yield f"It called {name}."


def _normalize_unicode(text: str) -> str:
    """Return `text` in NFC, since an accent may be stored as a combining character."""
    return normalize("NFC", text)


def _contains_text(answer: str, text: str) -> bool:
    return _normalize_unicode(text.casefold()) in _normalize_unicode(answer.casefold())


def _format_value(value: object) -> str:
    return truncate_to_line(json.dumps(value, ensure_ascii=False), 200)


def _matches_expected(expected: Any, value: Any, exactly: bool = False) -> bool:
    """Return True if `value` matches `expected`.

    Unless `exactly` is set, an object may have additional keys. True does not match 1.
    """
    if isinstance(expected, dict) and isinstance(value, dict):
        has_expected_keys = (
            expected.keys() == value.keys() if exactly else expected.keys() <= value.keys()
        )
        return has_expected_keys and all(
            _matches_expected(item, value[key], exactly) for key, item in expected.items()
        )
    if isinstance(expected, list) and isinstance(value, list) and len(expected) == len(value):
        return all(
            _matches_expected(left, right, exactly)
            for left, right in zip(expected, value, strict=True)
        )
    return bool(expected == value) and isinstance(expected, bool) == isinstance(value, bool)


def _find_unmatched_calls(
    expected: Sequence[ExpectedCall], calls: Sequence[ToolCall]
) -> list[ExpectedCall]:
    """Return the entries of `expected` that a maximum bipartite matching with `calls` omits."""
    assignments: dict[int, ExpectedCall] = {}

    def assign_call(expected_call: ExpectedCall, visited_indexes: set[int]) -> bool:
        for index, call in enumerate(calls):
            if (
                index not in visited_indexes
                and expected_call.name == call.name
                and _matches_expected(expected_call.arguments, call.arguments)
            ):
                visited_indexes.add(index)
                if index not in assignments or assign_call(assignments[index], visited_indexes):
                    assignments[index] = expected_call
                    return True
        return False

    return [expected_call for expected_call in expected if not assign_call(expected_call, set())]
