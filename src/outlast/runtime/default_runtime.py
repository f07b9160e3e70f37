"""The runtime behind `agent.run` and `agent.arun`, whose journal stays open between runs."""

from collections import Counter
from contextlib import nullcontext

from outlast.journal import resolve_location
from outlast.runtime.runtime import AsyncRuntime
from outlast.system.event_loop import PerLoop, reject_if_in_workflow


class _RuntimePool:
    def __init__(self) -> None:
        self.by_location: dict[str, AsyncRuntime] = {}
        self.reference_counts: Counter[AsyncRuntime] = Counter()


# Nothing needs closing here, because each engine closes with its event loop.
_pools = PerLoop(lambda: nullcontext(_RuntimePool()))


async def acquire_runtime() -> AsyncRuntime:
    reject_if_in_workflow()
    pool = await _pools.get()
    location = resolve_location()
    # The journal's location may have changed, or its file may have been deleted, as between two
    # tests.
    stale_runtimes = [
        pool.by_location.pop(cached_location)
        for cached_location, runtime in list(pool.by_location.items())
        if not pool.reference_counts[runtime] and (cached_location != location or runtime.is_gone)
    ]
    for runtime in stale_runtimes:
        del pool.reference_counts[runtime]
        await runtime.close(wait=False)
    if location not in pool.by_location:
        pool.by_location[location] = AsyncRuntime(location)
    pool.reference_counts[pool.by_location[location]] += 1
    return pool.by_location[location]


async def release_runtime(runtime: AsyncRuntime) -> None:
    (await _pools.get()).reference_counts[runtime] -= 1
