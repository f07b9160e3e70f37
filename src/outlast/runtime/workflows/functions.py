"""The functions that steps call: their names, parameters and return types, and their execution."""

import copy
import dis
import inspect
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from types import CodeType
from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.builtin_tools import Handoff, Question, SubAgent
from outlast.core.errors import ToolError, UsageError
from outlast.core.messages import Json, ToolSpec
from outlast.core.tool import Context, FunctionTool, Tool, ToolResult
from outlast.core.tool_signature import SchemaSignature, Signature, find_context_parameter
from outlast.runtime.executors.tool import MAX_OUTPUT_LENGTH, call_tool_function
from outlast.runtime.executors.user_errors import USER_CODE_ERRORS, reraise_if_cancelled
from outlast.runtime.workflows import values
from outlast.system import threads
from outlast.system.error_formatting import format_error

_IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class StepFunction:
    """What is known about a function or a tool before it is called."""

    def __init__(self, function: Any) -> None:
        if isinstance(function, AgentSpec | SubAgent | Handoff | Question):
            raise UsageError(
                f"run_step cannot execute {function.name!r}. Use context.run_agent for an agent, "
                "run_workflow for a workflow, and wait_for_signal for a person's answer."
            )
        if not callable(function):
            raise UsageError(
                f"run_step takes a function and then its arguments, as in run_step(fetch, url); "
                f"got {function!r}."
            )
        is_tool = isinstance(function, Tool)
        self.tool: Tool = function if is_tool else FunctionTool(function, timeout=None)
        self.name = self.tool.name or self.tool.spec.name
        if self.name == "<lambda>" and not is_tool:
            self.name = _format_lambda_name(inspect.unwrap(function).__code__)
        self.signature = values.get_signature(self.tool.run)
        self.context_parameter = find_context_parameter(self.tool.run, Context)
        return_type = function if isinstance(function, type) else self.signature.return_annotation
        self.codec = values.create_codec(self.tool.run, return_type, values.INFERRED_CLASSES)
        positional_names = [
            name
            for name, item in self.signature.parameters.items()
            if item.kind in _POSITIONAL_KINDS
        ]
        self.context_index = -1
        if self.context_parameter in positional_names:
            self.context_index = positional_names.index(self.context_parameter)
            del positional_names[self.context_index]
        self._positional_names = positional_names

    def name_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by parameter name. An item of `*args` is named by its index."""
        names = self._positional_names
        if len(args) > len(names):
            names = [*names, *map(str, range(len(names), len(args)))]
        named = dict(zip(names, args, strict=False))
        if not kwargs:
            return named
        if repeated_names := named.keys() & kwargs.keys():
            raise TypeError(f"{self.name}() got multiple values for {min(repeated_names)!r}")
        return named | kwargs


@lru_cache(maxsize=1024)
def _format_lambda_name(code: CodeType) -> str:
    """Add the first outer name that a lambda uses, so that lambdas do not exchange results."""
    instructions = dis.get_instructions(code)
    names = (item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    return f"<lambda>:{next(names, '')}".removesuffix(":")


_get_cached_function = lru_cache(maxsize=1024)(StepFunction)


def create_function_call(function: Any, args: Sequence[Any], kwargs: Json) -> FunctionCall:
    # The arguments that a partial has bound are part of the step's identity.
    while isinstance(function, partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    is_hashable = type(function).__hash__ is not None
    step_function = _get_cached_function(function) if is_hashable else StepFunction(function)
    return FunctionCall(step_function, args, kwargs)


def _copy_arguments(args: Sequence[Any], kwargs: Json) -> tuple[list[Any], Json]:
    is_immutable = _IMMUTABLE_TYPES.issuperset(map(type, (*args, *kwargs.values())))
    return ([*args], {**kwargs}) if is_immutable else copy.deepcopy(([*args], kwargs))


class FunctionCall(Tool):
    """A function with its arguments, as a tool that the shared executors can run."""

    returns_value = True

    def __init__(self, function: StepFunction, args: Sequence[Any], kwargs: Json) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.error: BaseException | None = None

    def __eq__(self, other: object) -> bool:
        """Each replay creates a new instance, which may continue a suspended execution."""
        return isinstance(other, FunctionCall) and self.function.tool.run == other.function.tool.run

    def prepare(self) -> None:
        """Take the tool's options, and copy the arguments, which the workflow may change later."""
        self.args, self.kwargs = _copy_arguments(self.args, self.kwargs)
        tool = self.function.tool
        self.name, self.timeout, self.retries = self.function.name, tool.timeout, tool.retries
        self.on_crash = "retry" if tool.on_crash == "retry" else "ask"
        takes_context = self.function.context_parameter or callable(tool.enabled)
        self.signature = _CONTEXT_SIGNATURE if takes_context else EMPTY_SIGNATURE

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {})

    def needs_approval(self, arguments: Json, context: Context) -> Any:
        named_arguments = self.function.name_arguments(self.args, self.kwargs)
        return self.function.tool.needs_approval(named_arguments, context)

    async def run(
        self, is_last_attempt: bool, edited_arguments: Json | None, context: Context | None = None
    ) -> ToolResult:
        """Return the encoded result or the error. Raise only an error that may be retried."""
        try:
            value = await self._call_function(edited_arguments, context)
        except USER_CODE_ERRORS as error:
            reraise_if_cancelled(error)
            if not is_last_attempt:
                raise
            return self._build_error_result(error)
        try:
            return ToolResult(self._encode_result(value))
        except UsageError as error:  # the function has had its effect, so it is not retried
            return self._build_error_result(error)

    async def _call_function(self, edited_arguments: Json | None, context: Context | None) -> Any:
        function, tool = self.function, self.function.tool
        is_enabled = tool.enabled
        if callable(is_enabled):
            is_enabled = await threads.call_user_function(is_enabled, context)
        if not is_enabled:
            raise PermissionError("the tool is not enabled for this run")
        if edited_arguments is not None:
            converted_arguments = tool.signature.convert_arguments(edited_arguments)
            args, kwargs = tool.signature.split_arguments(converted_arguments)
        else:
            args, kwargs = _copy_arguments(self.args, self.kwargs)
        if 0 <= function.context_index <= len(args):
            args.insert(function.context_index, context)
        elif function.context_parameter:
            kwargs[function.context_parameter] = context
        value = await call_tool_function(tool.run, args, kwargs)
        if isinstance(value, ToolResult) and value.outcome != "ok":
            raise ToolError(value.text)
        return value

    def _encode_result(self, value: object) -> str:
        subject = f"The result of step '{self.name}'"
        text = self.function.codec.encode(value, subject)
        if len(text) > MAX_OUTPUT_LENGTH:
            raise UsageError(
                f"{subject} has {len(text):,} characters, and the limit is {MAX_OUTPUT_LENGTH:,}. "
                "Write it to a file, and return the path."
            )
        return text

    def _build_error_result(self, error: BaseException) -> ToolResult:
        self.error = error
        details = describe_error(type(error).__name__, str(error))
        return ToolResult(f"Error: {format_error(error)}", details=details, outcome="error")


def _take_context(context: Context) -> None: ...


_CONTEXT_SIGNATURE: Signature | SchemaSignature = Signature(_take_context, Context)
EMPTY_SIGNATURE: Signature | SchemaSignature = Signature(lambda: None, Context)


def describe_error(type_name: str, message: str) -> Json:
    """Return the `details` of a step that failed, from which its `StepError` is built."""
    return {"type_name": type_name, "message": message}
