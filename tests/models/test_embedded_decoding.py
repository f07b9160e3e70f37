"""The embedded model's decoding pipeline in each call syntax, with a scripted backend."""

import json

import pytest

from outlast.core.messages import (
    FINAL_ANSWER,
    CallResult,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
    UserTurn,
)
from outlast.models.embedded.decoding.grounding import is_ungrounded
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.syntax import (
    JSON_LIST,
    TAGGED_JSON,
    ArgumentDelimiters,
    CallSyntax,
)
from tests.models.scripted_backend import ScriptedBackend, build_tool_spec

WRITE_SPEC = build_tool_spec("write_file", "path", "content")
WEATHER_SPEC = build_tool_spec("weather", "city")
TOOLS = [WRITE_SPEC, WEATHER_SPEC]
XML = CallSyntax(
    "<tool_call>\n<function=",
    ">\n<parameter=",
    "\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=",
    "\n</parameter>\n</function>\n</tool_call>",
    "calls",
    "<|im_end|>",
    ArgumentDelimiters(
        ">\n", "\n</parameter>\n<parameter=", "", "", ">\n</function>\n</tool_call>"
    ),
)
GO = UserTurn("Go")


def list_calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def script_weather_call(syntax, city):
    """Return the texts that call `weather`, after the reply has begun a call."""
    if syntax is XML:
        return ["weather", "city", f"{city}\n</parameter>"]
    return ["weather", f' {{"city": "{city}"}}}}' + ("]" if syntax is JSON_LIST else "\n")]


@pytest.mark.parametrize("syntax", [JSON_LIST, TAGGED_JSON])
@pytest.mark.parametrize(
    ("path", "content", "fence"),
    [("a.py", 'print("a\\n")', "```"), ("README.md", "Run:\n```sh\nmake\n```", "````")],
)
async def test_file_content_round_trips_as_a_code_block(syntax, path, content, fence):
    backend = ScriptedBackend(0, "write_file", json.dumps({"path": path}), content)
    reply = await backend.generate_reply(TOOLS, GO, syntax=syntax, required_tools=["write_file"])
    assert list_calls(reply) == [("write_file", {"path": path, "content": f"{content}\n"})]
    assert json.loads(backend.join_deltas("tool_call_delta")) == reply.tool_calls[0].arguments
    assert backend.requests[1]["stop"] == [f"\n{fence}\n"]
    chat = build_request_chat(Request([GO, ModelTurn(reply)], tools=TOOLS), syntax, "")
    assert chat["messages"][-1]["content"] == f"{backend.requests[1]['prompt']}{content}\n{fence}"


async def test_truncated_code_block_is_unreadable():
    backend = ScriptedBackend(0, "write_file", '{"path": "a.py"}', "def half(", is_truncated=True)
    reply = await backend.generate_reply(TOOLS, GO)
    [call] = reply.tool_calls
    assert (call.arguments, call.unreadable, reply.finish) == ({}, "def half(", "length")


@pytest.mark.parametrize(
    ("path", "texts", "content"),
    [
        ("a.py", ["x = 1\n```"], "x = 1\n"),
        ("__init__.py", ["```"], ""),
        ("a.txt", ["Say:\n```json\n{}", "End\n```"], "Say:\n```json\n{}\n```\nEnd\n"),
        ("a.markdown", ["# A\n```\nmake\n```\nEnd\n```"], "# A\n```\nmake\n```\nEnd\n"),
    ],
)
async def test_code_block_ends_at_the_outer_fence(path, texts, content):
    backend = ScriptedBackend(0, "write_file", json.dumps({"path": path}), *texts)
    assert (await backend.generate_reply(TOOLS, GO)).tool_calls[0].arguments["content"] == content


