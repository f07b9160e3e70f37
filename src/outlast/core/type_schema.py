"""The JSON Schema of a Python type, and the conversion of a model's values to that type."""

import dataclasses
import enum
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from itertools import islice
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from outlast.core.coercion import Coercer, find_lossy_values
from outlast.core.json_schema import SchemaDocument
from outlast.core.messages import Json
lazy from outlast.core.pydantic_types import compile_type

_MSGSPEC_TYPES = (str, int, float, bool, NoneType, Any, list, dict, date, datetime, time)
_MSGSPEC_GENERICS = (list, dict, set, tuple, abc.Sequence, abc.Mapping, Union)
_MAX_REPORTED_ERRORS = 10


class TypeSchema:
    """Uses msgspec for simple types, and pydantic, which takes 100 ms to import, for the rest."""

    def __init__(self, annotation: Any) -> None:
        self._scalar_type = annotation if annotation in (str, int, float, bool) else None
        schema = _build_msgspec_schema(annotation)
        self._annotation = annotation
        self._convert: Callable[[Any], Any] | None = None
        if schema is None:
            schema, self._convert = compile_type(annotation)
        self.document = SchemaDocument(schema)
        """The schema as generated. `normalize_schema` gives the form that a model is shown."""
        # Strict msgspec conversion loses nothing, except the unknown keys of a class.
        self._is_conversion_exact = self._convert is None and "$defs" not in schema
        self._coercer = Coercer(self.document, parses_scalars=self._convert is None)

    def convert_value(self, value: Any, *, allow_lossy: bool = False) -> Any:
        """Convert JSON values to the type, or raise ValueError with what the model must correct.

        `allow_lossy` skips the checks of `find_lossy_values`, for a value accepted earlier.
        """
        if type(value) is self._scalar_type:
            return value
        if self._is_conversion_exact:
            # Most values are valid without coercion.
            with suppress(ValueError):
                return msgspec.convert(value, self._annotation, str_keys=True)
        value = self._coercer.coerce_value(value, self.document.root)
        if not allow_lossy:
            errors = find_lossy_values(self.document, self.document.root, value)
            if message := "; ".join(islice(errors, _MAX_REPORTED_ERRORS)):
                raise ValueError(message)
        if self._convert:
            return self._convert(value)
        # Strict, since lax mode reads any number as a Unix time, and the schema shows no format.
        return msgspec.convert(value, self._annotation, strict=not allow_lossy, str_keys=True)


def _build_msgspec_schema(annotation: Any) -> Json | None:
    """Return None if `annotation` needs pydantic."""
    if _is_msgspec_compatible(annotation, set()):
        # msgspec raises TypeError for a union whose members it cannot distinguish.
        with suppress(TypeError):
            return msgspec.json.schema(annotation)
    return None


def _is_msgspec_compatible(annotation: Any, visited_types: set[type]) -> bool:
    if origin := get_origin(annotation):
        parts = (part for part in get_args(annotation) if part is not ...)
        return origin is Literal or (
            origin in _MSGSPEC_GENERICS
            and all(_is_msgspec_compatible(part, visited_types) for part in parts)
        )
    if annotation in _MSGSPEC_TYPES or isinstance(annotation, enum.EnumType):
        return True
    if not isinstance(annotation, type) or hasattr(annotation, "__pydantic_fields__"):
        return False
    if annotation in visited_types or issubclass(annotation, msgspec.Struct):
        return True
    if not is_typeddict(annotation) and not dataclasses.is_dataclass(annotation):
        return False
    visited_types.add(annotation)
    hints = get_type_hints(annotation, include_extras=True)
    return all(_is_msgspec_compatible(hint, visited_types) for hint in hints.values())
