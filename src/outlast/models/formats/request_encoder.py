"""The base class and helpers for encoding requests in every wire format."""

import re
from abc import ABC, abstractmethod
from base64 import b32encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import ClassVar

from outlast.core.errors import ModelError
from outlast.core.files import File
from outlast.core.json_schema import normalize_schema
from outlast.core.messages import (
    CallResult,
    Json,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    Turn,
    UserTurn,
)
from outlast.core.model import EmitCallback
from outlast.models.config import Options
from outlast.models.files import convert_pdfs_to_text, list_files
from outlast.models.formats.response_parser import ResponseParser, sanitize_tool_name
from outlast.models.json_codec import encode
from outlast.models.providers import ProviderConfig, get_default_context_window
from outlast.models.tool_choice import allows_every_tool, format_call_instruction

QUIRKS = {
    # Each quirk changes the request, and is enabled by an error message that matches its pattern.
    "alternate": r"roles must alternate|role 'user' after role|interleave the user",
    "max_completion_tokens": r"use .?max_completion_tokens",
    "no_stream_options": r"stream_options|include_usage",
    "no_system": r"not support .?system|system (role|messages?|prompts?) (is |are )?not (supp|all)"
    r"|developer instruction is not enabled",
    "no_reasoning": r"reasoning\w*\W.{0,40}(unsupported|not (permitted|allowed|supported))"
    r"|(unknown|unrecognized|unexpected).{0,40}reasoning|reasoning_content.{0,20}included",
    "reasoning_required": r"reasoning_content.{0,60}(must be passed|missing)|missing .?reasoning_c",
    "no_include": r"encrypted content is not supported",
    "no_cache_marks": r"cache_control",
    "no_developer": r"role.{0,80}developer|developer.{0,40}(role|message)"
    r"|(unexpected|unknown|unsupported|invalid) (message )?role|instructions.{0,6}required",
    "no_nested_images": r"multimodal function response|function_?response.{0,40}parts"
    r"|\"parts\" at .{0,60}function_?response",
    "no_forced_calls": r"tool.?choice|function.?calling.?(config|mode)|forced (tool|function)"
    r"|too many states",
}
FOREIGN_SIGNATURE = "skip_thought_signature_validator"
"""The signature that Google documents for a call from another model."""

_STALE_SIGNATURE_ERROR = (
    r"(invalid|corrupted) .{0,10}signature|signature is not valid|thinking.{0,60}cannot be modified"
    r"|encrypted.content.{0,80}could not be|without its required"
)
_MAX_CACHED_PREFIXES = 64


