"""The workflow loop: the function runs until it is blocked, and then its steps are executed."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from outlast.core import events as e
from outlast.core.actions import AgentBinding, EvaluateApproval, RunGuardrail
from outlast.core.errors import OutlastError
from outlast.core.messages import Outcome
from outlast.core.tool_calls import build_tool_finished
from outlast.core.workflow_state import Step, WorkflowState
from outlast.runtime import control
from outlast.runtime.dependencies import load_deps
from outlast.runtime.driver import Driver
from outlast.runtime.engine import Engine
from outlast.runtime.executors.child_runs import cancel_abandoned_child
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.dispatch import CallDispatcher, ConcurrentCallDispatcher
from outlast.runtime.executors.guardrail import SessionGuardrailExecutor
from outlast.runtime.executors.tool import FunctionToolExecutor, ToolExecutor, ToolRouter
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import LiveSession, validate_and_run
from outlast.runtime.workflows import suspension
from outlast.runtime.workflows.children import ChildCall, ChildStepExecutor, is_still_waiting
from outlast.runtime.workflows.context import start_function
from outlast.runtime.workflows.replay import Replay
from outlast.runtime.workflows.steps import StepPlanner
from outlast.system import clock
from outlast.system.error_formatting import format_error
lazy from outlast.runtime.programs.driver import ProgramDriver

FAILURE_GRACE_SECONDS = 5.0
"""How long the executing steps may take to finish once the function has raised."""
_MAX_RESIDENT_WAIT_SECONDS = 0.1
"""A shorter wait costs less than releasing the run and replaying it."""


def create_workflow_driver(
    engine: Engine,
    log: RunLog,
    config: RunConfig,
    create_tool_executor: Callable[[LiveSession], ToolExecutor] = FunctionToolExecutor,
) -> Driver:
    """Return a driver that executes the workflow's real steps and child runs."""
    session = LiveSession(engine, log, config)
    if log.state.started.is_program:
        return ProgramDriver(session, create_tool_executor(session))
    executor = ToolRouter({ChildCall: ChildStepExecutor(session)}, create_tool_executor(session))
    return WorkflowDriver(session, ConcurrentCallDispatcher(session, executor))


