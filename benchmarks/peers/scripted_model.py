"""A scripted OpenAI-compatible chat server on loopback: the reply depends on the request alone.

    python scripted_model.py [PORT]     # prints its base URL; no port picks a free one

The last user message that contains `steps=` is the script:

    steps=20 fanout=1 tool=echo size=2048 delay_ms=0 tokens=0 typed=false

The next `steps` assistant turns each call `tool` `fanout` times with the arguments
{"step", "index", "size"}; the turn after that answers "done". Each reply waits `delay_ms`.
With `tokens`, the answer has that many, and a stream sends each in its own write. With `typed`, the
calls and the answer are those of typed_values.py.
GET /stats counts requests, rejections and body bytes received. Needs aiohttp and msgspec.
"""

import asyncio
import re
import socket
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web
from common import build_tokens
from msgspec import Struct
from msgspec.json import encode
from typed_values import ORDER, REPORT, TOOL_NAMES

Json = dict[str, Any]
SETTING = re.compile(r"\b(steps|fanout|tool|size|delay_ms|tokens|typed)=(\w+)")


class Script(Struct):
    steps: int = 0
    fanout: int = 1
    tool: str = "echo"
    size: int = 8
    delay_ms: int = 0
    tokens: int = 0
    typed: bool = False


class ToolCall(Struct):
    id: str


class Message(Struct):
    role: str
    content: msgspec.Raw = msgspec.Raw()  # left undecoded: only the script is ever read
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: str


class Tool(Struct):
    function: Function


class Request(Struct):
    model: str
    messages: list[Message]
    tools: list[Tool] | None = None
    stream: bool | None = None
    stream_options: Json | None = None


class Stats(Struct):
    requests: int = 0
    rejected: int = 0
    bytes_received: int = 0


def check_pairing(messages: list[Message]) -> None:
    """Raise ValueError unless each tool call is directly followed by exactly one result."""
    waiting: set[str] = set()
    for message in messages:
        if message.role == "tool":
            if message.tool_call_id not in waiting:
                raise ValueError(
                    "Invalid parameter: messages with role 'tool' must be a response to a "
                    "preceding message with 'tool_calls'."
                )
            waiting.remove(message.tool_call_id)
        elif waiting:
            break
        else:
            waiting = {call.id for call in message.tool_calls or ()}
    if waiting:
        raise ValueError(
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. The following tool_call_ids did not have response messages: "
            + ", ".join(sorted(waiting))
        )


def find_script(messages: list[Message]) -> tuple[Script, int]:
    """Return the script and the number of assistant turns taken since it was given."""
    turns = 0
    for message in reversed(messages):
        if message.role == "assistant":
            turns += 1
        elif message.role == "user" and b"steps=" in (raw := bytes(message.content)):
            content = msgspec.json.decode(raw)
            if isinstance(content, list):
                content = " ".join(part.get("text", "") for part in content)
            return msgspec.convert(dict(SETTING.findall(content)), Script, strict=False), turns
    return Script(), turns


def build_next_message(request: Request, script: Script, turn: int) -> Json:
    def call(index: int, name: str, arguments: Json) -> Json:
        function = {"name": name, "arguments": encode(arguments).decode()}
        call_id = f"call_{len(request.messages)}_{index}"
        return {"id": call_id, "type": "function", "function": function}

    # A framework that takes its output through a tool lists that beside the scenario's tools.
    names = (tool.function.name for tool in request.tools or ())
    output_tool = next((name for name in names if name not in (script.tool, *TOOL_NAMES)), None)
    text = "".join(build_tokens(script.tokens)) or "done"
    content = None
    if turn < script.steps and script.typed:
        calls = [call(0, TOOL_NAMES[turn % len(TOOL_NAMES)], {"step": turn, "order": ORDER})]
    elif turn < script.steps:
        calls = [
            call(index, script.tool, {"step": turn, "index": index, "size": script.size})
            for index in range(script.fanout)
        ]
    elif output_tool and script.typed:
        calls = [call(0, output_tool, REPORT)]
    elif output_tool == "final_answer":  # how smolagents ends a run
        calls = [call(0, output_tool, {"answer": text})]
        content = text if script.tokens else None
    else:
        return {"role": "assistant", "content": encode(REPORT).decode() if script.typed else text}
    return {"role": "assistant", "content": content, "tool_calls": calls}


def split_into_deltas(message: Json) -> Iterator[Json]:
    """Split a message as OpenAI streams it, with arguments broken in the middle of the JSON."""
    yield {"role": "assistant"}
    for token in re.findall(r"\s*\S+", message["content"] or ""):
        yield {"content": token}
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {
            "tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": ""}}]
        }
        for chunk in (arguments[:5], arguments[5:]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": chunk}}]}


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


def make_app() -> web.Application:
    stats = Stats()

    async def get_stats(_: web.Request) -> web.Response:
        return json_response(stats)

    async def complete(http: web.Request) -> web.StreamResponse:
        body = await http.read()
        stats.requests += 1
        stats.bytes_received += len(body)
        try:
            request = msgspec.json.decode(body, type=Request)
            check_pairing(request.messages)
            script, turn = find_script(request.messages)
        except (ValueError, msgspec.DecodeError) as error:
            stats.rejected += 1
            detail = {"type": "invalid_request_error", "param": "messages", "code": None}
            return json_response({"error": {"message": str(error), **detail}}, 400)
        if script.delay_ms:
            await asyncio.sleep(script.delay_ms / 1000)

        message = build_next_message(request, script, turn)
        finish = "tool_calls" if "tool_calls" in message else "stop"
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": script.tokens or 10}
        usage["total_tokens"] = sum(usage.values())
        head = {"id": f"chatcmpl-{len(request.messages)}", "created": 1, "model": request.model}
        if not request.stream:
            choices = [{"index": 0, "message": message, "finish_reason": finish}]
            return json_response(
                {**head, "object": "chat.completion", "choices": choices, "usage": usage}
            )

        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
            for delta in (*split_into_deltas(message), {})
        ]
        if (request.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        for chunk in chunks:
            event = encode({**head, "object": "chat.completion.chunk", **chunk})
            await response.write(b"data: %b\n\n" % event)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=256 << 20)
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/stats", get_stats)])
    return app


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    listener = socket.create_server(("127.0.0.1", port), backlog=2048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(make_app(), sock=listener, backlog=2048, access_log=None, print=None)
