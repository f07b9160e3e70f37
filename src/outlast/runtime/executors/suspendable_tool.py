"""Executing a tool that has a `Context`, and so may wait for a user inside `run_agent`.

The run cannot wait while a task of its session is active. The tool's task is therefore moved to the
run's resources, where the next session of this process finds it and lets it continue.
"""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from outlast.core.actions import ValidatedCall
from outlast.core.events import Event
from outlast.core.notes import INTERNAL_PREFIX
from outlast.core.tool import Context
from outlast.core.tool_calls import request_user_decision
from outlast.runtime.executors.child_runs import ChildRunGroup, load_waiting_children
from outlast.runtime.executors.context import create_scope
from outlast.runtime.executors.subagent import ChildDriver, build_wait_events
from outlast.runtime.executors.tool import execute_tool
from outlast.runtime.run_session import RunSession


class _Execution:
    """One execution of a tool's function, which may span several attempts at its call."""

    def __init__(
        self,
        session: RunSession,
        validated_call: ValidatedCall,
        context: Context,
        drive_child: ChildDriver,
    ) -> None:
        call = validated_call.call
        self.attempt = call.attempts
        self.tool = validated_call.tool
        self._timeout_seconds = validated_call.tool.timeout
        self._deadline = asyncio.timeout(self._timeout_seconds)
        self.children: ChildRunGroup[Event] = ChildRunGroup(session, call.id, call.id, drive_child)
        context = dataclasses.replace(context, child_runner=self.children.run_agent)
        if not validated_call.allows_live_output:
            context = dataclasses.replace(context, emit=lambda text: None)
        self.children.start(partial(execute_tool, validated_call, context, self._deadline))

    def suspend(self) -> None:
        self._set_timeout(None)

    def resume(self, session: RunSession, attempt: int) -> None:
        self.attempt = attempt
        self._set_timeout(self._timeout_seconds)
        self.children.resume(session)

    def _set_timeout(self, seconds: float | None) -> None:
        with suppress(RuntimeError):  # the function has finished, or has just timed out
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(None if seconds is None else now + seconds)


@asynccontextmanager
async def _open_suspended_executions() -> AsyncIterator[dict[str, _Execution]]:
    executions: dict[str, _Execution] = {}
    try:
        yield executions
    finally:
        for execution in list(executions.values()):
            await execution.children.cancel()


async def _get_suspended_executions(session: RunSession) -> dict[str, _Execution]:
    """Return the run's suspended executions in this process, by call id."""
    key = f"{INTERNAL_PREFIX}suspended tools"
    return await create_scope(session).keep(key, _open_suspended_executions)


async def execute_with_children(
    session: RunSession,
    validated_call: ValidatedCall,
    context: Context,
    drive_child: ChildDriver,
) -> Sequence[Event]:
    """Execute or continue the tool, until it finishes or its child runs wait."""
    call = validated_call.call
    execution = None
    if call.is_tool_suspended:
        execution = await _resume_execution(session, validated_call)
        if not execution and (events := await _check_restart(session, validated_call)):
            return events
    execution = execution or _Execution(session, validated_call, context, drive_child)
    if not (wait_events := await execution.children.supervise()):
        return [execution.children.get_result()]
    execution.suspend()
    (await _get_suspended_executions(session))[call.id] = execution
    return wait_events


async def _resume_execution(
    session: RunSession, validated_call: ValidatedCall
) -> _Execution | None:
    call = validated_call.call
    execution = (await _get_suspended_executions(session)).pop(call.id, None)
    if execution is None:
        return None
    # Another process may have continued the call since, or a new tool may have replaced this one.
    if execution.attempt + 1 != call.attempts or execution.tool != validated_call.tool:
        await execution.children.cancel()
        return None
    execution.resume(session, call.attempts)
    return execution


async def _check_restart(session: RunSession, validated_call: ValidatedCall) -> Sequence[Event]:
    """Return the events that defer a new execution, after the suspended one was lost."""
    call = validated_call.call
    state = session.log.state
    if validated_call.tool.on_crash == "retry":
        return ()
    child_ids = [key for key, call_id in state.children.open.items() if call_id == call.id]
    if waiting := await load_waiting_children(session, child_ids):
        return build_wait_events(call.id, waiting)
    # The code before `run_agent` would execute twice, and may have had an effect.
    return [request_user_decision(state, call, "in_doubt")]
