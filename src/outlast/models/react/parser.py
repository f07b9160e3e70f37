"""A tolerant parser for ReAct replies."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from outlast.core.json_schema import SchemaDocument
from outlast.core.messages import Json, ToolCall, ToolSpec

MAX_PREAMBLE_LENGTH = 200
"""Unlabelled text before a label is reasoning up to this length, and answer text above it."""

_LABELS = r"thought|action[ _]response|observation|action|(?:final[ _])?answer"
_LABEL_SUFFIX = r"(?: \d{1,3})?\*{0,2} ?:(?:\*\*(?=\s))?"
_AT_LINE_START = rf"^[ \t>#*-]{{0,8}}(?:((?i:{_LABELS})){_LABEL_SUFFIX}|(PAUSE)\b[*.]*)"
_AFTER_ACTION = re.compile(rf"{_AT_LINE_START}| (PAUSE)[ .\r]{{0,4}}$", re.M)
_AFTER_THOUGHT = re.compile(rf"{_AT_LINE_START}|(?<=[.!?] )(Action|(?:Final )?Answer):", re.M)
_AFTER_ANSWER = re.compile(r"^(?:```|Thought:)", re.M)
_WRAPPING = re.compile(r"(?:\s|```\w*|`|</?tool_call>|,)*+")
_TOOL_NAME = re.compile(r"[`*\"']*+([\w.-]++)[`*\"']*+[ \t]*+(?:\s*+(?i:action[ _]input))?(:?)")
_NAME_FIELD = re.compile(r"""name["']: ?["']([\w.-]{1,64})["']""")
# This matches a string literal that no other follows, since Python would concatenate them.
_QUOTED = re.compile(r"""("{3}|'{3})|(["'])(?:\\.|(?!\2).)*+\2(?!\s*["'])""")
_NAME_KEYS = ("function_name", "name", "tool", "action")
_ARGUMENT_KEYS = ("function_parms", "function_params", "arguments", "parameters", "action_input")
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_decoder = json.JSONDecoder(strict=False)  # Models put raw line breaks in strings.

Tools = Mapping[str, ToolSpec]


class ParsedReply(NamedTuple):
    thought: str
    text: str
    calls: list[ToolCall]


def parse_reply(
    text: str, tools: Tools, *, follows_result: bool = False, is_truncated: bool = False
) -> ParsedReply:
    """Split `text` into reasoning, answer text and tool calls.

    `follows_result` is True if a real tool result precedes `text`. `is_truncated` is True if
    generation stopped early.
    """
    # Strings in the calls may contain text that resembles a label.
    if unlabelled_calls := _parse_calls_only(text, tools):
        return ParsedReply("", "", unlabelled_calls)
    (_, preamble), *labelled = _split_sections(text)
    first_label = labelled[0][0] if labelled and not preamble.strip() else None
    if not labelled or (not tools and first_label not in ("thought", "answer")):
        labelled = [("answer", text)]
        preamble = ""
    answer_parts, thoughts = (
        ([preamble], []) if len(preamble) > MAX_PREAMBLE_LENGTH else ([], [preamble])
    )
    calls: list[ToolCall] = []
    for index, (label, body) in enumerate(labelled, 1):
        next_label = labelled[index][0] if index < len(labelled) else None
        if label == "thought":
            thoughts.append(body)
        elif label == "action":
            calls += _parse_action(
                body, tools, next_label == "pause", is_truncated and not next_label
            )
        elif label == "answer" and not calls:
            calls = _parse_calls_only(body, tools)
            answer_parts.append("" if calls else body)
        elif label != "pause" and (calls or not follows_result):
            break  # The model hallucinated a result, and the remaining text depends on it.
    thoughts = [part for part in thoughts if not _WRAPPING.fullmatch(part)]
    return ParsedReply(_join_nonblank(thoughts, "\n"), _join_nonblank(answer_parts, "\n\n"), calls)


def _join_nonblank(parts: list[str], separator: str) -> str:
    return separator.join(filter(None, map(str.strip, parts)))


def _split_sections(text: str) -> Iterator[tuple[str, str]]:
    label = "thought"
    start = 0
    while match := (_AFTER_THOUGHT if label == "thought" else _AFTER_ACTION).search(text, start):
        yield label, text[start : match.start()]
        label = match[match.lastindex or 0].lower()
        start = match.end()
        if label.endswith("answer"):
            is_fenced = text.count("```", 0, start) % 2 == 1
            yield "answer", _extract_answer(text[start:], is_fenced)
            return
    yield label, text[start:]


def _extract_answer(text: str, reply_is_fenced: bool) -> str:
    """Return `text` up to the next "Thought:" label outside a code block."""
    in_code = False
    for match in _AFTER_ANSWER.finditer(text):
        if match[0] == "```":
            in_code = not in_code
        elif not in_code:
            return text[: match.start()]
    return text.rstrip().removesuffix("```") if in_code and reply_is_fenced else text


def _parse_calls_only(text: str, tools: Tools) -> list[ToolCall]:
    """Return the calls in `text` if it consists only of valid calls to `tools`."""
    calls, remainder = parse_json_calls(text)
    are_valid = all(call.name in tools and call.unreadable is None for call in calls)
    return calls if are_valid and not remainder else []


def starts_as_json(text: str) -> bool:
    return text.startswith(("{", "["), _skip_wrapping(text, 0))


def parse_json_calls(text: str) -> tuple[list[ToolCall], str]:
    """Return the JSON calls at the start of `text`, and the remaining text."""
    calls: list[ToolCall] = []
    position = _skip_wrapping(text, 0)
    while text.startswith(("{", "["), position):
        try:
            value, position = _parse_value(text, position)
        except _PARSE_ERRORS:
            break
        calls += map(parse_json_call, value if isinstance(value, list) else [value])
        position = _skip_wrapping(text, position)
    return calls, text[position:]


def _skip_wrapping(text: str, position: int) -> int:
    match = _WRAPPING.match(text, position)
    return match.end() if match else position


def _parse_value(text: str, start: int) -> tuple[Any, int]:
    """Parse a JSON value or a Python literal at `start`. Return it and its end offset."""
    try:
        value, end = _decoder.raw_decode(text, start)
    except ValueError:
        end = max(text.rfind("}"), text.rfind("]")) + 1
        value = ast.literal_eval(text[start:end])
    return _convert_to_json(value), end


def _convert_to_json(value: object) -> Any:
    """Return `value` as JSON data. Raise for NaN, which the journal would store as null."""
    return json.loads(json.dumps(value, allow_nan=False))


def parse_json_call(value: Any) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    key = next((key for key in _NAME_KEYS if isinstance(fields.get(key), str)), None)
    if key is None:
        return build_unreadable_call(json.dumps(value))
    other_fields = {name: item for name, item in fields.items() if name != key}
    arguments = (
        next((fields[name] for name in _ARGUMENT_KEYS if name in fields), other_fields) or {}
    )
    if isinstance(arguments, str):
        with suppress(*_PARSE_ERRORS):
            arguments = _convert_to_json(_decoder.decode(arguments)) or {}
    if isinstance(arguments, dict):
        return ToolCall(fields[key], arguments)
    return ToolCall(fields[key], unreadable=json.dumps(arguments))


def build_unreadable_call(text: str) -> ToolCall:
    name_match = _NAME_FIELD.search(text)
    return ToolCall(name_match[1] if name_match else "action", unreadable=text.strip())


def _parse_action(body: str, tools: Tools, is_paused: bool, is_truncated: bool) -> list[ToolCall]:
    calls, remainder = parse_json_calls(body)
    if remainder.startswith(("{", "[")):
        return [*calls, build_unreadable_call(remainder)]
    if calls:
        return calls
    name_match = _TOOL_NAME.match(remainder)
    if not name_match:
        return [build_unreadable_call(body)]
    name = name_match[1]
    raw_input = remainder[name_match.end() :].strip()
    if name not in tools:
        if name.lower().rstrip(".") == "none":
            return []
        if "{" in raw_input and not name_match[2]:  # A sentence precedes the action.
            calls = parse_json_calls(raw_input[raw_input.index("{") :])[0]
            if calls and all(call.unreadable is None for call in calls):
                return calls
    if raw_input.startswith("```"):
        raw_input = raw_input.partition("\n")[2].partition("```")[0]
    elif not raw_input.startswith("{"):
        raw_input = (raw_input if is_paused else raw_input.partition("\n")[0]).removesuffix("```")
    raw_input = raw_input.strip()
    if not name_match[2] and raw_input[:1] + raw_input[-1:] in ("()", "[]"):
        raw_input = raw_input[1:-1]
    arguments = None if is_truncated else _parse_arguments(raw_input, tools.get(name))
    return [
        ToolCall(name, unreadable=raw_input) if arguments is None else ToolCall(name, arguments)
    ]


def get_primary_parameter(tool: ToolSpec) -> str | None:
    """Return the name of the parameter that receives a line's plain input."""
    names = tool.parameters.get("required") or list(tool.parameters.get("properties", ()))[:1]
    return str(names[0]) if len(names) == 1 else None


