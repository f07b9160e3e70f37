"""Conversion of exceptions to the error format that HTTP and the WebSocket share."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from outlast.core.errors import (
    JournalError,
    OutlastError,
    UnknownMemoryError,
    UnknownRunError,
    UnknownScheduleError,
    UsageError,
)
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.server.caller import Caller
from outlast.server.event_filter import FAILURE_REASON
from outlast.server.schemas import Fault, MsgspecResponse, Refusal
from outlast.system import redaction
from outlast.system.settings import get_data_directory

logger = logging.getLogger(__name__)

EXPECTED_ERRORS = (OutlastError, OSError, HTTPException, RequestValidationError, ValidationError)

_STATUS_CODES = {
    UnknownMemoryError: 404,
    UnknownRunError: 404,
    UnknownScheduleError: 404,
    UsageError: 400,
    JournalError: 503,
}


def build_error_response(error: Exception, caller: Caller | None) -> MsgspecResponse:
    detail = build_error_detail(error, caller)
    return MsgspecResponse(Refusal(detail), detail.status, getattr(error, "headers", None))


def build_error_detail(error: Exception, caller: Caller | None) -> Fault:
    """Return the HTTP status and the message for `error`, with secrets redacted."""
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, RequestValidationError | ValidationError):
        status = 422
        message = " ".join(map(_format_validation_error, error.errors()[:5]))
    elif isinstance(error, OSError):
        status = 500
        message = f"{error}. Fix that on the server's machine, and retry."
    else:
        status = _get_status_code(error)
        message = str(error) if isinstance(error, OutlastError) else "See the server's log."
    if not (isinstance(error, HTTPException) or (caller and caller.can_inspect)):
        message = _hide_server_details(status, message)
    message = redaction.redact_secrets(sanitize_for_storage(message))
    # The parts would reveal whatever was removed from the message.
    if isinstance(error, OutlastError) and message == str(error):
        return Fault(status, message, error.parts)
    return Fault(status, message)


def _hide_server_details(status: int, message: str) -> str:
    if status < 500:
        return message.replace(str(get_data_directory()), "OUTLAST_HOME")
    # The message may name the journal, a path or a provider's account.
    logger.error("A user's request failed: %s", redaction.redact_secrets(message))
    return FAILURE_REASON


def _get_status_code(error: Exception) -> int:
    for error_class, status in _STATUS_CODES.items():
        if isinstance(error, error_class):
            return status
    return 500


def _format_validation_error(error: Any) -> str:
    if error["type"] == "json_invalid" or isinstance(error.get("input"), bytes):
        return "Send a JSON object, with Content-Type: application/json."
    field_path = ".".join(str(part) for part in error["loc"] if part not in ("body", "query"))
    return truncate_to_line(f"{field_path or 'The body'}: {error['msg']}.", 300)
