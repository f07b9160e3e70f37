"""`@workflow`, and `Workflow`: a definition with methods that run it on the default runtime."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol, TypedDict, Unpack, overload

from outlast.core.builtin_tools import SubAgent
from outlast.core.errors import OutlastError, UsageError
from outlast.core.messages import Json
from outlast.core.result import Result
from outlast.core.tool import Context, Enabled, Tool
from outlast.core.tool_signature import Signature, get_docstring_summary
from outlast.core.workflow import WorkflowSpec
from outlast.runtime import default_runtime
from outlast.runtime.event_stream import OnEvent
from outlast.runtime.loader import register_loaded_agent
from outlast.runtime.run_start import StartOptions
from outlast.runtime.sync_api import run_blocking
from outlast.runtime.validation import MAX_PROMPT_LENGTH
from outlast.runtime.workflows import values
from outlast.runtime.workflows.context import WorkflowContext
from outlast.system.event_loop import block_on


class WorkflowOptions(TypedDict, total=False):
    name: str
    description: str
    max_cost: float | None
    max_tokens: int | None
    deps_factory: Callable[[Mapping[str, Any]], Any] | None


class Workflow[InputT = Any, OutputT = Any](WorkflowSpec[OutputT]):
    """The result of `@workflow`. It is accepted wherever an agent is."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[WorkflowOptions]) -> None:
        if unknown_names := options.keys() - WorkflowOptions.__optional_keys__:
            raise UsageError(
                f"A workflow has no option '{min(unknown_names)}'. See help(outlast.workflow)."
            )
        self.function = function
        self._signature = _validate_function(function)
        self._input_parameter = next(iter(list(self._signature.parameters.values())[1:]), None)
        defaults = {"name": function.__name__, "description": get_docstring_summary(function)}
        super().__init__(**defaults | options)  # type: ignore[arg-type]
        register_loaded_agent(self)

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    @cached_property
    def _input_codec(self) -> values.ValueCodec:
        assert self._input_parameter
        return values.create_codec(self.function, self._input_parameter.annotation)

    @cached_property
    def _output_codec(self) -> values.ValueCodec:
        return values.create_codec(self.function, self._signature.return_annotation)

    def encode_input(self, value: object) -> str:
        parameter = self._input_parameter
        if parameter is None:
            if value is None or (isinstance(value, str) and not value.strip()):
                return "null"
            raise UsageError(f"Workflow '{self.name}' takes no input. Omit it, or add a parameter.")
        if value is None and parameter.default is not parameter.empty:
            value = parameter.default
        subject = f"The input of workflow '{self.name}'"
        try:
            text = self._input_codec.encode(value, subject)
        except UsageError:
            # The command line and the server pass any input as text.
            if not isinstance(value, str):
                raise
            with suppress(ValueError):
                value = json.loads(value)
            text = self._input_codec.encode(value, subject)
        if len(text) > MAX_PROMPT_LENGTH:
            raise UsageError(
                f"{subject} has over {MAX_PROMPT_LENGTH:,} characters. Save it to a file that a "
                "step can read."
            )
        return text

    def is_same_input(self, first_text: str, second_text: str) -> bool:
        if first_text != second_text and self._input_parameter:
            with suppress(OutlastError, ValueError):  # the run has another kind of input
                first, second = map(self._decode_input, (first_text, second_text))
                return bool(first == second)
        return first_text == second_text

    def _decode_input(self, text: str) -> Any:
        return self._input_codec.decode(text, f"The input of workflow '{self.name}'")

    async def execute(self, context: Any, input_text: str) -> str:
        output_codec = self._output_codec
        arguments = [context]
        if self._input_parameter:
            arguments.append(self._decode_input(input_text))
        output = await self.function(*arguments)
        return output_codec.encode(output, f"The output of workflow '{self.name}'")

    def decode_output(self, text: str) -> Any:
        return self._output_codec.decode(text, f"The output of workflow '{self.name}'")

    def run(
        self,
        input: InputT | None = None,
        id: str | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
        **options: Unpack[StartOptions],
    ) -> Result[OutputT]:
        """Run on the default journal. With an `id`, calling this again continues that run."""
        runtime = block_on(default_runtime.acquire_runtime())
        try:
            return run_blocking(runtime, self, input, id, deps, on_event, options)
        finally:
            block_on(default_runtime.release_runtime(runtime))

    async def arun(
        self,
        input: InputT | None = None,
        id: str | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
        **options: Unpack[StartOptions],
    ) -> Result[OutputT]:
        """Run like `run`, but on the caller's event loop."""
        runtime = await default_runtime.acquire_runtime()
        try:
            return await runtime.run(self, input, id, deps, on_event, **options)
        finally:
            await default_runtime.release_runtime(runtime)

    def as_tool(self, *, enabled: Enabled = True) -> Tool:
        """Return a tool that runs this workflow as a child run. Its argument is the input."""
        workflow_tool = _WorkflowTool(self)
        workflow_tool.enabled = enabled
        return workflow_tool


class _WorkflowTool(SubAgent):
    agent: Workflow

    def __init__(self, definition: Workflow) -> None:
        super().__init__(definition)
        self.description = definition.description or f"Run the workflow {definition.name}."
        self.signature = Signature(partial(definition.function, None), Context)

    def build_prompt(self, arguments: Json) -> str:
        return self.agent.encode_input(next(iter(arguments.values()), None))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Start a separate run. Inside a run, the driver starts a child run instead."""
        return self.agent.run(*args, *kwargs.values()).output


def _validate_function(function: Callable[..., Any]) -> inspect.Signature:
    if inspect.iscoroutinefunction(function):
        signature = values.get_signature(function)
        parameters = signature.parameters.values()
        is_positional = all(item.kind <= item.POSITIONAL_OR_KEYWORD for item in parameters)
        if is_positional and len(parameters) in (1, 2):
            return signature
    raise UsageError(
        f"@workflow takes `async def f(context, input)`, where `input` is optional; got "
        f"{function!r}. For several inputs, use a dataclass."
    )


class _WorkflowDecorator(Protocol):
    @overload
    def __call__[InputT, OutputT](
        self, function: Callable[[WorkflowContext, InputT], Awaitable[OutputT]], /
    ) -> Workflow[InputT, OutputT]: ...
    @overload
    def __call__[OutputT](
        self, function: Callable[[WorkflowContext], Awaitable[OutputT]], /
    ) -> Workflow[None, OutputT]: ...


@overload
def workflow[InputT, OutputT](
    function: Callable[[WorkflowContext, InputT], Awaitable[OutputT]],
    /,
    **options: Unpack[WorkflowOptions],
) -> Workflow[InputT, OutputT]: ...
@overload
def workflow[OutputT](
    function: Callable[[WorkflowContext], Awaitable[OutputT]], /, **options: Unpack[WorkflowOptions]
) -> Workflow[None, OutputT]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> _WorkflowDecorator: ...
def workflow(
    function: Callable[..., Any] | None = None, /, **options: Unpack[WorkflowOptions]
) -> Any:
    """Create a workflow from `async def f(context, input)`, where `input` is optional.

    The function is executed again from its start whenever the run resumes, and each of its steps
    then returns its journaled result. It must do its I/O in steps.

    Args:
        name: Runs record it, and a resume must use the same. The default is the function's name.
        description: What an agent sees of `as_tool()`. The default is the docstring.
        max_cost: The limit on the total cost of its child runs, in US dollars.
        max_tokens: The limit on their total input and output tokens.
        deps_factory: A function of the run's metadata that returns `context.deps`.
    """
    return partial(Workflow, **options) if function is None else Workflow(function, **options)
