from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from outlast import Reply, RunError, UsageError
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
    summarize_turns,
)


@dataclass
class City:
    name: str
    people: int


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "it must be even"
        return number


LIMA = {"name": "Lima", "people": 10}


@pytest.mark.parametrize(
    ("output_type", "reply", "expected"),
    [
        (City, create_tool_call("final_answer", **LIMA), City("Lima", 10)),
        (City, '{"name": "Lima", "people": "10"}', City("Lima", 10)),
        (City, 'Here:\n```json\n{"name": "Lima", "people": 10}\n```', City("Lima", 10)),
        (list[City], create_tool_call("final_answer", answer=[LIMA]), [City("Lima", 10)]),
        (list[int], '{"answer": [1, 2]}', [1, 2]),
        (dict[str, int], create_tool_call("final_answer", answer={"a": 1}), {"a": 1}),
        (Even, create_tool_call("final_answer", number=4), Even(number=4)),
        (Literal["yes", "no"], "yes", "yes"),
        (bool, create_tool_call("final_answer", answer=False), False),
    ],
)
def test_the_answer_has_its_type_with_tools_and_after_a_resume(
    runtime, second_runtime, output_type, reply, expected
):
    agent = create_scripted_agent(
        create_tool_call("add", a=1, b=2), reply, tools=[add], output_type=output_type
    )
    result = runtime.run(agent, "go")
    assert result.output == second_runtime.resume(agent, result.id).result().output == expected
    assert [spec.parameters["type"] for spec in get_last_request(agent).tools] == ["object"] * 2


def test_a_validation_error_is_reported_to_the_model(runtime):
    answers = [
        create_tool_call("final_answer", number=3),
        "Four.",
        create_tool_call("final_answer", number=4),
    ]
    agent = create_scripted_agent(*answers, output_type=Even)
    assert runtime.run(agent, "go").output == Even(number=4)
    assert "it must be even" in summarize_turns(get_last_request(agent))[2]


def test_repeated_invalid_answers_fail_the_run(runtime):
    with pytest.raises(RunError, match="That answer is invalid"):
        runtime.run(create_scripted_agent(lambda request: "Lima.", output_type=City), "go")


def test_an_answer_in_the_same_reply_as_other_calls_is_rejected(runtime):
    answer = create_tool_call("final_answer", **LIMA)
    agent = create_scripted_agent(
        [create_tool_call("add", a=1, b=2), answer], answer, tools=[add], output_type=City
    )
    assert runtime.run(agent, "go").output == City("Lima", 10)
    assert [result.outcome for result in list_call_results(get_last_request(agent))] == [
        "ok",
        "invalid",
    ]


def test_the_last_answer_at_a_limit_is_typed_too(runtime):
    script = create_tool_call("add", a=1, b=2), create_tool_call("final_answer", **LIMA)
    agent = create_scripted_agent(*script, tools=[add], output_type=City, max_steps=1)
    result = runtime.run(agent, "go")
    assert (result.status, result.output) == ("stopped", City("Lima", 10))
    assert [spec.name for spec in get_last_request(agent).tools] == ["final_answer"]


def test_stored_output_is_json_without_an_agent_and_raises_for_another_type(runtime):
    id = runtime.run(
        create_scripted_agent(create_tool_call("final_answer", **LIMA), output_type=City), "go"
    ).id
    assert runtime.get(id).result().output == LIMA
    with pytest.raises(UsageError, match="does not match the current output_type"):
        runtime.run(create_scripted_agent(output_type=Even), "go", id=id)


def test_a_blank_refusal_has_no_output(runtime):
    result = runtime.run(
        create_scripted_agent(Reply("\n", finish="refused"), output_type=int), "go"
    )
    assert (result.status, result.output) == ("stopped", None)
