"""The JSON Schema and the validator of a type that needs pydantic. Imported on first use."""

import re
from collections.abc import Callable, Iterator
from typing import Any, override

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit, SchemaValidator, core_schema, to_json

from outlast.core.coercion import HAS_ALIASES, HAS_VALIDATOR
from outlast.core.json_schema import INTERNAL_PREFIX, get_json_type, iterate_subschemas
from outlast.core.messages import Json
from outlast.core.unions import IS_ROOT_MODEL, TaggedUnion, tag_union

CoreSchema = Any

_UNION_INDEX = f"{INTERNAL_PREFIX}union"
_CLASS_NODES = ("model", "dataclass", "typed-dict")
_FIELD_NODES = ("model-fields", "dataclass-args", "typed-dict")
_INPUT_VALIDATOR_NODES = ("function-before", "function-wrap", "function-plain")
_FIELD_WRAPPER_NODES = ("default", "function-before", "function-wrap", "function-after")
_DATA_KEYS = ("metadata", "serialization", "default", "config", "expected", "members")
# Branch labels that are added here. They are removed from the locations of errors.
_JSON = "<json>"
_PYTHON = "<python>"
_UNTAGGED = "<untagged>"
_MAX_REPORTED_ERRORS = 10


def compile_type(annotation: Any) -> tuple[Json, Callable[[Any], Any]]:
    """Return the JSON Schema of `annotation`, and a function that converts JSON values to it."""
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    # Forward references may have been undefined when the class was created.
    adapter.rebuild()
    generator = _SchemaGenerator(adapter.core_schema)
    schema = generator.generate(adapter.core_schema)
    unions = {}
    # Innermost first: a member is named and copied after its own unions have their tags.
    for node in reversed(list(iterate_subschemas(schema))):
        index = node.pop(_UNION_INDEX, None)
        if index is None:
            continue
        source, choices = generator.unions[index]
        if len(node.get("anyOf", ())) != len(choices):
            continue
        if union := tag_union(schema, node, list(map(_get_qualified_name, choices))):
            unions[id(source)] = union, choices
    validator = adapter.validator
    if unions or generator.has_input_validator:
        rewritten = _Rewriter(generator.sources, unions).rewrite_root(adapter.core_schema)
        # A model's own, prebuilt validator would be used in place of its rewritten schema.
        validator = SchemaValidator(rewritten, _use_prebuilt=False)

    def convert_value(value: Any) -> Any:
        try:
            # As JSON, since in Python mode a strict model accepts a date only as a `date`.
            return validator.validate_json(to_json(value))
        except ValidationError as error:
            raise ValueError(_format_errors(error)) from None

    return schema, convert_value


def _format_errors(error: ValidationError) -> str:
    messages = []
    for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
        path = (str(part) for part in detail["loc"] if part not in (_JSON, _PYTHON, _UNTAGGED))
        messages.append(f"{'.'.join(path)}: {detail['msg']}".removeprefix(": "))
    return "; ".join(messages)


def _get_qualified_name(schema: CoreSchema) -> str:
    """Return a name such as "shop.Box[int]", from a reference such as "shop.Box:94[int:21]"."""
    if reference := schema.get("ref") or schema.get("schema_ref"):
        return re.sub(r":\d+", "", reference)
    return _get_qualified_name(schema["schema"]) if "schema" in schema else ""


class _SchemaGenerator(GenerateJsonSchema):
    """Marks the nodes of the JSON Schema that coercion and tagging need to know more about."""

    def __init__(self, root: CoreSchema) -> None:
        super().__init__()
        self.unions: list[tuple[object, list[CoreSchema]]] = []
        """For each union, its `choices` list, which identifies it, and its flattened members."""
        self.has_input_validator = False
        self._core_definitions = {item["ref"]: item for item in root.get("definitions", ())}
        self.sources: dict[str, CoreSchema] = {}
        """By `ref`, the core schema that was generated. Other copies of a type are skipped."""

    @override
    def generate_inner(self, schema: CoreSchema) -> Json:
        if "ref" in schema:
            self.sources.setdefault(schema["ref"], schema)
        result = super().generate_inner(schema)
        if schema.get("root_model"):
            self._mark_node(schema, result, IS_ROOT_MODEL)
        if schema["type"] in _INPUT_VALIDATOR_NODES or schema.get("custom_init"):
            self.has_input_validator = True
            self._mark_node(schema, result, HAS_VALIDATOR)
        elif schema["type"] in _FIELD_NODES:
            fields = schema["fields"]
            fields = fields.values() if isinstance(fields, dict) else fields
            if any(field.get("validation_alias") for field in fields):
                self._mark_node(schema, result, HAS_ALIASES)
        return result

    def _mark_node(self, schema: CoreSchema, result: Json, keyword: str) -> None:
        definition = self.get_schema_from_definitions(result["$ref"]) if "ref" in schema else None
        target = result if definition is None else definition
        target[keyword] = True

    @override
    def union_schema(self, schema: CoreSchema) -> Json:
        choices: list[CoreSchema] = []
        options: list[Json] = []
        for choice in self._flatten_choices(schema, set()):
            try:
                option = super().union_schema(core_schema.union_schema([choice]))
            except PydanticOmit:
                continue
            # pydantic returns an empty union for a choice that has no JSON form.
            if option not in (*options, {"anyOf": []}):
                choices.append(choice)
                options.append(option)
        if len(options) == 1:
            return options[0]
        self.unions.append((schema["choices"], choices))
        return {"anyOf": options, _UNION_INDEX: len(self.unions) - 1}

    def _flatten_choices(self, schema: CoreSchema, visited: set[int]) -> Iterator[CoreSchema]:
        """Yield the members of a union, including those behind type aliases."""
        target: CoreSchema = self._core_definitions.get(schema.get("schema_ref"), schema)
        is_customized = visited and (schema.get("metadata") or target.get("metadata"))
        if target["type"] not in ("union", "nullable") or is_customized:
            yield schema
        elif id(target) not in visited:
            visited.add(id(target))
            is_union = target["type"] == "union"
            for choice in target["choices"] if is_union else [target["schema"], {"type": "none"}]:
                member = choice[0] if isinstance(choice, tuple) else choice
                yield from self._flatten_choices(member, visited)


