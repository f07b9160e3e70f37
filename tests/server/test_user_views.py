"""What an application's user must not learn from their own runs."""

import json

import pytest

from outlast import Agent, Reply, ToolCall, Verdict, check_answer, tool, workflow
from outlast.testing import ScriptedModel
from tests.server.support import authenticate_by_header, log_in, receive_until

HIDDEN_TEXT = "hidden-text"

echo_agent = Agent("echo", ScriptedModel(lambda request: request.turns[-1].text))
judge = Agent(
    "judge",
    ScriptedModel(ToolCall("echo", {"prompt": HIDDEN_TEXT}), HIDDEN_TEXT),
    [echo_agent.as_tool()],
)


@check_answer
async def replace_answer(answer, context):
    await context.run_agent(judge, answer)
    return Verdict("replace", "Visible.")


@tool(final=True)
def submit(answer: str) -> str:
    """Submit the answer."""
    return answer


def read_record() -> str:
    return HIDDEN_TEXT


@workflow
async def review(context, topic: str) -> str:
    await context.run_agent(judge, await context.run_step(read_record))
    return "Visible."


@pytest.mark.parametrize(
    "target",
    [
        Agent("agent", ScriptedModel(HIDDEN_TEXT), guardrails=[replace_answer]),
        Agent(
            "agent",
            ScriptedModel(
                Reply("", [ToolCall("submit", {"answer": HIDDEN_TEXT})], reasoning=HIDDEN_TEXT)
            ),
            [submit],
            guardrails=[replace_answer],
        ),
        review,
    ],
    ids=["reply", "final tool", "workflow"],
)
def test_unchecked_answers_and_internal_runs_are_hidden(serve, exit_stack, target):
    operator = serve(target, authenticate=authenticate_by_header)
    user = exit_stack.enter_context(log_in(operator, user="u1"))
    assert user.run(id="r")["output"] == "Visible."
    lines = map(json.loads, operator.get("/api/runs/r/export").text.splitlines())
    _, *child_ids = run_ids = [line["run"] for line in lines if "outlast" in line]
    assert len(child_ids) == 2
    for id in run_ids:
        assert HIDDEN_TEXT in operator.get(f"/api/runs/{id}/history").text
        for part in ("", "/history", "/events", "/export"):
            response = user.get(f"/api/runs/{id}{part}")
            assert response.status_code == 200 and HIDDEN_TEXT not in response.text, (id, part)
        with user.open_websocket() as socket:
            socket.send(json.dumps({"type": "watch", "run": id}))
            messages = receive_until(socket, lambda message: message.get("at_rest"))
        assert HIDDEN_TEXT not in json.dumps(messages), id
    for id in child_ids:
        assert user.post(f"/api/runs/{id}/fork", json={"step": 0}).status_code == 403
        assert user.post(f"/api/runs/{id}/cancel").status_code == 403


def test_the_run_of_a_sub_agent_is_visible(serve, exit_stack):
    operator = serve(judge, authenticate=authenticate_by_header)
    user = exit_stack.enter_context(log_in(operator, user="u1"))
    events = user.request_json(f"runs/{user.run()['id']}/history")["events"]
    [child_id] = [event["child"] for event in events if "child" in event]
    assert user.wait_until_idle(child_id)["output"] == HIDDEN_TEXT
    assert user.post(f"/api/runs/{child_id}/fork", json={"step": 0}).status_code == 403


def test_a_user_cannot_reuse_a_signal_by_forking_the_workflow(serve, exit_stack):
    def pay() -> None:
        payments.append("paid")

    @workflow
    async def refund(context) -> None:
        await context.wait_for_signal("review")
        await context.run_step(pay)

    payments = []
    operator = serve(refund, authenticate=authenticate_by_header)
    user = exit_stack.enter_context(log_in(operator, user="u1"))
    user.request_json("runs", {"agent": "refund", "id": "r"})
    operator.request_json("runs/r/signal", {"name": "review"})
    assert user.wait_until_idle("r")["status"] == "completed"
    response = user.post("/api/runs/r/fork", json={"step": 1})
    assert response.status_code == 403 and "can_override" in response.text
    assert payments == ["paid"]
