"""Executing model requests, with fallback to the next model after an error."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from outlast.core.actions import AgentBinding, RequestModel
from outlast.core.agent import AgentSpec
from outlast.core.compaction import Compaction
from outlast.core.errors import ModelError
from outlast.core.events import (
    Compacted,
    Event,
    ModelReplied,
    Nudged,
    RequestEncoding,
    Retrying,
    TextDelta,
)
from outlast.core.messages import Reply, Request
from outlast.core.middleware import select_middleware
from outlast.core.model import EmitCallback, LanguageModel, attempt_observer
from outlast.core.text import truncate_middle
from outlast.core.tool_choice import find_ignored_tools
from outlast.runtime.executors.attempt_recorder import AttemptRecorder
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.reply_stream import ReplyStream
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import RunSession
lazy from outlast.core.deferred_tools import complete_with_dispatcher
lazy from outlast.core.request_rewrites import encode_rewrite
lazy from outlast.runtime.executors.model_middleware import ModelMiddlewareChain

_FALLBACK_DURATION_SECONDS = 300
_WINDOW_SHRINK_FACTOR = 0.75
_MIN_WINDOW_TOKENS = 200


class ModelExecutor(Protocol):
    """Both methods return no events if the planner must select another request.

    That is after an overflow has reduced `binding.context_window`, or after a change of models.
    """

    async def request_reply(self, action: RequestModel, binding: AgentBinding) -> Sequence[Event]:
        """Return `ModelReplied`, or `Nudged` if the provider rejected the model's tool call."""

    async def compact_history(self, action: Compaction, binding: AgentBinding) -> Sequence[Event]:
        """Return `Compacted`, with a summary from the model if `action` requests one."""


