"""What one turn of a long conversation costs a process that has not read it yet.

    python benchmarks/conversations.py [--turns 1000] [--rounds 9] [--journal URL]

Each round is a new process. It first takes a turn in another conversation, which covers start-up:
imports, and connecting to the journal and the provider. The provider answers at once, on loopback.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from outlast import Agent, Model, Runtime

QUESTION = "Where is my order, and when will it arrive?"
ANSWER = "It left our warehouse on Monday, and the carrier expects to deliver it by Thursday."
_CHUNK = {"choices": [{"delta": {"content": ANSWER}, "finish_reason": "stop"}]}
_RESPONSE = f"data: {json.dumps(_CHUNK)}\n\ndata: [DONE]\n\n".encode()


class ProviderHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(_RESPONSE)))
        self.end_headers()
        self.wfile.write(_RESPONSE)

    def log_message(self, *arguments):
        pass


def create_agent(provider_url):
    model = Model("openai-chat/fake", base_url=provider_url, context_window=10_000_000)
    return Agent("support", model, instructions="Be brief.")


def measure_turn(runtime, agent, run_id):
    """Return the wall time and the CPU time of one turn, in milliseconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = runtime.send(agent, QUESTION, id=run_id, message_id=uuid4().hex).result()
    times = (time.perf_counter() - wall_start) * 1000, (time.process_time() - cpu_start) * 1000
    assert result.output == ANSWER
    return times


def measure_round(journal, provider_url, run_id):
    agent = create_agent(provider_url)
    with Runtime(journal) as runtime:
        measure_turn(runtime, agent, uuid4().hex)
        print(json.dumps([measure_turn(runtime, agent, run_id) for _ in range(2)]))


def run_benchmark(journal, turn_count, round_count):
    provider = ThreadingHTTPServer(("127.0.0.1", 0), ProviderHandler)
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    provider_url = f"http://127.0.0.1:{provider.server_port}/v1"
    agent, run_id = create_agent(provider_url), uuid4().hex
    with Runtime(journal) as runtime:
        for _ in range(turn_count):
            measure_turn(runtime, agent, run_id)
    command = [sys.executable, __file__, "--round", journal, provider_url, run_id]
    rounds = [json.loads(subprocess.check_output(command)) for _ in range(round_count)]
    labels = "first turn of a new process", "its next turn"
    for label, samples in zip(labels, zip(*rounds, strict=True), strict=True):
        wall_time, cpu_time = map(statistics.median, zip(*samples, strict=True))
        print(f"{turn_count:,} turns, {label}: {wall_time:.1f} ms ({cpu_time:.1f} ms of CPU)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--journal", help="a PostgreSQL URL; the default is a temporary SQLite file"
    )
    parser.add_argument("--round", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.round:
        measure_round(*options.round)
    else:
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(
                options.journal or f"{directory}/journal.db", options.turns, options.rounds
            )
