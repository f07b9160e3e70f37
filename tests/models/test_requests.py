"""Request encoding: history, schemas and settings."""

import json
import re
from itertools import pairwise

import msgspec
import pytest

from outlast.core.errors import ModelError
from outlast.core.messages import (
    CallResult,
    Image,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
    UserTurn,
)
from tests.models.samples import (
    SPECS,
    TURNS_FIELD,
    WEATHER,
    build_block_events,
    build_chat_call,
    build_chat_delta,
    build_chat_payload,
    build_follow_up,
    build_gemini_payload,
    build_question,
    build_response,
)
from tests.models.sdk_types import validate_request
from tests.models.server import build_error_response, build_stream_response

IMAGE = Image(b"picture", "image/jpeg")
SUCCESSFUL_CALL, FAILED_CALL = (
    ToolCall("weather", {"city": "Oslo"}, "a"),
    ToolCall("weather", {}, "b"),
)
HISTORY = [
    UserTurn("Where is this?", [IMAGE]),
    ModelTurn(Reply("Looking.", [SUCCESSFUL_CALL, FAILED_CALL])),
    ResultsTurn(
        [
            CallResult(SUCCESSFUL_CALL, "first", images=[IMAGE]),
            CallResult(FAILED_CALL, "second", "error"),
        ]
    ),
    UserTurn("Hurry."),
    UserTurn("Please."),
    ModelTurn(Reply("Oslo.")),
    UserTurn("Thanks."),
]


async def send_request(server, wire_format, request, **settings):
    server.set_responses(build_response(wire_format))
    await server.create_model(SPECS[wire_format], **settings).complete(request)
    return server.last_json


async def replay_reply(server, wire_format, response, spec=None, **settings):
    """Return a reply's entries in the next request, after a round trip through JSON."""
    server.set_responses(response, build_response(wire_format))
    reply = await server.create_model(SPECS[wire_format]).complete(build_question())
    reply = msgspec.json.decode(msgspec.json.encode(reply), type=Reply)
    await server.create_model(spec or SPECS[wire_format], **settings).complete(
        build_follow_up(reply)
    )
    return server.last_json[TURNS_FIELD[wire_format]][1:]


@pytest.mark.parametrize("may_call", [True, False])
@pytest.mark.parametrize("wire_format", SPECS)
async def test_requests_match_the_official_sdks_types(server, wire_format, may_call):
    request = Request(HISTORY, "Be brief.", [WEATHER], may_call)
    sent = await send_request(
        server, wire_format, request, stream=may_call, temperature=0.5, max_output_tokens=99
    )
    validate_request(wire_format, sent)
    body = server.requests[-1].body
    assert body.count(b"cGljdHVyZQ==") == 2 and b"Be brief." in body
    assert ("tools" in sent) == (may_call or wire_format != "chat")
    assert (b'"none"' in body.lower()) == (not may_call and wire_format != "chat")
    sent[TURNS_FIELD[wire_format]][1]["made_up"] = 1
    with pytest.raises((AssertionError, ValueError)):
        validate_request(wire_format, sent)


@pytest.mark.parametrize("spec", [*SPECS.values(), "mistral/m"])
async def test_each_request_has_the_previous_one_as_its_prefix(server, spec):
    server.set_responses(build_response({v: k for k, v in SPECS.items()}.get(spec, "chat")))
    for end in (1, 3, 4, 5, 7):
        turns = [msgspec.structs.replace(turn, rendered={}) for turn in HISTORY[:end]]
        await server.create_model(spec).complete(Request(turns, "Be brief.", [WEATHER]))
    bodies = [request.body for request in server.requests]
    assert all(b.startswith(a.removesuffix(b"]}")) for a, b in pairwise(bodies))


async def test_signed_and_redacted_thinking_is_replayed_unchanged_and_in_order(server):
    thinking = {"type": "thinking", "thinking": "", "signature": ""}
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    response = build_stream_response(
        *build_block_events(
            0, thinking, {"thinking": "H"}, {"thinking": "m"}, {"signature": "one"}
        ),
        *build_block_events(1, {"type": "redacted_thinking", "data": "xyz"}),
        *build_block_events(2, {"type": "text", "text": ""}, {"text": "Wait."}),
        *build_block_events(3, thinking, {"signature": "two"}),
        *build_block_events(4, use),
        {"type": "message_stop"},
    )
    assert (await replay_reply(server, "anthropic", response))[0]["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "one"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": "Wait."},
        {"type": "thinking", "thinking": "", "signature": "two"},
        use,
    ]


