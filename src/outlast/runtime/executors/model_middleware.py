"""Passing one model request through an agent's middleware."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, override

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.messages import (
    NO_USAGE,
    ModelTurn,
    Reply,
    Request,
    Turn,
    UserTurn,
    generate_call_id,
)
from outlast.core.middleware import Middleware
from outlast.core.model import EmitCallback
from outlast.core.tool import Context
from outlast.journal import codec
from outlast.runtime.executors.middleware_chain import MiddlewareChain, require_type

CompleteRequest = Callable[[Request, EmitCallback | None], Awaitable[Reply]]


class ModelMiddlewareChain(MiddlewareChain[Request, Reply]):
    method = "wrap_model_request"

    def __init__(
        self,
        middleware: Sequence[Middleware],
        context: Context,
        complete: CompleteRequest,
        emit: EmitCallback | None,
    ) -> None:
        super().__init__(middleware, context)
        self._complete = complete
        self._emit = emit
        self._history: set[Turn] = set()
        self._replies_by_opaque_id: dict[int, Reply] = {}
        self._exchanges: list[tuple[Request, Reply]] = []
        self._attempt_count = 0
        self.sent_request: Request | None = None
        """The request that the returned reply answers, or None if no model replied."""

    async def request_reply(self, request: Request) -> Reply:
        """Return the middleware's reply, with the usage of the requests that were really sent."""
        self._history = set(request.turns)
        replies = (turn.reply for turn in request.turns if isinstance(turn, ModelTurn))
        self._replies_by_opaque_id = {id(item.opaque): item for item in replies if item.opaque}
        # The lists are copied, because the originals belong to the run's state.
        reply = await self.call_chain(
            replace(request, turns=list(request.turns), tools=list(request.tools))
        )
        source = None
        if self._exchanges:
            # A middleware that sent several requests may have returned an earlier one's reply.
            matches = [pair for pair in self._exchanges if _has_same_content(pair[1], reply)]
            self.sent_request, source = (matches or self._exchanges)[-1]
        reply = self._reconcile_reply(reply, source)
        is_streamed = self._exchanges and _has_same_content(self._exchanges[-1][1], reply)
        if self._emit and not (self.allows_streaming and is_streamed):
            self._discard_deltas("A middleware changed the reply.")
            _emit_deltas(reply, self._emit)
        return reply

    @override
    def validate_input(self, value: Any) -> Request:
        request = require_type(value, Request, "the argument of call_next")
        require_type(request.instructions, str, "Request.instructions")
        if not (request.turns and all(isinstance(turn, Turn) for turn in request.turns)):
            raise TypeError(
                "Request.turns must have one or more UserTurn, ModelTurn or ResultsTurn"
            )
        return request

    @override
    def validate_output(self, value: Any) -> Reply:
        codec.round_trip_event(e.ModelReplied(require_type(value, Reply, "the return value")))
        return require_type(value, Reply, "the return value")

    @override
    async def call_executor(self, value: Request) -> Reply:
        tools = [*value.tools, *(value.deferred_tools if value.has_dispatcher else ())]
        offered_names = {tool.name for tool in tools} if value.may_call else set()
        request = replace(
            value,
            turns=list(map(self._detach_turn, value.turns)),
            required_tools=tuple(name for name in value.required_tools if name in offered_names),
        )
        self._discard_deltas("A middleware repeated the request.")
        self._attempt_count += 1
        reply = await self._complete(request, self._forward_event if self._emit else None)
        self._exchanges.append((request, reply))
        return replace(reply, tool_calls=list(reply.tool_calls))

    def _detach_turn(self, turn: Turn) -> Turn:
        """Remove from a changed copy of a turn the data that still describes its original."""
        if turn in self._history:
            return turn
        if isinstance(turn, UserTurn):
            return replace(turn, rendered={}, paths=(), text_without_paths=None)
        if isinstance(turn, ModelTurn):
            original = self._replies_by_opaque_id.get(id(turn.reply.opaque))
            if original and not _has_same_content(original, turn.reply):
                return turn.strip_opaque()
        return replace(turn, rendered={})

    def _forward_event(self, event: e.LiveEvent) -> None:
        if self._emit and (self.allows_streaming or isinstance(event, e.Notice | e.Retrying)):
            self._emit(event)

    def _discard_deltas(self, reason: str) -> None:
        if self._emit and self.allows_streaming and self._attempt_count:
            self._emit(e.Retrying(reason, self._attempt_count, 0))

    def _reconcile_reply(self, reply: Reply, source: Reply | None) -> Reply:
        """Restore what the runtime relies on: the real usage, and call ids that are unique."""
        unused_ids = {call.call_id for _, item in self._exchanges for call in item.tool_calls}
        calls = []
        for call in reply.tool_calls:
            if call.call_id in unused_ids:
                unused_ids.remove(call.call_id)
                calls.append(call)
            else:  # as in a cached reply, whose ids belong to another step
                calls.append(replace(call, call_id=generate_call_id()))
        usage = sum((item.usage for _, item in self._exchanges), NO_USAGE)
        if source is None:
            return replace(reply, tool_calls=calls, usage=usage, context_tokens=0)
        return replace(
            reply,
            tool_calls=calls,
            usage=usage,
            model=reply.model or source.model,
            tool_prompt=source.tool_prompt,
            # A provider's state contains the original content.
            opaque=reply.opaque if _has_same_content(source, reply) else None,
            context_tokens=source.context_tokens or source.usage.input_tokens,
        )


def _has_same_content(first: Reply, second: Reply) -> bool:
    return (first.text, first.reasoning, first.tool_calls) == (
        second.text,
        second.reasoning,
        second.tool_calls,
    )


def _emit_deltas(reply: Reply, emit: EmitCallback) -> None:
    if reply.reasoning:
        emit(e.ReasoningDelta(reply.reasoning))
    if reply.text:
        emit(e.TextDelta(reply.text))
    for call in reply.tool_calls:
        emit(e.ToolCallDelta(call.call_id, call.name, msgspec.json.encode(call.arguments).decode()))
