"""The workflow loop of a program, whose steps are checked and executed as an agent's calls are."""

from typing import override

from outlast.core import events as e
from outlast.core.actions import AgentBinding
from outlast.core.call_state import CallState
from outlast.core.tool import Tool
from outlast.core.tool_calls import request_user_decision, select_call_action
from outlast.core.workflow_state import WorkflowState
from outlast.journal import codec
from outlast.runtime.deadlines import add_expiry
from outlast.runtime.executors.dispatch import ConcurrentCallDispatcher, MiddlewareToolExecutor
from outlast.runtime.executors.guardrail import SessionGuardrailExecutor
from outlast.runtime.executors.tool import ToolExecutor, route_builtin_tools
from outlast.runtime.programs.program import Program
from outlast.runtime.run_session import LiveSession
from outlast.runtime.workflows.driver import WorkflowDriver, needs_input
from outlast.runtime.workflows.replay import Replay, StepRequest
from outlast.runtime.workflows.steps import StepAction, StepBatch, StepPlanner, needs_crash_decision
from outlast.system import clock

_RESIDENT_SECONDS_PER_STEP = 0.02
"""Well above the time that it takes to replay one step."""


class ProgramDriver(WorkflowDriver):
    def __init__(self, session: LiveSession, function_executor: ToolExecutor) -> None:
        router = route_builtin_tools(session, function_executor)
        executor = MiddlewareToolExecutor(session, router, SessionGuardrailExecutor(session))
        super().__init__(session, ConcurrentCallDispatcher(session, executor))

    @override
    def _create_planner(self) -> StepPlanner:
        config = self._session.config
        assert isinstance(config.agent, Program) and config.agent_session
        self._binding.tools = config.agent.enabled_functions
        return _ProgramPlanner(
            self._state,
            self._replay,
            self._binding,
            config.agent.limits.max_concurrency,
            config.agent_session.log.state.auto_approved_tools,
        )

    @override
    def _should_stay_resident(self, wait_seconds: float) -> bool:
        # A released program is replayed, so a loop with a sleep would take quadratic time.
        steps = (request.step for request in self._replay.awaited.values() if request.step)
        return super()._should_stay_resident(wait_seconds) or (
            wait_seconds < len(self._state.steps) * _RESIDENT_SECONDS_PER_STEP
            and not (clock.is_skipping or any(map(needs_input, steps)))
        )

    @override
    async def _finish_run(self) -> None:
        # The model must learn the outcome of each call that has started.
        await self._wait_for_active_steps()
        if not self._session.check_task_errors():
            await super()._finish_run()


class _ProgramPlanner(StepPlanner):
    def __init__(
        self,
        state: WorkflowState,
        replay: Replay,
        binding: AgentBinding,
        max_concurrency: int,
        approved_names: set[str],
    ) -> None:
        """`approved_names` are the tools that were approved with `always` in the agent's run."""
        super().__init__(state, replay, binding)
        self._max_active_steps = max_concurrency
        self._approved_names = approved_names

    @override
    def _get_tool(self, request: StepRequest) -> Tool | None:
        return self._binding.tools.get(request.name) if request.target else None

    @override
    def _add_call(self, batch: StepBatch, request: StepRequest, call: CallState) -> None:
        # Every attempt gets the journaled arguments, so a call with a secret is recorded first.
        if request.step is None and codec.sanitize_value(request.arguments) != request.arguments:
            batch.free_slot_count = 0
        else:
            super()._add_call(batch, request, call)

    @override
    def _select_call_action(self, request: StepRequest, call: CallState) -> StepAction:
        tools = self._binding.tools
        tool = tools.get(call.name)
        # A program cannot check whether a call had its effect, and its error handler might retry.
        is_denied = isinstance(call.decision, e.CallDenied)
        if tool and not is_denied and needs_crash_decision(call, tool):
            return request_user_decision(self._state, call, "in_doubt")
        if request.name in self._approved_names:
            self._binding.approval_required[call.id] = False
        action = select_call_action(self._state, self._binding, call)
        if tool and isinstance(action, e.ApprovalRequested):
            return add_expiry(action, tool)
        return action