async def test_a_signature_stays_on_the_part_that_carried_it(server):
    call = {"functionCall": {"name": "weather", "args": {}}}
    parts = [
        {"text": "So"},
        {"text": "", "thoughtSignature": "t"},
        call | {"thoughtSignature": "s"},
        call,
    ]
    response = build_stream_response(
        *(build_gemini_payload(part, finish=None) for part in parts), build_gemini_payload()
    )
    assert (await replay_reply(server, "gemini", response))[0]["parts"] == parts
    other_model_parts = (await replay_reply(server, "gemini", response, "gemini/other"))[0]["parts"]
    signatures = [part.get("thoughtSignature") for part in other_model_parts]
    assert signatures == [None, "skip_thought_signature_validator", None]


async def test_a_signature_on_a_chat_call_is_replayed_on_it(server):
    extra = {"google": {"thought_signature": "s"}}
    response = build_stream_response(
        build_chat_delta(tool_calls=[build_chat_call(extra_content=extra)]), "[DONE]"
    )
    assert (await replay_reply(server, "chat", response))[0]["tool_calls"][0][
        "extra_content"
    ] == extra


REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"}
ITEM = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "weather", "arguments": "{}"}
MESSAGE_ITEM = {"type": "message", "id": "m_1", "phase": "commentary", "content": [{"text": "So."}]}


async def test_reasoning_items_are_replayed_complete_with_what_followed_them(server):
    sent = await replay_reply(
        server, "responses", {"output": [REASONING, MESSAGE_ITEM, ITEM, REASONING]}
    )
    assert (sent[0], sent[2]) == (REASONING, ITEM)
    assert (sent[1]["id"], sent[1]["phase"], sent[3]["type"]) == (
        "m_1",
        "commentary",
        "function_call_output",
    )
    assert (server.last_json["store"], server.last_json["include"]) == (
        False,
        ["reasoning.encrypted_content"],
    )
    validate_request("responses", server.last_json)


async def test_a_reasoning_item_that_is_only_an_id_is_omitted_with_the_ids_after_it(server):
    id_only = REASONING | {"encrypted_content": None}
    await replay_reply(server, "responses", {"output": [id_only, MESSAGE_ITEM, ITEM]})
    assert not re.search(b"rs_1|fc_1|m_1", server.requests[-1].body)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_text_returns_under_its_field_and_only_to_its_origin(server, field):
    response = build_chat_payload(calls=[build_chat_call()], **{field: "Hm."})
    assert (await replay_reply(server, "chat", response))[0][field] == "Hm."
    assert field not in (await replay_reply(server, "chat", response, "openai-chat/other"))[0]
    assert field not in (await replay_reply(server, "chat", response, replay_reasoning=False))[0]
    assert (await replay_reply(server, "chat", response, "deepseek/m"))[0][
        "reasoning_content"
    ] == ""


async def test_streamed_reasoning_details_are_joined_under_their_signature(server):
    detail = {"type": "reasoning.text", "index": 0}
    fragments = [{"text": "H"}, {"text": "m"}, {"signature": "s"}]
    response = build_stream_response(
        *(build_chat_delta(reasoning_details=[detail | p]) for p in fragments),
        build_chat_delta("stop", content="A"),
    )
    sent = await replay_reply(server, "chat", response)
    assert sent[0]["reasoning_details"] == [detail | {"text": "Hm", "signature": "s"}]


async def test_opaque_state_does_not_follow_the_model_to_another_address(server):
    server.set_responses(build_chat_payload("A", reasoning="private"))
    request = build_follow_up(
        await server.create_model().complete(build_question()), UserTurn("And?")
    )
    await server.create_model().complete(request)
    server.url += "/elsewhere"
    await server.create_model().complete(request)
    assert [b"private" in request.body for request in server.requests] == [False, True, False]


