"""Formatting exceptions for the journal and for logs."""

import logging
import traceback

from outlast.core.errors import OutlastError
from outlast.system import redaction

logger = logging.getLogger(__name__)


def format_error(error: BaseException) -> str:
    """Return the message of `error` with secrets redacted, and log its traceback at DEBUG level."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", redaction.redact_secrets("".join(traceback.format_exception(error))))
    if isinstance(error, OutlastError):
        return redaction.redact_secrets(str(error))
    return redaction.redact_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
