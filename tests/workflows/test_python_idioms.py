"""Ordinary Python in a workflow's function gives the same values on every execution."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID, uuid4

from outlast import workflow
from tests.workflows.support import Recorder


async def execute_twice(runtime, function, deployed_function=None):
    """Return what `function` gives on its first execution, and what the replay gives."""
    values = []

    @workflow
    async def twice(context) -> None:
        values.append(await ((values and deployed_function) or function)(context))
        await context.wait_for_signal("go")

    run = await runtime.start(twice)
    await run.result()
    await run.signal("go")
    assert (await run.result()).status == "completed"
    return values


async def test_as_completed_starts_its_coroutines_in_order(async_runtime):
    recorder = Recorder()
    fetch = recorder.create_step("fetch")

    async def fetch_all(context):
        semaphore = asyncio.Semaphore(1)

        async def fetch_one(index):
            async with semaphore:
                await context.run_step(fetch, index)
                return index

        return [await item for item in asyncio.as_completed(map(fetch_one, range(20)))]

    assert await execute_twice(async_runtime, fetch_all) == [list(range(20))] * 2
    assert len(recorder.calls) == 20


async def test_an_abandoned_generator_runs_its_cleanup_steps(async_runtime):
    recorder = Recorder()
    read, close = recorder.create_step("read"), recorder.create_step("close")

    async def read_first_page(context):
        is_closed = asyncio.Event()

        async def iterate_pages():
            try:
                yield await context.run_step(read, 1)
            finally:
                await context.run_step(close, 1)
                is_closed.set()

        async for _ in iterate_pages():
            break
        return await is_closed.wait()

    assert await execute_twice(async_runtime, read_first_page) == [True, True]
    assert recorder.calls == ["read1", "close1"]


async def test_a_deployment_may_reorder_and_insert_lambdas(async_runtime):
    recorder = Recorder()
    charge, ship, audit = map(recorder.create_step, ["charge", "ship", "audit"])

    async def original(context):
        return [await context.run_step(lambda: charge(1)), await context.run_step(lambda: ship(1))]

    async def deployed(context):
        await context.run_step(lambda: audit(1))
        shipped = await context.run_step(lambda: ship(1))
        return [await context.run_step(lambda: charge(1)), shipped]

    assert await execute_twice(async_runtime, original, deployed) == [[1, 2]] * 2
    assert recorder.calls == ["charge1", "ship1", "audit1"]


async def test_callables_without_a_return_annotation_keep_their_types(async_runtime):
    @dataclass
    class Order:
        number: int

    async def create_values(context):
        functions = [datetime.now, uuid4, lambda: b"\xff", lambda: "2027-01-09"]
        return [*await context.map(context.run_step, functions), await context.run_step(Order, 7)]

    first, replayed = await execute_twice(async_runtime, create_values)
    assert first == replayed
    assert list(map(type, first)) == [datetime, UUID, bytes, str, Order]
