"""Running blocking functions in threads from async code.

The standard executor has a fixed size and joins its threads at exit, so hung tools would starve the
other runs and prevent the process from exiting. These threads are daemons, created on demand.
"""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from outlast.system import forks

CompletionCallback = Callable[[Any, BaseException | None], None]
"""Receives a function's return value, or the exception that it raised."""

_IDLE_TIMEOUT_SECONDS = 30


class _Worker:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[
            tuple[Callable[[], Any], CompletionCallback, asyncio.AbstractEventLoop]
        ]
        self.jobs = SimpleQueue()
        threading.Thread(target=self._process_jobs, name="outlast-worker", daemon=True).start()

    def _process_jobs(self) -> None:
        forks.register_thread()
        while True:
            try:
                self._run_job(*self.jobs.get(timeout=_IDLE_TIMEOUT_SECONDS))
            except Empty:
                # ValueError means that this worker was just acquired, so a job is about to arrive.
                with suppress(ValueError):
                    _idle_workers.remove(self)
                    return

    def _run_job(
        self, job: Callable[[], Any], on_done: CompletionCallback, loop: asyncio.AbstractEventLoop
    ) -> None:
        value = None
        error = None
        try:
            value = job()
        except BaseException as exception:
            error = exception
        _idle_workers.append(self)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(on_done, value, error)


# Workers are reused in LIFO order, so that the surplus after a burst stays idle and exits.
_idle_workers: list[_Worker] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


def submit_job(job: Callable[[], Any], on_done: CompletionCallback) -> None:
    """Run `job` in a thread, and then call `on_done` on the running loop."""
    loop = asyncio.get_running_loop()
    try:
        worker = _idle_workers.pop()
    except IndexError:
        worker = _Worker()
    worker.jobs.put((job, on_done, loop))


async def run_in_thread[**P, T](
    function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Await `function` in a thread. On cancellation the thread continues in the background."""
    future: asyncio.Future[tuple[T, BaseException | None]] = asyncio.Future()

    def resolve_future(value: T, error: BaseException | None) -> None:
        if not future.done():
            future.set_result((value, error))

    submit_job(
        partial(contextvars.copy_context().run, partial(function, *args, **kwargs)), resolve_future
    )
    value, error = await future
    if error is not None:
        raise error
    return value


async def call_user_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await run_in_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value
