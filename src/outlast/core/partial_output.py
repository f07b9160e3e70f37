"""Reading the incomplete JSON of a typed answer while the model writes it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from outlast.core.json_schema import SchemaDocument, get_types
from outlast.core.messages import Json

_LEADING_FENCE = re.compile(r"\s*(```(json)?\s*)?")
_NUMBER_CHARACTERS = "0123456789+-.eE"
_STRING_CONSTRAINTS = {"format", "pattern", "enum", "const"}


class PartialJson(NamedTuple):
    value: Any
    open_depth: int
    """The number of unclosed containers. Each is the last child of the previous one."""
    has_open_string: bool
    """True if the last child of the innermost unclosed container is an unclosed string."""


def parse_partial_json(text: str) -> PartialJson:
    """Parse the start of a JSON document, or raise ValueError."""
    # A trailing number is withheld, because more digits would change its value.
    text = _LEADING_FENCE.sub("", text, count=1).rstrip(_NUMBER_CHARACTERS)
    value = from_json(text, allow_partial="trailing-strings")
    segments = text.replace("\\\\", "").replace('\\"', "").split('"')
    structure = '"'.join(segments[::2])
    open_depth = sum(map(structure.count, "[{")) - sum(map(structure.count, "]}"))
    has_open_string = len(segments) % 2 == 0
    innermost = value
    for _ in range(open_depth - 1):
        innermost = innermost[_get_last_key(innermost)] if innermost else None
        if not isinstance(innermost, list | dict):
            raise ValueError("a key is repeated, so the last child is not the unclosed one")
    if has_open_string and not structure.rstrip().endswith(":"):
        has_open_string = not isinstance(innermost, dict)  # The parser drops an unclosed key.
    return PartialJson(value, open_depth, has_open_string)


def generate_completions(document: SchemaDocument, partial: PartialJson) -> Iterator[Any]:
    """Yield values that may be valid for `document`, from the most complete to the least.

    They share their data, so each must be used before the next is requested.
    """
    value = partial.value
    root_options = document.get_options(document.root)
    if not isinstance(value, list | dict):
        if not partial.has_open_string or any(map(_is_free_text, root_options)):
            yield value
        return
    if isinstance(value, list) and (partial.open_depth > 1 or partial.has_open_string):
        # A consumer of a list handles each item once, so it gets only complete items.
        yield value[:-1]
        return
    path: list[tuple[Any, list[Json]]] = [(value, root_options)]
    for _ in range(partial.open_depth - 1):
        container, options = path[-1]
        child = container[_get_last_key(container)]
        path.append((child, _get_last_child_options(document, container, options)))
    container, options = path[-1]
    if partial.has_open_string and container:
        string_options = _get_last_child_options(document, container, options)
        # The start of a date, a decimal or an enum's value may be valid, and is still wrong.
        if not any(map(_is_free_text, string_options)):
            del container[_get_last_key(container)]
    keys = [_get_last_key(container) for container, _ in path[:-1]]
    for container, options in path:
        _fill_missing_fields(document, container, options)
    yield value
    for (container, options), key in reversed(list(zip(path, keys, strict=False))):
        del container[key]
        _fill_missing_fields(document, container, options)
        yield value


def _get_last_key(container: Any) -> Any:
    return next(reversed(container)) if isinstance(container, dict) else -1


def _get_last_child_options(
    document: SchemaDocument, container: Any, options: list[Json]
) -> list[Json]:
    if isinstance(container, list):
        nodes = [option.get("items") for option in options if "array" in get_types(option)]
    else:
        key = _get_last_key(container)
        nodes = [
            option.get("properties", {}).get(key, option.get("additionalProperties"))
            for option in _select_object_options(container, options)
        ]
    return [option for node in nodes or [None] for option in document.get_options(node)]


def _select_object_options(fields: Json, options: list[Json]) -> list[Json]:
    """Return the members of a union that have all of `fields`."""
    objects = [option for option in options if "object" in get_types(option)]
    if len(objects) == 1:
        return objects
    return [option for option in objects if fields.keys() <= option.get("properties", {}).keys()]


def _is_free_text(option: Json) -> bool:
    types = get_types(option)
    return (not types or "string" in types) and _STRING_CONSTRAINTS.isdisjoint(option)


def _fill_missing_fields(document: SchemaDocument, container: Any, options: list[Json]) -> None:
    """Give each required field that has not arrived an empty value, if its type has one.

    An empty string or list is a prefix of the eventual value. No number or boolean is.
    """
    if not isinstance(container, dict):
        return
    candidates = _select_object_options(container, options)
    schema = candidates[0] if len(candidates) == 1 else {}
    for name in schema.get("required", ()):
        if name not in container:
            field_options = document.get_options(schema.get("properties", {}).get(name))
            _set_empty_value(document, container, name, field_options)


def _set_empty_value(
    document: SchemaDocument, fields: Json, name: str, options: list[Json]
) -> None:
    types = {type_name for option in options for type_name in get_types(option)}
    if "null" in types:
        fields[name] = None
    elif any(map(_is_free_text, options)):
        fields[name] = ""
    elif "array" in types:
        fields[name] = []
    elif types == {"object"}:
        # This ends, because a type that has instances does not require a field of its own type.
        fields[name] = {}
        _fill_missing_fields(document, fields[name], options)
