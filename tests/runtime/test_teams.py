import dataclasses
import threading
from contextlib import asynccontextmanager, nullcontext

import pytest

from outlast import Agent, Context, ModelError, Reply, RunError, Usage, UsageError, tool
from outlast.core.events import ChildEvent
from outlast.core.tool_calls import MAX_SUBAGENT_DEPTH
from outlast.core.toolset import Kit, Toolset
from outlast.testing import ScriptedModel
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
    summarize_turns,
)
from tests.support.environment import wait_until


def create_parent(child, call_count=1, name="parent"):
    child_calls = [
        create_tool_call(child.name, prompt=f"task {number}") for number in range(call_count)
    ]
    return create_scripted_agent(child_calls, "delegated", name=name, tools=[child.as_tool()])


def test_a_sub_agent_is_a_child_run_whose_events_and_cost_reach_the_parent(runtime):
    child = create_scripted_agent(Reply("found", usage=Usage(1000, 100, cost=0.5)), name="finder")
    parent, events = create_parent(child), []
    result = runtime.run(parent, "go", on_event=events.append)

    (spec,) = get_last_request(parent).tools
    assert (spec.name, list(spec.parameters["properties"])) == ("finder", ["prompt"])
    assert child.as_tool().timeout is None
    assert list_call_results(get_last_request(parent))[0].text == "found"
    assert result.usage.cost == 0.5 and result.usage.input_tokens > 1000
    (started,) = filter_events(runtime.get(result.id), "tool_started")
    assert started.child.endswith(started.call_id.removeprefix("call_"))
    assert [info.id for info in runtime.list()] == [result.id]
    assert [(i.id, i.prompt) for i in runtime.list(parent=result.id)] == [(started.child, "task 0")]
    assert "text_delta" in [event.event.type for event in events if isinstance(event, ChildEvent)]


def test_children_run_in_parallel_with_the_parents_deps_and_model(runtime):
    barrier = threading.Barrier(20, timeout=30)

    def wait_for_all(context: Context) -> str:
        barrier.wait()
        return context.deps

    def reply(request):
        if results := list_call_results(request):
            return results[0].text
        if request.tools[0].name == "wait_for_all":
            return create_tool_call("wait_for_all")
        return [create_tool_call("child", prompt="x")] * 20

    child = Agent("child", tools=[wait_for_all])
    parent = Agent("parent", ScriptedModel(reply), [child.as_tool()])
    assert runtime.run(parent, "go", deps="shared").output == "shared"


@pytest.mark.parametrize("decided_on", ["root", "child"])
def test_a_nested_approval_request_propagates_to_the_root_run(runtime, second_runtime, decided_on):
    worker = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", name="worker", tools=[tool(add, approval=True)]
    )
    root = create_parent(create_parent(worker, name="lead"))
    result = runtime.run(root, "go")
    (pending,) = result.pending
    assert (result.status, pending.name) == ("waiting", "add")

    second_runtime.get(result.id if decided_on == "root" else pending.run_id).approve(
        pending.call_id
    )
    assert second_runtime.get(result.id).status == "queued"
    assert second_runtime.resume(root, result.id).result().output == "delegated"
    assert len(worker.model.requests) == 2


def test_cancelling_the_parent_cancels_its_children_and_counts_their_cost(runtime, second_runtime):
    gate = BlockingTool()
    priced_reply = Reply(tool_calls=[create_tool_call("hold")], usage=Usage(1, 1, cost=0.25))
    run = runtime.start(
        create_parent(
            create_scripted_agent(priced_reply, name="slow", tools=[gate.tool]), call_count=2
        ),
        "go",
    )
    wait_until(lambda: gate.calls == 2)
    second_runtime.get(run.id).cancel()
    assert (run.result().status, run.result().usage.cost) == ("cancelled", 0.5)
    assert [info.status for info in runtime.list(parent=run.id)] == ["cancelled"] * 2
    gate.opened.set()


def test_cancelling_a_waiting_child_lets_the_parent_continue(runtime):
    child = create_scripted_agent(
        create_tool_call("add", a=1, b=2), name="child", tools=[tool(add, approval=True)]
    )
    parent = create_parent(child)
    result = runtime.run(parent, "go")
    runtime.get(result.pending[0].run_id).cancel()
    assert runtime.resume(parent, result.id).result().output == "delegated"
    assert "did not finish (cancelled)" in list_call_results(get_last_request(parent))[0].text


