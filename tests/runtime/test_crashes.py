"""The durability guarantees, under `kill -9`."""

import asyncio
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from outlast import AsyncRuntime, Context, Runtime, tool
from outlast.core import events as e
from outlast.core.errors import OwnershipLostError
from outlast.core.tool_calls import MAX_CRASHES
from outlast.journal.queries import RunFilter, list_runs
from tests.runtime import killable
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.support.environment import wait_until
from tests.support.processes import kill_process, run_process, start_process


def read_effects():
    file = Path("effects")
    return file.read_text().splitlines() if file.exists() else []


async def read_histories(runtime):
    runs = await list_runs(await runtime.get_journal(), RunFilter(), order_by=None)
    return {info.id: await (await runtime.get(info.id)).history() for info in runs}


async def resume_and_verify(journal, scenario):
    async with AsyncRuntime(journal) as runtime:
        before, effect_count = await read_histories(runtime), len(read_effects())
        assert (await killable.run_scenario(runtime, scenario)).output == "done"
        after, new_effects = await read_histories(runtime), read_effects()[effect_count:]
        await runtime.delete("run")

    for id, events in before.items():
        assert after[id][: len(events)] == events
        replies = sum(isinstance(event, e.ModelReplied) for event in events)
        assert not {f"request {id} {step}" for step in range(replies)} & set(new_effects)
        finished = {event.call_id for event in events if isinstance(event, e.ToolFinished)}
        assert not finished & {line.split()[2] for line in new_effects}

    events = [event for history in after.values() for event in history]
    results = {event.call_id: event for event in events if isinstance(event, e.ToolFinished)}
    executions = Counter(
        tuple(line.split()[1:]) for line in read_effects() if line.startswith("call")
    )
    replies = [event.reply for event in events if isinstance(event, e.ModelReplied)]
    requested = [
        item for reply in replies for item in reply.tool_calls if "label" in item.arguments
    ]
    assert {call_id for _, call_id in executions} <= {tool_call.call_id for tool_call in requested}
    started = [
        event.call_id
        for run in before.values()
        for event in run
        if isinstance(event, e.ToolStarted)
    ]
    for tool_call in requested:
        execution_count, outcome = (
            executions[tool_call.arguments["label"], tool_call.call_id],
            results[tool_call.call_id].outcome,
        )
        if tool_call.name == "retry":
            assert outcome == "ok" and 1 <= execution_count <= 1 + (tool_call.call_id in started)
        elif outcome == "unknown":
            assert tool_call.call_id in started and execution_count <= 1
        else:
            assert (outcome, execution_count) == ("ok", 1)
    return {result.outcome for result in results.values()}


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "kill_timing"), [("parallel", "before"), ("parallel", "after"), ("team", "after")]
)
def test_a_kill_at_every_journal_write_repeats_nothing(journal, scenario, kill_timing):
    outcomes = set()
    for write_index in count(1):
        Path("effects").unlink(missing_ok=True)
        killed_process = run_process(
            sys.executable, killable.__file__, journal, scenario, write_index, kill_timing
        )
        assert killed_process.stderr == ""
        if killed_process.stdout == "done\n":
            break
        outcomes |= asyncio.run(resume_and_verify(journal, scenario))
    assert write_index > 15
    assert outcomes == {"ok", "unknown"}


def test_processes_that_race_to_resume_execute_each_call_once(journal):
    arguments = [sys.executable, killable.__file__, journal, "steps"]
    assert run_process(*arguments, 5, "after").returncode != 0  # after the first step completes
    processes = [start_process(*arguments, 0, "never") for _ in range(3)]
    assert [process.communicate() for process in processes] == [("done\n", "")] * 3
    assert len(read_effects()) == len(set(read_effects())) == 31 + 60


def test_a_follower_takes_over_when_the_owner_is_killed(journal, runtime):
    owner = start_process(sys.executable, killable.__file__, journal, "stuck", 0, "never")
    try:
        wait_until(lambda: len(read_effects()) == 2)
        watcher, follower = (
            runtime.get("run"),
            runtime.resume(killable.create_blocking_agent(), "run"),
        )
        assert watcher.status == "running" and not filter_events(watcher, "run_resumed")
    finally:
        kill_process(owner)
    assert follower.result().output == "done"
    assert [event.outcome for event in filter_events(follower, "tool_finished")] == ["unknown"]


def test_a_watcher_detects_that_the_owner_was_killed(journal, runtime):
    owner = start_process(sys.executable, killable.__file__, journal, "stuck", 0, "never")
    wait_until(lambda: len(read_effects()) == 2)
    run = runtime.get("run")
    for event in run.events():
        if event.type == "tool_started":
            kill_process(owner)
    assert run.result().status == run.status == "interrupted"


def crash_during_call(journal, agent, gate):
    gate.entered.clear()
    with pytest.raises(KeyboardInterrupt), Runtime(journal) as runtime:
        runtime.start(agent, "go", id="crashed")
        gate.wait()
        raise KeyboardInterrupt


