"""Reading a JSON Schema: references, union options, and the form that a model is shown."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from outlast.core.messages import Json

DEFINITION_PREFIX = "#/$defs/"
INTERNAL_PREFIX = "x-outlast-"
"""Keywords with this prefix guide validation, and are never sent to a model."""

_UNION_KEYWORDS = ("anyOf", "oneOf")
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_VALUE_KEYWORDS = ("const", "default", "enum", "example", "examples", "dependentRequired")
_OMITTED_KEYWORDS = ("title", "discriminator", *_DEFINITION_KEYWORDS)
_JSON_TYPES = {
    dict: "object",
    list: "array",
    tuple: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_SCALAR_SAMPLES = ("", False, 0, 0.0, None)

# Sizes are in characters.
_MAX_INLINE_GROWTH_FACTOR = 3
_SMALL_SCHEMA_SIZE = 2000
_SMALL_DEFINITION_SIZE = 120


def get_json_type(value: object) -> str | None:
    return _JSON_TYPES.get(type(value))


def get_constants(schema: Json) -> list[Any] | None:
    """Return the values that `const` or `enum` allows, or None if `schema` has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def get_types(schema: Json) -> set[str]:
    """Return the JSON types that `schema` allows. `schema` is not a union or a reference."""
    if schema.get("not") in ({}, True):  # Zod describes `undefined` with this unsatisfiable schema.
        return set()
    if declared_type := schema.get("type"):
        return {declared_type} if isinstance(declared_type, str) else set(declared_type)
    if constants := get_constants(schema):
        return {get_json_type(constant) or "string" for constant in constants}
    return {"object"} if "properties" in schema else set(_JSON_TYPES.values())


def allows_type(schema: Json, value: object) -> bool:
    json_type = get_json_type(value)
    if json_type and schema.get("type") == json_type and "not" not in schema:  # the usual case
        return True
    types = get_types(schema)
    return json_type in types or (json_type == "integer" and "number" in types)


def get_property_schema(schema: Json, name: str) -> Any:
    if name in schema.get("properties", ()):
        return schema["properties"][name]
    return None if "patternProperties" in schema else schema.get("additionalProperties")


def get_item_schema(schema: Json, index: int) -> Any:
    prefix_schemas = schema.get("prefixItems", ())
    remaining_schema = schema.get("items")
    if isinstance(remaining_schema, list):  # draft 7
        prefix_schemas = remaining_schema
        remaining_schema = schema.get("additionalItems")
    return prefix_schemas[index] if index < len(prefix_schemas) else remaining_schema


def get_unknown_keys(schema: Json, value: Json) -> list[str]:
    """Return the keys of `value` that `schema` neither names nor explicitly allows."""
    is_open = schema.get("additionalProperties", False) is not False
    if is_open or "patternProperties" in schema or "properties" not in schema:
        return []
    return [key for key in value if key not in schema["properties"]]


def map_subschemas(node: Json, transform: Callable[[Any], Any]) -> Json:
    """Return a copy of `node` with `transform` applied to each direct subschema."""

    def transform_value(value: Any) -> Any:
        if isinstance(value, list):
            return [transform_value(item) for item in value]
        return transform(value) if isinstance(value, dict) else value

    result = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_MAP_KEYWORDS + _DEFINITION_KEYWORDS and isinstance(value, dict):
            result[key] = {name: transform_value(item) for name, item in value.items()}
        elif key not in _VALUE_KEYWORDS:
            result[key] = transform_value(value)
    return result


def iterate_subschemas(node: Json) -> Iterator[Json]:
    """Yield `node` and every schema nested in it, without following references."""
    yield node
    children: list[Json] = []
    map_subschemas(node, children.append)
    for child in children:
        yield from iterate_subschemas(child)


def upgrade_legacy_keywords(node: Json) -> Json:
    """Return `node` with draft 7 tuples and draft 4 exclusive bounds in their 2020-12 form."""
    node = map_subschemas(node, upgrade_legacy_keywords)
    if isinstance(node.get("items"), list):
        if item_schemas := node.pop("items"):
            node["prefixItems"] = item_schemas
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for bound, exclusive_bound in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive_bound), bool):
            is_exclusive = node.pop(exclusive_bound)
            if is_exclusive and bound in node:
                node[exclusive_bound] = node.pop(bound)
    if isinstance(node.get("$ref"), str):
        node["$ref"] = re.sub(r"/items(?=/\d+(/|$))", "/prefixItems", node["$ref"])
    return node


