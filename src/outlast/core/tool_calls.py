"""Selection of the next action for each tool call, including calls in doubt after a crash."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Literal

import msgspec

from outlast.core import events as e
from outlast.core.actions import (
    AgentBinding,
    AppendEvents,
    EvaluateApproval,
    RunGuardrail,
    StartCalls,
    ValidatedCall,
    Wait,
)
from outlast.core.builtin_tools import Handoff, ProgramTool, Question, SubAgent, read_result
from outlast.core.call_state import CallState
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.messages import FINAL_ANSWER, Outcome, Reply, Usage
from outlast.core.run_state import RunState
from outlast.core.text import PLACEHOLDER, PLACEHOLDER_ERROR, truncate_to_line
from outlast.core.tool import Tool
from outlast.core.tool_choice import format_requirement

MAX_CRASHES = 3
MAX_SUBAGENT_DEPTH = 5

APPROVAL_EXPIRED_MESSAGE = "Nobody approved this call in time, so it was denied and did not run."
UNKNOWN_OUTCOME_MESSAGE = (
    "The outcome of this call is unknown: it was interrupted, and may or may not have had its "
    "effect. Check before you repeat it."
)


def advance_calls(
    state: ConversationState, binding: AgentBinding, active_tasks: Collection[str]
) -> StartCalls | AppendEvents | RunGuardrail | EvaluateApproval | Wait:
    """Return the next action for the open calls, of which `active_tasks` are being executed."""
    if len(active_tasks) >= len(state.unfinished_calls):
        return Wait()
    if check_action := _select_next_check(state, binding):
        return check_action
    validated_calls: list[ValidatedCall] = []
    events: list[e.Event] = []
    batch = _select_parallel_batch(state.unfinished_calls.values(), binding)
    calls = (
        call for call in batch if not (call.id in active_tasks or call.pending or call.child_wait)
    )
    for call in calls:
        action = select_call_action(state, binding, call)
        match action:
            case ValidatedCall():
                validated_calls.append(action)
            case RunGuardrail() | EvaluateApproval():
                binding.unchecked_calls.extend([call, *calls])
                return action
            case e.HandedOff():
                handoff_message = f"You are now {action.agent}, and have the conversation."
                return AppendEvents([build_tool_finished(call, handoff_message, "ok"), action])
            case _:
                events.append(action)
    if events:
        return AppendEvents(events)
    if validated_calls:
        return StartCalls(validated_calls)
    return Wait() if active_tasks else AppendEvents([e.RunWaiting()])


def predict_startable_calls(
    state: ConversationState, binding: AgentBinding, reply: Reply
) -> list[ValidatedCall]:
    """Return the calls of an unrecorded `reply`, if the next action would be to start them."""
    if state.pending_termination or state.new_models:
        return []
    validated_calls = []
    for call in _select_parallel_batch(state.create_call_states(reply).values(), binding):
        action = select_call_action(state, binding, call)
        if not isinstance(action, ValidatedCall):
            return []
        validated_calls.append(action)
    return validated_calls


def _select_next_check(
    state: ConversationState, binding: AgentBinding
) -> RunGuardrail | EvaluateApproval | None:
    """Return the next guardrail or approval rule to evaluate, starting from the previous call.

    They are evaluated one at a time, so restarting from the first call would take quadratic time.
    """
    while binding.unchecked_calls:
        call = binding.unchecked_calls[0]
        if call.result is None and not call.pending:
            action = select_call_action(state, binding, call)
            if isinstance(action, RunGuardrail | EvaluateApproval):
                return action
        binding.unchecked_calls.popleft()
    return None


def _select_parallel_batch(
    calls: Iterable[CallState], binding: AgentBinding
) -> Iterator[CallState]:
    """Yield the calls before the first `in_order` call, or that call alone if it is first."""
    # A handoff replaces the agent's tools, so it is executed last.
    if binding.agent.handoffs:
        calls = sorted(
            calls, key=lambda call: isinstance(binding.tools.get(call.tool_call.name), Handoff)
        )
    for index, call in enumerate(calls):
        tool = binding.tools.get(call.tool_call.name)
        if tool is not None and tool.in_order:
            if not index:
                yield call
            return
        yield call


def select_call_action(
    state: RunState, binding: AgentBinding, call: CallState
) -> ValidatedCall | RunGuardrail | EvaluateApproval | e.Event:
    """Return what starts `call`, or the check or event that precedes or replaces its start."""
    if isinstance(call.decision, e.CallDenied):
        if call.decision.expired:
            return build_tool_finished(call, APPROVAL_EXPIRED_MESSAGE, "denied")
        reason = f" Their reason: {call.decision.reason}" if call.decision.reason else ""
        if call.in_doubt:
            return build_tool_finished(
                call,
                f"{UNKNOWN_OUTCOME_MESSAGE} A person chose not to run it again.{reason}",
                "unknown",
            )
        return build_tool_finished(
            call, f"A person denied this call, so it did not run.{reason}", "denied"
        )
    if isinstance(state, ConversationState) and state.ignored_tools:
        message = f"Error: this call did not run. {format_requirement(state.ignored_tools)}"
        return build_tool_finished(call, message, "invalid")
    if (tool := binding.tools.get(call.tool_call.name)) is None:
        # Its toolset removed the tool after the call had started.
        if call.attempts:
            return build_tool_finished(call, UNKNOWN_OUTCOME_MESSAGE, "unknown")
        return build_tool_finished(
            call, _format_unknown_tool_error(call.tool_call.name, state, binding), "invalid"
        )
    # The call has no active task, so its task was cancelled externally.
    if call.running:
        return build_tool_finished(call, UNKNOWN_OUTCOME_MESSAGE, "unknown")
    if call.in_doubt:
        on_crash = binding.tools.get(call.name, tool).on_crash
        if on_crash == "report" or call.crashes >= MAX_CRASHES:
            return build_tool_finished(call, UNKNOWN_OUTCOME_MESSAGE, "unknown")
        if on_crash == "ask":
            return request_user_decision(state, call, "in_doubt")
    if call.tool_call.unreadable is not None:
        return build_tool_finished(
            call, _format_malformed_arguments_error(state, call.tool_call.unreadable), "invalid"
        )
    if state.has_redactions and _would_receive_placeholder(call, tool):
        return build_tool_finished(call, PLACEHOLDER_ERROR, "invalid")
    try:
        # Pass a copy, so that a tool that mutates its arguments cannot modify the history.
        arguments = tool.signature.convert_arguments(msgspec.to_builtins(call.arguments))
    except Exception as error:  # A user's validator may raise any exception.
        if call.in_doubt:
            return build_tool_finished(call, UNKNOWN_OUTCOME_MESSAGE, "unknown")
        schema = msgspec.json.encode(tool.spec.parameters).decode()
        error_message = (
            f"Error: invalid arguments. {truncate_to_line(str(error), 1000)}\nThe schema: {schema}"
        )
        return build_tool_finished(call, error_message, "invalid")
    return _check_preconditions(state, binding, call, tool, arguments) or ValidatedCall(
        call, tool, arguments
    )


def _would_receive_placeholder(call: CallState, tool: Tool) -> bool:
    """Return True if `call` must be refused because a secret is missing from its arguments.

    The secret is never substituted back, since the model could then send it anywhere.
    """
    if call.attempts or tool.accepts_placeholders or isinstance(tool, Question):
        return False
    return PLACEHOLDER.encode() in msgspec.json.encode(call.arguments)


def _check_preconditions(
    state: RunState,
    binding: AgentBinding,
    call: CallState,
    tool: Tool,
    arguments: dict[str, object],
) -> RunGuardrail | EvaluateApproval | e.Event | None:
    """Return the action or event that precedes or replaces a valid call's first attempt, if any."""
    if call.attempts:
        return None
    if call.rejection_reason is not None and not call.decision:
        return build_tool_finished(
            call, f"This call was not run. {call.rejection_reason}".strip(), "denied"
        )
    if binding.agent.guardrails and (
        check := _select_guardrail(binding, call, "call", call.current_call)
    ):
        return check
    if isinstance(tool, Question):
        if not isinstance(call.decision, e.CallApproved):
            return request_user_decision(state, call, "question")
        answer = call.decision.answer or "Yes."
        guardrail_note = f"\n\n({call.rejection_reason})" if call.rejection_reason else ""
        return _select_guardrail(binding, call, "prompt", answer) or build_tool_finished(
            call, answer + guardrail_note, "ok"
        )
    if isinstance(call.decision, e.CallApproved) and call.decision.answer is not None:
        # A format 1 journal may contain an answer to a call that is not a question.
        return request_user_decision(state, call, "approval")
    if tool.approval and not call.decision and tool.spec.name not in state.auto_approved_tools:
        if callable(tool.approval) and call.id not in binding.approval_required:
            return EvaluateApproval(ValidatedCall(call, tool, arguments))
        if binding.approval_required.get(call.id, True):
            rule_error = binding.rule_errors.get(call.id, "")
            preview = binding.approval_previews.get(call.id, "")
            return request_user_decision(state, call, "approval", rule_error, preview)
    if isinstance(tool, Handoff):
        if len(state.unfinished_calls) > 1:
            return build_tool_finished(
                call, "Error: only the last of several handoffs is made.", "invalid"
            )
        return e.HandedOff(tool.agent.name)
    is_too_deep = state.started.depth >= MAX_SUBAGENT_DEPTH
    if is_too_deep and isinstance(tool, SubAgent) and not isinstance(tool, ProgramTool):
        error_message = (
            f"Error: sub-agents nest at most {MAX_SUBAGENT_DEPTH} deep. Do this task yourself."
        )
        return build_tool_finished(call, error_message, "invalid")
    return None


