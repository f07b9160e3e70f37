"""Event streaming to clients, and server-sent event framing.

Each subscriber reads the journal independently, so a slow one loses no event and blocks no other.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from starlette.responses import StreamingResponse

from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.events import Event, LiveEvent
from outlast.runtime.run import AsyncRun
from outlast.server.caller import Caller
from outlast.server.errors import EXPECTED_ERRORS, build_error_detail
from outlast.server.schemas import encode_json
from outlast.server.service import Service

MAX_SEQ = 2**31 - 1

# Deleting a run sends no notification, so subscribers poll for it.
_DELETION_POLL_INTERVAL_SECONDS = 2
_HEARTBEAT_INTERVAL_SECONDS = 15


async def get_watchable_run(service: Service, run_id: str, after: int) -> AsyncRun:
    run = await service.get_run_to_follow(run_id)
    if after and not await service.journal.read_encoded_events(run.id, after - 1, 1):
        raise UsageError.from_template(
            t"Run {run_id:run} has no event {after}. Watch it again with after=0."
        )
    return run


async def follow_events(service: Service, run: AsyncRun, after: int) -> AsyncGenerator[list[Event]]:
    """Yield batches of the events that the caller may see, until the run is deleted.

    An empty batch means that the run is idle.
    """
    event_filter = await service.create_event_filter(run.id)
    journal, wake_event, created = service.journal, asyncio.Event(), (await run.info()).created

    def handle_notification(notification: int | LiveEvent) -> None:
        if isinstance(notification, int) and notification > after:
            wake_event.set()

    with journal.watch(run.id, handle_notification):
        while True:
            async with aclosing(run.batches(after)) as batches:
                async for batch in batches:
                    after = batch[-1].seq
                    if visible_events := event_filter.apply(batch):
                        yield visible_events
            wake_event.clear()
            if await journal.read_encoded_events(run.id, after, 1):
                continue
            yield []
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake_event.wait(), _DELETION_POLL_INTERVAL_SECONDS)
                # A different creation time means that a new run has reused the deleted run's id.
                if (await run.info()).created != created:
                    raise UnknownRunError(run.id)
                if wake_event.is_set():
                    break


async def follow_turn(service: Service, run: AsyncRun, after: int) -> AsyncGenerator[list[Event]]:
    """Yield batches of the events that the caller may see, until `run`'s selected turn is idle."""
    event_filter = await service.create_event_filter(run.id)
    async with aclosing(run.batches(after if after >= run.message_seq else None)) as batches:
        async for batch in batches:
            if visible_events := event_filter.apply(batch):
                yield visible_events


def encode_sse_event(value: object) -> bytes:
    return b"data: %b\n\n" % encode_json(value)


def create_sse_response(chunks: AsyncGenerator[bytes], caller: Caller) -> StreamingResponse:
    async def stream_with_heartbeat() -> AsyncIterator[bytes]:
        """Yield `chunks` with heartbeats, since proxies and clients close idle connections."""
        while True:
            next_chunk = asyncio.ensure_future(anext(chunks, b""))
            try:
                while True:
                    done, _ = await asyncio.wait([next_chunk], timeout=_HEARTBEAT_INTERVAL_SECONDS)
                    if done:
                        break
                    yield b":\n\n"
            finally:
                next_chunk.cancel()
            error = next_chunk.exception()
            if isinstance(error, EXPECTED_ERRORS):
                detail = build_error_detail(error, caller)
                yield encode_sse_event({"type": "error", "error": detail})
                return
            chunk = next_chunk.result()
            if not chunk:
                return
            yield chunk

    no_buffering_headers = {"X-Accel-Buffering": "no"}
    return StreamingResponse(
        stream_with_heartbeat(), headers=no_buffering_headers, media_type="text/event-stream"
    )
