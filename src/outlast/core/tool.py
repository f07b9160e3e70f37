"""The `@tool` decorator, the `Tool` base class, and a tool's context and result types."""

import copy
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, update_wrapper
from typing import Any, Literal, cast, overload

import msgspec

from outlast.core.approval_rules import ApprovalPreview, call_approval_rule
from outlast.core.errors import UsageError
from outlast.core.files import File
from outlast.core.messages import Json, Outcome, ToolSpec, Turn
from outlast.core.metadata import NO_METADATA, Metadata
from outlast.core.tool_signature import (
    SchemaSignature,
    Signature,
    can_return_value,
    get_docstring_summary,
)
lazy from outlast.core.agent import AgentSpec
lazy from outlast.core.result import Result
lazy from outlast.core.toolset import Scope

OnCrash = Literal["report", "retry", "ask"]
Approval = bool | Callable[..., bool | ApprovalPreview | Awaitable[bool | ApprovalPreview]]
type Enabled = bool | Callable[[Context], bool | Awaitable[bool]]

DEFAULT_TIMEOUT = 600.0
_VALID_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_BYTES_TYPES = (bytes, bytearray, memoryview)


@dataclass(frozen=True, slots=True)
class Context[DepsT = Any]:
    """A parameter of this type is filled in by the runtime and hidden from the model."""

    run_id: str
    call_id: str
    """Unique across runs and the same on every attempt: an idempotency key."""
    deps: DepsT = None  # type: ignore[assignment]
    """The caller's own objects. They are never journaled."""
    emit: Callable[[str], None] = field(default=lambda text: None, repr=False)
    """Sends live output to subscribers. It is thread-safe."""
    history: Sequence[Turn] = field(default=(), repr=False)
    """The conversation so far, as the model sees it."""
    # The annotation is quoted, or the dataclass would trigger a circular import.
    scope: "Scope | None" = field(default=None, repr=False)  # noqa: UP037
    has_redactions: bool = field(default=False, repr=False)
    """True if `[masked]` replaces a secret anywhere in `history`."""
    metadata: Metadata = NO_METADATA
    """The `metadata` that the run was started with. It is read-only."""
    child_runner: Callable[[Any, str], Awaitable[Any]] | None = field(default=None, repr=False)
    agent_name: str = ""
    """The name of the run's current agent, which a handoff changes."""

    async def run_agent[T](self, agent: AgentSpec[Any, T], prompt: str) -> Result[T]:
        """Run `agent` as a durable child run, and return its `Result` or raise `RunError`."""
        if self.child_runner is None:
            raise UsageError("run_agent is only available in a tool or a guardrail of a run.")
        result: Result[T] = await self.child_runner(agent, prompt)
        return result


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A tool's result that has files or details in addition to text."""

    text: str
    images: Sequence[File] = ()
    details: Json | None = None
    """JSON for users and guardrails, such as a diff. The model never sees it."""
    files: Sequence[File] = ()
    """PDFs, images and text files."""
    outcome: Outcome = field(default="ok", kw_only=True)
    """Any other value than "ok" reports a failure, which `text` describes."""
    data: Any = field(default=msgspec.UNSET, kw_only=True, compare=False, repr=False)
    """If it is set, the value that a `code_mode` program gets in place of `text`."""

    def __str__(self) -> str:
        return self.text


