"""The replay rules: what a resumed workflow repeats after crashes, failures and code changes."""

import asyncio
from datetime import timedelta
from itertools import count

import pytest

from outlast import RunError, StepError, UsageError, tool, workflow
from outlast.runtime.workflows import driver, steps, suspension
from outlast.system import clock
from outlast.testing import skip_time
from tests.support.agents import create_scripted_agent
from tests.workflows.support import Recorder, wake_run


async def deploy(runtime, *functions):
    """Run each function as the next version of one run. A signal ends each version's wait."""
    result = await runtime.run(workflow(functions[0], name="flow"), id="run")
    for function in functions[1:]:
        assert result.status == "waiting"
        run = await runtime.get("run", workflow(function, name="flow"))
        await run.signal("go")
        result = await run.result()
    return result


async def test_a_deployment_may_add_reorder_and_remove_steps(async_runtime):
    recorder = Recorder()
    first, second, removed, added = map(recorder.create_step, "abcd")

    async def old(context):
        for step, value in (first, 1), (removed, 1), (second, 1), (first, 2), (first, 1):
            await context.run_step(step, value)
        await context.wait_for_signal("go")

    async def new(context):
        calls = (added, 1), (second, 1), (first, 1), (first, 1), (first, 2)
        results = [await context.run_step(step, value) for step, value in calls]
        await context.wait_for_signal("go")
        return [*results, await context.run_step(first, 1)]

    result = await deploy(async_runtime, old, new)
    assert recorder.calls == ["a1", "c1", "b1", "a2", "a1", "d1", "a1"]
    assert result.output == [6, 3, 1, 5, 4, 7]


async def test_a_race_keeps_its_winner_even_behind_an_inserted_step(async_runtime):
    recorder = Recorder()
    added = recorder.create_step("added")
    winners, has_winner = [], asyncio.Event()

    async def slow() -> str:
        await has_winner.wait()
        return "slow"

    async def fast() -> str:
        return "fast"

    async def release() -> None:
        has_winner.set()

    def create_version(has_added_step, signal_count):
        async def race(context):
            async def run_fast():
                if has_added_step:
                    await context.run_step(added, 0)
                return await context.run_step(fast)

            tasks = [asyncio.create_task(item) for item in (context.run_step(slow), run_fast())]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            winners.append([task.result() for task in done])
            await context.run_step(release)
            await asyncio.wait(tasks)
            for _ in range(signal_count):
                await context.wait_for_signal("go")

        return race

    versions = [create_version(has_step, 3) for has_step in (False, False, True, True)]
    assert (await deploy(async_runtime, *versions)).status == "completed"
    assert winners == [["fast"]] * 4
    assert recorder.calls == ["added0"]


async def test_a_changed_argument_fails_the_run_and_repeats_nothing(async_runtime):
    recorder = Recorder()
    send, ticks = recorder.create_step("send"), count(100)

    async def unstable(context):
        await context.run_step(send, next(ticks))
        await context.wait_for_signal("go")

    async def fixed(context):
        await context.run_step(send, next(ticks), key="reminder")
        await context.run_step(send, 100)
        await context.wait_for_signal("go")

    with pytest.raises(RunError, match=r"calls send\(value=101\).*recorded call send\(value=100\)"):
        await deploy(async_runtime, unstable, unstable)
    assert recorder.calls == ["send100"]
    run = await async_runtime.resume(workflow(fixed, name="flow"), "run")
    assert (await run.result()).status == "completed"
    assert recorder.calls == ["send100", "send102"]


async def test_keys_and_sleeps_tolerate_changing_arguments(async_runtime):
    recorder = Recorder()
    send, ticks = recorder.create_step("send"), count(1)

    async def flow(context):
        await context.sleep(next(ticks) / 1000)
        await context.run_step(send, next(ticks), key="once")
        await context.wait_for_signal("go", timeout=next(ticks) * 1000)

    assert (await deploy(async_runtime, flow, flow)).status == "completed"
    assert recorder.calls == ["send2"]


@pytest.mark.parametrize("on_crash", [None, "report", "ask", "retry"])
@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_step_in_doubt_follows_on_crash(async_runtime, on_crash, is_approved):
    attempts, entered = [], asyncio.Event()

    async def pay() -> str:
        attempts.append(1)
        entered.set()
        await asyncio.sleep(0 if len(attempts) > 1 else 3600)
        return "paid"

    @workflow
    async def flow(context):
        try:
            return await context.run_step(tool(pay, on_crash=on_crash) if on_crash else pay)
        except StepError as error:
            return error.outcome

    run = await async_runtime.start(flow)
    await entered.wait()
    await run.detach()
    run = await async_runtime.resume(flow, run.id)
    if on_crash != "retry":
        [pending] = (await run.result()).pending
        assert (pending.reason, attempts) == ("in_doubt", [1])
        await (run.approve if is_approved else run.deny)(pending.call_id)
    is_repeated = is_approved or on_crash == "retry"
    assert (await run.result()).output == ("paid" if is_repeated else "unknown")
    assert len(attempts) == 1 + is_repeated