def _parse_arguments(raw_input: str, tool: ToolSpec | None) -> Json | None:
    """Parse the input after the tool name into arguments. Return None if it is invalid."""
    properties: Json = tool.parameters.get("properties", {}) if tool else {}
    primary_name = get_primary_parameter(tool) if tool else None
    with suppress(*_PARSE_ERRORS):
        if raw_input.startswith("{"):
            value = _parse_value(raw_input, 0)[0]
            if isinstance(value, dict) and (
                not primary_name or not value or value.keys() & properties
            ):
                return value
            if (
                isinstance(value, dict)
                and tool
                and primary_name
                and _accepts_object(tool, primary_name)
            ):
                return {primary_name: value}  # As text, it could match the `str` member of a union.
    if not raw_input or not properties:
        return {}
    with suppress(*_PARSE_ERRORS):
        call_arguments = _parse_python_arguments(raw_input, list(properties))
        if (
            not primary_name
            or raw_input.partition("=")[0] in properties
            or _QUOTED.match(raw_input)
        ):
            return call_arguments
    if primary_name and not raw_input.startswith(
        f'{{"{primary_name}"'
    ):  # That prefix indicates malformed JSON.
        return {primary_name: raw_input}
    parts = [part.strip() for part in raw_input.split(",")]
    required = tool.parameters.get("required", ()) if tool else ()
    is_plain = "=" not in raw_input and not any(part.startswith(("{", '"', "'")) for part in parts)
    if is_plain and len(parts) == len(required):
        return dict(zip(required, parts, strict=True))
    return None


def _accepts_object(tool: ToolSpec, parameter: str) -> bool:
    schema = tool.parameters["properties"].get(parameter)
    options = SchemaDocument(tool.parameters).get_options(schema)
    return any(option.get("type") == "object" for option in options)


def _parse_python_arguments(raw_input: str, names: list[str]) -> Json:
    """Parse arguments in Python call syntax, such as `3, unit="km"`."""
    call = ast.parse(f"f({raw_input})", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError(raw_input)
    nodes: dict[Any, ast.expr] = dict(zip(names[: len(call.args)], call.args, strict=True))
    nodes |= {keyword.arg: keyword.value for keyword in call.keywords}
    arguments: Json = _convert_to_json(
        {name: ast.literal_eval(node) for name, node in nodes.items()}
    )
    return arguments
