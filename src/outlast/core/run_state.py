"""The state that every kind of run has: its lifecycle, inputs, calls, children and usage."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.call_state import CallState
from outlast.core.child_runs import ChildRunIndex
from outlast.core.input_index import InputIndex, Snapshot
from outlast.core.messages import NO_USAGE, Reply, Usage
from outlast.core.run_info import get_status_after
from outlast.core.working_time import WorkingTime
lazy from outlast.core.conversation_state import ConversationState
lazy from outlast.core.workflow_state import WorkflowState

_CallEvent = (
    e.ToolFinished | e.AttemptFailed | e.ApprovalRequested | e.ChildWaiting | e.ChildRunStarted
    | e.CallRewritten | e.CallSuspended
)  # fmt: skip
"""The events that a call's task appends."""
_CallUpdate = (
    e.ToolStarted | e.AttemptFailed | e.ApprovalRequested | e.CallApproved | e.CallDenied
    | e.CallRewritten | e.CallSuspended | e.ChildWoke | e.ChildWaiting
)  # fmt: skip
"""The events that `CallState` applies."""


def get_state_class(first_event: e.Event) -> type[RunState]:
    """Return the state class for the kind of run that `first_event` starts."""
    is_workflow = isinstance(first_event, e.RunStarted) and first_event.is_workflow
    return WorkflowState if is_workflow else ConversationState


