"""Tool arguments reach listeners as they arrive, under the id that the call keeps."""

import json

import pytest
from msgspec.structs import replace

from outlast import Agent, AsyncRuntime
from outlast.core.events import Retrying, ToolCallDelta
from tests.models.samples import (
    SPECS,
    WEATHER,
    build_block_events,
    build_chat_call,
    build_chat_delta,
    build_question,
    build_response,
)
from tests.models.server import build_stream_response
from tests.support.agents import add, create_scripted_agent, create_tool_call

CHUNKS = ['{"ci', 'ty": "Os', 'lo"}']


def build_chunked_events(wire_format, name="weather", chunks=CHUNKS):
    if wire_format == "chat":
        calls = [build_chat_call("", name=name), *({"function": {"arguments": c}} for c in chunks)]
        deltas = [build_chat_delta(tool_calls=[call | {"index": 0}]) for call in calls]
        return [*deltas, build_chat_delta("tool_calls"), "[DONE]"]
    if wire_format == "anthropic":
        start = {"type": "tool_use", "id": "call_1", "name": name, "input": {}}
        blocks = build_block_events(0, start, *({"partial_json": chunk} for chunk in chunks))
        return [*blocks, {"type": "message_stop"}]
    item = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": name}
    delta = {"type": "response.function_call_arguments.delta", "output_index": 0}
    output = [item | {"arguments": "".join(chunks)}]
    return [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *(delta | {"delta": chunk} for chunk in chunks),
        {"type": "response.completed", "response": {"status": "completed", "output": output}},
    ]


async def collect_deltas(model, request):
    events = []
    reply = await model.complete(request, events.append)
    return reply, [event for event in events if isinstance(event, ToolCallDelta)]


def join_arguments(deltas):
    texts = {}
    for delta in deltas:
        key = delta.call_id, delta.name
        texts[key] = texts.get(key, "") + delta.text
    return {key: json.loads(text) for key, text in texts.items()}


def index_arguments(reply):
    return {(call.call_id, call.name): call.arguments for call in reply.tool_calls}


@pytest.mark.parametrize("wire_format", ["chat", "responses", "anthropic"])
async def test_each_chunk_is_emitted_with_the_original_tool_name(server, wire_format):
    server.set_responses(build_stream_response(*build_chunked_events(wire_format, "geo__weather")))
    request = build_question(tools=[replace(WEATHER, name="geo.weather")])
    reply, deltas = await collect_deltas(server.create_model(SPECS[wire_format]), request)
    [call] = reply.tool_calls
    assert deltas == [ToolCallDelta(call.call_id, "geo.weather", chunk) for chunk in CHUNKS]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("wire_format", [*SPECS, "ollama"])
async def test_every_call_gets_its_arguments_once(server, wire_format, streamed):
    calls = [("a", "weather", {"city": "Oslo"}), ("b", "weather", {})]
    server.set_responses(build_response(wire_format, "Wait.", calls, streamed))
    model = server.create_model(SPECS.get(wire_format, "ollama/m"), context_window=9000)
    reply, deltas = await collect_deltas(model, build_question())
    assert len(reply.tool_calls) == 2
    assert join_arguments(deltas) == index_arguments(reply)


@pytest.mark.parametrize("first_arguments", ["{}", '{"city": "Oslo"}'])
async def test_placeholder_or_repeated_arguments_are_not_emitted(server, first_arguments):
    calls = build_chat_call(first_arguments, index=0), build_chat_call(index=0)
    events = [build_chat_delta(tool_calls=[call]) for call in calls]
    server.set_responses(build_stream_response(*events, build_chat_delta("tool_calls")))
    _, deltas = await collect_deltas(server.create_model(), build_question())
    assert [delta.text for delta in deltas] == ['{"city": "Oslo"}']


async def test_a_retry_starts_a_new_call(server, quick_retries):
    events = build_chunked_events("chat")
    server.set_responses(build_stream_response(*events[:2]), build_stream_response(*events))
    emitted = []
    reply = await server.create_model().complete(build_question(), emitted.append)
    abandoned, retrying, *deltas = emitted
    assert isinstance(retrying, Retrying) and abandoned.call_id != deltas[0].call_id
    assert join_arguments(deltas) == index_arguments(reply)


@pytest.mark.parametrize(
    ("protocol", "action", "is_incremental"),
    [
        ("react", '{"function_name": "weather", "function_parms": {"city": "O}slo"}}', True),
        ("react", "{'function_name': 'weather', 'function_parms': {'city': 'Oslo'}}", False),
        ("react-line", 'weather: {"city": "Oslo"}\nAction: weather: Rome', True),
        ("react-line", "weather: Oslo", False),
    ],
)
async def test_react_emits_the_arguments_without_its_markup(
    server, protocol, action, is_incremental
):
    text = f"Thought: I need it.\nAction: {action}\nPAUSE"
    server.set_responses(build_response("chat", list(text), streamed=True))
    reply, deltas = await collect_deltas(server.create_model(protocol=protocol), build_question())
    assert reply.tool_calls and join_arguments(deltas) == index_arguments(reply)
    assert (len(deltas) > 3) == is_incremental


async def test_a_run_starts_the_call_that_was_streamed(server):
    events = build_chunked_events("chat", "add", ['{"a": 1,', ' "b": 2}'])
    server.set_responses(build_stream_response(*events), build_response("chat", streamed=True))
    child = Agent("child", server.create_model(), tools=[add])
    parent = create_scripted_agent(
        create_tool_call("child", prompt="Add one and two."), "Done", tools=[child.as_tool()]
    )
    received = []
    async with AsyncRuntime() as runtime:
        await runtime.run(parent, "Go", on_event=received.append)
    child_events = [event.event for event in received if event.type == "child_event"]
    for run_events in (received, child_events):
        [started] = [event for event in run_events if event.type == "tool_started"]
        deltas = [event for event in run_events if event.type == "tool_call_delta"]
        assert [delta.call_id for delta in deltas] == [started.call_id] * 2
