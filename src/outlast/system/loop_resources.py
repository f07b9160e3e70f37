"""Resources that belong to one event loop, and are closed however that loop ends."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from outlast.system import forks

logger = logging.getLogger(__name__)

MAX_ABANDONED_LOOPS = 4
"""The number of unclosed loops that retain their resources, in case they are run again."""

_CLOSE_TIMEOUT_SECONDS = 15


class _Resource[T]:
    """An entered context manager."""

    def __init__(
        self, create: Callable[[], AbstractAsyncContextManager[T]], unregister: Callable[[], None]
    ) -> None:
        self._unregister = unregister
        self._generator = self._hold_open(create)
        self.opening = asyncio.ensure_future(anext(self._generator))

    async def _hold_open(
        self, create: Callable[[], AbstractAsyncContextManager[T]]
    ) -> AsyncGenerator[T]:
        # A generator, because `asyncio.run` closes a loop's generators before it closes the loop.
        try:
            async with create() as value:
                yield value
        finally:
            self._unregister()

    async def close(self) -> None:
        self._unregister()
        if not self.opening.done():
            await asyncio.wait([self.opening])
        if inspect.getasyncgenstate(self._generator) != inspect.AGEN_RUNNING:
            await self._generator.aclose()


class _Registry:
    """The open resources of every event loop in this process."""

    def __init__(self) -> None:
        self.by_loop: dict[asyncio.AbstractEventLoop, dict[Hashable, _Resource[Any]]] = {}
        self._threads: dict[asyncio.AbstractEventLoop, threading.Thread] = {}
        self._release_locks = WeakKeyDictionary[asyncio.AbstractEventLoop, threading.Lock]()
        forks.register(self)

    def reset_after_fork(self) -> None:
        if self.by_loop:
            forks.retain(self.by_loop)
        self.by_loop = {}
        self._threads = {}

    def open[T](
        self, key: Hashable, create: Callable[[], AbstractAsyncContextManager[T]]
    ) -> _Resource[T]:
        loop = asyncio.get_running_loop()
        if loop not in self.by_loop:
            forks.register_running_loop()
            self._release_abandoned_loops()
            if loop not in self._release_locks:
                self._wrap_close(loop)
        resources = self.by_loop.setdefault(loop, {})
        self._threads[loop] = threading.current_thread()

        def unregister() -> None:
            if resources.get(key) is resource:
                del resources[key]
                if not resources and self.by_loop.get(loop) is resources:
                    del self.by_loop[loop]
                    self._threads.pop(loop, None)

        resource = resources[key] = _Resource(create, unregister)
        return resource

    def _wrap_close(self, loop: asyncio.AbstractEventLoop) -> None:
        """Make `loop.close()` release the loop's resources first.

        asyncio has no hook for a `loop.close()` that `shutdown_asyncgens` did not precede.
        """
        original_close = loop.close
        lock = self._release_locks[loop] = forks.create_lock()

        def release_and_close() -> None:
            with lock:
                self._release_resources(loop)
                original_close()

        with suppress(AttributeError):  # a loop that has no instance dictionary
            loop.close = release_and_close  # type: ignore[method-assign]

    def _release_abandoned_loops(self) -> None:
        """Release the resources of stopped loops whose thread has ended or runs another loop."""
        abandoned_loops = [
            loop
            for loop, thread in self._threads.copy().items()
            if not loop.is_running()
            and (thread is threading.current_thread() or not thread.is_alive())
        ]
        for loop in abandoned_loops[:-MAX_ABANDONED_LOOPS]:
            lock = self._release_locks[loop]
            if lock.acquire(blocking=False):
                try:
                    self._release_resources(loop)
                finally:
                    lock.release()

    def _release_resources(self, loop: asyncio.AbstractEventLoop) -> None:
        """Run a stopped loop until its resources are closed."""
        if loop.is_running() or loop not in self.by_loop:
            return

        def run_until_closed() -> None:
            close_task = loop.create_task(self._close_resources(loop))
            close_task.add_done_callback(lambda _: loop.stop())
            # Repeat, because the loop's owner may have scheduled a `stop` of its own.
            while not close_task.done():
                loop.run_forever()

        if not loop.is_closed():
            # A thread cannot run one loop inside another.
            if asyncio._get_running_loop():
                thread = threading.Thread(
                    target=run_until_closed, name="outlast-close", daemon=True
                )
                thread.start()
                thread.join()
            else:
                run_until_closed()
        self.by_loop.pop(loop, None)
        self._threads.pop(loop, None)

    async def _close_resources(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                # Oldest first: a runtime stops its runs before the sessions that they use close.
                while resources := self.by_loop.get(loop):
                    try:
                        await next(iter(resources.values())).close()
                    except Exception:
                        logger.exception("Closing a resource of an event loop failed")


_registry = _Registry()


class PerLoop[T]:
    """One resource for each event loop and key, opened on first use and closed with the loop.

    A connection pool must not be shared between loops or processes, and should stay open between
    runs. `open` must not be an `@asynccontextmanager`: the loop would close its generator twice.
    """

    def __init__(self, open: Callable[..., AbstractAsyncContextManager[T]]) -> None:
        self._open = open

    def _find_resource(self, key: tuple[Hashable, ...]) -> _Resource[T] | None:
        resources = _registry.by_loop.get(asyncio.get_running_loop())
        return resources.get((self, key)) if resources else None

    async def get(self, *key: Hashable) -> T:
        """Return the running loop's resource. `key` is passed to `open`."""
        resource = self._find_resource(key)
        if not resource or resource.opening.cancelled():
            resource = _registry.open((self, key), lambda: self._open(*key))
        opening = resource.opening
        return opening.result() if opening.done() else await asyncio.shield(opening)

    def get_if_open(self, *key: Hashable) -> T | None:
        resource = self._find_resource(key)
        if resource and resource.opening.done() and not resource.opening.cancelled():
            return resource.opening.result()
        return None

    async def discard(self, *key: Hashable) -> None:
        """Close the running loop's resource now. The next `get` opens another."""
        if resource := self._find_resource(key):
            await resource.close()
