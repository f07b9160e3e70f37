"""Decoding of a reply, one decision at a time: whether to call, which tool, and what follows."""

from collections.abc import Sequence

from msgspec.structs import replace

from outlast.core.events import ReasoningDelta, TextDelta
from outlast.core.messages import (
    FINAL_ANSWER,
    Json,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
)
from outlast.models.embedded.decoding import code_blocks, grammar, grounding
from outlast.models.embedded.decoding.backend import Completion, CompletionBackend
from outlast.models.embedded.decoding.calls import CallGenerator, GeneratedCall
from outlast.models.embedded.decoding.deferred_tools import (
    replace_dispatcher,
    select_callable_tools,
)
from outlast.models.embedded.decoding.prompt import format_answer_prefix
from outlast.models.embedded.decoding.react import generate_react_reply
from outlast.models.embedded.decoding.syntax import TAG, CallSyntax
from outlast.models.embedded.decoding.tool_choice import ToolChoiceProbabilities
from outlast.models.formats.inline_markup import (
    ReasoningSplitter,
    find_stray_call,
    parse_inline_calls,
)
from outlast.models.formats.response_parser import build_call_delta
from outlast.models.react.parser import parse_json_call

_MAX_CALLS = 8
# Repeating a call with one of these outcomes would give the same result.
_DETERMINISTIC_OUTCOMES = ("ok", "error", "invalid", "denied")


