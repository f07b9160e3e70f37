"""Guardrails: functions that pass a value, reject it, or stop the run."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, Literal

from msgspec.structs import replace

from outlast.core.errors import UsageError
from outlast.core.events import Checked
from outlast.core.output_schema import OutputSchema

REQUIRED_TOOLS_PREFIX = "\nTools for this: "


class Evidence(StrEnum):
    """The `code` of a verdict that verifies an answer, which states what was checked."""

    RUN = "ran_without_error"
    PAGE = "page_without_error"
    EXAMPLES = "examples_matched"


@dataclass(frozen=True, slots=True)
class Verdict:
    """A guardrail's result. None and True also mean "pass"; False and a string mean "revise"."""

    action: Literal["pass", "revise", "replace", "stop"]
    reason: Any = ""
    """For "replace", the new text. A typed answer may also be an instance of its type."""
    verified: bool | None = None
    """Whether the answer was verified to be correct. It becomes `Result.verified`."""
    _: KW_ONLY
    required_tools: Sequence[str] = ()
    """The model's next reply must call one of these tools."""
    paths: Sequence[str] = ()
    """For a note on a message: the files that it lists, which the embedded model reads first."""
    code: str = ""
    """An identifier of the verdict. A rejected answer's turn in `Context.history` has it."""

    def __post_init__(self) -> None:
        if self.action not in ("pass", "revise", "replace", "stop"):
            raise UsageError(
                "Verdict's `action` must be 'pass', 'revise', 'replace' or 'stop', "
                f"got {self.action!r}."
            )
        for name in "required_tools", "paths":
            value = getattr(self, name)
            if not (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)):
                raise UsageError(f"Verdict's `{name}` must be a list of strings, got {value!r}.")


@dataclass(frozen=True, slots=True)
class Guardrail:
    subject: Literal["prompt", "call", "answer"]
    function: Callable[..., Any]
    _: KW_ONLY
    name: str = ""
    """The name that verdicts are journaled under. The default is the function's name."""
    allows_streaming: bool = False
    """True if watchers may see an answer's text before this has checked it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UsageError(f"A guardrail's `name` must be a string, got {self.name!r}.")
        if not self.name:
            default_name = getattr(self.function, "__name__", type(self.function).__name__)
            object.__setattr__(self, "name", default_name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def check_prompt(function: Callable[..., Any], *, name: str = "") -> Guardrail:
    """Check the text of each message. A second parameter gets the `Context`."""
    return Guardrail("prompt", function, name=name)


def check_call(function: Callable[..., Any], *, name: str = "") -> Guardrail:
    """Check each `ToolCall` before it runs. A second parameter gets the `Context`."""
    return Guardrail("call", function, name=name)


def check_answer(
    function: Callable[..., Any], *, name: str = "", allows_streaming: bool = False
) -> Guardrail:
    """Check each answer, typed by `output_type`. A second parameter gets the `Context`."""
    return Guardrail("answer", function, name=name, allows_streaming=allows_streaming)


def format_required_tools(names: Sequence[str]) -> str:
    """Return the last line of a reason that tells the model about `Verdict.required_tools`."""
    return REQUIRED_TOOLS_PREFIX + ", ".join(names) if names else ""


def coerce_to_verdict(value: object) -> Verdict:
    match value:
        case Verdict():
            return value
        case None | True:
            return Verdict("pass")
        case False:
            return Verdict("revise", "This is not allowed.")
        case str() if value:
            return Verdict("revise", value)
    raise TypeError(f"it returned {value!r}. Return None, a bool, a reason or a Verdict")


def record_verdict(
    event_template: Checked, verdict: Verdict, output: OutputSchema | None
) -> Checked:
    """Return `event_template`, completed with `verdict`."""
    reason = verdict.reason
    if verdict.action == "replace":
        if event_template.subject == "call":
            raise TypeError("a call cannot be replaced. Use a Middleware to rewrite it")
        reason = _encode_replacement(reason, output)
    elif not isinstance(reason, str):
        raise TypeError(f"Verdict's `reason` must be a str, got {reason!r}")
    return replace(
        event_template,
        action=verdict.action,
        reason=reason,
        verified=verdict.verified,
        required_tools=tuple(verdict.required_tools),
        paths=tuple(verdict.paths),
        code=verdict.code,
    )


def _encode_replacement(value: object, output: OutputSchema | None) -> str:
    text = output.encode_answer(value) if output and not isinstance(value, str) else value
    if not isinstance(text, str):
        expected = "a str or an instance of output_type" if output else "a str"
        raise TypeError(f"Verdict('replace', text) requires {expected}, got {value!r}")
    if not text.strip():
        raise ValueError("Verdict('replace', text) requires a text that is not empty")
    if output:
        try:
            output.parse_answer(text)
        except ValueError as error:
            raise ValueError(f"the replacement does not match output_type: {error}") from error
    return text