def _select_guardrail(
    binding: AgentBinding, call: CallState, subject: Literal["prompt", "call"], value: object
) -> RunGuardrail | None:
    for name, guardrail in binding.agent.guardrails_by_name.items():
        if guardrail.subject == subject and name not in call.checked_guardrails:
            return RunGuardrail(guardrail, value, e.Checked(name, subject, "pass", call_id=call.id))
    return None


def request_user_decision(
    state: RunState,
    call: CallState,
    reason: e.WaitReason,
    rule_error: str = "",
    preview: str = "",
) -> e.ApprovalRequested:
    arguments = call.rewrite.arguments if call.rewrite else call.arguments
    pending = e.Pending(
        call.id, call.name, arguments, reason, state.id, rule_error, preview=preview
    )
    return e.ApprovalRequested(call.id, [pending])


def _format_unknown_tool_error(name: str, state: RunState, binding: AgentBinding) -> str:
    if name == FINAL_ANSWER and binding.agent.output:
        return f"Error: call {FINAL_ANSWER} alone and with valid JSON, once the rest is done."
    specs = state.setup.tools if isinstance(state, ConversationState) and state.setup else []
    deferred_names = [tool.name for tool in specs if tool.kind == "deferred"]
    unlisted_names = {read_result.name, *deferred_names}
    names = ", ".join(name for name in binding.tools if name not in unlisted_names)
    hint = f"The tools are: {names}." if names else "There are no tools: answer in text."
    return f"Error: there is no tool named '{truncate_to_line(name)}'. {hint}"


