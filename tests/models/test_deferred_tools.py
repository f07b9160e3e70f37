"""`tool_search` on each wire format, under ReAct and on the embedded model."""

import json
from itertools import pairwise

import pytest

from outlast import Agent, AsyncRuntime, tool
from outlast.core.model import LanguageModel
from outlast.models.embedded.decoding.decoder import ReplyDecoder
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.syntax import JSON_LIST
from outlast.tools import tool_search
from tests.models.samples import SPECS, TURNS_FIELD, build_response
from tests.models.scripted_backend import ScriptedBackend
from tests.models.sdk_types import validate_request

SEARCH = "search_tools", {"query": "weather"}
DISPATCH = "call_tool", {"name": "geo.forecast", "arguments": {"city": "Lima"}}


@tool(name="geo.forecast", approval=True)
def get_forecast(city: str) -> str:
    """Look up tomorrow's weather."""
    return f"Sunny in {city}"


def send_mail(recipient: str) -> None:
    """Send a letter."""


async def run_with_restart(model, **options):
    """Run until the approval, and finish in another runtime, which rebuilds the state."""
    agent = Agent("a", model, [tool_search([get_forecast, send_mail])], **options)
    async with AsyncRuntime() as runtime:
        (pending,) = (await runtime.run(agent, "Weather in Lima?", id="r")).pending
    assert (pending.name, pending.arguments) == ("geo.forecast", {"city": "Lima"})
    async with AsyncRuntime() as runtime:
        run = await runtime.get("r", agent)
        await run.approve(pending.call_id)
        assert (await run.result()).output == "Done."


def assert_requests_extend(server, turns_field):
    assert b"forecast" not in server.requests[0].body
    assert b"Sunny in Lima" in server.requests[-1].body
    assert b"send_mail" not in server.requests[-1].body
    bodies = [request.json for request in server.requests]
    for previous, current in pairwise(bodies):
        shared_turns = current[turns_field][: len(previous[turns_field])]
        assert current | {turns_field: shared_turns} == previous


@pytest.mark.parametrize("wire_format", [*SPECS, "ollama"])
async def test_each_request_extends_the_previous_one(server, wire_format):
    server.set_responses(
        build_response(wire_format, "Wait.", [("call_1", *SEARCH)]),
        build_response(wire_format, "Wait.", [("call_2", *DISPATCH)]),
        build_response(wire_format, "Done."),
    )
    spec = SPECS.get(wire_format, "ollama/m")
    await run_with_restart(server.create_model(spec, stream=False, context_window=9000))
    assert_requests_extend(server, TURNS_FIELD.get(wire_format, "messages"))
    assert b"geo__forecast" not in server.requests[-1].body  # the call and its result are wrapped
    if wire_format in SPECS:
        validate_request(wire_format, server.last_json)


@pytest.mark.parametrize(
    ("protocol", "action"),
    [
        ("react", json.dumps({"function_name": DISPATCH[0], "function_parms": DISPATCH[1]})),
        ("react-line", f"call_tool: {json.dumps(DISPATCH[1])}"),
        ("react-line", "geo.forecast: Lima"),
    ],
)
async def test_react_requests_extend_the_previous_one(server, protocol, action):
    texts = "Action: search_tools: weather\nPAUSE", f"Action: {action}\nPAUSE", "Answer: Done."
    server.set_responses(*(build_response("chat", text) for text in texts))
    await run_with_restart(server.create_model(stream=False, protocol=protocol))
    assert_requests_extend(server, "messages")


class DecoderModel(LanguageModel):
    """The embedded model's decoder on a scripted backend, which makes `calls` and then answers."""

    spec = "guided"

    def __init__(self, *calls):
        self.texts = [(name, json.dumps(arguments)) for name, arguments in calls]
        self.chats, self.grammars = [], []

    async def get_context_window(self):
        return 9000

    async def complete(self, request, emit=None):
        backend = (
            ScriptedBackend(0.1, *self.texts.pop(0))
            if self.texts
            else ScriptedBackend(0.9, "Done.")
        )
        self.chats.append(build_request_chat(request, JSON_LIST, "")["messages"])
        reply = await ReplyDecoder(backend, JSON_LIST, request, "").generate_reply()
        self.grammars.append(f"{backend.selections}{backend.requests[0]['grammar']}")
        return reply


async def test_the_grammar_gains_the_found_tools_while_the_prompt_only_grows():
    model = DecoderModel(SEARCH, ("geo.forecast", {"city": "Lima"}))
    await run_with_restart(model)
    first, second, third = model.chats
    assert second[: len(first)] == first and third[: len(second)] == second
    assert "forecast" not in str(first) and "call_tool" not in str(third)
    assert "forecast" not in model.grammars[0]
    assert '"city"' in model.grammars[1] and "send_mail" not in model.grammars[1]


async def test_the_grammar_has_only_a_required_deferred_tool():
    model = DecoderModel(("geo.forecast", {"city": "Lima"}))
    await run_with_restart(model, tool_choice="geo.forecast")
    assert "geo.forecast" in model.grammars[0] and "search_tools" not in model.grammars[0]