def test_a_call_in_doubt_is_reported_by_default(journal, second_runtime):
    gate = BlockingTool(retries=3)
    agent = create_scripted_agent(create_tool_call("hold"), "I will check.", tools=[gate.tool])
    crash_during_call(journal, agent, gate)
    gate.opened.set()
    assert second_runtime.resume(agent, "crashed").result().output == "I will check."
    (result,) = list_call_results(get_last_request(agent))
    assert gate.calls == 1 and "unknown" in result.text and "Check before" in result.text


def test_retry_stops_after_three_crashes(journal, second_runtime):
    gate = BlockingTool(on_crash="retry")
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    for _ in range(MAX_CRASHES):
        crash_during_call(journal, agent, gate)
    gate.opened.set()
    second_runtime.resume(agent, "crashed").result()
    assert (gate.calls, list_call_results(get_last_request(agent))[0].outcome) == (3, "unknown")


@pytest.mark.parametrize(
    ("decision", "calls", "outcome"), [("approve", 2, "ok"), ("deny", 1, "unknown")]
)
def test_on_crash_ask_waits_for_a_user_decision(journal, second_runtime, decision, calls, outcome):
    gate = BlockingTool(on_crash="ask")
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    crash_during_call(journal, agent, gate)
    gate.opened.set()
    run = second_runtime.resume(agent, "crashed")
    (pending,) = run.result().pending
    assert pending.reason == "in_doubt"
    getattr(run, decision)(pending.call_id)
    run.result()
    assert (gate.calls, list_call_results(get_last_request(agent))[0].outcome) == (calls, outcome)


async def test_a_fenced_driver_cannot_write_or_start_a_tool(async_runtime, journal):
    entered, fenced, later_calls = asyncio.Event(), asyncio.Event(), []

    async def first(context: Context) -> None:
        entered.set()
        await fenced.wait()
        with pytest.raises(OwnershipLostError):
            await context.scope.note("key", "value")

    tools = [tool(first, in_order=True), tool(lambda: later_calls.append(1), name="second")]
    run = await async_runtime.start(
        create_scripted_agent([create_tool_call("first"), create_tool_call("second")], tools=tools),
        "go",
    )
    await entered.wait()
    async with AsyncRuntime(journal) as new_owner:  # as if the lock had been lost
        await (await (await new_owner.engine()).load_log(run.id)).append(
            e.RunResumed(after_crash=True)
        )
    fenced.set()

    assert (await run.result()).status == "interrupted"
    assert ((await run.history())[-1].type, later_calls) == ("run_resumed", [])


async def test_a_fenced_driver_cancels_its_model_request(async_runtime, journal):
    requested = asyncio.Event()

    async def block_forever(request):
        requested.set()
        await asyncio.Future()

    run = await async_runtime.start(create_scripted_agent(block_forever), "go")
    await requested.wait()
    async with AsyncRuntime(journal) as new_owner:
        await (await (await new_owner.engine()).load_log(run.id)).append(
            e.RunResumed(after_crash=True)
        )
    assert (await run.result()).status == "interrupted"


async def test_a_cancellation_journaled_before_the_reply_starts_no_call(async_runtime, journal):
    async def cancel_before_reply(request):
        await (await (await other.engine()).load_log("r")).append(e.CancelRequested())
        return create_tool_call("hold")

    gate = BlockingTool()
    async with AsyncRuntime(journal) as other:
        result = await async_runtime.run(
            create_scripted_agent(cancel_before_reply, tools=[gate.tool]), "go", id="r"
        )
        types = [event.type for event in await (await other.get("r")).history()]
    assert (result.status, gate.calls) == ("cancelled", 0) and "tool_started" not in types


def test_a_tool_gets_its_arguments_as_a_resume_would_read_them(runtime):
    received_texts = []
    agent = create_scripted_agent(
        create_tool_call("see", text="a\0"),
        "done",
        tools=[tool(lambda text: received_texts.append(text), name="see")],
    )
    runtime.run(agent, "go")
    assert received_texts == ["a\ufffd"]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("error_type", [Crash, KeyboardInterrupt])
def test_a_base_exception_counts_as_a_crash_and_propagates(runtime, error_type):
    executions = []

    def raise_error() -> None:
        executions.append(1)
        raise error_type

    agent = create_scripted_agent(create_tool_call("raise_error"), "done", tools=[raise_error])
    with pytest.raises(error_type):
        runtime.run(agent, "go", id="r")
    assert runtime.get("r").status == "interrupted"
    assert runtime.run(agent, "go", id="r").output == "done"
    assert (executions, list_call_results(get_last_request(agent))[0].outcome) == ([1], "unknown")


def test_a_call_whose_task_is_cancelled_from_outside_is_not_run_again(runtime):
    executions = []

    async def cancel_own_task() -> None:
        executions.append(asyncio.current_task().cancel())
        await asyncio.sleep(60)

    agent = create_scripted_agent(
        create_tool_call("cancel_own_task"), "done", tools=[cancel_own_task]
    )
    assert runtime.run(agent, "go").output == "done"
    assert (len(executions), list_call_results(get_last_request(agent))[0].outcome) == (
        1,
        "unknown",
    )
