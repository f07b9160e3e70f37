"""A run continues with the deps and the model instances that it had, or is refused unchanged."""

from functools import partial

import pytest

from outlast import Agent, Context, Model, ModelError, RunError, UsageError, tool
from outlast.runtime import model_registry
from outlast.testing import ScriptedModel
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.fake_provider import FakeProvider

CONTINUATIONS = {
    "send": lambda runtime, agent: runtime.get("r", agent).send("more"),
    "fork": lambda runtime, agent: runtime.get("r", agent).fork(0),
    "resume": lambda runtime, agent: runtime.resume(agent, "r"),
    "run": lambda runtime, agent: runtime.run(agent, "go", id="r"),
    "start": lambda runtime, agent: runtime.start(agent, "go", id="r"),
}


def assert_refused(runtime, continue_run, message):
    history = runtime.get("r").history()
    with pytest.raises(UsageError, match=message):
        continue_run()
    assert runtime.get("r").history() == history
    assert [info.id for info in runtime.list()] == ["r"]


@tool(approval=True)
def get_tenant(context: Context) -> str:
    return context.deps


def reply_with_result(request):
    return request.turns[-1].results[0].text


def test_a_run_with_deps_is_not_continued_without_them(runtime, second_runtime):
    agent = create_scripted_agent(ModelError("No key"))
    with pytest.raises(RunError):
        runtime.run(agent, "go", id="r", deps="tenant-a")
    for continue_run in CONTINUATIONS.values():
        assert_refused(second_runtime, lambda: continue_run(second_runtime, agent), r"deps=\.\.\.")  # noqa: B023


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_decision_needs_the_deps_and_reading_does_not(runtime, second_runtime, is_nested):
    agent = create_scripted_agent(
        create_tool_call("get_tenant"), reply_with_result, tools=[get_tenant]
    )
    if is_nested:
        delegation = create_tool_call("agent", prompt="go")
        agent = create_scripted_agent(
            delegation, reply_with_result, name="parent", tools=[agent.as_tool()]
        )
    call_id = runtime.run(agent, "go", id="r", deps="tenant-a").pending[0].call_id
    run = second_runtime.get("r", agent)
    assert_refused(second_runtime, lambda: run.approve(call_id), "started with `deps`")
    assert_refused(second_runtime, lambda: run.deny(call_id), "started with `deps`")
    second_runtime.get("r").approve(call_id)
    assert second_runtime.resume(agent, "r", deps="tenant-a").result().output == "tenant-a"
    assert (
        second_runtime.run(agent, "go", id="r")
        == second_runtime.resume(agent, "r").result()
        == run.result()
    )


def test_a_fork_that_was_given_deps_needs_them_too(runtime):
    agent = create_scripted_agent(lambda request: "ok")
    fork = runtime.get(runtime.run(agent, "go").id, agent, deps="tenant-a").fork(1, "more")
    fork.result()
    with pytest.raises(UsageError, match="started with `deps`"):
        runtime.get(fork.id, agent).send("more")


class AuditedModel(Model):
    request_count = 0

    async def complete(self, request, emit=None):
        self.request_count += 1
        return await super().complete(request, emit)


MODEL_FACTORIES = {
    "subclass": lambda host: AuditedModel("openai-chat/scripted", base_url=host.url),
    "api_key": lambda host: host.model(api_key="sk-tenant-0123456789abcdef"),
    "header": lambda host: host.model(headers={"X-Api-Key": "tenant-0123456789abcdef"}),
    "fallback": lambda host: [host.model(), AuditedModel("openai-chat/m", base_url=host.url)],
}


@pytest.mark.parametrize("create_model", MODEL_FACTORIES.values(), ids=MODEL_FACTORIES)
def test_a_model_instance_is_not_replaced_in_another_runtime(runtime, second_runtime, create_model):
    with FakeProvider("one") as provider:
        agent = Agent("agent", provider.model())  # the same public settings
        run = runtime.start(agent, "go", id="r", model=create_model(provider))
        run.result()
        second_runtime.get("r").send("queued")
        for name in ("send", "fork", "resume"):
            continuation = partial(CONTINUATIONS[name], second_runtime, agent)
            assert_refused(second_runtime, continuation, r"model=\.\.\.")
        provider.script = ["one", "two"]
        assert (
            second_runtime.resume(agent, "r", model=create_model(provider)).result().output == "two"
        )


def test_an_instance_is_not_mistaken_for_the_agents_own_of_the_same_class(runtime, second_runtime):
    agent = create_scripted_agent(lambda request: "the agent's")
    runtime.run(agent, "go", id="r", model=ScriptedModel(lambda request: "the caller's"))
    assert_refused(
        second_runtime,
        lambda: second_runtime.get("r", agent).send("more"),
        "instance of ScriptedModel",
    )
    run = runtime.get("r", agent)
    run.send("more")
    assert run.result().output == run.fork(1, "more").result().output == "the caller's"
    run.send("more", model=agent.model)
    run.result()
    run = second_runtime.get("r", agent)
    run.send("more")
    assert run.result().output == "the agent's"


def test_a_rerun_uses_the_instance_that_it_is_given(runtime, second_runtime):
    agent = Agent("agent")
    with pytest.raises(RunError):
        runtime.run(agent, "go", id="r", model=ScriptedModel(ModelError("No key")))
    assert_refused(
        second_runtime, lambda: second_runtime.run(agent, "go", id="r"), "instance of ScriptedModel"
    )
    assert runtime.run(agent, "go", id="r", model=ScriptedModel("fixed")).output == "fixed"


def test_an_agents_subclass_is_not_rebuilt_as_a_plain_model(runtime, second_runtime):
    with FakeProvider(lambda request: "ok") as provider:
        model = AuditedModel("openai-chat/scripted", base_url=provider.url)
        runtime.run(Agent("agent", model), "go", id="r")
        assert_refused(
            second_runtime,
            lambda: second_runtime.get("r", Agent("agent")).send("more"),
            "AuditedModel",
        )
        run = second_runtime.get("r", Agent("agent", model))
        run.send("more")
        assert (run.result().output, model.request_count) == ("ok", 2)


def test_an_agent_that_names_no_model_keeps_the_instance_from_before_the_handoff(
    runtime, second_runtime
):
    last = Agent("last")
    middle = create_scripted_agent(
        lambda r: create_tool_call("transfer_to_last") if r.step == 1 else "middle's",
        name="middle",
        handoffs=[last],
    )
    first = create_scripted_agent(
        create_tool_call("transfer_to_middle"), lambda request: "first's", handoffs=[middle]
    )
    run = second_runtime.get(runtime.run(first, "go").id, first)
    run.send("more")
    assert run.result().output == "middle's"


def test_a_key_that_the_environment_also_has_needs_no_instance(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-shared-0123456789abcdef")
    assert not Model("openai/m", api_key=key).has_private_settings
    assert Model("openai/m", api_key=f"{key}x").has_private_settings


def test_a_runtime_retains_a_bounded_number_of_instances(runtime, monkeypatch):
    monkeypatch.setattr(model_registry, "MAX_REGISTERED_CHAINS", 1)
    agent = Agent("agent")
    run = runtime.start(agent, "go", id="r", model=ScriptedModel(lambda request: "ok"))
    run.result()
    runtime.delete(runtime.run(agent, "go", model=ScriptedModel("other")).id)
    assert_refused(runtime, lambda: runtime.get("r", agent).send("more"), "cannot restore")
    run.send("more")
    assert run.result().output == "ok"
