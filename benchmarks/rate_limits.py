"""Sub-agents that all start at once, against a provider on loopback that limits their rate.

python benchmarks/rate_limits.py [--runs 200] [--rate 5] [--limit bucket] [--retry-after]
"""

import argparse
import asyncio
import math
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from outlast import Agent, AsyncRuntime
from outlast.testing import ScriptedModel
from tests.models.limited_providers import FixedWindow, SlidingWindow, TokenBucket
from tests.models.samples import build_response
from tests.models.server import FakeServer, build_json_response
from tests.support.agents import create_tool_call

LIMITS = {
    "bucket": lambda rate: TokenBucket(rate, rate),
    "fixed": lambda rate: FixedWindow(rate, 1),
    "sliding": lambda rate: SlidingWindow(rate, 1),
    "counted": lambda rate: SlidingWindow(rate, 1, counts_refusals=True),
}


async def measure_burst(options, directory):
    limit = LIMITS[options.limit](options.rate)

    def respond(request):
        delay = limit.admit(time.monotonic(), 1)
        if delay is None:
            return build_response("chat", streamed=request.json.get("stream", False))
        headers = {"Retry_After": str(math.ceil(delay))} if options.retry_after else {}
        return build_json_response({"error": {"message": "Too many requests."}}, 429, **headers)

    async with FakeServer() as server, AsyncRuntime(Path(directory, "journal.db")) as runtime:
        server.set_responses(respond)
        worker = Agent("worker", model=server.create_model()).as_tool()
        calls = [
            create_tool_call("worker", prompt=f"Task {index}") for index in range(options.runs)
        ]
        root = Agent("root", model=ScriptedModel(calls, "Done."), tools=[worker])
        start_time = time.perf_counter()
        run = await runtime.start(root, "Go.")
        await run.result()
        seconds = time.perf_counter() - start_time
        outcomes = [event.outcome for event in await run.history() if event.type == "tool_finished"]
    completed_count = outcomes.count("ok")
    least_seconds = (options.runs - options.rate) / options.rate
    refusal_count = len(server.requests) - completed_count
    print(
        f"{completed_count} of {options.runs} completed in {seconds:.1f} s, "
        f"{seconds / least_seconds:.2f} times the least possible; "
        f"{refusal_count} refusals, {refusal_count / options.runs:.2f} a run"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rate", type=int, default=5, help="requests a second")
    parser.add_argument("--limit", choices=LIMITS, default="bucket")
    parser.add_argument("--retry-after", action="store_true", help="send that header")
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(measure_burst(parser.parse_args(), directory))
