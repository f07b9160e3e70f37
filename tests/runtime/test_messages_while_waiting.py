"""A message that arrives while a call waits is kept, and its sender sees what the run waits for."""

from pathlib import Path

import pytest

from outlast import tool
from outlast.testing import replay
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    summarize_turns,
)

ADD_CALL = create_tool_call("add", a=1, b=2)


def assert_replays(runtime, agent):
    Path("run.jsonl").write_bytes(runtime.export("chat"))
    assert replay(agent, "run.jsonl").output == "done"


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_sender_learns_what_the_run_waits_for(runtime, second_runtime, is_nested):
    agent = create_scripted_agent(ADD_CALL, "done", tools=[tool(add, approval=True)])
    if is_nested:
        call = create_tool_call("agent", prompt="Go")
        agent = create_scripted_agent(call, "done", name="lead", tools=[agent.as_tool()])
    pending = runtime.send(agent, "Go", id="chat").result().pending
    for _ in range(2):
        run = second_runtime.send(agent, "Hello?", id="chat", message_id="m")
        message, request, waiting = run.events()
        assert (message.text, waiting.type) == ("Hello?", "run_waiting")
        assert (request.pending, request.repeated) == (pending, True)
        assert (run.result().status, run.result().pending) == ("waiting", pending)
    runtime.get("chat", agent).approve(pending[0].call_id)
    assert run.result().output == "done"
    assert summarize_turns(get_last_request(agent))[2:] == ["results ok", "Hello?"]
    assert_replays(runtime, agent)


def test_the_sender_does_not_wait_for_another_call_to_finish(runtime):
    gate = BlockingTool()
    calls = [ADD_CALL, create_tool_call("hold")]
    agent = create_scripted_agent(calls, "done", tools=[tool(add, approval=True), gate.tool])
    first_run = runtime.send(agent, "Go", id="chat")
    request = next(event for event in first_run.events() if event.type == "approval_requested")
    gate.wait()
    events = runtime.send(agent, "Hello?", id="chat").events()
    assert (next(events).text, next(events).pending) == ("Hello?", request.pending)
    gate.opened.set()
    assert [event.type for event in events] == ["tool_finished", "run_waiting"]
    first_run.approve(request.call_id)
    assert first_run.result().output == "done"
    assert_replays(runtime, agent)
