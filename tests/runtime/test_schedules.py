from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from outlast import Runtime, Schedule, UsageError, tool
from outlast.runtime.schedules import scheduler
from outlast.system import clock as system_clock
from outlast.testing import skip_time
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.environment import wait_until

DAY = timedelta(days=1)


@pytest.fixture
def clock():
    with skip_time(datetime.fromisoformat("2027-03-26T12:00Z")) as clock:
        yield clock


@pytest.fixture
def agent():
    return create_scripted_agent("done", name="report")


@pytest.fixture
def waiting_agent():
    send = tool(lambda: "sent", name="send", approval=True)
    return create_scripted_agent(create_tool_call("send"), "done", name="report", tools=[send])


def wait_for_ticks(runtime, clock):
    """Wait until every tick so far is handled and its run is idle, and return the schedule."""

    def find_schedule():
        [info] = runtime.list_schedules()
        is_handled = info.next_at > clock.now.timestamp() and not info.starting_runs
        is_idle = all(run.status in ("completed", "waiting") for run in runtime.list())
        return is_handled and is_idle and info

    return wait_until(find_schedule)


def list_ticks(runtime):
    return [info.metadata["scheduled_at"] for info in reversed(runtime.list())]


@pytest.mark.parametrize(
    ("start", "expected_ticks"),
    [
        ("2027-03-26T12:00Z", ["03-27T01:30", "03-28T01:00", "03-29T00:30"]),
        ("2027-10-29T12:00Z", ["10-30T00:30", "10-31T00:30", "11-01T01:30"]),
    ],
)
def test_two_workers_start_each_tick_once_across_a_daylight_saving_change(
    runtime, second_runtime, agent, start, expected_ticks
):
    schedule = Schedule(agent, "30 2 * * *", "Write it", timezone="Europe/Berlin")
    with skip_time(datetime.fromisoformat(start)) as clock:
        runtime.serve(schedule)
        second_runtime.serve(schedule)
        for _ in range(3):
            clock.advance(DAY)
            info = wait_for_ticks(runtime, clock)
    assert list_ticks(runtime) == [f"2027-{tick}:00Z" for tick in expected_ticks]
    assert (len(agent.model.requests), info.missed_count, info.skipped_count) == (3, 0, 0)
    assert runtime.list()[0].id == info.last_run.id == f"report@2027-{expected_ticks[-1]}:00Z"


@pytest.mark.parametrize(
    ("on_missed", "expected_ticks", "missed_count"),
    [("run_latest", ["2027-03-31T02:00:00Z"], 4), ("skip", [], 5)],
)
def test_downtime(journal, runtime, clock, agent, on_missed, expected_ticks, missed_count):
    schedule = Schedule(agent, "0 2 * * *", "Write it", on_missed=on_missed)
    with Runtime(journal) as first_runtime:
        first_runtime.serve(schedule)
    clock.advance(5 * DAY)
    runtime.serve(schedule)
    assert wait_for_ticks(runtime, clock).missed_count == missed_count
    assert list_ticks(runtime) == expected_ticks


@pytest.mark.parametrize(("on_overlap", "run_count"), [("skip", 1), ("allow", 2)])
def test_a_tick_while_the_previous_run_is_unfinished(
    runtime, clock, waiting_agent, on_overlap, run_count
):
    runtime.serve(Schedule(waiting_agent, "0 2 * * *", "Send it", on_overlap=on_overlap))
    for _ in range(2):
        clock.advance(DAY)
        info = wait_for_ticks(runtime, clock)
    assert (len(runtime.list()), info.skipped_count) == (run_count, 2 - run_count)
    run = runtime.get(info.last_run.id)
    run.approve(run.state().pending[0].call_id)
    wait_until(lambda: run.status == "completed")
    clock.advance(DAY)
    wait_for_ticks(runtime, clock)
    assert len(runtime.list()) == run_count + 1


