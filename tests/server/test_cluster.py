"""The server as a client of PostgreSQL and Temporal."""
# ruff: noqa: F811

import subprocess
import sys
from pathlib import Path

from outlast import Agent, tool
from outlast.core.messages import ToolCall
from tests.server.support import extract_events, receive_until
from tests.support.environment import wait_until
from tests.support.services import postgres, postgres_url, temporal  # noqa: F401


def test_workers_drive_runs_that_the_server_starts(
    serve,
    exit_stack,
    fake_provider,
    monkeypatch,
    postgres_url,
    temporal,
):
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    fake_provider.script = [ToolCall("pay"), "Paid by a worker."]
    Path("payer.py").write_text(
        "from outlast import Agent, tool\n"
        "agent = Agent('payer', tools=[tool(lambda: 'paid', name='pay', approval=True)])\n"
    )
    arguments = ["worker", "--agent", "payer.py:agent", "--temporal", temporal.address]
    worker = exit_stack.enter_context(
        subprocess.Popen([sys.executable, "-m", "outlast", *arguments])
    )
    exit_stack.callback(worker.kill)
    # Only the worker's copy of the tool may run, so the server's copy raises.
    pay = tool(lambda: 1 / 0, name="pay")
    client = serve(Agent("payer", tools=[pay]), temporal=temporal.address)
    [call] = client.run("Pay the Bill", id="r")["pending"]
    with client.open_websocket() as ws:
        ws.send('{"type": "watch", "run": "r"}')
        receive_until(ws, lambda message: message.get("at_rest"))
        client.request_json("runs/r/approve", {"call_id": call["call_id"]})
        events = extract_events(
            receive_until(ws, lambda m: m.get("at_rest") and m["info"]["output"])
        )
    assert "".join(e["text"] for e in events if e["type"] == "text_delta") == "Paid by a worker."
    assert [run["status"] for run in client.request_json("runs", q="bill")["runs"]] == ["completed"]
    assert client.request_json("runs", q="absent")["runs"] == []
    assert (
        sum(
            wait_until(lambda: client.request_json("overview", by="tool")["series"]["tool"])["pay"][
                "count"
            ]
        )
        == 1
    )
    wait_until(lambda: client.delete("/api/runs/r").is_success)
    assert client.request_json("runs")["total"] == 0
    chat = {"model": "payer", "messages": [{"role": "user", "content": "Pay"}]}
    for retry_count in "01":
        response = client.post(
            "/v1/chat/completions", json=chat, headers={"X-Stainless-Retry-Count": retry_count}
        )
        assert "needs your approval" in response.text
    assert client.request_json("runs")["total"] == 1
