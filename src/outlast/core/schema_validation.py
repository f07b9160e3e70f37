"""Validation of a tool's arguments against a JSON Schema."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry

from outlast.core.errors import UsageError
from outlast.core.messages import Json
from outlast.core.schema_patterns import compile_pattern


def build_validator(tool_name: str, schema: Json) -> Any:
    """Return a jsonschema validator, or raise UsageError if `schema` is invalid."""
    dialect: Any = validators.validator_for(schema, Draft202012Validator)
    try:
        # The format checker would compile patterns with `re`.
        dialect.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise UsageError(
            f"The parameters of tool '{tool_name}' are not a valid JSON Schema, "
            f"at {error.json_path}: {error.message}. Correct the schema."
        ) from None
    # With `$schema`, a reference to the root would switch back to the dialect's own class.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    # An empty registry, since by default a `$ref` to a URL would be downloaded.
    return _extend_dialect(dialect)(schema, registry=Registry())


def _check_pattern(_: Any, pattern: str, value: Any, __: Json) -> Iterator[ValidationError]:
    search = compile_pattern(pattern) if isinstance(value, str) else None
    if search and not search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _expand_pattern_properties(schema: Json, value: Any) -> Json:
    """Return `schema` with each pattern replaced by one that lists the keys that it matches."""
    if "patternProperties" not in schema or not isinstance(value, dict):
        return schema
    expanded = {}
    for index, (pattern, subschema) in enumerate(schema["patternProperties"].items()):
        search = compile_pattern(pattern)
        if keys := [re.escape(key) for key in value if not search or search(key)]:
            # The comment keeps two patterns that match the same keys distinct.
            expanded[rf"(?#{index})\A(?:{'|'.join(keys)})\Z"] = subschema if search else True
    return schema | {"patternProperties": expanded}


@cache
def _extend_dialect(dialect: Any) -> Any:
    def adapt_keyword(keyword: str) -> Callable[..., Any]:
        def check_keyword(validator: Any, _: Any, value: Any, schema: Json) -> Any:
            schema = _expand_pattern_properties(schema, value)
            return dialect.VALIDATORS[keyword](validator, schema[keyword], value, schema)

        return check_keyword

    keywords = {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    checks = {keyword: adapt_keyword(keyword) for keyword in keywords & dialect.VALIDATORS.keys()}
    return validators.extend(dialect, checks | {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
