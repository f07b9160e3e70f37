"""`Program`: the workflow that turns the calls of a model's Python into steps."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.messages import Json, Outcome
from outlast.core.tool import Tool
from outlast.core.workflow import WorkflowSpec
from outlast.core.workflow_state import WorkflowState
from outlast.runtime.programs.interpreter import CallBatch, Interpreter, LimitExceededError, Pause
from outlast.runtime.programs.limits import ProgramLimits
from outlast.runtime.programs.names import assign_identifiers, name_parameters
from outlast.runtime.programs.output import ProgramOutput
from outlast.runtime.programs.values import decode_result, get_return_type
from outlast.runtime.run_session import RunSession
from outlast.runtime.workflows.replay import Replay, StepRequest

_INTERRUPT_GRACE_SECONDS = 1.0
_EXCEPTION_CLASSES: dict[Outcome, type[Exception]] = {
    "denied": PermissionError,
    "invalid": ValueError,
    "timeout": TimeoutError,
}


class ProgramContext(NamedTuple):
    replay: Replay
    session: RunSession


@dataclass(frozen=True, eq=False, kw_only=True)
class Program(WorkflowSpec[Any]):
    """Its input is the code. Its guardrails and middleware are those of the agent that wrote it."""

    functions: Mapping[str, Tool] = field(default_factory=dict)
    """By name, all the tools of the `code_mode`."""
    disabled_names: frozenset[str] = frozenset()
    limits: ProgramLimits = field(default_factory=ProgramLimits)

    @property
    def enabled_functions(self) -> dict[str, Tool]:
        disabled_names = self.disabled_names
        return {name: item for name, item in self.functions.items() if name not in disabled_names}

    def encode_input(self, value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    async def execute(self, context: ProgramContext, input_text: str) -> str:
        output = await _Execution(self, context).run(json.loads(input_text))
        return msgspec.json.encode(output).decode()

    def decode_output(self, text: str) -> Any:
        return json.loads(text)


class _Execution:
    """Gives the interpreter one result at a time, in the order of the replay."""

    def __init__(self, program: Program, context: ProgramContext) -> None:
        self._program = program
        self._replay, self._session = context
        state = self._session.log.state
        assert isinstance(state, WorkflowState)
        # A disabled tool has a function too, so that the journal records the refusal of its call.
        # A recorded call is replayed even if its tool has since been removed.
        steps = (step.scheduled for step in state.steps.values())
        recorded_names = {step.name for step in steps if step.kind == "function"}
        identifiers = assign_identifiers([*program.functions, *sorted(recorded_names)])
        self._tool_names = {identifier: name for name, identifier in identifiers.items()}
        self._step_count = 0
        self._sleep_seconds = 0.0
        self._batch_futures: list[asyncio.Future[e.ToolFinished]] = []
        self._returns_text = cache(partial(_returns_text, program.functions))

    async def run(self, code: str) -> ProgramOutput:
        seed = self._session.log.state.started.seed
        interpreter = Interpreter(code, seed, self._program.limits, self)
        self._session.resources.push_async_callback(interpreter.close)
        run_on_host = self._replay.scheduler.run_on_host
        results: dict[int, asyncio.Future[e.ToolFinished] | asyncio.Task[Json]] = {}
        finished_ids: asyncio.Queue[int] = asyncio.Queue()

        def report_result(call_id: int, future: object) -> None:
            finished_ids.put_nowait(call_id)

        status = await run_on_host(partial(interpreter.start, list(self._tool_names)))
        while isinstance(status, Pause):
            for call_id, request in status.requests.items():
                results[call_id] = self._submit_request(request)
                if call_id != status.blocking_id:
                    results[call_id].add_done_callback(partial(report_result, call_id))
            call_id = await finished_ids.get() if status.blocking_id is None else status.blocking_id
            outcome = await results.pop(call_id)
            result = outcome if isinstance(outcome, dict) else self._convert_result(outcome)
            status = await run_on_host(partial(interpreter.resume, call_id, result))
        has_open_calls = bool(results) or not all(item.done() for item in self._batch_futures)
        return replace(status, has_open_calls=status.has_open_calls or has_open_calls)

    def _submit_request(
        self, request: StepRequest | CallBatch
    ) -> asyncio.Future[e.ToolFinished] | asyncio.Task[Json]:
        if isinstance(request, StepRequest):
            return self._replay.submit(request)
        futures = list(map(self._replay.submit, request.requests))
        self._batch_futures += futures
        return asyncio.create_task(self._gather_results(futures, request.return_exceptions))

    async def _gather_results(
        self, futures: list[asyncio.Future[e.ToolFinished]], return_exceptions: bool
    ) -> Json:
        """Return what `asyncio.gather` would. After an exception, the other calls continue."""
        values = {}
        async for future in asyncio.as_completed(futures):
            result = self._convert_result(future.result())
            if "exception" in result and not return_exceptions:
                return result
            (values[future],) = result.values()
        return {"return_value": [values[future] for future in futures]}

    def _convert_result(self, event: e.ToolFinished) -> Json:
        if event.outcome == "ok":
            return {"return_value": decode_result(event, self._returns_text(event.name))}
        exception_class = _EXCEPTION_CLASSES.get(event.outcome, RuntimeError)
        message = f"{event.name}: {event.output.removeprefix('Error: ')}"
        return {"exception": exception_class(message)}

    def get_time(self) -> float:
        return self._replay.scheduler.time

    def create_calls(self, calls: Iterable[tuple[str, list[Any], Json]]) -> list[StepRequest]:
        requests = [self._create_call(*call) for call in calls]
        self._count_steps(len(requests))
        return requests

    def _create_call(self, identifier: str, args: list[Any], kwargs: Json) -> StepRequest:
        if (name := self._tool_names.get(identifier)) is None:
            raise TypeError(f"there is no function {identifier!r}")
        tool = self._program.functions.get(name)
        identifiers = name_parameters(tool) if tool else {}
        if tool and len(args) > len(identifiers):
            raise TypeError(
                f"{identifier}() takes {len(identifiers)} positional arguments, got {len(args)}"
            )
        arguments = dict(zip(identifiers or map(str, range(len(args))), args, strict=False))
        parameter_names = {value: key for key, value in identifiers.items()}
        for keyword, value in kwargs.items():
            if (parameter_name := parameter_names.get(keyword, keyword)) in arguments:
                raise TypeError(f"{identifier}() got multiple values for {keyword!r}")
            arguments[parameter_name] = value
        return StepRequest("function", name, arguments, len(args), target=self._program)

    def create_timer(self, seconds: float) -> StepRequest:
        self._sleep_seconds += seconds
        if self._sleep_seconds > (limit := self._program.limits.max_sleep_seconds):
            raise LimitExceededError(f"A program may sleep for at most {limit:g} seconds in all.")
        self._count_steps(1)
        arguments = {"seconds": seconds}
        return StepRequest("timer", "asyncio.sleep", arguments, 1, duration_seconds=seconds)

    async def wait_if_stopping(self) -> None:
        # Ctrl-C also kills the interpreter, and that program must resume instead of failing.
        await asyncio.sleep(_INTERRUPT_GRACE_SECONDS)
        if self._session.engine.is_draining:
            await asyncio.Event().wait()

    def _count_steps(self, count: int) -> None:
        self._step_count += count
        if self._step_count > (limit := self._program.limits.max_calls):
            raise LimitExceededError(
                f"A program may make at most {limit:,} calls, including sleeps. Divide the work."
            )


def _returns_text(functions: Mapping[str, Tool], name: str) -> bool:
    return name in functions and get_return_type(functions[name]) is str
