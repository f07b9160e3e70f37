"""Tool definitions as compact signatures."""

from typing import Any

from outlast.core.messages import Json, ToolSpec
from outlast.models.embedded.chat_messages import encode_json


def format_signature(tool: ToolSpec) -> str:
    """Return `tool` as a signature, which takes a third of the tokens of its JSON Schema."""
    descriptions = (
        f"\n  {name}: {schema['description']}"
        for name, schema in tool.parameters.get("properties", {}).items()
        if isinstance(schema, dict) and schema.get("description")
    )
    definitions = tool.parameters.get("$defs", {}).items()
    types = "".join(f"\n  {name} = {_format_type(schema)}" for name, schema in definitions)
    fields = _format_fields(tool.parameters)
    return f"{tool.name}({fields}): {tool.description}{''.join(descriptions)}{types}"


def _format_fields(schema: Json) -> str:
    fields = []
    for name, field in schema.get("properties", {}).items():
        optional_marker = "" if name in schema.get("required", ()) else "?"
        fields.append(f"{name}{optional_marker}: {_format_type(field)}")
    return ", ".join(fields)


def _format_type(schema: Any) -> str:
    match schema:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"const": value}:
            return encode_json(value)
        case {"enum": [*values]}:
            return "|".join(map(encode_json, values))
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return "|".join(
                _format_type(option) for option in options if option != {"type": "null"}
            )
        case {"properties": dict()}:
            return f"{schema.get('title', '')}{{{_format_fields(schema)}}}"
        case {"items": dict(items)}:
            return f"[{_format_type(items)}]"
        case {"type": str(name)}:
            return name
        case {"type": [*names]}:
            return "|".join(names)
    return "any"
