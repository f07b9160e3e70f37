"""The aggregation of metrics, which pauses while the run list is read."""

import asyncio
from datetime import UTC

from outlast import AsyncRuntime
from outlast.server.metrics import store
from tests.support.agents import create_scripted_agent


async def test_aggregation_continues_when_a_pause_ends_or_expires(monkeypatch):
    async with AsyncRuntime() as runtime:
        metrics = store.MetricsStore(await runtime.get_journal())
        await runtime.run(create_scripted_agent("Done."), "Go")
        monkeypatch.setattr(store, "_MAX_PAUSE_SECONDS", 3600)
        with metrics.pause_aggregation():
            synchronization = asyncio.create_task(metrics.synchronize())
            done, _ = await asyncio.wait([synchronization], timeout=0.2)
            assert not done
        await synchronization

        await runtime.run(create_scripted_agent("Done."), "Go")
        monkeypatch.setattr(store, "_MAX_PAUSE_SECONDS", 0.01)
        with metrics.pause_aggregation():
            await metrics.synchronize()
        assert (await metrics.read_overview("agent", 7, UTC)).total.count == 2
        await metrics.close()