class WorkflowDriver:
    """Drives a workflow's run. A drive executes the function from its start, or continues it."""

    _replay: Replay
    _planner: StepPlanner
    _function_task: asyncio.Task[str]

    def __init__(self, session: LiveSession, call_dispatcher: CallDispatcher) -> None:
        self._session = session
        assert isinstance(session.log.state, WorkflowState)
        self._state = session.log.state
        self._call_dispatcher = call_dispatcher
        config = session.config
        budget = config.budget.apply_limits(config.agent.max_tokens, config.agent.max_cost)
        self._binding = AgentBinding(config.agent, {}, 0, budget)

    async def drive(self, is_new: bool) -> None:
        await validate_and_run(self._session, self._run_loop, is_new)

    async def _run_loop(self) -> None:
        session = self._session
        await self._start_function()
        session.log.observers.append(self._planner.handle_event)
        try:
            while await session.synchronize():
                if session.check_task_errors():
                    await session.wait_for_change()
                elif self._state.pending_termination:
                    await session.cancel_tasks()
                    await control.terminate_run(
                        session.engine, session.log, session.verify_ownership
                    )
                elif abandoned_ids := self._state.children.abandoned:
                    await cancel_abandoned_child(session, abandoned_ids[0])
                else:
                    await self._advance()
        finally:
            session.log.observers.remove(self._planner.handle_event)
            suspension.release_function(session, self._state, self._replay, self._function_task)

    async def _start_function(self) -> None:
        session, state = self._session, self._state
        await load_deps(session.config, session.config.agent, session.log)
        if failed_ids := state.failed_call_ids:
            await session.append(*(e.StepReopened(id, at=clock.get_time()) for id in failed_ids))
        stale_ids = await self._find_stale_children()
        if suspended := suspension.take_function(session, state):
            self._replay, self._function_task = suspended.replay, suspended.task
        else:
            self._replay = Replay(state, state.started.at)
            self._function_task = start_function(self._replay, session)
        self._replay.scheduler.on_ready = session.notify_change
        self._planner = self._create_planner()
        self._planner.due_child_ids.update(stale_ids)

    def _create_planner(self) -> StepPlanner:
        return StepPlanner(self._state, self._replay, self._binding)

    async def _find_stale_children(self) -> list[str]:
        """Return the steps that are recorded as waiting for an input that has since arrived."""
        steps = [self._state.steps[call.id] for call in self._state.open_calls]
        return [
            step.id
            for step in steps
            if step.call.child
            and (step.call.pending or (step.call.child_wait and step.call.child_wait.needs_input))
            and not await is_still_waiting(self._session.engine, step.call.child)
        ]

    async def _advance(self) -> None:
        """Let the function proceed, and then perform one action."""
        session, replay = self._session, self._replay
        replay.advance()
        if self._function_task.done():
            await self._finish_run()
        elif replay.scheduler.host_tasks or session.engine.is_draining:
            await session.wait_for_change()
        elif replay.abandoned:
            requests, replay.abandoned = replay.abandoned, []
            await self._cancel_steps([request.step for request in requests if request.step])
        elif await self._start_steps() or replay.match_held_call():
            return
        elif replay.blocking_seq and not session.active_tasks:
            replay.skip_unclaimed_results()
        elif not await self._end_next_wait():
            await self._wait()

    async def _start_steps(self) -> bool:
        """Record the new steps and start those that can. Return False if there are none."""
        session = self._session
        batch = self._planner.select_batch(session.active_tasks)
        if not (batch.events or batch.calls or batch.checks):
            return False
        has_write = bool(batch.events or batch.calls)
        if has_write and not await self._call_dispatcher.start_calls(
            batch.calls, self._binding, *batch.events
        ):
            return True
        self._planner.record_batch(batch)
        self._planner.due_child_ids.difference_update(item.call.id for item in batch.calls)
        for call_id, check in batch.checks.items():
            session.start_task(call_id, partial(self._run_check, call_id, check))
        return True

    async def _run_check(
        self, call_id: str, check: RunGuardrail | EvaluateApproval
    ) -> Sequence[e.Event]:
        executor = SessionGuardrailExecutor(self._session)
        context = create_context(self._session, call_id)
        if isinstance(check, RunGuardrail):
            return await executor.run_guardrail(check, context)
        return await executor.evaluate_approval(check.validated_call, self._binding, context)

    async def _end_next_wait(self) -> bool:
        """Deliver the earliest signal or deadline, and return False if none is due.

        One is journaled at a time, because the function may react by cancelling another wait,
        which must then not consume a signal.
        """
        waits = self._planner.waits
        signal, deadline = waits.find_next_signal(), waits.find_next_deadline()
        if self._replay.blocking_seq:
            return False
        is_due = deadline is not None and deadline[0] <= clock.get_time()
        event: e.Event
        if signal and not (deadline and is_due and deadline[0] < signal[0].at):
            event = build_tool_finished(signal[1].call, signal[0].value, "ok")
        elif not (deadline and is_due):
            return False
        elif (step := deadline[1]).call.depends_on_child:
            waits.remove_next_deadline()
            self._planner.due_child_ids.add(step.id)
            self._planner.enqueue_step(step.id)
            return True
        elif step.call.pending:
            event = e.CallDenied(step.id, expired=True)
        else:
            outcome: Outcome = "ok" if step.scheduled.kind == "timer" else "timeout"
            event = e.ToolFinished(step.id, step.scheduled.name, "null", outcome)
        await self._session.commit_decision([event])
        return True

    async def _wait(self) -> None:
        """Wait for a step to finish or, if none is executing, release the run."""
        session, replay = self._session, self._replay
        deadline = None if replay.blocking_seq else self._planner.waits.find_next_deadline()
        wake_at = deadline[0] if deadline else None
        if not session.active_tasks:
            replay.raise_if_diverged()
            is_imminent = wake_at and self._should_stay_resident(wake_at - clock.get_time())
            # With no awaited step, the function waits for an object that other code shares.
            if replay.awaited and not is_imminent:
                steps = (request.step for request in replay.awaited.values() if request.step)
                await session.commit_decision([e.RunWaiting(wake_at, any(map(needs_input, steps)))])
                return
        if wake_at is None:
            await session.wait_for_change()
        else:
            await clock.wait_until(wake_at, session.wait_for_change)

    def _should_stay_resident(self, wait_seconds: float) -> bool:
        return wait_seconds < _MAX_RESIDENT_WAIT_SECONDS

    async def _cancel_steps(self, steps: list[Step]) -> None:
        session = self._session
        await session.cancel_tasks([step.id for step in steps])
        calls = [step.call for step in steps if not step.finished]
        await session.append(*await control.cancel_calls(session.engine, self._state, calls))

    async def _wait_for_active_steps(self) -> None:
        session = self._session
        while await session.synchronize() and session.active_tasks and not session.must_stop:
            await session.wait_for_change()

    async def _finish_run(self) -> None:
        session, state, task = self._session, self._state, self._function_task
        error = _get_error(task)
        if error:
            # The other steps finish first, so that one error does not lose their results.
            with suppress(TimeoutError):
                async with asyncio.timeout(FAILURE_GRACE_SECONDS):
                    await self._wait_for_active_steps()
        if state.unfinished_calls:
            await self._cancel_steps([state.steps[id] for id in state.unfinished_calls])
        if session.must_stop or state.children.abandoned:
            return
        if error:
            session.config.error = error
            events = [
                e.WorkflowEnded(None, self._replay.list_uncaught_call_ids(error)),
                e.RunFinished("failed", _format_reason(error)),
            ]
        else:
            events = [e.WorkflowEnded(task.result()), e.RunFinished("completed")]
        await session.commit_decision(events)


def needs_input(step: Step) -> bool:
    return (
        step.call.child_wait.needs_input if step.call.child_wait else step.scheduled.kind != "timer"
    )


def _get_error(task: asyncio.Task[str]) -> BaseException | None:
    if task.cancelled():
        return OutlastError(
            "The workflow raised CancelledError, probably by awaiting a task that it had "
            "cancelled. Catch the error there, and resume."
        )
    return task.exception()


def _format_reason(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(_format_reason, error.exceptions[:10]))
    return format_error(error)
