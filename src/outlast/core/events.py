"""The events of a run. They define the journal's format, so a change requires a migration."""

from collections.abc import Sequence
from typing import Literal, cast

from msgspec import Struct

from outlast.core.chat_messages import ChatMessage
from outlast.core.files import File
from outlast.core.messages import Json, Outcome, Reply, ToolSpec, Usage
lazy from outlast.core.formatting import format_event

TerminalStatus = Literal["completed", "stopped", "cancelled", "failed"]
WaitReason = Literal["approval", "in_doubt", "question"]
StepKind = Literal["function", "agent", "workflow", "timer", "signal"]
ModelSource = Literal["settings", "agent", "server", "caller"]
Status = Literal["queued", "running", "waiting", "interrupted", TerminalStatus]


class Origin(Struct, frozen=True, omit_defaults=True):
    """The information that is needed to reload a run's agent."""

    file: str = ""
    variable: str = ""
    """The agent's variable name in `file`, if the CLI loaded it."""
    folder: str = ""
    host: str = ""
    """The owner that started the run, such as "server". Empty for the user's own script."""
    has_deps: bool = False
    factory: str = ""
    """The function that creates the agent, as `module:name`, if the agent named one."""


class Attachments(Struct, frozen=True, omit_defaults=True):
    """The files of a message, whose text is `user_text` and then a listing or a copy of them."""

    names: list[str]
    user_text: str = ""
    is_inline: bool = False
    """True if the message quotes the files, and False if they go to the workspace."""


class Setup(Struct, frozen=True, omit_defaults=True):
    """Everything besides the history that determines a request."""

    agent: str
    models: list[Json]
    """The settings of the model in use, then those of its fallbacks."""
    named_models: list[Json] = []
    """The models in the agent's definition. A resume compares them to detect a change."""
    instructions: str = ""
    tools: list[ToolSpec] = []
    window: int = 0
    dynamic_tools: list[str] = []
    """The names of the tools that a toolset may remove during the run (see `Kit.refresh`)."""
    tool_choice: str = "auto"


class Pending(Struct, frozen=True, omit_defaults=True):
    """A call that is waiting for a user's decision."""

    call_id: str
    name: str
    arguments: Json
    reason: WaitReason
    run_id: str
    """The run that made the call, which may be a sub-agent's."""
    rule_error: str = ""
    """The error that the tool's `approval` function raised, if that is why the call waits."""
    expires_at: float | None = None
    """The Unix time at which the call is denied, if its tool has an `approval_timeout`."""
    preview: str = ""
    """What the call would do, if its arguments do not show that. It may end with a diff."""


class MapItem(Struct, frozen=True):
    """The item of a `WorkflowContext.map` call that a step belongs to."""

    map_id: int
    """The 1-based number of the `map` call in its run."""
    index: int
    size: int


class TurnRange(Struct, frozen=True, array_like=True):
    """A slice of the run's history, or of the turns of the previous rewritten request."""

    source: Literal["history", "previous"]
    start: int
    end: int


class RequestRewrite(Struct, frozen=True, omit_defaults=True):
    """The request that middleware sent, as `core/request_rewrites.py` encodes it."""

    turns: list[TurnRange | Json]
    fields: Json | None = None
    """The other fields that it changed, or None if they are those of the previous rewrite."""


class RequestEncoding(Struct, frozen=True, omit_defaults=True):
    """What determined a request's HTTP body, besides the history and the model's settings."""

    format: str = ""
    """The wire format, or empty for the provider's default."""
    is_streamed: bool = False
    byte_count: int = 0
    quirks: tuple[str, ...] = ()
    """The adaptations that were learned from the provider's errors."""
    max_output_tokens: int | None = None
    """The output limit, if an error lowered it."""
    context_window: int | None = None
    """The context window, in a format that requests one."""
    protocol: Literal["native", "react", "react-line"] = "native"


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    seq: int = 0
    """The 1-based position in the run's journal. A live event has the previous event's `seq`."""
    at: float = 0.0
    """Unix time."""
    redacted: bool = False
    """True if a secret in this event was replaced by the placeholder."""

    @property
    def type(self) -> str:
        return cast(str, self.__struct_config__.tag)

    def __str__(self) -> str:
        return format_event(self)


