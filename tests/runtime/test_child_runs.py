"""`Context.run_agent`."""

import asyncio
import signal
import sys

import pytest

from outlast import (
    Context,
    ModelError,
    Reply,
    Usage,
    UsageError,
    check_answer,
    check_call,
    check_prompt,
    tool,
    workflow,
)
from outlast.testing import crash_test, replay
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.support.environment import wait_until
from tests.support.processes import run_process

COST = Usage(10, 5, cost=1.0)


def create_echo(name="echo", **options):
    def echo_prompt(request):
        return Reply(request.turns[0].text.upper(), usage=COST)

    return create_scripted_agent(echo_prompt, name=name, **options)


def create_clerk(refunds, **options):
    def refund() -> str:
        refunds.append(True)
        return "Refunded"

    script = Reply(tool_calls=[create_tool_call("refund")], usage=COST), Reply("Paid", usage=COST)
    return create_scripted_agent(
        *script, name="clerk", tools=[tool(refund, approval=True, **options)]
    )


def create_parent(function, agent_options=None, **options):
    delegate = tool(function, name="delegate", **options)
    script = create_tool_call("delegate"), "Done"
    return create_scripted_agent(*script, tools=[delegate], **agent_options or {})


def get_tool_result(agent):
    return list_call_results(get_last_request(agent))[0]


def list_children(runtime, run):
    child_ids = dict.fromkeys(event.child for event in filter_events(run, "child_run_started"))
    return list(map(runtime.get, child_ids))


