"""Generation of one reply, which may take several requests to the llama.cpp server."""

import math
from collections.abc import Callable, Sequence
from contextlib import aclosing
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from outlast.core.events import LiveEvent
from outlast.core.messages import Json, Reply, Request, Usage, UserTurn
from outlast.core.model import EmitCallback
from outlast.core.text import get_common_prefix_length
from outlast.models.embedded.decoding.backend import Completion
from outlast.models.embedded.decoding.calls import USER_TOKEN_BIAS
from outlast.models.embedded.decoding.decoder import ReplyDecoder
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.scratch_chat import EmbeddedScratchChat
from outlast.models.embedded.decoding.syntax import CallSyntax, detect_syntax
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.prompt_cache import (
    load_prompt,
    restore_conversation,
    save_conversation_on_exit,
)
from outlast.models.embedded.server import LlamaClient, LlamaServer
from outlast.models.embedded.weights import compute_digest
from outlast.models.formats.response_parser import build_call_delta

_FORCING_BIAS = 100.0
_templates: WeakKeyDictionary[LlamaServer, tuple[CallSyntax, str]] = WeakKeyDictionary()
"""Each server's call syntax and chat template."""
_REPETITION_LENGTH = 1000
_MAX_REPETITION_PERIOD = 400


def _is_repeating(text: str) -> bool:
    """Return True if the tail of `text` is periodic. A small model never leaves such a loop."""
    return (
        text[-_REPETITION_LENGTH:] in text[-_REPETITION_LENGTH - _MAX_REPETITION_PERIOD : -1]
        and len(text) > _REPETITION_LENGTH
    )