class InputEvent(Event, frozen=True, kw_only=True):
    """An input that a caller sent to the run, and may send again."""

    input_id: str = ""
    """An idempotency key: a run accepts an input with this id only once."""
    previous_input_id: str = ""
    """For a script's input, the id of the script's input before it."""


# Run lifecycle


class RunStarted(InputEvent, frozen=True, tag="run_started"):
    agent: str
    prompt: str
    images: Sequence[File] = ()
    """The images and PDFs."""
    origin: Origin = Origin()
    parent: str | None = None
    depth: int = 0
    attachments: Attachments | None = None
    metadata: Json | None = None
    is_workflow: bool = False
    """If True, `agent` names a workflow, and `prompt` is its input as JSON text."""
    history: list[ChatMessage] = []
    """The imported conversation that precedes `prompt`."""
    is_internal: bool = False
    """True if it or an ancestor is a child run that code started, and not a model's call."""
    imported_seq: int = 0
    """The number of events that were imported from an export, if the run was then unfinished."""
    is_program: bool = False
    """True for a workflow that executes a model's Python, which is then its input."""
    seed: str = ""
    """The source of a program's random numbers."""


class RunForked(InputEvent, frozen=True, tag="run_forked"):
    """All earlier events were copied from the run `source`."""

    source: str
    step: int


class RunQueued(Event, frozen=True, tag="run_queued"):
    """The run has work to do, and no driver owns it yet."""


class RunResumed(Event, frozen=True, tag="run_resumed"):
    """A driver has taken ownership of the run, and every earlier driver is fenced."""

    after_crash: bool = False
    ticket: tuple[float, int] | None = None
    """A cluster worker's fencing token. A worker with an older token cannot take ownership."""
    child_activity_at: float = 0.0
    """After a crash, the Unix time of the last activity of the run's open child runs."""


class RunWaiting(Event, frozen=True, tag="run_waiting"):
    """The run cannot continue until a decision, a signal or a timer wakes it."""

    wake_at: float | None = None
    """The Unix time of the run's earliest timer or deadline, including those of its child runs."""
    needs_input: bool = True
    """True if it waits for a decision or a signal, and False if it waits only for `wake_at`."""


class RunFinished(Event, frozen=True, tag="run_finished"):
    status: TerminalStatus
    reason: str = ""
    answer: str = ""
    """The answer, if it was withheld or replaced, or is the result of a final tool."""


class AgentSet(Event, frozen=True, tag="agent_set"):
    """Sets the model, instructions and tools for all later requests."""

    setup: Setup


class HandedOff(Event, frozen=True, tag="handed_off"):
    agent: str


class Noted(Event, frozen=True, tag="noted"):
    """A value that a toolset stores in order to recover it after a crash."""

    key: str
    value: object


# User input


class MessageSent(InputEvent, frozen=True, tag="message_sent"):
    text: str
    images: Sequence[File] = ()
    """The images and PDFs."""
    attachments: Attachments | None = None


class CancelRequested(InputEvent, frozen=True, tag="cancel_requested"):
    is_driven: bool = False
    """True if the run is known to have worked until now. Format 1 did not record that."""
    child_activity_at: float = 0.0
    """As on `RunResumed`."""


class Overridden(Event, frozen=True, tag="overridden"):
    """Overrides the agent's model or instructions for this run."""

    models: list[Json] | None = None
    instructions: str | None = None
    source: ModelSource | None = None
    """Where a driver gets `models`: "settings" if they can be rebuilt. Format 1 has None."""
    instance_id: str = ""
    """For the source "caller", identifies the instances in the runtime that was given them."""


class CallApproved(InputEvent, frozen=True, tag="call_approved"):
    call_id: str
    by: str = ""
    arguments: Json | None = None
    """The approver's arguments, which replace the model's."""
    always: bool = False
    """Later calls of this tool in this run need no approval."""
    answer: str | None = None
    """The answer, if the call is a question."""
    attachments: Attachments | None = None
    """The record of the files that were appended to `answer`."""


class CallDenied(InputEvent, frozen=True, tag="call_denied"):
    call_id: str
    by: str = ""
    reason: str = ""
    expired: bool = False
    """True if nobody decided within the tool's `approval_timeout`."""


class Renamed(Event, frozen=True, tag="renamed"):
    title: str


# Model events


