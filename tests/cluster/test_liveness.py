"""The cost of liveness checks: PostgreSQL lock probes and Temporal heartbeats."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity

from outlast import AsyncRuntime, UsageError
from outlast.journal import open_journal
from outlast.runtime.temporal.workflow import RunWorkflow
from tests.cluster.support import AsyncBlockingTool, async_wait_until, create_counter_agent
from tests.support.services import Postgres

pytestmark = [pytest.mark.exhaustive, pytest.mark.xdist_group("cluster")]


async def test_listing_live_runs_reads_no_lock_table_and_batches_its_probes():
    server = Postgres()
    server.settings += ["log_statement=all", "log_parameter_max_length=0"]
    blocker = AsyncBlockingTool()
    with server:
        async with AsyncRuntime(server.url()) as driver, AsyncRuntime(server.url()) as observer:
            agent = create_counter_agent(blocker.tool, 1)
            runs = await asyncio.gather(*(driver.start(agent, "Count") for _ in range(100)))
            await async_wait_until(lambda: len(blocker.calls) == 100)
            await runs[0].detach()
            offset = (server.directory / "log").stat().st_size
            statuses = {info.id: info.status for info in await observer.list()}
            statements = (server.directory / "log").read_bytes()[offset:]
            blocker.released.set()
    assert statuses == {run.id: "running" for run in runs} | {runs[0].id: "interrupted"}
    assert b"pg_locks" not in statements and statements.count(b"LOG:  execute") < 50


async def test_a_probe_does_not_make_lock_acquisition_fail(postgres_url):
    prober, acquirer = await open_journal(postgres_url), await open_journal(postgres_url)

    async def probe():
        while True:
            await prober.is_locked("run")

    probing = asyncio.create_task(probe())
    try:
        for _ in range(100):
            assert await acquirer.try_acquire_lock("run") and await prober.is_locked("run")
            await acquirer.release_lock("run")
            assert not await acquirer.is_locked("run")
    finally:
        probing.cancel()
        await asyncio.gather(prober.close(), acquirer.close())


async def test_the_heartbeat_setting_sets_the_interval_and_the_timeout(
    client, start_worker, monkeypatch
):
    heartbeats, blocker = [], AsyncBlockingTool()
    monkeypatch.setattr(activity, "heartbeat", lambda: heartbeats.append(None))
    monkeypatch.setattr(RunWorkflow, "heartbeat_timeout", RunWorkflow.heartbeat_timeout)
    monkeypatch.setenv("OUTLAST_HEARTBEAT_SECONDS", "60")
    await start_worker(agent := create_counter_agent(blocker.tool, 1))
    run = await client.start(agent, "Count")
    await blocker.entered.wait()
    await asyncio.sleep(2.5)  # two heartbeats at the default interval
    blocker.released.set()
    assert (await run.result()).output == "done" and not heartbeats

    cluster = (await client.engine()).cluster
    workflow = cluster.client.get_workflow_handle(cluster.get_workflow_id(await run.info()))
    events = (await workflow.fetch_history()).events
    timeouts = [
        event.activity_task_scheduled_event_attributes.heartbeat_timeout for event in events
    ]
    assert max(timeout.ToTimedelta() for timeout in timeouts) == timedelta(seconds=123)


@pytest.mark.parametrize("value", ["0", "nan", "30s"])
async def test_an_invalid_heartbeat_interval_is_rejected(start_worker, monkeypatch, value):
    monkeypatch.setenv("OUTLAST_HEARTBEAT_SECONDS", value)
    with pytest.raises(UsageError, match=f"OUTLAST_HEARTBEAT_SECONDS must be.*{value}"):
        await start_worker(create_counter_agent(AsyncBlockingTool().tool))
