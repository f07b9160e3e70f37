"""Rebuilding a model request from the journal."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from outlast.core.conversation_state import ConversationState
from outlast.core.deferred_tools import wrap_request
from outlast.core.errors import OutlastError
from outlast.core.events import Event, ModelReplied, RequestEncoding
from outlast.core.messages import Json, ModelTurn, Reply, Request, ResultsTurn, ToolSpec, Turn
from outlast.core.request_builder import rebuild_sent_request
from outlast.models import Model
from outlast.runtime.model_registry import extract_settings


class SentRequest(msgspec.Struct):
    is_cached: bool
    """True if middleware answered it, so that it was not sent."""
    is_exact: bool
    """True if `body` has the encoding and the length that were recorded when it was sent."""
    body: Any
    """In the provider's format. Null for a cached reply, and for an embedded or custom model."""
    body_text: str | None
    """`body` as text, since a JSON parser may reorder keys and reformat numbers."""
    instructions: str
    tools: list[ToolSpec]
    may_call: bool
    messages: list[Json]


def describe_request(run_id: str, events: Sequence[Event], replied: ModelReplied) -> SentRequest:
    """Return the request that `replied`, one of the run's `events`, answered."""
    state = ConversationState.from_events(run_id, events[: replied.seen])
    request = rebuild_sent_request(state, replied)
    if request.has_dispatcher:
        request = wrap_request(request)
    assert state.setup
    bodies = [] if replied.is_cached else [*_render_bodies(state.setup.models, request, replied)]
    byte_count = replied.encoding and replied.encoding.byte_count
    body = max(bodies, key=lambda body: len(body) == byte_count, default=None)
    return SentRequest(
        replied.is_cached,
        body is not None and len(body) == byte_count,
        msgspec.Raw(body) if body else None,
        body.decode() if body else None,
        request.instructions,
        [*request.tools, *request.builtin_tools],
        request.may_call,
        [message for turn in request.turns for message in _convert_turn_to_messages(turn)],
    )


def _render_bodies(models: list[Json], request: Request, replied: ModelReplied) -> Iterator[bytes]:
    """Yield a body for each of `models` that may have replied. Several may have one spec."""
    request = _apply_refusals(request, replied.reply)
    for settings in [item for item in models if item["spec"] == replied.reply.model] or models[:1]:
        with suppress(OutlastError, TypeError):  # a custom model class has no wire format
            model = Model(**extract_settings(settings))
            if body := model.render(request, replied.encoding or RequestEncoding()):
                yield body


def _apply_refusals(request: Request, reply: Reply) -> Request:
    """Return `request` without what the provider refused before it sent `reply`."""
    digests = request.omitted_images.get(reply.model, frozenset())
    digests = digests.union(reply.omitted_images, reply.converted_pdfs)
    turns = [
        turn.strip_opaque() if reply.discards_opaque and isinstance(turn, ModelTurn) else turn
        for turn in request.turns
    ]
    return replace(request, turns=turns, omitted_images={reply.model: digests})


def _convert_turn_to_messages(turn: Turn) -> list[Json]:
    if isinstance(turn, ModelTurn):
        return [{"role": "assistant", **msgspec.to_builtins(turn.reply)}]
    if isinstance(turn, ResultsTurn):
        return [
            {"role": "tool", "name": part.call.name, "text": part.text, "images": part.images}
            for part in turn.results
        ]
    return [{"role": "user", "text": turn.text, "images": turn.images}]
