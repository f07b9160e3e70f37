"""Classifying the exceptions that a user's tool or guardrail raises."""

import asyncio
from collections.abc import Callable
from typing import Any

from outlast.core.errors import OutlastError
from outlast.system import threads
from outlast.system.error_formatting import format_error

USER_CODE_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""User code may call `sys.exit` or leak its own cancellation. Both count as ordinary errors."""


def reraise_if_cancelled(error: BaseException) -> None:
    """Raise `error` if it is the cancellation of the current task."""
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
        raise error


async def call_agent_function(role: str, function: Callable[..., Any], argument: object) -> Any:
    """Call `function`, sync or async. If it raises, raise an OutlastError that names its `role`."""
    try:
        return await threads.call_user_function(function, argument)
    except USER_CODE_ERRORS as error:
        reraise_if_cancelled(error)
        raise OutlastError(
            f"{format_function(role, function)} raised {format_error(error)}. Fix it and resume."
        ) from error


def format_function(role: str, function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # a partial has no name of its own
    return f"Function {getattr(function, '__name__', type(function).__name__)}, {role},"
