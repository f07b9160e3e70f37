"""The results of a program's calls, as text and as data.

Middleware sees the text that a model would get, and the program gets what it leaves of that text.
"""

import dataclasses
import inspect
import json
from contextlib import suppress
from enum import Enum
from typing import Any

from msgspec import UNSET

from outlast.core.builtin_tools import SubAgent
from outlast.core.events import ToolFinished
from outlast.core.tool import Tool, ToolResult, coerce_to_tool_result
from outlast.core.tool_signature import resolve_annotation
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.workflows.values import get_signature


def encode_result(value: object) -> tuple[ToolResult, bool]:
    """Return a tool's return value as a result, and True if its text is not JSON for that value."""
    if isinstance(value, ToolResult):
        if value.data is UNSET or value.outcome != "ok":
            return value, True
        result, is_text = encode_result(value.data)
        return dataclasses.replace(value, text=result.text), is_text
    if isinstance(value, Enum):
        return encode_result(value.value)
    if value is None or isinstance(value, int | float):
        return ToolResult(json.dumps(value)), False
    result = coerce_to_tool_result(value)
    # A date or a decimal becomes a string, and a NumPy scalar a number.
    is_json = result.text.startswith(("{", "[")) or hasattr(value, "dtype")
    return result, isinstance(value, str | bytes | bytearray) or not is_json


def decode_result(event: ToolFinished, returns_text: bool) -> Any:
    """Return the value of a successful call, whose text middleware may have written."""
    if not (event.is_text or returns_text):
        with suppress(ValueError, RecursionError):
            return json.loads(event.output)
    return event.output


def get_return_type(tool: Tool) -> Any:
    """Return the annotated type of the tool's result, or Any."""
    function = tool.run
    if isinstance(tool, SubAgent):
        if not isinstance(tool.agent, WorkflowSpec):
            return tool.agent.output_type or str
        function = tool.agent.function
    annotation = get_signature(function).return_annotation
    parameter = inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
    with suppress(NameError, TypeError):  # the type may exist only for type checkers
        return resolve_annotation(function, parameter)
    return Any
