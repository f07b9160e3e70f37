import asyncio
import contextvars
import os
import sys
import threading
import time

import pytest

from outlast import Agent, Context, Reply, RunError, ToolCall, ToolError, ToolResult, tool
from outlast.core.planner import MAX_FAILED_STEPS, MAX_REJECTIONS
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


def test_a_run_calls_a_tool_and_answers(runtime):
    agent = create_scripted_agent(
        create_tool_call("add", a=2, b=3), "It is 5.", tools=[add], instructions="Be brief."
    )
    run = runtime.start(agent, "2 + 3?")
    result = run.result()

    assert (result.status, result.output, result.pending) == ("completed", "It is 5.", [])
    assert result.usage.input_tokens > 0 and result.usage.output_tokens > 0
    assert get_last_request(agent).instructions == "Be brief."
    assert [result.text for result in list_call_results(get_last_request(agent))] == ["5"]
    assert [(event.seq, event.type) for event in run.history()] == [
        (1, "run_started"),
        (2, "agent_set"),
        (3, "model_replied"),
        (4, "tool_started"),
        (5, "tool_finished"),
        (6, "model_replied"),
        (7, "run_finished"),
    ]


def test_the_calls_of_one_reply_run_concurrently_and_report_in_order(runtime):
    barrier = threading.Barrier(50, timeout=30)

    def wait_for_all(number: int) -> int:
        barrier.wait()
        return number

    agent = create_scripted_agent(
        [create_tool_call("wait_for_all", number=n) for n in range(50)],
        "done",
        tools=[wait_for_all],
    )
    runtime.run(agent, "go")
    assert [result.text for result in list_call_results(get_last_request(agent))] == [
        str(n) for n in range(50)
    ]


def test_an_in_order_tool_runs_exclusively_between_adjacent_calls(runtime):
    observations = []

    async def work(label):
        observations.append(f"+{label}")
        await asyncio.sleep(0.02)
        observations.append(f"-{label}")

    calls = [
        create_tool_call(name, label=label) for name, label in zip("rrwwr", "abcde", strict=True)
    ]
    tools = [tool(work, name="r"), tool(work, name="w", in_order=True)]
    runtime.run(create_scripted_agent(calls, "done", tools=tools), "go")
    assert observations[:2] == ["+a", "+b"]
    assert observations[4:] == ["+c", "-c", "+d", "-d", "+e", "-e"]


def test_context_has_ids_and_deps_and_deps_are_not_journaled(runtime):
    contexts = []

    def record_context(context: Context) -> None:
        contexts.append(context)

    agent = create_scripted_agent(
        [create_tool_call("record_context"), create_tool_call("record_context")],
        "done",
        tools=[record_context],
    )
    first = runtime.run(agent, "go", deps={"password": "not-for-the-journal"})
    runtime.run(agent, "go")

    assert contexts[0].run_id == first.id
    assert contexts[0].deps == {"password": "not-for-the-journal"}
    assert len({context.call_id for context in contexts}) == 4
    assert get_last_request(agent).tools[0].parameters["properties"] == {}
    assert b"not-for-the-journal" not in runtime.export(first.id)


def test_a_tool_runs_in_the_callers_process_so_a_closure_needs_no_pickling(runtime):
    unpicklable, observations = threading.Lock(), []

    def record_process_id() -> None:
        with unpicklable:
            observations.append(os.getpid())

    runtime.run(
        create_scripted_agent(
            create_tool_call("record_process_id"), "done", tools=[record_process_id]
        ),
        "go",
    )
    assert observations == [os.getpid()]


def test_context_variables_reach_tools(runtime):
    user = contextvars.ContextVar("user")
    user.set("alpha")
    agent = create_scripted_agent(
        create_tool_call("who"), "done", tools=[tool(lambda: user.get(), name="who")]
    )
    runtime.run(agent, "go")
    assert list_call_results(get_last_request(agent))[0].text == "alpha"


def raise_error(kind: str):
    errors = {
        "value": ValueError("no such city"),
        "plain": ToolError("Try a nearby city."),
        "timeout": TimeoutError("the service is slow"),
        "stop": StopIteration(),
        "cancel": asyncio.CancelledError(),
    }
    if kind == "exit":
        sys.exit(3)
    if kind == "details":
        return ToolResult("fine", details={"object": object()})
    raise errors[kind]


