"""`authenticate` and `allowed_origins`."""

import asyncio
import base64
import json

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient
from websockets.exceptions import InvalidStatus

from outlast import Agent
from outlast.core.errors import UsageError
from outlast.server import Caller, authenticator, create_app
from outlast.testing import ScriptedModel
from tests.server.support import TOKEN, Client, receive_until

ORIGIN = "https://app.example"
OTHER_ORIGIN = "https://other.example"
COOKIE = {"Cookie": "session=u1"}

echo_agent = Agent("echo", ScriptedModel(lambda request: request.turns[-1].text))


async def authenticate_by_cookie(request):
    assert request.method in ("GET", "POST")
    user = request.cookies.get("session") or request.headers.get("authorization")
    return {"user": user} if user else None


def test_a_result_that_identifies_no_one_is_refused(serve, exit_stack, caplog):
    def authenticate(request):
        if isinstance(result, Exception):
            raise result
        return result() if callable(result) else result

    operator = serve(echo_agent, authenticate=authenticate)
    user = exit_stack.enter_context(Client(operator.url, {}))
    run_id = operator.run()["id"]
    for result, status in [
        (None, 401),
        ({}, 401),
        ({"user": None}, 401),
        ({"user": ""}, 401),
        (Caller({"user": "u1"}, scope=[]), 401),
        (True, 500),
        (False, 500),
        ("u1", 500),
        ({"user": object()}, 500),
        (lambda: Caller({"user": "u1"}, scope=["tenant"]), 500),
        (lambda: Caller({"user": "u1"}, writable_keys="topic"), 500),
        (KeyError("internal-detail"), 500),
        (HTTPException(429, "Slow down."), 429),
    ]:
        response = user.get("/api/runs")
        assert response.status_code == status, result
        assert run_id not in response.text and "internal-detail" not in response.text
        assert ("authenticate" in response.text) == (status == 500)
        with pytest.raises(InvalidStatus, match="403"), user.open_websocket():
            pass
        assert operator.get("/api/runs").status_code == 200
    for cause in ("identifies no one", "internal-detail", "must be a mapping", "not in metadata"):
        assert cause in caplog.text


def test_a_websocket_takes_a_bearer_token_and_notices_its_revocation(serve):
    users = {"Bearer key/1": {"user": "u1"}}
    operator = serve(
        echo_agent, authenticate=lambda request: users.get(request.headers["authorization"])
    )
    subprotocols = ["outlast", "token." + base64.urlsafe_b64encode(b"key/1").decode().rstrip("=")]
    with operator.open_websocket(additional_headers={}, subprotocols=subprotocols) as socket:
        socket.send('{"type": "start", "prompt": "Hi"}')
        assert json.loads(socket.recv(50))["result"]["metadata"] == {"user": "u1"}
        users.clear()
        socket.send('{"type": "start", "prompt": "Hi"}')
        assert json.loads(socket.recv(50))["error"]["status"] == 401


@pytest.mark.parametrize("new_identity", [None, {"user": "u2"}])
def test_open_streams_end_with_the_callers_access(serve, exit_stack, monkeypatch, new_identity):
    monkeypatch.setattr(authenticator, "_REAUTHENTICATION_INTERVAL_SECONDS", 0)
    identity = {"user": "u1"}
    operator = serve(echo_agent, authenticate=lambda request: identity)
    user = exit_stack.enter_context(Client(operator.url, {}))
    user.run(id="r")
    socket = exit_stack.enter_context(user.open_websocket())
    socket.send('{"type": "watch", "run": "r"}')
    receive_until(socket, lambda message: message.get("at_rest"))
    lines = exit_stack.enter_context(
        user.stream("GET", "/api/runs/r/events?stay=true")
    ).iter_lines()
    assert ":" in lines  # The run is idle.
    identity = new_identity
    operator.request_json("runs/r/send", {"text": "Later."})
    [line] = [line for line in lines if line.startswith("data: ")]
    assert json.loads(line[6:])["error"]["status"] == 401
    assert json.loads(socket.recv(50))["error"]["status"] == 401


