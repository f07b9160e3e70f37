"""A fake provider of every wire format, on loopback. It prints its address.

It follows the script of the job that the last prompt names.
"""

import json
import socket
import sys
from functools import cache
from pathlib import Path

from aiohttp import web
from jobs import SCRIPTS, Job

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.models.samples import build_response


def build_call_response(wire_format, calls, id_prefix, is_streamed):
    if not wire_format.startswith("react"):
        calls = [(f"{id_prefix}_{index}", *call) for index, call in enumerate(calls)]
        return build_response(wire_format, "Looking.", calls, is_streamed)
    ((name, arguments),) = calls
    as_json = json.dumps({"function_name": name, "function_parms": arguments})
    action = as_json if wire_format == "react" else f"{name}: {arguments['size']}"
    deltas = ["Thought: ", "Looking.", f"\nAction: {action}", "\nPAUSE"]
    return build_response("chat", deltas, (), is_streamed)


@cache
def build_answer_response(wire_format, job, is_streamed):
    if wire_format.startswith("react"):
        return build_response("chat", ["Answer: ", *job.answer_deltas], (), is_streamed)
    return build_response(wire_format, job.answer_deltas, (), is_streamed)


async def handle_request(request):
    wire_format, body = request.match_info["wire_format"], await request.read()
    job = Job.parse_last_prompt(body)
    is_streamed = "stream" in request.path or b'"stream":true' in body[:1000]
    try:
        calls = SCRIPTS[job.script](job.size, body)
    except AssertionError as error:  # status 400 is not retried
        return web.json_response({"error": {"message": f"{job.prompt}: {error}"}}, status=400)
    if calls:
        script = build_call_response(wire_format, calls, f"call_{len(body)}", is_streamed)
    else:
        script = build_answer_response(wire_format, job, is_streamed)
    response = web.StreamResponse(headers=script.headers)
    await response.prepare(request)
    for chunk in script.chunks:
        await response.write(chunk)
    return response


if __name__ == "__main__":
    app = web.Application(client_max_size=256 << 20)
    app.router.add_post("/{wire_format}/{rest:.*}", handle_request)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, access_log=None, print=None)
