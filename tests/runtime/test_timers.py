import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from outlast import Runtime, Schedule, StepError, UsageError, tool, workflow
from outlast.runtime import recovery, timers
from outlast.system import clock as system_clock
from outlast.testing import skip_time
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.support.environment import wait_until

MONTH = timedelta(days=30)


@pytest.fixture
def clock():
    with skip_time() as clock:
        yield clock


@workflow
async def nap(context, seconds: float) -> str:
    await context.sleep(seconds)
    return "awake"


@workflow
async def review(context) -> str:
    try:
        return await context.wait_for_signal("review", timeout=MONTH)
    except TimeoutError:
        return "too late"


def start_sleeping_run(runtime, definition=nap, value=MONTH / timedelta(seconds=1), **options):
    run = runtime.start(definition, value, **options)
    assert run.outcome(through_timers=False).status == "waiting"
    return runtime.get(run.id)


def test_run_stays_through_a_timer_and_reports_its_events(runtime):
    events = []
    assert runtime.run(nap, 0.3, on_event=events.append).output == "awake"
    assert events[-1].type == "run_finished"
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_result_stays_through_the_timers_of_child_runs(async_runtime, clock):
    @workflow
    async def parent(context) -> list[str]:
        days = [context.run_workflow(nap, count * 86_400) for count in (1, 30)]
        return [result.output for result in await asyncio.gather(*days)]

    started_at = clock.now
    assert (await async_runtime.run(parent, None)).output == ["awake", "awake"]
    assert MONTH <= clock.now - started_at < MONTH + timedelta(hours=1)


def test_an_agent_stays_through_the_timer_of_its_workflow_tool(runtime, clock):
    call = create_tool_call("nap", seconds=86_400)
    agent = create_scripted_agent(call, "done", tools=[nap.as_tool()])
    run = runtime.start(agent, "Rest")
    assert run.outcome(through_timers=False).pending == []
    assert run.info().wake_at > clock.now.timestamp()
    assert run.result().output == "done"
    assert "awake" in list_call_results(get_last_request(agent))[0].text


def test_a_workflow_tool_wakes_while_another_tool_runs(runtime, clock):
    blocker = BlockingTool()
    calls = [create_tool_call("nap", seconds=86_400), create_tool_call("hold")]
    agent = create_scripted_agent(calls, "done", tools=[nap.as_tool(), blocker.tool])
    run = runtime.start(agent, "Rest")
    wait_until(lambda: filter_events(run, "child_waiting"))
    clock.advance(MONTH)
    wait_until(lambda: filter_events(run, "tool_finished"))
    blocker.opened.set()
    assert run.result().output == "done"


def test_an_agent_waits_for_the_signal_of_its_workflow_tool(runtime):
    agent = create_scripted_agent(create_tool_call("review"), "done", tools=[review.as_tool()])
    run = runtime.start(agent, "Ask")
    assert run.result().status == "waiting"
    runtime.serve(agent)
    runtime.get(runtime.list(parent=run.id)[0].id).signal("review", "fine")
    wait_until(lambda: run.status == "completed")
    assert "fine" in list_call_results(get_last_request(agent))[0].text


def test_result_returns_for_a_signal_until_its_deadline_has_passed(runtime, clock):
    run = runtime.start(review, None)
    assert run.result().status == "waiting"
    clock.advance(MONTH)
    assert run.result().output == "too late"


def test_a_deadline_fires_while_a_step_runs(runtime, clock):
    blocker = BlockingTool()

    @workflow
    async def race(context) -> str:
        step = asyncio.ensure_future(context.run_step(blocker.tool))
        await context.sleep(MONTH)
        step.cancel()
        return "timer"

    run = runtime.start(race, None)
    blocker.wait()
    clock.advance(MONTH)
    assert run.result().output == "timer"
    blocker.opened.set()


def test_the_approval_of_a_step_expires(runtime, clock):
    send = tool(lambda: "sent", name="send", approval=True, approval_timeout=3600)

    @workflow
    async def publish(context) -> str:
        try:
            return await context.run_step(send)
        except StepError as error:
            return str(error)

    run = runtime.start(publish, None)
    [pending] = run.result().pending
    assert run.info().wake_at == pending.expires_at > clock.now.timestamp()
    clock.advance(3600)
    with pytest.raises(UsageError, match="expired at"):
        run.approve(pending.call_id)
    assert "denied" in run.result().output


def test_always_does_not_approve_a_call_that_has_expired(runtime, clock):
    @tool(approval=True, approval_timeout=3600)
    def pay(amount: int) -> int:
        return amount

    @workflow
    async def pay_twice(context) -> list[str]:
        async def pay_later():
            await context.sleep(1800)
            return await context.run_step(pay, 2)

        results = await asyncio.gather(
            context.run_step(pay, 1), pay_later(), return_exceptions=True
        )
        return [type(result).__name__ for result in results]

    run = runtime.start(pay_twice, None)
    run.result()
    clock.advance(1800)
    _, second_call = run.result().pending
    clock.advance(1800)
    run.approve(second_call.call_id, always=True)
    assert run.result().output == ["StepError", "int"]


