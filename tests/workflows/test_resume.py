"""What one resume retries after concurrent failures, and what it matches after a deployment."""

import asyncio
from contextlib import suppress

import pytest

from outlast import RunError, StepError, UsageError, workflow
from tests.workflows.support import Recorder


@pytest.mark.parametrize("has_cleanup", [False, True])
@pytest.mark.parametrize("style", ["gather", "task group", "map"])
async def test_one_resume_retries_every_step_of_an_outage(async_runtime, style, has_cleanup):
    recorder = Recorder(failing=["fetch0", "fetch1", "fetch3"])
    fetch, clean = recorder.create_step("fetch"), recorder.create_step("clean")

    @workflow
    async def flow(context):
        try:
            if style == "map":
                await context.map(lambda index: context.run_step(fetch, index), range(4))
            elif style == "gather":
                await asyncio.gather(*(context.run_step(fetch, index) for index in range(4)))
            else:
                async with asyncio.TaskGroup() as group:
                    for index in range(4):
                        group.create_task(context.run_step(fetch, index))
        finally:
            if has_cleanup:
                await context.run_step(clean, 0)

    with pytest.raises(RunError, match="fetch0"):
        await async_runtime.run(flow, id="run")
    recorder.failing.clear()
    recorder.calls.clear()
    assert (await async_runtime.run(flow, id="run")).status == "completed"
    assert recorder.calls == ["fetch0", "fetch1", "fetch3"]


async def test_a_concurrent_error_that_was_caught_is_not_retried(async_runtime):
    recorder = Recorder(failing=["fetch0", "fetch1"])
    fetch = recorder.create_step("fetch")

    @workflow
    async def flow(context):
        required, optional = [asyncio.create_task(context.run_step(fetch, i)) for i in range(2)]
        with suppress(StepError):
            await optional
        await required

    with pytest.raises(RunError, match="fetch0"):
        await async_runtime.run(flow, id="run")
    recorder.failing.clear()
    assert (await async_runtime.run(flow, id="run")).status == "completed"
    assert recorder.calls == ["fetch0", "fetch1", "fetch0"]


async def test_an_argument_may_become_a_keyword(async_runtime):
    recorder = Recorder()
    fetch = recorder.create_step("fetch")

    @workflow(name="flow")
    async def original(context):
        await context.map(lambda index: context.run_step(fetch, index), range(2))
        await context.wait_for_signal("go")

    @workflow(name="flow")
    async def deployed(context):
        counts = [await context.run_step(fetch, value=index) for index in range(3)]
        await context.wait_for_signal("go")
        return counts

    await async_runtime.run(original, id="run")
    run = await async_runtime.get("run", deployed)
    await run.signal("go")
    assert (await run.result()).output == [1, 2, 3]
    assert recorder.calls == ["fetch0", "fetch1", "fetch2"]


def test_an_equal_input_in_another_order_continues_the_run(runtime):
    @workflow
    async def flow(context, groups: dict[str, set[int]]) -> list[str]:
        return list(groups)

    assert runtime.run(flow, input={"a": {0, 8}, "b": set()}, id="run").output == ["a", "b"]
    assert runtime.run(flow, {"b": [], "a": [8, 0]}, id="run").output == ["a", "b"]
    with pytest.raises(UsageError, match="another input"):
        runtime.run(flow, {"b": [], "a": [8]}, id="run")
