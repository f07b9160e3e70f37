"""Validation of requests against the official SDKs' types. An unknown field is an error."""

import sys
from collections import abc
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from typing_extensions import is_typeddict


def validate_request(wire_format, body):
    if wire_format == "gemini":
        return _validate_gemini(body)
    if wire_format == "chat":
        from openai.types.chat import completion_create_params as module
    elif wire_format == "responses":
        from openai.types.responses import response_create_params as module
    else:
        from anthropic.types import message_create_params as module

        # The SDK has dropped `temperature`, which only older models take.
        body = {name: value for name, value in body.items() if name != "temperature"}
    suffix = "ParamsStreaming" if body.get("stream") else "ParamsNonStreaming"
    [params] = [value for name, value in vars(module).items() if name.endswith(suffix)]
    mismatch = _find_mismatch(body, params, "request")
    assert mismatch is None, mismatch
    return None


def _validate_gemini(body):
    import json

    from google.genai import types

    models = {
        "contents": types.Content,
        "tools": types.Tool,
        "systemInstruction": types.Content,
        "generationConfig": types.GenerationConfig,
        "toolConfig": types.ToolConfig,
    }
    for name, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            models[name].model_validate_json(json.dumps(item))


def _find_mismatch(value, expected_type, path):
    """pydantic would check the SDKs' `Iterable` fields lazily, and so not at all."""
    origin, arguments = get_origin(expected_type), get_args(expected_type)
    if origin in (Required, NotRequired, Annotated):
        return _find_mismatch(value, arguments[0], path)
    if origin in (Union, UnionType):
        mismatches = [_find_mismatch(value, option, path) for option in arguments]
        return max(mismatches, key=len) if all(mismatches) else None
    if is_typeddict(expected_type) and isinstance(value, dict):
        hints = get_type_hints(
            expected_type, vars(sys.modules[expected_type.__module__]), include_extras=True
        )
        required = {name for name, hint in hints.items() if get_origin(hint) is Required}
        is_open = getattr(expected_type, "__extra_items__", None) is object
        if invalid_fields := (required - value.keys()) or (
            not is_open and value.keys() - hints.keys()
        ):
            return f"{path}: {invalid_fields} missing or unknown in {expected_type.__name__}"
        mismatches = (_find_mismatch(v, hints.get(k, Any), f"{path}.{k}") for k, v in value.items())
        return next(filter(None, mismatches), None)
    if isinstance(value, list) and (
        origin in (list, abc.Iterable, abc.Sequence) or "Seq" in str(origin)
    ):
        mismatches = (_find_mismatch(v, arguments[0], f"{path}[{n}]") for n, v in enumerate(value))
        return next(filter(None, mismatches), None)
    if origin is Literal:
        is_valid = value in arguments
    elif expected_type in (Any, object):
        is_valid = True
    else:
        runtime_type = origin or expected_type
        is_valid = runtime_type in (str, int, float, bool, dict, type(None)) and isinstance(
            value, runtime_type
        )
    return None if is_valid else f"{path} is not a {str(expected_type)[:40]}"
