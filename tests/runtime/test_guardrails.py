import dataclasses

import pytest

from outlast import RunError, Verdict, ask_user, check_answer, check_call, check_prompt, tool
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
    summarize_turns,
)


@check_prompt
def on_topic(text):
    if "poem" in text:
        return Verdict("stop", "Only sums.")
    return "Answer in digits." if "words" in text else None


def test_a_stopped_prompt_never_reaches_the_model_and_the_run_can_continue(runtime):
    agent = create_scripted_agent("3", guardrails=[on_topic])
    run = runtime.start(agent, "A poem")
    assert (run.result().status, run.result().output) == ("stopped", None)
    assert "on_topic" in run.result().reason and "Only sums." in run.result().reason
    assert runtime.resume(agent, run.id).result().status == "stopped"
    assert agent.model.requests == []

    run.send("1 + 2 in words")
    assert run.result().output == "3"
    assert summarize_turns(get_last_request(agent)) == ["1 + 2 in words\n\n(Answer in digits.)"]


def test_a_call_guardrail_denies_or_stops_before_any_call_executes(runtime):
    executions = []

    @check_call
    async def check_magnitude(call, context):
        if call.arguments["a"] > context.deps:
            return Verdict("stop", "Far too large.")
        return call.arguments["a"] < 10

    count_tool = tool(lambda a: executions.append(a), name="count")
    script = (
        [create_tool_call("count", a=1), create_tool_call("count", a=50)],
        [create_tool_call("count", a=2), create_tool_call("count", a=500)],
    )
    agent = create_scripted_agent(*script, tools=[count_tool], guardrails=[check_magnitude])
    run = runtime.start(agent, "go", deps=100)
    assert (run.result().status, executions) == ("stopped", [1])
    assert [result.outcome for result in list_call_results(get_last_request(agent))] == [
        "ok",
        "denied",
    ]
    assert [event.action for event in filter_events(run, "checked")] == [
        "pass",
        "revise",
        "pass",
        "stop",
    ]


def test_checking_calls_is_linear_in_the_number_of_calls(runtime):
    validated, checked = [], []

    @dataclasses.dataclass
    class Order:
        number: int

        def __post_init__(self):
            validated.append(self.number)

    async def place_order(order: Order) -> None: ...

    calls = [create_tool_call("place_order", order={"number": number}) for number in range(100)]
    guardrail = check_call(lambda call: checked.append(call.arguments["order"]["number"]))
    tools = [tool(place_order, approval=lambda order: order.number == 50)]
    run = runtime.start(
        create_scripted_agent(calls, "done", tools=tools, guardrails=[guardrail]), "go"
    )
    assert [pending.arguments for pending in run.result().pending] == [calls[50].arguments]
    assert checked == list(range(100)) and len(filter_events(run, "tool_finished")) == 99
    assert len(validated) < 1000


def test_an_answer_is_revised_until_every_guardrail_passes(runtime):
    checks = [
        check_answer(lambda answer: None if answer.endswith(".") else "End with a full stop."),
        check_answer(
            lambda answer: Verdict("pass", "Fine.", verified=True) if answer[1:] else "More."
        ),
    ]
    agent = create_scripted_agent("3", ".", "3.", guardrails=checks)
    result = runtime.run(agent, "go")
    assert (result.output, result.verified) == ("3.", True)
    assert summarize_turns(get_last_request(agent)) == [
        "go",
        "3",
        "End with a full stop.",
        ".",
        "More.",
    ]


def test_a_stopped_or_never_accepted_answer_is_not_the_output(runtime):
    stop = check_answer(lambda answer: Verdict("stop"))
    result = runtime.run(create_scripted_agent("secret", guardrails=[stop]), "go")
    assert (result.status, result.output) == ("stopped", None)
    with pytest.raises(RunError, match="No good"):
        runtime.run(
            create_scripted_agent(
                lambda request: "x", guardrails=[check_answer(lambda a: "No good.")]
            ),
            "go",
        )


def test_a_guardrail_that_raises_fails_the_run_and_stored_verdicts_are_reused(runtime):
    checked_names = []
    first = check_call(lambda call: checked_names.append(call.name))

    def flaky(call):
        raise ConnectionError("the moderator is down")

    agent = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", tools=[add], guardrails=[first, check_call(flaky)]
    )
    with pytest.raises(RunError, match="flaky raised ConnectionError: the moderator is down"):
        runtime.run(agent, "go", id="r")
    assert filter_events(runtime.get("r"), "tool_started") == []
    assert runtime.run(dataclasses.replace(agent, guardrails=[first]), "go", id="r").output == "3"
    assert checked_names == ["add"]


def test_the_answer_to_a_question_is_checked_as_any_message_is(runtime):
    ask = create_tool_call("ask_user", question="What?")
    agent = create_scripted_agent(ask, ask, "done", tools=[ask_user], guardrails=[on_topic])
    run = runtime.start(agent, "go")
    run.result()
    run.send("In words")
    run.result()
    assert list_call_results(get_last_request(agent))[0].text == "In words\n\n(Answer in digits.)"
    run.send("A poem")
    assert run.result().status == "stopped"
    runtime.resume(agent, run.id).result()
    assert "poem" not in repr(agent.model.requests)
