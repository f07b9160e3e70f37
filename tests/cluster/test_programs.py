"""A program of `code_mode` on Temporal."""

from outlast import tool
from tests.cluster.support import AsyncBlockingTool
from tests.programs.support import create_agent


async def test_another_worker_continues_a_program_that_waited(client, start_worker):
    counter = AsyncBlockingTool(is_released=True)
    code = "await step(1)\nawait asyncio.sleep(0.2)\nawait step(2)"
    agent = create_agent(code, tools=[tool(counter.tool, approval=lambda number: number == 2)])
    worker = await start_worker(agent)
    run = await client.start(agent, "Go")
    (pending,) = (await run.result()).pending
    worker.stop()
    await worker.running
    await run.approve(pending.call_id)
    await start_worker(agent)
    assert ((await run.result()).output, counter.calls) == ("2", [1, 2])
