"""Human-readable formatting of events."""

import json
import time

from outlast.core import events as e
from outlast.core.guardrails import Evidence
from outlast.core.messages import Json
from outlast.core.text import sanitize_for_terminal, truncate_to_line

STOPPED_MARKER = "(stopped before the end of the reply)"

_EVIDENCE_LABELS: dict[str, str] = {
    Evidence.RUN: "Ran without error",
    Evidence.PAGE: "Opened in the browser without error",
    Evidence.EXAMPLES: "Matched your examples",
}


def format_tool_call(name: str, arguments: Json, max_length: int = 160) -> str:
    formatted_arguments = (
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()
    )
    return truncate_to_line(f"{name}({', '.join(formatted_arguments)})", max_length)


def format_pending_call(pending: e.Pending) -> str:
    # The arguments are never truncated, because the user must see all that they approve.
    call = sanitize_for_terminal(
        f"{pending.name}({json.dumps(pending.arguments, ensure_ascii=False)})"
    )
    explanations = {
        "approval": "needs approval",
        "in_doubt": "was cut short by a crash, and may have had its effect",
        "question": "waits for an answer",
    }
    if pending.rule_error:
        explanations["approval"] += (
            f" because its approval rule raised {truncate_to_line(pending.rule_error, 1000)}"
        )
    deadline = f" by {format_utc_time(pending.expires_at)}" if pending.expires_at else ""
    preview = f"\n{sanitize_for_terminal(pending.preview)}" if pending.preview else ""
    return f"{call} {explanations[pending.reason]}{deadline} [{pending.call_id}]{preview}"


def format_event(event: e.Event) -> str:
    return sanitize_for_terminal(_format_unsanitized(event))


def _format_unsanitized(event: e.Event) -> str:
    match event:
        case e.RunStarted():
            return f"{event.agent} started: {truncate_to_line(event.prompt)}"
        case e.RunForked():
            return f"forked from {event.source} after step {event.step}"
        case e.RunResumed(after_crash=True):
            return "resumed after an interruption"
        case e.RunWaiting():
            activity = "waiting for input" if event.needs_input else "sleeping"
            return activity + _format_deadline(event.wake_at)
        case e.RunFinished():
            return f"{event.status}: {event.reason}" if event.reason else event.status
        case e.AgentSet(setup=setup):
            tools = ", ".join(tool.name for tool in setup.tools) or "none"
            return f"model: {setup.models[0]['spec']}; tools: {truncate_to_line(tools)}"
        case e.HandedOff():
            return f"handed over to {event.agent}"
        case e.Noted():
            return f"noted {event.key}: {truncate_to_line(str(event.value))}"
        case e.MessageSent():
            return f"message: {truncate_to_line(event.text)}"
        case e.CallApproved():
            return f"{event.call_id} {'answered' if event.answer else 'approved'} by {event.by}"
        case e.CallDenied(expired=True):
            return f"{event.call_id} denied: its approval expired"
        case e.CallDenied():
            return f"{event.call_id} denied by {event.by}: {event.reason or 'no reason given'}"
        case e.ModelReplied(reply=reply):
            calls = (
                f"→ {format_tool_call(call.name, call.arguments)}" for call in reply.tool_calls
            )
            marker = STOPPED_MARKER if reply.finish == "cancelled" else ""
            text = (
                "\n".join(filter(None, [reply.text.strip(), *calls, marker])) or "(an empty reply)"
            )
            if count := len(reply.omitted_images):
                subject = "an image was" if count == 1 else f"{count} images were"
                return f"({subject} omitted after the provider's refusal)\n{text}"
            return text
        case e.RequestFailed():
            return _format_request_failure(event)
        case e.Nudged():
            return f"told the model: {event.text}"
        case e.Checked():
            verdicts = {"pass": "passed", "revise": "sent back", "stop": "stopped"}
            verdict = verdicts.get(event.action, "replaced")
            if (event.subject, event.action) == ("prompt", "revise"):
                verdict = "added a note to"
            reason = (
                f": {truncate_to_line(format_verdict_reason(event), 300)}" if event.reason else ""
            )
            return f"{event.guardrail} {verdict} the {event.subject}{reason}"
        case e.Compacted(summary=None):
            return f"cleared the tool output of {event.turns} old turns"
        case e.Compacted():
            return f"summarised {event.turns} old turns"
        case e.ApprovalRequested():
            return "\n".join(map(format_pending_call, event.pending))
        case e.ToolStarted():
            attempt = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            return f"running {event.name}{attempt}"
        case e.CallRewritten():
            return f"middleware changed the call to {format_tool_call(event.name, event.arguments)}"
        case e.ChildRunStarted():
            return f"started the child run {event.child}"
        case e.AttemptFailed():
            return f"{event.name} failed and will be tried again: {truncate_to_line(event.error)}"
        case e.ToolFinished():
            outcome = "" if event.outcome == "ok" else f" ({event.outcome})"
            return f"← {event.name}{outcome}: {truncate_to_line(event.output, 200)}"
        case e.StepScheduled(kind="timer"):
            return f"→ {event.name}{_format_deadline(event.wake_at)}"
        case e.StepScheduled(kind="signal"):
            return f"→ wait for signal {event.name}{_format_deadline(event.wake_at)}"
        case e.StepScheduled():
            return f"→ {format_tool_call(event.name, event.arguments)}"
        case e.SignalSent():
            return f"signal {event.name}: {truncate_to_line(event.value)}"
        case e.WorkflowEnded(output=str(output)):
            return f"returned {truncate_to_line(output, 200)}"
        case e.TextDelta() | e.ReasoningDelta() | e.ToolCallDelta() | e.ToolOutput():
            return event.text
        case e.Notice():
            return f"{event.text} ({event.done / event.total:.0%})" if event.total else event.text
        case e.Retrying():
            reason = truncate_to_line(event.reason, 200)
            return f"retry {event.attempt} in {event.delay:.1f} s: {reason}"
        case e.ChildEvent():
            return "\n".join(f"  │ {line}" for line in format_event(event.event).splitlines())
    return event.type.removeprefix("run_").replace("_", " ")


def _format_request_failure(event: e.RequestFailed) -> str:
    outcome = f", so {event.fallback} is next" if event.fallback else ""
    if event.delay is not None:
        outcome = f", and is tried again in {event.delay:.1f} s"
    return f"{event.model} failed{outcome}: {truncate_to_line(event.reason, 200)}"


def _format_deadline(wake_at: float | None) -> str:
    return f" until {format_utc_time(wake_at)}" if wake_at else ""


def format_verdict_reason(event: e.Checked) -> str:
    """Return a verdict's reason, after a label that says how far the answer was verified."""
    if event.action == "pass" and event.verified is False:
        return f"Not verified: {event.reason}".removesuffix(": ")
    if event.verified and event.code in _EVIDENCE_LABELS:
        return f"{_EVIDENCE_LABELS[event.code]}: {event.reason}"
    return event.reason


def format_utc_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))