class ReplyDecoder:
    def __init__(
        self, backend: CompletionBackend, syntax: CallSyntax, request: Request, prompt: str
    ) -> None:
        """`prompt` is `request`, rendered with the model's chat template."""
        self._backend = backend
        self._syntax = syntax
        self._request = request = replace_dispatcher(request)
        self._prompt = prompt
        last_turn = request.turns[-1] if request.turns else None
        self._results = last_turn.results if isinstance(last_turn, ResultsTurn) else ()
        self._uses_answer_tool = syntax.template_support == "none"
        """Whether the model was taught to call a pseudo-tool before each text answer."""

    async def generate_reply(self) -> Reply:
        request = self._request
        if request.protocol != "native":
            return await generate_react_reply(
                self._backend,
                request,
                self._prompt,
                lambda grammar: self._stream_answer({"grammar": grammar}),
            )
        if not request.tools:
            return await self._stream_answer({})
        tools = select_callable_tools(request) if request.may_call else []
        if required_tools := [tool for tool in tools if tool.name in request.required_tools]:
            return await self._generate_calls("", required_tools, is_required=True)
        answer_tools = [tool for tool in tools if tool.name == FINAL_ANSWER]
        if not self._uses_answer_tool and answer_tools:
            reply = await self._generate_calls("", tools)
        elif other_tools := [tool for tool in tools if tool.name != FINAL_ANSWER]:
            decide = self._decide_by_probability if self._uses_answer_tool else self._decide_by_text
            reply = await decide(other_tools)
        else:
            reply = Reply()
        if reply.tool_calls or reply.text:
            return reply
        if answer_tools:
            return await self._generate_calls("", answer_tools, is_required=True)
        call_start = "" if self._syntax.answer_start else self._syntax.start
        answer_grammar = grammar.build_answer_grammar(call_start)
        return self._recover_calls(await self._stream_answer({"grammar": answer_grammar}))

    async def _decide_by_text(self, tools: Sequence[ToolSpec]) -> Reply:
        """Let a model that is trained for tools write until it begins a call, if it does."""
        syntax = self._syntax
        if syntax.answer_start:
            starts = [syntax.answer_start, syntax.start]
            # gpt-oss may name a call's channel before its tool, with the tag of an answer's.
            if TAG.findall(syntax.after_name)[:1] == TAG.findall(syntax.answer_start)[:1] != []:
                starts.append(syntax.after_name)
            is_call = await self._backend.select_continuation(self._prompt, starts)
            return await self._generate_calls("", tools) if is_call else Reply()
        options = {"stop": syntax.list_call_markers(tools), "preserved_tokens": syntax.tags}
        reply, completion = await self._stream_text(self._prompt, options)
        if not completion.stop_string:
            return self._recover_calls(reply)
        calls = await self._generate_calls(completion.text, tools)
        if not calls.tool_calls and reply.text:  # The text only announced a repeated call.
            answer_grammar = grammar.build_answer_grammar(syntax.start)
            prompt = self._prompt + completion.text
            continuation, _ = await self._stream_text(prompt, {"grammar": answer_grammar})
            return replace(continuation, text=reply.text + continuation.text)
        return replace(calls, text=reply.text.strip(), reasoning=reply.reasoning)

    async def _decide_by_probability(self, tools: Sequence[ToolSpec]) -> Reply:
        """Return a reply with calls, or an empty reply if the pseudo-tool is likely enough."""
        probabilities = await self._get_probabilities(self._prompt + self._syntax.start)
        if not probabilities.should_call(self._results):
            return Reply()
        # An agent that writes files also composes its other arguments, and does not quote them.
        needs_grounding = probabilities.is_uncertain() and not (
            self._results or any(map(code_blocks.takes_code_block, tools))
        )
        return await self._generate_calls("", tools, needs_grounding=needs_grounding)

    async def _generate_calls(
        self,
        preamble: str,
        tools: Sequence[ToolSpec],
        *,
        is_required: bool = False,
        needs_grounding: bool = False,
    ) -> Reply:
        """Generate calls one at a time, stopping at a duplicate, which is how small models loop."""
        generator = CallGenerator(self._backend, self._syntax, await self._get_user_token_ids())
        previous_calls = [
            result.call for result in self._results if result.outcome in _DETERMINISTIC_OUTCOMES
        ]
        prompt = self._prompt + preamble + self._syntax.start
        calls: list[ToolCall] = []
        while True:
            tool = await generator.select_tool(prompt, tools)
            earlier_calls = calls if is_required and not calls else previous_calls + calls
            earlier_arguments = [call.arguments for call in earlier_calls if call.name == tool.name]
            # A call that may be dropped is emitted only once it is accepted.
            streams = not (earlier_arguments or needs_grounding)
            generated = await generator.generate_call(prompt, tool, streams)
            if generated.call.unreadable is None and generated.call.arguments in earlier_arguments:
                break
            calls.append(generated.call)
            if not needs_grounding:
                generator.emit_remaining_arguments(generated.call)
            if len(calls) == _MAX_CALLS or not await self._has_next_call(prompt, generated):
                break
            prompt += f"{generated.text}{self._syntax.separator}"
        if needs_grounding and all(grounding.is_ungrounded(call, self._request) for call in calls):
            return Reply()
        for call in calls if needs_grounding else ():
            generator.emit_remaining_arguments(call)
        return Reply(tool_calls=calls, finish="length" if generated.is_truncated else "stop")

    async def _has_next_call(self, prompt: str, previous: GeneratedCall) -> bool:
        syntax = self._syntax
        if not (previous.text and syntax.separator) or previous.call.name == FINAL_ANSWER:
            return False
        prompt += previous.text
        if self._uses_answer_tool:
            probabilities = await self._get_probabilities(prompt + syntax.separator)
            return probabilities.should_call_again(previous.call, previous.has_separator)
        continuations = [syntax.end + syntax.end_of_turn, syntax.separator]
        return bool(await self._backend.select_continuation(prompt, continuations))

    async def _get_probabilities(self, prompt: str) -> ToolChoiceProbabilities:
        return ToolChoiceProbabilities.from_tokens(
            await self._backend.get_token_probabilities(prompt), self._request.tools
        )

    async def _get_user_token_ids(self) -> list[int]:
        """Return the token ids of the user's latest words, with and without a leading space."""
        words = grounding.extract_user_words(self._request.turns)
        tokens = await self._backend.tokenize("".join(f"\n{word} {word}" for word in words))
        return list({token["id"] for token in tokens if str(token["piece"]).strip().isalnum()})

    async def _stream_answer(self, options: Json) -> Reply:
        prefix = self._syntax.answer_start
        if self._uses_answer_tool:
            prefix = format_answer_prefix(self._request.tools)
        reply, _ = await self._stream_text(self._prompt + prefix, options)
        return reply

    async def _stream_text(self, prompt: str, options: Json) -> tuple[Reply, Completion]:
        """Generate and emit text. A leading think block becomes the reply's reasoning."""
        splitter = ReasoningSplitter()
        reasoning_chunks: list[str] = []
        text_chunks: list[str] = []

        def emit_chunks(reasoning: str, text: str) -> None:
            if not any(text_chunks):  # some templates leave a line break to the model
                text = text.lstrip("\n")
            reasoning_chunks.append(reasoning)
            text_chunks.append(text)
            if reasoning:
                self._backend.emit(ReasoningDelta(reasoning))
            if text:
                self._backend.emit(TextDelta(text))

        tags = ["<think>", "</think>", *options.get("preserved_tokens", ())]
        completion = await self._backend.generate_text(
            prompt,
            options | {"preserved_tokens": tags},
            lambda chunk: emit_chunks(*splitter.feed(chunk)),
        )
        reasoning, text = splitter.close()
        emit_chunks(reasoning, text if text.strip() else "")
        reply = Reply("".join(text_chunks), reasoning="".join(reasoning_chunks))
        return replace(reply, finish="length" if completion.is_truncated else "stop"), completion

    def _recover_calls(self, reply: Reply) -> Reply:
        """Return `reply` with the calls that its text has in another syntax than the model's.

        A text that has only calls is executed. A call within other text is sent back.
        """
        names = {tool.name for tool in self._request.tools if self._request.may_call}
        text = ""
        calls = [
            parse_json_call({"name": name, "arguments": arguments})
            for name, arguments in parse_inline_calls(reply.text, names)
        ]
        if not calls and (stray_call := find_stray_call(reply.text, names)):
            text = stray_call.preceding_text
            calls = [ToolCall(stray_call.name, unreadable=stray_call.source)]
        for call in calls:
            self._backend.emit(build_call_delta(call))
        return replace(reply, text=text, tool_calls=calls) if calls else reply