class ModelReplied(Event, frozen=True, tag="model_replied"):
    reply: Reply
    seen: int = 0
    """The request was built from the journal up to this `seq`."""
    seconds: float = 0.0
    is_withheld: bool = False
    """True if the reply's text is not for the caller, unless `RunFinished.answer` repeats it."""
    ignored_tools: tuple[str, ...] = ()
    """The request's `required_tools`, if the reply called none of them."""
    rewrite: RequestRewrite | None = None
    is_cached: bool = False
    """True if middleware returned the reply, and no model answered a request."""
    encoding: RequestEncoding | None = None
    """None if the model has no wire format, and in format 1."""


class RequestFailed(Event, frozen=True, tag="request_failed"):
    """An attempt at a model request failed. The model never sees this event."""

    model: str
    reason: str
    seconds: float = 0.0
    delay: float | None = None
    """The seconds until `model` is tried again, or None if it is not."""
    fallback: str = ""
    """The spec of the model that gets the request instead."""


class Nudged(Event, frozen=True, tag="nudged"):
    """The runtime sent the model a system message."""

    text: str
    cause: Literal["mistake", "limit", "continue", "aside"]
    limit: str = ""
    """A user-facing description of the limit that was reached."""


class Checked(Event, frozen=True, tag="checked"):
    """A guardrail's verdict on the latest message, a call or the latest answer."""

    guardrail: str
    subject: Literal["prompt", "call", "answer"]
    action: Literal["pass", "revise", "replace", "stop"]
    reason: str = ""
    """For "replace", the new text."""
    call_id: str = ""
    message: int = 0
    """The `seq` of the message that was checked."""
    verified: bool | None = None
    required_tools: tuple[str, ...] = ()
    """As on `Verdict`, like `paths` and `code`."""
    paths: tuple[str, ...] = ()
    code: str = ""


class Compacted(Event, frozen=True, tag="compacted"):
    """The first `turns` turns had their tool output cleared, or were replaced by `summary`."""

    turns: int
    summary: str | None = None
    usage: Usage | None = None
    model: str = ""
    """The spec of the model that wrote `summary`."""


# Tool events


class ApprovalRequested(Event, frozen=True, tag="approval_requested"):
    call_id: str
    pending: list[Pending]
    """The call itself or, for a sub-agent, the calls that it waits on."""
    repeated: bool = False
    """True if the call was already waiting, and this tells the sender of a message so."""


class ToolStarted(Event, frozen=True, tag="tool_started"):
    call_id: str
    name: str
    attempt: int = 1
    child: str | None = None
    """The id of the sub-agent's run."""


class ChildWoke(InputEvent, frozen=True, tag="child_woke"):
    """A user sent input to the call's sub-agent, so it may be able to continue."""

    call_id: str
    approved_tool: str = ""
    """The tool that was approved with `always` in the call's program."""


class ChildWaiting(Event, frozen=True, tag="child_waiting"):
    """The call's child run is waiting. The other fields are those of its `RunWaiting`."""

    call_id: str
    wake_at: float | None = None
    needs_input: bool = True


class ChildRunStarted(Event, frozen=True, tag="child_run_started"):
    """A tool or a guardrail starts or continues a child run of `Context.run_agent`."""

    child: str
    call_id: str = ""
    """Empty for a guardrail of a message or an answer, also in the events of its waits."""


class ChildRunFinished(Event, frozen=True, tag="child_run_finished"):
    child: str
    usage: Usage
    call_id: str = ""


class CallRewritten(Event, frozen=True, tag="call_rewritten"):
    """Middleware has replaced the model's call with this one."""

    call_id: str
    name: str
    arguments: Json


class CallSuspended(Event, frozen=True, tag="call_suspended"):
    """The call's middleware raised or must wait, and will execute again."""

    call_id: str
    results: list[ToolFinished] = []
    """What `call_next` has returned so far. It returns them again, without executing the tool."""


class AttemptFailed(Event, frozen=True, tag="attempt_failed"):
    """The tool raised, and its `retries` allow another attempt."""

    call_id: str
    name: str
    error: str


class ToolFinished(Event, frozen=True, tag="tool_finished"):
    call_id: str
    name: str
    output: str
    outcome: Outcome = "ok"
    images: Sequence[File] = ()
    """The images and PDFs."""
    details: Json | None = None
    usage: Usage | None = None
    """The usage of the call's sub-agent."""
    is_final: bool = False
    """True if `output` is the run's answer."""
    is_text: bool = False
    """For a program's call, True if `output` is a string, even if it is also valid JSON."""


