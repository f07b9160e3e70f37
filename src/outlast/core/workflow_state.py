"""The state of a workflow's run: its steps, their results in order, and its signals."""

import json
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from outlast.core import events as e
from outlast.core.call_state import CallState
from outlast.core.input_index import Snapshot
from outlast.core.messages import NO_USAGE, Reply, ToolCall, Usage
from outlast.core.run_state import RunState
from outlast.core.text import sanitize_for_storage
from outlast.core.workflow import mask_secrets


@dataclass(slots=True, eq=False)
class Step:
    id: str
    scheduled: e.StepScheduled
    call: CallState
    opened_seq: int
    """The `seq` of the event that scheduled or last reopened the step."""
    wake_at: float | None
    finished: e.ToolFinished | None = None
    signal: e.SignalSent | None = None
    """The signal that the step has consumed."""
    usage: Usage = NO_USAGE
    """The part of its child run's usage that the workflow's total includes."""
    is_reopened: bool = False
    """True from a `StepReopened` until the step's child run next waits or gets an input."""
    is_superseded: bool = False
    """True if a retry may bypass the step: it failed the run, or it handled that failure."""

    @property
    def is_cancelled(self) -> bool:
        return self.finished is not None and self.finished.outcome == "cancelled"


@dataclass(slots=True)
class WorkflowState(RunState):
    """Its `calls` are the steps that have no result."""

    steps: dict[str, Step] = field(default_factory=dict)
    results: list[e.ToolFinished] = field(default_factory=list)
    """In journal order, without cancellations. It retains the results that were reopened."""
    signals: dict[str, deque[e.SignalSent]] = field(default_factory=dict)
    """By name, the signals that no step has consumed."""
    output: str | None = None
    """The function's return value, as JSON text."""
    failed_call_ids: tuple[str, ...] = ()
    """The steps that the next driver must reopen."""
    session_count: int = 0
    """Incremented each time a driver takes ownership, or the run ends."""
    stop_verdict: e.Checked | None = None
    """For a program, the first verdict that stopped it."""

    def create_snapshot(self) -> Snapshot:
        return partial(super().create_snapshot(), steps=self.steps, output=self.output)

    def _apply_event(self, event: e.Event) -> None:
        match event:
            case e.StepScheduled():
                tool_call = ToolCall(event.name, event.arguments, call_id=event.call_id)
                call = CallState(tool_call, is_tool_offered=False)
                self.steps[event.call_id] = Step(
                    event.call_id, event, call, event.seq, event.wake_at
                )
                self.calls[event.call_id] = self.unfinished_calls[event.call_id] = call
            case e.ToolStarted():
                call = self.calls[event.call_id]
                call.pending, call.child_wait = [], None
                call.apply_event(event)
            case e.ToolFinished():
                self._finish_step(self.steps[event.call_id], event)
            case e.ChildWoke() | e.ChildWaiting():
                self.steps[event.call_id].is_reopened = False
                super()._apply_event(event)
            case e.StepReopened():
                self._reopen_step(self.steps[event.call_id], event)
            case e.Checked(action="stop"):
                self.stop_verdict = self.stop_verdict or event
                super()._apply_event(event)
            case e.SignalSent():
                self.signals.setdefault(event.name, deque()).append(event)
            case e.WorkflowEnded():
                self.output, self.failed_call_ids = event.output, event.failed_call_ids
                self._supersede_steps(set(event.failed_call_ids))
                self.answer = _build_answer(event.output) if event.output else None
            case e.RunResumed() | e.RunFinished():
                self.session_count += 1
                super()._apply_event(event)
            case _:
                super()._apply_event(event)

    def _interrupt_call(self, call: CallState) -> None:
        # The driver finds the child runs that no longer wait.
        if call.running or not call.child:
            super()._interrupt_call(call)

    def is_waiting_for_signal(self, name: str) -> bool:
        open_steps = (self.steps[call_id].scheduled for call_id in self.unfinished_calls)
        return any(step.kind == "signal" and step.name == name for step in open_steps)

    def _finish_step(self, step: Step, event: e.ToolFinished) -> None:
        call = step.call
        step.finished, call.child_wait = event, None
        if event.outcome == "cancelled":
            call.in_doubt |= call.running and not call.child
        else:
            self.results.append(event)
            call.is_tool_suspended = False
        self._finish_call(call, event)
        del self.calls[event.call_id]
        if event.usage:
            step.usage += event.usage
        if event.outcome == "ok":
            self.step += 1
            if step.scheduled.kind == "signal":
                step.signal = self.signals[step.scheduled.name].popleft()

    def _reopen_step(self, step: Step, event: e.StepReopened) -> None:
        call, scheduled = step.call, step.scheduled
        if scheduled.wake_at is not None and not step.is_cancelled:  # its timeout starts again
            step.wake_at = event.at + scheduled.wake_at - scheduled.at
        step.finished, step.opened_seq, step.is_reopened = None, event.seq, True
        call.failures = 0
        if isinstance(call.decision, e.CallDenied):
            call.decision = None
        self.calls[step.id] = self.unfinished_calls[step.id] = call
        self.failed_call_ids = tuple(item for item in self.failed_call_ids if item != step.id)

    def _supersede_steps(self, failed_ids: set[str]) -> None:
        for step in self.steps.values() if failed_ids else ():
            if step.id in failed_ids or failed_ids.intersection(step.scheduled.handled_call_ids):
                step.is_superseded = True

    def get_unreported_usage(self, call_id: str, child_usage: Usage) -> Usage:
        """Return what a step's child run has used since the step last finished."""
        reported = self.steps[call_id].usage
        return Usage(
            child_usage.input_tokens - reported.input_tokens,
            child_usage.output_tokens - reported.output_tokens,
            child_usage.cached_tokens - reported.cached_tokens,
            child_usage.cache_write_tokens - reported.cache_write_tokens,
            child_usage.reasoning_tokens - reported.reasoning_tokens,
            None if child_usage.cost is None else child_usage.cost - (reported.cost or 0),
        )


def _build_answer(output: str) -> Reply:
    """Return the output as the text that a terminal, or an agent that called the workflow, gets."""
    text = mask_secrets(output)
    return Reply(sanitize_for_storage(json.loads(text)) if text.startswith('"') else text)
