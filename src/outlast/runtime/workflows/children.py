"""The steps that are child runs: agents and other workflows."""

from collections.abc import Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.agent import AgentSpec
from outlast.core.builtin_tools import SubAgent
from outlast.core.conversation_state import ConversationState
from outlast.core.messages import Reply
from outlast.core.result import Result
from outlast.core.run_state import RunState
from outlast.core.tool_calls import build_tool_finished
from outlast.core.workflow import WorkflowSpec
from outlast.core.workflow_state import Step, WorkflowState
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.executors.subagent import (
    build_child_start,
    create_child_config,
    drive_child_run,
)
from outlast.runtime.run_session import RunSession
from outlast.runtime.workflows.functions import EMPTY_SIGNATURE, describe_error


class ChildCall(SubAgent):
    """A child run's definition with its prompt, which for a workflow is the encoded input."""

    def __init__(self, agent: AgentSpec, prompt: str) -> None:
        super().__init__(agent)
        self.signature = EMPTY_SIGNATURE
        self.prompt = prompt
        self.error: BaseException | None = None

    def build_result(self, step: Step, event: e.ToolFinished) -> Result:
        details = event.details or {}
        child_id = step.call.child or ""
        if isinstance(self.agent, WorkflowSpec):
            output = self.agent.decode_output(event.output)
        else:
            # The child's own journal is not read, so that a replay does no I/O.
            child = ConversationState(child_id, agent=details["agent"], answer=Reply(event.output))
            output = Result.of(child, "completed", self.agent).output
        status, reason, verified = details["status"], details["reason"], details["verified"]
        return Result(child_id, status, output, step.usage, [], reason, verified)


class ChildStepExecutor:
    """Starts or resumes a step's child run, and reports its status to the workflow."""

    def __init__(self, session: RunSession) -> None:
        self._session = session

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[e.Event]:
        call, child_call = validated_call.call, validated_call.tool
        session = self._session
        state = session.log.state
        assert isinstance(child_call, ChildCall) and call.child and isinstance(state, WorkflowState)
        agent = child_call.agent
        budget = binding.budget.split_remaining(state.usage, len(session.active_tasks))
        config = create_child_config(session, agent, budget)
        start_event = build_child_start(state, agent, child_call.prompt)
        child = session.engine.get_log(call.child)
        if call.attempts > 1:
            await child.catch_up()
            if child.state.seq:  # with a `key`, the prompt may have changed since
                start_event = child.state.started
            if state.steps[call.id].is_reopened:
                await control.requeue_run(child, ["cancelled"])
        await drive_child_run(session, call.id, call.child, config, start_event)
        if waiting := child.state.current_wait:
            pending = child.state.pending
            requests = [e.ApprovalRequested(call.id, pending)] if pending else []
            return [e.ChildWaiting(call.id, waiting.wake_at, waiting.needs_input), *requests]
        child_call.error = config.error
        usage = state.get_unreported_usage(call.id, child.state.usage)
        return [_describe_outcome(build_tool_finished(call, "", "ok", usage), child.state)]


def _describe_outcome(event: e.ToolFinished, child: RunState) -> e.ToolFinished:
    if child.status in ("failed", "cancelled"):
        message = f"Run {child.id} {child.status}. {child.reason}".strip()
        details = describe_error("RunError", message)
        return replace(event, output=f"Error: {message}", outcome="error", details=details)
    details = {
        "status": child.status,
        "reason": child.reason,
        "agent": child.agent,
        "verified": child.verified,
    }
    if isinstance(child, WorkflowState):
        return replace(event, output=child.output or "null", details=details)
    return replace(event, output=child.answer.text if child.answer else "", details=details)


async def is_still_waiting(engine: Engine, run_id: str) -> bool:
    """Return False if the run or a descendant got an input that a crash kept from its parent."""
    log = engine.get_log(run_id)
    await log.catch_up()
    if log.state.status != "waiting":
        return False
    child_ids = list(log.state.open_children)
    return all([await is_still_waiting(engine, child_id) for child_id in child_ids])
