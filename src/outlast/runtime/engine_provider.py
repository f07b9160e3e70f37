"""A runtime's engines: one for each event loop that uses it, and so one for each process."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from outlast.runtime.engine import Engine
from outlast.system.event_loop import PerLoop, reject_if_in_workflow


class EngineProvider:
    def __init__(self, open_engine: Callable[[], Awaitable[Engine]]) -> None:
        self.open_engine = open_engine
        self._engines = PerLoop(lambda: _EngineScope(self))

    async def get(self) -> Engine:
        """Return the running loop's engine, which opens on first use and closes with the loop."""
        reject_if_in_workflow()
        return await self._engines.get()

    def get_if_open(self) -> Engine | None:
        return self._engines.get_if_open()

    async def close(self, wait: bool) -> None:
        """Close the running loop's engine. Those of other loops and processes stay open."""
        engine = self.get_if_open()
        try:
            if engine:
                await engine.close(wait)
        finally:
            if engine:
                engine.reopen = self.open_engine
            await self._engines.discard()


class _EngineScope(AbstractAsyncContextManager[Engine]):
    def __init__(self, provider: EngineProvider) -> None:
        self._provider = provider

    async def __aenter__(self) -> Engine:
        self._engine = await self._provider.open_engine()
        self._engine.get_current = self._provider.get
        return self._engine

    async def __aexit__(self, *error: object) -> None:
        if not self._engine.reopen:
            await self._engine.close(wait=False)
