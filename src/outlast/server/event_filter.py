"""The views of a run and its events that a chat client and an application's user get.

The user's is an allowlist: an event class or a field that is not named here is hidden.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import override

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.agent import AgentSpec
from outlast.core.messages import FINAL_ANSWER, Reply, ToolCall
from outlast.core.run_info import RunInfo
from outlast.core.tool import Tool
from outlast.server.schemas import Run

FAILURE_REASON = "An error occurred on the server."

_VISIBLE_FIELDS: dict[type[e.Event], tuple[str, ...]] = {
    e.RunStarted: (
        "agent",
        "prompt",
        "images",
        "parent",
        "depth",
        "attachments",
        "metadata",
        "input_id",
        "is_workflow",
        "is_program",
    ),
    e.RunForked: ("source", "step"),
    e.RunQueued: (),
    e.RunResumed: (),
    e.RunWaiting: ("wake_at", "needs_input"),
    e.RunFinished: ("status", "reason", "answer"),
    e.HandedOff: ("agent",),
    e.MessageSent: ("text", "images", "attachments", "input_id"),
    e.CancelRequested: (),
    e.CallApproved: ("call_id", "arguments", "always", "answer", "attachments"),
    e.CallDenied: ("call_id", "reason", "expired"),
    e.Renamed: ("title",),
    e.ModelReplied: ("reply", "is_withheld"),
    e.ChildRunStarted: ("child", "call_id"),
    e.ApprovalRequested: ("call_id", "pending", "repeated"),
    e.ToolStarted: ("call_id", "name", "attempt", "child"),
    e.ToolFinished: ("call_id", "name", "output", "outcome", "images", "details", "usage"),
    e.TextDelta: ("text", "index"),
    e.ReasoningDelta: ("text",),
    e.ToolCallDelta: ("call_id", "name", "text", "index"),
    e.ToolOutput: ("call_id", "text"),
    e.Retrying: ("reason", "attempt", "delay"),
}
# A workflow's steps return the application's internal data.
_WORKFLOW_FIELDS = {
    event_class: field_names
    for event_class, field_names in _VISIBLE_FIELDS.items()
    if event_class not in (e.ToolFinished, e.ToolOutput)
}
# A program's steps are calls of the model.
_PROGRAM_FIELDS = _VISIBLE_FIELDS | {e.StepScheduled: ("call_id", "kind", "name", "arguments")}
# Code wrote this run's prompt, which may quote a policy or a withheld answer, and reads its output.
_INTERNAL_RUN_FIELDS: dict[type[e.Event], tuple[str, ...]] = {
    e.RunStarted: ("agent", "parent", "depth", "metadata", "is_workflow", "is_internal"),
    e.RunFinished: ("status",),
    **{
        event_class: _VISIBLE_FIELDS[event_class]
        for event_class in (e.RunWaiting, e.ApprovalRequested, e.CallApproved, e.CallDenied)
    },
}


class EventFilter:
    """Selects what a caller sees of one run's events. This class hides nothing."""

    def apply(self, events: Iterable[e.Event]) -> list[e.Event]:
        return list(events)

    def apply_to_info(self, info: RunInfo) -> RunInfo:
        return info

    def apply_to_description(self, run: Run) -> Run:
        return run


