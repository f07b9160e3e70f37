"""Log formatting that strips secrets and control characters, from tracebacks too."""

import logging

from outlast.core.text import sanitize_for_terminal
from outlast.system import redaction


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_for_terminal(redaction.redact_secrets(super().format(record)))


class _LastResortHandler(logging.Handler):
    """Forwards records to `logging.lastResort`, which the library's `NullHandler` would bypass."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logging.root.handlers + logging.getLogger("outlast").handlers
        if logging.lastResort and all(
            isinstance(handler, logging.NullHandler | _LastResortHandler) for handler in handlers
        ):
            logging.lastResort.handle(record)


_LAST_RESORT_HANDLER = _LastResortHandler(logging.WARNING)


def configure_log_redaction(log_format: str = "%(message)s") -> None:
    """Print warnings and errors through `logging.lastResort`, with a redacting formatter.

    That handler is used unless the agent's file configures logging itself.
    """
    assert logging.lastResort
    logging.lastResort.setFormatter(_RedactingFormatter(log_format))
    logging.getLogger("outlast").addHandler(_LAST_RESORT_HANDLER)
