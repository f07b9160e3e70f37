"""Finish reasons. One table serves every format, because gateways pass the upstream value on."""

from typing import Literal

from outlast.core.errors import ModelError
from outlast.core.text import truncate_to_line
from outlast.models.remote.errors import IncompleteReplyError

Finish = Literal["stop", "length", "refused"]

_TOOL_CALL_REASONS = ("tool_call", "tool_calls", "tool_use", "function_call")
_REASONS_BY_OUTCOME: dict[Finish | Literal["bad_call", "failed"], str] = {
    "stop": "stop stop_sequence end end_turn eos eos_token complete completed "
    + " ".join(_TOOL_CALL_REASONS),
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "refused": "refusal content_filter content_filtered guardrail_intervened sensitive safety "
    "recitation language blocklist prohibited_content spii escalation model_armor "
    "pup_limited_disabled image_safety image_prohibited_content image_recitation",
    "bad_call": "malformed_function_call function_call_filter unexpected_tool_call "
    "too_many_tool_calls",
    "failed": "abort aborted cancelled error network_error timeout other malformed_response "
    "missing_thought_signature schema_enforcement_failed pause_turn continuation image_other "
    "no_image finish_reason_unspecified insufficient_system_resource",
}
_OUTCOMES = {
    reason: outcome
    for outcome, reasons in _REASONS_BY_OUTCOME.items()
    for reason in reasons.split()
}


def _normalize_reason(reason: object) -> str:
    """Google's Chat Completions endpoint appends a detail, as in 'content_filter: SPII'."""
    if type(reason) is str and reason in _OUTCOMES:
        return reason
    return str(reason).partition(":")[0].lower()


def is_known_reason(reason: object) -> bool:
    return _normalize_reason(reason) in _OUTCOMES


def is_tool_call_reason(reason: object) -> bool:
    return _normalize_reason(reason) in _TOOL_CALL_REASONS


def parse_finish_reason(reason: object, detail: str | None = None) -> Finish:
    """Map `reason` to a `Finish`. Raise `ModelError` if it is a failure or is unknown.

    An empty `reason` is a success: the caller has then seen the end of the response.
    """
    outcome = _OUTCOMES.get(_normalize_reason(reason), "failed") if reason else "stop"
    if outcome == "bad_call":
        raise ModelError(truncate_to_line(detail or str(reason), 500), "bad_call")
    if outcome == "failed":
        message = f"the reply is incomplete: its finish reason is {reason!r}. {detail or ''}"
        raise IncompleteReplyError(truncate_to_line(message, 500), "unavailable")
    return outcome
