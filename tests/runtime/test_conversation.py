import asyncio
import threading

import pytest

from outlast import Context, Runtime, UsageError, tool
from outlast.core.conversation_state import ConversationState
from outlast.core.request_builder import build_request
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    summarize_turns,
)


def test_send_continues_and_result_waits_for_that_answer(runtime):
    agent = create_scripted_agent("Hello.", "Fine.")
    run = runtime.start(agent, "Hi")
    assert run.result().output == "Hello."
    run.send("How are you?")
    assert run.result().output == "Fine."
    assert summarize_turns(get_last_request(agent)) == ["Hi", "Hello.", "How are you?"]


def test_a_message_from_another_runtime_is_read_at_the_next_step(runtime, second_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "In French.", tools=[gate.tool])
    run = runtime.start(agent, "go")
    gate.wait()
    watcher = second_runtime.get(run.id)
    watcher.send("Answer in French")
    gate.opened.set()
    assert watcher.result().output == run.result().output == "In French."
    assert summarize_turns(get_last_request(agent)) == [
        "go",
        "calls hold",
        "results ok",
        "Answer in French",
    ]


def test_a_message_sent_while_the_model_answers_gets_its_own_answer(runtime, second_runtime):
    requested, sent = threading.Event(), threading.Event()

    async def reply_slowly(request):
        requested.set()
        await asyncio.to_thread(sent.wait, 30)
        return "First."

    agent = create_scripted_agent(reply_slowly, "Second.")
    run = runtime.start(agent, "one")
    assert requested.wait(30)
    second_runtime.get(run.id).send("two")
    sent.set()

    assert run.result().output == "Second."
    assert summarize_turns(get_last_request(agent)) == ["one", "First.", "two"]
    events = run.history()
    for reply, request in zip(
        filter_events(run, "model_replied"), agent.model.requests, strict=True
    ):
        assert summarize_turns(
            build_request(ConversationState.from_events(run.id, events[: reply.seen]))
        ) == summarize_turns(request)


def test_no_message_is_lost_when_many_race_with_the_end_of_a_turn(runtime, second_runtime):
    agent = create_scripted_agent(lambda request: "ok")
    run = runtime.start(agent, "0")
    for number in range(1, 41):
        (run if number % 2 == 0 else second_runtime.get(run.id)).send(str(number))
    run.result()
    received_texts = [text for text in summarize_turns(get_last_request(agent)) if text != "ok"]
    assert received_texts == [str(number) for number in range(41)]


def test_a_run_from_get_only_records(runtime, second_runtime):
    agent = create_scripted_agent("Hello.", "Again.")
    id = runtime.run(agent, "Hi").id
    watcher = second_runtime.get(id)
    watcher.send("More")
    assert (watcher.status, watcher.result().status) == ("queued", "queued")
    assert len(agent.model.requests) == 1
    assert runtime.resume(agent, id).result().output == "Again."


@pytest.mark.parametrize("runtime_fixture", ["runtime", "second_runtime"])
def test_cancel_stops_a_call_and_leaves_a_resumable_history(runtime, request, runtime_fixture):
    gate = BlockingTool(on_crash="retry")
    calls = [create_tool_call("add", a=1, b=1), create_tool_call("hold"), create_tool_call("later")]
    later_tool = tool(lambda: "never", name="later", in_order=True)
    agent = create_scripted_agent(
        calls, "Going on.", tools=[tool(add, in_order=True), gate.tool, later_tool]
    )
    run = runtime.start(agent, "go")
    gate.wait()
    request.getfixturevalue(runtime_fixture).get(run.id).cancel()
    assert (run.result().status, run.result().output) == ("cancelled", None)

    gate.opened.set()
    run.send("Never mind")
    assert run.result().output == "Going on."
    assert summarize_turns(get_last_request(agent))[2:] == [
        "results ok cancelled cancelled",
        "Never mind",
    ]
    _, running_result, unstarted_result = get_last_request(agent).turns[2].results
    assert (
        "may still be running" in running_result.text and "before it ran" in unstarted_result.text
    )
    assert gate.calls == 1


def test_cancel_stops_a_request_and_resume_repeats_it(runtime):
    requested = threading.Event()

    async def block_first_request(request):
        if not requested.is_set():
            requested.set()
            await asyncio.sleep(600)
        return "Here."

    agent = create_scripted_agent(block_first_request)
    run = runtime.start(agent, "go", id="slow")
    assert requested.wait(30)
    run.cancel()
    assert run.result().status == "cancelled"
    assert runtime.run(agent, "go", id="slow").status == "cancelled"
    assert runtime.resume(agent, "slow").result().output == "Here."


