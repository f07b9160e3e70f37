"""Simulate a task over 200 records, with parallel calls and in code mode, beside pydantic-ai.

    python benchmarks/code_mode.py [--records 200] [--rounds 3] [--only REGEX]

The frameworks, tools and HTTP requests are real. The model is a script that makes no mistake and
replies at once, and its time is computed afterwards from the token counts and the rates below.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from typing import Any

from loop import HERE, get_driver_python
from npm_packages import count_tokens

LATENCY_SECONDS = 0.5
INPUT_TOKENS_PER_SECOND = 10_000
OUTPUT_TOKENS_PER_SECOND = 80
VARIANTS = ["outlast:calls", "outlast:code", "pydantic_ai:calls", "pydantic_ai:code"]
PROGRAM = """\
import asyncio

ids = await list_orders()
orders = await asyncio.gather(*[get_order(id=order_id) for order_id in ids])
late = [order for order in orders if order["days_late"] > 7]
await asyncio.gather(*[flag_order(id=order["id"]) for order in late])
total = sum([order["total_cents"] for order in late])
f"{len(late)} orders, {total} cents"
"""

Json = dict[str, Any]


def select_reply(request: Json) -> str | list[tuple[str, Json]]:
    """Return the answer or the next calls, from the results in `request` alone."""
    messages = request["messages"]
    step = sum(message["role"] == "assistant" for message in messages)
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if any(tool["function"]["name"] == "run_code" for tool in request["tools"]):
        return f"I flagged {results[0]}." if step else [("run_code", {"code": PROGRAM})]
    if step == 0:
        return [("list_orders", {})]
    ids = json.loads(results[0])
    if step == 1:
        return [("get_order", {"id": id}) for id in ids]
    orders = map(json.loads, results[1 : 1 + len(ids)])
    late_orders = [order for order in orders if order["days_late"] > 7]
    if step == 2:
        return [("flag_order", {"id": order["id"]}) for order in late_orders]
    total_cents = sum(order["total_cents"] for order in late_orders)
    return f"I flagged {len(late_orders)} orders, {total_cents} cents."


def build_message(reply: str | list[tuple[str, Json]], id_prefix: str) -> Json:
    if isinstance(reply, str):
        return {"role": "assistant", "content": reply}
    calls = [
        {
            "id": f"{id_prefix}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(reply)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def format_content(message: Json) -> str:
    """Return the part of `message` that counts as tokens: no ids, and no wire syntax."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = (f"{function['name']} {function['arguments']}" for function in functions)
    return "\n".join([message.get("content") or "", *calls])


class ModelHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = build_message(select_reply(request), f"call_{len(request['messages'])}")
        self.server.exchanges.append((request, message))
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        fields = {"id": "1", "object": "chat.completion", "created": 1, "model": "scripted"}
        body = json.dumps(fields | {"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass


def measure_variant(variant: str, record_count: int, rounds: int) -> dict[str, float]:
    """Return the figures of one run. The framework's time is the median after a warm-up run."""
    framework, mode = variant.split(":")
    python = get_driver_python(framework if framework == "outlast" else "pydantic_ai_code_mode")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        server.exchanges = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        arguments = [framework, mode, url, str(record_count), str(rounds + 1)]
        output = subprocess.check_output(
            [python, HERE / "orders_worker.py", *arguments],
            env={"PATH": os.environ["PATH"], "HOME": directory},
            cwd=directory,
        )
        server.shutdown()
    exchanges = server.exchanges[: len(server.exchanges) // (rounds + 1)]
    input_counts = count_tokens(
        [
            "\n".join([json.dumps(request["tools"]), *map(format_content, request["messages"])])
            for request, _ in exchanges
        ]
    )
    output_count = sum(count_tokens([format_content(message) for _, message in exchanges]))
    # With a prompt cache, each input token is read once: the last request contains all of them.
    model_seconds = (
        len(exchanges) * LATENCY_SECONDS
        + input_counts[-1] / INPUT_TOKENS_PER_SECOND
        + output_count / OUTPUT_TOKENS_PER_SECOND
    )
    samples = [map(float, line.split()) for line in output.splitlines()[1:]]
    framework_seconds, cpu_seconds = map(median, zip(*samples, strict=True))
    return {
        "requests": len(exchanges),
        "input_tokens": sum(input_counts),
        "output_tokens": output_count,
        "simulated_model_s": round(model_seconds, 2),
        "framework_s": round(framework_seconds, 3),
        "framework_cpu_s": round(cpu_seconds, 3),
        "total_s": round(model_seconds + framework_seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern that picks variants")
    args = parser.parse_args()
    for variant in VARIANTS:
        if re.search(args.only, variant):
            row = measure_variant(variant, args.records, args.rounds)
            print(f"{variant:<18}", "  ".join(f"{key} {value:g}" for key, value in row.items()))


if __name__ == "__main__":
    main()