def test_only_allowed_origins_can_use_a_cookie(serve, exit_stack):
    operator = serve(
        echo_agent,
        authenticate=authenticate_by_cookie,
        allowed_origins=["HTTPS://App.Example:443/"],
    )
    user = exit_stack.enter_context(Client(operator.url, COOKIE))
    for headers, status in [
        ({}, 200),
        ({"Origin": ORIGIN, "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Origin": "https://shop.example", "Host": "shop.example"}, 200),
        ({"Origin": "https://shop.example", "Sec-Fetch-Site": "same-origin"}, 200),
        (
            {
                "Origin": "http://shop.example",
                "Host": "shop.example",
                "Sec-Fetch-Site": "cross-site",
            },
            403,
        ),
        ({"Origin": OTHER_ORIGIN}, 403),
        ({"Origin": "http://app.example"}, 403),
        ({"Origin": f"{ORIGIN}.other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ]:
        response = user.post("/api/runs", json={"prompt": "Hi"}, headers=headers)
        assert response.status_code == status, headers
        is_listed = headers.get("Origin") == ORIGIN
        assert response.headers.get("Access-Control-Allow-Origin") == (
            ORIGIN if is_listed else None
        )
    assert operator.request_json("runs")["total"] == 4
    with user.open_websocket(origin=ORIGIN):
        pass
    with pytest.raises(InvalidStatus, match="403"), user.open_websocket(origin=OTHER_ORIGIN):
        pass

    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    stranger = exit_stack.enter_context(Client(operator.url, {}))
    response = stranger.options("/api/runs", headers={"Origin": ORIGIN, **preflight})
    assert response.status_code == 200
    assert response.headers["Access-Control-Allow-Credentials"] == "true"
    assert response.headers["Access-Control-Allow-Headers"] == "authorization"
    response = stranger.options("/api/runs", headers={"Origin": OTHER_ORIGIN, **preflight})
    assert "Access-Control-Allow-Origin" not in response.headers
    response = stranger.get("/api/runs", headers={"Origin": ORIGIN})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)


def test_a_wildcard_origin_never_covers_a_cookie(serve):
    url = serve(echo_agent, authenticate=authenticate_by_cookie, allowed_origins=["*"]).url
    for credentials, status in [
        ({"Authorization": "Bearer u1"}, 200),
        ({"Authorization": "Basic dTE6"}, 403),
        (COOKIE, 403),
    ]:
        with Client(url, credentials | {"Origin": OTHER_ORIGIN}) as client:
            response = client.post("/api/runs", json={"prompt": "Hi"})
        assert response.status_code == status
        assert "Access-Control-Allow-Credentials" not in response.headers


def test_names_restrict_the_host_if_they_are_given(serve):
    client = serve(echo_agent, authenticate=authenticate_by_cookie, names=["shop.example"])
    hosts = ["shop.example", "other.example"]
    assert [client.get("/api/runs", headers={"Host": host}).status_code for host in hosts] == [
        200,
        403,
    ]


def test_a_mounted_app_without_a_lifespan_resumes_the_run_that_a_request_waits_for():
    may_answer = False

    async def answer(request):
        if not may_answer:
            await asyncio.Event().wait()
        return "Done."

    parent_app = FastAPI()
    app = create_app([Agent("agent", ScriptedModel(answer))], authenticate=authenticate_by_cookie)
    parent_app.mount("/agents", app)
    # Outside a `with` block, each request has its own event loop, whose end interrupts the run.
    client = TestClient(parent_app, "https://shop.example/agents", headers=COOKIE)
    assert client.post("/api/runs", json={"prompt": "Hi", "id": "r"}).status_code == 200
    may_answer = True
    assert client.get("/api/runs/r?wait=50").json()["output"] == "Done."
    app.state.service.run_list.index.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_origins": ORIGIN}, "must be a list"),
        ({"allowed_origins": ["app.example"]}, "scheme and a host"),
        ({"allowed_origins": ["localhost:3000"]}, "scheme and a host"),
        ({"allowed_origins": [f"{ORIGIN}/chat"]}, "scheme and a host"),
        ({"allowed_origins": ["https://*.example"]}, "scheme and a host"),
        ({"allowed_origins": ["*", ORIGIN]}, "only item"),
        ({"allowed_origins": ["null"]}, "scheme and a host"),
        ({"authenticate": {"user": "u1"}}, "must be a function"),
        ({"authenticate": authenticate_by_cookie, "agents": []}, "assistant"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        create_app(**{"agents": [echo_agent], "token": TOKEN} | options)
