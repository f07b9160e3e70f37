from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from outlast import (
    Agent,
    Kit,
    RunError,
    Toolset,
    UsageError,
    Verdict,
    check_answer,
    check_call,
    check_prompt,
    tool,
)
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)

ADD_CALL = create_tool_call("add", a=1, b=2)


def wave() -> str:
    return "waved"


def list_requirements(agent):
    return [request.required_tools for request in agent.model.requests]


@pytest.mark.parametrize(
    ("tool_choice", "expected"), [("auto", ()), ("add", ("add",)), ("required", ("add", "wave"))]
)
def test_tool_choice_constrains_the_first_request_after_each_message(
    runtime, tool_choice, expected
):
    script = ADD_CALL, "3", ADD_CALL, "Still 3"
    agent = create_scripted_agent(*script, tools=[add, wave], tool_choice=tool_choice)
    run = runtime.start(agent, "Add")
    run.result()
    run.send("Again")
    assert run.result().output == "Still 3"
    assert list_requirements(agent) == [expected, (), expected, ()]


def test_reply_that_ignores_the_requirement_is_sent_back(runtime):
    script = "A guess", create_tool_call("wave"), ADD_CALL, "3"
    agent = create_scripted_agent(*script, tools=[add, wave], tool_choice="add")
    events = []
    assert runtime.run(agent, "Add", on_event=events.append).output == "3"
    assert list_requirements(agent) == [("add",)] * 3 + [()]
    results = list_call_results(get_last_request(agent))
    assert [result.outcome for result in results] == ["invalid", "ok"]
    assert [event.text for event in events if event.type == "text_delta"] == ["3"]


def test_model_that_never_complies_fails_the_run(runtime):
    agent = create_scripted_agent(lambda request: "No", tools=[add], tool_choice="required")
    with pytest.raises(RunError, match="You must call the tool add first"):
        runtime.run(agent, "Add")


def test_guardrail_requirement_lasts_until_it_is_met(runtime):
    verdict = Verdict("revise", "Add it up.", required_tools=["add"])
    guardrail = check_answer(lambda answer: answer != "4" or verdict)
    agent = create_scripted_agent("4", "3?", ADD_CALL, "3", tools=[add], guardrails=[guardrail])
    assert runtime.run(agent, "Add").output == "3"
    assert list_requirements(agent) == [(), ("add",), ("add",), ()]


@pytest.mark.parametrize("action", ["pass", "revise", "replace"])
def test_prompt_guardrail_requires_a_call(runtime, action):
    guardrail = check_prompt(lambda text: Verdict(action, "Add it up.", required_tools=["add"]))
    agent = create_scripted_agent("3?", ADD_CALL, "3", tools=[add, wave], guardrails=[guardrail])
    assert runtime.run(agent, "Add").output == "3"
    assert list_requirements(agent) == [("add",), ("add",), ()]


def test_call_guardrail_requires_another_call(runtime):
    verdict = Verdict("revise", "Add first.", required_tools=["add"])
    guardrail = check_call(lambda call: call.name == "add" or verdict)
    script = create_tool_call("wave"), ADD_CALL, "3"
    agent = create_scripted_agent(*script, tools=[add, wave], guardrails=[guardrail])
    assert runtime.run(agent, "Add").output == "3"
    assert list_requirements(agent) == [(), ("add",), ()]


def test_guardrail_requirement_ends_with_its_turn(runtime):
    verdict = Verdict("pass", required_tools=["add"])
    agent = create_scripted_agent(
        "1", "2", tools=[add], guardrails=[check_answer(lambda _: verdict)]
    )
    runtime.send(agent, "One", id="chat").result()
    assert runtime.send(agent, "Two", id="chat").result().output == "2"


def test_tool_choice_of_each_agent_applies_once_to_a_message(runtime):
    clerk = Agent("clerk", tools=[add], tool_choice="add", handoffs=[lambda: desk])
    script = create_tool_call("transfer_to_clerk"), ADD_CALL, create_tool_call("transfer_to_desk")
    desk = create_scripted_agent(
        *script, "3", name="desk", handoffs=[clerk], tool_choice="required"
    )
    assert runtime.run(desk, "Add").output == "3"
    assert list_requirements(desk) == [("transfer_to_clerk",), ("add",), (), ()]


def test_required_excludes_the_answer_tool(runtime):
    @dataclass
    class Total:
        value: int

    answer = create_tool_call("final_answer", value=3)
    agent = create_scripted_agent(
        answer, ADD_CALL, answer, tools=[add], output_type=Total, tool_choice="required"
    )
    assert runtime.run(agent, "Add").output == Total(3)
    assert list_requirements(agent) == [("add",), ("add",), ()]


def test_disabled_tool_is_not_required(runtime):
    disabled = tool(add, enabled=lambda context: False)
    guardrails = [check_prompt(lambda text: Verdict("pass", required_tools=["add"]))]
    agent = create_scripted_agent(
        "No tool", tools=[disabled], tool_choice="add", guardrails=guardrails
    )
    assert runtime.run(agent, "Add").output == "No tool"


def test_unknown_names_are_errors(runtime):
    class Adder(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            yield Kit([add])

    with pytest.raises(UsageError, match=r"its tools \(add\), got 'ad'"):
        create_scripted_agent(tools=[add], tool_choice="ad")
    with pytest.raises(UsageError, match="tool_choice='required' and no tools"):
        create_scripted_agent(tool_choice="required")
    with pytest.raises(RunError, match=r"its tools \(add\), got 'ad'"):
        runtime.run(create_scripted_agent(tools=[Adder()], tool_choice="ad"), "Add")
    guardrail = check_answer(lambda answer: Verdict("revise", "Add.", required_tools=["ad"]))
    with pytest.raises(RunError, match=r"required_tools=\['ad'\]"):
        runtime.run(create_scripted_agent("4", tools=[add], guardrails=[guardrail]), "Add")
