"""Selection of the next action for the steps that a workflow's function awaits."""

from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, EvaluateApproval, RunGuardrail, ValidatedCall
from outlast.core.call_state import CallState
from outlast.core.errors import UsageError
from outlast.core.messages import Json, ToolCall
from outlast.core.tool import Tool
from outlast.core.tool_calls import MAX_CRASHES, build_tool_finished, request_user_decision
from outlast.core.workflow_state import Step, WorkflowState
from outlast.runtime.deadlines import add_expiry
from outlast.runtime.workflows.functions import FunctionCall, describe_error
from outlast.runtime.workflows.replay import Replay, StepRequest
from outlast.runtime.workflows.waits import WaitIndex
from outlast.system import clock

MAX_ACTIVE_STEPS = 256
"""Further steps are recorded, and start as these finish. A waiting step does not count."""

type StepAction = ValidatedCall | RunGuardrail | EvaluateApproval | e.Event


@dataclass(slots=True)
class StepBatch:
    """What one journal write records and starts."""

    events: list[e.Event] = field(default_factory=list)
    calls: list[ValidatedCall] = field(default_factory=list)
    checks: dict[str, RunGuardrail | EvaluateApproval] = field(default_factory=dict)
    """By `call_id`, the guardrail or approval rule to evaluate."""
    new_requests: dict[str, StepRequest] = field(default_factory=dict)
    """By `call_id`, the requests that `events` record."""
    free_slot_count: int = 0
    has_earlier_call: bool = False


class StepPlanner:
    """Keeps each open step either in the queue or in `waits`, so that no action scans them all."""

    def __init__(self, state: WorkflowState, replay: Replay, binding: AgentBinding) -> None:
        self.waits = WaitIndex(state, replay.awaited)
        self._state = state
        self._steps = state.steps
        self._replay = replay
        self._binding = binding
        self._max_active_steps = MAX_ACTIVE_STEPS
        self._queue: OrderedDict[str, StepRequest] = OrderedDict()
        """The recorded steps that are executing, or may be able to start."""
        self.due_child_ids: set[str] = set()
        """The steps whose waiting child run must be driven again."""
        for call_id in replay.awaited:
            self.enqueue_step(call_id)

    def handle_event(self, event: e.Event) -> None:
        if not isinstance(event, e.InputEvent):
            return
        match event:
            case e.CallApproved(always=True):
                for call_id in self._state.unfinished_calls:
                    if (
                        self._steps[call_id].scheduled.name
                        == self._steps[event.call_id].scheduled.name
                    ):
                        self.enqueue_step(call_id)
            case e.CallApproved() | e.CallDenied() | e.ChildWoke():
                self.enqueue_step(event.call_id)
            case e.SignalSent():
                self.waits.add_signal(event.name)

    def enqueue_step(self, call_id: str) -> None:
        if not (request := self._replay.awaited.get(call_id)):
            return
        step = self._steps[call_id]
        if request.target or step.finished:
            self._queue[call_id] = request
        else:  # a timer or a signal, which must not wait behind the queued calls
            self.waits.add_step(step)

    def select_batch(self, active_tasks: Collection[str]) -> StepBatch:
        replay = self._replay
        for request in replay.claimed_open:
            assert request.step
            self.enqueue_step(request.step.id)
        replay.claimed_open.clear()
        batch = StepBatch(free_slot_count=self._max_active_steps - len(active_tasks))
        if self._queue:
            self._add_recorded_steps(batch, active_tasks)
        for request in islice(replay.unrecorded, MAX_ACTIVE_STEPS):
            call = CallState(ToolCall(request.name, request.arguments), is_tool_offered=False)
            batch.events.append(_build_scheduled_event(request, call.id, self._get_tool(request)))
            batch.new_requests[call.id] = request
            if request.target:
                self._add_call(batch, request, call)
        return batch

    def record_batch(self, batch: StepBatch) -> None:
        """Track the new steps of `batch`, which has been journaled."""
        for call_id, request in batch.new_requests.items():
            self._replay.attach_step(request, self._steps[call_id])
            self.enqueue_step(call_id)

    def _add_recorded_steps(self, batch: StepBatch, active_tasks: Collection[str]) -> None:
        removed_ids = []
        for call_id, request in self._queue.items():
            step = self._steps[call_id]
            if call_id not in self._replay.awaited or (step.finished and not step.is_cancelled):
                removed_ids.append(call_id)
            elif call_id in active_tasks:
                _reserve_order(batch, self._get_tool(request))
            elif step.opened_seq < self._replay.blocking_seq:
                continue  # a result that has yet to be delivered may cancel it
            elif step.is_cancelled:
                batch.events.append(e.StepReopened(call_id))
            elif self._is_waiting(step):
                self.waits.add_step(step)
                removed_ids.append(call_id)
            elif batch.free_slot_count <= 0:
                break
            else:
                self._add_call(batch, request, step.call)
        for call_id in removed_ids:
            del self._queue[call_id]

    def _is_waiting(self, step: Step) -> bool:
        if step.call.pending or step.call.child_wait:
            return step.id not in self.due_child_ids
        return step.scheduled.kind in ("timer", "signal")

    def _add_call(self, batch: StepBatch, request: StepRequest, call: CallState) -> None:
        action = self._select_call_action(request, call)
        if isinstance(action, e.Event):
            batch.events.append(action)
        elif batch.free_slot_count > 0 and _reserve_order(batch, self._get_tool(request)):
            batch.free_slot_count -= 1
            if isinstance(action, ValidatedCall):
                batch.calls.append(action)
            else:
                batch.checks[call.id] = action

    def _get_tool(self, request: StepRequest) -> Tool | None:
        """Return the tool whose options apply to the step."""
        return request.target.function.tool if isinstance(request.target, FunctionCall) else None

    def _select_call_action(self, request: StepRequest, call: CallState) -> StepAction:
        target = request.target
        if not isinstance(target, FunctionCall):
            return ValidatedCall(call, target, {})
        if isinstance(call.decision, e.CallDenied):
            return _build_denial(call, call.decision)
        if needs_crash_decision(call, target):
            return request_user_decision(self._state, call, "in_doubt")
        arguments = {
            "is_last_attempt": call.failures >= target.retries,
            "edited_arguments": call.edited_arguments,
        }
        validated_call = ValidatedCall(call, target, arguments)
        approval = target.function.tool.approval
        is_decided = call.attempts or call.decision
        if not approval or is_decided or request.name in self._state.auto_approved_tools:
            return validated_call
        if callable(approval) and call.id not in self._binding.approval_required:
            return EvaluateApproval(validated_call)
        if not self._binding.approval_required.get(call.id, True):
            return validated_call
        rule_error = self._binding.rule_errors.get(call.id, "")
        event = request_user_decision(self._state, call, "approval", rule_error)
        return add_expiry(event, target.function.tool)


