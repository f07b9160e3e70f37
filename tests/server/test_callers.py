"""What each route gives to the operator, to a run's owner, to another user and to a stranger."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from outlast import Agent, Runtime, Schedule, ToolCall, tool
from outlast.server import commands, create_app
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.support import (
    PNG,
    TOKEN,
    Client,
    ThreadedServer,
    authenticate_by_header,
    build_upload,
    log_in,
    receive_until,
)

PRIVATE_TEXT = "private-text"
INSTRUCTIONS = "confidential-instructions"
CHAT = {"model": "clerk", "messages": [{"role": "user", "content": PRIVATE_TEXT}]}
AG_UI_INPUT = {
    "threadId": "t",
    "runId": "r",
    "messages": [{"id": "m", "role": "user", "content": "Hello."}],
}
AI_SDK_CHAT = {
    "id": "c",
    "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hello."}]}],
}


@dataclass
class Route:
    audience: str
    """Who may use it: "public", "users", the run's "owner", or only the "operator"."""
    body: object = None
    query: str = ""
    status: int = 200
    """The status for that audience, on a run that waits for an approval."""


ROUTES = {
    "GET /": Route("public"),
    "GET /docs": Route("public", status=307),
    "MOUNT /static": Route("public"),
    "GET /openapi.json": Route("users"),
    "WEBSOCKET /ws": Route("users"),
    "GET /api/runs": Route("users", query=f"q={PRIVATE_TEXT}"),
    "POST /api/runs": Route("users", {"prompt": "Hello."}),
    "GET /v1/models": Route("users"),
    "GET /v1/models/{name}": Route("users"),
    "POST /v1/chat/completions": Route("users", CHAT),
    "POST /api/ag-ui/{agent}": Route("users", AG_UI_INPUT),
    "POST /api/ai-sdk/{agent}": Route("users", AI_SDK_CHAT),
    "GET /api/ai-sdk/{agent}/{chat_id}/stream": Route("users", status=204),
    "GET /api/runs/{id}": Route("owner", query="wait=1"),
    "DELETE /api/runs/{id}": Route("owner"),
    "GET /api/runs/{id}/history": Route("owner"),
    "GET /api/runs/{id}/events": Route("owner"),
    "GET /api/runs/{id}/export": Route("owner"),
    "GET /api/runs/{id}/files": Route("owner"),
    "GET /api/runs/{id}/file": Route("owner", query="path=note.txt"),
    "GET /api/runs/{id}/screenshot": Route("owner", query="name=shot.png"),
    "GET /api/runs/{id}/zip": Route("owner"),
    "GET /api/runs/{id}/app": Route("owner"),
    "POST /api/runs/{id}/stop_app": Route("owner"),
    "POST /api/runs/{id}/preview": Route("owner", {}),
    "GET /preview/{key}/{path}": Route("public", status=404),
    "GET /api/runs/{id}/diff": Route("owner"),
    "POST /api/runs/{id}/undo": Route("owner", {}),
    "POST /api/runs/{id}/send": Route("owner", {"text": "Hi", "files": [build_upload("a", b"a")]}),
    "POST /api/runs/{id}/approve": Route("owner", {"call_id": "CALL_ID"}),
    "POST /api/runs/{id}/deny": Route("owner", {"call_id": "CALL_ID"}),
    "POST /api/runs/{id}/answer": Route("owner", {"call_id": "CALL_ID", "text": "7"}, status=400),
    "POST /api/runs/{id}/signal": Route("operator", {"name": "review"}, status=400),
    "POST /api/runs/{id}/cancel": Route("owner", {}),
    "POST /api/runs/{id}/resume": Route("owner", {}),
    "POST /api/runs/{id}/fork": Route("owner", {"step": 1}),
    "POST /api/runs/{id}/rename": Route("owner", {"title": "New"}),
    "POST /api/runs/{id}/close": Route("owner", {}),
    "POST /api/runs/{id}/set_model": Route("operator", {"model": "unknown"}, status=400),
    "GET /api/runs/{id}/log": Route("operator", query="call_id=none", status=404),
    "GET /api/runs/{id}/request": Route("operator", query="step=1"),
    "GET /api/overview": Route("operator"),
    "GET /api/schedules": Route("operator"),
    "POST /api/schedules/{name}/pause": Route("operator"),
    "POST /api/schedules/{name}/resume": Route("operator"),
    "POST /api/schedules/{name}/run": Route("operator"),
    "GET /api/memories": Route("operator"),
    "DELETE /api/memories/{name}": Route("operator", status=404),
    "GET /api/config": Route("operator"),
    "POST /api/download": Route("operator"),
    "POST /api/warm-up": Route("operator", {}),
    "POST /api/render": Route("operator", []),
    "POST /api/token": Route("operator"),
}


@tool(approval=True)
def refund() -> str:
    """Refund the order."""
    return "Refunded."


def create_clerk():
    write_note = ToolCall("write_file", {"path": "note.txt", "content": PRIVATE_TEXT})
    model = ScriptedModel(write_note, ToolCall("refund"), lambda request: "Done.")
    return Agent("clerk", model, [workspace(), refund], instructions=INSTRUCTIONS)


@pytest.fixture
def operator(exit_stack):
    """Return the operator's client of an app that is mounted without its lifespan."""
    clerk = create_clerk()
    schedule = Schedule(clerk, "0 0 29 2 *", "Hello.")
    app = create_app([clerk, schedule], token=TOKEN, authenticate=authenticate_by_header)
    parent_app = FastAPI()
    parent_app.mount("/agents", app)
    server = exit_stack.enter_context(closing(ThreadedServer(parent_app)))
    return exit_stack.enter_context(Client(f"{server.url}/agents"))


