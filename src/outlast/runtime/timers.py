"""Timers of waiting runs: waking a run that is due, and waiting for that on a caller's behalf.

Only root runs are woken, since a parent's `wake_at` covers its children. The driver then
journals what has fired.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from outlast.core import events as e
from outlast.core.run_state import RunState
from outlast.runtime.deadlines import is_due
from outlast.runtime.engine import Engine
from outlast.runtime.event_stream import stream_batches
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.system import clock

UNSERVED_TIMEOUT_SECONDS = 5.0
"""How long a handle that cannot drive a due run waits for another process to wake it."""


async def wake_if_due(engine: Engine, log: RunLog, config: RunConfig) -> None:
    """Queue and dispatch the run if its timer is due. The log must have caught up."""
    if is_due(log.state):
        # A run that this process cannot drive stays waiting, for a process that can.
        engine.validate_config(config, log.state)
        await commit_and_dispatch(
            engine, log, config, lambda state: [e.RunQueued()] if is_due(state) else []
        )


async def commit_and_dispatch(
    engine: Engine,
    log: RunLog,
    config: RunConfig,
    select_events: Callable[[RunState], Sequence[e.Event]],
) -> None:
    """Commit events that queue the run, and dispatch it unless another process has done both.

    The lock is acquired first, so that no watcher finds the run queued with no driver.
    """
    has_lock = engine.locks_new_runs and await engine.try_acquire_lock(log.id)
    try:
        is_committed = await log.commit(select_events)
    except BaseException:
        if has_lock:
            await engine.journal.release_lock(log.id)
        raise
    if is_committed or has_lock:
        await engine.dispatch_run(log, config, has_lock)


async def wait_for_timer(engine: Engine, log: RunLog, config: RunConfig | None) -> bool:
    """If the run waits only for a timer or is due, wait until it continues and return True.

    Return False if it does not, or if no process wakes it and `config` cannot.
    """
    state = log.state
    waiting = state.current_wait
    if not waiting or waiting.wake_at is None:
        return False
    if state.started.parent:  # only its parent's driver may continue it
        config = None
    if waiting.needs_input and not (config and is_due(state)):
        return False
    if clock.is_skipping:
        clock.advance(waiting.wake_at - clock.get_time())
    await _wait_for_change(log, waiting, waiting.wake_at)
    if config:
        await wake_if_due(engine, log, config)
        await engine.dispatch_run(log, config)  # to follow another process that was first
        return True
    await _wait_for_change(log, waiting, clock.get_time() + UNSERVED_TIMEOUT_SECONDS)
    return state.current_wait is not waiting


async def stream_through_timers(
    engine: Engine, log: RunLog, after: int, config: RunConfig | None
) -> AsyncGenerator[list[e.Event]]:
    """Like `stream_batches`, but continue after each wait that `wait_for_timer` covers."""
    while True:
        async with aclosing(stream_batches(engine, log, after)) as batches:
            async for batch in batches:
                after = batch[-1].seq
                yield batch
        await log.catch_up()
        if log.state.seq <= after and not await wait_for_timer(engine, log, config):
            return


async def _wait_for_change(log: RunLog, waiting: e.RunWaiting, deadline: float) -> None:
    """Wait until `waiting` no longer describes the run, or until `deadline`."""
    changed = asyncio.Event()

    def handle_notification(notification: int | e.LiveEvent) -> None:
        has_unread_events = isinstance(notification, int) and notification > log.state.seq
        if has_unread_events or log.state.current_wait is not waiting:
            changed.set()

    with log.journal.watch(log.id, handle_notification):
        while True:
            changed.clear()
            await log.catch_up()
            if log.state.current_wait is not waiting or clock.get_time() >= deadline:
                return
            await clock.wait_until(deadline, changed.wait)
