"""The provider-independent types that a run and a model exchange."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from outlast.core.files import File as File
from outlast.core.files import Image as Image
lazy from outlast.core.reply_guide import ReplyGuide

Json = dict[str, Any]
Outcome = Literal["ok", "error", "invalid", "timeout", "cancelled", "denied", "unknown"]


def generate_id(byte_count: int = 6) -> str:
    return os.urandom(byte_count).hex()


def generate_call_id() -> str:
    return f"call_{generate_id(10)}"


class Usage(Struct, frozen=True):
    """Input includes cached tokens, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    """The cost in US dollars, or None if a price is unknown."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


NO_USAGE = Usage(cost=0.0)


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Json = {}
    id: str = ""
    """The provider's id for the call, if it gave one."""
    unreadable: str | None = None
    """The raw arguments, if they were not a JSON object. Such a call is never executed."""
    call_id: str = field(default_factory=generate_call_id)
    """Outlast's id for the call: unique across runs, and the same on every attempt."""
    dispatcher: str = ""
    """The name of the tool through which the model made this call, if it is a deferred tool's."""


class Reply(Struct, frozen=True, omit_defaults=True):
    text: str = ""
    tool_calls: list[ToolCall] = []
    usage: Usage = Usage()
    reasoning: str = ""
    finish: Literal["stop", "length", "refused", "cancelled"] = "stop"
    """A "cancelled" reply has the text that was streamed until then, and an estimated `usage`."""
    model: str = ""
    """The spec of the model that wrote it."""
    opaque: Any = None
    """Provider-specific JSON, such as signatures. It is sent back to the provider unchanged."""
    context_tokens: int = 0
    """The request's size, if `usage.input_tokens` also counts provider tools or continuations."""
    omitted_images: list[str] = []
    """Digests of the images that `model` first refused in this request, which a note replaced."""
    converted_pdfs: list[str] = []
    """Digests of the PDFs that `model` first refused in this request, which their text replaced."""
    instruction: str = ""
    """A message that the wire format added to the request, and repeats in later ones."""
    discards_opaque: bool = False
    """True if the provider refused the earlier replies' `opaque`, so the request omitted it."""
    tool_prompt: str = ""
    """A message that defined the request's required deferred tools. Later requests repeat it."""


class CallResult(Struct, frozen=True):
    call: ToolCall
    text: str
    outcome: Outcome = "ok"
    images: Sequence[File] = ()
    """The images and PDFs."""
    details: Json | None = None
    """Data for users and guardrails. The model never sees it."""

    @property
    def failed(self) -> bool:
        return self.outcome != "ok"


class _Turn(Struct, frozen=True, eq=False, kw_only=True):
    rendered: dict[Any, Any] = {}
    """The wire formats' encoding cache, so that each step encodes only the new turns."""


class UserTurn(_Turn, frozen=True):
    text: str
    images: Sequence[File] = ()
    """The images and PDFs."""
    from_person: bool = True
    """False for the runtime's messages: a nudge, a guardrail's reason or a summary."""
    paths: Sequence[str] = ()
    """The workspace files that were attached to it, or that a guardrail's note lists."""
    text_without_paths: str | None = None
    """`text` without the listings of `paths`, if it has any."""
    required_tools: Sequence[str] = ()
    """Copied, like `code`, from the `Verdict` whose reason this turn contains."""
    code: str = ""

    def add_note(self, note: str, paths: Sequence[str]) -> UserTurn:
        """Return the message with a guardrail's `note`, which may be a listing of `paths`."""
        suffix = f"\n\n({note})"
        bare_text = self.text_without_paths
        if paths:
            bare_text = self.text if bare_text is None else bare_text
        elif bare_text is not None:
            bare_text += suffix
        all_paths = [*self.paths, *paths]
        return UserTurn(
            self.text + suffix, self.images, paths=all_paths, text_without_paths=bare_text
        )


class ModelTurn(_Turn, frozen=True):
    reply: Reply

    def strip_opaque(self) -> ModelTurn:
        """Return the turn as if another model had written it, so that it has no signatures."""
        return ModelTurn(replace(self.reply, opaque=None, model=""))


class ResultsTurn(_Turn, frozen=True):
    """One result for each call of the previous turn, in the order of the calls."""

    results: Sequence[CallResult]


Turn = UserTurn | ModelTurn | ResultsTurn


def collect_call_results(turns: Sequence[Turn]) -> list[CallResult]:
    return [result for turn in turns if isinstance(turn, ResultsTurn) for result in turn.results]


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    parameters: Json
    kind: Literal["direct", "deferred", "dispatcher"] = "direct"
    """A request does not list a deferred tool, and the model calls it through the dispatcher."""


class Request(Struct, frozen=True):
    """The input to a model. Every call in it has a result, and no reply is empty."""

    turns: Sequence[Turn]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    may_call: bool = True
    """If False, the reply must be text. `tools` still defines the tools in the history."""
    run_id: str = ""
    step: int = 0
    """The number of replies in the run, including those that compaction removed from `turns`."""
    is_summary: bool = False
    builtin_tools: Sequence[ToolSpec] = ()
    """The runtime's own tools. `Model` sends them after `tools`, which are the agent's."""
    has_truncated_output: bool = False
    """True if any tool output is truncated or cleared, so that `read_result` is useful."""
    omitted_images: Mapping[str, frozenset[str]] = {}
    """By model spec, the digests of the files that the model refused earlier in the run."""
    requires_latest_images: bool = True
    """If True, a refused image in a final user turn is an error, and is not replaced by a note."""
    protocol: Literal["native", "react", "react-line"] = "native"
    """How tools are offered: in `tools`, or as text that ReAct has added to `instructions`."""
    required_tools: Sequence[str] = ()
    """The tools of which the reply must call one. If empty, the model chooses freely."""
    guide: ReplyGuide | None = None
    """Consulted by the embedded model before it replies. Other models ignore it."""
    deferred_tools: Sequence[ToolSpec] = ()
    """The tools of `tool_search`. They can be called, but are not sent with `tools`."""

    @property
    def has_dispatcher(self) -> bool:
        return "dispatcher" in [tool.kind for tool in self.tools]


FINAL_ANSWER = "final_answer"
"""The tool that an agent with an `output_type` answers through."""
