"""Each test has its own process, since OpenTelemetry's provider is global."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.agents import create_tool_call
from tests.support.environment import ROOT
from tests.support.processes import run_cli, run_process, run_python

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
AGENTS_SCRIPT = """
import os, sys
from outlast import *
from tests.support.agents import create_tool_call, create_scripted_agent

def look(word: str) -> str:
    return "secret result, " + os.environ.get("OPENAI_API_KEY", "")

def broken():
    raise ValueError("secret error")

@tool(on_crash="retry")
def die():
    if os.environ.get("DIE"):
        from outlast.runtime.tracing import _create_exporting_provider
        _create_exporting_provider(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], "").force_flush()
        os._exit(9)

helper = create_scripted_agent(
    create_tool_call("look", word="secret word"), "secret find", name="helper", tools=[look]
)
closer = create_scripted_agent("", "", "secret answer", name="closer")
lead = create_scripted_agent(
    [create_tool_call("helper", prompt="secret task"), create_tool_call("broken")],
    create_tool_call("transfer_to_closer"),
    name="lead", tools=[helper.as_tool(), broken], handoffs=[closer], instructions="secret rules",
)
"""


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.path == "/v1/traces"
        self.server.bodies += body
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receiver(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans, server.bodies = [], b""
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def get_attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def find_spans(spans, name):
    return sorted((s for s in spans if s.name == name), key=lambda s: s.start_time_unix_nano)


def build_span_tree(spans, parent=b""):
    children = (span for span in spans if span.parent_span_id == parent)
    return sorted((span.name, build_span_tree(spans, span.span_id)) for span in children)


def test_a_run_tree_is_one_trace_without_content(receiver):
    run_python("-c", AGENTS_SCRIPT + "lead.run('secret prompt', id='one')")
    chat = ("chat scripted", [])
    helper = ("invoke_agent helper", [chat, chat, ("execute_tool look", [])])
    calls = [("execute_tool broken", []), ("execute_tool helper", [helper])]
    handoff = [("execute_tool transfer_to_closer", []), ("invoke_agent closer", [chat])]
    assert build_span_tree(receiver.spans) == [
        ("invoke_agent lead", [chat, chat, *calls, *handoff])
    ]
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert b"secret" not in receiver.bodies
    (broken,) = find_spans(receiver.spans, "execute_tool broken")
    assert (broken.status.code, get_attributes(broken)["error.type"]) == (2, "error")
    (lead,) = find_spans(receiver.spans, "invoke_agent lead")
    assert get_attributes(lead)["gen_ai.conversation.id"] == "one"
    assert get_attributes(lead)["outlast.status"] == "completed"
    assert all(lead.end_time_unix_nano >= span.end_time_unix_nano for span in receiver.spans)


def test_content_capture_redacts_secrets(receiver):
    key = "sk-0123456789abcdef"
    run_python(
        "-c",
        AGENTS_SCRIPT + "lead.run('secret prompt')",
        env={CAPTURE: "true", "OPENAI_API_KEY": key},
    )
    look = get_attributes(*find_spans(receiver.spans, "execute_tool look"))
    assert json.loads(look["gen_ai.tool.call.arguments"]) == {"word": "secret word"}
    assert look["gen_ai.tool.call.result"] == "secret result, [masked]"
    first, *_, second, last = map(get_attributes, find_spans(receiver.spans, "chat scripted"))
    prompt = {"role": "user", "parts": [{"type": "text", "content": "secret prompt"}]}
    assert json.loads(first["gen_ai.input.messages"]) == [prompt]
    assert "secret rules" in first["gen_ai.system_instructions"]
    assert [message["role"] for message in json.loads(second["gen_ai.input.messages"])] == ["tool"]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "secret answer"
    assert key.encode() not in receiver.bodies


def test_a_resume_stays_in_the_trace_and_a_fork_links_to_it(receiver):
    script = (
        AGENTS_SCRIPT + "a = create_scripted_agent(create_tool_call('die'), 'done', tools=[die])\n"
        "a.run('go', id='r')\n"
    )
    assert run_process(sys.executable, "-c", script, env={"DIE": "1"}).returncode == 9
    (before,) = receiver.spans
    run_python("-c", script + "with Runtime() as runtime: runtime.get('r', a).fork(1)")
    resumed, fork = find_spans(receiver.spans, "invoke_agent agent")
    assert resumed.trace_id == before.trace_id != fork.trace_id
    assert [link.trace_id for link in fork.links] == [before.trace_id]


def test_the_applications_provider_is_used_and_its_span_is_the_parent(receiver, fake_provider):
    fake_provider.script = create_tool_call("add", a=2, b=3), "5"
    lines = run_python(ROOT / "examples/tracing.py").stdout.splitlines()
    assert lines == [
        "chat scripted, in invoke_agent adder",
        "execute_tool add, in invoke_agent adder",
        "chat scripted, in invoke_agent adder",
        "invoke_agent adder, in request",
    ]
    assert not receiver.spans


def test_the_cli_exports_model_attributes_and_a_failure(receiver, fake_provider):
    fake_provider.script = "Hello", 400
    Path("a.py").write_text("from outlast import Agent\nagent = Agent('a')")
    run_cli("run", "--agent", "a.py", "--id", "r", "Hi")
    (chat,) = find_spans(receiver.spans, "chat scripted")
    assert chat.kind == chat.SPAN_KIND_CLIENT
    assert chat.start_time_unix_nano < chat.end_time_unix_nano
    expected = {"provider.name": "openai", "request.model": "scripted", "operation.name": "chat"}
    expected |= {"usage.input_tokens": 100, "usage.output_tokens": 10}
    assert {name: get_attributes(chat)[f"gen_ai.{name}"] for name in expected} == expected
    run_cli("send", "r", "More", code=1)
    first, failed = find_spans(receiver.spans, "invoke_agent a")
    assert (failed.parent_span_id, failed.status.code) == (first.span_id, 2)


def test_nothing_is_imported_or_journaled_while_tracing_is_disabled(receiver):
    script = """
address = os.environ.pop("OTEL_EXPORTER_OTLP_ENDPOINT")
lead.run("go", id="unset")
os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=address, OTEL_SDK_DISABLED="true")
lead.run("go", id="disabled")
os.environ.update(OTEL_SDK_DISABLED="", OTEL_TRACES_EXPORTER="none")
lead.run("go", id="none")
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
import opentelemetry.trace
lead.run("go", id="imported")
with Runtime() as runtime:
    assert not any(runtime.get(info.id).state().notes for info in runtime.list())
"""
    run_python("-c", AGENTS_SCRIPT + script)
    assert not receiver.spans


def test_a_missing_extra_is_one_warning(receiver):
    script = "import logging; logging.basicConfig(); sys.modules['opentelemetry.sdk'] = None\n"
    result = run_python("-c", AGENTS_SCRIPT + script + "print(lead.run('go').status)")
    assert result.stdout == "completed\n"
    assert result.stderr.count("outlast[otel]") == 1
