"""`Middleware`: user code that wraps an agent's model requests and tool calls."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal

from outlast.core.errors import UsageError
from outlast.core.messages import Reply, Request, ToolCall
from outlast.core.tool import Context, ToolResult

type ModelHandler = Callable[[Request], Awaitable[Reply]]
type ToolHandler = Callable[[ToolCall], Awaitable[ToolResult]]
type MiddlewareMethod = Literal["wrap_model_request", "wrap_tool_call"]


class Middleware:
    """Override either method to rewrite, cache, retry, redact or log.

    A method may call `call_next` any number of times. `copy.replace` copies a value with changes.
    """

    allows_streaming: bool = False
    """True if watchers may see a reply's text and a tool's live output before this returns."""

    async def wrap_model_request(
        self, request: Request, context: Context, call_next: ModelHandler
    ) -> Reply:
        """Return the reply to journal. `call_next` raises `ModelError` if every model fails."""
        return await call_next(request)

    async def wrap_tool_call(
        self, call: ToolCall, context: Context, call_next: ToolHandler
    ) -> ToolResult:
        """Return the result to journal. A tool's error is a result with another `outcome`."""
        return await call_next(call)


def select_middleware(middleware: Iterable[Any], method: MiddlewareMethod) -> list[Middleware]:
    """Return the items that override `method`."""
    default = getattr(Middleware, method)
    return [
        item for item in middleware if getattr(getattr(item, method), "__func__", None) != default
    ]


def validate_middleware(item: object) -> None:
    if isinstance(item, type) and issubclass(item, Middleware):
        raise UsageError(
            f"middleware contains the class {item.__name__}. Pass an instance: `{item.__name__}()`."
        )
    if not isinstance(item, Middleware):
        raise UsageError(f"middleware must contain instances of Middleware, got {item!r}.")
