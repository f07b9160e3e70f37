"""The parts of the OpenAPI document that FastAPI cannot derive, such as msgspec responses."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec

from outlast.core.messages import Json
from outlast.core.metadata import MAX_METADATA_BYTES, MAX_METADATA_KEYS
from outlast.runtime.validation import MAX_ID_LENGTH, MAX_PROMPT_LENGTH
from outlast.server.auth import MAX_REQUEST_BYTES

API_DESCRIPTION = f"""\
Bodies are JSON. A file is an object with its `name` and its `data` in **base64**. Percent-encode \
an id in a path. Times are Unix times, and costs are US dollars.

A request has at most {MAX_REQUEST_BYTES >> 20} MB, a message {MAX_PROMPT_LENGTH:,} characters, \
an id {MAX_ID_LENGTH} characters, and `metadata` {MAX_METADATA_KEYS} keys and \
{MAX_METADATA_BYTES:,} bytes.
"""

Responses = dict[int | str, Json]
"""A route's `responses` argument."""

_REF_TEMPLATE = "#/components/schemas/{name}"
_response_classes: list[type] = []


def document_response(response_class: type, status: int | str = 200) -> Responses:
    """Document a JSON response by its Struct, dataclass or TypedDict."""
    _response_classes.append(response_class)
    schema = {"$ref": _REF_TEMPLATE.format(name=response_class.__name__)}
    content = {"application/json": {"schema": schema}}
    return {status: {"description": response_class.__name__, "content": content}}


def document_content(media_type: str, description: str) -> Responses:
    """Document a response that has no fields, such as a file or a stream."""
    return {200: {"description": description, "content": {media_type: {}}}}


def complete_document(document: Json) -> None:
    """Add the schemas of the documented responses, and remove FastAPI's empty default."""
    document["components"]["schemas"] |= _build_schemas()
    for operations in document["paths"].values():
        for operation in operations.values():
            content = operation["responses"]["200"]["content"]
            if len(content) > 1 and content["application/json"] == {"schema": {}}:
                del content["application/json"]


def _build_schemas() -> Json:
    """Return the response types' schemas, with their attributes' docstrings as descriptions."""
    _, schemas = msgspec.json.schema_components(_response_classes, ref_template=_REF_TEMPLATE)
    classes = set(_iterate_classes(msgspec.inspect.multi_type_info(_response_classes)))
    for response_class in classes:
        properties = schemas[response_class.__name__]["properties"]
        for name, docstring in _iterate_attribute_docstrings(response_class):
            properties.get(name, {}).setdefault("description", docstring)
    return schemas


def _iterate_classes(type_info: Any) -> Iterator[type]:
    """Yield the classes with fields that `type_info` contains, at any depth."""
    if isinstance(type_info, tuple):
        for item in type_info:
            yield from _iterate_classes(item)
    elif isinstance(type_info, msgspec.Struct):
        if hasattr(type_info, "fields"):
            yield type_info.cls  # type: ignore[attr-defined]
        yield from _iterate_classes(msgspec.structs.astuple(type_info))


def _iterate_attribute_docstrings(response_class: type) -> Iterator[tuple[str, str]]:
    for base in response_class.__mro__:
        if not base.__module__.startswith("outlast."):
            continue
        [definition] = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    yield name, inspect.cleandoc(docstring)
