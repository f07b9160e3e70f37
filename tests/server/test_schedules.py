"""Workflows, signals, timers and schedules over HTTP and the WebSocket."""

import json
from dataclasses import dataclass
from datetime import timedelta

from outlast import Runtime, Schedule, tool, workflow
from outlast.server import Caller
from outlast.testing import skip_time
from tests.server.support import authenticate_by_header, log_in, receive_until
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.environment import wait_until


@dataclass
class Order:
    number: int


@workflow
async def ship(context, order: Order) -> list[object]:
    return [order.number, *[await context.wait_for_signal("paid") for _ in range(2)]]


def start_order(client, **fields):
    run = client.request_json("runs", {"input": {"number": 7}} | fields)
    assert client.wait_until_idle(run["id"])["status"] == "waiting"
    return run["id"]


def test_a_workflow_takes_json_and_a_retried_signal_counts_once(serve):
    client = serve(ship)
    run_id = start_order(client)
    signal = {"name": "paid", "value": {"euros": 5}, "idempotency_key": "event-1"}
    for _ in range(2):
        client.request_json(f"runs/{run_id}/signal", signal)
        assert client.wait_until_idle(run_id)["status"] == "waiting"
    with client.open_websocket() as socket:
        socket.send(json.dumps({"type": "signal", "run": run_id, "name": "paid", "value": 2}))
        receive_until(socket, lambda message: message["type"] == "done")
    assert client.wait_until_idle(run_id)["output"] == [7, {"euros": 5}, 2]
    assert client.request_json(f"runs/{run_id}/signal", signal)["status"] == "completed"
    response = client.post(f"/api/runs/{run_id}/signal", json={"name": "paid"})
    assert response.status_code == 400 and "has finished" in response.text


def test_an_invalid_start_names_its_cause(serve):
    client = serve(ship, create_scripted_agent("done"))
    for body, message in [
        ({"input": {"number": "x"}}, "The input of workflow 'ship'"),
        ({"input": {"number": 7}, "model": "openai/x"}, "is a workflow"),
        ({"agent": "agent", "input": 7}, "pass `prompt`"),
    ]:
        response = client.post("/api/runs", json=body)
        assert response.status_code == 400 and message in response.text
    assert start_order(client, input=None, prompt='{"number": 8}')


def test_a_user_signals_only_with_permission(serve):
    def authenticate(request):
        metadata = authenticate_by_header(request)
        return Caller(metadata, can_signal=metadata["user"] == "ana")

    operator = serve(ship, authenticate=authenticate)
    for user, status in [("ana", 200), ("bob", 403)]:
        with log_in(operator, user=user) as client:
            response = client.post(f"/api/runs/{start_order(client)}/signal", json={"name": "paid"})
            assert response.status_code == status


def test_the_server_fires_the_deadline_of_a_run_that_a_script_left(serve):
    send = tool(lambda: "sent", name="send", approval=True, approval_timeout=60)
    agent = create_scripted_agent(create_tool_call("send"), "done", tools=[send])
    with skip_time() as clock:
        with Runtime() as runtime:
            run_id = runtime.run(agent, "Send").id
        client = serve(agent)
        clock.advance(60)
        wait_until(lambda: client.request_json(f"runs/{run_id}")["status"] == "completed")


def test_a_schedule_is_listed_paused_and_run(serve):
    report = create_scripted_agent("done", name="report")
    with skip_time() as clock:
        client = serve(ship, Schedule(report, "@daily", "Write it", name="team/daily"))

        def get_schedule():
            [schedule] = client.request_json("schedules")["schedules"]
            return schedule

        assert get_schedule()["served"] and get_schedule()["last_run"] is None
        clock.advance(timedelta(days=1))
        wait_until(lambda: get_schedule()["last_status"] == "completed")
        assert client.request_json("schedules/team%2Fdaily/pause", {})["next_at"] is None
        run = client.request_json("schedules/team%2Fdaily/run", {})
        assert client.wait_until_idle(run["id"])["output"] == "done"
        assert get_schedule()["last_run"]["id"] == run["id"]
        assert client.request_json("schedules/team%2Fdaily/resume", {})["next_at"]
    for action in ("pause", "resume", "run"):
        assert client.post(f"/api/schedules/weekly/{action}").status_code == 404
    assert client.post("/api/runs", json={"agent": "report", "prompt": "Hi"}).status_code == 400
