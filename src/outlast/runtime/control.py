"""Operations that any process may apply to a run by writing to its journal.

A live driver reads the new events and acts on them. Without one, the run is left `queued`.
"""

import asyncio
import getpass
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.call_state import CallState
from outlast.core.conversation_state import ConversationState
from outlast.core.decisions import Decision, validate_decision
from outlast.core.errors import UsageError
from outlast.core.messages import Usage
from outlast.core.run_state import RunState
from outlast.core.text import truncate_middle, truncate_to_line
from outlast.core.tool_calls import build_tool_finished, cancel_open_calls
from outlast.runtime.deadlines import add_expirations, is_due
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import find_child_activity
from outlast.system.redaction import redact_partial_text
lazy from outlast.core.workflow_state import WorkflowState
lazy from outlast.runtime.engine import Engine

_CANCEL_TIMEOUT_SECONDS = 5.0
_MAX_PARTIAL_OUTPUT_LENGTH = 30_000


def get_current_username() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return "unknown"


def _add_queued_event(state: RunState, *events: e.Event) -> list[e.Event]:
    return [*events] if state.is_active else [*events, e.RunQueued()]


async def send_message(
    engine: Engine, log: RunLog, message: e.MessageSent, *preceding: e.Event
) -> None:
    """Append `preceding` and `message`, unless the run has an input with the same `input_id`.

    If the run has a pending question, the message is the answer.
    """

    def append_once(
        events: Sequence[e.Event], input_id: str
    ) -> Callable[[RunState], list[e.Event]]:
        def select_events(state: RunState) -> list[e.Event]:
            if input_id in state.inputs.seqs:
                return []
            # A run that waits for a decision stays waiting, and reads the message afterwards.
            if state.status == "waiting" or state.is_active:
                is_answer = input_id != message.input_id
                return [*events, *([] if is_answer else state.repeat_wait_events())]
            return [*events, e.RunQueued()]

        return select_events

    await log.catch_up()
    question = next((item for item in log.state.pending if item.reason == "question"), None)
    if (
        not question
        and log.state.started.is_workflow
        and message.input_id not in log.state.inputs.seqs
    ):
        raise build_message_error(log.state.started.agent)
    if not question or message.input_id in log.state.inputs.seqs:
        await log.commit(append_once([*preceding, message], message.input_id))
        return
    images = e.MessageSent("", message.images, input_id=f"{message.input_id}-images")
    events = [*preceding, images] if message.images else preceding
    if events:
        await log.commit(append_once(events, images.input_id))
    answer = e.CallApproved(question.call_id, answer=message.text, attachments=message.attachments)
    try:
        await apply_decision(engine, log, _copy_input_ids(message, answer))
    except UsageError:
        if question in log.state.pending:
            raise
        # A concurrent sender has answered the question, so this is an ordinary message.
        await log.commit(append_once([replace(message, images=())], message.input_id))


def build_message_error(workflow_name: str) -> UsageError:
    return UsageError(
        f"'{workflow_name}' is a workflow, which receives no messages. Start it with `run` or "
        "`start`, and pass it a value with `signal`."
    )


def _copy_input_ids[E: e.InputEvent](source: e.InputEvent, target: E) -> E:
    return replace(target, input_id=source.input_id, previous_input_id=source.previous_input_id)


async def requeue_run(log: RunLog, statuses: Sequence[e.Status], *events: e.Event) -> None:
    def select_events(state: RunState) -> list[e.Event]:
        # A crash may have prevented a child from waking its parent, so a waiting parent is requeued
        # to check.
        may_be_stale = state.status == "waiting" and state.open_children
        return (
            _add_queued_event(state, *events)
            if may_be_stale or is_due(state) or state.status in statuses
            else [*events]
        )

    await log.commit(select_events)


