"""Unions whose members have the same JSON type. The model names the member in a tag property."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from outlast.core.coercion import WRAPPER_TAG_KEY, WRAPPER_VALUE_KEY, select_schemas
from outlast.core.json_schema import (
    DEFINITION_PREFIX,
    INTERNAL_PREFIX,
    SchemaDocument,
    get_constants,
    get_types,
    get_unknown_keys,
)
from outlast.core.messages import Json

IS_ROOT_MODEL = f"{INTERNAL_PREFIX}root-model"
"""Marks the schema of a pydantic `RootModel`: a class whose JSON form may be of any type."""

_SCALAR_TYPE_GROUPS = ({"string"}, {"integer", "number"}, {"boolean"}, {"null"})
TAG_KEYS = ("type", "kind", "variant")
_TAGGED_SUFFIX = ".tagged"


@dataclass(frozen=True, slots=True)
class Member:
    index: int
    """The member's position in the union."""
    name: str
    schema: Json
    """The member's schema without the tag."""
    is_wrapped: bool
    """True if it has no properties to put the tag among, so that its value is under "value"."""


@dataclass(frozen=True, slots=True)
class TaggedUnion:
    document: SchemaDocument
    key: str
    members: dict[str, Member]
    """The members by name, except those that their JSON type already identifies."""
    is_key_a_field: bool
    """True if the members declare the tag themselves, as a `Literal` field."""

    def select_member(self, value: Any) -> tuple[Member | None, Any]:
        """Return the member that `value` represents, and `value` without the added tag.

        The member is None if `value` has none of their JSON types. Raise ValueError if `value`
        does not identify one member.
        """
        tag = value.get(self.key) if isinstance(value, dict) else None
        member = self.members.get(tag) if isinstance(tag, str) else None
        if member:
            if member.is_wrapped:
                if WRAPPER_VALUE_KEY not in value:
                    raise ValueError(f"{tag} requires the property {WRAPPER_VALUE_KEY!r}")
                return member, value[WRAPPER_VALUE_KEY]
            if self.is_key_a_field:
                return member, value
            return member, {key: item for key, item in value.items() if key != self.key}
        members = list(self.members.values())
        indexes = select_schemas(self.document, [member.schema for member in members], value)
        if not indexes:
            return None, value
        member = members[indexes[0]]
        # An empty list is the same value for every member, unless a member is a class.
        is_unique = len(indexes) == 1 or (
            value == []
            and not any(_is_root_model(self.document, members[i].schema) for i in indexes)
        )
        if not is_unique or self._contradicts_member(member, value):
            names = ", ".join(map(repr, self.members))
            raise ValueError(f"set {self.key!r} to one of {names}, and give that type's fields")
        return member, value

    def _contradicts_member(self, member: Member, value: Any) -> bool:
        """Return True if `value` names another type, or has only keys that `member` ignores."""
        if not isinstance(value, dict) or not value:
            return False
        option = self.document.get_options(member.schema)[0]
        unknown_keys = get_unknown_keys(option, value)
        return self.key in unknown_keys or len(unknown_keys) == len(value)


def tag_union(root: Json, node: Json, qualified_names: Sequence[str]) -> TaggedUnion | None:
    """Add a tag to the options of `node["anyOf"]` that need one, in place.

    `qualified_names` has the dotted name of each option's class, or "". Return None if no option
    needs a tag.
    """
    document = SchemaDocument(root)
    schemas = list(node["anyOf"])
    indexes = _find_overlapping_members(document, schemas)
    if not indexes:
        return None
    records = {i: record for i in indexes if (record := _get_record(document, schemas[i]))}
    declared_tag = (
        _find_tag_field(document, list(records.values())) if [*records] == indexes else None
    )
    if declared_tag:
        key, names = declared_tag
    else:
        used_keys = {name for record in records.values() for name in record["properties"]}
        candidates = chain(TAG_KEYS, (f"type_{number}" for number in count(2)))
        key = next(candidate for candidate in candidates if candidate not in used_keys)
        names = _disambiguate_names(
            [_describe_type(document, schemas[index]) for index in indexes],
            [qualified_names[index] for index in indexes],
        )
    members = {}
    for index, name in zip(indexes, names, strict=True):
        members[name] = Member(index, name, schemas[index], index not in records)
        tagged = _add_tag(records.get(index) or _wrap_schema(schemas[index], key), key, name)
        if not declared_tag:
            # The tag already names the member.
            tagged.pop("title", None)
        node["anyOf"][index] = _register_definition(root, tagged, name)
    return TaggedUnion(SchemaDocument(root), key, members, is_key_a_field=bool(declared_tag))


def _wrap_schema(schema: Json, key: str) -> Json:
    return {
        "type": "object",
        "properties": {WRAPPER_VALUE_KEY: schema},
        "required": [WRAPPER_VALUE_KEY],
        WRAPPER_TAG_KEY: key,
    }


def _add_tag(record: Json, key: str, name: str) -> Json:
    """The tag comes first, so that a model chooses the member before it writes the fields."""
    properties = {key: {"type": "string", "enum": [name]}}
    declared_tag = record["properties"].get(key, {})
    if "description" in declared_tag:
        properties[key]["description"] = declared_tag["description"]
    properties |= {other: item for other, item in record["properties"].items() if other != key}
    required = list(dict.fromkeys([key, *record.get("required", ())]))
    return record | {"properties": properties, "required": required}


