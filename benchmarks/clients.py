"""A client for each interface of benchmarks/interfaces.py.

A client's methods return the answer as its user gets it, after following all of the run's events:

    send_message(agent_name, run_id, prompt, images)  starts a run, or continues it
    run_workflow(name, run_id, value)                 returns when the run ends or waits
    send_signal(name, run_id, value)                  sends the signal `review`
"""

import asyncio
import base64
import json
import os
import pty
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from scripted.agents import get_agent
from scripted.jobs import extract_words
from serving import start_server

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from outlast import AsyncRuntime, File, Runtime
from outlast.core.messages import generate_id
from tests.support.services import Postgres, Temporal

_AGENTS_FILE = Path(__file__).resolve().with_name("served_agents.py")
_OUTLAST = [sys.executable, "-m", "outlast"]


@contextmanager
def spawn_process(*command, stderr=None, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def _list_agent_references():
    return [f"{_AGENTS_FILE}:{name}" for name in os.environ["BENCH_AGENTS"].split()]


def _encode_base64(data):
    return base64.b64encode(data).decode()


class AsyncClient:
    def __init__(self, runtime, get_agent=get_agent):
        self._runtime = runtime
        self._get_agent = get_agent

    async def send_message(self, agent_name, run_id, prompt, images=()):
        agent, files = self._get_agent(agent_name), [*map(File, images)]
        return await self._follow_run(
            await self._runtime.send(agent, prompt, id=run_id, files=files)
        )

    async def run_workflow(self, name, run_id, value):
        return await self._follow_run(await self._runtime.start(get_agent(name), value, run_id))

    async def send_signal(self, name, run_id, value):
        run = await self._runtime.get(run_id, get_agent(name))
        await run.signal("review", value)
        return (await run.result()).output

    async def _follow_run(self, run):
        async for _ in run.events():
            pass
        return (await run.result()).output


class BlockingClient:
    """Each call runs in a thread, since the benchmark's own event loop must not be blocked."""

    def __init__(self, runtime):
        self._runtime = runtime

    async def send_message(self, agent_name, run_id, prompt, images=()):
        agent, files = get_agent(agent_name), [*map(File, images)]
        return await self._follow_run(self._runtime.send, agent, prompt, id=run_id, files=files)

    async def run_workflow(self, name, run_id, value):
        return await self._follow_run(self._runtime.start, get_agent(name), value, run_id)

    async def send_signal(self, name, run_id, value):
        def signal_and_wait():
            run = self._runtime.get(run_id, get_agent(name))
            run.signal("review", value)
            return run.result().output

        return await asyncio.to_thread(signal_and_wait)

    async def _follow_run(self, start_run, *arguments, **options):
        def start_and_follow():
            run = start_run(*arguments, **options)
            for _ in run.events():
                pass
            return run.result().output

        return await asyncio.to_thread(start_and_follow)


class TerminalClient:
    """Each call is a new process, which draws Markdown on a pseudo-terminal."""

    def __init__(self, runtime):
        self.setup_client = AsyncClient(runtime)
        """Does the untimed part of a job on the same journal, with no process for each call."""
        self._runtime = runtime

    async def send_message(self, agent_name, run_id, prompt, images=()):
        is_continued = await self._runtime.has_run(run_id)
        arguments = ["send", run_id, prompt] if is_continued else ["run", prompt, "--id", run_id]
        for index, image in enumerate(images):
            path = Path(os.environ["OUTLAST_HOME"], f"image-{index}.png")
            path.write_bytes(image)
            arguments += ["--file", path]
        return await asyncio.to_thread(self._run_command, agent_name, *arguments)

    async def run_workflow(self, name, run_id, value):
        return await asyncio.to_thread(self._run_command, name, "run", str(value), "--id", run_id)

    async def send_signal(self, name, run_id, value):
        return await asyncio.to_thread(self._run_command, name, "signal", run_id, "review", value)

    def _run_command(self, agent_name, *arguments):
        command = [*_OUTLAST, *arguments, "--agent", f"{_AGENTS_FILE}:{agent_name}"]
        env = os.environ | {"BENCH_AGENTS": agent_name, "TERM": "xterm"}
        master_fd, terminal_fd = pty.openpty()
        streams = {"stdin": terminal_fd, "stdout": terminal_fd, "stderr": terminal_fd}
        transcript = bytearray()
        with subprocess.Popen(command, env=env, **streams) as process:
            os.close(terminal_fd)
            with os.fdopen(master_fd, "rb", 0) as output, suppress(OSError):  # at the hang-up
                while chunk := output.read(65536):
                    transcript += chunk
        assert process.returncode == 0, transcript.decode()[-2000:]
        words = extract_words(re.sub(r"\x1b\[[\d;?]*\w", "", transcript.decode()))
        # Drafts are drawn before the final form, so the last occurrence of each word counts.
        return " ".join(reversed(dict.fromkeys(reversed(words))))


class ApiClient:
    """The commands that HTTP and the WebSocket share."""

    def __init__(self, connection):
        self._connection = connection
        self._last_seqs = defaultdict(int)

    async def send_message(self, agent_name, run_id, prompt, images=()):
        files = [{"data": _encode_base64(image)} for image in images]
        fields = {"prompt": prompt, "message_id": generate_id(), "files": files}
        return await self._execute_command("start", run_id, agent=agent_name, id=run_id, **fields)

    async def run_workflow(self, name, run_id, value):
        return await self._execute_command("start", run_id, agent=name, id=run_id, input=value)

    async def send_signal(self, name, run_id, value):
        return await self._execute_command("signal", run_id, name="review", value=value)

    async def _execute_command(self, command, run_id, **fields):
        run = await self._send_and_follow(command, run_id, fields, self._last_seqs[run_id])
        self._last_seqs[run_id] = run["seq"]
        assert run["status"] in ("completed", "waiting"), run["reason"]
        return run["output"]


class HttpClient(ApiClient):
    async def _send_and_follow(self, command, run_id, fields, after):
        session, run_path = self._connection, f"/api/runs/{run_id}"
        path = "/api/runs" if command == "start" else f"{run_path}/{command}"
        await (await session.post(path, json=fields)).read()
        await (await session.get(f"{run_path}/events?after={after}")).read()
        return await (await session.get(run_path)).json()


class WebSocketClient(ApiClient):
    async def _send_and_follow(self, command, run_id, fields, after):
        socket = self._connection
        await socket.send_json({"type": command, "run": run_id, **fields})
        await socket.send_json({"type": "watch", "run": run_id, "after": after})
        while not (message := await socket.receive_json()).get("at_rest"):
            assert message["type"] != "error", message
        await socket.send_json({"type": "unwatch", "run": run_id})
        return message["info"]


class FrontEndClient:
    """Sends the whole thread with each message, as the official clients do. It has no workflows."""

    def __init__(self, session):
        self._session = session
        self._threads = defaultdict(list)

    async def send_message(self, agent_name, run_id, prompt, images=()):
        messages = self._threads[run_id]
        messages.append(self._build_message(generate_id(), "user", prompt, images))
        body = self._build_body(run_id, messages)
        response = await self._session.post(f"{self.route}/{agent_name}", json=body)
        lines = (await response.read()).splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        text = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == self.delta_type)
        assert text, chunks[-1]
        message_ids = [chunk["messageId"] for chunk in chunks if "messageId" in chunk]
        messages.append(self._build_message(message_ids[-1], "assistant", text))
        return text


