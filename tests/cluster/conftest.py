import asyncio
from contextlib import AsyncExitStack

import pytest

from outlast import AsyncRuntime, Schedule
from outlast.journal import open_journal
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.serving import Targets
from outlast.runtime.temporal.client import Cluster
from outlast.runtime.temporal.worker import Worker
from tests.support.services import postgres, postgres_url, temporal  # noqa: F401


@pytest.fixture
async def client(postgres_url, temporal):  # noqa: F811
    async with AsyncRuntime(postgres_url, temporal.address) as runtime:
        yield runtime


@pytest.fixture
async def start_worker(postgres_url, temporal):  # noqa: F811
    """Return a function that starts an in-process worker. It shares only the two servers."""
    async with AsyncExitStack() as stack:

        async def start(*agents, deps=None, concurrency=100, grace=0):
            cluster = await Cluster.connect(await open_journal(postgres_url), temporal.address)
            targets = [a if isinstance(a, Schedule) else LoadedAgent(a, deps) for a in agents]
            worker = Worker(cluster, Targets.collect(targets), concurrency, grace)
            worker.running = asyncio.create_task(worker.run())
            stack.push_async_callback(lambda: worker.running)
            stack.callback(worker.stop)
            return worker

        yield start
