"""Calling one method of each middleware in turn, the first outermost."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from outlast.core.errors import OutlastError
from outlast.core.middleware import Middleware, MiddlewareMethod
from outlast.core.tool import Context
from outlast.runtime.executors.user_errors import USER_CODE_ERRORS, reraise_if_cancelled
from outlast.system.error_formatting import format_error


class MiddlewareError(OutlastError):
    """A middleware raised an exception of its own, or returned an invalid value."""


class MiddlewareChain[InputT, OutputT]:
    """One pass through the middleware. An error of `call_executor` propagates unchanged."""

    method: MiddlewareMethod

    def __init__(self, middleware: Sequence[Middleware], context: Context) -> None:
        self._middleware = middleware
        self._context = context
        self._attributed_errors: list[BaseException] = []
        self.allows_streaming = all(item.allows_streaming for item in middleware)

    def validate_input(self, value: Any) -> InputT:
        """Return the argument of `call_next`, or raise if it is invalid."""
        raise NotImplementedError

    def validate_output(self, value: Any) -> OutputT:
        """Return the value that a middleware returned, or raise if it is invalid."""
        raise NotImplementedError

    async def call_executor(self, value: InputT) -> OutputT:
        raise NotImplementedError

    async def call_chain(self, value: InputT, index: int = 0) -> OutputT:
        """Pass `value` to the middleware at `index`, or to the executor after the last."""
        if index:
            value = self.validate_input(value)
        try:
            if index == len(self._middleware):
                return await self.call_executor(value)
            return await self._call_middleware(value, index)
        except Exception as error:
            self._attributed_errors.append(error)
            raise

    async def _call_middleware(self, value: InputT, index: int) -> OutputT:
        middleware = self._middleware[index]
        call_next: Callable[[InputT], Awaitable[OutputT]] = partial(
            self.call_chain, index=index + 1
        )
        try:
            output = await getattr(middleware, self.method)(value, self._context, call_next)
            return self.validate_output(output)
        except USER_CODE_ERRORS as error:
            reraise_if_cancelled(error)
            if any(error is attributed for attributed in self._attributed_errors):
                raise
            raise MiddlewareError(
                f"Middleware {type(middleware).__name__}.{self.method} raised "
                f"{format_error(error)}. Fix it and resume."
            ) from error


def require_type[T](value: Any, expected_type: type[T], subject: str) -> T:
    if not isinstance(value, expected_type):
        raise TypeError(f"{subject} must be a {expected_type.__name__}, got {type(value).__name__}")
    return value
