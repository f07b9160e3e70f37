"""Constrained generation of one tool call, in the model's own syntax."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast.core.events import ToolCallDelta
from outlast.core.messages import Json, ToolCall, ToolSpec
from outlast.models.embedded.chat_messages import encode_json
from outlast.models.embedded.decoding import code_blocks, grammar
from outlast.models.embedded.decoding.backend import Completion, CompletionBackend
from outlast.models.embedded.decoding.syntax import TAG, ArgumentDelimiters, CallSyntax

# A small model often replaces the requested value with a more common one.
USER_TOKEN_BIAS = 1.0
# Arguments copy from the prompt, which a penalty for repetition would corrupt.
_ARGUMENT_SAMPLING = {"presence_penalty": 0, "repeat_penalty": 1}
_MAX_FREE_KEYS = 100
_NULL_LITERALS: tuple[str, ...] = "null", "None"
"""How templates that do not quote strings render null."""
_PUNCTUATION = "}]),\n"
_LEADING_PUNCTUATION = re.compile(f"[{re.escape(_PUNCTUATION)}]*")


class GeneratedCall(NamedTuple):
    call: ToolCall
    text: str | None = None
    """Its name and arguments in the model's syntax, or None if no other call may follow it."""
    has_separator: bool = False
    """Whether the model began the separator that precedes another call."""
    is_truncated: bool = False


class _MalformedValueError(Exception):
    def __init__(self, completion: Completion) -> None:
        self.completion = completion


