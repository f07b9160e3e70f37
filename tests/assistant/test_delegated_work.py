"""The assistant's check counts the edits and runs of other agents."""

import pytest

from outlast import Agent, Context, Runtime, ToolCall, tool
from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.assistant.test_shown_output import create_fence, run_assistant
from tests.workspace.support import requires_sandbox

WRITE = create_write_call("a.py", "print(6 * 7)")
RUN = create_command_call("python a.py")
DELEGATE = ToolCall("coder", {"prompt": "Write it"})


def create_coder_tool(mechanism, *replies):
    agent = Agent("coder", ScriptedModel(*replies), [workspace()])

    async def coder(context: Context, prompt: str):
        return (await context.run_agent(agent, prompt)).output

    return agent.as_tool() if mechanism == "as_tool" else tool(coder, on_crash="retry")


@pytest.mark.parametrize("mechanism", ["as_tool", "run_agent"])
def test_untested_edit_of_a_sub_agent_is_revised(mechanism):
    tools = [create_coder_tool(mechanism, WRITE, "It works.")]
    assert run_assistant("Go", DELEGATE, "Done.", tools=tools) == (False, [("run_command",)] * 2)


@requires_sandbox
@pytest.mark.parametrize(
    ("mechanism", "reported_output", "verified"),
    [("as_tool", "42", True), ("as_tool", "43", False), ("run_agent", "43", False)],
)
def test_only_the_real_output_of_a_sub_agent_counts(mechanism, reported_output, verified):
    report = create_fence(reported_output)
    tools = [create_coder_tool(mechanism, [WRITE, RUN], report)]
    assert run_assistant("Write a.py", DELEGATE, report, tools=tools)[0] is verified


def test_edit_before_a_handoff_is_revised():
    target = assistant("project", model=ScriptedModel(lambda request: "Done."))
    model = ScriptedModel(WRITE, ToolCall("transfer_to_assistant"))
    coder = Agent("coder", model, [workspace("project")], handoffs=[target])
    assert coder.run("Go").verified is False


def test_edit_of_a_sub_agent_counts_after_a_resume_in_another_runtime():
    def confirm():
        return "Confirmed."

    def create_agent():
        model = ScriptedModel(DELEGATE, ToolCall("confirm"), lambda request: "Done.")
        tools = [create_coder_tool("as_tool", WRITE, "It works."), tool(confirm, approval=True)]
        return assistant(model=model, tools=tools)

    with Runtime() as runtime:
        result = runtime.start(create_agent(), "Go").result()
    with Runtime() as runtime:
        run = runtime.resume(create_agent(), result.id)
        run.approve(result.pending[0].call_id)
        assert run.result().verified is False
