"""A worker never continues a run without its deps or its model instance."""

import pytest

from outlast import AsyncRuntime, Context, OutlastError, UsageError, tool
from outlast.runtime.temporal import client_engine
from outlast.testing import ScriptedModel
from tests.support.agents import create_scripted_agent, create_tool_call

pytestmark = pytest.mark.exhaustive


async def test_a_worker_without_the_deps_leaves_the_run_unchanged(
    client, start_worker, postgres_url, monkeypatch
):
    monkeypatch.setattr(client_engine, "NO_WORKER_TIMEOUT_SECONDS", 0.1)
    received_deps = []

    @tool(approval=True)
    def refund(context: Context) -> None:
        received_deps.append(context.deps)

    agent = create_scripted_agent(create_tool_call("refund"), "done", tools=[refund])
    async with AsyncRuntime(postgres_url, "") as local:
        call_id = (await local.run(agent, "go", id="r", deps="tenant-a")).pending[0].call_id
        with pytest.raises(UsageError, match="started with `deps`"):
            await (await client.get("r", agent)).approve(call_id)
        await (await local.get("r")).approve(call_id)
        history = await (await local.get("r")).history()
        await start_worker(agent)
        with pytest.raises(OutlastError, match="started with `deps`"):
            await (await client.resume(agent, "r", deps="stays here")).result()
        assert (await (await local.get("r")).history(), received_deps) == (history, [])
        assert (await (await local.resume(agent, "r", deps="tenant-a")).result()).output == "done"
    assert received_deps == ["tenant-a"]


async def test_a_model_instance_is_rejected_and_a_script_is_not_repeated(client, start_worker):
    await start_worker(agent := create_scripted_agent("one", "two"))
    with pytest.raises(UsageError, match="cannot reach a worker"):
        await client.start(agent, "go", model=ScriptedModel("other"))
    assert not await client.list()
    for _ in range(2):
        run = await client.start(agent, "go", id="r")
        assert (await run.result()).output == "one"
        await run.send("more")
        assert (await run.result()).output == "two"
    assert len(agent.model.requests) == 2