async def apply_decision(engine: Engine, log: RunLog, decision: Decision) -> None:
    """Journal `decision` for a pending call of this run or of one of its descendants."""
    owner = await _find_call_owner(engine, log, decision.call_id) or log

    def select_events(state: RunState) -> list[e.Event]:
        if decision.input_id in state.inputs.seqs:
            return []
        call = state.calls.get(decision.call_id)
        if not (call and call.pending and call.pending[0].call_id == call.id):
            raise _build_not_pending_error(log.state, decision.call_id)
        validate_decision(state, call, decision)
        signed_decision = replace(decision, by=decision.by or get_current_username())
        return _add_queued_event(state, *add_expirations(state, signed_decision))

    await owner.commit(select_events)
    await wake_parents(engine, owner, decision)


def _build_not_pending_error(state: RunState, call_id: str) -> UsageError:
    message = (
        t"Run {state.id:run} has no call '{truncate_to_line(call_id):call}' that waits for a "
        t"decision: it is unknown or already decided."
    )
    for index, pending in enumerate(state.pending):
        message += (t", " if index else t" Pending calls: ") + t"{pending.call_id:call}"
    return UsageError.from_template(message + t"." if state.pending else message)


async def recover_child_decisions(engine: Engine, log: RunLog) -> None:
    """Propagate a decision that a crash left in a sub-agent's journal but not in its parent's."""
    for child in map(engine.get_log, log.state.open_children):
        await child.catch_up()
        await recover_child_decisions(engine, child)
        decision = child.state.inputs.last_decision
        if decision and decision.input_id not in log.state.inputs.seqs:
            await wake_parents(engine, child, decision)


async def _find_call_owner(engine: Engine, log: RunLog, call_id: str) -> RunLog | None:
    await log.catch_up()
    if call_id in log.state.calls:
        return log
    for child in map(engine.get_log, log.state.open_children):
        if owner := await _find_call_owner(engine, child, call_id):
            return owner
    return None


async def wake_parents(engine: Engine, child: RunLog, decision: e.InputEvent | None = None) -> None:
    if not (parent_id := child.state.started.parent):
        return

    def select_events(state: RunState) -> list[e.Event]:
        if (call_id := state.open_children.get(child.id)) is None:
            return []
        event = e.ChildWoke(call_id, _get_approved_tool(child.state, decision))
        return _add_queued_event(state, _copy_input_ids(decision, event) if decision else event)

    parent = engine.get_log(parent_id)
    await parent.catch_up()
    if await parent.commit(select_events):
        await wake_parents(engine, parent, decision)


def _get_approved_tool(child: RunState, decision: e.InputEvent | None) -> str:
    """Return the tool of a program's call that `decision` approves for its agent's run too."""
    if not (child.started.is_program and isinstance(decision, e.CallApproved) and decision.always):
        return ""
    assert isinstance(child, WorkflowState)
    step = child.steps.get(decision.call_id)
    return step.call.name if step else ""


async def cancel_run(
    engine: Engine,
    log: RunLog,
    request: e.CancelRequested | None = None,
    parent: RunState | None = None,
) -> None:
    """Cancel the run, and wait for that to take effect. A run that has ended is unchanged.

    `parent` is the state of the parent run, if its driver is the caller.
    """
    await log.catch_up()
    has_timer = log.state.current_wait and log.state.current_wait.wake_at
    if not await _request_cancellation(engine, log, request, parent):
        return
    if has_timer:
        await engine.cancel_timer(log.info)
    # Wait, so that the caller's next read, message or resume finds the run cancelled.
    deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
    while log.state.pending_termination and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
        await log.catch_up()
    await wake_parents(engine, log)


