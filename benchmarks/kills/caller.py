"""The application: it starts a run, decides and signals until it completes, and logs each reply."""

import asyncio
import re
import time
from typing import Literal, get_args

from outlast import AsyncRun, AsyncRuntime
from outlast import events as e

from .effects import read_effects, record_effect
from .scenarios.base import Scenario
from .tools import IDEMPOTENT_NAMES

WaitMethod = Literal["result", "events", "info", "list", "state", "memories"]
"""How a caller waits for a run. The last four poll."""
WAIT_METHODS = get_args(WaitMethod)

_POLL_INTERVAL_SECONDS = 0.02
_MAX_DEADLINE_SECONDS = 10
_SIGNAL_BATCH_SIZE = 2  # so that the second one is buffered


async def complete_run(
    runtime: AsyncRuntime, scenario: Scenario, run_id: str, wait_method: WaitMethod
) -> None:
    """Start or continue the run. Raise RuntimeError if it ends or waits where it must not."""
    target = scenario.create_target()
    run = await runtime.start(target, run_id, id=run_id, replay=scenario.is_script)
    record_effect("status", run_id=run_id, value="started")
    if scenario.is_script and wait_method == "list":
        # A list shows `queued` for a decision that the rerun script has yet to repeat.
        wait_method = "info"
    last_seq = 0
    while True:
        if wait_method == "events":
            last_seq = await _watch_events(run, last_seq)
        elif wait_method != "result":
            await _poll_until_idle(runtime, run, wait_method)
        result = await run.result()
        if result.status == "completed":
            record_effect("result", run_id=run_id, value=result.output)
            return
        if result.status != "waiting":
            raise RuntimeError(f"Expected a completed or waiting run, got {result}.")
        if result.pending:
            await _decide_call(run, result.pending[0], scenario)
        elif not await _send_signals(run, scenario):
            await _wait_for_deadline(run)
            if not runtime.temporal:  # no process serves the run
                await runtime.resume(target, run_id)


async def _watch_events(run: AsyncRun, last_seq: int) -> int:
    async for event in run.events(last_seq):
        if isinstance(event, e.LiveEvent):
            continue
        last_seq = event.seq
        if isinstance(event, e.ToolFinished | e.ModelReplied | e.RunFinished):
            record_effect("event", run_id=run.id, index=event.seq, value=event.at)
        if isinstance(event, e.ToolFinished) and event.name == "save_memory":
            for memory_id in re.findall(r"mem_\w+", event.output):
                record_effect("memory", value=memory_id)
    return last_seq


async def _poll_until_idle(runtime: AsyncRuntime, run: AsyncRun, method: WaitMethod) -> None:
    memory_ids = set()
    while True:
        match method:
            case "list":
                status = (await runtime.list(prefix=run.id))[0].status
            case "state":
                status = (await run.state()).status
            case _:
                status = (await run.info()).status
        if status not in ("queued", "running"):
            record_effect("status", run_id=run.id, value=status)
            return
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if method == "memories":
            for memory in await runtime.list_memories(run.id):
                if memory.id not in memory_ids:
                    memory_ids.add(memory.id)
                    record_effect("memory", value=memory.id)


async def _decide_call(run: AsyncRun, pending: e.Pending, scenario: Scenario) -> None:
    """Approve the call, unless it is in doubt and repeating it could repeat its effect."""
    is_denied = pending.reason == "in_doubt" and (
        scenario.is_script or (pending.name not in IDEMPOTENT_NAMES and _has_effect(pending))
    )
    await (run.deny if is_denied else run.approve)(pending.call_id)
    record_effect("decision", call_id=pending.call_id)


def _has_effect(pending: e.Pending) -> bool:
    return any(item.kind == "call" and item.call_id == pending.call_id for item in read_effects())


async def _send_signals(run: AsyncRun, scenario: Scenario) -> bool:
    """Send the next signals, or return False if all are acknowledged. Those are never resent."""
    sent_count = sum(item.kind == "signal" and item.run_id == run.id for item in read_effects())
    values = range(sent_count, scenario.signal_count)[:_SIGNAL_BATCH_SIZE]
    for value in values:
        await run.signal("vote", value, idempotency_key=str(value))
        record_effect("signal", run_id=run.id, index=value)
    return bool(values)


async def _wait_for_deadline(run: AsyncRun) -> None:
    info = await run.info()
    if info.status != "waiting":
        return
    if info.wake_at is None or info.wake_at > time.time() + _MAX_DEADLINE_SECONDS:
        raise RuntimeError(f"Run {run.id} waits, although it has been sent all of its inputs.")
    await asyncio.sleep(max(info.wake_at - time.time(), _POLL_INTERVAL_SECONDS))
