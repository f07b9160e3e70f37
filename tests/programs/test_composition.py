"""Programs together with tool search, redaction, tracing and an application's users."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlast import tool
from outlast.server.event_filter import UserEventFilter
from outlast.tools import code_mode, tool_search
from tests.programs.support import create_agent, list_child_ids, repeat_last_result
from tests.support.agents import add, create_scripted_agent, create_tool_call, get_last_request


def test_a_search_finds_code_mode(runtime):
    agent = create_scripted_agent(
        create_tool_call("search_tools", query="add"),
        create_tool_call("call_tool", name="run_code", arguments={"code": "await add(1, 2)"}),
        repeat_last_result,
        tools=[tool_search(code_mode(tool(add, approval=True)))],
    )
    run = runtime.start(agent, "Go")
    (pending,) = run.result().pending
    run.approve(pending.call_id)
    assert (pending.name, run.result().output) == ("add", "3")
    assert "async def add(" in repr(get_last_request(agent).turns)


def test_the_members_of_a_nested_search_are_functions(runtime):
    agent = create_agent("await add(1, 2)", tools=[tool_search(tool(add, approval=True))])
    run = runtime.start(agent, "Go")
    run.approve(run.result().pending[0].call_id)
    assert run.result().output == "3"
    assert [spec.name for spec in get_last_request(agent).tools] == ["run_code"]


def test_a_program_with_redacted_values_replays(runtime, monkeypatch):
    secret = "a-secret-that-a-program-reads"
    monkeypatch.setenv("PROGRAM_API_KEY", secret)
    received = []

    def send(text: str) -> None:
        received.append(text)

    code = f"""
        for text in [await read_key(), {secret[:9]!r} + {secret[9:]!r}, "public"]:
            try:
                await send(text)
            except ValueError:
                print("refused")
        await add(1, 2)
    """
    tools = [tool(lambda: secret, name="read_key"), send, tool(add, approval=True)]
    run = runtime.start(create_agent(code, tools=tools), "Go")
    run.approve(run.result().pending[0].call_id)
    assert (run.result().output, received) == ("refused\nrefused\n3", ["public"])
    assert secret.encode() not in runtime.export(run.id)


def test_a_user_does_not_see_an_exception_that_a_program_printed(runtime):
    def connect() -> None:
        raise OSError("database.internal is down")

    code = "await asyncio.gather(connect(), return_exceptions=True)"
    agent = create_agent("await add(40, 2)", code, tools=[add, connect])
    run = runtime.start(agent, "Go")
    assert "database.internal" in run.result().output
    outputs = []
    for run_id in [run.id, *list_child_ids(run)]:
        history = runtime.get(run_id).history()
        events = UserEventFilter(history[0], [agent]).apply(history)
        outputs += [event.output for event in events if event.type == "tool_finished"]
    assert outputs == ["42", "An error occurred on the server."] * 2


def test_the_spans_of_a_program_are_under_its_call(runtime, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    runtime.run(create_agent("await add(1, 2)", tools=[add]), "Go")
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    (span,) = (span for span in spans.values() if span.name.endswith(" add"))
    ancestor_names = []
    while span.parent:
        span = spans[span.parent.span_id]
        ancestor_names.append(span.name)
    assert ancestor_names[1:] == ["execute_tool run_code", "invoke_agent agent"]
