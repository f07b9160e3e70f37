"""`StepError`, and finding the failed steps behind an exception."""

import asyncio

from outlast.core.errors import OutlastError
from outlast.core.messages import Outcome


class StepError(OutlastError):
    """A step failed. It has the same attributes on the first execution and on every replay."""

    def __init__(
        self, step: str, type_name: str, message: str, outcome: Outcome = "error", call_id: str = ""
    ) -> None:
        super().__init__(step, type_name, message, outcome, call_id)
        self.step = step
        """The name of the function, agent or workflow."""
        self.type_name = type_name
        """The name of the original exception's class."""
        self.message = message
        self.outcome = outcome
        """"error", "timeout", "denied", or "unknown" if a person chose not to repeat the step."""
        self.call_id = call_id

    def __str__(self) -> str:
        return f"Step '{self.step}' failed with {self.type_name}: {self.message}".removesuffix(": ")


class SignalTimeoutError(TimeoutError):
    call_id = ""


def find_failed_call_ids(error: BaseException, last_timeout_id: str) -> tuple[str, ...]:
    """Return the ids of the steps whose errors are `error`, or are its nearest causes.

    The error of `asyncio.timeout` does not name its timer, so `last_timeout_id` stands for it.
    """
    call_ids: dict[str, None] = {}
    errors = [error]
    for item in errors:
        if isinstance(item, StepError | SignalTimeoutError):
            call_ids[item.call_id] = None
        elif isinstance(item, TimeoutError) and isinstance(item.__cause__, asyncio.CancelledError):
            call_ids[last_timeout_id] = None
        elif isinstance(item, BaseExceptionGroup):
            errors += item.exceptions
        elif (cause := item.__cause__ or item.__context__) and cause not in errors:
            errors.append(cause)
    return tuple(call_ids)
