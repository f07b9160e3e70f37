"""The public exceptions. Each message names the cause and the fix."""

from collections.abc import Sequence
from typing import Literal, Self
lazy from string.templatelib import Template

from msgspec import Struct

ModelErrorKind = Literal[
    "auth",  # a missing or rejected API key
    "billing",  # insufficient credit
    "rate_limit",
    "unavailable",  # overload, a server error, or a connection that failed, timed out or was reset
    "overflow",  # the request exceeds the context window
    "bad_call",  # the provider rejected the model's own tool call
    "no_tools",  # the model does not support tools
    "invalid",  # any other request that would fail again unchanged
]


class MessagePart(Struct, frozen=True, omit_defaults=True):
    """A piece of an error message. One that is the id of a run or a call has that field too."""

    text: str
    run_id: str = ""
    call_id: str = ""


class OutlastError(Exception):
    """The base class of every error that Outlast raises deliberately."""

    parts: Sequence[MessagePart] = ()
    """The pieces of a message that mentions ids, so that a page can show names instead."""


class UsageError(OutlastError, ValueError):
    """An argument or an operation is invalid. No state has changed."""

    @classmethod
    def from_template(cls, template: Template) -> Self:
        """Create an error from a t-string, in which `{id:run}` and `{id:call}` mark ids."""
        parts = _split_template(template)
        error = cls("".join(part.text for part in parts))
        error.parts = parts
        return error


class UnknownRunError(UsageError, LookupError):
    """The journal has no run with that id."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.id = id
        self.parts = [
            MessagePart("There is no run "),
            MessagePart(f"'{id}'", run_id=id),
            MessagePart(" in this journal. `outlast runs` lists them."),
        ]

    def __str__(self) -> str:
        return "".join(part.text for part in self.parts)


class UnknownScheduleError(UsageError, LookupError):
    """The journal has no schedule with that name."""

    def __str__(self) -> str:
        return f"There is no schedule '{self.args[0]}'. `outlast schedules` lists them."


class UnknownMemoryError(UsageError, LookupError):
    """The journal has no memory with that id."""

    def __str__(self) -> str:
        return f"There is no memory '{self.args[0]}'. `outlast memory` lists them."


class JournalError(OutlastError):
    """The journal cannot be read or written. Its stored events are preserved."""


class OwnershipLostError(JournalError):
    """Another driver has taken ownership of the run, so this driver's writes are rejected."""


class ModelError(OutlastError):
    """A model request failed, after any retries."""

    def __init__(
        self,
        message: str,
        kind: ModelErrorKind = "invalid",
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after


class RunError(OutlastError):
    """A run failed. Its journal is intact, so it can be resumed once the cause is fixed."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(id, reason)
        self.id = id
        self.reason = reason

    def __str__(self) -> str:
        return f"Run {self.id} failed: {self.reason}"


class ToolError(OutlastError):
    """Raised by a tool to give the model exactly this message as an error."""


def _split_template(template: Template) -> list[MessagePart]:
    parts = []
    for item in template:
        if isinstance(item, str):
            parts.append(MessagePart(item))
        else:
            text = repr(item.value) if item.conversion == "r" else str(item.value)
            ids = {f"{item.format_spec}_id": item.value} if item.format_spec else {}
            parts.append(MessagePart(text, **ids))
    return parts
