"""Child runs: results, cost, approvals and cancellation through the whole tree."""

import asyncio
from dataclasses import dataclass

import pytest

from outlast import Context, ModelError, Reply, RunError, Usage, tool, workflow
from outlast.system import clock
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.workflows.support import wake_run

USAGE = Usage(100, 10, cost=0.5)


@dataclass
class Rating:
    stars: int


@tool(approval=True)
def publish(text: str) -> str:
    return f"published {text}"


async def test_results_cost_and_approvals_pass_through_the_tree(async_runtime):
    critic = create_scripted_agent(
        Reply(tool_calls=[create_tool_call("publish", text="review")], usage=USAGE),
        Reply('{"stars": 4}', usage=USAGE),
        tools=[publish],
        output_type=Rating,
    )

    @workflow(deps_factory=lambda metadata: metadata["user"].upper())
    async def review(context, text: str) -> tuple[Rating, str]:
        return (await context.run_agent(critic, text)).output, context.deps

    @workflow
    async def pipeline(context) -> list:
        result = await context.run_workflow(review, "draft")
        await context.wait_for_signal("go")
        return [result.output == (Rating(4), "ANA"), result.usage.cost, context.metadata["user"]]

    run = await async_runtime.start(pipeline, metadata={"user": "ana"})
    [pending] = (await run.result()).pending
    await run.approve(pending.call_id)
    assert (await run.result()).pending == []
    await run.signal("go")
    result = await run.result()
    assert (result.output, result.usage.cost) == ([True, 1.0, "ana"], 1.0)
    assert ((await run.info()).cost, len(critic.model.requests)) == (1.0, 2)


async def test_a_decision_wakes_only_its_child(async_runtime):
    @workflow
    async def child(context, text: str) -> str:
        return await context.run_step(publish, text)

    @workflow
    async def parent(context):
        results = await context.map(lambda text: context.run_workflow(child, text), "abcd")
        return [result.output for result in results]

    run = await async_runtime.start(parent)
    while pending := (await run.result()).pending:
        await run.approve(pending[-1].call_id)
    assert (await run.result()).output == [f"published {text}" for text in "abcd"]
    assert [event.type for event in await run.history()].count("tool_started") == 8


async def test_a_failed_child_is_resumed_and_its_cost_counted_once(async_runtime):
    errors = [ModelError("The key is invalid.", "auth")]

    def answer(request):
        if errors:
            raise errors.pop()
        return Reply("Done.", usage=USAGE)

    first_reply = Reply(tool_calls=[create_tool_call("unknown")], usage=USAGE)
    agent = create_scripted_agent(first_reply, answer)

    @workflow
    async def flow(context):
        return (await context.run_agent(agent, "Go")).output

    with pytest.raises(RunError, match="The key is invalid"):
        await async_runtime.run(flow, id="run")
    result = await async_runtime.run(flow, id="run")
    assert (result.output, result.usage.cost) == ("Done.", 1.0)
    assert (await (await async_runtime.get("run")).info()).cost == 1.0


async def test_a_budget_covers_all_children(async_runtime):
    agent = create_scripted_agent(Reply("Done.", usage=USAGE))

    @workflow(max_cost=1)
    async def flow(context):
        return [(await context.run_agent(agent, "Go")).status for _ in range(3)]

    assert (await async_runtime.run(flow)).output == ["completed", "completed", "stopped"]


async def test_cancellation_reaches_every_descendant(async_runtime):
    entered = asyncio.Event()

    @tool(on_crash="retry")
    async def work() -> str:
        if not entered.is_set():
            entered.set()
            await asyncio.Event().wait()
        return "done"

    @workflow
    async def tree(context, depth: int) -> str:
        if depth:
            return (await context.run_workflow(tree, depth - 1)).output
        return await context.run_step(work)

    run = await async_runtime.start(tree, 2)
    await entered.wait()
    await run.cancel()
    assert [info.status for info in await async_runtime.list(prefix="sub_")] == ["cancelled"] * 2
    assert (await (await async_runtime.resume(tree, run.id)).result()).output == "done"


async def test_a_child_that_loses_a_race_is_cancelled(async_runtime):
    @workflow
    async def child(context, seconds: int) -> int:
        await context.sleep(seconds)
        return seconds

    @workflow
    async def parent(context):
        tasks = [asyncio.create_task(context.run_workflow(child, n)) for n in (90_000, 10_000)]
        [winner], [loser] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await context.wait_for_signal("go")
        return winner.result().output

    run = await async_runtime.start(parent)
    await (await async_runtime.engine()).wait_until_idle(run.id)
    wait = (await run.history())[-1]
    assert not wait.needs_input and wait.wake_at <= clock.get_time() + 10_000
    clock.set_offset(20_000)
    await wake_run(async_runtime, parent, run.id)
    statuses = {info.prompt: info.status for info in await async_runtime.list(parent=run.id)}
    assert statuses == {"10000": "completed", "90000": "cancelled"}
    await run.signal("go")
    assert (await run.result()).output == 10_000


async def test_a_step_runs_an_agent_that_waits_for_approval(async_runtime):
    agent = create_scripted_agent(
        Reply(tool_calls=[create_tool_call("publish", text="a")], usage=USAGE),
        Reply("Published.", usage=USAGE),
        tools=[publish],
    )

    async def delegate(context: Context) -> str:
        return (await context.run_agent(agent, "Go")).output

    @workflow
    async def flow(context):
        return await context.run_step(delegate)

    run = await async_runtime.start(flow)
    [pending] = (await run.result()).pending
    await run.approve(pending.call_id)
    result = await run.result()
    assert (result.output, result.usage.cost) == ("Published.", 1.0)


async def test_a_signal_to_a_child_wakes_the_root(async_runtime):
    @workflow
    async def child(context):
        return await context.wait_for_signal("go")

    @workflow
    async def parent(context):
        return (await context.run_workflow(child)).output

    await async_runtime.run(parent, id="run")
    [info] = await async_runtime.list(parent="run")
    await (await async_runtime.get(info.id)).signal("go", 7)
    assert (await (await async_runtime.resume(parent, "run")).result()).output == 7


async def test_a_workflow_is_a_tool(async_runtime):
    @workflow
    async def rate(context, rating: Rating) -> str:
        """Publish a rating."""
        if rating.stars > 5:
            raise ValueError("too many stars")
        return await context.run_step(publish, "*" * rating.stars)

    calls = [create_tool_call("rate", rating={"stars": stars}) for stars in (2, 9)]
    agent = create_scripted_agent(Reply(tool_calls=calls), "Rated.", tools=[rate.as_tool()])
    run = await async_runtime.start(agent, "Rate it")
    [pending] = (await run.result()).pending
    await run.approve(pending.call_id)
    assert (await run.result()).output == "Rated."
    request = get_last_request(agent)
    assert request.tools[0].description == "Publish a rating."
    assert request.tools[0].parameters["required"] == ["rating"]
    published, failed = list_call_results(request)
    assert published.text == "published **" and "too many stars" in failed.text