class UncheckedContentFilter(EventFilter):
    """Hides withheld replies, and whatever may reveal an answer before a guardrail accepts it."""

    def __init__(self, agents: Sequence[AgentSpec]) -> None:
        """`agents` are the served agents that have the name of the run's."""
        # An agent that is not served may have guardrails too.
        self._is_guarded = not agents or any(map(checks_answers, agents))
        self._final_tool_names = {FINAL_ANSWER} | {
            tool.name
            for agent in agents
            for reachable_agent in agent.iterate_reachable_agents()
            for tool in reachable_agent.all_tools
            if isinstance(tool, Tool) and tool.final
        }

    @override
    def apply(self, events: Iterable[e.Event]) -> list[e.Event]:
        events = map(_remove_withheld_reply, events)
        return list(self._remove_drafts(events) if self._is_guarded else events)

    def _remove_drafts(self, events: Iterable[e.Event]) -> Iterator[e.Event]:
        """Yield `events` without reasoning, and without final tools' arguments and output."""
        for event in events:
            match event:
                case e.ReasoningDelta():
                    pass
                case e.ToolCallDelta() if event.name in self._final_tool_names:
                    pass
                case e.ModelReplied(reply=reply):
                    calls = list(map(self._remove_final_arguments, reply.tool_calls))
                    yield replace(event, reply=replace(reply, reasoning="", tool_calls=calls))
                case e.ToolFinished(is_final=True):
                    yield replace(event, output="", images=(), details=None)
                case _:
                    yield event

    def _remove_final_arguments(self, call: ToolCall) -> ToolCall:
        is_final = call.name in self._final_tool_names
        return replace(call, arguments={}, unreadable=None) if is_final else call


class UserEventFilter(UncheckedContentFilter):
    def __init__(self, started: e.RunStarted, agents: Sequence[AgentSpec]) -> None:
        super().__init__(agents)
        self._is_internal = started.is_internal
        self._is_program = started.is_program
        self._visible_fields = _VISIBLE_FIELDS
        if started.is_internal:
            self._visible_fields = _INTERNAL_RUN_FIELDS
        elif started.is_program:
            self._visible_fields = _PROGRAM_FIELDS
        elif started.is_workflow:
            self._visible_fields = _WORKFLOW_FIELDS

    @override
    def apply(self, events: Iterable[e.Event]) -> list[e.Event]:
        return [
            _filter_event(event, self._visible_fields[type(event)])
            for event in super().apply(events)
            if type(event) in self._visible_fields
        ]

    @override
    def apply_to_info(self, info: RunInfo) -> RunInfo:
        return replace(info, prompt="") if self._is_internal else info

    @override
    def apply_to_description(self, run: Run) -> Run:
        if self._is_internal:
            run = replace(run, prompt="", output=None, reason="")
        elif self._is_program:  # its output may have the text of a tool's exception
            run = replace(run, output=None)
        reason = FAILURE_REASON if run.status == "failed" else run.reason
        return replace(run, reason=reason, pending=_filter_pending(run.pending))


def checks_answers(agent: AgentSpec) -> bool:
    """Return True if `agent`, or one that it can reach, withholds its answers for a guardrail."""
    return any(reachable.withholds_answer for reachable in agent.iterate_reachable_agents())


def _remove_withheld_reply(event: e.Event) -> e.Event:
    if isinstance(event, e.ModelReplied) and event.is_withheld:
        return replace(event, reply=replace(event.reply, text="", reasoning=""))
    return event


def _filter_event(event: e.Event, field_names: tuple[str, ...]) -> e.Event:
    fields = {name: getattr(event, name) for name in field_names}
    match event:
        case e.RunStarted(is_internal=True):
            fields["prompt"] = ""
        case e.RunFinished(status="failed") | e.Retrying():
            fields["reason"] = FAILURE_REASON
        case e.ToolFinished(outcome="error") | e.ToolFinished(details={"has_call_errors": True}):
            # The output is the text of an exception, or that of a program that has received one.
            fields |= {"output": FAILURE_REASON, "details": None}
        case e.ModelReplied(reply=reply):
            fields["reply"] = Reply(
                reply.text, reply.tool_calls, reply.usage, reply.reasoning, reply.finish
            )
        case e.ApprovalRequested(pending=pending):
            fields["pending"] = _filter_pending(pending)
    return type(event)(seq=event.seq, at=event.at, **fields)


def _filter_pending(pending: list[e.Pending]) -> list[e.Pending]:
    return [replace(item, rule_error="") for item in pending]