class Tool:
    """Base class for tools with state. Define a `run` method, sync or async.

    The name defaults to the class's in snake case, and the description to its docstring.
    """

    name: str = ""
    description: str = ""
    on_crash: OnCrash = "report"
    """The policy for a call that started but has no result after a crash."""
    approval: Approval = False
    """Whether a call requires approval, or a predicate of its arguments and the `Context`."""
    enabled: bool | Callable[..., bool | Awaitable[bool]] = True
    """Whether the model can see and call the tool, or a predicate of the `Context`."""
    approval_timeout: float | timedelta | None = None
    """How long a call may wait for approval before it is denied. A number is in seconds."""
    timeout: float | None = DEFAULT_TIMEOUT
    retries: int = 0
    """The number of additional attempts after an exception."""
    in_order: bool = False
    """Run exclusively: after the earlier calls in the reply, and before the later ones."""
    final: bool = False
    """Whether a successful result is the run's answer, with no further model request."""
    run: Callable[..., Any]

    # Not an option: the workspace's file tools set it, as they restore a file's secrets themselves.
    accepts_placeholders = False
    # Not an option: the JSON Schema of an MCP tool's result, which no annotation describes.
    result_schema = cast("Json | None", None)

    @staticmethod
    def from_schema[R](
        name: str, description: str, parameters: Json, function: Callable[..., R], **options: Any
    ) -> FunctionTool[..., R]:
        """Create a tool from a JSON Schema. It calls `function(**arguments)`."""
        schema_tool = FunctionTool(function, name=name, description=description, **options)
        schema_tool.signature = SchemaSignature(name, parameters, function, Context)
        return schema_tool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def _set_options(self, options: dict[str, Any]) -> None:
        if unknown_options := options.keys() - _OPTION_NAMES:
            raise UsageError(
                f"A tool has no option '{min(unknown_options)}'. See help(outlast.tool)."
            )
        vars(self).update(options)
        vars(self).pop("spec", None)

    @cached_property
    def signature(self) -> Signature | SchemaSignature:
        if not callable(getattr(self, "run", None)):
            raise UsageError(f"Tool {type(self).__name__} has no `run` method. Define one.")
        return Signature(self.run, Context)

    @property
    def approval_timeout_seconds(self) -> float | None:
        timeout = self.approval_timeout
        return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

    @cached_property
    def returns_value(self) -> bool:
        """False if `run` can only return None, which then means success and not "nothing found"."""
        return can_return_value(self.run)

    @cached_property
    def spec(self) -> ToolSpec:
        """The tool as the model sees it. Accessing it validates the tool's definition."""
        name = self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        if not _VALID_NAME.fullmatch(name):
            raise UsageError(
                f"Invalid tool name {name!r}: use 1 to 64 letters, digits, '_', '-' or '.', "
                "as in tool(function, name='my_tool')."
            )
        if self.on_crash not in ("report", "retry", "ask"):
            raise UsageError(
                f"Tool '{name}' has on_crash={self.on_crash!r}. Use 'report', 'retry' or 'ask'."
            )
        if not (isinstance(self.enabled, bool) or callable(self.enabled)):
            raise UsageError(
                f"Tool {name!r}: enabled must be a bool or a function of the Context, "
                f"got {type(self.enabled).__name__}."
            )
        if self.retries < 0:
            raise UsageError(f"Tool {name!r}: retries must be >= 0, got {self.retries}.")
        if self.timeout is not None and self.timeout <= 0:
            raise UsageError(f"Tool {name!r}: timeout must be > 0 or None, got {self.timeout}.")
        if (seconds := self.approval_timeout_seconds) is not None and not (
            self.approval and isinstance(seconds, int | float) and 0 < seconds < 1e10
        ):
            raise UsageError(
                f"Tool {name!r}: approval_timeout requires `approval`, and must be a positive "
                f"timedelta or number of seconds; got {self.approval_timeout!r}."
            )
        schema = self.signature.schema
        class_summary = "" if isinstance(self, FunctionTool) else get_docstring_summary(type(self))
        return ToolSpec(
            name, self.description or class_summary or get_docstring_summary(self.run), schema
        )

    def needs_approval(self, arguments: Json, context: Context) -> Any:
        """Return whether a call requires approval: a bool, or an awaitable for an async rule."""
        if not callable(self.approval):
            return self.approval
        signature = self.signature
        return call_approval_rule(
            self.approval, signature.defaults | arguments, signature.schema["properties"], context
        )


_OPTION_NAMES = Tool.__annotations__.keys() - {"run"}


