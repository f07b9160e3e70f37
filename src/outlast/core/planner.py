"""The planner: a pure function from a run's state to the driver's next action."""

import math
from collections.abc import Collection

from outlast.core import events as e
from outlast.core.actions import (
    AgentBinding,
    AppendEvents,
    Budget,
    CancelChild,
    ConfigureAgent,
    EvaluateApproval,
    RequestModel,
    RunGuardrail,
    StartCalls,
    TerminateRun,
    Wait,
)
from outlast.core.agent import AgentSpec
from outlast.core.compaction import Compaction, select_compaction
from outlast.core.conversation_state import ConversationState
from outlast.core.messages import FINAL_ANSWER, ModelTurn, Reply
from outlast.core.request_builder import build_request
from outlast.core.text import truncate_to_line
from outlast.core.tool_calls import advance_calls
from outlast.core.tool_choice import format_requirement

Action = (
    ConfigureAgent
    | RequestModel
    | Compaction
    | RunGuardrail
    | EvaluateApproval
    | StartCalls
    | AppendEvents
    | CancelChild
    | TerminateRun
    | Wait
)

MODEL_TASK_KEY = "thinking"
"""The key in `active_tasks` of a model request, a compaction or a guardrail."""
MAX_FAILED_STEPS = 8
MAX_REJECTIONS = 4

_FINAL_ANSWER_PROMPT = (
    "You can call no more tools. Answer now with what you have, and say what is left undone."
)
_CONTINUE_PROMPT = "Continue from where you stopped. Your tools are available."
_INCOMPLETE_ANSWER_REASONS = {
    "length": "The answer was cut off at the model's output limit, or for repeating itself. "
    "Resume for the rest, raise max_output_tokens, or send another message.",
    "refused": "The provider refused to answer, or filtered the answer. Send another message.",
}


def select_next_action(
    state: ConversationState, binding: AgentBinding | None, active_tasks: Collection[str] = ()
) -> Action:
    """Return the driver's next action.

    `active_tasks` contains the ids of the calls that this driver is executing, and MODEL_TASK_KEY
    if that task is active.
    """
    if state.pending_termination:
        return TerminateRun(state.pending_termination)
    if MODEL_TASK_KEY in active_tasks:
        return Wait()
    if (
        binding is None
        or binding.agent.name != state.agent
        or (state.new_models and not active_tasks)
    ):
        return ConfigureAgent()
    if state.children.abandoned:
        return CancelChild(state.children.abandoned[0])
    if state.calls:
        return advance_calls(state, binding, active_tasks)
    if state.guardrail_call and state.guardrail_call.depends_on_child:
        return AppendEvents([e.RunWaiting()])
    if state.answer:
        return _validate_answer(state, binding.agent, state.answer)
    return (
        _select_prompt_guardrail(state, binding.agent)
        or _enforce_limits(state, binding)
        or _select_model_action(state, binding)
    )


def _finish_run(status: e.TerminalStatus, reason: str = "") -> AppendEvents:
    return AppendEvents([e.RunFinished(status, reason)])


def _select_prompt_guardrail(state: ConversationState, agent: AgentSpec) -> RunGuardrail | None:
    for message in state.inbox:
        for name, guardrail in agent.guardrails_by_name.items():
            is_applicable = guardrail.subject == "prompt" and message.turn.from_person
            if is_applicable and name not in message.checked_guardrails:
                event_template = e.Checked(name, "prompt", "pass", message=message.seq)
                return RunGuardrail(guardrail, message.turn.text, event_template)
    return None


