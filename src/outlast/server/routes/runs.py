"""The HTTP API for runs."""

import asyncio
import datetime
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Header, Query, Response
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from outlast.core.cron import load_zone
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.events import Event, LiveEvent, ModelReplied, Status
from outlast.core.messages import Json
from outlast.core.metadata import includes_metadata, normalize_metadata
from outlast.core.text import truncate_to_line
from outlast.journal import codec
from outlast.journal.search_index import RunOrder
from outlast.server import commands
from outlast.server.access import allow_users
from outlast.server.authenticator import Reauthenticator
from outlast.server.caller import require_permission
from outlast.server.event_streams import (
    MAX_SEQ,
    create_sse_response,
    encode_sse_event,
    follow_events,
    follow_turn,
    get_watchable_run,
)
from outlast.server.metrics.overview import Overview
from outlast.server.metrics.sums import Grouping
from outlast.server.openapi import document_content, document_response
from outlast.server.run_list import PageQuery
from outlast.server.schemas import Deletion, History, MsgspecResponse, Page, Run
from outlast.server.sent_request import SentRequest, describe_request
from outlast.server.service import RunId, Service, ServiceDependency
from outlast.system.threads import run_in_thread

router = APIRouter(prefix="/api", tags=["Runs"])

MessageId = Annotated[str | None, Query(description="Show only the turn of this message.")]
After = Annotated[int, Query(ge=0, le=MAX_SEQ, description="The `seq` of the last event seen.")]


@router.post(
    "/runs", description=commands.Start.__doc__, name="start", responses=document_response(Run)
)
@allow_users
async def start_run(service: ServiceDependency, command: commands.Start) -> MsgspecResponse:
    return MsgspecResponse(await command.execute_and_describe(service))


