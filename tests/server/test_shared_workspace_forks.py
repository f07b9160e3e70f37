"""A fork's copy of a `workspace(path)` has every user's files, so only the operator reads it."""

import pytest

from outlast.tools import code_mode, tool_search, workspace
from tests.programs.support import create_program_call
from tests.server.support import authenticate_by_header, log_in
from tests.support.agents import create_scripted_agent, create_tool_call

WRITE_CALL = create_tool_call("write_file", path="note.txt", content="A note")


@pytest.fixture
def fork_as_user(serve, exit_stack, tmp_path):
    """Return a function that forks a user's run of `agent` as "fork", and returns both clients."""
    (tmp_path / "private.txt").write_text("Private")

    def fork_run(agent):
        operator = serve(agent, authenticate=authenticate_by_header)
        user = exit_stack.enter_context(log_in(operator, user="u1"))
        user.run(id="r")
        user.request_json("runs/r/fork", {"step": 1, "id": "fork"})
        assert user.wait_until_idle("fork")["status"] == "completed"
        return operator, user

    return fork_run


def assert_operator_only(operator, user, run_id):
    assert operator.get(f"/api/runs/{run_id}/file?path=private.txt").text == "Private"
    for route in ("file?path=private.txt", "files", "zip"):
        assert user.get(f"/api/runs/{run_id}/{route}").status_code == 403
    assert user.post(f"/api/runs/{run_id}/preview").status_code == 403


@pytest.mark.parametrize(
    ("wrap_tools", "call"),
    [
        (code_mode, create_program_call("await write_file('note.txt', 'A note')")),
        (tool_search, WRITE_CALL),
    ],
)
def test_a_workspace_inside_another_toolset_is_closed(fork_as_user, tmp_path, wrap_tools, call):
    agent = create_scripted_agent(call, "Done", tools=[wrap_tools([workspace(tmp_path)])])
    assert_operator_only(*fork_as_user(agent), "fork")


def test_the_copy_is_closed_through_a_sub_agent_and_without_its_agent(
    fork_as_user, serve, exit_stack, tmp_path
):
    helper = create_scripted_agent(WRITE_CALL, "Done", name="helper", tools=[workspace()])
    script = WRITE_CALL, create_tool_call("helper", prompt="Write"), "Done"
    agent = create_scripted_agent(*script, tools=[workspace(tmp_path), helper.as_tool()])
    operator, user = fork_as_user(agent)
    events = user.request_json("runs/fork/history")["events"]
    [child_id] = [event["child"] for event in events if event.get("child")]
    assert_operator_only(operator, user, child_id)

    operator = serve(create_scripted_agent(name="other"), authenticate=authenticate_by_header)
    assert_operator_only(operator, exit_stack.enter_context(log_in(operator, user="u1")), "fork")
