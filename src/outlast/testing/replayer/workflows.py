"""Replaying a workflow: today's function claims the recorded steps, as it does on a resume.

No driver executes, so no step starts and no timer is awaited. A resume accepts added, removed and
reordered steps; here each of those is a `Difference`.
"""

import asyncio
import dataclasses
import json
from collections.abc import Collection, Sequence
from itertools import groupby

from outlast.core import events as e
from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.formatting import format_tool_call
from outlast.core.messages import Json, Usage
from outlast.core.tool import Tool
from outlast.core.workflow import mask_secrets
from outlast.core.workflow_state import Step, WorkflowState
from outlast.journal.codec import sanitize_value
from outlast.runtime.dependencies import load_deps
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.subagent import ChildDriver, build_child_start, create_child_config
from outlast.runtime.executors.tool import FunctionToolExecutor, ToolExecutor
from outlast.runtime.workflows.children import ChildCall
from outlast.runtime.workflows.context import start_function
from outlast.runtime.workflows.functions import FunctionCall
from outlast.runtime.workflows.replay import Replay, StepRequest
from outlast.system import threads
from outlast.system.error_formatting import format_error
from outlast.testing.replayer.diff import Difference, MissingRunDifference, diff_events, format_diff
from outlast.testing.replayer.session import ReplaySession

_MAX_CALL_LENGTH = 100_000


@dataclasses.dataclass(frozen=True, slots=True)
class StepStart:
    """The run's state when a step first started, which determines the budget of its child runs."""

    usage: Usage
    running_count: int


class _ObservedReplay(Replay):
    """Retains each call, and finds the first one that has overtaken a recorded step."""

    def __init__(self, state: WorkflowState, started_at: float) -> None:
        super().__init__(state, started_at)
        self.requests: list[StepRequest] = []
        self.claimed: dict[Step, StepRequest] = {}
        self.first_reordering: tuple[Step, StepRequest] | None = None
        """A step that had finished before the call's step was scheduled, and that call."""
        self._steps = state.steps
        # A retry moves the failed step's result behind those of later steps.
        has_retry = any(step.is_superseded for step in state.steps.values())
        self._unchecked_results = [] if has_retry else state.results[::-1]

    def submit(self, request: StepRequest) -> asyncio.Future[e.ToolFinished]:
        self.requests.append(request)
        return super().submit(request)

    def attach_step(self, request: StepRequest, step: Step) -> None:
        super().attach_step(request, step)
        self.claimed[step] = request
        results = self._unchecked_results
        while results and results[-1].seq < step.scheduled.seq and not self.first_reordering:
            if (earlier_step := self._steps[results.pop().call_id]) not in self.claimed:
                self.first_reordering = earlier_step, request


