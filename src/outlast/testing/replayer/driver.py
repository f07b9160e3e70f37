"""Assembling the real `ConversationDriver` from the replay's session and executors."""

from collections.abc import Collection, Sequence
from functools import partial

from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.builtin_tools import ProgramTool, SubAgent
from outlast.core.events import Event, RunStarted
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.driver import ConversationDriver
from outlast.runtime.engine import Engine
from outlast.runtime.executors.dispatch import ConcurrentCallDispatcher, MiddlewareToolExecutor
from outlast.runtime.executors.guardrail import SessionGuardrailExecutor
from outlast.runtime.executors.tool import FunctionToolExecutor, ToolExecutor, route_builtin_tools
from outlast.runtime.export import EventsByRunId
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_session import RunSession
from outlast.testing.replayer.diff import Difference, MissingRunDifference
from outlast.testing.replayer.executors import (
    ReplayModelExecutor,
    ReplaySetupExecutor,
    ReplayToolExecutor,
)
from outlast.testing.replayer.session import ReplaySession
lazy from outlast.runtime.programs.executor import create_program_config
lazy from outlast.testing.replayer.programs import ProgramReplayer
lazy from outlast.testing.replayer.workflows import WorkflowReplayer


async def replay_run(
    engine: Engine, run_id: str, config: RunConfig, runs: EventsByRunId, live_tools: Collection[str]
) -> RunState:
    """Replay `runs[run_id]` and its sub-agents. Return its final state, or raise `Difference`."""
    session = ReplaySession(engine, run_id, config, runs[run_id])
    replay_child = partial(_replay_child, runs, live_tools)
    start_event = runs[run_id][0]
    assert isinstance(start_event, RunStarted)
    is_workflow = isinstance(config.agent, WorkflowSpec)
    if start_event.is_workflow != is_workflow or (
        is_workflow and start_event.agent != config.agent.name
    ):
        kinds = "agent", "workflow"
        raise Difference(
            f"the record is of the {kinds[start_event.is_workflow]} '{start_event.agent}', "
            f"not the {kinds[is_workflow]} '{config.agent.name}'."
        )
    if is_workflow:
        replayer_class = ProgramReplayer if start_event.is_program else WorkflowReplayer
        await replayer_class(session, runs[run_id], live_tools, replay_child).replay_run()
        return session.log.state
    guardrail_executor = SessionGuardrailExecutor(session, replay_child)
    function_executor = route_builtin_tools(session, FunctionToolExecutor(session, replay_child))
    live_executor = MiddlewareToolExecutor(session, function_executor, guardrail_executor)
    tool_executor = ReplayToolExecutor(session, live_tools, live_executor)
    driver = ConversationDriver(
        session,
        ReplaySetupExecutor(session),
        ReplayModelExecutor(session),
        ReplayCallDispatcher(session, runs, live_tools, tool_executor),
        guardrail_executor,
    )
    await driver.drive(is_new=True)
    return session.log.state


async def _replay_child(
    runs: EventsByRunId,
    live_tools: Collection[str],
    session: RunSession,
    call_id: str,
    child_id: str,
    config: RunConfig,
    start_event: RunStarted,
) -> RunState:
    """Replay a child of `run_agent` or `run_workflow` once, to its end."""
    if child_id not in runs:
        prompt = truncate_to_line(start_event.prompt)
        raise MissingRunDifference(
            f"the record has no child run of '{start_event.agent}' for: {prompt}"
        )
    if log := await session.engine.find_log(child_id):
        await log.catch_up()
        return log.state
    return await replay_run(session.engine, child_id, config, runs, live_tools)


class ReplayCallDispatcher:
    """Starts one call at a time, since the recorded retries may have started in any order."""

    def __init__(
        self,
        session: ReplaySession,
        runs: EventsByRunId,
        live_tools: Collection[str],
        tool_executor: ToolExecutor,
    ) -> None:
        self._session = session
        self._runs = runs
        self._live_tools = live_tools
        self._dispatcher = ConcurrentCallDispatcher(session, tool_executor)

    async def start_calls(
        self, calls: Sequence[ValidatedCall], binding: AgentBinding, *preceding: Event
    ) -> bool:
        engine = self._session.engine
        recorded_call_id = getattr(self._session.get_next_event(), "call_id", "")
        validated_call = next(
            (item for item in calls if item.call.id == recorded_call_id), calls[0]
        )
        has_started = await self._dispatcher.start_calls([validated_call], binding, *preceding)
        child_id = validated_call.call.child
        # A child is replayed once, to its end, including the decisions that it waited for.
        if child_id and child_id in self._runs and not await engine.find_log(child_id):
            config = self._create_child_config(validated_call, calls, binding)
            await replay_run(engine, child_id, config, self._runs, self._live_tools)
        return has_started

    def _create_child_config(
        self, validated_call: ValidatedCall, batch: Sequence[ValidatedCall], binding: AgentBinding
    ) -> RunConfig:
        assert isinstance(validated_call.tool, SubAgent)
        parent = self._session.config
        state = self._session.log.state
        # The recorded run started all of `batch` at once, and divided its budget accordingly.
        call_ids = {item.call.id for item in batch if isinstance(item.tool, SubAgent)}
        call_ids |= {call.id for call in state.open_calls if call.child}
        budget = binding.budget.split_remaining(state.usage, len(call_ids))
        if isinstance(validated_call.tool, ProgramTool):
            return create_program_config(self._session, validated_call.tool, binding.agent, budget)
        root_id = parent.root_id or state.id
        return RunConfig(
            validated_call.tool.agent,
            parent.active_deps,
            replaced_factory=parent.active_factory,
            is_streaming=False,
            root_id=root_id,
            budget=budget,
        )