async def _request_cancellation(
    engine: Engine,
    log: RunLog,
    request: e.CancelRequested | None = None,
    parent: RunState | None = None,
) -> bool:
    await log.catch_up()
    is_driven = log.state.status == "running" and (
        _was_stopped_by_parent(log.state, parent) or await engine.is_locked(log.id)
    )
    child_activity_at = 0.0 if is_driven else await find_child_activity(engine, log.state)
    observed_owner_seq = log.state.owner_seq

    def select_events(state: RunState) -> list[e.Event]:
        if not state.is_active and state.status != "waiting":
            return []
        event = replace(request or e.CancelRequested(), child_activity_at=child_activity_at)
        return [replace(event, is_driven=is_driven or state.owner_seq != observed_owner_seq)]

    if not log.state.seq or not await log.commit(select_events):
        return False
    owner_seq = log.state.owner_seq
    if log.state.status != "running" or not await engine.is_locked(log.id):
        await terminate_run(engine, log, lambda state: state.owner_seq == owner_seq)
    return True


def _was_stopped_by_parent(child: RunState, parent: RunState | None) -> bool:
    """Return True if the parent's live driver started `child`, and so has just stopped it."""
    parent_started_at = parent.working_time.interval_started_at if parent else 0
    return 0 < parent_started_at <= child.working_time.interval_started_at


async def _cancel_children(
    engine: Engine, state: RunState, calls: Sequence[CallState]
) -> dict[str, Usage]:
    """Cancel the child runs of `calls`, and return by `call_id` the usage to add to `state`."""
    usage_by_call = {}
    for call in calls:
        if call.child:
            child = engine.get_log(call.child)
            await _request_cancellation(engine, child, parent=state)
            usage_by_call[call.id] = state.get_unreported_usage(call.id, child.state.usage)
    return usage_by_call


async def cancel_calls(
    engine: Engine, state: RunState, calls: Sequence[CallState]
) -> list[e.Event]:
    """Cancel the child runs of `calls`, which have no tasks, and return the calls' results."""
    usage_by_call = await _cancel_children(engine, state, calls)
    return [
        build_tool_finished(
            call, "The workflow cancelled it.", "cancelled", usage_by_call.get(call.id)
        )
        for call in calls
    ]


def _collect_live_output(log: RunLog) -> dict[str, str]:
    """Return by `call_id` the output that the open calls have emitted in this process."""
    chunks_by_call: dict[str, list[str]] = {}
    for event in log.recent_live_events:
        if isinstance(event, e.ToolOutput) and event.call_id in log.state.unfinished_calls:
            chunks_by_call.setdefault(event.call_id, []).append(event.text)
    return {
        call_id: truncate_middle(redact_partial_text("".join(chunks)), _MAX_PARTIAL_OUTPUT_LENGTH)
        for call_id, chunks in chunks_by_call.items()
    }


def list_descendant_logs(engine: Engine, log: RunLog) -> list[RunLog]:
    """Return the logs of the run's open child runs, and of theirs."""
    children = [engine.get_log(child_id) for child_id in log.state.open_children]
    return children + [item for child in children for item in list_descendant_logs(engine, child)]


async def terminate_run(engine: Engine, log: RunLog, may_write: Callable[[RunState], bool]) -> None:
    """Apply the run's pending termination, and cancel its sub-agents."""
    child_usage = await _cancel_children(engine, log.state, log.state.open_calls)
    child_reports = []
    for child in map(engine.get_log, [*log.state.children.open, *log.state.children.abandoned]):
        await _request_cancellation(engine, child, parent=log.state)
        child_reports.append(e.ChildRunFinished(child.id, child.state.usage))

    def select_events(state: RunState) -> list[e.Event]:
        if not (state.pending_termination and may_write(state)):
            return []
        has_later_user_message = isinstance(state, ConversationState) and any(
            message.seq > state.pending_termination.seq and message.turn.from_person
            for message in state.inbox
        )
        events: list[e.Event] = [
            *filter(state.accepts_event, child_reports),
            *cancel_open_calls(state, child_usage, _collect_live_output(log)),
            state.pending_termination,
        ]
        if has_later_user_message:
            events.append(e.RunQueued())
        return events

    await log.commit(select_events)