class WorkflowReplayer:
    """Compares one recorded run with today's workflow, and replays its child runs."""

    def __init__(
        self,
        session: ReplaySession,
        events: Sequence[e.Event],
        live_tools: Collection[str],
        replay_child: ChildDriver,
    ) -> None:
        self._session = session
        assert isinstance(session.log.state, WorkflowState)
        self._state = session.log.state
        self._events = events
        self._live_tools = live_tools
        self._replay_child = replay_child
        config = session.config
        budget = config.budget.apply_limits(config.agent.max_tokens, config.agent.max_cost)
        self._binding = AgentBinding(config.agent, {}, 0, budget)

    async def replay_run(self) -> None:
        """Raise `Difference` at the first step that differs."""
        session, state = self._session, self._state
        definition = session.config.agent
        await session.advance(len(self._events))
        self._steps = list(state.steps.values())
        await load_deps(session.config, definition, session.log)
        replay = _ObservedReplay(state, state.started.at)
        task = start_function(replay, session)
        try:
            await _run_until_blocked(replay, task)
            self._compare_steps(replay, task)
            await self._compare_calls(replay.claimed)
            self._compare_outcome(task)
        finally:
            replay.close()
            await session.resources.aclose()

    def _compare_steps(self, replay: _ObservedReplay, task: asyncio.Task[str]) -> None:
        new_requests = [item for item in replay.requests if not (item.step or item.is_abandoned)]
        unclaimed = [
            step for step in self._steps if step not in replay.claimed and not step.is_superseded
        ]
        step: Step | None
        if replay.first_reordering:
            step, request = replay.first_reordering
            current = _format_call(request)
        elif new_requests and not task.done():
            request = new_requests[0]
            same_name = (item for item in unclaimed if item.scheduled.name == request.name)
            step = next(same_name, None) or next(iter(unclaimed), None)
            if not (step or self._has_outcome() or self._state.status == "waiting"):
                return  # the record ends before the run did
            current = _format_call(request)
            if step and current == _format_call(step.scheduled):
                message = f"{current} is another step today: its kind or its key has changed."
                raise self._build_difference(step, message)
        elif unclaimed:
            step, current = unclaimed[0], _format_current_outcome(task)
        else:
            return
        recorded = _format_call(step.scheduled) if step else self._format_recorded_outcome()
        message = format_diff("the step", recorded, current)
        raise self._build_difference(step, message) from _get_exception(task)

    async def _compare_calls(self, requests: dict[Step, StepRequest]) -> None:
        starts = _find_step_starts(self._events)
        approval_needs = _find_approval_needs(self._events)
        for step, request in requests.items():
            if request.target:
                start, was_approval_needed = starts.get(step.id), approval_needs.get(step.id)
                await self._compare_call(step, request.target, start, was_approval_needed)

    async def _compare_call(
        self, step: Step, target: object, start: StepStart | None, was_approval_needed: bool | None
    ) -> None:
        if isinstance(target, ChildCall) and start:
            await self._compare_child(step, target, start)
        elif isinstance(target, FunctionCall):
            if was_approval_needed is not None:
                await self._compare_approval(step, target, {}, was_approval_needed)
            if target.name in self._live_tools and start:
                edited_arguments = step.call.edited_arguments
                arguments = {"is_last_attempt": True, "edited_arguments": edited_arguments}
                await self._compare_result(step, target, arguments, start)

    async def _compare_child(self, step: Step, call: ChildCall, start: StepStart) -> None:
        budget = self._binding.budget.split_remaining(start.usage, start.running_count)
        session, child_id = self._session, step.call.child or ""
        config = create_child_config(session, call.agent, budget)
        start_event = build_child_start(self._state, call.agent, call.prompt)
        try:
            await self._replay_child(session, step.id, child_id, config, start_event)
        except MissingRunDifference:
            # The run may have been interrupted or cancelled before it created the child run.
            if step.finished and not step.is_cancelled:
                raise
        except Difference as difference:
            raise self._build_difference(step, str(difference)) from difference.__cause__

    async def _compare_approval(
        self, step: Step, tool: Tool, arguments: Json, was_needed: bool
    ) -> None:
        context = create_context(self._session, step.id)
        try:
            is_needed = bool(
                await threads.call_user_function(tool.needs_approval, arguments, context)
            )
        except Exception:  # a rule that raises leaves the decision to a person
            is_needed = True
        if is_needed != was_needed:
            text = _format_call(step.scheduled)
            texts = f"runs {text}", f"waits for approval of {text}"
            message = format_diff("the need for approval", texts[was_needed], texts[is_needed])
            raise self._build_difference(step, message)

    async def _compare_result(
        self, step: Step, tool: Tool, arguments: Json, start: StepStart
    ) -> None:
        if not (step.finished and step.finished.outcome in ("ok", "error")):
            return
        # Only the recorded step's last attempt is executed.
        call = dataclasses.replace(step.call, failures=tool.retries, is_tool_suspended=False)
        # `Context.run_agent` derives its budget from the run's usage.
        final_usage, self._state.usage = self._state.usage, start.usage
        events = await self._create_tool_executor().execute_call(
            ValidatedCall(call, tool, arguments), self._binding
        )
        self._state.usage = final_usage
        if message := diff_events(step.finished, events[-1]):
            raise self._build_difference(step, message)

    def _create_tool_executor(self) -> ToolExecutor:
        return FunctionToolExecutor(self._session, self._replay_child)

    def _compare_outcome(self, task: asyncio.Task[str]) -> None:
        if not (self._has_outcome() or self._state.status == "waiting"):
            return
        recorded, current = self._format_recorded_outcome(), _format_current_outcome(task)
        error = _get_exception(task)
        # Which errors a group collects depends on the timing of its tasks.
        is_failed_group = self._state.status == "failed" and isinstance(error, BaseExceptionGroup)
        if recorded != current and not is_failed_group:
            message = format_diff("the outcome", recorded, current)
            raise self._build_difference(None, message) from error

    def _has_outcome(self) -> bool:
        """Return True if the recorded function has returned or raised."""
        state = self._state
        preceding_event = self._events[state.status_seq - 2]
        return not state.is_active and isinstance(preceding_event, e.WorkflowEnded)

    def _format_recorded_outcome(self) -> str:
        state = self._state
        if state.status == "completed":
            return _format_output(state.output or "null")
        return f"raises {state.reason}" if state.status == "failed" else "waits"

    def _build_difference(self, step: Step | None, message: str) -> Difference:
        location = f"at step {self._steps.index(step) + 1}" if step else "after its last step"
        return Difference(f"workflow '{self._state.agent}' differs {location}: {message}")


