"""Invalid decisions over HTTP and the WebSocket."""

import json

import pytest

from outlast import ask_user, tool
from tests.support.agents import create_scripted_agent, create_tool_call


@pytest.mark.parametrize("transport", ["http", "websocket"])
def test_invalid_decision_is_rejected_and_not_journaled(serve, transport):
    payments = []

    @tool(approval=True)
    def pay(amount: int = 1) -> None:
        payments.append(amount)

    calls = [create_tool_call("pay", amount=5), create_tool_call("ask_user", question="Which?")]
    client = serve(create_scripted_agent(calls, "done", tools=[pay, ask_user]))
    approval, question = (pending["call_id"] for pending in client.run(id="r")["pending"])
    history = client.request_json("runs/r/history")

    def get_error(command, fields):
        if transport == "http":
            return client.post(f"/api/runs/r/{command}", json=fields).json()["error"]
        with client.open_websocket() as socket:
            socket.send(json.dumps({"type": command, "run": "r", **fields}))
            return json.loads(socket.recv(30))["error"]

    for command, fields, status, message in [
        ("answer", {"call_id": approval, "text": "No"}, 400, "cannot be answered"),
        ("approve", {"call_id": question}, 400, "cannot be approved"),
        ("approve", {"call_id": approval, "arguments": {"amuont": 2}}, 400, "unknown argument"),
        ("approve", {"call_id": approval, "arguments": {"amount": None}}, 400, "cannot be null"),
        ("approve", {"call_id": approval, "arguments": None}, 422, "Omit `arguments`"),
    ]:
        error = get_error(command, fields)
        assert error["status"] == status and message in error["message"]
    assert (client.request_json("runs/r/history"), payments) == (history, [])