def test_a_crash_between_the_decision_and_the_start_loses_no_tick(
    journal, runtime, clock, agent, monkeypatch
):
    async def skip_start(self, schedule, runs):
        pass

    schedule = Schedule(agent, "0 2 * * *", "Write it")
    with monkeypatch.context() as patch, Runtime(journal) as first_runtime:
        patch.setattr(scheduler.Scheduler, "_start_runs", skip_start)
        first_runtime.serve(schedule)
        clock.advance(DAY)
        wait_until(lambda: runtime.list_schedules()[0].starting_runs)
    runtime.serve(schedule)
    wait_for_ticks(runtime, clock)
    assert list_ticks(runtime) == ["2027-03-27T02:00:00Z"]


def test_a_pause_drops_its_ticks_but_allows_a_manual_run(runtime, second_runtime, clock, agent):
    schedule = Schedule(agent, "0 2 * * *", "Write it", name="nightly", metadata={"team": "a"})
    second_runtime.pause_schedule(schedule)
    runtime.serve(schedule)
    clock.advance(2 * DAY)
    run = second_runtime.run_schedule(schedule)
    assert run.result().output == "done"
    assert run.info().metadata.items() >= {"team": "a", "schedule": "nightly"}.items()
    second_runtime.resume_schedule("nightly")
    clock.advance(DAY)
    assert wait_for_ticks(runtime, clock).missed_count == 0
    assert list_ticks(runtime)[1:] == ["2027-03-29T02:00:00Z"]


def test_a_changed_expression_has_no_missed_ticks(journal, runtime, clock, agent):
    with Runtime(journal) as first_runtime:
        first_runtime.serve(Schedule(agent, "0 2 * * *", "Write it"))
    clock.advance(2 * DAY)
    runtime.serve(Schedule(agent, "0 3 * * *", "Write it"))
    clock.advance(DAY)
    wait_for_ticks(runtime, clock)
    assert list_ticks(runtime) == ["2027-03-29T03:00:00Z"]


def test_ticks_continue_after_the_clock_is_set_back(runtime, clock, agent):
    runtime.serve(Schedule(agent, "0 2 * * *", "Write it"))
    offset_seconds = system_clock.get_offset()
    clock.advance(365 * DAY)
    wrong_next_at = wait_for_ticks(runtime, clock).next_at
    system_clock.set_offset(offset_seconds)
    wait_until(lambda: runtime.list_schedules()[0].next_at < wrong_next_at)
    clock.advance(DAY)
    wait_for_ticks(runtime, clock)
    assert list_ticks(runtime) == ["2028-03-25T02:00:00Z", "2027-03-27T02:00:00Z"]


def test_an_unknown_or_deleted_schedule_is_named(runtime, agent):
    runtime.serve(Schedule(agent, "@yearly", "Write it"))
    runtime.delete_schedule("report")
    assert runtime.list_schedules() == []
    with pytest.raises(UsageError, match="no schedule 'report'"):
        runtime.pause_schedule("report")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": None}, "cannot start 'report' with its `input`"),
        ({"name": ""}, "name must be"),
        ({"on_missed": True}, "on_missed must be 'run_latest' or 'skip', got True"),
        ({"on_overlap": "queue"}, "on_overlap must be"),
        ({"target": print}, "must be an agent or a workflow"),
        ({"cron": "daily"}, "Invalid cron expression 'daily'"),
        ({"timezone": "Berlin"}, "Unknown timezone 'Berlin'"),
    ],
)
def test_an_invalid_definition_is_refused(agent, options, message):
    with pytest.raises(UsageError, match=message):
        Schedule(**{"target": agent, "cron": "@daily", "input": "Write it"} | options)


@pytest.mark.parametrize(("zone", "name"), [(UTC, "UTC"), (ZoneInfo("Asia/Tokyo"), "Asia/Tokyo")])
def test_a_time_zone_may_be_an_object(agent, zone, name):
    assert Schedule(agent, "@daily", "Write it", timezone=zone).timezone == name


def test_two_schedules_need_two_names(agent):
    with Runtime() as runtime, pytest.raises(UsageError, match="same name, 'report'"):
        runtime.serve(Schedule(agent, "@daily", "A"), Schedule(agent, "@hourly", "B"))