async def _run_until_blocked(replay: Replay, task: asyncio.Task[str]) -> None:
    """Deliver every recorded result that the function claims."""
    while True:
        replay.advance()
        if task.done():
            return
        if replay.scheduler.host_tasks:
            await asyncio.wait(replay.scheduler.host_tasks)
        elif not replay.match_held_call():
            if not replay.blocking_seq:
                return
            replay.skip_unclaimed_results()


def _find_step_starts(events: Sequence[e.Event]) -> dict[str, StepStart]:
    state = WorkflowState("")
    starts: dict[str, StepStart] = {}
    # The events of one journal write have the same time.
    for _, written_events in groupby(events, key=lambda event: event.at):
        call_ids = []
        for event in written_events:
            state.apply(event)
            if isinstance(event, e.ToolStarted) and event.call_id not in starts:
                call_ids.append(event.call_id)
        if call_ids:
            running_count = sum(call.running for call in state.open_calls) or 1
            starts |= dict.fromkeys(call_ids, StepStart(state.usage, running_count))
    return starts


def _find_approval_needs(events: Sequence[e.Event]) -> dict[str, bool]:
    """Return by `call_id` whether a step needed approval, unless `always` had waived it."""
    needs: dict[str, bool] = {}
    names: dict[str, str] = {}
    waived_names = set()
    for event in events:
        match event:
            case e.StepScheduled():
                names[event.call_id] = event.name
            case e.CallApproved(always=True):
                waived_names.add(names[event.call_id])
            case e.ApprovalRequested():
                needs.setdefault(event.call_id, event.pending[0].reason == "approval")
            case e.ToolStarted() if event.name not in waived_names:
                needs.setdefault(event.call_id, False)
    return needs


def _get_exception(task: asyncio.Task[str]) -> BaseException | None:
    return task.exception() if task.done() and not task.cancelled() else None


def _format_current_outcome(task: asyncio.Task[str]) -> str:
    if not task.done():
        return "waits"
    if task.cancelled():
        return "raises CancelledError"
    error = task.exception()
    return f"raises {format_error(error)}" if error else _format_output(task.result())


def _format_output(text: str) -> str:
    value = json.loads(mask_secrets(text))
    return f"returns {json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)}"


def _format_call(call: StepRequest | e.StepScheduled) -> str:
    if call.kind == "signal":
        return f"wait_for_signal({call.name!r})"
    text = format_tool_call(call.name, sanitize_value(call.arguments), _MAX_CALL_LENGTH)
    return text if call.key is None else f"{text} with key={call.key!r}"
