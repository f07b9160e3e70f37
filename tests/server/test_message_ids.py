"""`message_id`, and messages to a waiting run, over HTTP, the WebSocket and `/v1`."""

import json

import pytest

from outlast import ask_user, tool
from outlast.tools import workspace
from tests.server.support import build_upload, extract_events, receive_until
from tests.support.agents import add, create_scripted_agent, create_tool_call, echo_last_turn


def read_events(client, **query):
    lines = client.get("/api/runs/chat/events", params=query).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def test_a_retried_request_gets_the_answer_to_its_own_message(serve):
    client = serve(agent := create_scripted_agent(echo_last_turn))
    requests = {
        "a": ("runs", {"id": "chat", "prompt": "a", "message_id": "a"}),
        "b": ("runs/chat/send", {"text": "b", "message_id": "b"}),
        "c": ("runs", {"id": "chat", "prompt": "c", "message_id": "c"}),
    }
    for text, request in requests.items():
        client.request_json(*request)
        assert client.request_json("runs/chat", wait=50, message_id=text)["output"] == f"re: {text}"
    for text, request in requests.items():
        run = client.request_json(*request)
        events = read_events(client, message_id=text)
        replies = [event["reply"]["text"] for event in events if "reply" in event]
        assert [run["output"]] == replies == [f"re: {text}"]
        assert events[0]["seq"] == run["message_seq"]
        assert read_events(client, message_id=text, after=events[-2]["seq"]) == events[-1:]
    with client.open_websocket() as socket:
        socket.send(json.dumps({"type": "start", **requests["a"][1]}))
        socket.send(json.dumps({"type": "send", "run": "chat", **requests["b"][1]}))
        assert [json.loads(socket.recv(50))["result"]["output"] for _ in "ab"] == ["re: a", "re: b"]
    conflict = client.post("/api/runs/chat/send", json={"text": "other", "message_id": "a"})
    assert conflict.status_code == 400 and "with another text" in conflict.text
    assert "has no message with message_id" in client.get("/api/runs/chat?message_id=z").text
    assert len(agent.model.requests) == 3


def test_a_retried_upload_is_stored_once(serve, home):
    client = serve(create_scripted_agent(echo_last_turn, tools=[workspace()]))
    body = {"id": "chat", "prompt": "Read.", "files": [build_upload("a.txt", b"one")]}
    for message_id in "abab":
        client.run(**body, message_id=message_id)
    assert sorted(path.name for path in home.rglob("attached/*")) == ["a-2.txt", "a.txt"]
    body |= {"message_id": "b", "files": [build_upload("a.txt", b"two")]}
    assert client.post("/api/runs", json=body).status_code == 400


def test_a_retried_answer_with_an_upload_is_stored_once(serve, home):
    question = create_tool_call("ask_user", question="Which file?")
    client = serve(create_scripted_agent(question, "done", tools=[ask_user, workspace()]))
    client.run("Read.", id="chat")
    files = [build_upload("a.txt", b"one")]
    for _ in range(2):
        assert client.run("This.", id="chat", message_id="m", files=files)["output"] == "done"
    assert [path.name for path in home.rglob("attached/*")] == ["a.txt"]


@pytest.fixture
def client(serve):
    call = create_tool_call("add", a=1, b=2)
    return serve(create_scripted_agent(call, echo_last_turn, tools=[tool(add, approval=True)]))


def test_both_streams_show_what_a_run_waits_for(client):
    run = client.run(id="chat")
    response = client.request_json("runs/chat/send", {"text": "Hello?"})
    assert (response["status"], response["pending"]) == ("waiting", run["pending"])
    events = read_events(client, after=run["seq"])
    assert [item["type"] for item in events] == [
        "message_sent",
        "approval_requested",
        "run_waiting",
    ]
    assert events[1]["pending"] == run["pending"]
    with client.open_websocket() as socket:
        socket.send(json.dumps({"type": "watch", "run": "chat", "after": run["seq"]}))
        assert extract_events(receive_until(socket, lambda item: item.get("at_rest"))) == events
    client.request_json("runs/chat/approve", {"call_id": run["pending"][0]["call_id"]})
    assert client.wait_until_idle("chat")["output"] == "re: Hello?"


def test_a_completion_says_what_its_run_waits_for(client):
    messages = []
    for text in ("Add.", "Hello?", "Anyone?"):
        messages.append({"role": "user", "content": text})
        response = client.post(
            "/v1/chat/completions", json={"model": "agent", "messages": messages}
        )
        messages.append(response.json()["choices"][0]["message"])
        assert "The call of add needs your approval" in messages[-1]["content"]
    (run,) = client.request_json("runs")["runs"]
    (pending,) = client.request_json(f"runs/{run['id']}")["pending"]
    client.request_json(f"runs/{run['id']}/approve", {"call_id": pending["call_id"]})
    assert client.wait_until_idle(run["id"])["output"] == "re: Anyone?"
