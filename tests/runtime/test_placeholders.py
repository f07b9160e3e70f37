"""No tool receives a placeholder in place of a secret, and none receives the secret through one."""

import pytest

from outlast import Context, tool
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)

SECRET = "ghp_Zq81LmXw03RtPv57HkFake"


@pytest.fixture(autouse=True)
def configure_secret(isolated_environment, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", SECRET)


@pytest.fixture
def sent_bodies():
    return []


@pytest.fixture
def post(sent_bodies):
    def post(body: dict) -> None:
        sent_bodies.append(body)

    return post


def reveal() -> str:
    return f"token={SECRET}"


def fail() -> None:
    raise ValueError(SECRET)


@pytest.mark.parametrize("source", ["result", "error", "prompt", "instructions", "sub-agent"])
def test_a_call_with_a_placeholder_does_not_run(runtime, post, sent_bodies, source):
    child = create_scripted_agent(
        create_tool_call("reveal"), "It is [masked].", name="child", tools=[reveal]
    )
    first_calls = {
        "result": [create_tool_call("reveal")],
        "error": [create_tool_call("fail")],
        "sub-agent": [create_tool_call("child", prompt="Find it")],
    }.get(source, [])
    agent = create_scripted_agent(
        *first_calls,
        create_tool_call("post", body={"headers": ["Bearer [masked]"]}),
        "done",
        tools=[reveal, fail, post, child.as_tool()],
        instructions=SECRET if source == "instructions" else "",
    )
    runtime.run(agent, SECRET if source == "prompt" else "go")
    error_result = list_call_results(get_last_request(agent))[-1]
    assert sent_bodies == []
    assert error_result.failed and "stands for a secret" in error_result.text


def test_a_secret_in_the_models_own_arguments_does_not_become_a_placeholder(
    runtime, post, sent_bodies
):
    agent = create_scripted_agent(
        create_tool_call("post", body={"token": SECRET}), "done", tools=[post]
    )
    result = runtime.run(agent, "go")
    assert sent_bodies == [] and SECRET.encode() not in runtime.export(result.id)


def test_a_secret_in_an_approvers_edit_does_not_become_a_placeholder(runtime, post, sent_bodies):
    agent = create_scripted_agent(
        create_tool_call("post", body={}), "done", tools=[tool(post, approval=True)]
    )
    run = runtime.start(agent, "go")
    run.approve(run.result().pending[0].call_id, arguments={"body": {"token": SECRET}})
    assert run.result().status == "completed" and sent_bodies == []


def test_the_placeholders_text_is_ordinary_where_nothing_was_redacted(runtime, post, sent_bodies):
    agent = create_scripted_agent(
        create_tool_call("post", body={"name": "[masked]"}), "done", tools=[post]
    )
    runtime.run(agent, "Replace each name with [masked].")
    assert sent_bodies == [{"name": "[masked]"}]


def test_a_note_with_a_secret_is_refused(runtime):
    async def save_token(context: Context) -> None:
        await context.scope.note("token", SECRET)

    agent = create_scripted_agent(create_tool_call("save_token"), "done", tools=[save_token])
    run = runtime.start(agent, "go")
    run.result()
    assert "contains a secret" in list_call_results(get_last_request(agent))[0].text
    assert "token" not in run.state().notes