def _register_definition(root: Json, definition: Json, name: str) -> Json:
    """Return a reference, so that a member of many unions, or of its own field, is stored once."""
    definitions = root.setdefault("$defs", {})
    stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    for number in count(1):
        key = f"{stem}{_TAGGED_SUFFIX}{number if number > 1 else ''}"
        if definitions.setdefault(key, definition) == definition:
            break
    return {"$ref": DEFINITION_PREFIX + key}


def _get_record(document: SchemaDocument, schema: Json) -> Json | None:
    """Return the resolved `schema` if it is an object with named properties."""
    options = document.get_options(schema)
    return options[0] if len(options) == 1 and "properties" in options[0] else None


def _find_overlapping_members(document: SchemaDocument, schemas: list[Json]) -> list[int]:
    """Return the indexes of the members that one JSON value could be an instance of."""
    overlapping: set[int] = set()
    options = [document.get_options(schema) for schema in schemas]
    for json_type in ("object", "array"):
        group = [
            i
            for i, member_options in enumerate(options)
            if any(json_type in get_types(o) for o in member_options)
        ]
        if len(group) > 1 and any(_contains_class(document, schemas[i], set()) for i in group):
            overlapping.update(group)
    for json_types in _SCALAR_TYPE_GROUPS:
        group = [
            i
            for i, member_options in enumerate(options)
            if any(json_types & get_types(o) for o in member_options)
        ]
        if len(group) > 1 and any(_is_root_model(document, schemas[i]) for i in group):
            overlapping.update(group)
    enums = {
        i: member_options[0]["enum"]
        for i, member_options in enumerate(options)
        if {"enum", "title"} <= {*member_options[0]}
    }
    for index, values in enums.items():
        if any(value in enums[other] for other in enums if other != index for value in values):
            overlapping.add(index)
    return sorted(overlapping)


def _is_root_model(document: SchemaDocument, schema: Json) -> bool:
    return any(IS_ROOT_MODEL in option for option in document.get_options(schema))


def _contains_class(document: SchemaDocument, schema: Any, visited: set[int]) -> bool:
    """Return True if `schema` is or contains a record, a root model or a named tuple."""
    if not isinstance(schema, dict) or id(schema) in visited:
        return False
    visited.add(id(schema))
    return any(
        "properties" in option
        or IS_ROOT_MODEL in option
        or ("prefixItems" in option and "$ref" in schema)
        or any(_contains_class(document, item, visited) for item in _get_item_schemas(option))
        for option in document.get_options(schema)
    )


def _get_item_schemas(option: Json) -> list[Json]:
    items = [
        *option.get("prefixItems", ()),
        option.get("items"),
        option.get("additionalProperties"),
    ]
    return [item for item in items if isinstance(item, dict)]


def _find_tag_field(document: SchemaDocument, records: list[Json]) -> tuple[str, list[str]] | None:
    """Return the field that has a different constant string in each record, and those strings."""
    for key in records[0]["properties"]:
        fields = (document.get_options(record["properties"].get(key)) for record in records)
        constants = [get_constants(field[0]) if len(field) == 1 else None for field in fields]
        tags = [
            values[0]
            for values in constants
            if values and len(values) == 1 and type(values[0]) is str
        ]
        if len(set(tags)) == len(records):
            return key, tags
    return None


def _describe_type(document: SchemaDocument, schema: Json) -> str:
    if (target := document.resolve_reference(schema)) is not None:
        key = schema["$ref"].removeprefix(DEFINITION_PREFIX).partition(_TAGGED_SUFFIX)[0]
        return str(target.get("title") or key)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_describe_type(document, option) for option in options)
    json_type = str(schema.get("type", "any"))
    name = schema.get("title") or {"array": "list", "object": "dict"}.get(json_type, json_type)
    arguments = ", ".join(_describe_type(document, item) for item in _get_item_schemas(schema))
    return f"{name}[{arguments}]" if arguments else str(name)


def _disambiguate_names(names: list[str], qualified_names: list[str]) -> list[str]:
    """Qualify equal names as little as needed. The names are stored, so no process may differ."""
    result = list(names)
    for duplicate in (name for name, total in Counter(names).items() if total > 1):
        indexes = [index for index, name in enumerate(names) if name == duplicate]
        for length in range(1, max(qualified_names[i].count(".") for i in indexes) + 2):
            suffixes = [_get_name_suffix(qualified_names[i], length) for i in indexes]
            if all(suffixes) and len(set(suffixes)) == len(indexes):
                break
        else:
            suffixes = [f"{duplicate} {number}" for number in range(1, len(indexes) + 1)]
        for index, suffix in zip(indexes, suffixes, strict=True):
            result[index] = suffix
    return result


def _get_name_suffix(qualified_name: str, length: int) -> str:
    # A script is `__main__` when it is run, and has its file's name when it is loaded to resume.
    script = Path(getattr(sys.modules["__main__"], "__file__", "__main__")).stem
    name, bracket, arguments = qualified_name.replace("__main__", script).partition("[")
    parts = [part for part in name.split(".") if part != "<locals>"]
    return ".".join(parts[-length:]) + bracket + re.sub(r"[\w<>]+\.", "", arguments)
