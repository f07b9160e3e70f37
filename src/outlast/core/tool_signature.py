"""A tool's parameters: their JSON Schema, and the validation of a model's arguments."""

import dis
import inspect
import re
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import NoneType, SimpleNamespace
from typing import (
    Annotated,
    Any,
    NotRequired,
    ReadOnly,
    Required,
    TypeAliasType,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
lazy import docstring_parser

from outlast.core.coercion import Coercer
from outlast.core.errors import UsageError
from outlast.core.json_schema import (
    SchemaDocument,
    embed_schema,
    normalize_schema,
    upgrade_legacy_keywords,
)
from outlast.core.messages import Json
from outlast.core.type_schema import TypeSchema
lazy from outlast.core.schema_validation import build_validator

Parameter = inspect.Parameter

_GENERIC_NAME = re.compile(r"([\w.]*Context)\[")


def get_parameters(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    """Return the parameters of `function`. An annotation may name a type that is not imported."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def can_return_value(function: Callable[..., Any]) -> bool:
    """Return False if `function` is annotated `-> None`, or has no `return` with another value."""
    with suppress(ValueError):  # A built-in may have no signature.
        hint = inspect.signature(function, annotation_format=Format.FORWARDREF).return_annotation
        if hint is not Parameter.empty:
            return hint not in (None, NoneType, "None")
    wrapped_function = inspect.unwrap(function)
    if isinstance(wrapped_function, partial):
        return can_return_value(wrapped_function.func)
    code = getattr(wrapped_function, "__code__", None) or getattr(
        type(wrapped_function).__call__, "__code__", None
    )
    if code is None:
        return True
    return any(
        instruction.opname == "RETURN_VALUE"
        and (instruction.is_jump_target or not _loads_none(previous))
        for previous, instruction in pairwise(dis.get_instructions(code))
    )


def _loads_none(instruction: dis.Instruction) -> bool:
    return "_CONST" in instruction.opname and instruction.argrepr == "None"


def _parse_docstring(subject: Any) -> tuple[str, dict[str, str | None]]:
    """Return the summary in the docstring of `subject`, and the description of each parameter."""
    text = inspect.cleandoc(getattr(subject, "func", subject).__doc__ or "")
    if "\n" not in text and not text.startswith((":", "@")):  # It has no section, in any style.
        return text.strip(), {}
    docstring = docstring_parser.parse(text)
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    return (docstring.description or "").strip(), descriptions


def get_docstring_summary(subject: object) -> str:
    """Return the docstring of `subject` without its sections on arguments and results."""
    summary, _ = _parse_docstring(subject)
    return summary


def resolve_annotation(function: Callable[..., Any], parameter: Parameter) -> Any:
    """Resolve one annotation by itself, as others may exist only for type checkers."""
    if parameter.annotation is Parameter.empty:
        default = parameter.default
        return type(default) if isinstance(default, str | bool) else Any
    wrapped_function = inspect.unwrap(getattr(function, "func", function))
    module = sys.modules.get(getattr(wrapped_function, "__module__", ""))
    global_names = getattr(wrapped_function, "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return get_type_hints(holder, global_names, include_extras=True)["hint"]
    except NameError:
        # A postponed annotation may name a class that is local to one of our callers.
        local_names: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is global_names:
                local_names = dict(frame.f_locals) | local_names
        with suppress(TypeError, ValueError):
            local_names |= inspect.getclosurevars(wrapped_function).nonlocals
        return get_type_hints(holder, global_names, local_names, include_extras=True)["hint"]


def find_context_parameter(function: Callable[..., Any], context_type: type) -> str | None:
    """Return the name of the parameter of `function` that is annotated with `context_type`."""
    with suppress(ValueError):  # A built-in may have no signature.
        for parameter in get_parameters(function).values():
            if _is_context_parameter(function, parameter, context_type):
                return parameter.name
    return None


def _is_context(hint: Any, context_type: type) -> bool:
    """Return True for `Context` or `Context[Deps]`, also in a union, an alias or `Annotated`."""
    hint = _resolve_alias(hint)
    options = map(_resolve_alias, (hint, *get_args(hint)))
    return any((get_origin(option) or option) is context_type for option in options)


def _is_context_parameter(
    function: Callable[..., Any], parameter: Parameter, context_type: type
) -> bool:
    annotation = parameter.annotation
    # The argument of `Context[Deps]` is not resolved, as it may exist only for type checkers.
    if isinstance(annotation, str) and (generic_name := _GENERIC_NAME.match(annotation)):
        annotation = generic_name[1]
    with suppress(Exception):  # resolving it evaluates the user's expression
        return _is_context(annotation, context_type) or _is_context(
            resolve_annotation(function, parameter.replace(annotation=annotation)), context_type
        )
    return False


def _resolve_alias(hint: Any) -> Any:
    while isinstance(hint, TypeAliasType):
        hint = hint.__value__
    return hint


def _iterate_typed_dict_keys(hint: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield the name and type of each key of the TypedDict `hint`, and whether it is required."""
    typed_dict = get_origin(hint) or hint
    # `is_typeddict` does not recognize the TypedDict of `typing_extensions`.
    if not hasattr(typed_dict, "__required_keys__"):
        raise TypeError(f"Unpack requires a TypedDict, got {hint!r}.")
    arguments = dict(zip(getattr(typed_dict, "__parameters__", ()), get_args(hint), strict=False))
    for name, key_hint in get_type_hints(typed_dict, include_extras=True).items():
        # `__required_keys__` overlooks the qualifiers in postponed annotations.
        is_required = name in typed_dict.__required_keys__
        metadata = []
        while (origin := get_origin(key_hint)) in (Required, NotRequired, ReadOnly, Annotated):
            is_required = origin is Required or (is_required and origin is not NotRequired)
            key_hint, *extras = get_args(key_hint)
            metadata += extras
        if isinstance(key_hint, TypeVar):
            key_hint = arguments.get(key_hint, key_hint)
        elif get_origin(key_hint) and getattr(key_hint, "__parameters__", ()):
            variables = key_hint.__parameters__
            key_hint = key_hint[*(arguments.get(variable, variable) for variable in variables)]
        yield name, Annotated[key_hint, *metadata] if metadata else key_hint, is_required


class Signature:
    """Parameters read from type hints and a docstring."""

    def __init__(self, function: Callable[..., Any], context_type: type) -> None:
        self.context_parameter: str | None = None
        self.defaults: Json = {}
        self.schema: Json = {"type": "object", "properties": {}, "required": []}
        self._types: dict[str, TypeSchema] = {}
        self._extra_type: TypeSchema | None = None
        """The type of the values of `**kwargs`, if the function accepts any keyword."""
        self._definitions: Json = {}
        self._default_factories: dict[str, Callable[[], Any]] = {}
        self._positional_names: list[str] = []
        _, self._descriptions = _parse_docstring(function)
        # The model must not override the keywords that a partial has bound.
        self._bound_keywords = set(getattr(function, "keywords", ()))
        for name, parameter in get_parameters(function).items():
            if parameter.kind is Parameter.VAR_POSITIONAL or name in self._bound_keywords:
                continue
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                self._positional_names.append(name)
            try:
                if parameter.kind is Parameter.VAR_KEYWORD:
                    self._add_keywords(function, parameter)
                    continue
                if _is_context_parameter(function, parameter, context_type):
                    self.context_parameter = name
                else:
                    hint = _resolve_alias(resolve_annotation(function, parameter))
                    self._add_parameter(name, hint, parameter.default)
            except (NameError, TypeError, RuntimeError) as error:
                raise UsageError(
                    f"Parameter '{name}' of tool '{getattr(function, '__name__', function)}' has "
                    f"no JSON form: {str(error).splitlines()[0]}\nUse a type that is made of "
                    "JSON values and defined when the agent is, or pass the object in `deps`."
                ) from error
        self.schema = normalize_schema(self.schema | {"$defs": self._definitions})

    def _add_keywords(self, function: Callable[..., Any], parameter: Parameter) -> None:
        """Add `**kwargs`: the keys of an unpacked TypedDict, or any keyword with one value type."""
        self._extra_type = TypeSchema(Any)
        try:
            hint = resolve_annotation(function, parameter)
        except NameError:
            if "Unpack[" in str(parameter.annotation):
                raise
            return
        if get_origin(hint) is not Unpack:
            # Values of a type with no JSON form are passed unconverted.
            with suppress(NameError, TypeError, RuntimeError):
                self._extra_type = TypeSchema(hint)
            root = self._extra_type.document.root
            if schema := embed_schema(root, self._definitions, parameter.name):
                self.schema["additionalProperties"] = schema
            return
        self._extra_type = None
        for name, key_hint, is_required in _iterate_typed_dict_keys(
            _resolve_alias(*get_args(hint))
        ):
            if name not in self._bound_keywords:
                self._add_parameter(name, _resolve_alias(key_hint), Parameter.empty, is_required)

    def _add_parameter(self, name: str, hint: Any, default: Any, is_required: bool = True) -> None:
        """`is_required` is False for a parameter that has no default, and may still be omitted."""
        constraints = []
        description = self._descriptions.get(name)
        if get_origin(hint) is Annotated:
            hint, *extras = get_args(hint)
            description = next((note for note in extras if isinstance(note, str)), description)
            constraints = [extra for extra in extras if not isinstance(extra, str)]
        if hasattr(default, "default_factory"):  # pydantic's Field(...)
            constraints.append(default)
            if not default.is_required():
                self._default_factories[name] = lambda: constraints[-1].get_default(
                    call_default_factory=True
                )
            default = Parameter.empty if default.is_required() else self._default_factories[name]()
        if default is None:
            hint = hint | None
        self._types[name] = TypeSchema(Annotated[hint, *constraints] if constraints else hint)
        schema = embed_schema(self._types[name].document.root, self._definitions, name)
        self.schema["properties"][name] = schema
        if description:
            schema["description"] = " ".join(description.split())
        if not is_required:
            # This default is for approval rules only. The function does not receive the key.
            self.defaults[name] = None
            return
        if default is Parameter.empty:
            self.schema["required"].append(name)
            return
        self.defaults[name] = default
        with suppress(TypeError):
            schema["default"] = msgspec.json.decode(msgspec.json.encode(default))

    def convert_arguments(self, arguments: Json) -> Json:
        """Convert a model's arguments to Python values, or raise ValueError with every error."""
        values = {name: factory() for name, factory in self._default_factories.items()}
        errors = [f"{name}: missing" for name in self.schema["required"] if name not in arguments]
        for name, value in arguments.items():
            is_reserved = name == self.context_parameter or name in self._bound_keywords
            if type_schema := self._types.get(name, None if is_reserved else self._extra_type):
                try:
                    values[name] = type_schema.convert_value(value)
                except ValueError as error:
                    # For an optional parameter, null means that the argument is omitted.
                    if value is not None or name not in self.defaults:
                        errors.append(f"{name}: {error}")
            else:
                errors.append(f"{name}: no such parameter")
        if errors:
            raise ValueError("; ".join(errors))
        return values

    def split_arguments(self, values: Json) -> tuple[list[Any], Json]:
        """Split `values` into positional and keyword arguments."""
        arguments = self.defaults | values if self._positional_names else values
        keywords = {
            name: value for name, value in values.items() if name not in self._positional_names
        }
        return [arguments[name] for name in self._positional_names], keywords


class SchemaSignature:
    """Parameters given as a JSON Schema."""

    def __init__(
        self, name: str, schema: Json, function: Callable[..., Any], context_type: type
    ) -> None:
        if isinstance(schema, dict) and "$schema" not in schema:
            schema = upgrade_legacy_keywords(schema)
        self._validator = build_validator(name, schema)
        self.schema: Json = {"type": "object", "properties": {}} | normalize_schema(schema)
        self._coercer = Coercer(SchemaDocument(schema), parses_scalars=True)
        self.defaults: Json = {
            name: item.get("default") if isinstance(item, dict) else None
            for name, item in self.schema["properties"].items()
        }
        self.context_parameter = find_context_parameter(function, context_type)

    def convert_arguments(self, arguments: Json) -> Json:
        values: Json = self._coercer.coerce_value(arguments, self._coercer.document.root)
        errors = [
            f"{'.'.join(map(str, error.path))}: {error.message}".removeprefix(": ")
            for error in self._validator.iter_errors(values)
        ]
        if errors:
            raise ValueError("; ".join(errors[:10]))
        return values

    def split_arguments(self, values: Json) -> tuple[list[Any], Json]:
        return [], values