class CompletionSession:
    """Implements `CompletionBackend` for one reply, and counts its tokens."""

    def __init__(
        self,
        server: LlamaServer,
        client: LlamaClient,
        sampling: Json,
        emit: EmitCallback | None,
        report_progress: ProgressReporter,
    ) -> None:
        self._server = server
        self._client = client
        self._sampling = sampling
        self._emit = emit
        self._report_progress = report_progress
        self._prompt_tokens = self._evaluated_tokens = self._output_tokens = 0

    async def generate_reply(self, request: Request) -> Reply:
        syntax, template = await self._get_template()
        await self._load_prefix(request)
        reply = await self._apply_guide(request, syntax)
        if isinstance(reply, Request):
            request = reply
            self._prompt_tokens = 0  # The size of the conversation is reported, not the guide's.
            prompt = await self.render_chat(build_request_chat(request, syntax, template))
            reply = await ReplyDecoder(self, syntax, request, prompt).generate_reply()
        await save_conversation_on_exit(self._server, request)
        cached_tokens = max(0, self._prompt_tokens - self._evaluated_tokens)
        return replace(
            reply, usage=Usage(self._prompt_tokens, self._output_tokens, cached_tokens, cost=0.0)
        )

    async def warm_up(self, request: Request) -> None:
        """Load the prompts that precede the first message of `request`, which has no turns."""
        await self._load_prefix(request)
        await self._apply_guide(request, (await self._get_template())[0])

    async def _get_template(self) -> tuple[CallSyntax, str]:
        if self._server not in _templates:
            template = (await self._client.request_json("/props"))["chat_template"]
            _templates[self._server] = await detect_syntax(self.render_chat), template
        return _templates[self._server]

    async def _apply_guide(self, request: Request, syntax: CallSyntax) -> Reply | Request:
        if not (request.guide and request.tools and request.may_call):
            return request
        result = await request.guide(request, EmbeddedScratchChat(self, syntax.answer_start))
        for call in result.tool_calls if isinstance(result, Reply) else ():
            self.emit(build_call_delta(call))
        return result

    def emit(self, event: LiveEvent) -> None:
        if self._emit:
            self._emit(event)

    async def generate_text(
        self, prompt: str, options: Json, on_text: Callable[[str], None] | None = None
    ) -> Completion:
        body = {"prompt": prompt, "temperature": 0, "timings_per_token": True}
        body |= self._server.sampling | self._sampling | options
        text = ""
        is_truncated = False
        chunk = {}
        async with aclosing(self._client.stream("/completion", body)) as chunks:
            async for chunk in chunks:
                text += chunk["content"]
                if on_text and chunk["content"]:
                    on_text(chunk["content"])
                is_truncated = chunk.get("stop_type") == "limit" or _is_repeating(text)
                if is_truncated:
                    break
        self._record_usage(chunk)
        return Completion(text, is_truncated, chunk.get("stopping_word", ""))

    async def select_continuation(
        self, prompt: str, continuations: Sequence[str], biased_token_ids: Sequence[int] = ()
    ) -> int:
        """Evaluate the model only where the continuations' tokens differ.

        Unlike a grammar, this keeps the tokenization that the model was trained on.
        """
        if len(continuations) == 1:
            return 0
        head, line_break, last_line = prompt.rpartition("\n")
        candidates = {
            index: [token["id"] for token in await self.tokenize(last_line + continuation)]
            for index, continuation in enumerate(continuations)
        }
        position = 0
        while len(candidates) > 1 and all(len(ids) > position for ids in candidates.values()):
            next_ids = {ids[position] for ids in candidates.values()}
            if len(next_ids) > 1:
                shared_ids = next(iter(candidates.values()))[:position]
                bias = [
                    [token_id, _FORCING_BIAS + USER_TOKEN_BIAS * (token_id in biased_token_ids)]
                    for token_id in next_ids
                ]
                result = await self._generate_token(
                    [head + line_break, *shared_ids] if shared_ids else head + line_break,
                    {"logit_bias": bias, "return_tokens": True},
                )
                candidates = {
                    index: ids
                    for index, ids in candidates.items()
                    if [ids[position]] == result["tokens"][:1]
                } or candidates
            position += 1
        return min(candidates, key=lambda index: len(candidates[index]))

    async def get_token_probabilities(self, prompt: str) -> dict[str, float]:
        result = await self._generate_token(prompt, {"n_probs": 20})
        tokens = result["completion_probabilities"][0]["top_logprobs"]
        return {token["token"]: math.exp(token["logprob"]) for token in reversed(tokens)}

    async def _generate_token(self, prompt: str | list[str | int], options: Json) -> Json:
        body = {"prompt": prompt, "n_predict": 1, "temperature": 0} | options
        chunks = [chunk async for chunk in self._client.stream("/completion", body)]
        self._record_usage(chunks[-1])
        return chunks[0]

    async def tokenize(self, text: str) -> list[Json]:
        body = {"content": text, "with_pieces": True}
        return list((await self._client.request_json("/tokenize", body))["tokens"])

    def _record_usage(self, result: Json) -> None:
        if timings := result.get("timings"):
            self._prompt_tokens = self._prompt_tokens or timings["cache_n"] + timings["prompt_n"]
            self._evaluated_tokens += timings["prompt_n"]
            self._output_tokens += timings["predicted_n"]

    async def render_chat(self, chat: Json) -> str:
        prompt: str = (await self._client.request_json("/apply-template", chat))["prompt"]
        # Some templates open a think block even though thinking is off.
        return f"{prompt}\n</think>\n\n" if prompt.rstrip().endswith("<think>") else prompt

    async def load_shared_prompt(self, text: str) -> None:
        key = compute_digest(text)
        if key not in self._server.loaded_prefixes:
            await load_prompt(self._server, self._client, text, self._report_progress)
            self._server.loaded_prefixes.add(key)

    async def _load_prefix(self, request: Request) -> None:
        """Load the prompt up to the first user message into the KV cache, from disk if saved."""
        key = compute_digest(request.instructions, request.tools)
        if await restore_conversation(self._server, self._client, request.run_id):
            self._server.loaded_prefixes.add(key)
        if key in self._server.loaded_prefixes:
            return
        # The prefix is the whole lines that two prompts with different user messages share.
        probes = [replace(request, turns=[UserTurn(message)]) for message in ("A", "B")]
        syntax, template = await self._get_template()
        prompts = [
            await self.render_chat(build_request_chat(probe, syntax, template)) for probe in probes
        ]
        common_prefix = prompts[0][: get_common_prefix_length(*prompts)]
        text = common_prefix[: common_prefix.rfind("\n") + 1]
        self._evaluated_tokens += await load_prompt(
            self._server, self._client, text, self._report_progress
        )
        self._server.loaded_prefixes.add(key)