# Workflow events. The attempts and the result of a step are tool events with its `call_id`.


class StepScheduled(Event, frozen=True, tag="step_scheduled"):
    """A workflow's function has made a call that was not recorded before."""

    call_id: str
    kind: StepKind
    name: str
    arguments: Json = {}
    positional_count: int = 0
    """The number of leading `arguments` whose names are not part of the step's identity."""
    occurrence: int = 1
    """The 1-based number of this call among those with its kind, name and arguments."""
    key: str | None = None
    wake_at: float | None = None
    """The Unix time at which a timer fires, or a wait for a signal times out."""
    maps: tuple[MapItem, ...] = ()
    """The enclosing `map` calls, outermost first."""
    handled_call_ids: tuple[str, ...] = ()
    """The failed steps whose error the function was handling, in `except` or `finally`."""
    parameters: Json | None = None
    """The JSON Schema of `arguments`, for a tool that may need approval."""


class StepReopened(Event, frozen=True, tag="step_reopened"):
    """A failed or cancelled step has lost its result, and continues."""

    call_id: str


class SignalSent(InputEvent, frozen=True, tag="signal_sent"):
    name: str
    value: str
    """JSON text."""


class WorkflowEnded(Event, frozen=True, tag="workflow_ended"):
    """The workflow's function has returned or raised. `RunFinished` follows."""

    output: str | None = None
    """The return value as JSON text, or None if the function raised."""
    failed_call_ids: tuple[str, ...] = ()
    """The steps whose errors ended it, which a resume retries."""


JournalEvent = (
    RunStarted
    | RunForked
    | RunQueued
    | RunResumed
    | RunWaiting
    | RunFinished
    | AgentSet
    | HandedOff
    | Noted
    | MessageSent
    | CancelRequested
    | Overridden
    | CallApproved
    | CallDenied
    | Renamed
    | ModelReplied
    | RequestFailed
    | Nudged
    | Checked
    | Compacted
    | ApprovalRequested
    | ToolStarted
    | ChildWoke
    | ChildRunStarted
    | ChildRunFinished
    | CallRewritten
    | CallSuspended
    | ChildWaiting
    | StepScheduled
    | StepReopened
    | SignalSent
    | WorkflowEnded
    | AttemptFailed
    | ToolFinished
)


# Live events, which are sent to subscribers and never stored


class LiveEvent(Event, frozen=True):
    pass


class TextDelta(LiveEvent, frozen=True, tag="text_delta"):
    text: str
    index: int = 0
    """Its position among the text and call deltas of one attempt at a reply. A gap shows a loss."""


class ReasoningDelta(LiveEvent, frozen=True, tag="reasoning_delta"):
    text: str


class ToolCallDelta(LiveEvent, frozen=True, tag="tool_call_delta"):
    """The next chunk of a call's arguments, as JSON text. The call may never be executed."""

    call_id: str
    name: str
    text: str
    index: int = 0
    """As on `TextDelta`."""


class ToolOutput(LiveEvent, frozen=True, tag="tool_output"):
    call_id: str
    text: str


class Retrying(LiveEvent, frozen=True, tag="retrying"):
    """A request failed and will be retried. Discard the deltas that it produced."""

    reason: str
    attempt: int
    delay: float


class Notice(LiveEvent, frozen=True, tag="notice"):
    """A status message for the user. With `total`, it reports progress, counted in `unit`."""

    text: str
    done: int = 0
    total: int = 0
    kind: Literal["info", "default_model", "queued"] = "info"
    """The kind "default_model" names the model that was chosen for an agent that names none.
    The kind "queued" reports that a model request is waiting for a rate limit, still unsent."""
    unit: Literal["bytes", "tokens"] = "bytes"
    remaining_seconds: float | None = None
    """The estimated time until `done` reaches `total`, once a rate has been measured."""


class ChildEvent(LiveEvent, frozen=True, tag="child_event"):
    """An event of the sub-agent that executes a call."""

    call_id: str
    run_id: str
    event: AnyEvent


AnyEvent = (
    JournalEvent
    | TextDelta
    | ReasoningDelta
    | ToolCallDelta
    | ToolOutput
    | Retrying
    | Notice
    | ChildEvent
)
