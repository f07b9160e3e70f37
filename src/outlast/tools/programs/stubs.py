"""Python signatures for tools, generated from the JSON Schemas of their parameters and results."""

import re
import textwrap
from collections import abc
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin

import msgspec
lazy from pydantic import TypeAdapter

from outlast.core.files import File
from outlast.core.json_schema import SchemaDocument, get_constants, get_types
from outlast.core.messages import Json
from outlast.core.tool import Tool, ToolResult
from outlast.runtime.programs.names import assign_identifiers, name_parameters
from outlast.runtime.programs.values import get_return_type

_SCALAR_NAMES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}
_CONSTRAINT_KEYWORDS = (
    "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "minLength", "maxLength", "minItems", "maxItems",
)  # fmt: skip
_ITERATOR_TYPES = (abc.Iterator, abc.Iterable, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator)
_TEXT_TYPES = (str, bytes, ToolResult, File)
_MAX_DEPTH = 30


def format_stubs(tools: Mapping[str, Tool]) -> str:
    """Return the declarations of `tools`, which are by identifier, and of the types they use."""
    classes: dict[str, str] = {}
    functions = [_format_function(name, item, classes) for name, item in tools.items()]
    declarations = (f"class {name}(TypedDict):\n{body}" for name, body in classes.items())
    return "\n\n".join([*declarations, *functions])


def _format_function(identifier: str, tool: Tool, classes: dict[str, str]) -> str:
    schema = tool.spec.parameters
    formatter = _TypeFormatter(schema, classes)
    parameters, notes = [], []
    for name, parameter_name in name_parameters(tool).items():
        node = schema["properties"][name]
        parameter = f"{parameter_name}: {formatter.format_type(node, name)}"
        if name not in schema.get("required", ()):
            has_default = isinstance(node, dict) and "default" in node
            parameter += f" = {node['default']!r}" if has_default else " = ..."
        parameters.append(parameter)
        if note := formatter.format_note(node):
            notes.append(f"{parameter_name}: {note}")
    if extra_schema := schema.get("additionalProperties"):
        parameters.append(f"**kwargs: {formatter.format_type(extra_schema, 'value')}")
    result_schema = _build_result_schema(tool)
    result_formatter = _TypeFormatter(result_schema, classes, is_result=True)
    return_type = result_formatter.format_type(result_schema, f"{identifier} result")
    docstring = "\n".join(filter(None, [tool.spec.description.strip(), *notes]))
    body = '"""' + docstring.replace('"""', "'''") + '"""' if docstring else "..."
    header = f"async def {identifier}({', '.join(parameters)}) -> {return_type}:"
    return f"{header}\n{textwrap.indent(body, '    ')}"


def _build_result_schema(tool: Tool) -> Json:
    if tool.result_schema is not None:
        return tool.result_schema
    annotation = get_return_type(tool)
    if annotation in _TEXT_TYPES:
        return {"type": "string"}
    if annotation is Any:
        return {} if tool.returns_value else {"type": "null"}
    if get_origin(annotation) in _ITERATOR_TYPES:
        annotation = list[get_args(annotation)[0]]  # type: ignore[misc]
    with suppress(Exception):  # a pydantic model, or a union that msgspec cannot distinguish
        return msgspec.json.schema(annotation)
    with suppress(Exception):  # a class with no schema
        return TypeAdapter(annotation).json_schema(mode="serialization", by_alias=False)
    return {}


class _TypeFormatter:
    """Formats the nodes of one schema, and adds the body of each object type to `classes`."""

    def __init__(self, root: Json, classes: dict[str, str], is_result: bool = False) -> None:
        self._document = SchemaDocument(root)
        self._classes = classes
        self._is_result = is_result
        self._class_names: dict[int, str] = {}
        """By the id of its `properties`, the name of each object type, which may be recursive."""

    def format_type(self, node: Any, name_hint: str, depth: int = 0) -> str:
        if depth > _MAX_DEPTH:
            return "Any"
        if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
            name_hint = reference.rpartition("/")[2]
        members = [
            member
            for option in self._document.get_options(node)
            for member in self._format_option(option, name_hint, depth + 1)
        ]
        if "Any" in members or not members:
            return "Any"
        return " | ".join(sorted(dict.fromkeys(members), key=lambda member: member == "None"))

    def format_note(self, node: Any) -> str:
        """Return the description and the constraints, which a type does not express."""
        if not isinstance(node, dict):
            return ""
        constraints = dict.fromkeys(
            f"{keyword} {option[keyword]}"
            for option in self._document.get_options(node)
            for keyword in _CONSTRAINT_KEYWORDS
            if keyword in option
        )
        suffix = f" ({', '.join(constraints)})" if constraints else ""
        return " ".join(f"{node.get('description', '')}{suffix}".split())

    def _format_option(self, option: Json, name_hint: str, depth: int) -> list[str]:
        if constants := get_constants(option):
            return [f"Literal[{', '.join(map(repr, constants))}]"]
        if not option.keys() & {"type", "properties"}:
            return ["Any"]
        types = get_types(option)
        members = [name for key, name in _SCALAR_NAMES.items() if key in types]
        if "array" in types:
            items = option.get("prefixItems") or [option.get("items")]
            item_types = (self.format_type(item, f"{name_hint} item", depth) for item in items)
            members.append(f"list[{' | '.join(dict.fromkeys(item_types))}]")
        if "object" in types and option.get("properties"):
            members.append(self._declare_class(option, name_hint, depth))
        elif "object" in types:
            value_type = self.format_type(option.get("additionalProperties"), name_hint, depth)
            members.append(f"dict[str, {value_type}]")
        return members

    def _declare_class(self, option: Json, name_hint: str, depth: int) -> str:
        properties = option["properties"]
        if name := self._class_names.get(id(properties)):
            return name
        words = re.findall(r"[^\W_]+", str(option.get("title") or name_hint))
        base_name = "".join(word[0].upper() + word[1:] for word in words) or "Value"
        base_name = assign_identifiers([base_name])[base_name]
        name, number = base_name, 1
        while name in self._classes:
            name = f"{base_name}{(number := number + 1)}"
        self._class_names[id(properties)] = name
        self._classes[name] = ""
        body = "\n".join(self._format_field(option, key, depth) for key in properties)
        if name != base_name and body == self._classes[base_name]:
            del self._classes[name]
            name = self._class_names[id(properties)] = base_name
        self._classes[name] = body
        return name

    def _format_field(self, option: Json, key: str, depth: int) -> str:
        node = option["properties"][key]
        field_type = self.format_type(node, key, depth)
        # A result has the fields that were left at their defaults.
        has_value = self._is_result and isinstance(node, dict) and "default" in node
        if not (has_value or key in option.get("required", ())):
            field_type = f"NotRequired[{field_type}]"
        note = self.format_note(node)
        line = f"    {key if key.isidentifier() else repr(key)}: {field_type}"
        return f"{line}  # {note}" if note else line
