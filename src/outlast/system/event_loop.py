"""The private event loop behind blocking calls."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import wait
from contextvars import ContextVar
from typing import Any

from outlast.core.errors import UsageError
from outlast.system import forks
from outlast.system.loop_resources import PerLoop as PerLoop

_SHUTDOWN_TIMEOUT_SECONDS = 5

active_workflow: ContextVar[object | None] = ContextVar("active_workflow", default=None)
"""The scheduler of the workflow whose function is executing. It is None in a workflow's steps."""


def reject_if_in_workflow() -> None:
    if active_workflow.get():
        raise UsageError(
            "A workflow's function is replayed, so a run that it started directly would be "
            "repeated. Use `await context.run_agent(agent, prompt)` or `context.run_workflow`, "
            "or use the runtime inside a step."
        )


class _PrivateLoop:
    """An event loop on a daemon thread, started on first use in each process."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._start_lock = forks.create_lock()
        forks.register(self)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._start_lock:
            if not self.loop:
                loop = asyncio.new_event_loop()
                loop.call_soon(forks.register_running_loop)
                threading.Thread(target=loop.run_forever, name="outlast-loop", daemon=True).start()
                atexit.register(self._shut_down)
                self.loop = loop
            return self.loop

    def _shut_down(self) -> None:
        if loop := self.loop:
            self.loop = None
            wait(
                [asyncio.run_coroutine_threadsafe(_cancel_tasks_and_generators(), loop)],
                _SHUTDOWN_TIMEOUT_SECONDS,
            )

    def reset_after_fork(self) -> None:
        """Detach the inherited descriptors, so that peers see EOF when the parent closes them."""
        if loop := self.loop:
            self.loop = None
            forks.retain(loop)
            if selector := getattr(loop, "_selector", None):
                for descriptor in selector.get_map():
                    forks.detach_descriptor(descriptor)


_private_loop = _PrivateLoop()


async def _cancel_tasks_and_generators() -> None:
    """Cancel all tasks, then close the async generators that they may be iterating."""
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await asyncio.get_running_loop().shutdown_asyncgens()


def block_on[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the private loop, and block until it returns.

    This also works in a thread that has a running loop, as in a notebook.
    """
    if active_workflow.get():
        coroutine.close()
        reject_if_in_workflow()
    running_loop = asyncio._get_running_loop()
    if running_loop and running_loop is _private_loop.loop:
        coroutine.close()
        raise UsageError(
            "A blocking call inside an async tool would deadlock the event loop. "
            "Use `await agent.arun(...)` or AsyncRuntime there."
        )
    finished = threading.Event()

    async def run_and_signal() -> tuple[Any, BaseException | None]:
        try:
            return await coroutine, None
        except (KeyboardInterrupt, SystemExit) as error:  # Raising it would stop the loop.
            return None, error
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(run_and_signal(), _private_loop.get_loop())
    try:
        # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
        while not finished.wait(0.5):
            pass
    except BaseException:
        future.cancel()
        finished.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        raise
    value: T
    value, error = future.result()
    if error:
        raise error
    return value


def iterate_blocking[T](generator: AsyncGenerator[T]) -> Iterator[T]:
    """Yield the items of `generator`, which runs on the private loop."""

    async def read_next_item() -> list[T]:
        async for item in generator:
            return [item]
        return []

    try:
        while items := block_on(read_next_item()):
            yield items[0]
    finally:
        schedule_generator_close(generator)


def schedule_generator_close(generator: AsyncGenerator[Any]) -> None:
    """Schedule the closing of a `generator` that `block_on` has advanced.

    This never blocks, because the garbage collector may call it.
    """
    if loop := _private_loop.loop:
        asyncio.run_coroutine_threadsafe(generator.aclose(), loop)
