"""Send many runs through one server, and check that it does not grow.

    python benchmarks/soak.py [--runs 10000]

The runs call a tool and ask a scripted model over HTTP. Some are watched, some fail, some are
cancelled, and some are the assistant's, which writes a program and runs it. All the while,
a dashboard is open, with a search and the overview. Linux only.
"""

import argparse
import asyncio
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web
from serving import start_server, use_temporary_home

from outlast import Agent
from outlast.assistant import assistant

MAX_CONCURRENT_RUNS, SAMPLES, WARM_UP = 8, 10, 2
WATCHED = {"socket": 15, "left": 5, "stream": 5, "dropped": 5}  # the watchers of two leave early
MIX = {"plain": 54, "fail": 10, "cancel": 5, "program": 1} | WATCHED
KINDS = [kind for kind, share in MIX.items() for _ in range(share)]
TERMINAL_STATUSES = {"fail": "failed", "cancel": "cancelled"}
# Threads and connections are pooled, so their number follows the busiest moment so far.
ALLOWED_GROWTH = {
    "MB": 2,
    "threads": MAX_CONCURRENT_RUNS,
    "descriptors": MAX_CONCURRENT_RUNS,
    "processes": 0,
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def hang() -> None:
    """Never return."""
    await asyncio.Event().wait()


adder, coder = Agent("adder", tools=[add, hang]), assistant()

CALLS = {
    "cancel": [("hang", {})],
    "program": [
        ("write_file", {"path": "sum.py", "content": "print(2 + 3)"}),
        ("run_command", {"command": "python sum.py"}),
    ],
}


async def handle_completion(request):
    """The prompt starts with the kind of the run. The answer is the last tool's result."""
    messages = (await request.json())["messages"]
    kind = next(m["content"] for m in messages if m["role"] == "user").split()[0]
    step = sum(message["role"] == "assistant" for message in messages)
    calls = CALLS.get(kind, [("add", {"a": 2, "b": 3})])
    if step < len(calls):
        function = {"name": calls[step][0], "arguments": json.dumps(calls[step][1])}
        delta = {"tool_calls": [{"index": 0, "id": f"call{step}", "function": function}]}
    elif kind == "fail":
        return web.json_response({"error": {"message": "Refused."}}, status=400)
    else:
        delta = {"content": messages[-1]["content"]}
    chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return web.Response(text=body, content_type="text/event-stream")


async def execute_run(session, number):
    kind, id = KINDS[number * 37 % len(KINDS)], f"run-{number}"
    agent = "assistant" if kind == "program" else "adder"
    start = {"prompt": f"{kind} {number}", "id": id, "agent": agent}
    await (await session.post("/api/runs", json=start)).read()
    if kind in ("socket", "left", "cancel"):
        async with session.ws_connect("/ws") as socket:
            await socket.send_json({"type": "watch", "run": id})
            while not (message := await socket.receive_json()).get("at_rest") and kind != "left":
                types = [event["type"] for event in message.get("events", ())]
                if kind == "cancel" and "tool_started" in types:
                    await socket.send_json({"type": "cancel", "run": id})
    elif kind == "stream":
        await (await session.get(f"/api/runs/{id}/events")).read()
    elif kind == "dropped":
        async with session.get(f"/api/runs/{id}/events?stay=true") as stream:
            await stream.content.readline()
    run = await (await session.get(f"/api/runs/{id}?wait=120")).json()
    assert run["status"] == TERMINAL_STATUSES.get(kind, "completed"), run
    assert kind in TERMINAL_STATUSES or run["output"].split()[0] == "5", run
    return run["status"]


async def poll_dashboard(session):
    """What the pages ask for whenever the list has changed."""
    async with session.ws_connect("/ws") as socket:
        await socket.send_json({"type": "watch_runs"})
        async for _ in socket:
            for path in ("runs", "runs?q=plain", "overview"):
                await (await session.get(f"/api/{path}")).read()


def sample_resources(pid):
    directory = Path(f"/proc/{pid}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (directory / "status").read_text()))
    return {
        "MB": round(int(status["VmRSS"]) / 1024, 1),
        "threads": int(status["Threads"]),
        "descriptors": len(list((directory / "fd").iterdir())),
        "processes": sum(len(f.read_text().split()) for f in directory.glob("task/*/children")),
    }


async def run_soak(runs):
    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_completion)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    os.environ["OUTLAST_MODEL"] = "openai-chat/scripted"
    os.environ["OUTLAST_BASE_URL"] = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    status_counts, samples = Counter(), []

    async def run_client(session, numbers):
        for number in numbers:
            status_counts.update([await execute_run(session, number)])

    async with start_server(f"{__file__}:adder", f"{__file__}:coder") as (session, _, pid):
        page = asyncio.create_task(poll_dashboard(session))
        for part in range(SAMPLES):
            numbers = iter(range(runs * part // SAMPLES, runs * (part + 1) // SAMPLES))
            await asyncio.gather(
                *(run_client(session, numbers) for _ in range(MAX_CONCURRENT_RUNS))
            )
            run_list = await (await session.get("/api/runs")).json()
            assert run_list["statuses"] == status_counts, run_list["statuses"]
            await asyncio.sleep(0.5)  # for the last connections to close
            samples.append(sample_resources(pid))
            metrics = ", ".join(f"{value} {name}" for name, value in samples[-1].items())
            print(f"After {run_list['total']:>6,} runs: {metrics}", flush=True)
        assert page.cancel(), page.exception()
    await runner.cleanup()
    print(", ".join(f"{count:,} {status}" for status, count in status_counts.items()))
    baseline = samples[WARM_UP - 1]
    return [
        name
        for name, allowed_growth in ALLOWED_GROWTH.items()
        if samples[-1][name] > baseline[name] + allowed_growth
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    with use_temporary_home():
        growing_resources = asyncio.run(run_soak(parser.parse_args().runs))
    sys.exit(f"Not flat: {', '.join(growing_resources)}." if growing_resources else 0)
