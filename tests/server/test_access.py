import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from outlast import Agent
from outlast.core.errors import UsageError
from outlast.server import create_app, launch
from outlast.server.auth import MAX_REQUEST_BYTES
from outlast.testing import ScriptedModel
from tests.server.support import AUTH, TOKEN, Client, ThreadedServer, receive_until, serve_mounted
from tests.support.environment import wait_until

echo_agent = Agent("echo", ScriptedModel(lambda request: request.turns[-1].text))


def test_every_route_requires_the_token(serve):
    client = serve(echo_agent)
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    assert len(routes) > 25
    for method, path in [*routes, ("get", "/openapi.json")]:
        for authorization in ("", "Bearer wrong", TOKEN):
            response = client.request(
                method, f"{path}?token={TOKEN}", headers={"Authorization": authorization}
            )
            assert response.status_code == 401, path
    with pytest.raises(InvalidStatus, match="403"), client.open_websocket(additional_headers={}):
        pass


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Agents.Example", "Origin": "https://agents.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_validated(serve, headers, status):
    client = serve(echo_agent, names=["agents.example"])
    assert client.get("/api/runs", headers=headers).status_code == status


def test_websocket_validates_origin(serve):
    client = serve(echo_agent)
    with (
        pytest.raises(InvalidStatus, match="403"),
        client.open_websocket(origin="http://127.0.0.1:1"),
    ):
        pass
    with client.open_websocket(origin=client.url) as same_origin_socket:
        same_origin_socket.send('{"type": "watch_runs"}')
        assert json.loads(same_origin_socket.recv(30)) == {"type": "runs"}


def test_invalid_requests_return_errors_and_the_server_stays_available(serve):
    client = serve(echo_agent)
    json_headers = {"Content-Type": "application/json"}
    for body, status, expected_message in [
        (b"{", 422, "JSON object"),
        (b"\xff\xfe\xfd", 400, "body"),
        (b"[" * 100_000, 400, "body"),
        (b"{}", 422, "prompt"),
        (b'{"prompt": 1}', 422, "prompt"),
        (b'{"prompt": " "}', 400, "empty"),
        (b'{"prompt": "x", "id": "\\ud800"}', 400, "printable"),
        (b'{"prompt": "x", "agent": "other"}', 400, "It has: echo"),
        (b'{"prompt": "x", "model": "nonsense"}', 400, "provider"),
        (b'{"prompt": "x", "model": {"base_url": "x"}}', 422, "model"),
        (b'{"prompt": "x", "base_url": "x"}', 422, "base_url"),
        (b'{"prompt": "x", "files": [{"data": "!"}]}', 422, "base64"),
        (b" " * (MAX_REQUEST_BYTES + 1), 413, "48 MB"),
        (iter([b" " * MAX_REQUEST_BYTES, b" "]), 413, "48 MB"),
    ]:
        response = client.post("/api/runs", content=body, headers=json_headers)
        assert response.status_code == status, response.text
        assert expected_message in response.json()["error"]["message"]
    assert client.get("/api/runs/none").status_code == 404
    assert client.get("/api/runs?limit=0").status_code == 422
    assert client.request_json("runs")["total"] == 0
    assert client.run("Still here")["output"] == "Still here"


def test_invalid_websocket_messages_return_error_events(serve):
    with serve(echo_agent).open_websocket() as ws:
        for message, status in [
            ("{", 422),
            (b"\xff", 422),
            ("[]", 422),
            ('{"type": "dance"}', 400),
            ('{"type": "watch", "run": "none"}', 404),
            ('{"type": "watch", "run": "x", "after": -1}', 422),
            ('{"type": "start"}', 422),
            (" " * (MAX_REQUEST_BYTES + 1), 413),
        ]:
            ws.send(message)
            assert json.loads(ws.recv(30))["error"]["status"] == status
        ws.send('{"type": "watch", "after": -1, "ref": 6}')
        assert json.loads(ws.recv(30))["ref"] == 6
        ws.send('{"type": "start", "prompt": "Hi", "ref": 7}')
        assert receive_until(ws, lambda message: message["type"] == "done")[0]["ref"] == 7


