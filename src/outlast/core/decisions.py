"""Validation of a user's decision against the pending call that it names."""

from collections.abc import Iterator
from typing import Any

from outlast.core import events as e
from outlast.core.call_state import CallState
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.messages import Json, ToolSpec
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context
from outlast.core.tool_signature import SchemaSignature
lazy from outlast.core.workflow_state import WorkflowState

Decision = e.CallApproved | e.CallDenied


def validate_decision(state: RunState, call: CallState, decision: Decision) -> None:
    """Raise UsageError unless `decision` is valid for the pending `call`. A denial always is."""
    if isinstance(decision, e.CallDenied):
        return
    is_question = call.pending[0].reason == "question"
    if is_question and decision.answer is None:
        raise UsageError.from_template(
            t"Call {call.id:call} is a question, so it cannot be approved. "
            t"Reply with `answer` or `send`, or decline it with `deny`."
        )
    if not is_question and decision.answer is not None:
        raise UsageError(
            f"Call {call.id} of tool '{call.tool_call.name}' waits for approval, so it cannot be "
            "answered. Use `approve` to execute it, or `deny` with a reason to refuse it."
        )
    if decision.arguments is not None:
        _validate_edit(state, call, decision.arguments)


def _validate_edit(state: RunState, call: CallState, arguments: Json) -> None:
    """Validate against the journaled schema, since the deciding process may not have the tool."""
    spec: ToolSpec | None
    if not isinstance(state, ConversationState):
        assert isinstance(state, WorkflowState)
        step = state.steps[call.id].scheduled
        if step.parameters is None:
            raise UsageError(
                f"The arguments of step '{step.name}' cannot be edited, since it is not a tool "
                "with `approval`. Approve it as it is, or deny it."
            )
        spec = ToolSpec(step.name, "", step.parameters)
    else:
        assert state.setup
        spec = next((tool for tool in state.setup.tools if tool.name == call.name), None)
    if spec is None:  # the tool was disabled while the call waited
        return
    try:
        values = SchemaSignature(spec.name, spec.parameters, dict, Context).convert_arguments(
            arguments
        )
        if paths := list(_find_dropped_keys(arguments, values, call.tool_call.arguments)):
            raise ValueError(
                f"{truncate_to_line(', '.join(paths), 200)} cannot be null "
                "(omit it to use its default)"
            )
        schema = spec.parameters
        if paths := list(_find_unknown_keys(values, call.tool_call.arguments, [schema], schema)):
            raise ValueError(
                f"unknown argument {truncate_to_line(', '.join(paths), 200)} "
                f"(the parameters are: {', '.join(schema.get('properties', ())) or 'none'})"
            )
    except ValueError as error:
        raise UsageError(f"Those arguments don't fit {spec.name}: {error}. Correct them.") from None


def _find_dropped_keys(value: Any, coerced: Any, original: Any, path: str = "") -> Iterator[str]:
    """Yield the path of each null that an edit adds and that coercion reads as "not given".

    That is correct for a model, but a user who clears a value does not expect its default.
    """
    if isinstance(value, list) and isinstance(coerced, list):
        value = dict(enumerate(value))
        coerced = dict(enumerate(coerced))
        original = dict(enumerate(original)) if isinstance(original, list) else {}
    if isinstance(value, dict) and isinstance(coerced, dict):
        original = original if isinstance(original, dict) else {}
        for key, item in value.items():
            if key in coerced:
                yield from _find_dropped_keys(
                    item, coerced[key], original.get(key), f"{path}{key}."
                )
            elif key not in original or original[key] is not None:
                yield f"'{path}{key}'"


def _find_unknown_keys(
    value: Any, original: Any, schemas: list[Any], root: Json, path: str = ""
) -> Iterator[str]:
    """Yield the path of each key in `value` that none of the alternative `schemas` declares.

    JSON Schema allows such keys by default, but a misspelled one would be dropped or would fail
    the call. Keys of `original`, the model's value, are allowed: the tool has accepted them.
    """
    options = [option for schema in schemas for option in _expand_schema(schema, root, set())]
    if isinstance(value, list):
        item_schemas = [option.get("items") for option in options]
        originals = dict(enumerate(original)) if isinstance(original, list) else {}
        for index, item in enumerate(value):
            yield from _find_unknown_keys(
                item, originals.get(index), item_schemas, root, f"{path}{index}."
            )
    elif isinstance(value, dict):
        original = original if isinstance(original, dict) else {}
        declared_properties = [
            option["properties"] for option in options if option.get("properties")
        ]
        extra_schemas = [option.get("additionalProperties") for option in options]
        is_untyped_object = bool(path) and not declared_properties
        is_open = is_untyped_object or any(map(_allows_undeclared_keys, options))
        for key, item in value.items():
            key_schemas = [
                properties[key] for properties in declared_properties if key in properties
            ]
            if key_schemas or is_open or key in original:
                yield from _find_unknown_keys(
                    item, original.get(key), key_schemas or extra_schemas, root, f"{path}{key}."
                )
            else:
                yield f"'{path}{key}'"


def _allows_undeclared_keys(schema: Json) -> bool:
    is_bare_object = schema.get("type") == "object" and "properties" not in schema
    allows_extra = schema.get("additionalProperties", is_bare_object) is not False
    return allows_extra or "patternProperties" in schema


def _expand_schema(schema: Any, root: Json, visited_references: set[str]) -> Iterator[Json]:
    """Yield `schema` and the subschemas that it combines or references in `root["$defs"]`."""
    if not isinstance(schema, dict):
        return
    yield schema
    subschemas = [item for key in ("anyOf", "oneOf", "allOf") for item in schema.get(key, ())]
    if (reference := schema.get("$ref")) and reference not in visited_references:
        visited_references.add(reference)
        subschemas.append(root.get("$defs", {}).get(reference.removeprefix("#/$defs/")))
    for subschema in subschemas:
        yield from _expand_schema(subschema, root, visited_references)