def test_a_tool_that_suppresses_its_cancellation_gets_one_result(runtime):
    entered = threading.Event()

    async def suppress_cancellation() -> str:
        entered.set()
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            return "I finished after all"
        return ""

    run = runtime.start(
        create_scripted_agent(
            create_tool_call("suppress_cancellation"), "done", tools=[suppress_cancellation]
        ),
        "go",
    )
    assert entered.wait(30)
    run.cancel()
    assert run.result().status == "cancelled"
    assert len(filter_events(run, "tool_finished")) == 1


def test_cancelling_a_finished_run_changes_nothing(runtime):
    run = runtime.start(create_scripted_agent("done"), "go")
    run.result()
    history_before = run.history()
    run.cancel()
    assert (run.status, run.history()) == ("completed", history_before)


def test_an_interrupted_run_can_be_cancelled_without_its_agent(journal, second_runtime):
    gate = BlockingTool()
    with pytest.raises(KeyboardInterrupt), Runtime(journal) as runtime:
        runtime.start(
            create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool]),
            "go",
            id="cut",
        )
        gate.wait()
        raise KeyboardInterrupt
    gate.opened.set()
    run = second_runtime.get("cut")
    assert run.status == run.result().status == "interrupted"
    run.cancel()
    assert run.status == "cancelled"


def test_leaving_with_waits_for_the_runs(journal, second_runtime):
    async def reply_slowly(request):
        await asyncio.sleep(0.1)
        return "done"

    with Runtime(journal) as runtime:
        runtime.start(create_scripted_agent(reply_slowly), "go", id="patient")
    assert second_runtime.get("patient").status == "completed"


def test_live_events_are_streamed_in_order_and_not_journaled(runtime):
    watching = threading.Event()

    def emit_progress(context: Context) -> str:
        assert watching.wait(30)
        context.emit("halfway\n")
        return "fine"

    run = runtime.start(
        create_scripted_agent(
            create_tool_call("emit_progress"), "All done.", tools=[emit_progress]
        ),
        "go",
    )
    types = []
    for event in run.events():
        watching.set()
        types.append(event.type)
    assert types[types.index("tool_started") :] == [
        "tool_started",
        "tool_output",
        "tool_finished",
        "text_delta",
        "model_replied",
        "run_finished",
    ]
    assert not {"tool_output", "text_delta"} & {event.type for event in run.history()}


def test_another_process_follows_from_any_event_with_no_gap(runtime, second_runtime):
    agent = create_scripted_agent(
        *[create_tool_call("add", a=1, b=1)] * 200, "done", tools=[add], max_steps=300
    )
    run = runtime.start(agent, "go")
    seqs = [
        event.seq
        for event in second_runtime.get(run.id).events(after=2)
        if not event.type.endswith("_delta")
    ]
    assert seqs == list(range(3, len(run.history()) + 1))
    assert len(seqs) > 600


@pytest.mark.parametrize("text", ["", "  \n", None, 5])
def test_an_empty_message_is_rejected(runtime, text):
    with pytest.raises(UsageError, match="empty"):
        runtime.start(create_scripted_agent("done"), text)
    assert runtime.list() == []


@pytest.mark.parametrize("continuation", ["send", "resume"])
def test_an_input_immediately_after_a_cancel_is_not_lost(runtime, second_runtime, continuation):
    entered = threading.Event()

    async def clean_up_slowly() -> None:
        entered.set()
        try:
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.1)

    agent = create_scripted_agent(
        create_tool_call("clean_up_slowly"), "Going on.", tools=[clean_up_slowly]
    )
    runtime.start(agent, "go", id="r")
    assert entered.wait(30)
    run = second_runtime.get("r", agent)
    run.cancel()
    assert run.status == "cancelled"
    if continuation == "send":
        run.send("Instead")
    else:
        run = second_runtime.resume(agent, "r")
    assert run.result().output == "Going on."


def test_a_run_can_be_read_after_its_runtime_has_closed(journal):
    with Runtime(journal) as runtime:
        run = runtime.start(create_scripted_agent("done"), "go")
    assert (run.status, run.result().output) == ("completed", "done")
    assert list(run.events()) == run.history()
    with pytest.raises(UsageError, match="has closed"):
        run.send("more")


def test_a_system_message_during_the_last_request_preserves_the_answer(runtime):
    async def answer(request):
        await asyncio.to_thread(lambda: runtime.get("told").add_system_message("By the way"))
        return "The answer."

    agent = create_scripted_agent(answer, "Fine.")
    run = runtime.start(agent, "Hi", id="told")
    assert run.result().output == "The answer."
    run.send("More")
    run.result()
    assert summarize_turns(get_last_request(agent)) == ["Hi", "The answer.", "By the way", "More"]
    assert run.history(-1) == run.history()