@pytest.mark.parametrize("syntax", [JSON_LIST, TAGGED_JSON, XML])
async def test_required_tool_is_the_only_choice_and_its_arguments_stream(syntax):
    ending = [] if syntax is JSON_LIST else ["</tool_call>" + syntax.end_of_turn]
    backend = ScriptedBackend(0.99, *script_weather_call(syntax, "Oslo"), *ending)
    reply = await backend.generate_reply(TOOLS, GO, syntax=syntax, required_tools=["weather"])
    assert list_calls(reply) == [("weather", {"city": "Oslo"})]
    assert len(backend.selections[0]) == 1
    assert backend.join_deltas("tool_call_delta") == '{"city": "Oslo"}'
    assert len(backend.events) > 1


@pytest.mark.parametrize("syntax", [TAGGED_JSON, XML])
async def test_call_after_text_is_decoded_and_a_repeat_ends_the_list(syntax):
    calls = [script_weather_call(syntax, city) for city in ("Oslo", "Lima", "Oslo")]
    texts = [*calls[0], syntax.separator, *calls[1], syntax.separator, *calls[2]]
    backend = ScriptedBackend(0, "\nLet me look.\n<tool_call>", *texts)
    reply = await backend.generate_reply(TOOLS, GO, syntax=syntax)
    assert reply.text == "Let me look."
    assert [arguments["city"] for _, arguments in list_calls(reply)] == ["Oslo", "Lima"]
    assert backend.join_deltas("tool_call_delta") == '{"city": "Oslo"}{"city": "Lima"}'


@pytest.mark.parametrize("syntax", [JSON_LIST, TAGGED_JSON, XML])
async def test_repeat_of_the_previous_step_is_replaced_by_an_answer(syntax):
    results = ResultsTurn([CallResult(ToolCall("weather", {"city": "Oslo"}), "Rain")])
    opening = [] if syntax is JSON_LIST else ["<tool_call>"]
    backend = ScriptedBackend(0, *opening, *script_weather_call(syntax, "Oslo"), "It rains.")
    reply = await backend.generate_reply(TOOLS, GO, results, syntax=syntax)
    assert (reply.text, reply.tool_calls) == ("It rains.", [])
    assert {event.type for event in backend.events} == {"text_delta"}


async def test_delimited_arguments_have_their_schemas_types():
    properties = {
        "size": {"$ref": "#/$defs/Size"},
        "count": {"type": "integer"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unused": {"type": "string"},
    }
    parameters = {"properties": properties, "required": ["count"]}
    spec = ToolSpec(FINAL_ANSWER, "", parameters | {"$defs": {"Size": {"enum": ["s", "large"]}}})
    texts = "size", "large", "count", "12\n", "zip", "0123\n</parameter>", "</function>"
    backend = ScriptedBackend(0, FINAL_ANSWER, *texts)
    reply = await backend.generate_reply([spec], GO, syntax=XML)
    assert list_calls(reply) == [(FINAL_ANSWER, {"size": "large", "count": 12, "zip": "0123"})]
    can_end = ["</function>" in selection[-1] for selection in backend.selections]
    assert can_end == [False, False, False, False, True, True]


async def generate_arguments(parameters, *texts, syntax=XML):
    backend = ScriptedBackend(0, FINAL_ANSWER, *texts)
    reply = await backend.generate_reply(
        [ToolSpec(FINAL_ANSWER, "", parameters)], GO, syntax=syntax
    )
    return reply.tool_calls[0].arguments, backend


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"const": "auto"}, {"type": "integer"}]}, "12\n", 12),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "string"}]}, "red\n</parameter>", "red"),
        ({"enum": ["auto", 3]}, "3\n", 3),
        ({"type": ["string", "null"]}, "None\n</parameter>", None),
        ({"type": "string"}, "null\n</parameter>", "null"),
        ({"anyOf": [{"$ref": "#/definitions/Size"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"$ref": "#/definitions/Size"}, {"type": "null"}]}, "None", "None"),
    ],
)
async def test_delimited_union_allows_each_of_its_options(schema, text, expected):
    parameters = {"properties": {"value": schema}, "definitions": {"Size": {"enum": ["None", "s"]}}}
    arguments, _ = await generate_arguments(parameters, "value", text)
    assert arguments == {"value": expected}