def start_waiting_run(client):
    run = client.run(PRIVATE_TEXT)
    assert run["status"] == "waiting"
    with Runtime() as runtime:
        (runtime.get(run["id"]).folder / "shot.png").write_bytes(PNG)
    return run


def build_body(route, run):
    return json.loads(json.dumps(route.body).replace("CALL_ID", run["pending"][0]["call_id"]))


def send_request(client, name, run, run_id=None):
    method, path = name.replace("MOUNT /static", "GET /static/icon.svg").split()
    values = {"name": "clerk", "agent": "clerk", "chat_id": "c", "key": "k", "path": "note.txt"}
    path = path.format(id=run_id or run["id"], **values)
    route = ROUTES[name]
    return client.request(method, f"{path}?{route.query}", json=build_body(route, run))


def send_message(socket, **message):
    socket.send(json.dumps(message))
    return receive_until(socket, lambda reply: reply["type"] in ("done", "error", "run"))[-1]


def test_the_table_has_every_route():
    app = create_app([create_clerk()], token=TOKEN)
    names = set()
    for route in iter_route_contexts(app.routes):
        kind = "WEBSOCKET" if route.endpoint else "MOUNT"
        path = route.path.replace(":path}", "}")
        names |= {f"{method} {path}" for method in route.methods or [kind]}
    assert names == set(ROUTES)


def test_each_route_serves_only_its_audience(operator, exit_stack, home):
    owner = exit_stack.enter_context(log_in(operator, tenant="t1", user="u1"))
    stranger = exit_stack.enter_context(log_in(operator))
    other_users = [
        exit_stack.enter_context(log_in(operator, **metadata))
        for metadata in ({"tenant": "t1", "user": "u2"}, {"tenant": "t2", "user": "u1"})
    ]
    run = start_waiting_run(owner)
    for name, route in ROUTES.items():
        if name == "WEBSOCKET /ws":
            continue
        stranger_status = route.status if route.audience == "public" else 401
        assert send_request(stranger, name, run).status_code == stranger_status, name
        for other_user in other_users:
            response = send_request(other_user, name, run)
            if "{id}" in name:
                missing_response = send_request(other_user, name, run, "missing")
                assert response.status_code == missing_response.status_code == 404, name
                assert response.text.replace(run["id"], "missing") == missing_response.text, name
            else:
                status = 403 if route.audience == "operator" else route.status
                assert response.status_code == status, name
                assert run["id"] not in response.text + str(response.headers), name
        assert owner.wait_until_idle(run["id"]) == run, name

        if route.audience == "operator":
            assert send_request(owner, name, run).status_code == 403, name
        response = send_request(operator if route.audience == "operator" else owner, name, run)
        assert response.status_code == route.status, (name, response.text)
        if route.audience != "operator":
            for hidden_text in (INSTRUCTIONS, str(home), str(Path.cwd()), __file__):
                assert hidden_text not in response.text, name
        if route.audience == "owner" and route.status == 200 and not name.startswith("GET"):
            run = start_waiting_run(owner)


def test_each_websocket_message_serves_only_the_owner(operator, exit_stack):
    owner = exit_stack.enter_context(log_in(operator, user="u1"))
    other_user = exit_stack.enter_context(log_in(operator, user="u2"))
    run = start_waiting_run(owner)
    bodies = {
        name: build_body(ROUTES[f"POST /api/runs/{{id}}/{name}"], run)
        for name in commands.RUN_COMMANDS
    }
    with other_user.open_websocket() as socket:
        for name, body in (bodies | {"watch": {}}).items():
            error = send_message(socket, type=name, run=run["id"], **body)["error"]
            missing_error = send_message(socket, type=name, run="missing", **body)["error"]
            assert error["status"] == 404, name
            assert error["message"].replace(run["id"], "missing") == missing_error["message"]
        reply = send_message(socket, type="start", prompt=PRIVATE_TEXT, id=run["id"])
        assert reply["error"]["status"] == 409
        reply = send_message(socket, type="start", prompt=PRIVATE_TEXT, run=run["id"])
        assert reply["result"]["metadata"] == {"user": "u2"}
    assert owner.wait_until_idle(run["id"]) == run
    with owner.open_websocket() as socket:
        socket.send(json.dumps({"type": "watch", "run": run["id"]}))
        messages = json.dumps(receive_until(socket, lambda message: message.get("at_rest")))
        assert PRIVATE_TEXT in messages and INSTRUCTIONS not in messages
        assert send_message(socket, type="approve", run=run["id"], **bodies["approve"])
    assert owner.wait_until_idle(run["id"])["output"] == "Done."


def test_a_new_route_or_command_is_closed_to_users(exit_stack, monkeypatch):
    class Purge(commands.Command):
        async def _apply(self, service, run_id):
            return None

    monkeypatch.setitem(commands.ALL_COMMANDS, "purge", Purge)
    app = create_app([create_clerk()], token=TOKEN, authenticate=authenticate_by_header)
    app.get("/api/new")(lambda: "New.")
    app.post("/docs")(lambda: "On a public path.")
    operator = exit_stack.enter_context(
        Client(exit_stack.enter_context(closing(ThreadedServer(app))).url)
    )
    user = exit_stack.enter_context(log_in(operator, user="u1"))
    assert [client.get("/api/new").status_code for client in (operator, user)] == [200, 403]
    assert user.post("/docs").status_code == 403
    run_id = user.run()["id"]
    with user.open_websocket() as socket:
        assert send_message(socket, type="purge", run=run_id)["error"]["status"] == 403
    with operator.open_websocket() as socket:
        assert send_message(socket, type="purge", run=run_id)["type"] == "done"