class AgUiClient(FrontEndClient):
    route = "/api/ag-ui"
    delta_type = "TEXT_MESSAGE_CONTENT"

    def _build_message(self, message_id, role, text, images=()):
        sources = (
            {"type": "data", "mimeType": "image/png", "value": _encode_base64(image)}
            for image in images
        )
        parts = [{"type": "image", "source": source} for source in sources]
        content = [{"type": "text", "text": text}, *parts] if parts else text
        return {"id": message_id, "role": role, "content": content}

    def _build_body(self, thread_id, messages):
        return {"threadId": thread_id, "runId": generate_id(), "messages": messages}


class AiSdkClient(FrontEndClient):
    route = "/api/ai-sdk"
    delta_type = "text-delta"

    def _build_message(self, message_id, role, text, images=()):
        urls = (f"data:image/png;base64,{_encode_base64(image)}" for image in images)
        parts = [{"type": "text", "text": text}, *({"type": "file", "url": url} for url in urls)]
        return {"id": message_id, "role": role, "parts": parts}

    def _build_body(self, thread_id, messages):
        return {"id": thread_id, "messages": messages}


@asynccontextmanager
async def open_async_python(journal=None, temporal=None, get_agent=get_agent):
    async with AsyncRuntime(journal, temporal) as runtime:
        yield AsyncClient(runtime, get_agent)


@asynccontextmanager
async def open_blocking_python():
    runtime = Runtime()
    try:
        yield BlockingClient(runtime)
    finally:
        await asyncio.to_thread(runtime.close)


@asynccontextmanager
async def open_terminal():
    async with AsyncRuntime() as runtime:
        yield TerminalClient(runtime)


@asynccontextmanager
async def open_server(client_class):
    async with start_server(*_list_agent_references()) as (session, *_):
        if client_class is WebSocketClient:
            async with session.ws_connect("/ws", max_msg_size=0) as socket:
                yield client_class(socket)
        else:
            yield client_class(session)


@asynccontextmanager
async def open_postgres():
    with Postgres(fsync=True) as database:
        async with open_async_python(database.url()) as client:
            yield client


@asynccontextmanager
async def open_cluster():
    command = [*_OUTLAST, "worker", *(f"--agent={agent}" for agent in _list_agent_references())]
    with Postgres(fsync=True) as database, Temporal() as temporal:
        settings = {"OUTLAST_JOURNAL": database.url(), "OUTLAST_TEMPORAL": temporal.address}
        with spawn_process(*command, stderr=subprocess.DEVNULL, **settings):
            async with open_async_python(database.url(), temporal.address) as client:
                yield client
