"""End-to-end runs over HTTP."""

import asyncio
import random
import socket
import subprocess
import urllib.request
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from outlast import Agent, AsyncRuntime, Context, Model, RunError
from outlast.core.errors import ModelError
from tests.models.samples import SPECS, TURNS_FIELD, build_payloads, build_response
from tests.models.sdk_types import validate_request
from tests.models.server import (
    ScriptedResponse,
    build_error_response,
    build_json_response,
    build_stream_response,
)
from tests.support.environment import require_executable, wait_until

PATHS = {"completions": "chat", "responses": "responses", "messages": "anthropic"}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def detect_format(request):
    return PATHS.get(request.path.rpartition("/")[2], "gemini")


def look_up_twice(request):
    """Respond with one tool call in each of two steps, and then with the answer."""
    wire_format, step = detect_format(request), request.body.count(b"looked up")
    streamed = request.json.get("stream") or "stream" in request.path
    calls = [(f"call_{step}", "look_up", {"step": step})] if step < 2 else []
    return build_response(wire_format, "Wait." if calls else "Done.", calls, streamed)


def choose_failure(request, choose):
    start = build_payloads(
        detect_format(request), "Lost words", [("lost", "look_up", {"step": 9})]
    )[1][:2]
    return choose(
        [
            build_json_response({"error": {"message": "Slow down."}}, 429, Retry_After="0.1"),
            build_error_response(429, "Quota exceeded. Please retry in 0.1s."),
            build_error_response(429, "Too many requests."),
            build_error_response(500, "Oops."),
            build_json_response(b"<html>Bad gateway</html>", 502),
            build_json_response(b"", 503),
            build_json_response(OVERLOADED, 529),
            build_json_response(OVERLOADED),
            build_json_response(b'{"id": "cut'),
            ScriptedResponse([], aborts=True),
            build_stream_response(*start, OVERLOADED),
            build_stream_response(*start),
            build_stream_response(*start, aborts=True),
            build_stream_response(*start, *[b": alive\n\n", 0.05] * 5, aborts=True),
        ]
    )


@pytest.fixture
def call_counts():
    return Counter()


@pytest.fixture
def look_up(call_counts):
    async def look_up(step: int, context: Context) -> str:
        """Look something up."""
        call_counts[context.run_id, step] += 1
        return "looked up"

    return look_up


@pytest.mark.exhaustive
@pytest.mark.usefixtures("quick_retries")
async def test_a_thousand_runs_survive_a_provider_that_fails_three_requests_in_ten(
    server, look_up, call_counts, tmp_path
):
    generator = random.Random(0)
    server.set_responses(
        lambda r: (
            choose_failure(r, generator.choice) if generator.random() < 0.3 else look_up_twice(r)
        )
    )
    agents = [
        Agent(wire_format, server.create_model(spec), [look_up])
        for wire_format, spec in SPECS.items()
    ]
    # Two sockets per run stay below the default limit of 1,024 files.
    semaphore = asyncio.Semaphore(300)

    async with AsyncRuntime(tmp_path / "journal.db") as runtime:

        async def run(number):
            async with semaphore:
                if number < 500:
                    return await runtime.run(agents[number % 4], "Go.")
                return await (await runtime.start(agents[number % 4], "Go.")).result()

        results = await asyncio.gather(*map(run, range(1000)))
    assert {(result.output, result.usage.input_tokens) for result in results} == {("Done.", 300)}
    assert call_counts == {(result.id, step): 1 for result in results for step in (0, 1)}
    assert len(server.requests) > 4000
    assert {bool(request.json.get("stream")) for request in server.requests} == {True, False}


@pytest.mark.parametrize("first", SPECS)
@pytest.mark.parametrize("second", SPECS)
async def test_a_run_changes_provider_midway(server, look_up, call_counts, first, second):
    server.set_responses(look_up_twice, build_error_response(402, "Empty."), look_up_twice)
    models = [server.create_model(SPECS[first]), server.create_model(f"{SPECS[second]}2")]
    assert (await Agent("a", models, [look_up]).arun("Go.")).output == "Done."
    assert list(call_counts.values()) == [1, 1]
    assert TURNS_FIELD[second] in server.last_json
    validate_request(second, server.last_json)


@dataclass
class Forecast:
    city: str
    degrees: int


@pytest.mark.parametrize("wire_format", SPECS)
async def test_typed_output_comes_after_tools_and_a_correction(server, look_up, wire_format):
    answers = [{"city": "Oslo", "degrees": degrees} for degrees in ("cold", -3)]
    final_responses = [
        build_response(wire_format, "", [("final", "final_answer", answer)]) for answer in answers
    ]
    server.set_responses(look_up_twice, *final_responses)
    agent = Agent("a", server.create_model(SPECS[wire_format]), [look_up], output_type=Forecast)
    assert (await agent.arun("Go.")).output == Forecast("Oslo", -3)
    validate_request(wire_format, server.last_json)


async def test_a_run_resumes_once_its_key_is_corrected(server, look_up, call_counts, monkeypatch):
    def require_key(request):
        is_rejected = b"looked up" in request.body and "Authorization" not in request.headers
        return (
            build_error_response(401, "The key has expired.")
            if is_rejected
            else look_up_twice(request)
        )

    server.set_responses(require_key)
    agent = Agent("a", server.create_model("groq/m"), [look_up])
    with pytest.raises(RunError, match=r"The key has expired\. Check the key in GROQ_API_KEY"):
        await agent.arun("Go.", id="run")
    monkeypatch.setenv("GROQ_API_KEY", "a-new-key-0123")
    assert (await agent.arun("Go.", id="run")).output == "Done."
    assert list(call_counts.values()) == [1, 1]


@pytest.fixture(scope="module")
def llama_server():
    """Start llama.cpp's server with the smallest chat model, and yield its base URL."""
    from outlast.models.embedded.model import resolve_gguf_path

    command = [
        require_executable("llama-server"),
        "--jinja",
        "--ctx-size",
        "2048",
        "--parallel",
        "1",
    ]
    command += [
        "--threads",
        "1",
        "--model",
        resolve_gguf_path("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]
    command += ["--chat-template-file", Path(__file__).with_name("tool_template.jinja")]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_healthy():
        assert process.poll() is None
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
            return True

    with subprocess.Popen([*command, "--port", str(port)]) as process:
        try:
            wait_until(is_healthy, 120)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("embedded")
@pytest.mark.parametrize(
    ("spec", "streamed"),
    [
        ("llamacpp/m", False),
        ("llamacpp/m", True),
        ("openai-responses/m", True),
        ("anthropic/m", True),
    ],
)
async def test_a_real_llama_server_completes_a_run_with_a_tool(llama_server, spec, streamed):
    requested_cities = []

    def weather(city: str) -> str:
        """The weather in a city."""
        requested_cities.append(city)
        return "It is snowing."

    settings = {"temperature": 0, "max_output_tokens": 60, "retries": 0, "stream": streamed}
    model = Model(spec, base_url=llama_server, **settings)
    await model.check()
    result = await Agent("a", model, [weather], max_steps=3).arun("What is the weather in Oslo?")
    assert requested_cities == ["Oslo"] and "snowing" in result.output
    assert result.usage.cached_tokens > 200
    with pytest.raises(ModelError) as raised:
        await model.ask("word " * 3000)
    assert raised.value.kind == "overflow"
    if spec.startswith("llamacpp"):
        assert await model.get_context_window() == 2048 - 60
