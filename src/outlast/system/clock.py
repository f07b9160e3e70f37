"""The one source of time for timers, deadlines and schedules. Tests can move it forward."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

# The event loop's own clock stops while the machine is suspended, and ignores adjustments.
_MAX_SLEEP_SECONDS = 10.0

is_skipping = False
"""If True, a caller that waits only for a run's timer moves the clock to that timer."""

_offset_seconds = 0.0
_offset_listeners: set[Callable[[], object]] = set()


def get_time() -> float:
    """Return the current Unix time, plus any time that a test has skipped."""
    return time.time() + _offset_seconds


def get_offset() -> float:
    return _offset_seconds


def set_offset(seconds: float) -> None:
    """Set the difference between `get_time()` and the system clock, for this process."""
    global _offset_seconds
    _offset_seconds = seconds
    for listener in _offset_listeners.copy():
        with suppress(RuntimeError):  # its event loop has closed
            listener()


def advance(seconds: float) -> None:
    """Move the clock forward by `seconds`, unless that is negative."""
    set_offset(_offset_seconds + max(seconds, 0))


async def sleep_until(deadline: float) -> None:
    """Return once `get_time()` has reached `deadline`."""
    loop = asyncio.get_running_loop()
    should_check = asyncio.Event()
    listener = partial(loop.call_soon_threadsafe, should_check.set)
    _offset_listeners.add(listener)
    try:
        while (remaining_seconds := deadline - get_time()) > 0:
            timer = loop.call_later(min(remaining_seconds, _MAX_SLEEP_SECONDS), should_check.set)
            try:
                await should_check.wait()
            finally:
                timer.cancel()
            should_check.clear()
    finally:
        _offset_listeners.discard(listener)


async def wait_until(deadline: float, wait: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """Await `wait()`, and cancel it if `get_time()` reaches `deadline` first."""
    tasks = [asyncio.create_task(wait()), asyncio.create_task(sleep_until(deadline))]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
