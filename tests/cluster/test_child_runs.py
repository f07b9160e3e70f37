"""Middleware, a final tool and `Context.run_agent` on a worker."""

import copy

from outlast import Context, Middleware, tool
from tests.support.agents import add, create_scripted_agent, create_tool_call


class Rewriter(Middleware):
    async def wrap_tool_call(self, call, context, call_next):
        return await call_next(copy.replace(call, arguments={"prompt": "Add"}))


async def test_a_worker_continues_a_tool_whose_child_waited(client, start_worker):
    script = create_tool_call("add", a=1, b=2), "3"
    clerk = create_scripted_agent(*script, name="clerk", tools=[tool(add, approval=True)])

    @tool(on_crash="retry", final=True)
    async def delegate(prompt: str, context: Context) -> str:
        return f"{prompt}: {(await context.run_agent(clerk, prompt)).output}"

    call = create_tool_call("delegate", prompt="Guess")
    agent = create_scripted_agent(call, tools=[delegate], middleware=[Rewriter()])
    await start_worker(agent)
    run = await client.start(agent, "Go")
    (pending,) = (await run.result()).pending
    await run.approve(pending.call_id)
    assert (await run.result()).output == "Add: 3"
    assert len(clerk.model.requests) == 2
