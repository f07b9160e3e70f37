"""Grammars that constrain the model's output."""

from collections.abc import Sequence
from typing import Any

from outlast.core.messages import Json
from outlast.models.embedded.chat_messages import encode_json

_JSON_STYLE = {
    "whitespace_flexible": False,  # otherwise a small model may emit whitespace forever
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # skip keywords that llguidance cannot enforce, such as uniqueItems
    "coerce_one_of": True,
}
_TYPE_NAMES: dict[type, str] = {str: "string", type(None): "null"}


def build_answer_grammar(call_start: str) -> str:
    """Return a grammar of text that begins with neither a call nor a tag, and has no <tool...>."""
    first_character = f"\\U{ord(call_start.strip()[:1] or '<'):08x}"
    return rf'root ::= [^< \n{first_character}] ([^<] | "<" [^t] | "<t" [^o] | "<to" [^o])*'


def build_value_grammar(schema: Json, suffixes: Sequence[str]) -> str:
    """Return a grammar of a JSON value that matches `schema`, followed by one of `suffixes`."""
    strict_schema = _forbid_extra_keys(schema) | {"x-guidance": _JSON_STYLE}
    alternatives = " | ".join(map(encode_json, filter(None, dict.fromkeys(suffixes))))
    # The optional space keeps a brace of the suffix from being forced. A forced brace would merge
    # with the previous one into a token that ends lists.
    ending = f' " "? ({alternatives}){"" if all(suffixes) else "?"}' if alternatives else ""
    return f'%llguidance {{}}\nstart: " "? value{ending}\nvalue: %json {encode_json(strict_schema)}'


def attach_definitions(schema: Any, parameters: Json) -> Json:
    """Return the schema of one of `parameters`, with the definitions that it may refer to."""
    schema = schema if isinstance(schema, dict) else {}
    sections = {key: parameters[key] for key in ("$defs", "definitions") if parameters.get(key)}
    targets = {
        f"#/{key}/{name}": target
        for key, section in sections.items()
        for name, target in section.items()
    }

    def resolve_reference(item: Any) -> Any:
        target = targets.get(item.get("$ref", "")) if isinstance(item, dict) else None
        return target if isinstance(target, dict) else item

    resolved: Json = resolve_reference(schema)
    if "anyOf" in resolved:
        resolved = resolved | {"anyOf": list(map(resolve_reference, resolved["anyOf"]))}
    return resolved | sections


def is_string_schema(schema: Json) -> bool:
    """Return True if `schema` allows only strings, or only strings and null."""
    return _collect_types(schema) - {"null"} == {"string"}


def is_nullable(schema: Json) -> bool:
    return "null" in _collect_types(schema)


def list_string_choices(schema: Json) -> list[str]:
    """Return the strings that `schema` enumerates, or [] if it also allows other strings."""
    options = [item for item in _list_options(schema) if "string" in _collect_types(item)]
    enumerations = list(map(_list_values, options))
    if not all(enumerations):
        return []
    return [value for values in enumerations for value in values if isinstance(value, str)]


def _list_options(schema: Json) -> list[Json]:
    options = schema.get("anyOf", ()) if "type" not in schema else ()
    return [item if isinstance(item, dict) else {} for item in options] or [schema]


def _list_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _collect_types(schema: Json) -> set[str]:
    """Return the types that `schema` allows. "other" stands for any but string and null."""
    types: set[str] = set()
    for option in _list_options(schema):
        declared_types = option.get("type", "other")
        if values := _list_values(option):
            types.update(_TYPE_NAMES.get(type(value), "other") for value in values)
        else:
            types.update([declared_types] if isinstance(declared_types, str) else declared_types)
    return types


def _forbid_extra_keys(schema: Any) -> Any:
    """Return `schema` with `additionalProperties` defaulting to false where it has properties."""
    if isinstance(schema, list):
        return list(map(_forbid_extra_keys, schema))
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: _forbid_extra_keys(value) for key, value in schema.items()}
    if schema.get("type") == "object" and schema.get("properties"):
        strict_schema.setdefault("additionalProperties", False)
    return strict_schema
