"""Run ids, resumes, and the state that a run retains when its agent changes."""

import asyncio
import dataclasses
import sys

import pytest

from outlast import Agent, ModelError, RunError, Runtime, UnknownRunError, UsageError
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
)
from tests.support.fake_provider import FakeProvider


def interrupt_run(journal, agent, gate, **options):
    with pytest.raises(KeyboardInterrupt), Runtime(journal) as runtime:
        runtime.start(agent, "go", id="cut", **options)
        gate.wait()
        raise KeyboardInterrupt
    gate.opened.set()


def test_the_same_id_agent_and_prompt_give_the_stored_result(runtime, second_runtime):
    agent = create_scripted_agent(create_tool_call("add", a=1, b=2), "3", tools=[add])
    first = runtime.run(agent, "go", id="once")
    assert (
        second_runtime.run(agent, "go", id="once")
        == first
        == second_runtime.resume(agent, "once").result()
    )
    assert len(agent.model.requests) == 2


def test_another_prompt_or_agent_under_one_id_is_an_error(runtime):
    runtime.run(create_scripted_agent("done"), "go", id="taken")
    with pytest.raises(UsageError, match="another prompt"):
        runtime.run(create_scripted_agent("done"), "stop", id="taken")
    with pytest.raises(UsageError, match="belongs to agent 'agent'"):
        runtime.run(create_scripted_agent("done", name="stranger"), "go", id="taken")
    with pytest.raises(UsageError, match="belongs to agent 'agent'"):
        runtime.resume(create_scripted_agent("done", name="stranger"), "taken")


def test_a_failed_run_continues_once_the_cause_is_fixed(runtime):
    first = create_tool_call("add", a=1, b=2)
    with pytest.raises(RunError, match="The key was refused") as failure:
        runtime.run(
            create_scripted_agent(first, ModelError("The key was refused."), tools=[add]),
            "go",
            id="r",
        )
    assert isinstance(failure.value.__cause__, ModelError)
    assert runtime.get("r").status == "failed"

    fixed_agent = create_scripted_agent(first, "3", tools=[add])
    assert runtime.run(fixed_agent, "go", id="r").output == "3"
    assert len(fixed_agent.model.requests) == 1