class FunctionTool[**P, R](Tool):
    """The result of `@tool`. It is still callable as the original function."""

    def __init__(self, function: Callable[P, R], **options: Any) -> None:
        # A partial has no name of its own.
        wrapped_function = getattr(function, "func", function)
        update_wrapper(self, wrapped_function, updated=())
        self.__wrapped__ = self.run = function
        self._set_options(options)
        self.name = self.name or getattr(
            wrapped_function, "__name__", type(wrapped_function).__name__
        )
        self.description = self.description or get_docstring_summary(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.run(*args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> FunctionTool[..., R]:
        """Bind a decorated method to `instance`, as Python binds an undecorated one."""
        if instance is None:
            return self
        options = {name: getattr(self, name) for name in _OPTION_NAMES}
        return FunctionTool(self.run.__get__(instance, owner), **options)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


@overload
def tool[**P, R](
    function: Callable[P, R],
    /,
    *,
    name: str = "",
    description: str = "",
    on_crash: OnCrash = "report",
    approval: Approval = False,
    enabled: Enabled = True,
    approval_timeout: float | timedelta | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    retries: int = 0,
    in_order: bool = False,
    final: bool = False,
) -> FunctionTool[P, R]: ...
@overload
def tool[**P, R](
    *,
    name: str = "",
    description: str = "",
    on_crash: OnCrash = "report",
    approval: Approval = False,
    enabled: Enabled = True,
    approval_timeout: float | timedelta | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    retries: int = 0,
    in_order: bool = False,
    final: bool = False,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Create a tool from a function, with a schema from its type hints and docstring.

    If `function` is already a tool, return a copy with the new options.

    Args:
        name: The name that the model sees. The default is the function's name.
        description: The description that the model sees. The default is the docstring.
        on_crash: For a call that started and has no result: "report" tells the model that the
            outcome is unknown, "retry" runs it again, and "ask" waits for a user's decision.
        approval: Whether each call requires approval, or a predicate that decides it. The
            predicate receives the arguments that it names, and the `Context` as `context`.
        enabled: Whether the model can see and call the tool, or a predicate of the `Context`,
            which is evaluated for each message and after each decision.
        approval_timeout: A timedelta or seconds after which a call without approval is denied.
        timeout: The maximum duration of an attempt in seconds, or None for no limit.
        retries: The number of additional attempts after an exception.
        in_order: Run exclusively, in the order of the model's calls, and not in parallel.
        final: Whether a successful result is the run's answer, with no further model request.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if not callable(function):
        raise UsageError(
            f"function must be callable, got {function!r}. To set a name, use @tool(name=...)."
        )
    if not isinstance(function, Tool):
        return FunctionTool(function, **options)
    tool_copy = copy.copy(function)
    # `run` stays bound to the original tool, so that both share its state.
    tool_copy.run = function.run
    tool_copy._set_options(options)
    return tool_copy


def coerce_to_tool_result(value: object) -> ToolResult:
    """Convert a tool's return value to the result that the model reads."""
    match value:
        case ToolResult():
            return value
        case str():
            return ToolResult(str.__str__(value))
        case File():
            return coerce_to_tool_result([value])
        case [File() as file] if file.is_image:
            return ToolResult("The image is attached.", [file])
        case [File(), *_] if all(isinstance(item, File) for item in value):
            return ToolResult("See the attached files.", files=cast("Sequence[File]", value))
        case bytes() | bytearray() | memoryview():
            return ToolResult(_decode_bytes(value))
        case float():
            return ToolResult(str(value))  # "nan" and "inf", as Python formats them
        case Iterator():
            # A failed conversion would otherwise consume the iterator.
            value = list(value)
    try:
        # Without `str_keys`, which would merge the keys 1 and "1". Bytes stay out of base64.
        serialized = msgspec.to_builtins(
            value, enc_hook=_encode_custom_type, builtin_types=_BYTES_TYPES
        )
        if isinstance(serialized, str):
            return ToolResult(serialized)
        return ToolResult(encode_compact_json(serialized))
    except TypeError, ValueError, RecursionError:
        return ToolResult(str(value))


def _decode_bytes(value: bytes | bytearray | memoryview) -> str:
    return bytes(value).decode(errors="backslashreplace")


def encode_compact_json(value: object) -> str:
    """Return JSON for a model to read. It has no spaces, since each would cost a token."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_decode_bytes)


def convert_to_json_values(value: object) -> Any:
    """Return `value` converted to JSON-compatible built-in types."""
    return msgspec.to_builtins(value, enc_hook=_encode_custom_type, str_keys=True)


def _encode_custom_type(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "keys") and (isinstance(value, Sequence) or hasattr(value, "tolist")):
        # A database row or a pandas Series. Its labels are data, unless they are only positions.
        keys = list(value.keys())
        if keys != list(range(len(keys))):
            pairs = list(zip(keys, value, strict=True))
            return dict(pairs) if len(set(keys)) == len(keys) else pairs
    elif getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m"):
        # `tolist` alone would convert NumPy's times to nanosecond counts.
        return value.astype(str).tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    is_iterable = isinstance(value, Iterator | MappingView | deque | range)
    return list(value) if is_iterable else str(value)
