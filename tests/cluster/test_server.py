"""The server as a client of Temporal, with its dashboard on PostgreSQL."""

import asyncio
import json
from contextlib import closing

import pytest

from outlast import Agent, ToolCall, tool
from outlast.server import create_app
from tests.cluster.support import AsyncBlockingTool
from tests.server.support import (
    TOKEN,
    Client,
    PausingModel,
    ThreadedServer,
    extract_events,
    receive_until,
)
from tests.support.environment import wait_until

pytestmark = pytest.mark.xdist_group("cluster")


async def test_the_api_and_the_dashboard(postgres_url, temporal, start_worker):
    blocker, model = (
        AsyncBlockingTool(is_released=True),
        PausingModel(ToolCall("step", {"number": 7}), "Half|way"),
    )
    await start_worker(Agent("helper", model, [tool(blocker.tool, approval=True)]))
    client_agent = Agent(
        "helper", tools=[AsyncBlockingTool().tool]
    )  # it has no model, so only the worker can do this
    app = create_app([client_agent], journal=postgres_url, temporal=temporal.address, token=TOKEN)

    def contains_first_delta(message):
        return "Half" in [event.get("text") for event in extract_events([message])]

    def exercise_api(api):
        waiting = api.run("Count the teapots", id="r")
        assert waiting["status"] == "waiting"
        with api.open_websocket() as socket:
            socket.send(json.dumps({"type": "watch", "run": "r"}))
            receive_until(socket, lambda message: message.get("at_rest"))
            api.request_json("runs/r/approve", {"call_id": waiting["pending"][0]["call_id"]})
            receive_until(socket, contains_first_delta)
        assert api.request_json("runs")["statuses"] == {"running": 1}
        model.resume_event.set()
        assert api.wait_until_idle("r")["output"] == "Half|way" and blocker.calls == [7]
        assert [run["id"] for run in api.request_json("runs", q="TEAPOT")["runs"]] == ["r"]
        wait_until(lambda: "step" in api.request_json("overview", by="tool")["series"]["tool"])
        assert api.delete("/api/runs/r").is_success
        assert api.request_json("runs")["total"] == 0

    def run_server_and_client():
        with closing(ThreadedServer(app)) as server, Client(server.url) as api:
            exercise_api(api)

    await asyncio.to_thread(run_server_and_client)
