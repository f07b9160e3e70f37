"""The WebSocket route: run subscriptions and all commands over one connection."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from outlast.core.errors import UsageError
from outlast.core.events import LiveEvent
from outlast.core.text import truncate_to_line
from outlast.runtime.run import AsyncRun
from outlast.server import commands
from outlast.server.access import allow_users
from outlast.server.auth import MAX_REQUEST_BYTES, REQUEST_TOO_LARGE_MESSAGE
from outlast.server.authenticator import Reauthenticator
from outlast.server.caller import require_permission
from outlast.server.errors import EXPECTED_ERRORS, build_error_detail
from outlast.server.event_streams import MAX_SEQ, follow_events, get_watchable_run
from outlast.server.metrics.run_metrics import RunMetricsFold
from outlast.server.schemas import Run, encode_json
from outlast.server.service import Service, ServiceDependency

logger = logging.getLogger(__name__)
router = APIRouter()

MAX_WATCHED_RUNS = 5000

_ALL_RUNS = ""


class _Envelope(BaseModel):
    model_config = ConfigDict(extra="allow")

    ref: int | str | None = None


class _Message(_Envelope):
    type: str
    run: str = ""
    after: int = Field(0, ge=0, le=MAX_SEQ)
    metrics: bool = False


class _Connection:
    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket = socket
        self._service = service
        self._reauthenticator = Reauthenticator(socket, service.caller)
        self._watch_tasks: dict[str, asyncio.Task[None]] = {}
        self._send_lock = asyncio.Lock()

    async def receive_messages(self) -> None:
        try:
            while (frame := await self._socket.receive())["type"] == "websocket.receive":
                await self._handle_message(frame.get("text") or frame.get("bytes") or "")
        finally:
            self._stop_watches()

    async def _send_message(
        self, type: Literal["run", "events", "runs", "done", "error"], **body: Any
    ) -> None:
        async with self._send_lock:
            # The receive loop also detects the disconnect, and cleans up.
            with suppress(WebSocketDisconnect, RuntimeError):
                await self._socket.send_text(encode_json({"type": type, **body}).decode())

    async def _send_error(self, error: Exception, **fields: Any) -> None:
        if not isinstance(error, EXPECTED_ERRORS):
            logger.error("A WebSocket message failed", exc_info=error)
        detail = build_error_detail(error, self._service.caller)
        await self._send_message("error", error=detail, **fields)

    async def _handle_message(self, text: str | bytes) -> None:
        ref = None
        try:
            if len(text) > MAX_REQUEST_BYTES:
                raise HTTPException(413, REQUEST_TOO_LARGE_MESSAGE)
            envelope = _Envelope.model_validate_json(text)
            ref = envelope.ref
            await self._refresh_caller()
            result = await self._dispatch_message(_Message.model_validate(dict(envelope)))
            if result:
                await self._send_message("done", ref=ref, result=result)
        except Exception as error:
            await self._send_error(error, ref=ref)

    async def _refresh_caller(self) -> None:
        try:
            caller = await self._reauthenticator.refresh_caller()
        except HTTPException:
            self._stop_watches()
            raise
        self._service = self._service.for_caller(caller)

    async def _dispatch_message(self, message: _Message) -> Run | None:
        run_id = message.run
        match message.type:
            case "watch" if run_id:
                self._start_watch(run_id, message.ref, self._watch_run(message))
            case "watch_runs":
                self._start_watch(_ALL_RUNS, message.ref, self._watch_run_list())
            case "unwatch":
                self._stop_watch(run_id)
            case name if (run_id or name == "start") and name in commands.ALL_COMMANDS:
                command_class = commands.ALL_COMMANDS[name]
                return await command_class.model_validate(message.model_extra).execute_and_describe(
                    self._service, "" if name == "start" else run_id
                )
            case _:
                raise UsageError(
                    f"Message type '{truncate_to_line(message.type)}' is unknown, "
                    "or `run` is missing. "
                    f"Use watch, unwatch, watch_runs, {', '.join(commands.ALL_COMMANDS)}."
                )
        return None

    def _start_watch(
        self, run_id: str, ref: object, watch_coroutine: Coroutine[Any, Any, None]
    ) -> None:
        async def watch_and_report_errors() -> None:
            try:
                await watch_coroutine
            except Exception as error:
                await self._send_error(error, run=run_id, ref=ref)

        self._stop_watch(run_id)
        if len(self._watch_tasks) >= MAX_WATCHED_RUNS:
            watch_coroutine.close()
            raise UsageError(
                f"A connection can watch at most {MAX_WATCHED_RUNS:,} runs. Unwatch some first."
            )
        self._watch_tasks[run_id] = asyncio.create_task(watch_and_report_errors())
        self._watch_tasks[run_id].add_done_callback(lambda _: watch_coroutine.close())

    def _stop_watch(self, run_id: str) -> None:
        if task := self._watch_tasks.pop(run_id, None):
            task.cancel()

    def _stop_watches(self) -> None:
        for run_id in list(self._watch_tasks):
            self._stop_watch(run_id)

    async def _watch_run(self, message: _Message) -> None:
        service, run_id, after = self._service, message.run, message.after
        run = await get_watchable_run(service, run_id, after)
        fold = await _create_metrics_fold(service, run, after) if message.metrics else None
        event_filter = await service.create_event_filter(run_id)
        await self._send_message(
            "run", run=run_id, info=await service.describe_run(run_id), at_rest=False
        )
        async with aclosing(follow_events(service, run, after)) as batches:
            async for batch in batches:
                await self._reauthenticator.verify_caller()
                if not batch:
                    await self._send_message(
                        "run", run=run_id, info=await service.describe_run(run_id), at_rest=True
                    )
                elif all(isinstance(event, LiveEvent) for event in batch):
                    await self._send_message("events", run=run_id, events=batch)
                else:
                    info = msgspec.structs.asdict(event_filter.apply_to_info(await run.info()))
                    state = await run.state()
                    info["working_seconds"] = state.working_time.total_seconds
                    info["working_as_of"] = state.working_time.counted_until
                    metrics = {"metrics": fold.update_metrics(batch)} if fold else {}
                    await self._send_message(
                        "events", run=run_id, events=batch, info=info, **metrics
                    )

    async def _watch_run_list(self) -> None:
        metadata = self._service.caller.required_metadata
        async with aclosing(self._service.run_list.watch_changes(metadata)) as changes:
            async for _ in changes:
                await self._reauthenticator.verify_caller()
                await self._send_message("runs")


async def _create_metrics_fold(service: Service, run: AsyncRun, after: int) -> RunMetricsFold:
    """Return a fold of the run's events up to `after`."""
    require_permission(service.caller.can_inspect, "read a run's metrics", "can_inspect")
    fold = RunMetricsFold((await run.info()).created)
    fold.update_metrics(await service.journal.read(run.id, limit=after))
    return fold


@router.websocket("/ws")
@allow_users
async def handle_connection(socket: WebSocket, service: ServiceDependency) -> None:
    await socket.accept("outlast" if "outlast" in socket.scope.get("subprotocols", ()) else None)
    await _Connection(socket, service).receive_messages()
