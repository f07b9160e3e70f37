"""Time one engine's workflows in this process, and print one JSON line. See workflows.py."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from uuid import uuid4

executed: list[int] = []


async def increment(value: int) -> int:
    executed.append(value)
    return value + 1


async def count_steps(run_step, step_count: int) -> int:
    value = 0
    for _ in range(step_count):
        value = await run_step(value)
    return value


@asynccontextmanager
async def open_dbos(database_path):
    from dbos import DBOS

    url = f"sqlite:///{database_path}"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False})
    step = DBOS.step()(increment)

    @DBOS.workflow()
    async def count(step_count):
        return await count_steps(step, step_count)

    DBOS.launch()
    yield count


@asynccontextmanager
async def open_langgraph(database_path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.func import entrypoint, task

    step = task(increment)
    async with AsyncSqliteSaver.from_conn_string(database_path) as saver:

        @entrypoint(checkpointer=saver)
        async def count(step_count):
            return await count_steps(step, step_count)

        yield lambda step_count: count.ainvoke(
            step_count, {"configurable": {"thread_id": uuid4().hex}}
        )


@asynccontextmanager
async def open_outlast(database_path):
    from outlast import AsyncRuntime, WorkflowContext, workflow

    @workflow
    async def count(context: WorkflowContext, step_count: int) -> int:
        return await count_steps(lambda value: context.run_step(increment, value), step_count)

    async with AsyncRuntime(database_path) as runtime:

        async def run_workflow(step_count):
            return (await runtime.run(count, step_count)).output

        yield run_workflow


async def measure_throughput(engine: str, step_count: int, workflow_count: int) -> dict:
    async with globals()[f"open_{engine}"]("state.db") as run_workflow:

        async def time_workflows(step_count, workflow_count):
            executed.clear()
            start = time.perf_counter()
            runs = (run_workflow(step_count) for _ in range(workflow_count))
            outputs = await asyncio.gather(*runs)
            elapsed = time.perf_counter() - start
            assert set(outputs) == {step_count} and len(executed) == step_count * workflow_count
            return elapsed

        await time_workflows(5, 1)
        return {
            "step_ms": await time_workflows(step_count, 1) * 1000 / step_count,
            "workflows_per_s": workflow_count / await time_workflows(5, workflow_count),
        }


async def measure_resume(step_count: int) -> dict:
    """Time a new runtime from its creation to the result of a run with `step_count` steps."""
    from outlast import AsyncRuntime, WorkflowContext, workflow

    @workflow
    async def count(context: WorkflowContext) -> int:
        value = await count_steps(lambda value: context.run_step(increment, value), step_count)
        return value + await context.wait_for_signal("finish")

    async with AsyncRuntime("state.db") as runtime:
        await runtime.run(count, id="long")
    start, cpu_start = time.perf_counter(), time.process_time()
    async with AsyncRuntime("state.db") as runtime:
        run = await runtime.get("long", count)
        await run.signal("finish", 1)
        assert (await run.result()).output == step_count + 1 == len(executed) + 1
        return {"wall_s": time.perf_counter() - start, "cpu_s": time.process_time() - cpu_start}


if __name__ == "__main__":
    name, *sizes = sys.argv[1:]
    sizes = [int(size) for size in sizes]
    measurement = measure_resume(*sizes) if name == "resume" else measure_throughput(name, *sizes)
    print(json.dumps(asyncio.run(measurement)), flush=True)
