"""Calling a tool's `approval` function with the values that its parameters ask for."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from outlast.core.messages import Json
from outlast.core.tool_signature import find_context_parameter, get_parameters
lazy from outlast.core.tool import Context

_CONTEXT_NAMES = ("context", "ctx")


@dataclass(frozen=True, slots=True)
class ApprovalPreview:
    """A rule's result that requires approval, and shows the user what the call would do."""

    text: str
    """Plain text, which may end with a unified diff."""


def call_approval_rule(
    rule: Callable[..., Any], arguments: Json, declared_names: Container[str], context: Context
) -> Any:
    """Call `rule` with the `arguments` that it names, or with all of them as one dict.

    `declared_names` are the names of the tool's parameters.
    """
    parameters = get_parameters(rule)
    context_name = find_context_parameter(rule, Context) or _find_context_name(
        parameters, declared_names
    )
    others = {name: item for name, item in parameters.items() if name != context_name}
    if any(item.kind is Parameter.VAR_KEYWORD for item in others.values()):
        values = dict(arguments)
    elif len(others) == 1 and not others.keys() & arguments.keys():
        values = dict.fromkeys(others, arguments)
    else:
        values = {name: value for name, value in arguments.items() if name in others}
    if context_name:
        values[context_name] = context
    if len(parameters) == 1:
        (parameter,) = parameters.values()
        if parameter.kind not in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
            return rule(values[parameter.name])
    return rule(**values)


def _find_context_name(
    parameters: Mapping[str, Parameter], declared_names: Container[str]
) -> str | None:
    """Return the first of _CONTEXT_NAMES that is a parameter with no other type or value."""
    for name in _CONTEXT_NAMES:
        parameter = parameters.get(name)
        if parameter is None or name in declared_names:
            continue
        annotation = parameter.annotation
        # An annotation that is imported only for type checkers cannot be resolved.
        may_be_context = annotation in (Parameter.empty, Any) or "Context" in str(annotation)
        if may_be_context and (parameter.default is Parameter.empty or parameter.default is None):
            return name
    return None
