"""Runs that exceed the context window, cost and token limits, and model fallbacks."""

import dataclasses
import re
from itertools import count, pairwise

import pytest

from outlast import Agent, ModelError, Reply, RunError, Usage, tool
from outlast.core.history import estimate_turn_tokens
from outlast.core.messages import ModelTurn, ResultsTurn
from outlast.testing import ScriptedModel
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
    summarize_turns,
)


def create_paging_reply(step_count, token_limit=None):
    """Return a reply function that calls `page` `step_count` times, and summarises on request."""
    numbers = count()

    def reply(request):
        if token_limit and sum(map(estimate_turn_tokens, request.turns)) > token_limit:
            raise ModelError("The prompt is too long.", "overflow")
        if not request.tools:
            return "Pages were read."
        return (
            create_tool_call("page", number=number)
            if (number := next(numbers)) < step_count
            else "done"
        )

    return reply


def page(number: int) -> str:
    return f"page {number} " + "word " * 200


@pytest.mark.exhaustive
def test_two_thousand_steps_fit_an_8k_context_window(runtime):
    agent = create_scripted_agent(
        create_paging_reply(2000), tools=[page], max_steps=5000, window=8000, instructions="Read."
    )
    run = runtime.start(agent, "The task")
    assert run.result().output == "done"

    compactions = filter_events(run, "compacted")
    assert compactions[0].summary is None and any(event.summary for event in compactions)
    assert len(compactions) < 400
    assert (
        max(sum(map(estimate_turn_tokens, request.turns)) for request in agent.model.requests)
        < 8000
    )
    steps = [request for request in agent.model.requests if request.tools]
    extends_previous = [b.turns[: len(a.turns)] == a.turns for a, b in pairwise(steps)]
    assert extends_previous.count(False) == len(compactions)
    for request in steps:
        assert (request.instructions, request.turns[0].text) == ("Read.", "The task")
        for turn, next_turn in pairwise([*request.turns, None]):
            has_calls = isinstance(turn, ModelTurn) and bool(turn.reply.tool_calls)
            assert has_calls == isinstance(next_turn, ResultsTurn)
    assert [event.output for event in filter_events(run, "tool_finished")] == list(
        map(page, range(2000))
    )


def test_a_summary_is_requested_once_and_keeps_the_latest_message(runtime, second_runtime):
    agent = create_scripted_agent(create_paging_reply(0), tools=[page], max_steps=500, window=3000)
    run = runtime.start(agent, "The task")
    run.result()
    agent.model.script = [create_paging_reply(100)]
    run.send("The correction")
    usage = run.result().usage
    assert summarize_turns(get_last_request(agent))[:3] == [
        "The task",
        "A summary of the work so far:\n\nPages were read.",
        "The correction",
    ]
    summary_usages = [event.usage for event in filter_events(run, "compacted") if event.usage]
    replies = [event.reply.usage for event in filter_events(run, "model_replied")]
    assert usage.input_tokens == sum(item.input_tokens for item in summary_usages + replies)

    before = summarize_turns(get_last_request(agent))
    resumed = second_runtime.resume(agent, run.id)
    resumed.send("More")
    resumed.result()
    assert summarize_turns(get_last_request(agent)) == [*before, "done", "More"]


def test_a_context_overflow_error_shrinks_later_requests(runtime):
    agent = create_scripted_agent(create_paging_reply(60, token_limit=4000), tools=[page])
    assert runtime.run(agent, "go").output == "done"
    sizes = [sum(map(estimate_turn_tokens, request.turns)) for request in agent.model.requests]
    assert 1 <= sum(size > 4000 for size in sizes) <= 2


def test_a_request_that_cannot_shrink_fails_and_is_not_sent_again(runtime):
    agent = create_scripted_agent(create_paging_reply(5, token_limit=100), tools=[page])
    with pytest.raises(RunError, match=r"too long\.\nThe request cannot be compacted further"):
        runtime.run(agent, "word " * 1000)
    assert len(agent.model.requests) == 1


def test_the_model_can_read_all_of_a_truncated_result(runtime):
    full_output = "".join(f"{number:07}\n" for number in range(20_000))

    def read_next_page(request):
        text = list_call_results(request)[-1].text
        if not (hint := re.search(r'read_result\("(\w+)", start=(\d+)\)', text)):
            return "done"
        assert request.builtin_tools[-1].name == "read_result"
        return create_tool_call("read_result", call_id=hint[1], start=hint[2])

    agent = create_scripted_agent(
        create_tool_call("big"), read_next_page, tools=[tool(lambda: full_output, name="big")]
    )
    runtime.run(agent, "go")
    first, *later_pages = (result.text for result in list_call_results(get_last_request(agent)))
    assert len(first) < 41_000 and first.endswith("0019999\n")
    assert "".join(part.split("\n[")[0] for part in [first, *later_pages]) == full_output
    assert [spec.name for spec in agent.model.requests[0].tools] == ["big"]


def create_priced_reply(cost):
    return lambda request: Reply(
        tool_calls=[create_tool_call("add", a=1, b=1)], usage=Usage(90, 10, cost=cost)
    )


@pytest.mark.parametrize(
    ("limit", "low", "high"), [("max_cost", 0.25, 0.45), ("max_tokens", 250, 450)]
)
def test_a_budget_stops_a_run_resumably_and_counts_across_processes(
    runtime, second_runtime, limit, low, high
):
    agent = create_scripted_agent(create_priced_reply(0.1), tools=[add], **{limit: low})
    result = runtime.run(agent, "go")
    assert (result.status, result.usage.input_tokens) == ("stopped", 270) and limit in result.reason
    assert second_runtime.resume(agent, result.id).result().usage == result.usage

    raised = second_runtime.resume(dataclasses.replace(agent, **{limit: high}), result.id).result()
    assert (raised.status, raised.usage.cost) == ("stopped", pytest.approx(0.5))


def test_an_unknown_price_is_none_and_stops_a_run_with_max_cost(runtime):
    result = runtime.run(
        create_scripted_agent(create_priced_reply(None), tools=[add], max_cost=5), "go"
    )
    assert (result.status, result.usage.cost, runtime.list()[0].cost) == ("stopped", None, None)
    assert "price is unknown" in result.reason


def test_a_fallback_during_a_run_emits_a_retrying_event(runtime):
    first = ScriptedModel(
        create_tool_call("add", a=1, b=1), ModelError("Overloaded.", "unavailable")
    )
    second = ScriptedModel(None, create_tool_call("add", a=2, b=2), "done")
    events = []
    result = runtime.run(Agent("agent", [first, second], [add]), "go", on_event=events.append)
    assert (result.output, len(first.requests), len(second.requests)) == ("done", 2, 2)
    assert ["Overloaded." in event.reason for event in events if event.type == "retrying"] == [True]


def test_when_every_model_fails_each_is_named(runtime):
    models = [ScriptedModel(ModelError("No credit.")), ScriptedModel(ModelError("No key."))]
    with pytest.raises(RunError, match=r"(?s)No credit.*No key"):
        runtime.run(Agent("agent", models), "go")


def test_a_call_that_the_provider_rejects_is_reported_to_the_model(runtime):
    replies = iter([ModelError("tool_use_failed: b is missing", "bad_call"), "done"])
    agent = create_scripted_agent(lambda request: next(replies), tools=[add])
    assert runtime.run(agent, "go").output == "done"
    assert "b is missing" in summarize_turns(get_last_request(agent))[-1]
