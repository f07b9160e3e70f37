"""A workflow's values as JSON text: inputs, outputs, results of steps and signals.

The journal never stores a secret, and a replay must not receive a placeholder in its place. The
text therefore refers to the environment variable that holds the secret, as in `[masked:NAME#0]`.
"""

import dataclasses
import inspect
import json
import os
import re
from annotationlib import Format
from collections import abc
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from pathlib import Path, PurePath
from types import GenericAlias, NoneType
from typing import Any, TypeAliasType, Union, get_args, get_origin
from uuid import UUID

import msgspec
lazy from pydantic import TypeAdapter
lazy from pydantic_core import to_jsonable_python

from outlast.core.errors import OutlastError, UsageError
from outlast.core.text import truncate_to_line
from outlast.core.tool_signature import resolve_annotation
from outlast.core.workflow import SECRET_REFERENCE
from outlast.system import redaction
from outlast.system.settings import read_dotenv_variables

_REFERENCE_PREFIX = "[masked:"
_ESCAPED_PREFIX = "[masked\\u003a"
"""Equal to the prefix once decoded, so that no stored value can pose as a reference."""
_CLASS_KEY = "$class"
_VALUE_KEY = "$value"
INFERRED_CLASSES = (datetime, date, time, timedelta, UUID, Decimal, bytes, type(Path()))
"""A step's result keeps these with no annotation, which `datetime.now` and `uuid4` lack."""
_SCALAR_TYPES = (str, int, float, bool, NoneType)
_ITERATOR_TYPES = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator)
# Unlike msgspec's JSON, this retains NaN, the infinities and lone surrogates.
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class ValueCodec:
    """Converts the values of one annotated type to JSON text and back."""

    def __init__(self, annotation: Any, inferred_classes: Sequence[type] = ()) -> None:
        while isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in (abc.Awaitable, abc.Coroutine) and arguments:
            annotation = arguments[-1]
        elif origin in _ITERATOR_TYPES and arguments:  # a step returns its items as a list
            annotation = GenericAlias(list, arguments[0])
        self._annotation = annotation
        members = get_args(annotation) if get_origin(annotation) is Union else ()
        self._members = {
            _get_class_name(item): item
            for item in (inferred_classes if annotation is Any else members)
        }
        """By class name, the types that a stored value may name, since JSON does not show them."""

    def encode(self, value: object, subject: str) -> str:
        """Return `value` as text, or raise UsageError. `subject` names the value in the message."""
        try:
            data = msgspec.to_builtins(_sort_set(value), enc_hook=_encode_object, str_keys=True)
            text = _encode_json(data)
            if not (type(value) is self._annotation and type(value) in _SCALAR_TYPES):
                if _is_tagged(data) or self._needs_tag(value, text):
                    text = _encode_json({_CLASS_KEY: type(value).__name__, _VALUE_KEY: data})
                _verify_classes(value, self._convert(_decode_json(text)))
            return _replace_secrets(text.encode(errors="backslashreplace").decode())
        except Exception as error:  # A user's validator or serializer may raise any exception.
            raise UsageError(
                f"{subject} can't be journaled as {self._format_type()}: "
                f"{_format_cause(error)}. Use JSON values, dataclasses or pydantic "
                "models, with an annotation that matches."
            ) from error

    def _needs_tag(self, value: object, text: str) -> bool:
        """Return True if `value` is of a member type, and `text` alone would not restore that."""
        member = self._members.get(type(value).__name__)
        if (get_origin(member) or member) is not type(value):
            return False
        try:
            return type(self._convert(_decode_json(text))) is not type(value)
        except Exception:  # neither library supports the whole union
            return True

    def decode(self, text: str, subject: str) -> Any:
        """Return the value that `encode` was given, as the annotated type."""
        data = _decode_json(_restore_secrets(text, subject) if _REFERENCE_PREFIX in text else text)
        try:
            return self._convert(data)
        except Exception as error:
            raise UsageError(
                f"{subject} is stored as {truncate_to_line(text)}, which is not a valid "
                f"{self._format_type()}: {_format_cause(error)}. Change the type "
                "so that it accepts the stored value, or use a new run id."
            ) from error

    def _convert(self, data: Any) -> Any:
        annotation = self._annotation
        if _is_tagged(data):
            annotation, data = self._members.get(data[_CLASS_KEY], annotation), data[_VALUE_KEY]
        if annotation is Any or (type(data) is annotation):
            return data
        try:
            return msgspec.convert(data, annotation, str_keys=True, dec_hook=_convert_with_pydantic)
        except TypeError:  # msgspec does not support the type, such as a union of two classes
            return _convert_with_pydantic(annotation, data)

    def _format_type(self) -> str:
        annotation = self._annotation
        if annotation is Any:
            return "JSON"
        return annotation.__name__ if isinstance(annotation, type) else str(annotation)


JSON_CODEC = ValueCodec(Any)


