"""A fake provider that sends scripted responses byte for byte and records its requests."""

import asyncio
import json
import socket
from dataclasses import dataclass, field
from types import SimpleNamespace

from aiohttp import web

from outlast.models import Model


@dataclass
class ScriptedResponse:
    chunks: object
    """Bytes to write, and delays in seconds."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    aborts: bool = False


def encode_json(value):
    """Encode as unescaped UTF-8, as providers do, so that a chunk can end inside a character."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def build_json_response(value, status=200, **headers):
    body = value if isinstance(value, bytes) else encode_json(value)
    named_headers = {name.replace("_", "-"): text for name, text in headers.items()}
    return ScriptedResponse([body], status, {"Content-Type": "application/json"} | named_headers)


def build_error_response(status, message, **fields):
    return build_json_response({"error": {"message": message, **fields}}, status)


def encode_event(event):
    if isinstance(event, dict):
        return b"data: %b\n\n" % encode_json(event)
    return f"data: {event}\n\n".encode() if isinstance(event, str) else event


def build_stream_response(*events, aborts=False):
    return ScriptedResponse(
        [*map(encode_event, events)], 200, {"Content-Type": "text/event-stream"}, aborts
    )


def build_json_lines_response(*events):
    lines = [encode_json(event) + b"\n" for event in events]
    return ScriptedResponse(lines, 200, {"Content-Type": "application/x-ndjson"})


class FakeServer:
    def __init__(self):
        self.script = []
        """The responses in order; the last repeats. Each may be a function of the request."""
        self.routes = {}
        """Responses by path. They take precedence over `script`."""
        self.requests = []

    def set_responses(self, *responses):
        self.script = list(responses)

    def create_model(self, spec="openai-chat/m", **settings):
        return Model(spec, base_url=self.url, **settings)

    @property
    def last_json(self):
        return self.requests[-1].json

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle_request, handler_cancellation=True, access_log=None),
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        await web.SockSite(self._runner, listener, backlog=2048).start()
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle_request(self, http_request):
        body = b"" if http_request.method == "CONNECT" else await http_request.content.read()
        request = SimpleNamespace(
            method=http_request.method,
            target=http_request.raw_path,
            path=http_request.path,
            headers=http_request.headers,
            body=body,
            json=json.loads(body) if body else None,
            port=http_request.transport.get_extra_info("peername")[1],
        )
        if not (scripted := self.routes.get(http_request.path)):
            self.requests.append(request)
            script = self.script or [build_json_response({"error": "not here"}, 404)]
            scripted = script.pop(0) if len(script) > 1 else script[0]
        if callable(scripted):
            scripted = scripted(request)
        if not isinstance(scripted, ScriptedResponse):
            scripted = build_json_response(scripted)
        response = web.StreamResponse(status=scripted.status, headers=scripted.headers)
        for chunk in scripted.chunks:
            if isinstance(chunk, bytes):
                await response.prepare(http_request)
                await response.write(chunk)
            await asyncio.sleep(0 if isinstance(chunk, bytes) else chunk)
        if scripted.aborts:
            http_request.transport.close()
        return response
