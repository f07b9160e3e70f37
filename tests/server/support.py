"""Test clients and real servers, run in a thread or as an `outlast serve` process."""

import asyncio
import base64
import json
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import httpx
import uvicorn
from fastapi import FastAPI
from websockets.sync.client import connect

from outlast.core.events import TextDelta
from outlast.server import create_app, launch
from outlast.testing import ScriptedModel
from tests.support.environment import wait_until

TOKEN = "a-token/for+tests=1"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def build_upload(name, data):
    return {"name": name, "data": base64.b64encode(data).decode()}


class PausingModel(ScriptedModel):
    """Streams a reply up to its `|`, and the remainder once `resume_event` is set."""

    def __init__(self, *script, **options):
        super().__init__(*script, **options)
        self.resume_event = threading.Event()

    async def complete(self, request, emit=None):
        reply = await super().complete(request, None)
        emit = emit or (lambda event: None)
        head, separator, tail = reply.text.partition("|")
        emit(TextDelta(head))
        while separator and not self.resume_event.is_set():
            await asyncio.sleep(0.01)
        emit(TextDelta(separator + tail))
        return reply


class Client(httpx.Client):
    def __init__(self, url, credentials=AUTH):
        super().__init__(
            base_url=url, headers=credentials, timeout=60, trust_env=False, verify=False
        )
        self.url = url
        self.credentials = credentials
        self.link = f"{url}/#token={TOKEN}"

    def request_json(self, path, body=None, **query):
        method = "GET" if body is None else "POST"
        response = self.request(method, f"/api/{path}", json=body, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def wait_until_idle(self, id):
        return self.request_json(f"runs/{id}", wait=50)

    def run(self, prompt="Go.", **fields):
        return self.wait_until_idle(self.request_json("runs", {"prompt": prompt, **fields})["id"])

    def open_websocket(self, **options):
        options.setdefault("additional_headers", self.credentials)
        return connect(f"ws{self.url[4:]}/ws", proxy=None, max_size=None, **options)


def authenticate_by_header(request):
    """Accept the metadata that `log_in` puts in a header."""
    return json.loads(request.headers.get("X-Identity", "null"))


def log_in(client, /, **metadata):
    """Return a client of the same server for a user with `metadata`, or for a stranger."""
    return Client(client.url, {"X-Identity": json.dumps(metadata)} if metadata else {})


def receive_until(socket, predicate):
    """Receive messages up to and including the first that satisfies `predicate`."""
    messages = [json.loads(socket.recv(50))]
    while not predicate(messages[-1]):
        messages.append(json.loads(socket.recv(50)))
    return messages


def extract_events(messages):
    return [event for message in messages for event in message.get("events", ())]


class ThreadedServer:
    def __init__(self, app, port=0):
        listener = launch.create_listener("127.0.0.1", port)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = uvicorn.Server(launch.build_uvicorn_config(app))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)

    def close(self):
        self._server.should_exit = True
        self._thread.join(30)


@contextmanager
def serve_mounted(agent):
    outlast_app = create_app([agent], token=TOKEN)
    parent_app = FastAPI(lifespan=outlast_app.router.lifespan_context)
    parent_app.mount("/agents", outlast_app)
    with closing(ThreadedServer(parent_app)) as server:
        yield f"{server.url}/agents"


class ServerProcess:
    def __init__(self, *arguments):
        command = [sys.executable, "-m", "outlast", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen(command, **pipes)
        self.link = next(line.strip() for line in self.process.stdout if "#token=" in line)
        self.url = self.link.partition("/#")[0]
        self.port = self.url.rpartition(":")[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
