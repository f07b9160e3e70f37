"""The state of one tool call, folded from its events."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.messages import CallResult, Json, ToolCall


@dataclass(slots=True)
class CallState:
    """The state of a call in the latest reply, until all of that reply's calls have results."""

    tool_call: ToolCall
    is_tool_offered: bool
    """True if the request listed a tool of this name."""
    checked_guardrails: frozenset[str] = frozenset()
    rejection_reason: str | None = None
    """A guardrail's reason for rejecting the call or, for a question, its answer."""
    pending: list[e.Pending] = field(default_factory=list)
    decision: e.CallApproved | e.CallDenied | None = None
    edited_arguments: Json | None = None
    attempts: int = 0
    failures: int = 0
    crashes: int = 0
    running: bool = False
    in_doubt: bool = False
    child: str | None = None
    is_child_resumable: bool = False
    child_wait: e.ChildWaiting | None = None
    """Set while the child run waits for a timer or a signal."""
    is_tool_suspended: bool = False
    """True if the tool's function was waiting in `run_agent` when its attempt ended."""
    rewrite: ToolCall | None = None
    """The call that middleware last put in place of the model's."""
    is_rewrite_approved: bool = False
    saved_results: Sequence[e.ToolFinished] = ()
    """The results that the call's middleware got before it was suspended."""
    result: CallResult | None = None
    final_output: str | None = None
    """The complete result of a final tool."""

    @property
    def id(self) -> str:
        return self.tool_call.call_id

    @property
    def name(self) -> str:
        """The name of the tool that really executes."""
        return (self.rewrite or self.tool_call).name

    @property
    def depends_on_child(self) -> bool:
        """True if the call is a sub-agent's, or waits for a child run of `run_agent`."""
        has_child_pending = any(item.call_id != self.id for item in self.pending)
        return bool(self.child or self.child_wait or has_child_pending)

    @property
    def current_call(self) -> ToolCall:
        """The model's call, with the arguments of any edit by a user."""
        return replace(self.tool_call, arguments=self.arguments)

    @property
    def arguments(self) -> Json:
        return self.tool_call.arguments if self.edited_arguments is None else self.edited_arguments

    def apply_event(self, event: e.Event) -> None:
        """Apply an event of this call other than its result, which affects the whole run."""
        match event:
            case e.ToolStarted():
                self.attempts, self.child = event.attempt, event.child
                self.running = True
                self.in_doubt = False
                self.is_child_resumable = False
            case e.AttemptFailed():
                self.running = False
                self.failures += 1
                self.saved_results, self.is_tool_suspended = (), False
            case e.CallRewritten():
                self.rewrite = ToolCall(event.name, event.arguments, call_id=self.id)
                self.is_rewrite_approved = False
            case e.CallSuspended():
                self.running, self.child, self.saved_results = False, None, event.results
            case e.ApprovalRequested() if any(item.call_id == self.id for item in event.pending):
                self.running = False
                self.decision = None
                self.pending = event.pending
                self.in_doubt |= event.pending[0].reason == "in_doubt"
            case e.ApprovalRequested():
                self.is_tool_suspended |= self.running and not self.child
                self.running = False
                self.pending = [] if self.is_child_resumable else event.pending
            case e.ChildWaiting():
                self.is_tool_suspended |= self.running and not self.child
                self.running = False
                self.child_wait = None if self.is_child_resumable else event
            case e.ChildWoke():
                self.pending, self.child_wait = [], None
                self.is_child_resumable = True
            case e.CallDenied():
                self.pending = []
                self.decision = event
            case e.CallApproved():
                if self.rewrite and any(item.reason == "approval" for item in self.pending):
                    self.is_rewrite_approved = True
                self.pending = []
                self.decision = event
                self.in_doubt = self.is_tool_suspended = False
                if event.arguments is not None:
                    self.edited_arguments = event.arguments
                    self.rewrite = self.rewrite and replace(self.rewrite, arguments=event.arguments)