class CallGenerator:
    def __init__(
        self, backend: CompletionBackend, syntax: CallSyntax, biased_token_ids: Sequence[int]
    ) -> None:
        self._backend = backend
        self._syntax = syntax
        self._biased_token_ids = biased_token_ids
        self._streamed_text: dict[str, str] = {}

    async def select_tool(self, prompt: str, tools: Sequence[ToolSpec]) -> ToolSpec:
        """Return the tool whose name follows `prompt`."""
        after_name = self._syntax.after_name.rstrip()
        names = [tool.name + after_name for tool in tools]
        return tools[await self._backend.select_continuation(prompt, names, self._biased_token_ids)]

    async def generate_call(self, prompt: str, tool: ToolSpec, streams: bool) -> GeneratedCall:
        """Return a call of `tool`, whose name follows `prompt`. If `streams`, emit its deltas."""
        call = ToolCall(tool.name)

        def emit_prefix(arguments: str) -> None:
            if streams:
                self._emit_arguments(call, arguments)

        try:
            if delimiters := self._syntax.delimiters:
                return await self._generate_delimited(prompt, call, tool, delimiters, emit_prefix)
            if code_blocks.takes_code_block(tool):
                return await self._generate_with_block(prompt, call, tool)
            return await self._generate_json(prompt, call, tool, emit_prefix)
        except _MalformedValueError as error:
            unreadable_call = replace(call, unreadable=error.completion.text.strip())
            return GeneratedCall(unreadable_call, is_truncated=error.completion.is_truncated)

    def emit_remaining_arguments(self, call: ToolCall) -> None:
        self._emit_arguments(call, call.unreadable or encode_json(call.arguments))

    def _emit_arguments(self, call: ToolCall, arguments: str) -> None:
        """Emit the part of `arguments` that extends the earlier deltas of `call`."""
        streamed_text = self._streamed_text.get(call.call_id, "")
        if arguments.startswith(streamed_text) and arguments != streamed_text:
            self._streamed_text[call.call_id] = arguments
            delta = arguments.removeprefix(streamed_text)
            self._backend.emit(ToolCallDelta(call.call_id, call.name, delta))

    async def _generate_json(
        self, prompt: str, call: ToolCall, tool: ToolSpec, emit_prefix: Callable[[str], None]
    ) -> GeneratedCall:
        syntax = self._syntax
        end = _get_leading_punctuation(syntax.end)
        separator = _get_leading_punctuation(syntax.separator or syntax.end)
        schema = tool.parameters
        if schema.get("properties") == {}:
            schema = {"additionalProperties": False} | schema
        arguments, source, suffix = await self._generate_value(
            prompt + tool.name + syntax.after_name,
            schema | {"type": "object"},
            [end, separator],
            emit_prefix,
        )
        emit_prefix(source)
        call = replace(call, arguments=arguments)
        return GeneratedCall(call, syntax.format_call(call), separator == suffix != end)

    async def _generate_with_block(
        self, prompt: str, call: ToolCall, tool: ToolSpec
    ) -> GeneratedCall:
        header_tool = code_blocks.remove_content_parameter(tool)
        call, text, *_ = await self._generate_json(prompt, call, header_tool, lambda text: None)
        block = await code_blocks.generate_block(
            self._backend,
            f"{prompt}{text}{self._syntax.end}\n",
            str(call.arguments.get("path")),
            _ARGUMENT_SAMPLING,
        )
        if block.is_truncated:
            raise _MalformedValueError(block)
        arguments = call.arguments | {code_blocks.CONTENT_PARAMETER: block.text}
        return GeneratedCall(replace(call, arguments=arguments))

    async def _generate_delimited(
        self,
        prompt: str,
        call: ToolCall,
        tool: ToolSpec,
        delimiters: ArgumentDelimiters,
        emit_prefix: Callable[[str], None],
    ) -> GeneratedCall:
        """Generate the arguments one at a time. The call can end once it has the required ones."""
        syntax = self._syntax
        parameters = grammar.attach_definitions(tool.parameters, tool.parameters)
        schemas = dict(parameters.get("properties", {}))
        has_free_keys = _has_free_keys(tool)
        arguments: Json = {}
        text = tool.name
        while schemas or (has_free_keys and len(arguments) < _MAX_FREE_KEYS):
            before_key = delimiters.separator if arguments else syntax.after_name
            continuations = [before_key + key + delimiters.before_value for key in schemas]
            if not schemas:
                continuations = [before_key]
            end_index = len(continuations)
            if not schemas.keys() & parameters.get("required", ()):
                continuations.append(syntax.end if arguments else delimiters.empty_end)
            index = await self._backend.select_continuation(prompt + text, continuations)
            if index == end_index:
                break
            if schemas:
                key = list(schemas)[index]
            else:
                key = await self._generate_key(prompt + text + before_key, delimiters)
                if key in arguments:
                    break
            text += before_key + key + delimiters.before_value
            schema = schemas.pop(key, parameters.get("additionalProperties"))
            schema = grammar.attach_definitions(schema, tool.parameters)
            arguments[key], source = await self._generate_argument(
                prompt + text, schema, delimiters
            )
            text += source
            emit_prefix(encode_json(arguments).removesuffix("}"))
        if arguments and code_blocks.takes_code_block(tool):
            return GeneratedCall(replace(call, arguments=code_blocks.end_last_line(arguments)))
        return GeneratedCall(replace(call, arguments=arguments), text if arguments else None)

    async def _generate_key(self, prompt: str, delimiters: ArgumentDelimiters) -> str:
        options = self._build_options() | {"stop": [delimiters.before_value]}
        completion = await self._backend.generate_text(prompt, options)
        if not completion.stop_string:
            raise _MalformedValueError(completion)
        return completion.text

    async def _generate_argument(
        self, prompt: str, schema: Json, delimiters: ArgumentDelimiters
    ) -> tuple[Any, str]:
        """Return a value, and its text in the model's syntax."""
        opening, closing = delimiters.opening_quote, delimiters.closing_quote
        suffixes = [delimiters.separator, self._syntax.end]
        terminator = re.match(f"(?s).*?(?:{TAG.pattern})", closing or delimiters.separator)
        if not (terminator and grammar.is_string_schema(schema)):
            value, source, _ = await self._generate_value(
                prompt, schema, [suffix[:1] for suffix in suffixes]
            )
            return value, source
        null_literals = _NULL_LITERALS if grammar.is_nullable(schema) and not opening else ()
        if choices := grammar.list_string_choices(schema):
            null_literals = tuple(item for item in null_literals if item not in choices)
            choices += null_literals
            continuations = [opening + choice + terminator[0] for choice in choices]
            value = choices[await self._backend.select_continuation(prompt, continuations)]
        else:
            options = self._build_options() | {"stop": [terminator[0].strip()]}
            completion = await self._backend.generate_text(prompt + opening, options)
            if not completion.stop_string:
                raise _MalformedValueError(completion)
            value = completion.text.removesuffix("\n" * terminator[0].startswith("\n"))
        return None if value in null_literals else value, opening + value + closing

    async def _generate_value(
        self,
        prompt: str,
        schema: Json,
        suffixes: Sequence[str],
        emit_prefix: Callable[[str], None] = lambda text: None,
    ) -> tuple[Any, str, str]:
        """Return a JSON value that matches `schema`, its source, and the suffix that follows it."""
        source = ""

        def add_fragment(fragment: str) -> None:
            nonlocal source
            source += fragment
            emit_prefix(source.lstrip().rstrip(f"{_PUNCTUATION} "))  # which may be the suffix

        options = self._build_options() | {
            "grammar": grammar.build_value_grammar(schema, suffixes),
            # llama.cpp ignores a grammar that does not compile.
            "stop": TAG.findall(self._syntax.end)[:1] if not self._syntax.delimiters else [],
        }
        completion = await self._backend.generate_text(prompt.rstrip(" "), options, add_fragment)
        text = completion.text.lstrip()
        try:
            value, length = json.JSONDecoder().raw_decode(text)
        except ValueError:
            raise _MalformedValueError(completion) from None
        is_cut_number = completion.is_truncated and length == len(text)
        if is_cut_number or (schema.get("type") == "object" and not isinstance(value, dict)):
            raise _MalformedValueError(completion)
        return value, text[:length], text[length:].lstrip(" ")

    def _build_options(self) -> Json:
        return _ARGUMENT_SAMPLING | {
            "logit_bias": [[token_id, USER_TOKEN_BIAS] for token_id in self._biased_token_ids],
            "preserved_tokens": self._syntax.tags,
        }


def _has_free_keys(tool: ToolSpec) -> bool:
    """Return True if `tool` takes arguments that its schema does not name."""
    parameters = tool.parameters
    return parameters.get("additionalProperties", False) is not False or (
        "properties" not in parameters and not parameters.keys().isdisjoint(("anyOf", "oneOf"))
    )


def _get_leading_punctuation(text: str) -> str:
    """Return the start of `text` that may share a token with the end of a JSON value."""
    match = _LEADING_PUNCTUATION.match(text)
    return match[0] if match else ""
