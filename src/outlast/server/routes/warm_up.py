"""The route by which the chat loads the embedded model while the user types."""

import asyncio
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from outlast.core.events import LiveEvent
from outlast.runtime.warm_up import warm_up_agent
from outlast.server.commands import ModelSpec
from outlast.server.event_streams import create_sse_response, encode_sse_event
from outlast.server.service import ServiceDependency

router = APIRouter(include_in_schema=False)


class _Selection(BaseModel):
    agent: str | None = Field(None, max_length=300)
    model: ModelSpec = None


@router.post("/api/warm-up")
async def warm_up_model(selection: _Selection, service: ServiceDependency) -> Response:
    """Stream the progress. The work outlives the response, since the first message needs it."""
    agent = service.get_agent(selection.agent).agent
    model = service.resolve_model(selection.model) or service.models
    key = agent.name, selection.model
    tasks = service.warm_up_tasks
    for other_task, other_key in tasks.items():
        if other_key != key:  # the message would wait for a prompt that it does not use
            other_task.cancel()
    events: asyncio.Queue[LiveEvent | None] = asyncio.Queue()
    task = asyncio.create_task(warm_up_agent(service.runtime, agent, model, events.put_nowait))
    tasks[task] = key
    task.add_done_callback(tasks.pop)
    task.add_done_callback(lambda _: events.put_nowait(None))

    async def stream_chunks() -> AsyncGenerator[bytes]:
        while event := await events.get():
            yield encode_sse_event(event)

    return create_sse_response(stream_chunks(), service.caller)
