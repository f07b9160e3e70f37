"""A worker builds a run's deps from its metadata."""

from outlast import AsyncRuntime, Context, tool
from tests.support.agents import create_scripted_agent, create_tool_call


async def test_a_worker_starts_and_continues_runs_with_the_factory(
    client, start_worker, postgres_url
):
    received_deps = []

    @tool(approval=True)
    def refund(context: Context) -> None:
        received_deps.append(context.deps)

    agent = create_scripted_agent(
        create_tool_call("refund"),
        "done",
        tools=[refund],
        deps_factory=lambda metadata: metadata["user"],
    )
    async with AsyncRuntime(postgres_url, "") as local:
        await local.run(agent, "go", "local", deps="explicit", metadata={"user": "ana"})
    await start_worker(agent)
    await client.run(agent, "go", "remote", metadata={"user": "ben"})
    for run_id in "local", "remote":
        run = await client.get(run_id, agent)
        await run.approve((await run.result()).pending[0].call_id)
        assert (await run.result()).output == "done"
    assert received_deps == ["ana", "ben"]