@dataclass(slots=True)
class RunState:
    """A fold of a run's events. Each kind of run extends `_apply_event` with its own events."""

    id: str
    seq: int = 0
    started: e.RunStarted = field(default_factory=lambda: e.RunStarted("", ""))
    status: e.Status = "queued"
    """As journaled. Only the run's lock distinguishes `running` from `interrupted`."""
    reason: str = ""
    status_seq: int = 0
    """The `seq` of the event that set `status`."""
    owner_seq: int = 0
    """The `seq` at which the current driver took ownership."""
    fencing_token: tuple[float, int] | None = None
    """The fencing token of the latest cluster worker that owned the run."""
    notes: dict[str, Any] = field(default_factory=dict)
    pending_termination: e.RunFinished | None = None
    """The event that must end the run once its tasks have stopped. Its `seq` is its cause's."""
    has_redactions: bool = False
    """True if a secret was redacted in this run. If not, the placeholder has no special meaning."""
    working_time: WorkingTime = field(default_factory=WorkingTime)

    inputs: InputIndex = field(default_factory=InputIndex)
    last_input_seq: int = 0
    """The `seq` of the latest message or decision, or of a verdict that replaced a message."""
    agent: str = ""
    """The name of the active agent, which a handoff changes."""
    calls: dict[str, CallState] = field(default_factory=dict)
    unfinished_calls: dict[str, CallState] = field(default_factory=dict)
    """The subset of `calls` that has no result."""
    auto_approved_tools: set[str] = field(default_factory=set)
    children: ChildRunIndex = field(default_factory=ChildRunIndex)
    last_wait: e.RunWaiting | None = None
    answer: Reply | None = None
    step: int = 0
    """The number of model replies, or of the workflow's steps that succeeded."""
    usage: Usage = NO_USAGE

    @classmethod
    def from_events(cls, id: str, events: Iterable[e.Event]) -> Self:
        state = cls(id)
        for event in events:
            state.apply(event)
        return state

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def verified(self) -> bool | None:
        """Whether a guardrail confirmed that the work ran without error."""
        return None

    @property
    def open_calls(self) -> list[CallState]:
        return list(self.unfinished_calls.values())

    @property
    def waitable_calls(self) -> list[CallState]:
        return self.open_calls

    @property
    def pending(self) -> list[e.Pending]:
        return [pending for call in self.waitable_calls for pending in call.pending]

    @property
    def open_children(self) -> dict[str, str]:
        """By the id of each child run that the run depends on, the id of the call that owns it."""
        return {call.child: call.id for call in self.open_calls if call.child} | self.children.open

    @property
    def current_wait(self) -> e.RunWaiting | None:
        return self.last_wait if self.status == "waiting" else None

    def accepts_event(self, event: e.Event) -> bool:
        """Return False if `event` is stale: its call has a result, or the run is inactive."""
        if isinstance(event, _CallEvent) and event.call_id:
            return event.call_id in self.unfinished_calls
        if isinstance(event, e.ChildRunFinished):
            return self.children.is_unfinished(event.child)
        return self.is_active or isinstance(event, e.Noted)

    def repeat_wait_events(self) -> list[e.Event]:
        """Return the events that tell the sender of a new message what the run waits for."""
        events: list[e.Event] = [
            e.ApprovalRequested(call.id, call.pending, repeated=True)
            for call in self.waitable_calls
            if call.pending
        ]
        if self.status == "waiting" and self.last_wait:
            events.append(replace(self.last_wait, at=0.0))
        return events

    def get_unreported_usage(self, call_id: str, child_usage: Usage) -> Usage:
        """Return the part of the usage of a call's child run that `usage` does not include."""
        return child_usage

    def create_snapshot(self) -> Snapshot:
        """Capture only the fields of an idle state that describe its result."""
        return partial(
            type(self),
            self.id,
            seq=self.status_seq,
            started=self.started,
            status=self.status,
            reason=self.reason,
            agent=self.agent,
            notes=self.notes,
            working_time=copy(self.working_time),
            unfinished_calls={call.id: copy(call) for call in self.open_calls if call.pending},
            answer=self.answer,
            step=self.step,
            usage=self.usage,
        )

    def apply(self, event: e.Event) -> None:
        """Update the state with the run's next event."""
        if isinstance(event, e.InputEvent):
            # The copied inputs were sent to the source run, not to the fork.
            if isinstance(event, e.RunForked):
                self.inputs = InputIndex()
            self.inputs.add_input(event, self.status, self.create_snapshot)
            self.last_input_seq = event.seq
        self.seq = event.seq
        self.has_redactions |= event.redacted
        self.working_time.apply_event(event)
        self._apply_event(event)

    def _apply_event(self, event: e.Event) -> None:
        """Apply an event that every kind of run has, other than `ToolFinished`."""
        if status := get_status_after(event):
            self.status, self.reason, self.status_seq = status, "", event.seq
        elif isinstance(event, _CallUpdate):
            self._update_call(event)
            return
        match event:
            case e.RunStarted():
                self.started, self.owner_seq, self.agent = event, event.seq, event.agent
            case e.RunResumed():
                self.owner_seq, self.fencing_token = event.seq, event.ticket or self.fencing_token
                for call in self.open_calls:
                    self._interrupt_call(call)
            case e.RunFinished():
                self.reason = event.reason
                self.pending_termination = None
            case e.RunForked():
                self.pending_termination = self.fencing_token = None
                self.usage = NO_USAGE
                self.children = ChildRunIndex()
                self.auto_approved_tools.clear()
            case e.RunWaiting():
                self.last_wait = event
            case e.CancelRequested():
                self.pending_termination = e.RunFinished("cancelled", seq=event.seq)
            case e.Checked():
                self._apply_verdict(event)
            case e.Noted():
                self.notes[event.key] = event.value
            case e.ChildRunStarted():
                self.children.open[event.child] = event.call_id
                self._get_call(event.call_id).is_child_resumable = False
            case e.ChildRunFinished():
                self.children.finish_child(event.child)
                self.usage += event.usage

    def _get_call(self, call_id: str) -> CallState:
        return self.calls[call_id]

    def _update_call(self, event: _CallUpdate) -> None:
        if isinstance(event, e.ApprovalRequested) and event.repeated:
            return
        call = self._get_call(event.call_id)
        call.apply_event(event)
        if isinstance(event, e.CallApproved) and event.always:
            self._auto_approve_tool(call.name, event)
        elif isinstance(event, e.ChildWoke) and event.approved_tool:
            self.auto_approved_tools.add(event.approved_tool)

    def _apply_verdict(self, event: e.Checked) -> None:
        if event.action == "stop":
            reason = f"Guardrail {event.guardrail} stopped the run. {event.reason}".strip()
            self.pending_termination = self.pending_termination or e.RunFinished(
                "stopped", reason, seq=event.seq
            )
        if call := self.calls.get(event.call_id):
            call.checked_guardrails |= {event.guardrail}
            if event.action == "replace" and isinstance(call.decision, e.CallApproved):
                call.decision = replace(call.decision, answer=event.reason)
            elif event.action != "pass":
                call.rejection_reason = event.reason

    def _auto_approve_tool(self, name: str, approval: e.CallApproved) -> None:
        self.auto_approved_tools.add(name)
        for call in self.open_calls:
            if call.name == name and [p.reason for p in call.pending] == ["approval"]:
                call.pending = []
                call.decision = approval

    def _interrupt_call(self, call: CallState) -> None:
        """Update an open call when a new driver takes ownership."""
        # The child run's journal records whether it is still waiting.
        if call.depends_on_child:
            call.pending, call.child_wait = [], None
        elif call.running:
            call.in_doubt = True
            call.crashes += 1
        call.running = False

    def _finish_call(self, call: CallState, event: e.ToolFinished) -> None:
        call.running = False
        call.pending = []
        if event.usage:
            self.usage += event.usage
        if self.children.open:
            self.children.abandon_children(call.id)
        del self.unfinished_calls[event.call_id]