@pytest.mark.parametrize(
    ("spec", "wire_format", "id_pattern"),
    [
        ("mistral/m", "chat", "[a-zA-Z0-9]{9}"),
        ("anthropic/m", "anthropic", r"[\w-]+"),
        ("azure/m", "responses", ".{1,64}"),
    ],
)
async def test_another_providers_call_ids_are_mapped_alike_on_calls_and_results(
    server, spec, wire_format, id_pattern
):
    calls = [ToolCall("weather", id=f"functions.weather:{'0' * 64}{n}") for n in range(2)]
    reply = Reply(tool_calls=calls, opaque={"origin": "x", "parts": [["own", {"secret": 1}]]})
    server.set_responses(build_response(wire_format))
    for _ in range(2):
        await server.create_model(spec).complete(build_follow_up(reply))
    first, second = (request.body.decode() for request in server.requests)
    ids = re.findall(r'"(?:id|call_id|tool_call_id|tool_use_id)":"([^"]*)"', first)
    assert first == second and "secret" not in first
    assert (
        ids[:2] == ids[2:] and ids[0] != ids[1] and all(re.fullmatch(id_pattern, id) for id in ids)
    )


@pytest.mark.parametrize("wire_format", SPECS)
async def test_invalid_arguments_are_replayed_as_an_empty_object(server, wire_format):
    await send_request(
        server,
        wire_format,
        build_follow_up(Reply(tool_calls=[ToolCall("a b", unreadable='{"brok')])),
    )
    assert not re.search(b"brok|a b", server.requests[-1].body)
    assert re.search(rb'"(arguments|input|args)":"?\{\}', server.requests[-1].body)


@pytest.mark.parametrize(("wire_format", "field"), [("anthropic", "content"), ("gemini", "parts")])
async def test_parallel_results_share_one_turn_in_call_order(server, wire_format, field):
    _, _, results = (await send_request(server, wire_format, Request(HISTORY[:3])))[
        TURNS_FIELD[wire_format]
    ]
    assert "first" in str(results[field][0]) and "second" in str(results[field][1])


@pytest.mark.parametrize("wire_format", SPECS)
async def test_empty_texts_and_empty_turns_are_not_sent(server, wire_format):
    turns = [
        UserTurn(""),
        ModelTurn(Reply(" \n")),
        UserTurn("Go."),
        ModelTurn(Reply("", [SUCCESSFUL_CALL])),
    ]
    sent = await send_request(
        server, wire_format, Request([*turns, ResultsTurn([CallResult(SUCCESSFUL_CALL, "")])])
    )
    assert len(sent[TURNS_FIELD[wire_format]]) == 4
    assert not re.search(r'"(text|output)": "\s*"', json.dumps(sent))


@pytest.mark.parametrize("wire_format", SPECS)
async def test_a_schema_goes_with_references_inlined_and_an_object_at_the_top(server, wire_format):
    location = {"type": "object", "properties": {"city": {"type": "string"}}}
    options = [{"properties": {"to": {"$ref": "#/$defs/Place"}}}, {"properties": {"n": {}}}]
    schema = {"$schema": "draft", "$defs": {"Place": location}, "oneOf": options}
    await send_request(server, wire_format, build_question(tools=[ToolSpec("go", "", schema)]))
    portable = {"type": "object", "properties": {"n": {}, "to": location}}
    assert msgspec.json.encode(portable) in server.requests[-1].body


@pytest.mark.parametrize(
    ("wire_format", "fields"),
    [
        ("chat", {"model"}),
        ("responses", {"model", "store", "include"}),
        ("anthropic", {"model", "max_tokens", "stream", "cache_control"}),
        ("gemini", set()),
    ],
)
async def test_only_explicit_settings_are_sent(server, wire_format, fields):
    """In particular, there is no output schema and no forced tool choice."""
    assert (await send_request(server, wire_format, build_question())).keys() == {
        *fields,
        "tools",
        TURNS_FIELD[wire_format],
    }


async def test_typed_output_is_a_tool_and_never_an_output_schema(server):
    final = ToolSpec("final_answer", "", WEATHER.parameters)
    sent = await send_request(server, "chat", build_question(tools=[WEATHER, final]))
    assert len(sent["tools"]) == 2 and not {"response_format", "tool_choice"} & sent.keys()