async def test_a_resume_retries_only_the_step_that_ended_the_run(async_runtime):
    recorder = Recorder(failing={"ignored1", "flaky1"})
    ignored, flaky, notify = map(recorder.create_step, ["ignored", "flaky", "notify"])

    @workflow
    async def flow(context):
        with pytest.raises(StepError):
            await context.run_step(ignored, 1)
        try:
            await context.run_step(flaky, 1)
        except StepError as error:
            await context.run_step(notify, "-failure")
            raise RuntimeError("gave up") from error
        await context.run_step(notify, "-success")

    for _ in range(2):
        with pytest.raises(RunError, match="gave up"):
            await async_runtime.run(flow, id="run")
    recorder.failing.clear()
    assert (await async_runtime.run(flow, id="run")).status == "completed"
    expected = ["ignored1", "flaky1", "notify-failure", "flaky1", "flaky1", "notify-success"]
    assert recorder.calls == expected


@pytest.mark.parametrize("style", ["gather", "task group", "map"])
async def test_a_failure_does_not_lose_the_other_steps(async_runtime, style, monkeypatch):
    monkeypatch.setattr(driver, "FAILURE_GRACE_SECONDS", 100)
    calls, has_raised = [], asyncio.Event()

    async def process(number: int) -> int:
        calls.append(number)
        if number == 0 and not has_raised.is_set():
            raise ValueError("first attempt")
        await has_raised.wait()
        return number

    @workflow
    async def flow(context):
        try:
            if style == "map":
                return await context.map(lambda item: context.run_step(process, item), range(3))
            operations = [context.run_step(process, number) for number in range(3)]
            if style == "gather":
                return await asyncio.gather(*operations)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(step) for step in operations]
            return [task.result() for task in tasks]
        finally:
            has_raised.set()

    with pytest.raises(RunError, match="Step 'process' failed with ValueError: first attempt"):
        await async_runtime.run(flow, id="run")
    assert (await async_runtime.run(flow, id="run")).output == [0, 1, 2]
    assert calls == [0, 1, 2, 0]


async def test_asyncio_timeouts_are_durable_and_cancel_their_step(async_runtime):
    outcomes = []

    async def hang() -> None:
        try:
            clock.advance(1000)
            await asyncio.Event().wait()
        finally:
            outcomes.append("cancelled")

    async def flow(context):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(context.run_step(hang), 1000)
        async with asyncio.timeout(3600):
            await asyncio.sleep(0.001)
            return await context.wait_for_signal("go"), await asyncio.to_thread(sum, [1, 2])

    assert (await deploy(async_runtime, flow, flow)).output == [None, 3]
    assert outcomes == ["cancelled"]


async def test_a_long_sleep_holds_no_task_or_lock(async_runtime):
    @workflow
    async def flow(context):
        await context.sleep(timedelta(days=90))
        return "awake"

    engine = await async_runtime.engine()
    tasks, started_at = asyncio.all_tasks(), clock.get_time()
    run = await async_runtime.start(flow)
    await engine.wait_until_idle(run.id)
    wait = (await run.history())[-1]
    assert not wait.needs_input and 0 <= wait.wake_at - started_at - 90 * 86400 < 120
    assert asyncio.all_tasks() <= tasks and not await engine.is_locked(run.id)
    clock.set_offset(91 * 86400)
    assert (await wake_run(async_runtime, flow, run.id)).output == "awake"


@pytest.mark.parametrize(("signal_offset", "expected"), [(50, "first"), (150, "timeout")])
async def test_a_signal_and_a_deadline_keep_their_order_after_downtime(
    async_runtime, signal_offset, expected
):
    @workflow
    async def flow(context):
        try:
            return await context.wait_for_signal("review", timeout=100_000)
        except TimeoutError:
            assert await context.wait_for_signal("review", timeout=0) == "first"
            return "timeout"

    await async_runtime.run(flow, id="run")
    clock.set_offset(signal_offset * 1000)
    await (await async_runtime.get("run")).signal("review", "first")
    clock.set_offset(200_000)
    assert (await wake_run(async_runtime, flow, "run")).output == expected


