"""Replaying a program of `code_mode`, whose steps pass through today's guardrails and tools."""

from functools import cached_property
from typing import override

import msgspec

from outlast.core import events as e
from outlast.core.actions import RunGuardrail
from outlast.core.builtin_tools import Question, SubAgent
from outlast.core.call_state import CallState
from outlast.core.messages import Json
from outlast.core.tool import Tool
from outlast.core.tool_calls import select_call_action
from outlast.core.workflow_state import Step
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.dispatch import MiddlewareToolExecutor
from outlast.runtime.executors.guardrail import SessionGuardrailExecutor
from outlast.runtime.executors.tool import ToolExecutor
from outlast.runtime.programs.program import Program
from outlast.runtime.workflows.children import ChildCall
from outlast.testing.replayer.diff import diff_events
from outlast.testing.replayer.workflows import StepStart, WorkflowReplayer


class ProgramReplayer(WorkflowReplayer):
    @override
    async def _compare_call(
        self, step: Step, target: object, start: StepStart | None, was_approval_needed: bool | None
    ) -> None:
        assert isinstance(target, Program)
        self._binding.tools = target.enabled_functions
        await self._compare_verdicts(step)
        tool = target.functions.get(step.scheduled.name)
        if tool is None or (start is None and was_approval_needed is None):
            return
        is_compared = not (isinstance(tool, Question) or step.call.rewrite or self._is_waived(step))
        if was_approval_needed is not None and is_compared:
            arguments = self._convert_arguments(step, tool, step.scheduled.arguments)
            await self._compare_approval(step, tool, arguments, was_approval_needed)
        if start is None:
            return
        arguments = self._convert_arguments(step, tool, step.call.arguments)
        if isinstance(tool, SubAgent) and step.call.child:
            child_call = ChildCall(tool.agent, tool.build_prompt(arguments))
            await self._compare_child(step, child_call, start)
        elif step.call.name in self._live_tools:
            await self._compare_result(step, tool, arguments, start)

    @override
    def _create_tool_executor(self) -> ToolExecutor:
        executor = super()._create_tool_executor()
        return MiddlewareToolExecutor(self._session, executor, self._guardrail_executor)

    @cached_property
    def _guardrail_executor(self) -> SessionGuardrailExecutor:
        return SessionGuardrailExecutor(self._session, self._replay_child)

    @cached_property
    def _recorded_verdicts(self) -> dict[tuple[str, str], e.Checked]:
        verdicts = (event for event in self._events if isinstance(event, e.Checked))
        return {(event.call_id, event.guardrail): event for event in verdicts}

    def _is_waived(self, step: Step) -> bool:
        """Return True if an earlier approval with `always` covered the step."""
        agent_session = self._session.config.agent_session
        assert agent_session
        return step.scheduled.name in agent_session.log.state.auto_approved_tools

    def _convert_arguments(self, step: Step, tool: Tool, arguments: Json) -> Json:
        try:
            return tool.signature.convert_arguments(msgspec.to_builtins(arguments))
        except Exception as error:  # A user's validator may raise any exception.
            message = f"the arguments of {step.scheduled.name} are invalid today: {error}"
            raise self._build_difference(step, message) from None

    async def _compare_verdicts(self, step: Step) -> None:
        call = CallState(step.call.tool_call, is_tool_offered=False)
        context = create_context(self._session, step.id)
        while isinstance(
            check := select_call_action(self._state, self._binding, call), RunGuardrail
        ):
            template = check.event_template
            recorded = self._recorded_verdicts.get((step.id, template.guardrail))
            if not (recorded or step.call.attempts):
                return  # the recorded call ended before this guardrail
            (verdict,) = await self._guardrail_executor.run_guardrail(check, context)
            if message := diff_events(recorded or template, verdict):
                raise self._build_difference(step, message)
            if recorded and recorded.action != "pass":
                return
            call.checked_guardrails |= {template.guardrail}
