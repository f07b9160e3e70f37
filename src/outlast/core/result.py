"""`Result`: the status, output and usage of an idle run."""

import json
from dataclasses import dataclass
from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.events import Pending, Status
from outlast.core.messages import FINAL_ANSWER, Usage
from outlast.core.output_schema import decode_answer
from outlast.core.run_state import RunState
from outlast.core.workflow import WorkflowSpec, mask_secrets
lazy from outlast.core.workflow_state import WorkflowState


@dataclass(frozen=True, slots=True)
class Result[OutputT = Any]:
    id: str
    status: Status
    output: OutputT
    """The answer, typed by `output_type`. None if there is none yet."""
    usage: Usage
    pending: list[Pending]
    """The calls that wait for a user."""
    reason: str = ""
    """Why the run stopped or failed."""
    verified: bool | None = None
    """Whether a guardrail, such as the assistant's, confirmed that the work ran without error."""

    @staticmethod
    def of(state: RunState, status: Status, agent: AgentSpec | None = None) -> Result:
        output: Any = _decode_output(state, agent) if status in ("completed", "stopped") else None
        return Result(
            state.id, status, output, state.usage, state.pending, state.reason, state.verified
        )


def _decode_output(state: RunState, agent: AgentSpec | None) -> Any:
    if not isinstance(state, ConversationState):
        assert isinstance(state, WorkflowState)
        output_text = mask_secrets(state.output or "null")
        return (
            agent.decode_output(output_text)
            if isinstance(agent, WorkflowSpec)
            else json.loads(output_text)
        )
    # Only a final tool completes a run with an empty answer.
    if not state.answer or not (state.answer.text.strip() or state.status == "completed"):
        return None
    text = state.answer.text
    output = agent.get_agent_by_name(state.agent).output if agent else None
    if output:
        try:
            return output.parse_answer(text, is_stored=True)
        except ValueError as error:
            raise UsageError(
                f"The stored answer of run {state.id} does not match the current output_type "
                f"({error}). Use a new id, or read it with runtime.get(id)."
            ) from None
    is_typed = state.setup and any(tool.name == FINAL_ANSWER for tool in state.setup.tools)
    return decode_answer(text) if is_typed and not agent else text
