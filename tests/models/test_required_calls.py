"""`Request.required_tools` on the wire: a field where the provider has one, else an instruction."""

import pytest
from msgspec.structs import replace

from outlast.core.builtin_tools import read_result
from tests.models.samples import (
    SPECS,
    TURNS_FIELD,
    WEATHER,
    build_follow_up,
    build_question,
    build_response,
)
from tests.models.sdk_types import validate_request
from tests.models.server import build_error_response

TOOLS = [WEATHER, replace(WEATHER, name="geo.time"), replace(WEATHER, name="news")]
ONE, SOME, ALL = ["geo.time"], ["weather", "news"], [tool.name for tool in TOOLS]
CALL = "call_1", "weather", {"city": "Oslo"}
INSTRUCTION = b"Do not reply with text alone."


def build_request(names):
    return build_question(tools=TOOLS, required_tools=names, builtin_tools=[read_result.spec])


def build_gemini_config(**fields):
    return {"functionCallingConfig": {"mode": "ANY", **fields}}


@pytest.mark.parametrize(
    ("wire_format", "names", "expected", "has_instruction"),
    [
        ("chat", ONE, {"type": "function", "function": {"name": "geo__time"}}, False),
        ("chat", SOME, "required", True),
        ("chat", ALL, "required", False),
        ("responses", ONE, {"type": "function", "name": "geo__time"}, False),
        (
            "responses",
            SOME,
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": name} for name in SOME],
            },
            False,
        ),
        ("responses", ALL, "required", False),
        ("anthropic", ONE, {"type": "tool", "name": "geo__time"}, False),
        ("anthropic", SOME, {"type": "any"}, True),
        ("anthropic", ALL, {"type": "any"}, False),
        ("gemini", ONE, build_gemini_config(allowedFunctionNames=["geo__time"]), False),
        ("gemini", SOME, build_gemini_config(allowedFunctionNames=SOME), False),
        ("gemini", ALL, build_gemini_config(), False),
    ],
)
async def test_only_the_required_request_is_forced(
    server, wire_format, names, expected, has_instruction
):
    server.set_responses(build_response(wire_format, calls=[CALL]))
    model = server.create_model(SPECS[wire_format], stream=False)
    await model.complete(build_request(names))
    await model.complete(build_request(()))
    forced, free = server.requests
    field = "toolConfig" if wire_format == "gemini" else "tool_choice"
    validate_request(wire_format, forced.json)
    assert forced.json[field] == expected and field not in free.json
    assert (INSTRUCTION in forced.body) == has_instruction
    assert forced.json["tools"] == free.json["tools"]


async def test_openai_restricts_chat_completions_to_a_subset(server):
    missing_path = build_error_response(404, "Not found")
    server.set_responses(missing_path, build_response("chat", calls=[CALL]))
    await server.create_model("openai/m").complete(build_request(SOME))
    validate_request("chat", server.last_json)
    allowed_tools = server.last_json["tool_choice"]["allowed_tools"]["tools"]
    assert [tool["function"]["name"] for tool in allowed_tools] == SOME


@pytest.mark.parametrize(
    ("spec", "wire_format", "settings"),
    [
        ("anthropic/m", "anthropic", {"extra_body": {"thinking": {"type": "adaptive"}}}),
        ("openai-chat/m", "chat", {"extra_body": {"enable_thinking": True}}),
        ("ollama/m", "ollama", {"context_window": 9000}),
        ("openai-chat/m", "chat", {"protocol": "react"}),
    ],
)
async def test_a_model_that_is_known_to_refuse_gets_an_instruction(
    server, spec, wire_format, settings
):
    server.set_responses(build_response(wire_format))
    await server.create_model(spec, stream=False, **settings).complete(build_request(["news"]))
    [request] = server.requests
    assert "tool_choice" not in request.json
    assert "Call the tool news now." in str(request.json["messages"][-1])


@pytest.mark.parametrize(
    ("spec", "wire_format", "status", "message"),
    [
        ("anthropic/m", "anthropic", 400, 'tool_choice: type "tool" and "any" are not supported'),
        ("deepseek/m", "chat", 400, "Thinking mode does not support this tool_choice"),
        ("mistral/m", "chat", 422, "Invalid tool_choice"),
        ("openrouter/m", "chat", 404, "No endpoints found that support the provided 'tool_choice'"),
        ("gemini/m", "gemini", 400, "The schema produces a constraint that has too many states"),
    ],
)
async def test_a_refusal_is_learned_and_the_instruction_stays_in_the_prefix(
    server, spec, wire_format, status, message
):
    refusal = build_error_response(status, message)
    server.set_responses(refusal, build_response(wire_format, calls=[CALL]))
    model = server.create_model(spec, stream=False)
    reply = await model.complete(build_request(["weather"]))
    await model.complete(build_follow_up(reply, tools=TOOLS))
    await model.complete(build_request(["weather"]))
    _, instructed, follow_up, second = server.requests
    assert INSTRUCTION in instructed.body and second.body == instructed.body
    assert instructed.json.keys().isdisjoint(("tool_choice", "toolConfig"))
    turns = instructed.json[TURNS_FIELD[wire_format]]
    assert follow_up.json[TURNS_FIELD[wire_format]][: len(turns)] == turns