def create_codec(
    function: Callable[..., Any], annotation: Any, inferred_classes: Sequence[type] = ()
) -> ValueCodec:
    """Return the codec for one of the annotations of `function`."""
    parameter = inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
    try:
        return ValueCodec(resolve_annotation(function, parameter), inferred_classes)
    except NameError as error:
        raise UsageError(
            f"An annotation of '{getattr(function, '__name__', function)}' can't be resolved: "
            f"{error}. Import the type at run time, since the journal's values are converted to it."
        ) from error


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, or an empty one for a built-in that has none."""
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    except ValueError:
        return inspect.Signature()


def convert_arguments(arguments: dict[str, Any], subject: str) -> dict[str, Any]:
    """Return `arguments` as JSON values that are equal in every process, or raise UsageError."""
    converted = arguments.copy()
    for name, value in arguments.items():
        if type(value) in _SCALAR_TYPES:
            continue
        try:
            converted[name] = msgspec.to_builtins(
                value, enc_hook=_encode_argument, str_keys=True, order="deterministic"
            )
        except Exception as error:
            raise UsageError(
                f"Argument '{name}' of {subject} can't be journaled: "
                f"{_format_cause(error)}. Pass JSON values, dataclasses or pydantic "
                "models, and other objects through `deps`."
            ) from error
    return converted


def _get_class_name(annotation: Any) -> str:
    return getattr(get_origin(annotation) or annotation, "__name__", "")


def _is_tagged(data: Any) -> bool:
    return type(data) is dict and len(data) == 2 and _CLASS_KEY in data and _VALUE_KEY in data


def _format_cause(error: Exception) -> str:
    return truncate_to_line(redaction.redact_secrets(str(error)), 300)


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:  # NaN, an infinity or a lone surrogate
        return json.loads(text)


def _sort_set(value: Any) -> Any:
    """Order a set, so that an equal input has the same text in every process."""
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


def _encode_object(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__.startswith("pydantic"):
        return to_jsonable_python(value)
    raise TypeError(f"a value of type {type(value).__qualname__} has no JSON form")


def _encode_argument(value: Any) -> Any:
    # In JSON mode, a model's sets would become lists in hash order.
    return value.model_dump() if hasattr(value, "model_dump") else _encode_object(value)


@lru_cache(maxsize=256)
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _convert_with_pydantic(annotation: Any, data: Any) -> Any:
    return _get_adapter(annotation).validate_json(_encode_json(data), by_name=True)


@cache
def _list_fields(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(getattr(cls, "__struct_fields__", None) or getattr(cls, "__pydantic_fields__", ()))


def _verify_classes(value: Any, decoded: Any) -> None:
    """Raise TypeError if a part of `value` would come back as another class, or without data."""
    if type(decoded) in _SCALAR_TYPES:
        return
    pairs: Any = ()
    value_class: type = type(value)
    decoded_class: type = type(decoded)
    if field_names := _list_fields(decoded_class):
        if _list_fields(value_class) and not isinstance(value, decoded_class):
            raise TypeError(
                f"a {type(value).__name__} would come back as a {type(decoded).__name__}; "
                "give the classes a Literal field that distinguishes them"
            )
        pairs = ((getattr(value, name, None), getattr(decoded, name)) for name in field_names)
    elif isinstance(value, dict) and isinstance(decoded, dict):
        if len(value) != len(decoded):
            raise TypeError("two keys of a dict have the same JSON form")
        pairs = zip(value.values(), decoded.values(), strict=True)
    elif isinstance(value, list | tuple) and isinstance(decoded, list | tuple):
        pairs = zip(value, decoded, strict=False)
    elif hasattr(value, "get_secret_value"):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    for item, decoded_item in pairs:
        _verify_classes(item, decoded_item)


def _list_secret_forms() -> dict[str, list[str]]:
    """Return, by variable name, each text in which a secret of that variable can occur."""
    return redaction.list_variable_secrets((*read_dotenv_variables(), *os.environ.items()))


def _replace_secrets(text: str) -> str:
    text = text.replace(_REFERENCE_PREFIX, _ESCAPED_PREFIX)
    if not (spans := redaction.find_secret_spans(text)):
        return text
    references = {
        form: f"{_REFERENCE_PREFIX}{name}#{index}]"
        for name, forms in _list_secret_forms().items()
        for index, form in reversed(list(enumerate(forms)))
    }
    chunks = []
    offset = 0
    for start, end in spans:
        if text[start:end] not in references:
            raise ValueError("it contains a secret that no environment variable holds")
        chunks += [text[offset:start], references[text[start:end]]]
        offset = end
    return "".join([*chunks, text[offset:]])


def _restore_secrets(text: str, subject: str) -> str:
    forms_by_name = _list_secret_forms()

    def get_secret(match: re.Match[str]) -> str:
        try:
            return forms_by_name[match[1]][int(match[2])]
        except LookupError:
            raise OutlastError(
                f"{subject} contains the secret in the environment variable {match[1]}, which "
                "this process lacks. Set the variable and resume."
            ) from None

    return SECRET_REFERENCE.sub(get_secret, text)