class FallbackModelExecutor:
    """Sends each request to the first of its models that does not fail."""

    def __init__(self, session: RunSession) -> None:
        self._session = session
        self._log = session.log
        self._streams = session.config.is_streaming
        self._encoding: RequestEncoding | None = None
        """That of the latest request that a model answered."""
        self.set_models(())

    def set_models(self, models: Sequence[LanguageModel]) -> None:
        """Use `models`, in order of preference, for the following requests."""
        self._models = models
        self._model_index = 0
        self._fallback_started_at = 0.0

    async def request_reply(self, action: RequestModel, binding: AgentBinding) -> Sequence[Event]:
        if not (self._streams or self._log.journal.shares_live_events):
            return await self._request_reply(action, binding, None)
        withholds_answer = binding.agent.withholds_answer or bool(action.request.required_tools)
        stream = ReplyStream(self._log, withholds_answer)
        input_tokens = self._log.conversation.estimated_tokens
        started_at = time.perf_counter()
        try:
            async with stream.abandon_on_model_change():
                return await self._request_reply(action, binding, stream)
        except asyncio.CancelledError:
            # After any other interruption, the next driver repeats the request.
            if self._is_terminating(self._log):
                model = self._models[self._model_index]
                if reply := await stream.build_partial_reply(model, input_tokens):
                    seconds = round(time.perf_counter() - started_at, 4)
                    await self._session.append(ModelReplied(reply, action.seen_seq, seconds))
            raise
        return []

    def _is_terminating(self, log: RunLog) -> bool:
        """Return True if the run of `log`, or one of its ancestors, has a pending termination."""
        if log.state.pending_termination:
            return True
        parent_id = log.state.started.parent if log.state.seq else None
        return bool(parent_id and self._is_terminating(self._session.engine.get_log(parent_id)))

    async def _request_reply(
        self, action: RequestModel, binding: AgentBinding, emit: ReplyStream | None
    ) -> Sequence[Event]:
        log = self._log
        agent = binding.agent
        request = replace(action.request, guide=binding.guide) if binding.guide else action.request
        started_at = time.perf_counter()
        is_final_request = bool(log.conversation.limit_reason)
        try:
            reply, sent_request = await self._send_request(request, agent, emit)
        except ModelError as error:
            if error.kind == "bad_call":
                return [Nudged(f"Your tool call was refused: {error}\nCorrect it.", "mistake")]
            self._shrink_window_or_raise(error, binding)
            return []
        if output := agent.output:
            reply = output.convert_answer_call(reply)
        # Some providers let a model call tools that the request did not offer.
        if is_final_request and reply.tool_calls:
            reply = replace(reply, tool_calls=[], opaque=None)
        required_tools = (sent_request or request).required_tools
        ignored_tools = find_ignored_tools(required_tools, reply) if required_tools else ()
        is_withheld = bool(ignored_tools) or (agent.withholds_answer and not reply.tool_calls)
        if emit and emit.withholds_answer and reply.text and not is_withheld:
            emit.emit_delta(TextDelta(reply.text))
        rewrite = None
        if sent_request and sent_request is not request:
            rewrite = encode_rewrite(request, sent_request, log.conversation.last_rewrite)
        seconds = round(time.perf_counter() - started_at, 4)
        return [
            ModelReplied(
                reply,
                action.seen_seq,
                seconds,
                is_withheld,
                ignored_tools,
                rewrite,
                is_cached=sent_request is None,
                encoding=self._encoding if sent_request else None,
            )
        ]

    async def _send_request(
        self, request: Request, agent: AgentSpec, emit: EmitCallback | None
    ) -> tuple[Reply, Request | None]:
        """Return the reply, and the request that the middleware sent for it, if it sent one."""
        middleware = agent.middleware and select_middleware(agent.middleware, "wrap_model_request")
        if not middleware:
            return await self._complete_with_fallback(request, emit), request
        context = create_context(self._session, "")
        chain = ModelMiddlewareChain(middleware, context, self._complete_with_fallback, emit)
        return await chain.request_reply(request), chain.sent_request

    async def compact_history(self, action: Compaction, binding: AgentBinding) -> Sequence[Event]:
        compacted = Compacted(action.turn_count)
        if action.request:
            try:
                reply, _ = await self._send_request(action.request, binding.agent, None)
            except ModelError as error:
                self._shrink_window_or_raise(error, binding)
                return []
            summary = (
                truncate_middle(reply.text.strip(), action.max_summary_length)
                or "(The earlier steps were left out.)"
            )
            compacted = Compacted(action.turn_count, summary, reply.usage, reply.model)
        binding.overflow_message = ""
        return [compacted]

    def _shrink_window_or_raise(self, error: ModelError, binding: AgentBinding) -> None:
        """Reduce `binding.context_window` after an overflow. Raise any other `error`."""
        if error.kind != "overflow" or binding.context_window < _MIN_WINDOW_TOKENS:
            raise error
        binding.overflow_message = str(error)
        binding.context_window = int(
            min(binding.context_window, self._log.conversation.estimated_tokens)
            * _WINDOW_SHRINK_FACTOR
        )

    async def _complete_with_fallback(self, request: Request, emit: EmitCallback | None) -> Reply:
        # A model that failed recently is tried last, or every step would wait for its retries.
        if time.monotonic() - self._fallback_started_at > _FALLBACK_DURATION_SECONDS:
            self._model_index = 0
        models = self._models
        failures: list[str] = []
        while True:
            model = models[self._model_index]
            # A fallback may accept an image that this model refuses.
            has_fallback = len(failures) + 1 < len(models)
            attempt = replace(request, requires_latest_images=True) if has_fallback else request
            recorder = AttemptRecorder(self._session, model.spec)
            try:
                with attempt_observer.set(recorder):
                    if request.has_dispatcher:
                        reply = await complete_with_dispatcher(model, attempt, emit)
                    else:
                        reply = await model.complete(attempt, emit)
            except ModelError as error:
                if error.kind in ("overflow", "bad_call"):
                    raise
                if not has_fallback:
                    await recorder.record_failure(str(error))
                if len(models) == 1:
                    raise
                has_model_prefix = str(error).startswith(model.spec)
                failures.append(str(error) if has_model_prefix else f"{model.spec}: {error}")
                if not has_fallback:
                    raise ModelError("\n".join(["Every model failed.", *failures])) from error
                self._model_index = (self._model_index + 1) % len(models)
                self._fallback_started_at = time.monotonic()
                fallback = models[self._model_index].spec
                message = f"Changing to {fallback}. {failures[-1]}"
                (emit or self._log.emit)(Retrying(message, len(failures), 0))
                await recorder.record_failure(str(error), fallback=fallback)
            else:
                self._encoding = recorder.encoding
                return reply if reply.model else replace(reply, model=model.spec)