def _format_malformed_arguments_error(state: RunState, raw_arguments: str) -> str:
    if isinstance(state, ConversationState) and state.is_reply_truncated:
        return "Error: this call was cut off at the output limit, and did not run. Send less."
    return (
        "Error: the arguments are not a valid JSON object, or were cut off, so the call did not "
        f"run. You wrote: {truncate_to_line(raw_arguments, 300)}"
    )


def build_tool_finished(
    call: CallState, output: str, outcome: Outcome, usage: Usage | None = None
) -> e.ToolFinished:
    return e.ToolFinished(call.id, call.tool_call.name, output, outcome, usage=usage)


def cancel_open_calls(
    state: RunState, usage_by_call: Mapping[str, Usage], output_by_call: Mapping[str, str] = {}
) -> list[e.Event]:
    """Return a "cancelled" result for each open call, so that the conversation can continue.

    `output_by_call` has the output that the calls emitted until then.
    """
    events: list[e.Event] = []
    for call in state.open_calls:
        text = _format_cancellation_message(call)
        details = None
        if output := output_by_call.get(call.id, "").rstrip():
            text, details = f"{output}\n[{text}]", {"is_partial": True}
        usage = usage_by_call.get(call.id)
        events.append(
            e.ToolFinished(call.id, call.tool_call.name, text, "cancelled", (), details, usage)
        )
    return events


def _format_cancellation_message(call: CallState) -> str:
    if call.attempts:
        return (
            "This call was cancelled part way. It may have had its effect, and may still be "
            "running. Check before you repeat it."
        )
    return "This call was cancelled before it ran."


def require_tools(state: RunState, names: Container[str]) -> None:
    """Raise UsageError if an open call's tool was offered to the model but is not in `names`.

    Otherwise the missing tool would be reported to the model as its own error.
    """
    for call in state.open_calls:
        name = call.tool_call.name
        if call.is_tool_offered and name not in names and name != FINAL_ANSWER:
            raise UsageError(
                f"This run needs tool '{name}'. Add it to Agent(tools=...) and resume."
            )
