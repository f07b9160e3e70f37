"""`runtime.send` and `message_id`: a retried request adds nothing and gets its own answer."""

import asyncio
import signal
import sys
from pathlib import Path

import pytest

from outlast import AsyncRuntime, Context, Image, ModelError, RunError, UsageError, ask_user, tool
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    echo_last_turn,
    get_last_request,
    summarize_turns,
)
from tests.support.processes import run_process, start_process


def list_messages(events):
    return [
        event.prompt if event.type == "run_started" else event.text
        for event in events
        if event.type in ("run_started", "message_sent")
    ]


def join_deltas(events):
    return "".join(event.text for event in events if event.type == "text_delta")


def test_send_starts_a_run_and_then_continues_it(runtime, second_runtime):
    agent = create_scripted_agent(echo_last_turn)
    assert runtime.send(agent, "a", id="chat").result().output == "re: a"
    assert second_runtime.send(agent, "a", id="chat").result().output == "re: a"
    assert runtime.send(agent, "b", id="chat").result().output == "re: b"
    assert summarize_turns(get_last_request(agent)) == ["a", "re: a", "a", "re: a", "b"]


def test_a_repeated_message_gets_its_own_answer_after_later_turns(runtime, second_runtime):
    agent = create_scripted_agent(echo_last_turn)
    runs = {}
    for text in "abc":
        runs[text] = runtime.send(agent, text, id="chat", message_id=text)
        assert join_deltas(runs[text].events()) == f"re: {text}"
    stored_events = runtime.get("chat").history()
    for text in "abc":
        repeated_run = second_runtime.send(agent, text, id="chat", message_id=text)
        assert repeated_run.result().output == runs[text].result().output == f"re: {text}"
        events = list(repeated_run.events())
        assert (list_messages(events), join_deltas(events)) == ([text], f"re: {text}")
        assert events[-1].type == "run_finished"
        assert repeated_run.history() == stored_events
    assert len(agent.model.requests) == 3


@pytest.mark.parametrize("kind", ["script", "start", "get", "get without agent"])
def test_every_handle_takes_a_message_id(runtime, kind):
    agent = create_scripted_agent(echo_last_turn)
    for _ in range(2):
        run = runtime.start(agent, "a", id="chat", replay=kind == "script")
        run.result()
        for text in "bc":
            run.send(text, message_id=text)
            assert run.result().output == f"re: {text}"
    if kind.startswith("get"):
        run = runtime.get("chat", agent if kind == "get" else None)
    for text in "bcb":
        run.send(text, message_id=text)
        assert run.result().output == f"re: {text}"
    run.send("d")
    runtime.resume(agent, "chat").result()
    assert run.result().output == "re: d"
    assert list_messages(runtime.get("chat").history()) == [*"abcd"]


def test_a_message_is_readable_after_its_runtime_closes(runtime):
    agent = create_scripted_agent(echo_last_turn)
    run = runtime.send(agent, "a", id="chat")
    run.result()
    runtime.send(agent, "b", id="chat")
    runtime.close()
    assert (run.result().output, list_messages(run.events())) == ("re: a", ["a"])


@pytest.mark.parametrize("text", "ab")
def test_a_message_id_with_other_content_is_refused(runtime, text):
    agent = create_scripted_agent(echo_last_turn)
    for item in "ab":
        runtime.send(agent, item, id="chat", message_id=item).result()
    with pytest.raises(UsageError, match=rf"message_id '{text}', with another text \('{text}'\)"):
        runtime.send(agent, "other", id="chat", message_id=text)
    with pytest.raises(UsageError, match="other attachments"):
        runtime.send(agent, text, id="chat", message_id=text, images=[Image(b"x")])
    assert list_messages(runtime.get("chat").history()) == ["a", "b"]


@pytest.mark.parametrize("message_id", ["", 7, "a\nb", "x" * 201])
def test_an_invalid_message_id_starts_nothing(runtime, message_id):
    with pytest.raises(UsageError, match="message_id must be a str of 1 to 200"):
        runtime.send(create_scripted_agent(echo_last_turn), "a", id="chat", message_id=message_id)
    assert runtime.list() == []


def test_send_refuses_the_run_of_another_agent(runtime):
    runtime.send(create_scripted_agent(echo_last_turn, name="first"), "a", id="chat").result()
    with pytest.raises(UsageError, match="belongs to agent 'first'"):
        runtime.send(create_scripted_agent(echo_last_turn, name="second"), "b", id="chat")


@pytest.mark.parametrize("earlier_answers", [[], ["hello"]])
def test_a_repeated_message_retries_its_failed_turn(runtime, earlier_answers):
    broken_agent = create_scripted_agent(*earlier_answers, ModelError("unreachable"))
    if earlier_answers:
        runtime.send(broken_agent, "hi", id="chat").result()
    with pytest.raises(RunError, match="unreachable"):
        runtime.send(broken_agent, "a", id="chat", message_id="m").result()
    run = runtime.send(create_scripted_agent(echo_last_turn), "a", id="chat", message_id="m")
    assert run.result().output == "re: a"
    assert list_messages(run.history()).count("a") == 1