def export_run(runtime, run, tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_bytes(runtime.export(run.id))
    return path


def test_children_share_the_parent_and_report_their_cost(runtime, tmp_path):
    seen = []
    guardrail = check_prompt(lambda text, context: seen.append((context.deps, context.metadata)))
    echo = create_echo(guardrails=[guardrail])

    async def delegate(context: Context) -> str:
        first = await context.run_agent(echo, "a")
        others = await asyncio.gather(*(context.run_agent(echo, text) for text in "abc"))
        return "".join(result.output for result in [first, *others])

    agent = create_parent(delegate)
    run = runtime.start(agent, "Go", deps=7, metadata={"user": "ana"})
    assert run.result().usage.cost == run.info().cost == 4
    assert get_tool_result(agent).text == "AABC"
    assert seen == [(7, {"user": "ana"})] * 4
    assert [child.info().parent for child in list_children(runtime, run)] == [run.id] * 4
    path = export_run(runtime, run, tmp_path)
    for run_tools in False, True:
        assert replay(agent, path, run_tools=run_tools, deps=7).usage.cost == 4
    assert len(echo.model.requests) == 4
    runtime.delete(run.id)
    assert runtime.list() == []


def test_parallel_children_split_the_remaining_budget(runtime):
    reply = Reply(tool_calls=[create_tool_call("missing")], usage=COST)
    spender = create_scripted_agent(lambda request: reply, name="spender")

    async def delegate(context: Context) -> None:
        results = await asyncio.gather(*(context.run_agent(spender, text) for text in "ab"))
        assert [(item.status, item.usage.cost) for item in results] == [("stopped", 2)] * 2

    run = runtime.start(create_parent(delegate, {"max_cost": 4}), "Go")
    assert (run.result().status, run.result().usage.cost) == ("stopped", 4)
    assert filter_events(run, "tool_finished")[0].outcome == "ok"


def test_cancelling_the_parent_cancels_its_children(runtime):
    blocker = BlockingTool()
    reply = Reply(tool_calls=[create_tool_call("hold")], usage=COST)
    child = create_scripted_agent(reply, name="child", tools=[blocker.tool])

    async def delegate(context: Context) -> None:
        await context.run_agent(child, "Hold")

    run = runtime.start(create_parent(delegate), "Go")
    blocker.wait()
    run.cancel()
    blocker.opened.set()
    assert (run.result().status, run.result().usage.cost) == ("cancelled", 1)
    assert [child.status for child in list_children(runtime, run)] == ["cancelled"]


def test_child_that_its_tool_abandons_is_cancelled_and_counted(runtime):
    is_started = asyncio.Event()

    async def hang() -> None:
        is_started.set()
        await asyncio.Event().wait()

    reply = Reply(tool_calls=[create_tool_call("hang")], usage=COST)
    child = create_scripted_agent(reply, name="child", tools=[hang])

    async def delegate(context: Context) -> None:
        task = asyncio.create_task(context.run_agent(child, "Hang"))
        await is_started.wait()
        task.cancel()

    run = runtime.start(create_parent(delegate), "Go")
    assert (run.result().output, run.result().usage.cost) == ("Done", 1)
    assert [child.status for child in list_children(runtime, run)] == ["cancelled"]


def test_failed_child_raises_in_the_tool(runtime):
    child = create_scripted_agent(ModelError("No credit"), name="child")

    def delegate(context: Context) -> None:
        asyncio.run(context.run_agent(child, "Go"))

    agent = create_parent(delegate)
    assert runtime.run(agent, "Go").output == "Done"
    assert get_tool_result(agent).outcome == "error"
    assert "No credit" in get_tool_result(agent).text


def test_tool_continues_in_place_after_its_children_are_approved(runtime, tmp_path):
    refunds, entries = [], []
    clerk = create_clerk(refunds)

    async def delegate(context: Context) -> str:
        entries.append(True)
        results = await asyncio.gather(*(context.run_agent(clerk, text) for text in "ab"))
        return " ".join(result.output for result in results)

    agent = create_parent(delegate)
    run = runtime.start(agent, "Go")
    first, second = run.result().pending
    run.approve(first.call_id)
    assert run.result().pending == [second]
    run.deny(second.call_id)
    assert (run.result().output, run.result().usage.cost) == ("Done", 4)
    assert (get_tool_result(agent).text, len(entries), len(refunds)) == ("Paid Paid", 1, 1)
    assert replay(agent, export_run(runtime, run, tmp_path), run_tools="delegate").output == "Done"


@pytest.mark.parametrize("on_crash", ["retry", "report"])
def test_another_process_restarts_a_waiting_tool_only_with_consent(
    runtime, second_runtime, on_crash
):
    refunds, entries = [], []
    clerk = create_clerk(refunds)

    async def delegate(context: Context) -> str:
        entries.append(True)
        return (await context.run_agent(clerk, "Pay")).output

    agent = create_parent(delegate, on_crash=on_crash)
    (pending,) = runtime.run(agent, "Go", id="run").pending
    run = second_runtime.get("run", agent)
    run.approve(pending.call_id)
    if on_crash == "report":
        (pending,) = run.result().pending
        assert (pending.name, pending.reason, len(entries)) == ("delegate", "in_doubt", 1)
        run.approve(pending.call_id)
    assert (run.result().output, run.result().usage.cost) == ("Done", 2)
    assert (len(entries), len(refunds), len(clerk.model.requests)) == (2, 1, 2)


@pytest.mark.parametrize("check", [check_prompt, check_call, check_answer])
def test_guardrail_waits_for_its_child(runtime, second_runtime, check, tmp_path):
    refunds = []
    clerk = create_clerk(refunds)

    async def consult(value, context):
        return all([(await context.run_agent(clerk, text)).output == "Paid" for text in "ab"])

    agent = create_parent(lambda: None, {"guardrails": [check(consult)]})
    runtime.run(agent, "Go", id="run")
    run = second_runtime.get("run", agent)
    for _ in range(2):
        (pending,) = run.result().pending
        run.approve(pending.call_id)
    assert (run.result().output, run.result().usage.cost, len(refunds)) == ("Done", 4, 2)
    assert replay(agent, export_run(runtime, run, tmp_path)).output == "Done"


def test_approval_of_a_child_expires(runtime):
    refunds = []
    clerk = create_clerk(refunds, approval_timeout=0.001)

    async def delegate(context: Context) -> str:
        return (await context.run_agent(clerk, "Pay")).output

    agent = create_parent(delegate)
    wait_until(lambda: runtime.run(agent, "Go", id="run").status == "completed")
    assert (get_tool_result(agent).text, refunds) == ("Paid", [])


KILLED_SCRIPT = """
import asyncio, os, sys
from outlast import Agent, Context, Runtime, ToolCall, tool
from outlast.testing import ScriptedModel

def echo_prompt(request):
    text = request.turns[0].text
    print(text, flush=True)
    if text == "c" and sys.argv[2] == "kill":
        os.kill(os.getpid(), 9)
    return text.upper()

echo = Agent("echo", ScriptedModel(echo_prompt))

@tool(on_crash="retry", final=True)
async def delegate(context: Context) -> str:
    results = await asyncio.gather(*(context.run_agent(echo, text) for text in "ab"))
    results.append(await context.run_agent(echo, "c"))
    return "".join(result.output for result in results)

with Runtime(sys.argv[1]) as runtime:
    agent = Agent("lead", ScriptedModel(ToolCall("delegate")), [delegate])
    print(runtime.run(agent, "Go", id="run").output)
"""


def test_retried_tool_reattaches_after_a_kill(journal):
    killed = run_process(sys.executable, "-c", KILLED_SCRIPT, journal, "kill")
    assert (killed.returncode, sorted(killed.stdout.split())) == (-signal.SIGKILL, ["a", "b", "c"])
    resumed = run_process(sys.executable, "-c", KILLED_SCRIPT, journal, "resume")
    assert resumed.stdout.split() == ["c", "ABC"], resumed.stderr


@pytest.mark.exhaustive
def test_crash_test_resumes_children_at_every_point():
    echo = create_echo()

    async def delegate(context: Context) -> str:
        return (await context.run_agent(echo, "a")).output

    report = crash_test(create_parent(delegate, on_crash="retry"), "Go")
    assert (report.unfinished, report.repeated, report.in_doubt) == ([], ["delegate"], [])


async def test_run_agent_requires_a_run():
    with pytest.raises(UsageError, match="only available in a tool or a guardrail"):
        await Context("", "").run_agent(create_echo(), "a")


def test_tool_that_is_a_workflow_step_has_children(runtime):
    refunds = []
    clerk = create_clerk(refunds)

    @tool(on_crash="retry")
    async def delegate(context: Context) -> str:
        return (await context.run_agent(clerk, "Pay")).output

    @workflow
    async def pay(context) -> str:
        return await context.run_step(delegate)

    run = runtime.start(pay)
    (pending,) = run.result().pending
    run.approve(pending.call_id)
    assert (run.result().output, run.result().usage.cost, refunds) == ("Paid", 2, [True])


def test_keyboard_interrupt_in_a_tool_leaves_the_runtime_usable(runtime):
    async def interrupt(context: Context) -> None:
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runtime.run(create_parent(interrupt), "Go")
    assert runtime.run(create_echo(), "a").output == "A"