def _enforce_limits(state: ConversationState, binding: AgentBinding) -> AppendEvents | None:
    if state.rejections > MAX_REJECTIONS and state.inbox:
        return _finish_run(
            "failed",
            f"The model gave no usable reply in {state.rejections} tries. Resume to try again, or "
            f"use another model. It was last told: "
            f"{truncate_to_line(state.inbox[-1].turn.text, 400)}",
        )
    if budget_error := _check_budget(state, binding.budget):
        return _finish_run("stopped", budget_error)
    if state.limit_reason:
        return None
    if state.steps_since_user_message >= binding.agent.max_steps:
        limit_reason = (
            f"The run reached max_steps={binding.agent.max_steps}. Resume it for as many again."
        )
    elif state.failed_steps >= MAX_FAILED_STEPS:
        limit_reason = (
            f"Every call failed for {state.failed_steps} steps in a row. Resume to try again."
        )
    else:
        return None
    return AppendEvents([e.Nudged(_FINAL_ANSWER_PROMPT, "limit", limit_reason)])


def _check_budget(state: ConversationState, budget: Budget) -> str | None:
    tokens = state.usage.total_tokens
    cost = state.usage.cost
    if tokens >= budget.tokens:
        return (
            f"The run has used {tokens:,} of max_tokens={budget.tokens:.0f}. Raise it and resume."
        )
    if cost is None and math.isfinite(budget.cost):
        return (
            "max_cost cannot be enforced: the model's price is unknown. Use max_tokens and resume."
        )
    if cost is not None and cost >= budget.cost:
        return f"The run has cost ${cost:.4f} of max_cost={budget.cost:g}. Raise it and resume."
    return None


def _select_model_action(
    state: ConversationState, binding: AgentBinding
) -> RequestModel | Compaction | AppendEvents:
    if not state.inbox:
        if not state.history.turns:
            return _finish_run("stopped", "A guardrail stopped the only message. Send another.")
        if isinstance(state.history.turns[-1], ModelTurn):
            return AppendEvents([e.Nudged(_CONTINUE_PROMPT, "continue")])
    if compaction := select_compaction(
        state, binding.context_window, has_overflowed=bool(binding.overflow_message)
    ):
        return compaction
    if binding.overflow_message:
        return _finish_run(
            "failed",
            f"{binding.overflow_message}\nThe request cannot be compacted further. "
            "Shorten the prompt, the "
            "instructions or the tools, or resume with a model that has a larger context window.",
        )
    return RequestModel(build_request(state), state.seq)


def _validate_answer(
    state: ConversationState, agent: AgentSpec, answer: Reply
) -> AppendEvents | RunGuardrail:
    if state.must_continue:
        return AppendEvents([e.Nudged(_CONTINUE_PROMPT, "continue")])
    if not (answer.text.strip() or state.is_answer_from_tool):
        if answer.finish == "refused" or state.limit_reason:
            return _finish_run(
                "stopped", state.limit_reason or _INCOMPLETE_ANSWER_REASONS["refused"]
            )
        cause = " It ended at the output limit, so think less." if answer.finish == "length" else ""
        return AppendEvents(
            [e.Nudged(f"Your reply was empty.{cause} Go on, or answer.", "mistake")]
        )
    if state.ignored_tools:
        return AppendEvents([e.Nudged(format_requirement(state.ignored_tools), "mistake")])
    try:
        value = agent.output.parse_answer(answer.text) if agent.output else answer.text
    except Exception as error:  # A user's validator may raise any exception.
        error_message = (
            f"That answer is invalid: {error}\nCall {FINAL_ANSWER} with a corrected one."
        )
        return AppendEvents([e.Nudged(error_message, "mistake")])
    for name, guardrail in agent.guardrails_by_name.items():
        if guardrail.subject == "answer" and name not in state.passed_answer_guardrails:
            return RunGuardrail(guardrail, value, e.Checked(name, "answer", "pass"), agent.output)
    reason = state.limit_reason or _INCOMPLETE_ANSWER_REASONS.get(answer.finish, "")
    released_text = answer.text if state.is_answer_withheld else ""
    return AppendEvents(
        [e.RunFinished("stopped" if reason else "completed", reason, released_text)]
    )