@router.get("/runs", responses=document_response(Page))
@allow_users
async def list_runs(
    service: ServiceDependency,
    q: Annotated[str, Query(max_length=500, description="Words of a message, title or id.")] = "",
    status: Annotated[list[Status] | None, Query(description="Repeat it for several.")] = None,
    sleeping: Annotated[
        bool | None, Query(description="Whether the run waits for nothing but a timer.")
    ] = None,
    agent: Annotated[list[str] | None, Query(description="Repeat it for several.")] = None,
    metadata: Annotated[str, Query(description="A JSON object of values to match.")] = "{}",
    before: Annotated[str | None, Query(description="The last id of the previous page.")] = None,
    order: Annotated[RunOrder, Query(description="The time by which to sort.")] = "created",
    forks: Annotated[bool, Query(description="Describe the page's forks in `forks`.")] = False,
    times: Annotated[bool, Query(description="Add the runs' `working_times`.")] = False,
    offset: Annotated[int, Query(ge=0, description="The number of runs to skip.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000, description="The size of the page.")] = 50,
) -> MsgspecResponse:
    """The caller's runs, newest first, with the `total` that match."""
    if before and order != "created":
        raise UsageError("`before` requires order=created. With order=updated, use `offset`.")
    if before and not await service.has_run(before):
        raise UnknownRunError(truncate_to_line(before))
    requested_metadata = _parse_metadata(metadata)
    combined_metadata = requested_metadata | service.caller.required_metadata
    if not includes_metadata(combined_metadata, requested_metadata):
        return MsgspecResponse(Page([], 0, {}, 0, []))
    query = PageQuery(
        text=q,
        includes_imported=service.caller.can_inspect,
        statuses=status or (),
        is_sleeping=sleeping,
        agents=agent or (),
        metadata=combined_metadata,
        before_id=before or None,
        order=order,
        offset=offset,
        limit=limit,
    )
    with service.metrics.pause_aggregation():
        page = await service.run_list.get_page(query)
        if forks:
            page.forks = await service.run_list.find_forks(page.runs)
    if times:
        page.working_times = await service.metrics.read_working_times([run.id for run in page.runs])
    return MsgspecResponse(page)


def _parse_metadata(text: str) -> Json:
    try:
        return normalize_metadata(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f'metadata must be a JSON object, as in metadata={{"user":"u1"}} ({error}).'
        ) from None


@router.get("/overview", name="overview", responses=document_response(Overview))
async def get_overview(
    service: ServiceDependency,
    by: Annotated[Grouping, Query(description="What to group by.")] = "agent",
    days: Annotated[int, Query(ge=1, le=366, description="The period, which ends today.")] = 7,
    timezone: Annotated[
        str | None, Query(description="The time zone of the slots, as in `Asia/Kolkata`.")
    ] = None,
    utc_offset: Annotated[
        float, Query(ge=-14, le=14, multiple_of=0.25, description="Hours, if no `timezone`.")
    ] = 0,
) -> MsgspecResponse:
    """Counts, failures, latency, tokens and cost over time, in all and by agent, model or tool."""
    zone = (
        load_zone(timezone) if timezone else datetime.timezone(datetime.timedelta(hours=utc_offset))
    )
    return MsgspecResponse(await service.metrics.read_overview(by, days, zone))


def _add_command_route(name: str, command_class: type[commands.Command]) -> None:
    @allow_users  # `Command.execute` decides
    async def execute(
        service: ServiceDependency, id: RunId, command: Any = None
    ) -> MsgspecResponse:
        return MsgspecResponse(
            await (command or command_class.model_validate({})).execute_and_describe(service, id)
        )

    execute.__annotations__["command"] = Annotated[command_class | None, Body()]
    path = f"/runs/{{id:path}}/{name}"
    router.post(
        path, name=name, description=command_class.__doc__, responses=document_response(Run)
    )(execute)


for _name, _command_class in commands.RUN_COMMANDS.items():
    _add_command_route(_name, _command_class)


@router.get("/runs/{id:path}/history", name="history", responses=document_response(History))
@allow_users
async def get_history(service: ServiceDependency, id: RunId, after: After = 0) -> MsgspecResponse:
    """The stored events, without waiting for more."""
    events = await (await service.get_run(id)).history(after)
    return MsgspecResponse(History(events=(await service.create_event_filter(id)).apply(events)))


@router.get(
    "/runs/{id:path}/events",
    name="events",
    responses=document_content(
        "text/event-stream",
        "Each `data` is an event, as in `history`. A stored one has its `seq` as `id`.",
    ),
)
@allow_users
async def stream_events(
    service: ServiceDependency,
    connection: HTTPConnection,
    id: RunId,
    after: After = 0,
    stay: Annotated[bool, Query(description="Stay open while the run is at rest.")] = False,
    last_event_id: Annotated[
        int | None, Header(ge=0, le=MAX_SEQ, description="Overrides `after`.")
    ] = None,
    message_id: MessageId = None,
) -> Response:
    """Server-sent events: what has happened, then what happens, until the run ends or waits."""
    after = last_event_id or after
    run = await get_watchable_run(service, id, after)

    if message_id is not None:
        await run.select_message(message_id)
    follow = follow_events if message_id is None else follow_turn
    reauthenticator = Reauthenticator(connection, service.caller)

    async def stream_chunks() -> AsyncGenerator[bytes]:
        async with aclosing(follow(service, run, after)) as batches:
            async for batch in batches:
                if not (batch or stay):
                    return
                await reauthenticator.verify_caller()
                yield b"".join(map(_encode_event, batch)) or b":\n\n"

    return create_sse_response(stream_chunks(), service.caller)


def _encode_event(event: Event) -> bytes:
    """Encode `event`, with its `seq` as the SSE id if it is a stored event."""
    if isinstance(event, LiveEvent):
        return encode_sse_event(event)
    return b"id: %d\n" % event.seq + encode_sse_event(event)


@router.get("/runs/{id:path}/request", name="request", responses=document_response(SentRequest))
@allow_users
async def get_model_request(
    service: ServiceDependency,
    id: RunId,
    step: Annotated[int, Query(description="The number of the reply, from 1.")],
) -> MsgspecResponse:
    """The request that a step's reply answered."""
    require_permission(service.caller.can_inspect, "read model requests", "can_inspect")
    events = await (await service.get_run(id)).history()
    replies = [event for event in events if isinstance(event, ModelReplied)]
    if not 1 <= step <= len(replies):
        raise HTTPException(404, f"This run has no step {step}. It has {len(replies)}.")
    return MsgspecResponse(await run_in_thread(describe_request, id, events, replies[step - 1]))


@router.get(
    "/runs/{id:path}/export",
    name="export",
    responses=document_content(
        "application/x-ndjson", "A header line for each run, and a line for each event."
    ),
)
@allow_users
async def export_run(service: ServiceDependency, id: RunId) -> Response:
    """The run and its sub-agents' runs as one file, as `outlast export` writes it."""
    content = await service.runtime.export(id)
    if not service.caller.can_inspect:
        content = await _filter_export(service, content)
    return Response(content, media_type="application/x-ndjson")


async def _filter_export(service: Service, content: bytes) -> bytes:
    """Return an export without the events and the fields that are hidden from the caller."""
    lines = []
    for line in content.splitlines():
        if line.startswith(b'{"outlast":'):  # a run's header
            event_filter = await service.create_event_filter(msgspec.json.decode(line)["run"])
            lines.append(line)
        else:
            lines += map(codec.encode, event_filter.apply([codec.decode(line)]))
    return b"".join(line + b"\n" for line in lines)


@router.get("/runs/{id:path}", name="show", responses=document_response(Run))
@allow_users
async def get_run(
    service: ServiceDependency,
    id: RunId,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for its end.")] = 0,
    message_id: MessageId = None,
) -> MsgspecResponse:
    """A run's `status`, `output`, `usage`, and the calls that are `pending`."""
    if wait:
        run = await service.get_run_to_follow(id)
        if message_id is not None:
            await run.select_message(message_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await run.outcome()
    return MsgspecResponse(await service.describe_run(id, message_id))


@router.delete("/runs/{id:path}", name="delete", responses=document_response(Deletion))
@allow_users
async def delete_run(service: ServiceDependency, id: RunId) -> MsgspecResponse:
    """Delete a run that is not live, with its sub-agents and snapshots. Its workspace stays."""
    require_permission(service.caller.can_delete, "delete a run", "can_delete")
    deleted = await service.runtime.delete(id)
    await service.run_list.index.remove_runs(deleted)
    return MsgspecResponse(Deletion(deleted=deleted))
