"""Executing guardrails, and the functions that decide whether a call needs approval."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from outlast.core.actions import AgentBinding, RunGuardrail, ValidatedCall
from outlast.core.approval_rules import ApprovalPreview
from outlast.core.errors import OutlastError
from outlast.core.events import Checked, Event
from outlast.core.guardrails import coerce_to_verdict, record_verdict
from outlast.core.text import truncate_middle
from outlast.core.tool import Context, Tool
from outlast.core.tool_signature import get_parameters
from outlast.runtime.executors.subagent import ChildDriver, drive_child_run
from outlast.runtime.executors.user_errors import USER_CODE_ERRORS, reraise_if_cancelled
from outlast.runtime.run_session import RunSession
from outlast.system import threads
from outlast.system.error_formatting import format_error
lazy from outlast.runtime.executors.child_runs import ChildRunGroup

logger = logging.getLogger(__name__)

_MAX_RULE_ERROR_LENGTH = 1000


class GuardrailExecutor(Protocol):
    async def run_guardrail(self, check: RunGuardrail, context: Context) -> Sequence[Event]:
        """Return the `Checked` event with the guardrail's verdict."""

    async def evaluate_approval(
        self, validated_call: ValidatedCall, binding: AgentBinding, context: Context
    ) -> Sequence[Event]:
        """Store in `binding.approval_required` whether the call needs approval."""


class FunctionGuardrailExecutor:
    """Calls the user's functions. An exception never counts as a pass."""

    async def run_guardrail(self, check: RunGuardrail, context: Context) -> Sequence[Event]:
        function = check.guardrail.function
        try:
            extra_parameters = list(get_parameters(function).values())[1:2]
            takes_context = any(item.default in (item.empty, None) for item in extra_parameters)
            arguments = (check.value, context) if takes_context else (check.value,)
            verdict = coerce_to_verdict(await threads.call_user_function(function, *arguments))
            checked = record_verdict(check.event_template, verdict, check.output)
        except USER_CODE_ERRORS as error:
            reraise_if_cancelled(error)
            # The run fails, and a resume executes the guardrail again.
            raise OutlastError(
                f"Guardrail {check.event_template.guardrail} raised {format_error(error)}. "
                "Fix it and resume."
            ) from error
        return [checked]

    async def evaluate_approval(
        self, validated_call: ValidatedCall, binding: AgentBinding, context: Context
    ) -> Sequence[Event]:
        try:
            result = await threads.call_user_function(
                validated_call.tool.needs_approval, validated_call.arguments, context
            )
            needs_approval = bool(result)
            if isinstance(result, ApprovalPreview):
                binding.approval_previews[validated_call.call.id] = result.text
        except USER_CODE_ERRORS as error:
            reraise_if_cancelled(error)
            message = truncate_middle(
                format_error(error) or type(error).__name__, _MAX_RULE_ERROR_LENGTH
            )
            logger.warning(
                "The approval rule of %s raised %s", validated_call.tool.spec.name, message
            )
            binding.rule_errors[validated_call.call.id] = message
            needs_approval = True
        binding.approval_required[validated_call.call.id] = needs_approval
        return []


class SessionGuardrailExecutor(FunctionGuardrailExecutor):
    """Also gives a guardrail `Context.run_agent`, and validates its verdict against the agent."""

    def __init__(self, session: RunSession, drive_child: ChildDriver = drive_child_run) -> None:
        self._session = session
        self._drive_child = drive_child

    async def run_guardrail(self, check: RunGuardrail, context: Context) -> Sequence[Event]:
        state = self._session.log.state
        template = check.event_template
        position = state.step, template.message, template.call_id
        owner_key = state.id, state.started.at, template.guardrail, template.subject, position
        children: ChildRunGroup[Sequence[Event]] = ChildRunGroup(
            self._session, template.call_id, owner_key, self._drive_child
        )
        context = dataclasses.replace(context, child_runner=children.run_agent)
        children.start(partial(super().run_guardrail, check, context))
        if wait_events := await children.supervise():
            await children.cancel()  # it executes again after the decision
            return wait_events
        match events := children.get_result():
            case [Checked() as checked] if checked.required_tools and not state.started.is_program:
                self._validate_required_tools(checked)
        return events

    def _validate_required_tools(self, checked: Checked) -> None:
        state = self._session.log.conversation
        assert state.setup
        agent = self._session.config.agent.get_agent_by_name(state.agent)
        # The setup omits a disabled tool, which is then not required.
        agent_specs = (item.spec for item in agent.all_tools if isinstance(item, Tool))
        specs = [*state.setup.tools, *agent_specs]
        tool_names = sorted({spec.name for spec in specs})
        if set(checked.required_tools).isdisjoint(tool_names):
            raise OutlastError(
                f"Guardrail {checked.guardrail} has required_tools={list(checked.required_tools)}, "
                f"but the agent's tools are {tool_names}. Fix it and resume."
            )
