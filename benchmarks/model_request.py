"""The CPU time of a model request, beside a bare post of the same messages.

    python benchmarks/model_request.py

The provider is a separate process that gives one fixed reply, so only the client is measured.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import time

import aiohttp
import msgspec
from aiohttp import web

from outlast import Model
from outlast.core.messages import CallResult, ModelTurn, Request, ResultsTurn, ToolSpec, UserTurn

ROUNDS = 31
SCENARIOS = {"20 steps": (20, 8, 10), "200 steps of 2 KB": (200, 2048, 1)}  # steps, bytes, runs
ECHO = ToolSpec("echo", "Echo.", {"type": "object", "properties": {"step": {"type": "integer"}}})
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer none"}


class Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | None = None
    tool_calls: list[dict] | None = None
    tool_call_id: str | None = None


class Choice(msgspec.Struct):
    message: Message


class Completion(msgspec.Struct):
    choices: list[Choice]


def serve():
    async def complete(request):
        function = {"name": "echo", "arguments": '{"step": 1}'}
        call = {"id": f"call_{len(await request.read())}", "type": "function", "function": function}
        choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "stop"}
        usage = {"prompt_tokens": request.content_length // 4, "completion_tokens": 10}
        return web.json_response({"choices": [choice], "usage": usage})

    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/chat/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(app, sock=listener, access_log=None, print=None)


async def measure(url):
    model = Model("openai-chat/m", base_url=url, api_key="none")
    decode = msgspec.json.Decoder(Completion).decode
    tools = [{"type": "function", "function": msgspec.to_builtins(ECHO)}]

    async def run_outlast(steps, result):
        turns = [UserTurn("Go.")]
        for _ in range(steps):
            reply = await model.complete(Request(turns, tools=[ECHO]))
            turns += [ModelTurn(reply), ResultsTurn([CallResult(reply.tool_calls[0], result)])]

    async def run_baseline(steps, result):
        messages = [Message("user", "Go.")]
        for _ in range(steps):
            body = msgspec.json.encode({"model": "m", "messages": messages, "tools": tools})
            async with session.post(f"{url}/chat/completions", data=body, headers=HEADERS) as reply:
                reply.raise_for_status()
                message = decode(await reply.read()).choices[0].message
            messages += [message, Message("tool", result, None, message.tool_calls[0]["id"])]

    async with aiohttp.ClientSession() as session:
        for name, (steps, size, runs) in SCENARIOS.items():
            samples = {run_baseline: [], run_outlast: []}
            for _ in range(ROUNDS):
                for client, times in samples.items():
                    start = time.process_time()
                    for _ in range(runs):
                        await client(steps, "x" * size)
                    times.append((time.process_time() - start) / (steps * runs) * 1e6)
            baseline_us, outlast_us = map(statistics.median, samples.values())
            print(
                f"{name}: bare {baseline_us:.0f} µs, Outlast {outlast_us:.0f} µs "
                f"({outlast_us / baseline_us - 1:+.0%})"
            )


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        with subprocess.Popen(
            [sys.executable, __file__, "serve"], stdout=subprocess.PIPE
        ) as provider:
            try:
                asyncio.run(measure(provider.stdout.readline().decode().strip()))
            finally:
                provider.kill()
