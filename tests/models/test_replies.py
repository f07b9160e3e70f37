"""Response parsing, including responses that deviate from their format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.core.errors import ModelError
from outlast.core.events import Notice, ReasoningDelta, TextDelta
from outlast.core.messages import Request, ToolSpec, Usage, UserTurn
from outlast.core.type_schema import TypeSchema
from outlast.models.formats.inline_markup import ReasoningSplitter
from outlast.models.remote.stream_parser import DONE_MARKER, StreamParser
from tests.models.samples import (
    HYPOTHESIS_SETTINGS,
    SPECS,
    build_block_events,
    build_chat_call,
    build_chat_delta,
    build_chat_payload,
    build_follow_up,
    build_gemini_payload,
    build_question,
    build_response,
    join_deltas,
    split_at_offsets,
)
from tests.models.server import (
    ScriptedResponse,
    build_error_response,
    build_json_response,
    build_stream_response,
)

OSLO, ROME = {"city": "Oslo"}, {"city": "Rome"}
SELF_HOSTED = ("chat", "responses", "anthropic")


async def request_reply(server, response, wire_format="chat", emit=None):
    server.set_responses(response)
    return await server.create_model(SPECS[wire_format], retries=0).complete(build_question(), emit)


def list_calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("wire_format", SPECS)
async def test_text_and_parallel_calls_in_every_format(server, wire_format, streamed):
    events = []
    tool_calls = [("a", "weather", OSLO), ("b", "weather", ROME)]
    reply = await request_reply(
        server,
        build_response(wire_format, "Let me look.", tool_calls, streamed),
        wire_format,
        events.append,
    )
    assert reply.text == join_deltas(events, TextDelta) == "Let me look."
    assert list_calls(reply) == [("weather", OSLO), ("weather", ROME)]
    assert (reply.usage, reply.model, reply.opaque) == (Usage(100, 10), SPECS[wire_format], None)


@pytest.mark.parametrize(
    "fragments",
    [
        [
            (0, "a", "weather", '{"city":'),
            (0, "", "", '"Oslo"}'),
            (0, "b", "weather", '{"city":"Rome"}'),
        ],
        [
            (None, "a", "weather", '{"city":'),
            (None, None, None, '"Oslo"}'),
            (None, "b", "weather", '{"city":"Rome"}'),
        ],
        [
            (0, "a", "weather", '{"city":'),
            (0, "a", "weather", '"Oslo"}'),
            (1, "b", "weather", '{"city":"Rome"}'),
        ],
        [
            (0, "a", "weather", '{"city":'),
            (1, "b", "weather", '{"city":"Rome"}'),
            (0, None, None, '"Oslo"}'),
        ],
        [
            (0, "a", "weather", '{"city":'),
            (0, "b", "weather", '{"city":"Rome"}'),
            (0, "a", "weather", '"Oslo"}'),
        ],
        [(0, None, "weather", '{"city":"Oslo"}'), (0, None, "weather", '{"city":"Rome"}')],
        [(0, "a", "weather", '{"city":"Oslo"}'), (1, "a", "weather", '{"city":"Rome"}')],
    ],
    ids=[
        "all index 0",
        "no index",
        "id and name repeated",
        "interleaved",
        "interleaved by id",
        "no id",
        "one id",
    ],
)
async def test_streamed_fragments_are_not_merged(server, fragments):
    chunks = [
        build_chat_delta(tool_calls=[build_chat_call(a, id, name, index=n)])
        for n, id, name, a in fragments
    ]
    reply = await request_reply(server, build_stream_response(*chunks, "[DONE]"))
    assert list_calls(reply) == [("weather", OSLO), ("weather", ROME)]


@pytest.mark.parametrize("first", ['{"city": "Oslo"}', "{}"])
async def test_a_call_that_is_streamed_again_in_full_is_one_call(server, first):
    chunks = [
        build_chat_delta(tool_calls=[build_chat_call(a, index=0)])
        for a in (first, '{"city": "Oslo"}')
    ]
    assert list_calls(await request_reply(server, build_stream_response(*chunks, "[DONE]"))) == [
        ("weather", OSLO)
    ]


@pytest.mark.parametrize("streamed", [[build_chat_call(index=0)], []])
async def test_a_stream_that_ends_with_its_complete_message_has_no_duplicates(server, streamed):
    chunks = [build_chat_delta(content="Looking."), build_chat_delta(tool_calls=streamed)]
    server.set_responses(
        build_stream_response(
            *chunks, build_chat_payload("Looking.", [build_chat_call()], finish="length"), "[DONE]"
        )
    )
    reply = await server.create_model().complete(build_question())
    assert (reply.text, len(reply.tool_calls), reply.finish) == ("Looking.", 1, "length")


async def test_an_empty_or_repeated_call_id_is_replaced_on_call_and_result(server):
    first = await request_reply(
        server, build_chat_payload(calls=[build_chat_call(id=id) for id in ("", None, "a", "a")])
    )
    ids = [call.id for call in first.tool_calls]
    assert ids[2] == "a" and len(set(ids)) == 4 and all(ids)
    second = await server.create_model().complete(build_follow_up(first))
    _, assistant_message, *results = server.last_json["messages"]
    assert (
        [call["id"] for call in assistant_message["tool_calls"]]
        == [r["tool_call_id"] for r in results]
        == ids
    )
    assert not {call.id for call in second.tool_calls} & set(ids)


async def test_a_call_id_is_new_only_to_a_conversation_that_has_not_had_it(server):
    turns, ids = [UserTurn("Go.")], []
    for id in "abab":
        server.set_responses(build_chat_payload(calls=[build_chat_call(id=id)]))
        reply = await server.create_model().complete(Request(turns))
        turns = [*turns, *build_follow_up(reply).turns[1:]]
        ids.append(reply.tool_calls[0].id)
    assert ids[:2] == ["a", "b"] and len(set(ids)) == 4
    forked = await server.create_model().complete(Request(turns[:3]))
    assert forked.tool_calls[0].id == "b"


@pytest.mark.parametrize("function", [{"arguments": a} for a in ("", None, "null")] + [{}])
async def test_no_arguments_in_any_spelling_are_an_empty_object(server, function):
    reply = await request_reply(
        server, build_chat_payload(calls=[{"id": "a", "function": {"name": "now", **function}}])
    )
    assert list_calls(reply) == [("now", {})] and reply.tool_calls[0].unreadable is None
    await server.create_model().complete(build_follow_up(reply))
    assert server.last_json["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("arguments", [OSLO, '{"city": "Oslo"}', '"{\\"city\\": \\"Oslo\\"}"'])
async def test_arguments_may_be_an_object_or_a_string(server, arguments):
    assert list_calls(
        await request_reply(server, build_chat_payload(calls=[build_chat_call(arguments)]))
    ) == [("weather", OSLO)]


async def test_an_inner_string_is_decoded_only_where_the_schema_expects_a_list(server):
    [call] = (
        await request_reply(server, build_chat_payload(calls=[build_chat_call('{"x": "[1]"}')]))
    ).tool_calls
    assert TypeSchema(str).convert_value(call.arguments["x"]) == "[1]"
    assert TypeSchema(list[int]).convert_value(call.arguments["x"]) == [1]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
        '```json\n{"name": "weather", "parameters": {"city": "Oslo"}}\n```',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
        '<function=weather>{"city": "Oslo"}</function>',
        "<tool_call><function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function></tool_call>",
    ],
)
@pytest.mark.parametrize("wire_format", SELF_HOSTED)
async def test_a_call_written_as_the_complete_text_is_recovered(server, wire_format, text):
    reply = await request_reply(server, build_response(wire_format, text), wire_format)
    assert (reply.text, list_calls(reply)) == ("", [("weather", OSLO)])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "launch", "arguments": {}}',
        '{"name": "weather", "age": 3}',
        '{"name": "weather"}',
        'Send {"name": "weather", "arguments": {}}',
        "[1, 2]",
    ],
)
async def test_text_that_only_resembles_a_call_stays_text(server, text):
    reply = await request_reply(server, build_chat_payload(text))
    assert (reply.text, reply.tool_calls) == (text, [])


async def test_a_call_amid_text_is_sent_back_with_a_warning(server):
    events = []
    reply = await request_reply(
        server, build_chat_payload('So: <tool_call>{"name": "weather"}'), emit=events.append
    )
    [call] = reply.tool_calls
    assert (reply.text, call.name, call.arguments) == ("So:", "weather", {})
    assert call.unreadable == '<tool_call>{"name": "weather"}'
    assert "tool parser" in join_deltas(events, Notice)


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Yes.", "reasoning": "Hm."},
        {"content": "Yes.", "reasoning_content": "Hm.", "reasoning": "Hm."},
        {"content": "Yes.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "Yes."}]},
        {"content": "\n<think>Hm.</think>\n\nYes."},
    ],
)
async def test_reasoning_is_kept_apart_from_the_answer(server, message):
    events = []
    reply = await request_reply(
        server, build_stream_response(build_chat_delta(**message), "[DONE]"), emit=events.append
    )
    assert (reply.text, reply.reasoning) == ("Yes.", "Hm.")
    assert (join_deltas(events, TextDelta), join_deltas(events, ReasoningDelta)) == ("Yes.", "Hm.")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("wire_format", SELF_HOSTED)
@pytest.mark.parametrize(
    ("text", "thought", "expected_text"),
    [
        ("<think>Hm.</think>\nYes.", "Hm.", "Yes."),
        ("Hm.\n</think>\n\nYes.", "Hm.", "Yes."),  # the chat template opened the block
        ("Close it:\n```\n</think>\n```", "", "Close it:\n```\n</think>\n```"),
        ("So:\n<think>\nHm.\n</think>\nYes.", "", "So:\n<think>\nHm.\n</think>\nYes."),
    ],
)
async def test_a_thought_left_in_the_text_is_parsed_as_reasoning(
    server, wire_format, streamed, text, thought, expected_text
):
    reply = await request_reply(
        server, build_response(wire_format, text, streamed=streamed), wire_format
    )
    assert (reply.reasoning, reply.text) == (thought, expected_text)


async def test_a_complete_document_needs_no_finish_reason(server):
    assert (
        await request_reply(server, build_gemini_payload({"text": "Yes."}, finish=None), "gemini")
    ).text == "Yes."


@HYPOTHESIS_SETTINGS
@given(st.lists(st.integers(0, 60)))
@pytest.mark.parametrize(
    ("text", "expected_text", "thought"),
    [
        (" <think>a </thin b</think>\n Use <think> tags.", "Use <think> tags.", "a </thin b"),
        ("<think>never closed", "", "never closed"),
        (" <thin ice", " <thin ice", ""),
        ("<th", "<th", ""),
    ],
)
def test_a_think_tag_may_span_chunks(text, expected_text, thought, offsets):
    splitter = ReasoningSplitter()
    thoughts, text_chunks = zip(
        *map(splitter.feed, split_at_offsets(text, offsets)), splitter.close(), strict=True
    )
    assert ("".join(text_chunks), "".join(thoughts)) == (expected_text, thought)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.integers(0, 200)), st.sampled_from(["\n", "\r\n", "\r"]))
def test_an_event_stream_parses_identically_for_any_chunking(offsets, newline):
    lines = ["\ufeff: hello", "", 'data:{"a":', 'data: "é\u2028"}', "id: 1", "", "data: [DONE]"]
    stream_parser = StreamParser()
    values = [
        v
        for chunk in split_at_offsets(newline.join(lines).encode(), offsets)
        for v in stream_parser.feed(chunk)
    ]
    assert values + stream_parser.close() == [{"a": "é\u2028"}, DONE_MARKER]


async def test_unknown_events_are_skipped_and_usage_after_the_finish_is_read(server):
    unknown_events = [
        b": ping\r\n\r\n",
        {"choices": []},
        {"choices": [{}]},
        {"type": "new"},
        "ping",
    ]
    usage = {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}
    reply = await request_reply(
        server,
        build_stream_response(
            *unknown_events,
            build_chat_delta(content="Hi"),
            build_chat_delta("stop"),
            *unknown_events,
            usage,
        ),
    )
    assert (reply.text, reply.usage) == ("Hi", Usage(5, 2))


async def test_a_reply_is_read_regardless_of_content_type(server):
    mislabelled = ScriptedResponse(
        build_response("chat").chunks, headers={"Content-Type": "text/event-stream"}
    )
    assert (await request_reply(server, mislabelled, emit=[].append)).text == "Sunny."
    mislabelled = build_json_response(b"".join(build_response("chat", streamed=True).chunks))
    assert (await request_reply(server, mislabelled)).text == "Sunny."


async def test_broken_unicode_and_raw_line_breaks_do_not_lose_the_reply(server):
    reply = await request_reply(
        server, build_chat_payload("a\ud83db", [build_chat_call('{"city": "Os\nlo"}')])
    )
    assert (reply.text, list_calls(reply)) == ("a\ufffdb", [("weather", {"city": "Os\nlo"})])


@pytest.mark.parametrize("finish", ["stop", None, "something_new"])
async def test_calls_count_whatever_the_finish_reason(server, finish):
    reply = await request_reply(
        server, build_chat_payload(calls=[build_chat_call()], finish=finish)
    )
    assert (list_calls(reply), reply.finish) == ([("weather", OSLO)], "stop")


@pytest.mark.parametrize("raw_arguments", ['{"city": "Os', "[1]", '{"a": NaN}', "[" * 100_000])
async def test_arguments_are_checked_although_the_provider_reports_calls(server, raw_arguments):
    [call] = (
        await request_reply(
            server, build_chat_payload(calls=[build_chat_call(raw_arguments)], finish="tool_calls")
        )
    ).tool_calls
    assert (call.arguments, call.unreadable) == ({}, raw_arguments)


@pytest.mark.parametrize("raw_arguments", ['{"city": "Os', "", OSLO])
async def test_a_truncated_call_is_never_repaired(server, raw_arguments):
    response = build_chat_payload(
        calls=[build_chat_call(), build_chat_call(raw_arguments, "b")], finish="length"
    )
    reply = await request_reply(server, response)
    assert reply.finish == "length"
    assert [bool(call.unreadable) for call in reply.tool_calls] == [False, True]


async def test_a_call_that_the_provider_closed_at_the_limit_is_incomplete(server):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    message = {"type": "message", "content": [use], "stop_reason": "max_tokens"}
    assert (await request_reply(server, message, "anthropic")).tool_calls[0].unreadable


@pytest.mark.parametrize(
    ("wire_format", "response", "finish"),
    [
        ("chat", build_chat_payload(None, finish="length"), "length"),
        ("chat", build_chat_payload(None, finish="content_filter"), "refused"),
        ("responses", {"status": "incomplete", "output": []}, "length"),
        ("anthropic", {"type": "message", "content": [], "stop_reason": "end_turn"}, "stop"),
        ("anthropic", {"type": "message", "content": [], "stop_reason": "refusal"}, "refused"),
        ("gemini", {"candidates": [{"finishReason": "STOP"}]}, "stop"),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, "refused"),
    ],
)
async def test_an_empty_reply_is_returned_with_its_reason(server, wire_format, response, finish):
    reply = await request_reply(server, response, wire_format)
    assert (reply.text, reply.tool_calls, reply.finish) == ("", [], finish)


@pytest.mark.parametrize(
    ("wire_format", "response"),
    [
        (
            "chat",
            build_error_response(400, "no city", code="tool_use_failed", failed_generation="{}"),
        ),
        (
            "chat",
            build_stream_response({"error": {"message": "no city", "code": "tool_use_failed"}}),
        ),
        ("chat", build_json_response({"error": "error parsing tool call: no city"}, 500)),
        (
            "gemini",
            {
                "candidates": [
                    {"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": "no city"}
                ]
            },
        ),
    ],
)
async def test_a_call_that_the_provider_rejects_is_a_bad_call_error(server, wire_format, response):
    server.set_responses(response)
    with pytest.raises(ModelError, match="no city") as raised:
        await server.create_model(SPECS[wire_format]).complete(build_question())
    assert (raised.value.kind, len(server.requests)) == ("bad_call", 1)


def build_usage_delta(**counts):
    return build_chat_delta(content="a") | {"usage": counts}


ANTHROPIC_COUNTS = {"input_tokens": 10, "cache_read_input_tokens": 80, "output_tokens": 1}
GEMINI_COUNTS = {"promptTokenCount": 100, "cachedContentTokenCount": 80, "thoughtsTokenCount": 7}


@pytest.mark.parametrize(
    ("wire_format", "response", "usage"),
    [
        (
            "chat",
            build_stream_response(
                build_usage_delta(prompt_tokens=9, completion_tokens=1),
                build_usage_delta(prompt_tokens=9, completion_tokens=2),
                "[DONE]",
            ),
            Usage(9, 2),
        ),
        (
            "chat",
            build_chat_payload(
                "a", usage={"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 18}
            ),
            Usage(9, 9, reasoning_tokens=7),
        ),
        (
            "anthropic",
            build_stream_response(
                {
                    "type": "message_start",
                    "message": {"usage": ANTHROPIC_COUNTS | {"cache_creation_input_tokens": 10}},
                },
                *build_block_events(0, {"type": "text"}),
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "end_turn"},
                    "usage": {"input_tokens": None, "output_tokens": 9},
                },
            ),
            Usage(100, 9, 80, 10),
        ),
        (
            "gemini",
            build_gemini_payload(usageMetadata=GEMINI_COUNTS | {"candidatesTokenCount": 2}),
            Usage(100, 9, 80, 0, 7),
        ),
    ],
)
async def test_token_counts_are_exact(server, wire_format, response, usage):
    assert (await request_reply(server, response, wire_format)).usage == usage


async def test_a_tool_name_that_providers_reject_is_changed_and_restored(server):
    server.set_responses(
        lambda r: build_chat_payload(
            calls=[build_chat_call(name=r.json["tools"][0]["function"]["name"])]
        )
    )
    reply = await server.create_model().complete(
        build_question(tools=[ToolSpec("files.read", "", {})])
    )
    assert b"files.read" not in server.requests[0].body
    assert reply.tool_calls[0].name == "files.read"
