from pathlib import Path

import pytest

from outlast import UsageError, check_answer, check_call, check_prompt
from outlast.testing import replay
from tests.support.agents import add, create_scripted_agent, create_tool_call


def original(value):
    return True


def renamed(value):
    return True


@pytest.mark.parametrize("create_guardrail", [check_prompt, check_call, check_answer])
def test_a_renamed_function_keeps_its_stored_name(runtime, create_guardrail):
    def create_agent(guardrail):
        return create_scripted_agent(
            create_tool_call("add", a=1, b=2), "3", tools=[add], guardrails=[guardrail]
        )

    run_id = runtime.run(create_agent(create_guardrail(original)), "Add").id
    Path("run.jsonl").write_bytes(runtime.export(run_id))
    with pytest.raises(AssertionError, match="verdict of original"):
        replay(create_agent(create_guardrail(renamed)), "run.jsonl")
    agent = create_agent(create_guardrail(renamed, name="original"))
    assert replay(agent, "run.jsonl").output == "3"


def test_a_name_must_be_a_string():
    with pytest.raises(UsageError, match="`name` must be a string, got 7"):
        check_answer(original, name=7)