def test_a_repeated_message_continues_its_interrupted_turn(runtime, second_runtime):
    gate = BlockingTool(on_crash="retry")
    agent = create_scripted_agent("hello", create_tool_call("hold"), "done", tools=[gate.tool])
    runtime.send(agent, "hi", id="chat").result()
    runtime.send(agent, "a", id="chat", message_id="m")
    gate.wait()
    runtime.close(wait=False)
    gate.opened.set()
    assert second_runtime.get("chat").status == "interrupted"
    run = second_runtime.send(agent, "a", id="chat", message_id="m")
    assert (run.result().output, list_messages(run.history())) == ("done", ["hi", "a"])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_repeated_answer_does_not_answer_the_next_question(runtime, is_nested):
    questions = [create_tool_call("ask_user", question=text) for text in ("Who?", "When?")]
    agent = create_scripted_agent(*questions, "done", tools=[ask_user])
    if is_nested:
        call = create_tool_call("agent", prompt="Go")
        agent = create_scripted_agent(call, "done", name="lead", tools=[agent.as_tool()])
    runtime.send(agent, "Go", id="chat").result()
    for _ in range(2):
        result = runtime.send(agent, "Ana", id="chat", message_id="m").result()
        assert result.pending[0].arguments == {"question": "When?"}
    with pytest.raises(UsageError, match="another text"):
        runtime.send(agent, "Bo", id="chat", message_id="m")


def test_a_decision_moves_the_handle_to_the_latest_turn(runtime):
    call = create_tool_call("add", a=1, b=2)
    agent = create_scripted_agent("hello", call, "3", tools=[tool(add, approval=True)])
    first_run = runtime.send(agent, "hi", id="chat")
    first_run.result()
    (pending,) = runtime.send(agent, "1 + 2?", id="chat").result().pending
    first_run.approve(pending.call_id)
    assert first_run.result().output == "3"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([("a", "1"), ("b", "2"), ("c", "3")], "abc"),
        ([("a", "1"), ("a", "2"), ("a", None)], "aaa"),
        ([("a", "1"), ("a", "1"), ("a", "1")], "a"),
    ],
)
async def test_concurrent_first_messages_each_arrive_once(journal, messages, expected):
    agent = create_scripted_agent(echo_last_turn)
    async with AsyncRuntime(journal) as first, AsyncRuntime(journal) as second:
        runs = await asyncio.gather(
            *(
                runtime.send(agent, text, id="chat", message_id=message_id)
                for runtime, (text, message_id) in zip(
                    [first, second, first], messages, strict=True
                )
            )
        )
        assert [(await run.result()).status for run in runs] == ["completed"] * 3
        assert sorted(list_messages(await runs[0].history())) == [*expected]


async def test_of_two_concurrent_answers_one_becomes_a_message(async_runtime):
    question = create_tool_call("ask_user", question="Who?")
    agent = create_scripted_agent(question, lambda request: "done", tools=[ask_user])
    await (await async_runtime.send(agent, "Go", id="chat")).result()
    runs = await asyncio.gather(*(async_runtime.send(agent, text, id="chat") for text in "ab"))
    assert [(await run.result()).output for run in runs] == ["done", "done"]
    events = await runs[0].history()
    answers = [event.answer for event in events if event.type == "call_approved"]
    assert sorted(answers + list_messages(events)) == ["Go", "a", "b"]


SENDER_SCRIPT = """
import os, signal, sys
from outlast import Agent, Runtime
from outlast.testing import ScriptedModel

def reply(request):
    if sys.argv[2:] == [request.turns[-1].text]:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"re: {request.turns[-1].text}"

with Runtime(sys.argv[1]) as runtime:
    for text in "abc":
        run = runtime.send(Agent("agent", ScriptedModel(reply)), text, id="chat", message_id=text)
        print(run.result().output)
"""


def test_senders_in_two_processes_continue_a_killed_conversation(journal, runtime):
    Path("sender.py").write_text(SENDER_SCRIPT)
    command = sys.executable, "sender.py", journal
    assert run_process(*command, "b").returncode == -signal.SIGKILL
    for process in [start_process(*command) for _ in range(2)]:
        assert process.communicate(timeout=100)[0].splitlines() == ["re: a", "re: b", "re: c"]
    assert list_messages(runtime.get("chat").history()) == [*"abc"]
    assert runtime.get("chat").info().steps == 3


def test_a_repeated_answer_to_a_child_run_of_a_tool_adds_nothing(runtime):
    question = create_tool_call("ask_user", question="Who?")
    child = create_scripted_agent(question, "done", name="child", tools=[ask_user])

    async def delegate(context: Context) -> str:
        return (await context.run_agent(child, "Ask")).output

    agent = create_scripted_agent(create_tool_call("delegate"), "ok", tools=[delegate])
    runtime.send(agent, "Go", id="chat").result()
    for _ in range(2):
        assert runtime.send(agent, "Ana", id="chat", message_id="m").result().output == "ok"
    with pytest.raises(UsageError, match="another text"):
        runtime.send(agent, "Ben", id="chat", message_id="m")
