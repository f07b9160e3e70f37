"""A script that starts a run by id gives the same outputs when it is executed again."""

import asyncio
import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from outlast import AsyncRuntime, ModelError, RunError, Runtime, UsageError, tool
from outlast.core import events as e
from tests.runtime import rerun_script
from tests.runtime.test_crashes import read_effects, read_histories
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    summarize_turns,
)
from tests.support.processes import start_process

EXPECTED_OUTPUTS = [
    ["shop 0: one"],
    ["completed", "shop 1: again", []],
    ["completed", "other 2: again", []],
    ["waiting", None, ["pay"]],
    ["completed", 'other 4: (A person changed the arguments to {"amount":4}.)\npaid 4', []],
    ["waiting", None, ["ask_user"]],
    ["completed", "other 6: The blue one", []],
    ["completed", "shop 1: forked", []],
    ["completed", "shop 2: more", []],
    ["waiting", None, ["pay"]],
    ["completed", "other 8: clerk 1: paid 5", []],
    ["waiting", None, ["pay"]],
    ["cancelled", None, []],
    ["completed", "other 10: last", []],
]


async def rerun_and_verify(journal):
    async with AsyncRuntime(journal) as runtime:
        histories, effect_count = await read_histories(runtime), len(read_effects())
        assert await rerun_script.run_script(runtime) == EXPECTED_OUTPUTS
        new_effects = set(read_effects()[effect_count:])
    for run_id, events in histories.items():
        reply_count = sum(isinstance(event, e.ModelReplied) for event in events)
        assert not {f"request {run_id} {step}" for step in range(reply_count)} & new_effects

    async with AsyncRuntime(journal) as runtime:
        histories, effect_count = await read_histories(runtime), len(read_effects())
        assert await rerun_script.run_script(runtime) == EXPECTED_OUTPUTS
        assert (await read_histories(runtime), len(read_effects())) == (histories, effect_count)
        assert len(histories) == 3  # the run, its fork and its sub-agent
        for info in await runtime.list():
            await runtime.delete(info.id)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_kill_at_every_journal_write_changes_no_output(journal):
    """A kill before a write leaves the journal as the kill after the previous write does."""
    stride = 5 if journal.startswith("postgres") else 1  # its writes are the same, and slower
    command = [sys.executable, rerun_script.__file__, journal]
    with start_process(*command, stdin=subprocess.PIPE, stderr=None) as process:
        for write_index in count(1, stride):
            Path("effects").unlink(missing_ok=True)
            print(write_index, file=process.stdin, flush=True)
            if (line := process.stdout.readline()) != "killed\n":
                break
            asyncio.run(rerun_and_verify(journal))
    assert json.loads(line) == EXPECTED_OUTPUTS
    assert write_index > 50


def test_concurrent_executions_share_every_request(journal):
    script = """
import sys
from outlast import Agent, Runtime
from tests.runtime.rerun_script import create_model
with Runtime(sys.argv[1]) as runtime:
    run = runtime.start(Agent("a", create_model("a")), "go", id="r")
    for _ in range(15):
        print(run.result().output)
        run.send("go")
"""
    Runtime(journal).__enter__().close()
    processes = [start_process(sys.executable, "-c", script, journal) for _ in range(3)]
    expected = "".join(f"a {step}: go\n" for step in range(15))
    assert [process.communicate() for process in processes] == [(expected, "")] * 3
    assert read_effects() == [f"request r {step}" for step in range(16)]


@pytest.fixture
def echo_agent():
    return create_scripted_agent(lambda request: " ".join(summarize_turns(request)[::2]))


def run_conversation(runtime, agent, *texts):
    run = runtime.start(agent, "a", id="r")
    outputs = [run.result().output]
    for text in texts:
        run.send(text)
        outputs.append(run.result().output)
    return outputs


def test_an_extended_or_changed_script_sends_only_its_new_messages(
    runtime, second_runtime, echo_agent
):
    assert run_conversation(runtime, echo_agent, "b") == ["a", "a b"]
    assert run_conversation(second_runtime, echo_agent, "b", "b", "c") == [
        "a",
        "a b",
        "a b b",
        "a b b c",
    ]
    for _ in range(2):
        assert run_conversation(runtime, echo_agent, "x", "c") == ["a", "a b b c x", "a b b c x c"]
        assert run_conversation(second_runtime, echo_agent, "b", "b", "c") == [
            "a",
            "a b",
            "a b b",
            "a b b c",
        ]
    assert len(echo_agent.model.requests) == 6


def test_an_application_always_adds_a_message(runtime, second_runtime, echo_agent):
    run_conversation(runtime, echo_agent, "b")
    handles = [
        lambda: second_runtime.get("r", echo_agent),
        lambda: second_runtime.resume(echo_agent, "r"),
        lambda: second_runtime.start(echo_agent, "a", id="r", replay=False),
    ]
    for message_count, create_handle in enumerate(handles * 2, 2):
        run = create_handle()
        run.send("b")
        assert run.result().output == "a" + " b" * message_count
    assert run_conversation(runtime, echo_agent, "b", "b") == ["a", "a b", "a" + " b" * 8]