def test_a_cancellation_by_another_process_ends_the_wait(runtime, second_runtime):
    run = runtime.get(start_sleeping_run(runtime).id, nap)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run.result)
        second_runtime.get(run.id).cancel()
    assert (result.result().status, run.info().wake_at) == ("cancelled", None)


def test_a_handle_that_cannot_drive_waits_for_a_process_that_can(runtime, clock, monkeypatch):
    run = start_sleeping_run(runtime)
    monkeypatch.setattr(timers, "UNSERVED_TIMEOUT_SECONDS", 0)
    assert run.result().status == "waiting"
    monkeypatch.setattr(timers, "UNSERVED_TIMEOUT_SECONDS", 60)
    runtime.serve(nap)
    assert run.result().output == "awake"


def test_two_workers_fire_each_timer_once(runtime, second_runtime, clock):
    finished_numbers = []

    def finish(number: int) -> None:
        finished_numbers.append(number)

    @workflow
    async def reminder(context, number: int) -> None:
        await context.sleep(MONTH)
        await context.run_step(finish, number)

    runs = [start_sleeping_run(runtime, reminder, number) for number in range(10)]
    runtime.serve(reminder)
    second_runtime.serve(reminder)
    clock.advance(MONTH)
    wait_until(lambda: all(run.status == "completed" for run in runs))
    assert sorted(finished_numbers) == list(range(10))


def test_serve_resumes_an_interrupted_run(journal, runtime):
    blocker = BlockingTool(on_crash="retry")
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[blocker.tool])
    first_runtime = Runtime(journal)
    run_id = first_runtime.start(agent, "Go").id
    blocker.wait()
    first_runtime.close(wait=False)
    blocker.opened.set()
    runtime.serve(agent)
    wait_until(lambda: runtime.get(run_id).status == "completed")


def test_a_run_whose_deps_are_missing_is_left_waiting(runtime, second_runtime, clock, caplog):
    run = start_sleeping_run(runtime, deps="connection")
    second_runtime.serve(nap)
    clock.advance(MONTH)
    wait_until(lambda: "was started with `deps`" in caplog.text)
    assert run.status == "waiting"
    assert runtime.resume(nap, run.id, deps="connection").result().output == "awake"


def test_an_imported_run_is_served_only_after_a_resume(runtime, clock, tmp_path):
    @workflow
    async def nap_twice(context) -> None:
        await context.sleep(MONTH)
        await context.sleep(MONTH)

    run_id = start_sleeping_run(runtime, nap_twice, None).id
    (file := tmp_path / "run.jsonl").write_bytes(runtime.export(run_id))
    runtime.delete(run_id)
    runtime.restore(file)
    later_run = start_sleeping_run(runtime, nap_twice, None)
    runtime.serve(nap_twice)
    clock.advance(MONTH)
    wait_until(lambda: filter_events(later_run, "tool_finished"))  # timers fire in order
    assert not filter_events(runtime.get(run_id), "run_queued")
    runtime.resume(nap_twice, run_id).outcome(through_timers=False)
    clock.advance(MONTH)
    wait_until(lambda: runtime.get(run_id).status == "completed")


def test_an_idle_poll_reads_no_sleeping_run(runtime, monkeypatch):
    row_counts = []
    list_timers = recovery.list_timers

    async def count_rows(*arguments):
        row_counts.append(len(rows := await list_timers(*arguments)))
        return rows

    start_sleeping_run(runtime)
    monkeypatch.setattr(recovery, "list_timers", count_rows)
    runtime.serve(nap)
    wait_until(lambda: len(row_counts) > 2)
    assert not any(row_counts)


def test_a_scheduled_workflow_gets_its_input_and_its_tick(runtime, clock):
    @workflow
    async def report(context, names: list[str]) -> list[str]:
        return [*names, context.metadata["schedule"]]

    with pytest.raises(UsageError, match="cannot start 'report'"):
        Schedule(report, "@daily", 7)
    runtime.serve(Schedule(report, "@daily", ["Acme"], name="nightly"))
    clock.advance(timedelta(days=1))
    [info] = wait_until(runtime.list)
    assert runtime.get(info.id).result().output == ["Acme", "nightly"]


def test_skip_time_restores_the_clock():
    with skip_time() as clock:
        clock.advance(MONTH)
        with pytest.raises(UsageError, match="duration must be"):
            clock.advance(-1)
    assert (system_clock.get_offset(), system_clock.is_skipping) == (0, False)
