"""Parsing and validation of eval cases, including alternative field names."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from outlast.core.errors import UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.runtime.validation import validate_message
from outlast.testing.evals.cases import Case

Cases = str | os.PathLike[str] | Iterable["Mapping[str, Any] | Case"]

_FIELD_ALIASES = {
    "prompt": "input question query task message",
    "name": "id title",
    "equals": "expect expected answer output ideal target expected_answer expected_output exact",
    "contains": "includes expect_contains expected_contains answer_contains output_contains",
    "not_contains": "excludes",
    "regex": "matches match pattern",
    "json": "expected_json",
    "tools": "tool calls tool_calls expect_tools expected_tools expected_tool_calls tools_called",
    "not_tools": "forbidden_tools",
    "no_tools": "",
    "metadata": "meta tags description note notes comment",
}
_FIELDS_BY_ALIAS = {
    alias: field for field, aliases in _FIELD_ALIASES.items() for alias in [field, *aliases.split()]
}
_EXAMPLE = '{"prompt": "What is 2 + 2?", "contains": "4"}'
_CHECK_GROUPS = ("expect", "expected", "checks", "assert")
_LIST_FIELDS = ("contains", "not_contains", "regex", "tools", "not_tools")


def read_cases(source: Cases) -> list[Case]:
    """Parse a JSON Lines file or an iterable of dicts. An error names the invalid line or case."""
    entries: Iterable[tuple[int, Any]]
    if isinstance(source, str | os.PathLike):
        try:
            lines = Path(source).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"{source} can't be read ({error}). Pass a UTF-8 file.") from None
        entries = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        source_prefix = f"{source}, "
        unit = "line"
    else:
        entries = enumerate(source, 1)
        source_prefix = ""
        unit = "case"
    cases: dict[str, Case] = {}
    for number, entry in entries:
        try:
            fields = (
                json.loads(entry, object_pairs_hook=_build_unique_dict) if unit == "line" else entry
            )
            case = _parse_case(fields, f"{unit} {number}")
            if case.name in cases:
                raise ValueError(
                    f"an earlier case is named '{truncate_to_line(case.name)}'. Rename one"
                )
        except json.JSONDecodeError as error:
            problem = f"{error.msg} (column {error.colno}). Write one JSON object on each line"
            raise UsageError(f"{source_prefix}{unit} {number}: {problem}.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source_prefix}{unit} {number}: {str(error).rstrip('.')}.") from None
        cases[case.name] = case
    if not cases:
        raise UsageError(f"There are no cases. Write one as {_EXAMPLE}.")
    return list(cases.values())


def _build_unique_dict(pairs: Iterable[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(
                f"'{truncate_to_line(name)}' is given twice. Remove one, or use a list"
            )
        fields[name] = value
    return fields


def _parse_case(raw_value: object, default_name: str) -> Case:
    if isinstance(raw_value, Case):
        return raw_value
    if not isinstance(raw_value, Mapping):
        raise ValueError(f"a case is a JSON object, such as {_EXAMPLE}")
    fields = _build_unique_dict(
        pair for pair in _normalize_fields(raw_value) if pair[0] != "metadata"
    )
    for name in fields.keys() & _LIST_FIELDS:
        items = fields[name] if isinstance(fields[name], list) else [fields[name]]
        normalize_item = _normalize_expected_call if name == "tools" else _convert_number_to_text
        fields[name] = [normalize_item(item) for item in items]
    if "prompt" not in fields:
        raise ValueError(f"the case has no prompt. Write it as {_EXAMPLE}")
    case = msgspec.convert(
        fields | {"name": _convert_number_to_text(fields.get("name", default_name))}, Case
    )
    validate_message(case.prompt, ())
    if "" in (*case.contains, *case.not_contains, *case.regex):
        raise ValueError("an empty string matches every answer. Set a value, or omit the field")
    for pattern in case.regex:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"/{truncate_to_line(pattern)}/ is not a valid regex: {error}"
            ) from None
    return case


def _normalize_fields(raw_value: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in raw_value.items():
        alias = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(key).strip()).lower()
        if alias in _CHECK_GROUPS and isinstance(value, dict):
            yield from _parse_check_group(key, value).items()
        elif alias in _FIELDS_BY_ALIAS:
            if value is not None:  # an empty table cell is exported as null
                yield _FIELDS_BY_ALIAS[alias], value
        else:
            suggestion = "".join(
                f"Did you mean '{match}'? "
                for match in get_close_matches(alias, _FIELDS_BY_ALIAS, 1)
            )
            known_fields = ", ".join(_FIELD_ALIASES)
            raise ValueError(
                f"unknown field '{truncate_to_line(str(key))}'. "
                f"{suggestion}The fields are {known_fields}"
            )


def _parse_check_group(group: str, raw_value: Json) -> Json:
    """Parse a group of checks.

    Reject an expected object that only resembles checks, since its `name` would check nothing.
    """
    hint = f"'{group}' contains checks. To compare the answer with an object, use equals or json"
    try:
        checks = _build_unique_dict(_normalize_fields(raw_value))
    except ValueError as error:
        raise ValueError(f"{error}. {hint}") from None
    if not checks or checks.keys() & {"prompt", "name", "metadata"}:
        raise ValueError(hint)
    return checks


def _convert_number_to_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _normalize_expected_call(call: Any) -> object:
    if not isinstance(call, dict):
        return {"name": call}
    aliases = {"tool": "name", "args": "arguments", "input": "arguments"}
    return _build_unique_dict((aliases.get(key, str(key)), value) for key, value in call.items())