def test_a_childs_model_error_fails_the_parent_and_both_resume_after_the_fix(runtime):
    first = create_tool_call("add", a=1, b=2)
    child = create_scripted_agent(
        first, ModelError("The key was refused."), name="child", tools=[add]
    )
    parent = create_parent(child)
    with pytest.raises(RunError, match="Sub-agent child: The key was refused"):
        runtime.run(parent, "go", id="team")
    child.model.script = [None, "3"]
    assert runtime.run(parent, "go", id="team").output == "delegated"
    assert len(runtime.list(parent="team")) == 1


def test_a_childs_failure_preserves_the_results_of_other_calls(runtime):
    gate, child = BlockingTool(), create_scripted_agent(ModelError("No credit."), name="child")
    calls = [create_tool_call("hold"), create_tool_call("child", prompt="go")]
    run = runtime.start(create_scripted_agent(calls, tools=[gate.tool, child.as_tool()]), "go")
    wait_until(lambda: runtime.list(parent=run.id, status="failed"))
    gate.opened.set()
    assert run.outcome().status == "failed"
    assert [event.output for event in filter_events(run, "tool_finished")] == ["through"]


def test_depth_is_bounded(runtime):
    class RecursiveToolset(Toolset):
        def open(self, scope):
            return nullcontext(Kit([agent.as_tool()]))

    agent = create_scripted_agent(
        create_tool_call("agent", prompt="deeper"),
        lambda request: list_call_results(request)[0].text,
        tools=[RecursiveToolset()],
    )
    assert f"at most {MAX_SUBAGENT_DEPTH} deep" in runtime.run(agent, "go").output


def test_a_handoff_transfers_the_conversation_both_ways_and_survives_a_resume(
    runtime, second_runtime
):
    billing = create_scripted_agent(
        None, "Refunded.", create_tool_call("transfer_to_triage"),
        name="billing", instructions="You bill.", tools=[add], handoffs=[lambda: triage],
    )  # fmt: skip
    triage = create_scripted_agent(
        create_tool_call("transfer_to_billing"),
        None,
        None,
        "Hello again.",
        name="triage",
        handoffs=[billing],
    )
    result = runtime.run(triage, "Refund me")
    assert result.output == "Refunded."
    assert get_last_request(billing).instructions == "You bill."
    assert summarize_turns(get_last_request(billing)) == [
        "Refund me",
        "calls transfer_to_billing",
        "results ok",
    ]

    with pytest.raises(UsageError, match="no handoff to"):
        second_runtime.resume(create_scripted_agent(name="triage"), result.id)
    run = second_runtime.resume(triage, result.id)
    run.send("Something else")
    assert run.result().output == "Hello again."
    assert [event.agent for event in filter_events(run, "handed_off")] == ["billing", "triage"]


def test_a_handoff_beside_other_calls_lets_them_finish_first(runtime):
    second = create_scripted_agent(None, "Taken over.", name="second")
    calls = [
        create_tool_call("transfer_to_second"),
        create_tool_call("add", a=1, b=2),
        create_tool_call("transfer_to_second"),
    ]
    assert (
        runtime.run(create_scripted_agent(calls, tools=[add], handoffs=[second]), "go").output
        == "Taken over."
    )
    assert summarize_turns(get_last_request(second))[-1] == "results invalid ok ok"


def test_children_share_the_parents_remaining_budget(runtime):
    def reply_with_usage(request):
        return Reply(tool_calls=[create_tool_call("add", a=1, b=1)], usage=Usage(100, 0, cost=0.0))

    parent = create_parent(
        create_scripted_agent(reply_with_usage, name="child", tools=[add]), call_count=2
    )
    result = runtime.run(dataclasses.replace(parent, max_tokens=1000), "go")
    assert result.status == "stopped" and 1000 <= result.usage.total_tokens < 1200


def test_a_childs_earlier_events_are_not_forwarded_after_a_resume(runtime, second_runtime):
    parent = create_parent(
        create_scripted_agent(
            create_tool_call("add", a=1, b=2), "3", name="child", tools=[tool(add, approval=True)]
        )
    )
    result = runtime.run(parent, "go")
    runtime.get(result.id).approve(result.pending[0].call_id)
    events = []
    second_runtime.run(parent, "go", id=result.id, on_event=events.append)
    child_event_types = [event.event.type for event in events if isinstance(event, ChildEvent)]
    assert "tool_finished" in child_event_types and "approval_requested" not in child_event_types


async def test_a_decision_that_arrives_as_the_child_becomes_idle_is_not_missed(async_runtime):
    class ApproveOnClose(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            yield Kit([tool(add, approval=True)])
            child = await async_runtime.get(scope.run_id)
            for pending in (await child.state()).pending:
                await child.approve(pending.call_id)

    child = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", name="child", tools=[ApproveOnClose()]
    )
    assert (await async_runtime.run(create_parent(child), "go")).output == "delegated"
