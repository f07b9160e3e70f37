"""Classification of provider errors, and parsing of their retry delays."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from outlast.core.errors import ModelError, ModelErrorKind
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.models.json_codec import decode
from outlast.system.redaction import redact_secrets


class UnreachableError(ModelError):
    """The connection failed, which is seldom resolved within seconds."""


class StalledError(ModelError):
    """The read timeout expired."""


class IncompleteReplyError(ModelError):
    """The reply ended with a finish reason that is a failure or is unknown."""


class UnknownModelError(ModelError):
    """The provider does not serve the model: it is retired, or its name is misspelled."""


_CODE_PATTERNS: dict[ModelErrorKind, str] = {
    "billing": r"insufficient_(quota|balance|credits?|funds)|billing|payment_required"
    r"|exceeded_current_quota|credit_balance|spend_limit",
    "bad_call": r"tool_use_failed|output_parse_failed",
    "overflow": r"context_(length|size|window)|too_many_prompt_tokens|request_too_large",
    "auth": r"api_key|authentication_error|permission_(error|denied)|unauthenticated",
    "rate_limit": r"rate_?limit|resource_exhausted|too_many_requests",
}
_MESSAGE_PATTERNS: dict[ModelErrorKind, str] = {
    "billing": r"credit balance is too low|insufficient (balance|credits)|no credits"
    r"|(have|has) (any|used all available) credits|reached your .{0,30}api usage limits",
    "auth": r"(incorrect|invalid) (x-)?api.key|api key (not valid|expired)",
    "no_tools": r"(not|n't) support (native )?(tools?|function.call\w*)\b(?![ _]choice)"
    r"|(tools?|tool.(use|calling)|function.calling)\W+ ?(is|are) not (supported|enabled)"
    r"|tools param requires|enable-auto-tool-choice|endpoints found that support tool use"
    r"|(unsupported parameter|unrecognized request arguments? supplied): .?tools\b",
    "bad_call": r"(error parsing|failed to parse) tool call|failed to call a function"
    r"|failed to parse input at pos|output that does not match the expected",
    "overflow": r"(exceed|maximum|greater than|longer than).{0,60}(context|model length)"
    r"|context.{0,30}(exceed|overflow|is full)|(prompt|input|messages) (is |was )?too (long|large)"
    r"|(input|prompt) token.{0,40}exceed|maximum prompt length|reduce the length of the"
    r"|`inputs` tokens \+|exceeded model token limit|too many (input |prompt )?tokens"
    r"|range of input length",
}
# These messages report a timeout, an invalid setting or a rate limit, not an overflow.
_NO_OVERFLOW = r"context (deadline|cancel)|max_\w*tokens.? must be|per min"
_UNKNOWN_MODEL_CODES = (
    r"model_(not_found|not_available|decommissioned|deprecated|retired)|(invalid|unknown)_model\b"
    r"|deploymentnotfound"
)
_UNKNOWN_MODEL_MESSAGES = (
    r"^model: |(invalid|unknown|no such) model\b|not a valid model|no endpoints found for"
    r"|supported api model names|\bmodels?\b[ /]?\S* (does |is |was |has been )?"
    r"(not exist|not found|no longer|deprecated|decommissioned|retired|shut down)"
)
_RETRY_DELAY = re.compile(
    r"(?:retry|try again) (?:in|after) ((?:[\d.]+ ?[hms][a-z]* ?)+)", re.IGNORECASE
)
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "ms": 0.001, "milli": 0.001, "s": 1}


def parse_error_response(status: int, body: bytes, headers: Mapping[str, str]) -> ModelError:
    """Classify an HTTP error response. The Content-Type of `body` is ignored."""
    try:
        payload = decode(body.strip().removeprefix(b"data:"))
    except ValueError:
        payload = re.sub(r"<[^<>]*>", " ", body[:20_000].decode(errors="replace"))
    error = parse_error_payload(payload, status)
    delay_seconds = _parse_header_delay(headers)
    if delay_seconds is not None:
        error.retry_after = delay_seconds
    return error


def parse_error_payload(payload: Any, status: int = 200) -> ModelError:
    """Classify an error body, or an error event in a response with status 200."""
    error = _extract_error_object(payload)
    raw_details = error.get("details")  # Google sends a list, and Anthropic an object.
    details = [item for item in _as_list(raw_details) or [raw_details] if isinstance(item, dict)]
    code_values = [error.get(name) for name in ("status_code", "code", "status", "type")]
    code_values += [detail.get(name) for detail in details for name in ("reason", "error_code")]
    codes = " ".join(str(value) for value in code_values if value).lower()
    if status == 200 and (inner := re.search(r"\b[45]\d\d\b", codes)):
        status = int(inner[0])
    message = truncate_to_line(redact_secrets(_extract_message(error)), 700)
    kind = _classify_error(status, codes, message.lower())
    if kind in ("invalid", "unavailable") and re.search(_UNKNOWN_MODEL_CODES, codes):
        return UnknownModelError(message, "invalid", status)
    if kind == "invalid" and (status == 410 or re.search(_UNKNOWN_MODEL_MESSAGES, message.lower())):
        return UnknownModelError(message, "invalid", status)
    if kind == "bad_call" and (failed_generation := error.get("failed_generation")):
        message += f" The call was: {truncate_to_line(redact_secrets(str(failed_generation)), 300)}"
    delays = [f"retry in {d['retryDelay']}" for d in details if "retryDelay" in d]
    return ModelError(message, kind, status, _parse_message_delay(" ".join([message, *delays])))


def is_responses_required(error: ModelError) -> bool:
    """Return True if `error`, from Chat Completions, refers the caller to the Responses API."""
    is_rejection = error.kind in ("invalid", "no_tools")
    return is_rejection and bool(
        re.search(r"/responses\b|responses (api|endpoint)", str(error).lower())
    )


def _classify_error(status: int, codes: str, message: str) -> ModelErrorKind:
    by_code = next(
        (kind for kind, pattern in _CODE_PATTERNS.items() if re.search(pattern, codes)), None
    )
    if status == 402 or by_code == "billing":
        return "billing"
    if status == 413 or message.startswith("request too large"):  # A retry cannot succeed.
        return "overflow"
    # Only the error code, not the message, distinguishes exhausted credit from a rate limit.
    if status == 429:
        return "rate_limit"
    by_message = next(
        (k for k, pattern in _MESSAGE_PATTERNS.items() if re.search(pattern, message)), None
    )
    if by_message == "overflow" and re.search(_NO_OVERFLOW, message):
        by_message = None
    if kind := ("billing" if by_message == "billing" else by_code or by_message):
        return kind
    if status in (401, 403, 407):
        return "invalid" if "flagged" in message else "auth"
    if status == 200:
        return "invalid" if re.search("invalid|not_found|policy|filter", codes) else "unavailable"
    is_transient = status in (408, 409, 424, 425, 498, 499) or (status >= 500 and status != 501)
    return "unavailable" if is_transient or "overloaded" in codes else "invalid"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _extract_error_object(payload: Any) -> Json:
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if not isinstance(payload, dict):
        return {"message": payload}
    inner = payload.get("error") or payload.get("errors") or payload.get("detail")
    if isinstance(inner, str):
        return {"message": inner} | payload
    return payload | _extract_error_object(inner) if inner else payload


def _extract_message(error: Json) -> str:
    message = str(error.get("message") or error.get("msg") or error.get("code") or "").strip()
    if location := _as_list(error.get("loc")):
        message = f"{'.'.join(map(str, location))}: {message}"
    # A router includes the upstream provider's message beside its summary.
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        message += f": {metadata['raw']}"
    return message or "no reason given"


def _parse_header_delay(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1)):
        value = headers.get(name, "").strip()
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value):
            return float(value) * unit
        with suppress(ValueError):
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _parse_message_delay(text: str) -> float | None:
    if not (match := _RETRY_DELAY.search(text)):
        return None
    durations = re.findall(r"(\d+(?:\.\d+)?) ?(ms|milli|[hms])", match[1].lower())
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in durations)