async def test_signals_are_buffered_in_order_and_consumed_once(async_runtime):
    @workflow
    async def flow(context):
        await context.wait_for_signal("start")
        waits = [asyncio.create_task(context.wait_for_signal("item")) for _ in range(2)]
        first = await waits[0]
        waits[1].cancel()
        return [first, await context.wait_for_signal("item"), await context.wait_for_signal("item")]

    await async_runtime.run(flow, id="run")
    run = await async_runtime.get("run", flow)
    for value, key in (1, "a"), (1, "a"), (2, "b"), (2, None):
        await run.signal("item", value, idempotency_key=key)
    assert await run.status == "waiting"
    with pytest.raises(UsageError, match="The value of signal 'item'"):
        await run.signal("item", object())
    with pytest.raises(UsageError, match="receives no messages"):
        await run.send("hello")
    await run.signal("start")
    assert (await run.result()).output == [1, 2, 2]
    await run.signal("item", 1, idempotency_key="a")
    with pytest.raises(UsageError, match=r"finished \(completed\), so signal 'item'"):
        await run.signal("item", 3)
    agent_run = await async_runtime.start(create_scripted_agent("Hello."), "Hi")
    with pytest.raises(UsageError, match="only a workflow receives signals"):
        await agent_run.signal("item")


async def test_a_script_that_runs_again_repeats_no_signal(async_runtime):
    @workflow
    async def flow(context):
        return [await context.wait_for_signal("item") for _ in range(2)]

    for _ in range(2):
        run = await async_runtime.start(flow, id="run")
        for _ in range(2):
            assert (await run.result()).status == "waiting"
            await run.signal("item", 1)
        assert (await run.result()).output == [1, 1]


async def test_a_long_polling_loop_is_not_replayed_at_each_wake(async_runtime):
    iterations = []

    @workflow
    async def flow(context):
        for index in range(3 * suspension.MIN_STEP_COUNT):
            iterations.append(index)
            await context.sleep(3600)

    with skip_time():
        assert (await async_runtime.run(flow)).status == "completed"
    assert iterations.count(suspension.MIN_STEP_COUNT) == 1


@pytest.mark.parametrize("uses_asyncio", [False, True])
async def test_a_resume_restarts_the_timeout_that_ended_the_run(async_runtime, uses_asyncio):
    @workflow
    async def flow(context):
        if uses_asyncio:
            return await asyncio.wait_for(context.wait_for_signal("go"), 100_000)
        return await context.wait_for_signal("go", timeout=100_000)

    await async_runtime.run(flow, id="run")
    clock.advance(200_000)
    with pytest.raises(RunError, match="TimeoutError"):
        await wake_run(async_runtime, flow, "run")
    run = await async_runtime.resume(flow, "run")
    assert (await run.result()).status == "waiting"
    await run.signal("go", 1)
    assert (await run.result()).output == 1


async def test_a_timeout_fires_while_steps_are_queued(async_runtime, monkeypatch):
    monkeypatch.setattr(steps, "MAX_ACTIVE_STEPS", 1)

    async def hang(number: int) -> None:
        await asyncio.Event().wait()

    @workflow
    async def flow(context):
        tasks = [asyncio.create_task(context.run_step(hang, number)) for number in range(3)]
        await asyncio.sleep(0)
        done, _ = await asyncio.wait(tasks, timeout=0.01)
        return len(done)

    assert (await async_runtime.run(flow)).output == 0


async def test_an_approval_expires(async_runtime):
    step = tool(Recorder().create_step("pay"), approval=True, approval_timeout=100_000)

    @workflow
    async def flow(context):
        await context.run_step(step, 1)

    assert (await async_runtime.run(flow, id="run")).pending[0].expires_at
    clock.advance(200_000)
    with pytest.raises(RunError, match="nobody approved it"):
        await wake_run(async_runtime, flow, "run")
    assert (await async_runtime.run(flow, id="run")).pending


async def test_a_cancelled_run_resumes_where_it_was(async_runtime):
    recorder = Recorder()
    step = recorder.create_step("a")

    @workflow
    async def flow(context):
        await context.run_step(step, 1)
        return await context.wait_for_signal("go")

    run = await async_runtime.start(flow)
    await run.result()
    await run.cancel()
    assert await run.status == "cancelled"
    run = await async_runtime.resume(flow, run.id)
    await run.signal("go", 5)
    assert ((await run.result()).output, recorder.calls) == (5, ["a1"])
