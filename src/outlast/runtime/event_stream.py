"""The event stream of a run: its stored events, followed by new events as they occur."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress

from outlast.core.events import (
    ChildEvent,
    Event,
    LiveEvent,
    Noted,
    Notice,
    ReasoningDelta,
    RunFinished,
    TextDelta,
    ToolCallDelta,
    ToolOutput,
)
from outlast.runtime.engine import Engine
from outlast.runtime.run_log import MAX_LIVE_EVENTS, RunLog

OnEvent = Callable[[Event], object]

_PAGE_SIZE = 500
_LIVENESS_POLL_SECONDS = 0.1  # polled, because a crashed driver sends no notification


async def is_idle(engine: Engine, run_id: str) -> bool:
    """Return True if the run will produce no events until it gets an input or a resume."""
    if engine.has_active_task(run_id):
        return False
    info = await engine.journal.get_run_info(run_id)
    if info is None or info.status not in ("queued", "running"):
        return True
    return not await engine.has_live_driver(run_id)


async def stream_batches(engine: Engine, log: RunLog, after: int) -> AsyncGenerator[list[Event]]:
    """Yield batches of the events that follow `seq` number `after`, until the run is idle.

    Stored events are read from the journal, so a slow watcher loses none and blocks no driver.
    """
    live_events = deque(log.recent_live_events, maxlen=MAX_LIVE_EVENTS)
    notified = asyncio.Event()
    has_unread = asyncio.Event()
    has_unread.set()
    notified_seq = 0

    def handle_notification(notification: int | LiveEvent) -> None:
        nonlocal notified_seq
        if isinstance(notification, int):
            notified_seq = max(notified_seq, notification)
            has_unread.set()
        else:
            live_events.append(notification)
        notified.set()

    def pop_due_live_events() -> Iterator[Event]:
        while live_events and live_events[0].seq <= after:
            if (event := live_events.popleft()).seq == after:
                yield event

    with engine.journal.watch(log.id, handle_notification):
        while True:
            notified.clear()
            stored_events = []
            was_idle = False
            if has_unread.is_set():
                has_unread.clear()
                was_idle = await is_idle(engine, log.id)
                stored_events = [] if was_idle else log.get_last_append(after, notified_seq)
                stored_events = stored_events or await engine.journal.read(
                    log.id, after, _PAGE_SIZE
                )
            batch = list(pop_due_live_events())
            for event in stored_events:
                if isinstance(event, RunFinished) and event.answer:
                    batch.append(TextDelta(event.answer, seq=after, at=event.at))
                after = event.seq
                batch += [event, *pop_due_live_events()]
            if batch:
                # Flush first, so that no watcher sees an event that a power loss could erase. A
                # `ChildEvent` may wrap a stored one. Deltas do not wait for other runs' flushes.
                if stored_events or ChildEvent in map(type, batch):
                    await engine.journal.flush()
                yield batch
            # Read again after a full page, or after a yield, during which the watcher may have
            # woken the run.
            if len(stored_events) == _PAGE_SIZE or (was_idle and batch):
                has_unread.set()
            elif was_idle:
                return
            elif engine.has_active_task(log.id):
                await notified.wait()
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LIVENESS_POLL_SECONDS):
                        await notified.wait()
                if not notified.is_set():
                    has_unread.set()


def forward_event(event: Event, on_event: OnEvent) -> object:
    # `print` writes one line per event, which is unreadable for token deltas.
    if on_event is not print or _should_print(event):
        return on_event(event)
    return None


def _should_print(event: Event) -> bool:
    if isinstance(event, ChildEvent):
        return _should_print(event.event)
    if isinstance(event, Notice):
        return event.done in (0, event.total)
    return not isinstance(event, TextDelta | ReasoningDelta | ToolCallDelta | ToolOutput | Noted)
