"""Batched resolution of the `running` status into `running` or `interrupted`."""

import asyncio
from collections.abc import Sequence
from itertools import batched

from outlast.core.run_info import RunInfo
from outlast.runtime.engine import Engine

_BATCH_SIZE = 500


async def resolve_statuses(engine: Engine, infos: Sequence[RunInfo]) -> list[RunInfo]:
    """Apply `Engine.resolve_status` to `infos`. On PostgreSQL, a batch shares one statement."""
    undecided = [
        info for info in infos if info.status == "running" and not engine.has_active_task(info.id)
    ]
    resolved: dict[str, RunInfo] = {}
    for batch in batched(undecided, _BATCH_SIZE, strict=False):
        resolved |= {
            info.id: info for info in await asyncio.gather(*map(engine.resolve_status, batch))
        }
    return [resolved.get(info.id, info) for info in infos]