def test_a_second_runtime_follows_a_live_run(runtime, second_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    runtime.start(agent, "go", id="live")
    gate.wait()
    followers = [second_runtime.resume(agent, "live"), second_runtime.start(agent, "go", id="live")]
    assert followers[0].status == "running"
    gate.opened.set()
    assert [follower.result().output for follower in followers] == ["done", "done"]
    assert (gate.calls, len(agent.model.requests)) == (1, 2)


def test_an_agent_without_a_required_tool_is_rejected_and_nothing_is_written(
    journal, second_runtime
):
    gate = BlockingTool(on_crash="retry")
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    interrupt_run(journal, agent, gate)
    history_before = second_runtime.get("cut").history()
    agent_without_tool = dataclasses.replace(agent, tools=[add])
    for continue_run in (
        lambda: second_runtime.resume(agent_without_tool, "cut"),
        lambda: second_runtime.run(agent_without_tool, "go", id="cut"),
    ):
        with pytest.raises(UsageError, match=r"needs tool 'hold'\. Add it to Agent"):
            continue_run()
    assert second_runtime.get("cut").history() == history_before
    assert second_runtime.resume(agent, "cut").result().output == "done"


def test_the_setup_is_journaled_only_when_instructions_or_tools_change(runtime):
    agent = create_scripted_agent(lambda request: "ok", instructions="Old.")
    run = runtime.start(agent, "one")
    run.result()
    run.send("two")
    run.result()
    assert len(filter_events(run, "agent_set")) == 1

    run = runtime.resume(dataclasses.replace(agent, instructions="New.", tools=[add]), run.id)
    run.send("three")
    run.result()
    setup = filter_events(run, "agent_set")[-1].setup
    assert (setup.instructions, setup.tools[0].name) == ("New.", "add")
    assert get_last_request(agent).instructions == "New."


def test_a_resumed_run_keeps_its_model_unless_the_agent_names_another(
    runtime, second_runtime, fake_provider
):
    fake_provider.script = [lambda request: "from the default"]
    with (
        FakeProvider(lambda r: "from the first") as first,
        FakeProvider(lambda r: "from the second") as second,
    ):

        def send_and_get_output(agent):
            run = second_runtime.resume(agent, "chat")
            run.send("more")
            return run.result().output

        runtime.run(Agent("agent", first.model(temperature=0.5)), "go", id="chat")
        assert send_and_get_output(Agent("agent")) == "from the first"
        assert first.requests[-1]["temperature"] == 0.5
        assert send_and_get_output(Agent("agent", second.model())) == "from the second"
        assert send_and_get_output(Agent("agent")) == "from the second"


def test_a_model_override_persists_across_resumes(runtime, second_runtime):
    with (
        FakeProvider(lambda request: "own") as agent_provider,
        FakeProvider(lambda request: "chosen") as override_provider,
    ):
        agent = Agent("agent", agent_provider.model())
        assert runtime.run(agent, "go", id="r", model=override_provider.model()).output == "chosen"
        run = second_runtime.resume(agent, "r")
        run.send("more")
        assert run.result().output == "chosen"
        run.send("more", model=agent_provider.model())
        assert run.result().output == "own"


def test_an_unknown_id_raises_an_error_that_names_it(runtime):
    with pytest.raises(UnknownRunError, match=r"no run 'ghost'.*outlast runs"):
        runtime.get("ghost")
    with pytest.raises(UnknownRunError):
        runtime.resume(create_scripted_agent("done"), "ghost")
    with pytest.raises(UnknownRunError):
        runtime.delete("\ud800")


@pytest.mark.skipif(sys.platform == "win32", reason="the working directory can't be removed")
def test_a_run_needs_no_working_directory(runtime, tmp_path, monkeypatch):
    (removed_directory := tmp_path / "gone").mkdir()
    monkeypatch.chdir(removed_directory)
    removed_directory.rmdir()
    assert runtime.run(create_scripted_agent("done"), "go").output == "done"


async def test_a_rejected_get_does_not_keep_an_abandoned_run_active(async_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    waiting = asyncio.create_task(async_runtime.run(agent, "go", id="r"))
    await asyncio.to_thread(gate.wait)
    with pytest.raises(UsageError, match="belongs to agent"):
        await async_runtime.get("r", create_scripted_agent(name="another"))
    waiting.cancel()
    await asyncio.wait([waiting])
    assert await (await async_runtime.get("r")).status == "interrupted"
    gate.opened.set()


@pytest.mark.parametrize("id", ["", "a\nb", "a\0", "x" * 201, 7, "\ud800"])
def test_an_invalid_id_is_rejected(runtime, id):
    with pytest.raises(UsageError, match="id must be a str"):
        runtime.start(create_scripted_agent("done"), "go", id=id)


def test_any_printable_id_maps_to_a_directory_inside_the_journals(runtime):
    ids = ["../../up", "it's; DROP TABLE runs", "日本語 100%", "Case", "case"]
    runs = [runtime.start(create_scripted_agent("done"), "go", id=id) for id in ids]
    assert [run.result().id for run in runs] == ids
    assert len({run.folder.parent for run in runs}) == 1
    assert len({run.folder.name.lower() for run in runs}) == len(ids)


def test_list_is_newest_first_with_resolved_statuses(journal, second_runtime):
    gate = BlockingTool()
    interrupt_run(
        journal, create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool]), gate
    )
    second_runtime.run(create_scripted_agent("done", name="second"), "the prompt", id="fine")

    completed_info, interrupted_info = second_runtime.list()
    assert (
        completed_info.id,
        completed_info.status,
        completed_info.prompt,
        completed_info.steps,
    ) == ("fine", "completed", "the prompt", 1)
    assert (interrupted_info.id, interrupted_info.status, interrupted_info.model) == (
        "cut",
        "interrupted",
        "scripted",
    )
    assert (
        second_runtime.list(status="interrupted")
        == second_runtime.list(prefix="cu")
        == [interrupted_info]
    )
    assert second_runtime.list(agent="second") == second_runtime.list(1) == [completed_info]
    assert second_runtime.list(status="running") == second_runtime.list(prefix="%") == []


def test_attaching_with_another_model_applies_it_to_sub_agents(runtime):
    def reply(request):
        should_delegate = request.get("tools") and len(request["messages"]) == 1
        return create_tool_call("child", prompt="go") if should_delegate else "done"

    parent = Agent("parent", tools=[Agent("child").as_tool()])
    with (
        FakeProvider(lambda r: reply(r) if r.get("tools") else 401) as failing_provider,
        FakeProvider(reply) as working_provider,
    ):
        with pytest.raises(RunError, match="Sub-agent child"):
            runtime.run(parent, "go", id="r", model=failing_provider.model())
        assert runtime.run(parent, "go", id="r", model=working_provider.model()).output == "done"
        assert (len(failing_provider.requests), len(working_provider.requests)) == (2, 2)


def test_a_failed_run_follows_its_model_to_a_corrected_address(runtime, fake_provider, monkeypatch):
    fake_provider.script = [404]
    with pytest.raises(RunError, match="base_url"):
        runtime.run(Agent("agent"), "go", id="r")
    with FakeProvider("Found.") as corrected_provider:
        monkeypatch.setenv("OUTLAST_BASE_URL", corrected_provider.url)
        assert runtime.resume(Agent("agent"), "r").result().output == "Found."
