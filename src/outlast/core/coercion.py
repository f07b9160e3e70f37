"""Coercion of a model's values to a JSON Schema, and detection of lossy conversions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
lazy from difflib import get_close_matches

import msgspec

from outlast.core.json_schema import (
    INTERNAL_PREFIX,
    SchemaDocument,
    allows_type,
    get_constants,
    get_item_schema,
    get_property_schema,
    get_types,
    get_unknown_keys,
)
from outlast.core.messages import Json

HAS_VALIDATOR = f"{INTERNAL_PREFIX}validator"
"""Marks a schema whose raw input goes to a user's validator, which may accept other values."""
HAS_ALIASES = f"{INTERNAL_PREFIX}aliases"
"""Marks an object schema whose fields may be accepted under names that it does not list."""
WRAPPER_TAG_KEY = f"{INTERNAL_PREFIX}wrapper"
"""Marks an object schema that only holds a union member's tag and value. Names the tag's key."""
WRAPPER_VALUE_KEY = "value"

_CONTAINER_TYPES = (dict, list)
_TEMPORAL_FORMATS = ("date", "date-time", "time")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_NON_FINITE = re.compile(r"\s*[+-]?(nan|inf|infinity)\s*", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MAX_EXACT_FLOAT = 2**53
_MIN_KEY_SIMILARITY = 0.8


def select_schemas(document: SchemaDocument, schemas: Sequence[Any], value: Any) -> list[int]:
    """Return the indexes of the `schemas` that `value` resembles most, whether or not it is valid.

    Validity alone would let an invalid member of a union pass as a more permissive one.
    """
    distances = {}
    for index, schema in enumerate(schemas):
        options = _filter_options(document.get_options(schema), value)
        if options:
            distances[index] = min(_measure_distance(document, o, value) for o in options)
    min_distance = min(distances.values(), default=None)
    return [index for index, distance in distances.items() if distance == min_distance]


def _measure_distance(document: SchemaDocument, option: Json, value: Any) -> tuple[int, int, int]:
    """Count wrong tags, unknown keys and other mismatches, in that order of significance."""
    wrong_tags = unknown_keys = mismatches = 0
    constants = get_constants(option)
    if constants is not None and value not in constants:
        return (1, 0, 0) if len(constants) == 1 else (0, 0, 1)
    if isinstance(value, dict):
        unknown_keys = len(get_unknown_keys(option, value))
        mismatches = sum(name not in value for name in option.get("required", ()))
    for _, item, schema in _list_children(option, value):
        options = _filter_options(document.get_options(schema), item)
        if not options:
            mismatches += 1
        # Trying each option of a nested union would take exponential time.
        if len(options) == 1:
            distance = _measure_distance(document, options[0], item)
            wrong_tags += distance[0]
            unknown_keys += distance[1]
            mismatches += distance[2]
    return wrong_tags, unknown_keys, mismatches


def _list_children(
    option: Json, value: Any, skipped_types: Mapping[str, set[type]] = {}
) -> list[tuple[Any, Any, Any]]:
    """Return the key, the value and the schema of each property or item of `value`.

    A property is omitted if `skipped_types` has the type of its value under its name.
    """
    if isinstance(value, dict):
        return [
            (key, item, get_property_schema(option, key))
            for key, item in value.items()
            if key not in skipped_types or type(item) not in skipped_types[key]
        ]
    if isinstance(value, list):
        return [(index, item, get_item_schema(option, index)) for index, item in enumerate(value)]
    return []


def _list_children_to_check(
    document: SchemaDocument, option: Json, value: Any
) -> list[tuple[Any, Any, Json]]:
    """Return the children of `value` that have a schema, except scalars of a type that it allows.

    Only these can need coercion or be lossy, and most fields of a valid value are not among them.
    """
    children = _list_children(option, value, document.get_property_scalar_types(option))
    return [
        (key, item, schema)
        for key, item, schema in children
        if isinstance(schema, dict) and type(item) not in document.get_scalar_types(schema)
    ]


def _get_applicable_options(document: SchemaDocument, schema: Any, value: Any) -> list[Json]:
    """Return the options of `schema`, without the wrappers that `value` leaves out."""
    options = []
    for option in document.get_options(schema):
        key = option.get(WRAPPER_TAG_KEY)
        if key is None or (isinstance(value, dict) and key in value):
            options.append(option)
        else:
            options += document.get_options(option["properties"][WRAPPER_VALUE_KEY])
    return options


def _filter_options(options: list[Json], value: Any) -> list[Json]:
    return [option for option in options if allows_type(option, value)]


def _select_option(document: SchemaDocument, matches: list[Json], value: Any) -> Json | None:
    """Of the options that allow the type of `value`, return the only one that describes it best."""
    if len(matches) > 1:
        matches = [matches[index] for index in select_schemas(document, matches, value)]
    return matches[0] if len(matches) == 1 else None


@dataclass(frozen=True, slots=True)
class Coercer:
    """Corrects a model's type errors where the value has exactly one interpretation."""

    document: SchemaDocument
    parses_scalars: bool
    """Whether "3" becomes 3. False where a type's validator decides, since it may be strict."""

    def coerce_value(self, value: Any, schema: Any) -> Any:
        document = self.document
        matches = _filter_options(_get_applicable_options(document, schema, value), value)
        if not matches:
            value = self._convert_type(value, document.get_options(schema))
            matches = _filter_options(_get_applicable_options(document, schema, value), value)
        if not isinstance(value, _CONTAINER_TYPES):
            return value
        if (option := _select_option(document, matches, value)) is None:
            return value
        coerced = value.copy()
        for key, item, item_schema in _list_children_to_check(document, option, value):
            if item is None and self._is_null_omission(option, key):
                del coerced[key]
            else:
                coerced[key] = self.coerce_value(item, item_schema)
        return coerced

    def _is_null_omission(self, parent: Json, key: str | int) -> bool:
        """Return True if `key` is an optional property that does not accept null."""
        if key not in parent.get("properties", ()) or key in parent.get("required", ()):
            return False
        return HAS_VALIDATOR not in parent and not any(
            HAS_VALIDATOR in option or allows_type(option, None)
            for option in self.document.get_options(parent["properties"][key])
        )

    def _convert_type(self, value: Any, options: list[Json]) -> Any:
        types = {name for option in options for name in get_types(option)}
        if type(value) is int and types - {"null"} == {"string"}:
            return value if any(map(_is_temporal, options)) else str(value)
        if self.parses_scalars and types - {"null"} == {"boolean"}:
            value = _BOOLEANS.get(str(value).lower(), value)
        if isinstance(value, str):
            with suppress(ValueError):
                decoded = None if value.lower() == "null" else msgspec.json.decode(value)
                if self.parses_scalars or isinstance(decoded, dict | list | None):
                    decoded = _convert_integral_float(decoded, types)
                    if any(allows_type(option, decoded) for option in options):
                        return decoded
        return _convert_integral_float(value, types)


def _convert_integral_float(value: Any, types: set[str]) -> Any:
    is_integral = type(value) is float and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT
    return int(value) if is_integral and "integer" in types and "number" not in types else value


def _is_temporal(option: Json) -> bool:
    return option.get("format") in _TEMPORAL_FORMATS


def find_lossy_values(
    document: SchemaDocument, schema: Json, value: Any, path: str = ""
) -> Iterator[str]:
    """Yield a message for each part of `value` that lax validation would silently change."""
    options = _get_applicable_options(document, schema, value)
    if any(HAS_VALIDATOR in option for option in options):
        return
    if not isinstance(value, _CONTAINER_TYPES):
        if message := _check_scalar(options, value):
            yield f"{path}: {message}".removeprefix(": ")
    elif (option := _select_option(document, _filter_options(options, value), value)) is not None:
        message = _check_keys(option, value) if isinstance(value, dict) else None
        if message:
            yield f"{path}: {message}".removeprefix(": ")
        for key, item, item_schema in _list_children_to_check(document, option, value):
            item_path = f"{path}.{key}" if path else str(key)
            yield from find_lossy_values(document, item_schema, item, item_path)


def _check_scalar(options: list[Json], value: Any) -> str | None:
    if any(allows_type(option, value) and not _is_temporal(option) for option in options):
        return None
    is_text = isinstance(value, str)
    is_number = type(value) in (int, float) or (is_text and _NUMBER.fullmatch(value))
    if any(get_types(option) & {"integer", "number"} for option in options):
        # True would become 1. NaN is neither above nor below any limit that a rule may check.
        if isinstance(value, bool) or (is_text and _NON_FINITE.fullmatch(value)):
            return f"expected a number, got {value!r}"
    # The year 2027 would be read as a Unix time in 1970.
    elif any(map(_is_temporal, options)) and is_number:
        return f"expected a date or time in ISO 8601 format, got {value!r}"
    return None


def _check_keys(option: Json, value: Json) -> str | None:
    """Return an error message if `value` has an unknown key that must not be ignored.

    An unknown key is ignored unless a default would replace the value that it was to provide.
    """
    unknown_keys = get_unknown_keys(option, value)
    if HAS_ALIASES in option or not unknown_keys:
        return None
    # A property with a single constant value is a union tag, not a field.
    fields = [
        name
        for name, schema in option["properties"].items()
        if not isinstance(schema, dict) or len(get_constants(schema) or ()) != 1
    ]
    omitted_fields = [name.casefold() for name in fields if name not in value]
    if not omitted_fields:
        return None
    for key in unknown_keys:
        is_misspelled = get_close_matches(key.casefold(), omitted_fields, 1, _MIN_KEY_SIMILARITY)
        if is_misspelled or len(omitted_fields) == len(fields):
            return f"unknown field {key!r}. The fields are: {', '.join(fields)}"
    return None
