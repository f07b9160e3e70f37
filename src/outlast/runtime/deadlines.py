"""The deadlines of open calls: approvals that expire, and child runs that sleep.

The planner has no clock, so the driver completes its decisions here.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding
from outlast.core.call_state import CallState
from outlast.core.decisions import Decision
from outlast.core.errors import UsageError
from outlast.core.run_state import RunState
from outlast.core.tool import Tool
from outlast.system import clock
lazy from outlast.core.formatting import format_utc_time
lazy from outlast.runtime.run_session import RunSession


def is_due(state: RunState) -> bool:
    """Return True if the run is waiting, and its `wake_at` has passed."""
    wake_at = state.current_wait.wake_at if state.current_wait else None
    return wake_at is not None and wake_at <= clock.get_time()


def list_expired_approvals(state: RunState) -> list[e.CallDenied]:
    """Return a denial for each call of this run whose `approval_timeout` has passed."""
    now = clock.get_time()
    return [
        e.CallDenied(call.id, expired=True)
        for call in state.waitable_calls
        if not call.depends_on_child
        and any(deadline <= now for deadline in _iterate_deadlines(call))
    ]


def add_expirations(state: RunState, decision: Decision) -> list[e.Event]:
    """Return `decision`, after the denials that `always` must not override. Refuse a late one."""
    if isinstance(decision, e.CallDenied):
        return [decision]
    denials = list_expired_approvals(state)
    if any(denial.call_id == decision.call_id for denial in denials):
        call = state.calls[decision.call_id]
        raise UsageError.from_template(
            t"The approval of tool '{call.tool_call.name}' expired at "
            t"{format_utc_time(min(_iterate_deadlines(call)))}, so call {call.id:call} counts as "
            t"denied. Resume run {state.id:run} to continue without it."
        )
    return [*denials, decision]


def add_deadlines(
    events: Sequence[e.Event], state: RunState, binding: AgentBinding
) -> Sequence[e.Event]:
    """Return the planner's `events` with their deadlines, or what is due in place of a wait."""
    if isinstance(events[0], e.RunWaiting):
        needs_input = any(
            call.pending or (call.child_wait and call.child_wait.needs_input)
            for call in state.waitable_calls
        )
        return _list_due_events(state) or [e.RunWaiting(_find_next_deadline(state), needs_input)]
    return [
        add_expiry(event, binding.tools[event.pending[0].name])
        if isinstance(event, e.ApprovalRequested)
        else event
        for event in events
    ]


async def wait_for_change(session: RunSession) -> None:
    """Wait like `session.wait_for_change`, but journal a deadline that passes first."""
    state = session.log.state
    has_waiting_call = len(state.unfinished_calls) > len(session.active_tasks)
    deadline = _find_next_deadline(state) if has_waiting_call else None
    if deadline is None or not session.applies_deadlines:
        await session.wait_for_change()
    elif events := _list_due_events(state):
        await session.commit_decision(events)
    else:
        await clock.wait_until(deadline, session.wait_for_change)


def add_expiry(event: e.ApprovalRequested, tool: Tool) -> e.ApprovalRequested:
    """Return the request for a call of `tool` with the deadline from its `approval_timeout`."""
    [pending] = event.pending
    timeout_seconds = tool.approval_timeout_seconds
    if timeout_seconds is None or pending.reason != "approval":
        return event
    return replace(event, pending=[replace(pending, expires_at=clock.get_time() + timeout_seconds)])


def _list_due_events(state: RunState) -> list[e.Event]:
    now = clock.get_time()
    wake_events = [
        e.ChildWoke(call.id)
        for call in state.waitable_calls
        if call.depends_on_child and any(deadline <= now for deadline in _iterate_deadlines(call))
    ]
    return [*list_expired_approvals(state), *wake_events]


def _find_next_deadline(state: RunState) -> float | None:
    return min(
        (at for call in state.waitable_calls for at in _iterate_deadlines(call)), default=None
    )


def _iterate_deadlines(call: CallState) -> Iterator[float]:
    if call.depends_on_child:
        deadlines = [call.child_wait.wake_at] if call.child_wait else []
    else:
        deadlines = [pending.expires_at for pending in call.pending]
    return filter(None, deadlines)