class _Rewriter:
    """Copies a core schema, so that tags select union members and input stays in JSON mode."""

    def __init__(
        self,
        sources: dict[str, CoreSchema],
        unions: dict[int, tuple[TaggedUnion, list[CoreSchema]]],
    ) -> None:
        self._unions = unions
        self._sources = sources
        self._definitions: dict[str, CoreSchema] = {}

    def rewrite_root(self, root: CoreSchema) -> CoreSchema:
        rewritten = self._rewrite_node(root)
        return core_schema.definitions_schema(rewritten, list(self._definitions.values()))

    def _rewrite_node(self, node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(self._rewrite_node, node))
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields or choices, by name
            return {key: self._rewrite_node(value) for key, value in node.items()}
        if node["type"] == "definitions":
            for definition in node["definitions"]:
                self._register_definition(self._sources.get(definition["ref"], definition))
            return self._rewrite_node(node["schema"])
        node = self._sources.get(node.get("ref", ""), node)
        # Rewriting repeats subschemas. Repeating nested classes would take exponential space.
        if "ref" in node and (node["type"] in _CLASS_NODES or node["type"].startswith("function")):
            return self._register_definition(node)
        return self._rewrite_children(node)

    def _register_definition(self, node: CoreSchema) -> CoreSchema:
        reference = node["ref"]
        if reference not in self._definitions:
            # Reserve the entry, so that a recursive type terminates.
            self._definitions[reference] = None
            self._definitions[reference] = self._rewrite_children(node) | {"ref": reference}
        return core_schema.definition_reference_schema(reference)

    def _rewrite_children(self, node: CoreSchema) -> CoreSchema:
        result = {
            key: value if key in _DATA_KEYS else self._rewrite_node(value)
            for key, value in node.items()
            if key != "ref"
        }
        if node["type"] in _INPUT_VALIDATOR_NODES and "schema" in node:
            result["schema"] = _restore_json_mode(result["schema"])
        if node["type"] == "union" and id(node["choices"]) in self._unions:
            return self._build_dispatcher(result, *self._unions[id(node["choices"])])
        if node.get("custom_init") and not node.get("root_model"):
            return self._convert_unions_before_init(node, result)
        return result

    def _convert_unions_before_init(self, source: CoreSchema, model: CoreSchema) -> CoreSchema:
        """A custom `__init__` calls the model's own validator, which would ignore the tags."""
        while source["type"] != "model-fields":
            source = source["schema"]
        fields = {}
        for name, field in source["fields"].items():
            schema = field["schema"]
            alias = field.get("validation_alias")
            while schema["type"] in _FIELD_WRAPPER_NODES and "ref" not in schema:
                schema = schema["schema"]  # `__init__` applies the field's default and validators
            if self._contains_tagged_union(schema, set()):
                field = core_schema.typed_dict_field(self._rewrite_node(schema), required=False)
                fields[alias if isinstance(alias, str) else name] = field
        if not fields:
            return model
        arguments = core_schema.typed_dict_schema(fields, extra_behavior="allow")
        return core_schema.tagged_union_schema(
            {_JSON: core_schema.chain_schema([arguments, model]), _PYTHON: model},
            lambda value: _JSON if isinstance(value, dict) else _PYTHON,
        )

    def _contains_tagged_union(self, node: Any, visited: set[int]) -> bool:
        if not isinstance(node, dict | list | tuple) or id(node) in visited:
            return False
        visited.add(id(node))
        children = list(node.values() if isinstance(node, dict) else node)
        if isinstance(node, dict) and isinstance(node.get("type"), str):
            children.append(self._sources.get(node.get("schema_ref") or node.get("ref", "")))
        return id(node) in self._unions or any(
            self._contains_tagged_union(child, visited) for child in children
        )

    def _build_dispatcher(
        self, original: CoreSchema, union: TaggedUnion, choices: list[CoreSchema]
    ) -> CoreSchema:
        def select_branch(value: Any) -> tuple[str, Any]:
            member, value = union.select_member(value)
            return member.name if member else _UNTAGGED, value

        schemas = {name: self._rewrite_node(choices[m.index]) for name, m in union.members.items()}
        branches: dict[str, CoreSchema] = {
            name: core_schema.no_info_before_validator_function(
                lambda selection: selection[1], _restore_json_mode(schema)
            )
            for name, schema in (schemas | {_UNTAGGED: original}).items()
        }
        dispatcher = core_schema.tagged_union_schema(branches, lambda selection: selection[0])
        return core_schema.no_info_before_validator_function(select_branch, dispatcher)


def _restore_json_mode(schema: CoreSchema) -> CoreSchema:
    """Validate a function's output as JSON if it is JSON. By default it is validated as Python."""
    as_json = core_schema.no_info_before_validator_function(
        to_json, core_schema.json_schema(schema)
    )
    return core_schema.tagged_union_schema(
        {_JSON: as_json, _PYTHON: schema}, lambda value: _JSON if _is_json(value) else _PYTHON
    )


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return get_json_type(value) not in (None, "array")