class RequestEncoder(ABC):
    """Encodes the requests of one model at one provider. Each part is encoded only once."""

    turns_field: ClassVar[str]
    call_id_pattern: ClassVar[str] = ""
    """The pattern of valid call ids, if the format defines one."""
    parser_class: ClassVar[type[ResponseParser]]
    fixed_quirks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: Options, provider_config: ProviderConfig, address: str) -> None:
        self.options = options
        self.name = options.name
        self.context_window = get_default_context_window(self.name)
        """The largest context window to request, in a format that can request one."""
        self.prefix_cache: dict[tuple[object, ...], bytes] = {}
        """Encoded requests up to the first turn, keyed by every input that affects them."""
        self._tool_names: dict[str, str] = {}
        self._origin = f"{options.spec} {address}"
        self._is_valid_id = re.compile(
            self.call_id_pattern or provider_config.call_id_pattern, re.ASCII
        ).fullmatch
        quirks = {*self.fixed_quirks, *provider_config.quirks}
        if not options.replay_reasoning:
            quirks.add("no_reasoning")
        if _enables_thinking(options.extra_body):
            quirks.add("no_forced_calls")
        self.set_quirks(frozenset(quirks))

    @abstractmethod
    def get_path(self, stream: bool) -> str: ...

    @abstractmethod
    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        """Return the request fields other than turns and tools. None values are omitted."""

    @abstractmethod
    def build_no_call_fields(self) -> Json:
        """Return the fields that disable tool calls."""

    @abstractmethod
    def build_forced_call_fields(self, names: Sequence[str]) -> Json:
        """Return the fields that force a call of one of `names`, or of any tool if it is empty."""

    def can_force(self, names: Sequence[str]) -> bool:
        """Return True if the format can restrict a forced call to `names`."""
        return True

    @abstractmethod
    def encode_tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]: ...

    @abstractmethod
    def encode_model_turn(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def encode_results_turn(self, results: Sequence[CallResult]) -> list[Json]: ...

    def encode_instructions(self, instructions: str) -> list[Json]:
        """Return `instructions` as leading turns, if the format has no field for them."""
        return []

    def encode_added_instruction(self, instruction: str) -> list[Json]:
        """Return the entries for an instruction that follows a user's message or tool results."""
        return self.encode_user_turn(instruction, ())

    def get_added_instruction(self, request: Request) -> str:
        """Return the instruction that requires a call where no field can, or ""."""
        if not (request.required_tools and request.tools):
            return ""
        names = _get_required_names(request)
        is_expressible = allows_every_tool(request) or self.can_force(names)
        if is_expressible and "no_forced_calls" not in self.quirks:
            return ""
        return format_call_instruction(request, names)

    def _build_tool_choice_fields(self, request: Request) -> Json:
        if not request.may_call:
            return self.build_no_call_fields()
        if not request.required_tools or "no_forced_calls" in self.quirks:
            return {}
        names = _get_required_names(request)
        is_unrestricted = len(names) > 1 and allows_every_tool(request)
        is_restricted = not is_unrestricted and self.can_force(names)
        return self.build_forced_call_fields(names if is_restricted else ())

    def get_max_output_tokens(self) -> int | None:
        return self.options.max_output_tokens

    def get_requested_context_window(self) -> int | None:
        return None

    def get_extra_fields(self) -> Json:
        return self.options.extra_body

    def build_continuation(self, body: bytes, paused: Reply, fields: Json) -> bytes:
        """Return `body` extended to continue `paused`. See `ResponseParser.continuation`."""
        return b"%b,%b" % (encode(fields)[:-1], body[1:]) if fields else body

    def can_replay(self, attachments: Json) -> bool:
        """Return False if `attached` is from another format of the same model and address."""
        return True

    def needs_stream(self) -> bool:
        return False

    def create_parser(self, emit: EmitCallback | None) -> ResponseParser:
        return self.parser_class(self.options.spec, self._origin, emit, self._tool_names)

    def update_quirks_from_error(self, error: ModelError) -> None:
        """Enable the quirks that `error` matches. They never remove a setting of the user's."""
        message = str(error).lower()
        matched_quirks = {quirk for quirk, pattern in QUIRKS.items() if re.search(pattern, message)}
        self.set_quirks(self.quirks | matched_quirks)

    def discard_signatures(self, turns: Sequence[Turn]) -> None:
        """Encode `turns` without their opaque state from now on. Other conversations keep it."""
        for turn in turns:
            if isinstance(turn, ModelTurn):
                turn.rendered[self._cache_key] = self.encode_turn(turn.strip_opaque())

    def set_quirks(self, quirks: frozenset[str]) -> None:
        self.quirks = quirks
        self.prefix_cache.clear()
        # The key includes the class, because a model switches format if a gateway lacks the first.
        self._cache_key = " ".join([type(self).__name__, self._origin, *sorted(quirks)])

    def encode_body(self, request: Request, stream: bool, max_output_tokens: int | None) -> bytes:
        key = (
            request.instructions,
            request.may_call,
            tuple(request.required_tools),
            stream,
            max_output_tokens,
            encode(request.tools),
        )
        if not (prefix := self.prefix_cache.get(key)):
            if len(self.prefix_cache) >= _MAX_CACHED_PREFIXES:
                self.prefix_cache.clear()
            prefix = self.prefix_cache[key] = self._encode_prefix(
                request, stream, max_output_tokens
            )
        entries = self.encode_turns(request)
        if request.required_tools and (instruction := self.get_added_instruction(request)):
            entries.append(encode(self.encode_added_instruction(instruction))[1:-1])
        entries = entries or [b""]
        entries[0] = prefix + entries[0]
        entries[-1] += b"]}"
        return b",".join(entries)

    def _encode_prefix(
        self, request: Request, stream: bool, max_output_tokens: int | None
    ) -> bytes:
        fields = _merge_fields(
            self.build_fields(request, stream, max_output_tokens), self.get_extra_fields()
        )
        if request.tools:
            fields = _merge_fields(fields, self._build_tool_choice_fields(request))
        # `extra_body` may add provider-side tools, such as web search.
        if tools := [*self.encode_tools(request), *fields.pop("tools", ())]:
            fields["tools"] = tools
        leading_turns = (
            self.encode_instructions(request.instructions) if request.instructions else []
        )
        fields.pop(self.turns_field, None)
        prefix = encode(fields | {self.turns_field: leading_turns}).removesuffix(b"]}")
        return prefix + b"," if leading_turns else prefix

    def encode_tools(self, request: Request) -> list[Json]:
        self._tool_names.update({sanitize_tool_name(t.name): t.name for t in request.tools})
        return [
            self.encode_tool(
                sanitize_tool_name(spec.name),
                spec.description,
                _make_portable_schema(spec.parameters),
            )
            for spec in request.tools
        ]

    def encode_turns(self, request: Request) -> list[bytes]:
        key = self._cache_key
        entries = [turn.rendered.get(key) or self.encode_turn(turn) for turn in request.turns]
        return list(filter(None, entries))

    def encode_turn(self, turn: Turn) -> bytes:
        """Encode and cache the entries of `turn`, without the enclosing brackets."""
        if isinstance(turn, ModelTurn):
            is_empty = not (turn.reply.tool_calls or turn.reply.text.strip())
            entries = [] if is_empty else self.encode_model_turn(turn.reply)
            # Prompt caches and signed reasoning require the prefix that the reply was written for.
            if turn.reply.instruction and entries and self.is_same_origin(turn.reply):
                entries = self.encode_added_instruction(turn.reply.instruction) + entries
        elif isinstance(turn, ResultsTurn):
            entries = self.encode_results_turn(list(map(self._adapt_result, turn.results)))
        else:
            entries = self.encode_user_turn(*self._adapt_content(turn, "(empty)"))
        rendered = turn.rendered[self._cache_key] = encode(entries)[1:-1]
        return rendered

    def _adapt_result(self, result: CallResult) -> CallResult:
        text, files = self._adapt_content(result, "(no output)")
        return CallResult(result.call, text, result.outcome, files)

    def _adapt_content(
        self, message: UserTurn | CallResult, placeholder: str
    ) -> tuple[str, Sequence[File]]:
        """Return the text and files to send. Some providers reject blank text."""
        text, files = message.text, message.images
        if files and "no_pdf" in self.quirks:
            text, files = convert_pdfs_to_text(text, files)
        return text if text.strip() else placeholder, files

    def get_call_id(self, call: ToolCall) -> str:
        """Return the id of `call` if the provider accepts it, or else a stable substitute."""
        original_id = call.id or call.call_id
        if self._is_valid_id(original_id):
            return original_id
        return b32encode(sha256(call.call_id.encode()).digest())[:9].decode()

    def is_same_origin(self, reply: Reply) -> bool:
        if isinstance(reply.opaque, dict):
            return reply.opaque.get("origin") == self._origin
        return reply.model == self.options.spec

    def iter_parts(self, reply: Reply) -> Iterator[tuple[str | ToolCall | None, Json]]:
        """Yield the texts and calls of `reply` in their original order, with their attachments.

        None represents opaque provider state. State and attachments are yielded only for the model
        and URL that produced them.
        """
        layout = (
            reply.opaque["parts"]
            if isinstance(reply.opaque, dict) and self.is_same_origin(reply)
            else []
        )
        if not all(self.can_replay(attachments) for _, attachments in layout if attachments):
            layout = []
        text = reply.text
        calls = iter(reply.tool_calls)
        remaining_text_count = sum(type(kind) is int for kind, _ in layout)
        for kind, attachments in layout:
            if kind == "own":
                yield None, attachments
            elif kind != "call":
                remaining_text_count -= 1
                length = kind if remaining_text_count else len(text)
                yield text[:length], attachments
                text = text[length:]
            elif call := next(calls, None):
                yield call, attachments
        if text:
            yield text, {}
        yield from ((call, {}) for call in calls)


def is_stale_signature_error(error: ModelError) -> bool:
    """Return True if `error` rejects opaque state, as after a change of the key or the prefix."""
    return bool(re.search(_STALE_SIGNATURE_ERROR, str(error).lower()))


def is_responses_attachment(attachments: Json) -> bool:
    """Return True for a Responses item or its identifiers. Chat Completions has none of these."""
    return not attachments.keys().isdisjoint(("type", "id", "phase"))


def format_files_caption(files: Sequence[File]) -> str:
    """Return the text of a message that carries the files of tool results."""
    noun = "images" if all(file.is_image for file in files) else "files"
    return f"The {noun} from the tool results above:"


def compute_text_size(request: Request, body_size: int, has_pdf_data: bool = True) -> int:
    """Return `body_size` minus the bytes of files and signatures."""
    size = body_size
    for turn in request.turns:
        if isinstance(turn, ModelTurn):
            size -= len(encode(turn.reply.opaque))
        files = (file for file in list_files(turn) if has_pdf_data or not file.is_pdf)
        size -= sum(len(file.data) * 4 // 3 for file in files)
    return size


def _get_required_names(request: Request) -> list[str]:
    return [sanitize_tool_name(name) for name in request.required_tools]


def _enables_thinking(extra_body: Json) -> bool:
    """Return True for the thinking modes of Anthropic, DeepSeek and Qwen, which refuse forcing."""
    thinking = extra_body.get("thinking")
    is_enabled = isinstance(thinking, dict) and thinking.get("type") != "disabled"
    return is_enabled or bool(extra_body.get("enable_thinking"))


def _merge_fields(defaults: Json, overrides: Json) -> Json:
    merged: Json = {}
    for name, value in (defaults | overrides).items():
        if isinstance(defaults.get(name), dict) and isinstance(value, dict):
            value = _merge_fields(defaults[name], overrides.get(name, {})) or None
        if value is not None:
            merged[name] = value
    return merged


def _make_portable_schema(schema: Json) -> Json:
    """Return a schema that every provider accepts: references inlined, and an object at the root.

    It may allow more than `schema`, against which the arguments are still validated.
    """
    portable: Json = {"type": "object", "properties": {}} | normalize_schema(schema)
    for union in ("anyOf", "oneOf", "allOf"):
        for option in portable.pop(union, ()):
            portable["properties"] = option.get("properties", {}) | portable["properties"]
    return {name: value for name, value in portable.items() if name not in ("$schema", "$id")}