def test_token_is_private_persistent_and_redacted(home, exit_stack):
    app = create_app([echo_agent])
    assert app.state.token == create_app([echo_agent]).state.token == (home / "token").read_text()
    assert sys.platform == "win32" or (home / "token").stat().st_mode & 0o777 == 0o600
    with Client(exit_stack.enter_context(closing(ThreadedServer(app))).url) as client:
        client.headers["Authorization"] = f"Bearer {app.state.token}"
        assert client.run(f"It is {app.state.token}")["output"] == "It is [masked]"


def test_pages_have_a_strict_content_security_policy(serve):
    response = httpx.get(serve(echo_agent).url, trust_env=False)
    policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert "set-cookie" not in response.headers and TOKEN not in response.text


def test_app_can_be_mounted(fake_provider):
    with serve_mounted(echo_agent) as url, Client(url) as client:
        assert client.run("Hi")["output"] == "Hi"
        assert client.get("/api/runs", headers={"Authorization": ""}).status_code == 401
        assert client.get("/static/js/main.js", headers={"Authorization": ""}).status_code == 200


def test_occupied_port_is_an_error_unless_it_is_the_default(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        with pytest.raises(UsageError, match=f"port {port}.*--port"):
            launch.create_listener("127.0.0.1", port)
        monkeypatch.setattr(launch, "FIRST_PORT", port)
        with launch.create_listener("127.0.0.1", None) as listener:
            assert listener.getsockname()[1] > port


@pytest.mark.skipif(sys.platform == "win32", reason="the fake browser is a shell script")
def test_cli_without_a_command_opens_the_assistant(
    start_cli_server, fake_provider, tmp_path, monkeypatch
):
    browser_script, url_file = tmp_path / "browser", tmp_path / "opened"
    browser_script.write_text(f'#!/bin/sh\nprintf %s "$1" > {url_file}\n')
    browser_script.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser_script))
    monkeypatch.setenv("OUTLAST_TOKEN", TOKEN)
    fake_provider.script = ["Hello."]
    server = start_cli_server()
    link = wait_until(lambda: url_file.exists() and url_file.read_text())
    base_url, _, ticket = link.partition("/#ticket=")

    def post_with_ticket(path):
        headers = {"Authorization": f"Bearer {ticket}"}
        return httpx.post(f"{base_url}/api/{path}", headers=headers, trust_env=False)

    assert post_with_ticket("runs").status_code == 401
    assert post_with_ticket("token").json() == TOKEN != ticket
    assert post_with_ticket("token").status_code == 401
    run = httpx.post(f"{server.url}/api/runs", json={"prompt": "Hi"}, headers=AUTH, trust_env=False)
    with Client(server.url) as client:
        finished_run = client.wait_until_idle(run.json()["id"])
        assert (finished_run["agent"], finished_run["output"]) == ("assistant", "Hello.")
        with client.stream("GET", f"/api/runs/{finished_run['id']}/events?stay=true"):
            server.process.send_signal(signal.SIGINT)
            assert server.process.stdout.read().strip().endswith("Ctrl-C stops the server.")


def test_corrupt_journal_is_reported_without_a_traceback(tmp_path):
    corrupt_journal = tmp_path / "junk"
    corrupt_journal.write_text("This is no database. " * 100)
    argv = [sys.executable, "-m", "outlast", "serve", "--port", "0"]
    process = subprocess.run(
        argv,
        env=os.environ | {"OUTLAST_JOURNAL": str(corrupt_journal)},
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode == 1
        and "damaged" in process.stderr
        and "Traceback" not in process.stderr
    )


def test_missing_embedded_model_and_failed_download_are_reported(start_cli_server, monkeypatch):
    monkeypatch.setenv("OUTLAST_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Client(
        start_cli_server("serve", "--port", "0", "--model", "local/nobody/nothing").url
    ) as client:
        assert "will be downloaded" in client.request_json("config")["default"]["missing"]
        last_event = client.post("/api/download").text.strip().rpartition("data: ")[2]
    assert "nobody/nothing" in json.loads(last_event)["error"]["message"]