@pytest.mark.parametrize(
    ("invalid_reply", "outcome", "expected_text"),
    [
        (
            create_tool_call("subtract"),
            "invalid",
            "no tool named 'subtract'. The tools are: add, raise_error.",
        ),
        (create_tool_call("add", a=1), "invalid", "b: missing"),
        (create_tool_call("add", a="one", b=2), "invalid", "a: Expected `int`"),
        (create_tool_call("add", a=1, b=2, c=3), "invalid", "c: no such parameter"),
        (ToolCall("add", unreadable='{"a": 1, "b'), "invalid", "not a valid JSON object"),
        (
            Reply(tool_calls=[ToolCall("add", unreadable='{"a": 1')], finish="length"),
            "invalid",
            "cut off at the output limit",
        ),
        (create_tool_call("raise_error", kind="value"), "error", "Error: ValueError: no such city"),
        (create_tool_call("raise_error", kind="plain"), "error", "Error: Try a nearby city."),
        (
            create_tool_call("raise_error", kind="timeout"),
            "error",
            "Error: TimeoutError: the service is slow",
        ),
        (create_tool_call("raise_error", kind="stop"), "error", "StopIteration"),
        (create_tool_call("raise_error", kind="cancel"), "error", "CancelledError"),
        (create_tool_call("raise_error", kind="exit"), "error", "Error: SystemExit: 3"),
        (create_tool_call("raise_error", kind="details"), "error", "unsupported"),
    ],
)
def test_a_failed_call_is_reported_to_the_model_and_the_run_continues(
    runtime, invalid_reply, outcome, expected_text
):
    agent = create_scripted_agent(
        invalid_reply, create_tool_call("add", a=1, b=2), "3", tools=[add, raise_error]
    )
    assert runtime.run(agent, "go").output == "3"
    failed_result, corrected_result = list_call_results(get_last_request(agent))
    assert failed_result.outcome == outcome and expected_text in failed_result.text
    assert corrected_result.text == "3"


def test_repeated_failed_calls_stop_the_run_with_a_final_answer(runtime):
    agent = create_scripted_agent(
        lambda request: create_tool_call("nope") if request.may_call else "I can't.", tools=[add]
    )
    result = runtime.run(agent, "go")
    assert (result.status, result.output) == ("stopped", "I can't.")
    assert "Every call failed" in result.reason
    assert len(agent.model.requests) == MAX_FAILED_STEPS + 1


def test_an_empty_reply_is_retried_and_omitted_from_requests(runtime):
    replies = iter(["", " \n", "Here."])
    agent = create_scripted_agent(lambda request: next(replies))
    assert runtime.run(agent, "go").output == "Here."
    assert summarize_turns(get_last_request(agent)) == [
        "go",
        *["Your reply was empty. Go on, or answer."] * 2,
    ]


def test_repeated_empty_replies_fail_the_run(runtime):
    agent = create_scripted_agent(lambda request: "")
    with pytest.raises(RunError, match="no usable reply") as failure:
        runtime.run(agent, "go", id="silent")
    assert failure.value.id == "silent"
    assert len(agent.model.requests) == MAX_REJECTIONS + 1


def test_a_truncated_answer_stops_the_run(runtime):
    agent = create_scripted_agent(Reply("The first half", finish="length"), "and the rest.")
    result = runtime.run(agent, "go")
    assert (result.status, result.output) == ("stopped", "The first half")
    assert runtime.resume(agent, result.id).result().output == "and the rest."


def test_retries_cover_exceptions_with_one_call_id(runtime):
    call_ids = []

    @tool(retries=2)
    def flaky(context: Context) -> str:
        call_ids.append(context.call_id)
        if len(call_ids) < 3:
            raise ConnectionError("reset")
        return "fine"

    agent = create_scripted_agent(create_tool_call("flaky"), "done", tools=[flaky])
    run = runtime.start(agent, "go")
    run.result()
    assert len(call_ids) == 3 and len(set(call_ids)) == 1
    assert [event.attempt for event in filter_events(run, "tool_started")] == [1, 2, 3]
    assert list_call_results(get_last_request(agent))[0].text == "fine"


def test_retries_are_bounded(runtime):
    agent = create_scripted_agent(
        create_tool_call("raise_error", kind="value"), "done", tools=[tool(raise_error, retries=1)]
    )
    run = runtime.start(agent, "go")
    run.result()
    assert len(filter_events(run, "tool_started")) == 2
    assert "no such city" in list_call_results(get_last_request(agent))[0].text


