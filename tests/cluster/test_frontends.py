"""Users and front ends on two server processes that share PostgreSQL."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from outlast.server.openai_sessions import WAITING_NOTICE
from tests.server.support import TOKEN, Client
from tests.server.test_frontends import AgUi, AiSdk
from tests.support.processes import kill_process, start_process

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("cluster")]

APP_PATH = Path(__file__).with_name("shop_app.py")


@pytest.fixture(params=["servers", "worker"])
def servers(request, monkeypatch, postgres_url):
    """Yield the operator's clients of two servers. The parameter says what drives the runs."""
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    monkeypatch.setenv("OUTLAST_TOKEN", TOKEN)
    commands = [[APP_PATH], [APP_PATH]]
    if request.param == "worker":
        monkeypatch.setenv("OUTLAST_TEMPORAL", request.getfixturevalue("temporal").address)
        commands.append(["-m", "outlast", "worker", "--agent", f"{APP_PATH}:agent"])
    with ExitStack() as stack:
        processes = [start_process(sys.executable, *command) for command in commands]
        for process in processes:
            stack.callback(kill_process, process)
        ports = [int(process.stdout.readline()) for process in processes[:2]]
        yield [stack.enter_context(Client(f"http://127.0.0.1:{port}")) for port in ports]


def build_headers(user):
    return {"Authorization": "", "X-User": user}


def check_refund(servers, protocol, user):
    def post_to_both(body):
        """Send a request and its retry at once, and return each response's chunks."""

        def post_body(server):
            url = f"/api/{protocol.name}/shop"
            response = server.post(url, json=body, headers=build_headers(user))
            assert response.status_code == 200, response.text
            lines = response.text.splitlines()
            return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

        with ThreadPoolExecutor() as pool:
            return list(pool.map(post_body, servers))

    messages = [protocol.build_message("m1", "Refund order 7.")]
    [call_id], retried_ids = map(
        protocol.list_wait_ids, post_to_both(protocol.build_body(messages))
    )
    assert retried_ids == [call_id]
    approval = protocol.build_approval(messages, call_id)
    for chunks in post_to_both(approval):
        assert protocol.get_text(chunks) == WAITING_NOTICE
        # The step has ended, and a user does not get its result.
        [result] = [chunk for chunk in chunks if "output" in chunk or "content" in chunk]
        assert (result["toolCallId"], result.get("output", result.get("content"))) == (call_id, "")

    [run] = servers[0].get("/api/runs", headers=build_headers(user)).json()["runs"]
    events = servers[1].request_json(f"runs/{run['id']}/history")["events"]
    [child_id] = {event["child"] for event in events if "child" in event}
    for server in servers:
        for run_id in (run["id"], child_id):
            assert server.get(f"/api/runs/{run_id}", headers=build_headers("u3")).status_code == 404
    servers[1].request_json(f"runs/{child_id}/signal", {"name": "receipt", "value": 42})
    assert list(map(protocol.get_text, post_to_both(approval))) == ["Receipt 42."] * 2


@pytest.mark.exhaustive
def test_threads_continue_on_either_server_through_a_workflows_waits(servers):
    check_refund(servers, AiSdk(), "u1")
    check_refund(servers, AgUi(), "u2")
    assert Path("payments").read_text().split() == ["u1", "u2"]
