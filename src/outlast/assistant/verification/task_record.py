"""What a run and its sub-agents did, read from the journal, which compaction does not shorten."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, TypedDict

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.chat_messages import convert_to_turns
from outlast.core.messages import CallResult, Json, ToolCall, UserTurn, collect_call_results
from outlast.journal.base import Journal
from outlast.runtime.run_log import RunLog

REVISION_CODE = "unverified"

_INITIAL_EVENT_COUNT = 64

type _Timeline = list[tuple[float, CallResult | e.Checked]]


class _WorkspaceDetails(TypedDict, total=False):
    path: str
    diff: str
    changed: list[str]
    exit_line: str


class Revision(NamedTuple):
    reason: str
    result_count: int
    """The number of the task's results that precede it."""


@dataclass
class TaskRecord:
    request: str = ""
    """The user's latest messages, without attachments."""
    messages: list[str] = field(default_factory=list)
    """All of the user's messages, with inline attachments."""
    results: list[CallResult] = field(default_factory=list)
    """The complete results of the run's and its sub-agents' calls, in chronological order."""
    revisions: list[Revision] = field(default_factory=list)


async def load_current_task(log: RunLog) -> TaskRecord:
    """Return the record since the last answer that the user replied to."""
    event_count = _INITIAL_EVENT_COUNT
    while True:
        after = max(0, log.state.seq - event_count)
        events = await log.journal.read(log.id, after)
        start_index = _find_task_start(events)
        if start_index or not after:
            return await _build_record(log.journal, events[start_index:])
        event_count *= 8


async def load_conversation(log: RunLog) -> TaskRecord:
    """Return the record of all tasks, beginning with the run's imported history."""
    record = await _build_record(log.journal, await log.journal.read(log.id))
    _, turns = convert_to_turns(log.state.started.history)
    record.results[:0] = collect_call_results(turns)
    record.messages[:0] = (turn.text for turn in turns if isinstance(turn, UserTurn))
    return record


def _find_task_start(events: Sequence[e.Event]) -> int:
    """Return the index of the last message that follows an accepted answer, or 0."""
    start_index = 0
    is_answered = False
    for index, event in enumerate(events):
        match event:
            case e.Checked(subject="answer"):
                is_answered = event.action == "pass"
            case e.RunFinished(status="completed"):
                is_answered = True
            case e.ModelReplied():
                is_answered = False
            case e.MessageSent() if is_answered:
                start_index, is_answered = index, False
    return start_index


async def _build_record(journal: Journal, events: Sequence[e.Event]) -> TaskRecord:
    record = _collect_messages(events)
    for _, item in await _build_timeline(journal, events):
        if isinstance(item, CallResult):
            record.results.append(item)
        else:
            record.revisions.append(Revision(item.reason, len(record.results)))
    return record


def _collect_messages(events: Sequence[e.Event]) -> TaskRecord:
    messages: dict[int, str] = {}
    requests: dict[int, str] = {}
    is_interrupted = False
    for event in events:
        match event:
            case e.RunFinished():
                is_interrupted = True
            case e.RunStarted(prompt=text) | e.MessageSent(text=text):
                # After a cancellation, the user may no longer want what they asked for.
                if is_interrupted:
                    requests, is_interrupted = {}, False
                messages[event.seq] = text
                requests[event.seq] = event.attachments.user_text if event.attachments else text
            case e.Checked(subject="prompt", action="replace" | "stop"):
                text = event.reason if event.action == "replace" else ""
                messages[event.message] = requests[event.message] = text
    return TaskRecord("\n\n".join(requests.values()), list(messages.values()))


async def _build_timeline(journal: Journal, events: Sequence[e.Event]) -> _Timeline:
    """Return the results and revisions in `events`, merged with the results of child runs."""
    calls: dict[str, ToolCall] = {}
    timeline: _Timeline = []
    child_timelines: dict[str, _Timeline] = {}
    child_answers: dict[str, list[str]] = {}
    for event in events:
        match event:
            case e.ModelReplied():
                calls |= {call.call_id: call for call in event.reply.tool_calls}
            case e.StepScheduled() | e.CallRewritten():
                calls[event.call_id] = ToolCall(event.name, event.arguments, call_id=event.call_id)
            case e.CallApproved(arguments=dict(arguments)) if event.call_id in calls:
                calls[event.call_id] = replace(calls[event.call_id], arguments=arguments)
            case e.ToolStarted(child=str(child_id)) | e.ChildRunStarted(child=child_id):
                if child_id not in child_timelines:
                    child_events = await journal.read(child_id)
                    items = await _build_timeline(journal, child_events)
                    child_timelines[child_id] = [i for i in items if isinstance(i[1], CallResult)]
                    child_answers.setdefault(event.call_id, []).append(_get_answer(child_events))
            case e.ToolFinished():
                call = calls.get(event.call_id) or ToolCall(event.name, call_id=event.call_id)
                text = event.output
                # A sub-agent's answer is a model's text, and no evidence of what a program printed.
                for answer in child_answers.get(event.call_id, ()):
                    text = text.replace(answer, "")
                result = CallResult(
                    call, text, event.outcome, details=_validate_details(event.details)
                )
                timeline.append((event.at, result))
            case e.Checked(subject="answer", action="revise") if event.code == REVISION_CODE:
                timeline.append((event.at, event))
    return list(heapq.merge(*child_timelines.values(), timeline, key=itemgetter(0)))


def _validate_details(details: Json | None) -> Json | None:
    """Return None for the details of a custom tool that gives the workspace's keys other types."""
    try:
        workspace_details = msgspec.convert(details or {}, _WorkspaceDetails)
    except msgspec.ValidationError:
        return None
    return None if "diff" in workspace_details and "path" not in workspace_details else details


def _get_answer(events: Sequence[e.Event]) -> str:
    replies = (event.reply for event in reversed(events) if isinstance(event, e.ModelReplied))
    return next((reply.text.strip() for reply in replies), "")