async def test_anthropic_gets_cache_marks_and_tokens_for_thinking(server):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 20_000}}
    sent = await send_request(
        server, "anthropic", build_question(instructions="Hi."), extra_body=thinking
    )
    assert sent["cache_control"] == sent["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert sent["max_tokens"] > 20_000 and sent["stream"]


async def test_provider_settings_pass_through(server):
    extra = {"generationConfig": {"topK": 3}, "tools": [{"googleSearch": {}}]}
    sent = await send_request(server, "gemini", build_question(), temperature=0, extra_body=extra)
    assert sent["generationConfig"] == {"temperature": 0, "topK": 3}
    assert [next(iter(tool)) for tool in sent["tools"]] == ["functionDeclarations", "googleSearch"]
    assert "store" not in await send_request(
        server, "responses", build_question(), extra_body={"store": None}
    )


@pytest.mark.parametrize(
    ("wire_format", "message", "rejected_text"),
    [
        (
            "chat",
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            '"max_tokens"',
        ),
        ("chat", "Unrecognized request argument supplied: stream_options", "stream_options"),
        ("chat", "'messages[0].role' does not support 'system' with this model.", '"system"'),
        ("chat", "Conversation roles must alternate user/assistant", '"Hurry."},{"role":"user"'),
        ("chat", "image input is not supported", "image_url"),
        ("responses", "Encrypted content is not supported with this model.", "include"),
        ("anthropic", "cache_control: Extra inputs are not permitted", "cache_control"),
        ("gemini", "Developer instruction is not enabled for models/gemma", "systemInstruction"),
    ],
)
async def test_a_library_added_field_is_dropped_once_a_provider_rejects_it(
    server, wire_format, message, rejected_text
):
    server.set_responses(
        lambda r: (
            build_error_response(400, message)
            if rejected_text.encode() in r.body
            else build_response(wire_format)
        )
    )
    model = server.create_model(SPECS[wire_format], stream=True, max_output_tokens=50, retries=0)
    for _ in range(2):
        assert (await model.complete(Request(HISTORY, "Be brief."))).text == "Sunny."
    assert len(server.requests) == 3 and b"Be brief." in server.requests[-1].body


async def test_a_change_that_does_not_fix_the_error_is_reverted(server):
    server.set_responses(
        *[build_error_response(400, "Bad: {'stream_options': ...}")] * 2, build_response("chat")
    )
    model = server.create_model(stream=True)
    with pytest.raises(ModelError):
        await model.ask("Hi")
    await model.ask("Hi")
    assert ["stream_options" in request.json for request in server.requests] == [True, False, True]


async def test_a_signature_that_is_stale_does_not_end_the_conversation(server):
    signed = {"type": "thinking", "thinking": "", "signature": "old"}
    response = {"type": "message", "content": [signed, {"type": "text", "text": "Hi."}]}
    stale = build_error_response(
        400, "messages.1.content.0: Invalid `signature` in `thinking` block"
    )
    server.set_responses(lambda request: stale if b'"old"' in request.body else response)
    model = server.create_model("anthropic/m")
    request = build_follow_up(await model.complete(build_question()), UserTurn("And?"))
    for _ in range(2):
        await model.complete(request)
    assert [b'"old"' in request.body for request in server.requests] == [False, True, False, False]


async def test_a_user_setting_is_rejected_with_the_providers_message(server):
    server.set_responses(
        build_error_response(400, "'temperature' does not support 0.2 with this model.")
    )
    with pytest.raises(ModelError, match=r"does not support 0\.2"):
        await server.create_model(temperature=0.2).ask("Hi")
    server.set_responses(build_error_response(400, "image input is not supported"))
    with pytest.raises(ModelError, match="image input"):
        await server.create_model().ask("What is this?", images=[IMAGE])
    assert len(server.requests) == 2


async def test_lone_surrogates_and_a_large_prompt_are_sent(server):
    server.set_responses(build_response("chat"))
    await server.create_model().ask("a\ud800" + "b" * 3_000_000)
    assert server.last_json["messages"][0]["content"] == "a\ufffd" + "b" * 3_000_000


async def test_imported_messages_alternate_for_a_provider_that_requires_it(server):
    server.set_responses(build_response("chat"))
    roles = "assistant", "assistant", "user", "user"
    await server.create_model("mistral/m", api_key="key").ask(
        [{"role": role, "content": "Hi"} for role in roles]
    )
    sent_roles = [message["role"] for message in server.last_json["messages"]]
    assert sent_roles == ["user", "assistant"] * 3 + ["user"]
