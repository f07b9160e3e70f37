"""Executing sub-agents: each call is a child run, which the same engine drives."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, Budget, ValidatedCall
from outlast.core.agent import AgentSpec
from outlast.core.builtin_tools import ProgramTool, SubAgent
from outlast.core.call_state import CallState
from outlast.core.errors import OutlastError
from outlast.core.run_state import RunState
from outlast.core.tool_calls import build_tool_finished
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.loader import ASSISTANT_FACTORY, get_factory_reference
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import RunSession
lazy from outlast.core.result import Result
lazy from outlast.runtime.engine import Engine
lazy from outlast.runtime.programs.executor import execute_program
lazy from outlast.runtime.programs.values import encode_result

type ChildDriver = Callable[[RunSession, str, str, RunConfig, e.RunStarted], Awaitable[RunState]]
"""The signature of `drive_child_run`."""


def get_child_run_id(validated_call: ValidatedCall) -> str | None:
    """Return the id of the run that the call starts, or None if its tool is not a sub-agent."""
    if not isinstance(validated_call.tool, SubAgent):
        return None
    return f"sub_{validated_call.call.id.removeprefix('call_')}"


class SubAgentExecutor:
    """Starts or resumes a call's child run, and reports its status to the parent."""

    def __init__(self, session: RunSession) -> None:
        self._session = session

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[e.Event]:
        call = validated_call.call
        tool = validated_call.tool
        state = self._session.log.state
        assert isinstance(tool, SubAgent) and call.child
        budget = binding.budget.split_remaining(state.usage, len(state.open_children))
        if isinstance(tool, ProgramTool):
            return await execute_program(self._session, validated_call, binding.agent, budget)
        config = create_child_config(self._session, tool.agent, budget)
        start_event = build_child_start(
            state, tool.agent, tool.build_prompt(validated_call.arguments), is_model_call=True
        )
        child = await drive_child_run(self._session, call.id, call.child, config, start_event)
        # An error such as an invalid API key must be fixed before either run continues.
        if isinstance(config.error, OutlastError) and not child.started.is_workflow:
            raise OutlastError(f"Sub-agent {tool.agent.name}: {child.reason}") from config.error
        if child.status == "waiting":
            return build_wait_events(call.id, [child])
        report = replace(_build_report(call, child), redacted=child.has_redactions)
        if state.started.is_program and report.outcome == "ok":
            result, is_text = encode_result(Result.of(child, child.status, tool.agent).output)
            report = replace(report, output=result.text, is_text=is_text)
        return [report]


def create_child_config(session: RunSession, agent: AgentSpec, budget: Budget) -> RunConfig:
    parent = session.config
    return RunConfig(
        agent,
        parent.active_deps,
        replaced_factory=parent.active_factory,
        inherited_models=parent.inherited_models,
        is_streaming=parent.is_streaming,
        root_id=parent.root_id or session.log.id,
        fencing_token=parent.fencing_token,
        budget=budget,
    )


def build_child_start(
    parent: RunState, agent: AgentSpec, prompt: str, is_model_call: bool = False
) -> e.RunStarted:
    started = parent.started
    is_assistant = get_factory_reference(agent) == ASSISTANT_FACTORY
    origin = replace(started.origin, factory=ASSISTANT_FACTORY if is_assistant else "")
    return e.RunStarted(
        agent.name,
        prompt,
        (),
        origin,
        parent.id,
        started.depth + 1,
        metadata=started.metadata,
        is_workflow=isinstance(agent, WorkflowSpec),
        is_internal=started.is_internal or not is_model_call,
    )


async def drive_child_run(
    session: RunSession, call_id: str, child_id: str, config: RunConfig, start_event: e.RunStarted
) -> RunState:
    """Start or resume the run `child_id`, and return its state once it has ended or is waiting.

    Its events reach the parent's watchers under `call_id`. If it fails, `config.error` is the
    cause. Cancelling this coroutine interrupts it, as a crash would.
    """
    log = session.log
    child = session.engine.get_log(child_id)
    await child.catch_up()  # before observing it, so that only new events are forwarded

    def forward_event(event: e.Event) -> None:
        log.emit(e.ChildEvent(call_id, child_id, event))  # type: ignore[arg-type]

    if config.is_streaming or log.journal.shares_live_events:
        child.observers.append(forward_event)
    try:
        await _run_until_idle(session.engine, child, config, start_event)
    finally:
        if forward_event in child.observers:
            child.observers.remove(forward_event)
    # An error such as a full disk has interrupted the child.
    if config.error and child.state.is_active:
        raise config.error
    return child.state


async def _run_until_idle(
    engine: Engine, child: RunLog, config: RunConfig, start_event: e.RunStarted
) -> None:
    try:
        await engine.start_run(child, config, [start_event])
        await engine.wait_until_idle(child.id)
        # A decision may have arrived just as the child became idle.
        while child.state.is_active and not config.error:
            await engine.dispatch_run(child, config)
            await engine.wait_until_idle(child.id)
        if child.state.status != "waiting":
            await engine.close_run(child.id)
    except asyncio.CancelledError:
        await engine.interrupt_run(child.id)
        raise


def build_wait_events(call_id: str, children: Sequence[RunState]) -> list[e.Event]:
    """Return the parent's events for the waiting `children` of a call."""
    waits = [child.current_wait for child in children if child.current_wait]
    wake_at = min((wait.wake_at for wait in waits if wait.wake_at), default=None)
    pending = [item for child in children for item in child.pending]
    events: list[e.Event] = []
    if wake_at or not pending:
        events.append(e.ChildWaiting(call_id, wake_at, any(wait.needs_input for wait in waits)))
    if pending:
        events.append(e.ApprovalRequested(call_id, pending))
    has_redactions = any(child.has_redactions for child in children)
    return [replace(event, redacted=has_redactions) for event in events]


def _build_report(call: CallState, child: RunState) -> e.ToolFinished:
    answer = child.answer.text if child.answer else ""
    if child.status == "completed":
        return build_tool_finished(call, answer, "ok", child.usage)
    message = f"The sub-agent did not finish ({child.status}). {child.reason}\n{answer}".strip()
    return build_tool_finished(call, message, "error", child.usage)