def test_a_call_that_times_out_is_reported_and_never_rerun(runtime):
    gate = BlockingTool(timeout=0.05, retries=3, on_crash="retry")

    @tool(timeout=0.05)
    async def sleep_past_timeout() -> None:
        await asyncio.sleep(60)

    agent = create_scripted_agent(
        [create_tool_call("hold"), create_tool_call("sleep_past_timeout")],
        "done",
        tools=[gate.tool, sleep_past_timeout],
    )
    assert runtime.run(agent, "go").output == "done"
    gate.wait()
    gate.opened.set()
    assert gate.calls == 1
    for result in list_call_results(get_last_request(agent)):
        assert result.outcome == "timeout" and "may still be running" in result.text


def test_a_blocked_tool_does_not_block_other_runs(runtime):
    gate = BlockingTool()
    blocked_run = runtime.start(
        create_scripted_agent([create_tool_call("hold")] * 40, "done", tools=[gate.tool]), "go"
    )
    gate.wait()
    assert (
        runtime.run(
            create_scripted_agent(create_tool_call("add", a=1, b=1), "2", tools=[add]), "go"
        ).output
        == "2"
    )
    assert blocked_run.status == "running"
    gate.opened.set()


def test_generator_tools_are_exhausted(runtime):
    def count():
        time.sleep(0.001)
        yield from (1, 2)

    async def acount():
        yield 3

    agent = create_scripted_agent(
        [create_tool_call("count"), create_tool_call("acount")], "done", tools=[count, acount]
    )
    runtime.run(agent, "go")
    assert [result.text for result in list_call_results(get_last_request(agent))] == [
        "[1,2]",
        "[3]",
    ]


def test_max_steps_requests_an_answer_without_tools_and_is_resumable(runtime):
    def reply(request):
        if not request.may_call:
            return "So far, so good."
        return (
            create_tool_call("add", a=1, b=1)
            if len(list_call_results(request)) < 5
            else "Finished."
        )

    agent = create_scripted_agent(reply, tools=[add], max_steps=3)
    first = runtime.run(agent, "go", id="long")
    assert (first.status, first.output) == ("stopped", "So far, so good.")
    assert "max_steps=3" in first.reason
    assert [request.may_call for request in agent.model.requests] == [True, True, True, False]

    assert runtime.run(agent, "go", id="long") == first
    assert runtime.resume(agent, "long").result().output == "Finished."


def test_calls_in_the_last_answer_do_not_run(runtime):
    executions = []
    agent = create_scripted_agent(
        lambda request: Reply("More!", [create_tool_call("mark")]),
        tools=[tool(lambda: executions.append(1), name="mark")],
        max_steps=2,
    )
    result = runtime.run(agent, "go")
    assert (result.status, result.output, len(executions)) == ("stopped", "More!", 2)


def test_a_model_that_only_calls_still_stops_at_max_steps(runtime):
    agent = create_scripted_agent(
        lambda request: create_tool_call("add", a=1, b=1), tools=[add], max_steps=2
    )
    result = runtime.run(agent, "go")
    assert (result.status, result.output, len(agent.model.requests)) == ("stopped", None, 3)


def test_invalid_or_large_text_breaks_neither_the_journal_nor_the_next_request(
    runtime, second_runtime, fake_provider
):
    texts = {"nul": "a\x00b", "surrogate": "a\ud800b", "huge": "0123456789" * 5_000_000}
    fake_provider.script = [[create_tool_call("give", kind=kind) for kind in texts], "done"]
    agent = Agent("agent", fake_provider.model(), [tool(lambda kind: texts[kind], name="give")])
    result = runtime.run(agent, "go \x00\udfff")

    assert result.output == "done"
    nul, surrogate, huge = (
        message["content"] for message in fake_provider.requests[-1]["messages"][-3:]
    )
    assert nul == surrogate == "a\ufffdb"
    assert len(huge) < 41_000 and "left out" in huge
    assert texts["huge"] in [
        event.output for event in filter_events(second_runtime.get(result.id), "tool_finished")
    ]
    assert runtime.run(agent, "go \x00\udfff", id=result.id).output == "done"


@pytest.mark.parametrize("approval", [False, lambda: False])
def test_a_tool_that_changes_its_arguments_changes_neither_history_nor_its_retry(runtime, approval):
    observations = []

    @tool(approval=approval, retries=1)
    def mutate_arguments(items, config: dict):
        observations.append((items.pop(), config["tags"].pop()))
        assert len(observations) == 2

    agent = create_scripted_agent(
        create_tool_call("mutate_arguments", items=[1, 2], config={"tags": ["a"]}),
        "done",
        tools=[mutate_arguments],
    )
    runtime.run(agent, "go")
    assert observations == [(2, "a"), (2, "a")]
    [tool_call] = get_last_request(agent).turns[1].reply.tool_calls
    assert tool_call.arguments == {"items": [1, 2], "config": {"tags": ["a"]}}