async def test_delimited_call_takes_keys_that_its_schema_does_not_name():
    parameters = {"type": "object", "additionalProperties": {"type": "integer"}}
    texts = "<parameter=", "Oslo>\n", "7\n", "<parameter=", "Lima>\n", "9\n", "</function>"
    arguments, _ = await generate_arguments(parameters, *texts)
    assert arguments == {"Oslo": 7, "Lima": 9}


async def test_only_a_nested_object_without_properties_takes_any_key():
    empty_object = {"type": "object", "properties": {}}
    for parameters in empty_object, {"type": "object", "properties": {"data": empty_object}}:
        _, backend = await generate_arguments(parameters, "{}}\n", syntax=TAGGED_JSON)
        schema = json.loads(backend.requests[0]["grammar"].partition("%json ")[2])
        assert schema["additionalProperties"] is False
        assert schema["properties"] == parameters["properties"]


async def test_truncated_delimited_value_is_unreadable():
    backend = ScriptedBackend(0, "weather", "city", "Os", is_truncated=True)
    reply = await backend.generate_reply(TOOLS, GO, syntax=XML, required_tools=["weather"])
    assert (reply.tool_calls[0].unreadable, reply.finish) == ("Os", "length")


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_calls"),
    [
        (
            '```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```',
            "",
            [{"city": "Oslo"}],
        ),
        ("Wait. <function=weather>{oops", "Wait.", ["<function=weather>{oops"]),
        ("Qwen writes `<function=weather>`.", "Qwen writes `<function=weather>`.", []),
        ('{"name": "Ada", "arguments": {}}', '{"name": "Ada", "arguments": {}}', []),
    ],
)
async def test_call_in_another_syntax_is_never_the_answer(text, expected_text, expected_calls):
    reply = await ScriptedBackend(0, text).generate_reply(TOOLS, GO, syntax=TAGGED_JSON)
    assert reply.text == expected_text
    assert [call.unreadable or call.arguments for call in reply.tool_calls] == expected_calls


async def test_think_block_becomes_reasoning():
    backend = ScriptedBackend(0, "<think>Easy.</think>\nParis.")
    reply = await backend.generate_reply([], GO, syntax=XML)
    assert (reply.reasoning, reply.text) == ("Easy.", "Paris.")
    assert backend.join_deltas("text_delta") == "Paris."


@pytest.mark.parametrize(
    ("message", "answer_probability", "call_count"),
    [("Tell me a joke", 0.04, 0), ("Is it wet in Oslo?", 0.04, 1), ("And in Norway?", 1e-5, 1)],
)
async def test_uncertain_call_requires_grounded_arguments(message, answer_probability, call_count):
    backend = ScriptedBackend(answer_probability, *script_weather_call(JSON_LIST, "Oslo"), "Ha.")
    reply = await backend.generate_reply([WEATHER_SPEC], UserTurn(message))
    assert (len(reply.tool_calls), reply.text) == (call_count, "" if call_count else "Ha.")
    assert backend.join_deltas("tool_call_delta") == '{"city": "Oslo"}' * call_count


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.04, False), ("kilometers", False), (["K4817"], False), (True, False), (7, True)],
)
def test_grounding_matches_word_stems_and_numbers(value, expected):
    results_turn = ResultsTurn([CallResult(ToolCall("find"), "Order K4817")])
    request = Request(
        [UserTurn("At 4%, in Kilometres"), results_turn], tools=[build_tool_spec("use", "value")]
    )
    assert is_ungrounded(ToolCall("use", {"value": value}), request) == expected


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        ("Action: mass: Venus\nPAUSE", "Action: mass: Venus\nPAUSE"),
        ("Thought: Again.\nAction: mass: Mars\nPAUSE", "Answer: Light."),
        ("Answer:", "Answer: Light."),
    ],
)
async def test_repeated_react_action_is_replaced_by_an_answer(generated, expected):
    action_turn = ModelTurn(Reply("Action: mass: Mars\nPAUSE"))
    turns = [UserTurn("Go"), action_turn, UserTurn("Observation: 0.1", from_person=False)]
    backend = ScriptedBackend(0.5, generated, "Answer: Light.")
    assert (await backend.generate_reply([], *turns, protocol="react-line")).text == expected