def test_run_returns_the_answer_to_its_prompt_despite_later_turns(
    runtime, second_runtime, echo_agent
):
    first = runtime.run(echo_agent, "a", id="r")
    run_conversation(runtime, echo_agent, "b")
    runtime.get("r").send("queued")
    events = []
    assert (
        second_runtime.run(echo_agent, "a", id="r")
        == first
        == second_runtime.run(echo_agent, "a", "r", None, events.append)
    )
    assert [event.type for event in events].count("model_replied") == 1
    assert (len(echo_agent.model.requests), second_runtime.get("r").status) == (2, "queued")


def test_a_handle_shows_the_run_at_the_scripts_checkpoint(runtime, second_runtime, echo_agent):
    def run_script(runtime):
        run, observations = runtime.start(echo_agent, "a", id="r"), []
        for text in ("b", "c"):
            run.result()
            history = run.history()
            observations += [history, run.status]
            run.send(text)
            events = run.events(history[-1].seq)
            observations.append([(event.type, getattr(event, "text", "")) for event in events])
        return run, observations

    expected = run_script(runtime)[1]
    run, observations = run_script(second_runtime)
    assert observations == expected
    second_runtime.close()
    assert run.result().output == "a b c"


def test_a_live_handle_still_sees_the_turns_that_others_add(runtime, second_runtime, echo_agent):
    run_conversation(runtime, echo_agent)
    run = runtime.start(echo_agent, "a", id="r")
    application_run = second_runtime.get("r", echo_agent)
    application_run.send("b")
    assert application_run.result().output == run.result().output == "a b"


def test_a_message_sent_during_a_step_is_not_repeated(runtime, second_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(
        create_tool_call("hold"), lambda request: summarize_turns(request)[-1], tools=[gate.tool]
    )
    for each_runtime in (runtime, second_runtime):
        run = each_runtime.start(agent, "go", id="r")
        gate.wait()
        run.send("faster")
        gate.opened.set()
        assert run.result().output == "faster"
    assert (len(filter_events(run, "message_sent")), len(agent.model.requests)) == (1, 2)


def test_a_failed_later_turn_is_retried_when_the_script_reaches_it(runtime, second_runtime):
    with pytest.raises(RunError, match="No key"):
        run_conversation(runtime, create_scripted_agent("one", ModelError("No key")), "b")
    agent = create_scripted_agent("one", "two")
    assert (run_conversation(second_runtime, agent), agent.model.requests) == (["one"], [])
    assert run_conversation(second_runtime, agent, "b") == ["one", "two"]


def test_a_cancel_that_changed_nothing_does_not_cancel_a_later_turn(runtime, second_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent("one", create_tool_call("hold"), "two", tools=[gate.tool])

    def start_second_turn(runtime):
        run = runtime.start(agent, "a", id="r")
        run.result()
        run.cancel()
        run.send("b")
        return run

    start_second_turn(runtime)
    gate.wait()
    run = start_second_turn(second_runtime)
    gate.opened.set()
    assert run.result().output == "two"


@pytest.fixture
def payment_agent():
    pay = tool(lambda amount: "paid", name="pay", approval=True)
    return create_scripted_agent(
        [create_tool_call("pay", amount=1), create_tool_call("pay", amount=2)], "done", tools=[pay]
    )


def test_a_script_skips_a_decision_that_another_caller_already_made(
    runtime, second_runtime, payment_agent
):
    run = runtime.start(payment_agent, "go", id="r")
    first, second = (pending.call_id for pending in run.result().pending)
    run.approve(first)
    with pytest.raises(UsageError, match="already decided"):
        run.approve(first)
    runtime.get("r").approve(second, by="finance")

    run = second_runtime.start(payment_agent, "go", id="r")
    assert [pending.call_id for pending in run.result().pending] == [first, second]
    with pytest.raises(UsageError, match="already decided"):
        run.deny(first)
    run.approve(first)
    run.approve(second)
    assert run.result().output == runtime.run(payment_agent, "go", id="r").output == "done"


def test_a_decision_made_elsewhere_is_not_shown_as_pending_again(
    runtime, second_runtime, payment_agent
):
    for pending in runtime.run(payment_agent, "go", id="r").pending:
        runtime.start(payment_agent, "go", id="r").approve(pending.call_id)
    assert second_runtime.start(payment_agent, "go", id="r").result().output == "done"


def test_forks_are_identified_by_their_arguments_and_order(runtime, second_runtime, echo_agent):
    def fork_all(runtime):
        run = runtime.start(echo_agent, "a", id="r")
        run.result()
        forks = [run.fork(1, "b"), run.fork(1, "b"), run.fork(0, "c"), run.fork(1, "d", id="f")]
        with pytest.raises(UsageError, match="Run f exists"):
            run.fork(1, "e", id="f")
        return [(fork.id, fork.result().output) for fork in forks]

    expected = fork_all(runtime)
    assert [output for _, output in expected] == ["a b", "a b", "c", "a d"]
    assert fork_all(second_runtime) == expected
    assert len(second_runtime.list()) == len(echo_agent.model.requests) == 5


async def test_a_message_stored_by_format_1_is_matched_by_its_text(async_runtime, echo_agent):
    await async_runtime.run(echo_agent, "a", id="r")
    log = await (await async_runtime.engine()).load_log("r")
    await log.append(e.MessageSent("b"), e.RunQueued())
    for _ in range(2):
        run, outputs = await async_runtime.start(echo_agent, "a", id="r"), []
        for text in ("b", "b"):
            await run.send(text)
            outputs.append((await run.result()).output)
        assert outputs == ["a b", "a b b"]
