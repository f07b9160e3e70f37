"""Timers and schedules on Temporal. A client's handle without an agent fires none of them."""

from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from temporalio import client as sdk
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

from outlast import Schedule, tool, workflow
from outlast.core.cron import Cron
from outlast.runtime import recovery
from outlast.runtime.temporal.schedules import build_calendars, get_schedule_id
from tests.cluster.support import async_wait_until
from tests.support.agents import create_scripted_agent, create_tool_call

pytestmark = pytest.mark.xdist_group("cluster")


@workflow
async def nap(context, seconds: float) -> str:
    await context.sleep(seconds)
    return "awake"


@workflow
async def review(context) -> list[str]:
    verdict = await context.wait_for_signal("verdict", timeout=timedelta(days=30))
    return [verdict, (await context.run_workflow(nap, 1)).output]


async def wait_for_status(client, run_id, status):
    async def has_status():
        return await (await client.get(run_id)).status == status

    await async_wait_until(has_status)


async def wait_for_temporal_timer(client, run):
    cluster = (await client.engine()).cluster
    handle = cluster.client.get_workflow_handle(cluster.get_workflow_id(await run.info()))

    async def has_timer():
        events = (await handle.fetch_history()).events
        return any(event.event_type == EventType.EVENT_TYPE_TIMER_STARTED for event in events)

    await async_wait_until(has_timer)
    return handle


async def test_temporal_fires_timers_on_another_worker(client, start_worker, monkeypatch):
    monkeypatch.setattr(recovery, "_OVERDUE_SECONDS", 3600)  # no scan may fire them
    send = tool(lambda: "sent", name="send", approval=True, approval_timeout=1)
    agent = create_scripted_agent(create_tool_call("send"), "done", tools=[send])
    first_worker = await start_worker(review)
    run = await client.start(review, None)
    assert (await run.result()).status == "waiting"
    await wait_for_temporal_timer(client, run)
    first_worker.stop()
    await first_worker.running
    await start_worker(review, agent)
    agent_run = await client.start(agent, "Send")
    await run.signal("verdict", "fine")
    await wait_for_status(client, run.id, "completed")
    await wait_for_status(client, agent_run.id, "completed")
    assert (await run.result()).output == ["fine", "awake"]


@pytest.mark.exhaustive
async def test_a_client_stays_through_a_timer(client, start_worker):
    await start_worker(nap)
    assert (await client.run(nap, 0.5)).output == "awake"


@pytest.mark.exhaustive
async def test_cancelling_a_sleeping_temporal_workflow_cancels_its_run(client, start_worker):
    await start_worker(nap)
    run = await client.start(nap, 86_400)
    await (await wait_for_temporal_timer(client, run)).cancel()
    await wait_for_status(client, run.id, "cancelled")


@pytest.mark.exhaustive
async def test_cancelling_or_deleting_a_sleeping_run_ends_its_timer(client, start_worker):
    await start_worker(nap)
    runs = [await client.start(nap, 86_400) for _ in range(2)]
    handles = [await wait_for_temporal_timer(client, run) for run in runs]
    await runs[0].cancel()
    await client.delete(runs[1].id)

    async def are_closed():
        return all([(await handle.describe()).close_time for handle in handles])

    await async_wait_until(are_closed)


@pytest.mark.exhaustive
async def test_a_scan_fires_a_timer_that_temporal_has_lost(client, start_worker, monkeypatch):
    monkeypatch.setattr(recovery, "_OVERDUE_SECONDS", 0)
    await start_worker(review)
    run = await client.start(review, None)
    await (await wait_for_temporal_timer(client, run)).terminate()
    monkeypatch.setattr(recovery.clock, "_offset_seconds", 31 * 86_400)
    await wait_for_status(client, run.id, "failed")


@pytest.mark.exhaustive
async def test_two_workers_start_each_tick_of_a_temporal_schedule_once(client, start_worker):
    run_ids = []

    def record(run_id: str) -> None:
        run_ids.append(run_id)

    @workflow
    async def tick(context) -> None:
        await context.run_step(record, context.run_id)

    schedule = Schedule(tick, "* * * * * *", timezone="Europe/Berlin", on_overlap="allow")
    await start_worker(schedule)
    await start_worker(schedule)
    await async_wait_until(lambda: len(run_ids) >= 3)
    cluster = (await client.engine()).cluster
    handle = cluster.client.get_schedule_handle(get_schedule_id(cluster, "tick"))
    assert (await handle.describe()).info.num_actions > 0
    await client.delete_schedule("tick")
    with pytest.raises(sdk.RPCError):
        await handle.describe()
    assert len(run_ids) == len(set(run_ids))


@pytest.mark.parametrize(
    ("expression", "timezone"),
    [
        ("30 2 * * *", "Europe/Berlin"),
        ("15 * * * *", "Europe/Berlin"),
        ("5 10,50 0 L * FRI", "Asia/Kolkata"),
    ],
)
async def test_temporals_calendar_has_every_tick(client, expression, timezone):
    cron = Cron(expression, timezone)
    temporal_client = (await client.engine()).cluster.client
    action = sdk.ScheduleActionStartWorkflow("none", id="none", task_queue="none")
    spec = sdk.ScheduleSpec(build_calendars(cron))
    handle = await temporal_client.create_schedule(
        expression, sdk.Schedule(action, spec, state=sdk.ScheduleState(paused=True))
    )
    year = datetime.now(UTC).year + 1
    for month in (3, 10):  # both daylight-saving changes are in the last week
        start = datetime(year, month, 24, tzinfo=UTC)
        ticks = list(
            islice(cron.iterate_ticks(start.timestamp()), 200 if "* * * *" in expression else 9)
        )
        request = ListScheduleMatchingTimesRequest(
            namespace=temporal_client.namespace, schedule_id=expression
        )
        request.start_time.FromDatetime(start)
        request.end_time.FromSeconds(int(ticks[-1]) + 1)
        response = await temporal_client.workflow_service.list_schedule_matching_times(request)
        assert set(ticks) <= {time.seconds for time in response.start_time}
    await handle.delete()