def needs_crash_decision(call: CallState, tool: Tool) -> bool:
    """Return True if a step that has no active task is in doubt, and must wait for a person."""
    may_retry = tool.on_crash == "retry" and call.crashes < MAX_CRASHES
    # If it is running, its task was cancelled externally.
    return (call.in_doubt or call.running) and not may_retry


def _reserve_order(batch: StepBatch, tool: Tool | None) -> bool:
    """Return False if an `in_order` step must wait. No step after such a step starts."""
    is_exclusive = tool is not None and tool.in_order
    may_start = not (is_exclusive and batch.has_earlier_call)
    batch.has_earlier_call = True
    if is_exclusive:
        batch.free_slot_count = 0
    return may_start


def _get_parameters(tool: Tool | None) -> Json | None:
    """Return the schema against which an approver's arguments are validated, if there is one."""
    if tool and tool.approval:
        with suppress(UsageError):
            return tool.signature.schema
    return None


def _build_scheduled_event(
    request: StepRequest, call_id: str, tool: Tool | None
) -> e.StepScheduled:
    seconds = request.duration_seconds
    now = clock.get_time()
    return e.StepScheduled(
        call_id,
        request.kind,
        request.name,
        request.arguments,
        request.positional_count,
        request.occurrence,
        request.key,
        None if seconds is None else now + seconds,
        request.maps,
        request.handled_call_ids,
        _get_parameters(tool),
        at=0.0 if seconds is None else now,
    )


def _build_denial(call: CallState, denial: e.CallDenied) -> e.ToolFinished:
    if denial.expired:
        message = "nobody approved it in time, so it was denied"
    elif call.in_doubt:
        message = f"it was interrupted, and {denial.by} chose not to run it again"
    else:
        message = f"it was denied by {denial.by}"
    message += f": {denial.reason}" if denial.reason else ""
    event = build_tool_finished(call, f"Error: {message}", "unknown" if call.in_doubt else "denied")
    return replace(event, details=describe_error("CallDenied", message))