def _omit_keys(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


class SchemaDocument:
    """A root schema, against which local references are resolved."""

    def __init__(self, root: Json) -> None:
        self.root = root
        # Keyed by id(node). Each entry retains its node, so that the id is not reused.
        self._options: dict[int, tuple[Json, list[Json]]] = {}
        self._scalar_types: dict[int, set[type]] = {}
        self._property_scalar_types: dict[int, dict[str, set[type]]] = {}

    def get_scalar_types(self, node: Json) -> set[type]:
        """Return the scalar types that `node` allows with no `format`."""
        if (types := self._scalar_types.get(id(node))) is None:
            options = [option for option in self.get_options(node) if "format" not in option]
            types = self._scalar_types[id(node)] = {
                type(sample)
                for sample in _SCALAR_SAMPLES
                if any(allows_type(option, sample) for option in options)
            }
        return types

    def get_property_scalar_types(self, option: Json) -> dict[str, set[type]]:
        """Return `get_scalar_types` for each property of `option`, a result of `get_options`."""
        if "properties" not in option:
            return {}
        if (types := self._property_scalar_types.get(id(option))) is None:
            types = self._property_scalar_types[id(option)] = {
                name: self.get_scalar_types(node)
                for name, node in option["properties"].items()
                if isinstance(node, dict)
            }
        return types

    def resolve_reference(self, node: Json) -> Json | None:
        """Return the target of the `$ref` in `node`, or None if it has no local one."""
        reference = node.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self.root
        try:
            for segment in unquote(reference).split("/")[1:]:
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            return None
        if isinstance(target, bool):
            return {} if target else {"not": {}}
        return target if isinstance(target, dict) else None

    def get_options(self, node: Any, ancestors: tuple[int, ...] = ()) -> list[Json]:
        """Return the alternatives of `node`, with references and nested unions expanded."""
        key = id(node)
        if key not in self._options:
            # A reference cycle that consumes no value constrains nothing.
            if not isinstance(node, dict) or key in ancestors:
                return [{}]
            self._options[key] = node, self._expand_options(node, (*ancestors, key))
        return self._options[key][1]

    def _expand_options(self, node: Json, ancestors: tuple[int, ...]) -> list[Json]:
        options = [_omit_keys(node, "$ref", "allOf", *_UNION_KEYWORDS)]
        conjuncts = [[part] for part in [self.resolve_reference(node), *node.get("allOf", ())]]
        for alternatives in [*conjuncts, *(node.get(key) for key in _UNION_KEYWORDS)]:
            if alternatives and alternatives != [None]:
                expanded = [
                    option
                    for part in alternatives
                    if part is not False
                    for option in self.get_options(part, ancestors)
                ]
                # The full Cartesian product of the unions could be exponential.
                if len(options) == 1 or len(expanded) == 1:
                    options = [_merge_schemas(a, b) for a in expanded for b in options]
        return options


def _merge_schemas(base: Json, overrides: Json) -> Json:
    merged = base | overrides
    if "properties" in base and "properties" in overrides:
        merged["properties"] = base["properties"] | overrides["properties"]
    if isinstance(base.get("required"), list) and isinstance(overrides.get("required"), list):
        merged["required"] = base["required"] + overrides["required"]
    return merged


def embed_schema(schema: Json, definitions: Json, namespace: str) -> Json:
    """Move the `$defs` of `schema` into `definitions`, and return the rest of `schema`.

    If a name there has another meaning, the names from `schema` get `namespace` as a prefix.
    """

    def add_prefix(node: Json) -> Json:
        node = map_subschemas(node, add_prefix)
        if isinstance(reference := node.get("$ref"), str):
            node["$ref"] = reference.replace(DEFINITION_PREFIX, f"{DEFINITION_PREFIX}{namespace}.")
        return node

    new_definitions = schema.get("$defs", {})
    if any(definitions.get(name, item) != item for name, item in new_definitions.items()):
        schema = add_prefix(schema)
        new_definitions = {f"{namespace}.{name}": item for name, item in schema["$defs"].items()}
    definitions.update(new_definitions)
    return _omit_keys(schema, "$defs")


def normalize_schema(schema: Json) -> Json:
    """Return `schema` as a model is shown it, at a size proportional to that of `schema`.

    References are inlined, since some providers refuse them. A definition that is used several
    times stays a reference if inlining would not terminate or would multiply the size. Titles cost
    tokens, so only those that name the members of a union are retained.
    """
    return _Normalizer(schema).build_schema()


class _Normalizer:
    def __init__(self, root: Json) -> None:
        self._document = SchemaDocument(root)
        self._use_counts: Counter[str] = Counter()
        self._inlined_sizes: dict[str, float] = {}
        self._source_size = 0
        self._names: dict[str, str] = {}
        self._pending_definitions: list[tuple[str, Json]] = []
        self._shown_at_top_level: set[str] = set()
        inlined_size = self._measure_inlined_size(root) if "$ref" in str(root) else 0
        max_size = max(_SMALL_SCHEMA_SIZE, _MAX_INLINE_GROWTH_FACTOR * self._source_size)
        self._shared_references = {
            reference
            for reference, size in self._inlined_sizes.items()
            if inlined_size > max_size
            and self._use_counts[reference] > 1
            and size > _SMALL_DEFINITION_SIZE
        }

    def _measure_inlined_size(self, node: Json) -> float:
        """Return the size of `node` with every reference inlined: infinite if it has a cycle."""
        children: list[Json] = []
        omitted_keys = (
            *_OMITTED_KEYWORDS,
            *(key for key in node if key.startswith(INTERNAL_PREFIX)),
        )
        shallow_size = len(str(map_subschemas(_omit_keys(node, *omitted_keys), children.append)))
        self._source_size += shallow_size
        size = shallow_size + sum(map(self._measure_inlined_size, children))
        if (target := self._document.resolve_reference(node)) is None:
            return size
        reference = node["$ref"]
        self._use_counts[reference] += 1
        if reference not in self._inlined_sizes:
            self._inlined_sizes[reference] = math.inf
            self._inlined_sizes[reference] = self._measure_inlined_size(target)
        return size + self._inlined_sizes[reference]

    def build_schema(self) -> Json:
        result = self._normalize_node(self._document.root, depth=0)
        # The list grows during iteration, as definitions refer to further ones.
        for name, definition in self._pending_definitions:
            result.setdefault("$defs", {})[name] = self._normalize_node(definition, depth=2)
        return result

    def _normalize_node(self, node: Json, depth: int, is_member: bool = False) -> Json:
        """`depth` counts the enclosing objects: 0 for the root, and 1 for a tool's parameter."""
        if (target := self._document.resolve_reference(node)) is not None:
            reference = node["$ref"]
            # Some providers and small models read a parameter's fields but follow no reference.
            is_first_at_top_level = depth < 2 and reference not in self._shown_at_top_level
            if is_first_at_top_level:
                self._shown_at_top_level.add(reference)
            if is_first_at_top_level or reference not in self._shared_references:
                return self._normalize_node(target | _omit_keys(node, "$ref"), depth, is_member)
            node = node | {"$ref": DEFINITION_PREFIX + self._register_name(reference, target)}
        omitted_keys = [
            *_OMITTED_KEYWORDS,
            *(key for key in node if key.startswith(INTERNAL_PREFIX)),
        ]
        if is_member and "properties" in node:
            omitted_keys.remove("title")
        options = [option for key in _UNION_KEYWORDS for option in node.get(key, ())]
        members = {id(option) for option in options if option != {"type": "null"}}
        result = map_subschemas(
            _omit_keys(node, *omitted_keys),
            lambda child: self._normalize_node(
                child, depth + ("properties" in node), len(members) > 1 and id(child) in members
            ),
        )
        if "anyOf" in result:
            result["anyOf"] = [
                inner
                for option in result["anyOf"]
                for inner in (option["anyOf"] if _is_bare_union(option) else [option])
            ]
        if "enum" in node and "type" not in node and all(type(v) is str for v in node["enum"]):
            return {"type": "string"} | result
        return result

    def _register_name(self, reference: str, definition: Json) -> str:
        if reference not in self._names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self._pending_definitions.append((name, _omit_keys(definition, "$id", "$schema")))
        return self._names[reference]


def _is_bare_union(option: Any) -> bool:
    return isinstance(option, dict) and option.keys() == {"anyOf"}
