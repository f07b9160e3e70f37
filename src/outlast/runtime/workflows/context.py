"""`WorkflowContext`: the durable operations that a workflow's function awaits."""

import asyncio
import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from itertools import count
from typing import Any, overload

from outlast.core import events as e
from outlast.core.agent import AgentSpec
from outlast.core.errors import OutlastError, UsageError
from outlast.core.result import Result
from outlast.core.text import truncate_to_line
from outlast.core.tool import Tool
from outlast.core.workflow import WorkflowSpec
from outlast.journal import codec
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import RunSession
from outlast.runtime.validation import validate_id, validate_message
from outlast.runtime.workflows import values
from outlast.runtime.workflows.children import ChildCall
from outlast.runtime.workflows.errors import SignalTimeoutError, StepError, find_failed_call_ids
from outlast.runtime.workflows.functions import create_function_call
from outlast.runtime.workflows.replay import Replay, StepRequest
from outlast.system.event_loop import active_workflow
lazy from outlast.runtime.programs.program import ProgramContext

MAX_WORKFLOW_DEPTH = 50
MAX_DURATION = timedelta(days=36_500)

type Duration = timedelta | float

_map_items: ContextVar[tuple[e.MapItem, ...]] = ContextVar("map_items", default=())


class WorkflowContext[DepsT = Any]:
    """The first argument of a workflow's function. Each operation is a journaled step.

    A step's identity is its name, its arguments and its occurrence number, or its `key` alone.
    """

    def __init__(self, replay: Replay, log: RunLog, config: RunConfig) -> None:
        self.run_id = log.id
        self.deps: DepsT = config.active_deps
        """The caller's own objects. They are never journaled."""
        self.metadata: Mapping[str, Any] = log.info.metadata
        self._replay = replay
        self._depth = log.state.started.depth
        self._map_ids = count(1)

    @overload
    async def run_step[T](
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        key: str | None = None,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def run_step[T](
        self, function: Callable[..., T], /, *args: Any, key: str | None = None, **kwargs: Any
    ) -> T: ...
    async def run_step(
        self, function: Callable[..., Any], /, *args: Any, key: str | None = None, **kwargs: Any
    ) -> Any:
        """Call a function or a tool once, and return its journaled result as its return type.

        Raise StepError if it raised, timed out or was denied.
        """
        call = create_function_call(function, args, kwargs)
        name = call.function.name
        arguments = call.function.name_arguments(call.args, call.kwargs)
        arguments = values.convert_arguments(arguments, f"step '{name}'")
        call.prepare()
        request = StepRequest("function", name, arguments, len(call.args), key, call)
        result = await self._await_step(request)
        if result.outcome != "ok":
            raise _build_error(result) from call.error
        return _decode_value(
            result, result.output, call.function.codec, f"The result of step '{name}'"
        )

    async def run_agent[T](
        self, agent: AgentSpec[Any, T], prompt: str, key: str | None = None
    ) -> Result[T]:
        """Run `agent` as a child run. Raise StepError if that run fails or is cancelled."""
        if isinstance(agent, WorkflowSpec) or not isinstance(agent, AgentSpec):
            raise UsageError(
                f"run_agent takes an Agent, got {agent!r}. Use run_workflow for a workflow, and "
                "run_step for a function."
            )
        call = ChildCall(agent, validate_message(prompt, ()))
        return await self._run_child(
            StepRequest("agent", agent.name, {"prompt": prompt}, 1, key, call)
        )

    async def run_workflow[T](
        self, workflow: WorkflowSpec[T], input: Any = None, key: str | None = None
    ) -> Result[T]:
        """Run `workflow` as a child run. Raise StepError if that run fails or is cancelled."""
        if not isinstance(workflow, WorkflowSpec):
            raise UsageError(
                f"run_workflow takes a @workflow, got {workflow!r}. Use run_agent for an Agent, "
                "and run_step for a function."
            )
        if self._depth >= MAX_WORKFLOW_DEPTH:
            raise UsageError(
                f"Workflow '{workflow.name}' would be nested over {MAX_WORKFLOW_DEPTH} deep. "
                "Use a loop in place of the recursion."
            )
        call = ChildCall(workflow, workflow.encode_input(input))
        arguments = values.convert_arguments({"input": input}, f"workflow '{workflow.name}'")
        return await self._run_child(
            StepRequest("workflow", workflow.name, arguments, 1, key, call)
        )

    async def _run_child(self, request: StepRequest) -> Result:
        result = await self._await_step(request)
        if result.outcome != "ok":
            raise _build_error(result) from request.target.error
        assert request.step
        child_call: ChildCall = request.target
        return child_call.build_result(request.step, result)

    async def map[ItemT, T](
        self,
        function: Callable[[ItemT], Awaitable[T]],
        items: Iterable[ItemT],
        max_concurrency: int | None = None,
    ) -> list[T]:
        """Await `function(item)` for each item concurrently, and return the results in order.

        The first exception cancels the remaining items, and is raised.
        """
        if max_concurrency is not None and not (
            isinstance(max_concurrency, int) and max_concurrency > 0
        ):
            raise UsageError(
                f"max_concurrency must be an int > 0 or None, got {max_concurrency!r}."
            )
        if isinstance(function, Tool | AgentSpec) or not callable(function):
            raise UsageError(_format_map_error(function))
        inputs = list(items)
        results: list[Any] = [None] * len(inputs)
        remaining = enumerate(inputs)
        map_id, enclosing_items = next(self._map_ids), _map_items.get()

        async def process_items() -> None:
            for index, item in remaining:
                _map_items.set((*enclosing_items, e.MapItem(map_id, index, len(inputs))))
                awaitable = function(item)
                if not inspect.isawaitable(awaitable):
                    raise UsageError(_format_map_error(function))
                results[index] = await awaitable

        worker_count = min(max_concurrency or len(inputs), len(inputs))
        workers = [asyncio.create_task(process_items()) for _ in range(worker_count)]
        try:
            await asyncio.gather(*workers)
        except BaseException:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
            raise
        return results

    async def sleep(self, duration: Duration) -> None:
        """Wait for a `timedelta`, or a number of seconds. A waiting run holds no task or lock."""
        seconds = _convert_duration(duration, "duration")
        request = StepRequest("timer", "sleep", {"seconds": seconds}, 1, duration_seconds=seconds)
        await self._await_step(request)

    async def wait_for_signal(self, name: str, timeout: Duration | None = None) -> Any:
        """Return the value of the next signal called `name`, or raise TimeoutError."""
        seconds = None if timeout is None else _convert_duration(timeout, "timeout")
        request = StepRequest("signal", validate_id("name", name), {}, duration_seconds=seconds)
        result = await self._await_step(request)
        if result.outcome == "timeout":
            error = SignalTimeoutError(f"Signal {name!r} did not arrive within its timeout.")
            error.call_id = result.call_id
            raise error
        assert request.step and request.step.signal
        signal = request.step.signal
        return _decode_value(signal, signal.value, values.JSON_CODEC, f"Signal {name!r}")

    async def _await_step(self, request: StepRequest) -> e.ToolFinished:
        if active_workflow.get() is not self._replay.scheduler:
            raise UsageError(
                f"Step '{request.name}' was requested outside its workflow's function. A step "
                "cannot use the WorkflowContext: pass the context to an ordinary async function, "
                "or use run_workflow."
            )
        if request.key is not None and not (isinstance(request.key, str) and request.key):
            raise UsageError(
                f"The key of step '{request.name}' must be a non-empty str, got {request.key!r}."
            )
        request.maps = _map_items.get()
        if error := sys.exception():
            request.handled_call_ids = find_failed_call_ids(error, self._replay.last_timeout_id)
        future = self._replay.submit(request)
        self._replay.deliver_if_next(request)
        try:
            return await future
        except asyncio.CancelledError:
            self._replay.abandon(request)
            raise


def start_function(replay: Replay, session: RunSession) -> asyncio.Task[str]:
    """Start an execution of the function of the session's workflow or program."""
    definition, started = session.config.agent, session.log.state.started
    assert isinstance(definition, WorkflowSpec)
    context: object = (
        ProgramContext(replay, session)
        if started.is_program
        else WorkflowContext(replay, session.log, session.config)
    )
    return replay.start_function(definition.execute(context, started.prompt))


def _build_error(result: e.ToolFinished) -> StepError:
    if result.outcome == "timeout":
        type_name, message = "TimeoutError", "it exceeded its timeout"
    else:
        details = result.details or {}
        type_name, message = details.get("type_name", "Exception"), details.get("message", "")
    return StepError(result.name, type_name, message, result.outcome, result.call_id)


def _decode_value(event: e.Event, text: str, value_codec: values.ValueCodec, subject: str) -> Any:
    if event.redacted:
        raise OutlastError(
            f"{subject} lost a secret when the run was exported, so it can't be replayed. "
            "Resume the run in its original journal."
        )
    return value_codec.decode(text, subject)


def _convert_duration(duration: Duration, parameter_name: str) -> float:
    """Return `duration` in seconds. A negative one, such as a deadline in the past, is 0."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(seconds, int | float) and not math.isnan(seconds)
    if not is_number or seconds > MAX_DURATION.total_seconds():
        raise UsageError(
            f"{parameter_name} must be a timedelta or a number of seconds, of at most "
            f"{MAX_DURATION.days:,} days; got {truncate_to_line(repr(duration))}."
        )
    return max(float(seconds), 0.0)


def _format_map_error(function: object) -> str:
    return (
        "map takes a function that awaits the context's operations, as in "
        "context.map(lambda item: context.run_step(function, item), items); "
        f"got {truncate_to_line(codec.sanitize_value(repr(function)))}."
    )
