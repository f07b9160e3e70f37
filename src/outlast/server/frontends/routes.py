"""The HTTP routes of both protocols."""

import time
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response

from outlast.server.access import allow_users
from outlast.server.event_streams import create_sse_response
from outlast.server.frontends.ag_ui import RunAgentInput
from outlast.server.frontends.ai_sdk import AiSdkEncoder, ChatRequest
from outlast.server.frontends.threads import Thread, Turn
from outlast.server.frontends.turn_stream import Encoder, TurnStream
from outlast.server.openapi import document_content
from outlast.server.service import Service, ServiceDependency

router = APIRouter(prefix="/api", tags=["Front ends"])

_MAX_DELIVERIES = 100_000
_AG_UI_STREAM = document_content("text/event-stream", "AG-UI events.")
_AI_SDK_STREAM = document_content("text/event-stream", "The AI SDK's UI message chunks.")


class Deliveries:
    """The turns that this process has streamed to their end, which need no resuming."""

    def __init__(self) -> None:
        self._start_time = time.time()
        self._end_seqs: OrderedDict[str, int] = OrderedDict()

    def record_delivery(self, run_id: str, end_seq: int) -> None:
        self._end_seqs[run_id] = max(end_seq, self._end_seqs.pop(run_id, 0))
        if len(self._end_seqs) > _MAX_DELIVERIES:
            self._end_seqs.popitem(last=False)

    async def has_undelivered_events(self, service: Service, run_id: str) -> bool:
        run = await service.get_run(run_id)
        state, info = await run.state(), await run.info()
        is_delivered = self._end_seqs.get(run_id) == state.status_seq
        is_in_progress = state.is_active or info.is_sleeping
        return is_in_progress or (info.updated > self._start_time and not is_delivered)


@router.post("/ag-ui/{agent}", name="ag_ui", responses=_AG_UI_STREAM)
@allow_users
async def run_ag_ui_turn(
    service: ServiceDependency, agent: str, run_input: RunAgentInput, request: Request
) -> Response:
    """Talk to an agent in the AG-UI protocol."""
    thread = Thread(service, unquote(agent), run_input.thread_id)
    turn = await thread.apply_request(run_input.to_turn_request())
    return _create_response(service, request, turn, run_input.create_encoder())


@router.post("/ai-sdk/{agent}", name="ai_sdk", responses=_AI_SDK_STREAM)
@allow_users
async def run_ai_sdk_turn(
    service: ServiceDependency, agent: str, chat: ChatRequest, request: Request
) -> Response:
    """Talk to an agent from the Vercel AI SDK. The response is a UI message stream."""
    turn = await Thread(service, unquote(agent), chat.id).apply_request(chat.to_turn_request())
    return _create_response(service, request, turn, chat.create_encoder())


@router.get("/ai-sdk/{agent}/{chat_id}/stream", name="ai_sdk_stream", responses=_AI_SDK_STREAM)
@allow_users
async def resume_ai_sdk_stream(
    service: ServiceDependency, agent: str, chat_id: str, request: Request
) -> Response:
    """Replay the chat's latest response and follow it. 204 if a client has received all of it."""
    deliveries: Deliveries = request.app.state.deliveries
    turn = await Thread(service, unquote(agent), unquote(chat_id)).find_latest_turn()
    if not turn or not await deliveries.has_undelivered_events(service, turn.run_id):
        return Response(status_code=204)
    return _create_response(service, request, turn, AiSdkEncoder())


def _create_response(service: Service, request: Request, turn: Turn, encoder: Encoder) -> Response:
    async def stream_chunks() -> AsyncGenerator[bytes]:
        stream = TurnStream(service, turn, encoder)
        async with aclosing(stream.stream_chunks()) as chunks:
            async for chunk in chunks:
                yield chunk
        request.app.state.deliveries.record_delivery(turn.run_id, stream.end_seq)
        if encoder.trailer:
            yield encoder.trailer

    response = create_sse_response(stream_chunks(), service.caller)
    response.headers.update({"Outlast-Run": turn.run_id, **encoder.headers})
    return response
