"""Parsing of every format's responses under arbitrary chunking and truncation."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.core.errors import ModelError
from outlast.core.events import TextDelta
from tests.models.samples import (
    HYPOTHESIS_SETTINGS,
    SPECS,
    build_payloads,
    build_question,
    build_response,
    join_deltas,
    split_at_offsets,
)
from tests.models.server import ScriptedResponse, build_json_lines_response

FORMATS = SPECS | {"ollama": "ollama/m"}

# Text that resembles framing must stay text. No fragment starts a think block or a tool call.
fragments = st.sampled_from([*'a é😀\u2028\x85\n\r"\\{}:', "data: ", "[DONE]", "\n\n", "\ufeff"])
texts = st.lists(fragments, max_size=4).map("".join)
deltas = st.lists(texts, max_size=4).map(lambda rest: ["So", *rest])
cities = st.lists(texts, max_size=2)
newlines = st.sampled_from([b"\n", b"\r\n", b"\r"])
content_types = st.sampled_from([None, "application/json", "text/event-stream"])
offsets = st.lists(st.integers(0, 2000), max_size=12)


def encode_response(wire_format, text_deltas, cities, streamed, newline):
    calls = [(f"call_{n}", "weather", {"city": city}) for n, city in enumerate(cities)]
    response = build_response(wire_format, text_deltas, calls, streamed)
    return [chunk.replace(b"\n", newline) for chunk in response.chunks], response.headers


async def receive_reply(server, wire_format, response, content_type):
    response.headers = {"Content-Type": content_type} if content_type else response.headers
    server.set_responses(response)
    live_events, model = (
        [],
        server.create_model(FORMATS[wire_format], retries=0, context_window=8000),
    )
    reply = await model.complete(build_question(), live_events.append)
    assert reply.finish == "stop" and join_deltas(live_events, TextDelta) == reply.text
    requested_cities = [call.arguments["city"] for call in reply.tool_calls]
    return reply.text, requested_cities, reply.usage.total_tokens


@pytest.mark.exhaustive(except_first=True)
@HYPOTHESIS_SETTINGS
@given(deltas, cities, st.booleans(), newlines, content_types, offsets)
@pytest.mark.parametrize("wire_format", FORMATS)
async def test_any_split_and_any_line_end_give_the_same_reply(
    server, wire_format, text_deltas, cities, streamed, newline, content_type, offsets
):
    chunks, headers = encode_response(wire_format, text_deltas, cities, streamed, newline)
    response = ScriptedResponse(split_at_offsets(b"".join(chunks), offsets), headers=headers)
    assert await receive_reply(server, wire_format, response, content_type) == (
        "".join(text_deltas),
        cities,
        110,
    )


@pytest.mark.exhaustive(except_first=True)
@HYPOTHESIS_SETTINGS
@given(deltas, cities, st.booleans(), newlines, content_types, st.booleans(), st.data())
@pytest.mark.parametrize("wire_format", FORMATS)
async def test_a_reply_that_is_truncated_is_an_error_unless_all_of_it_came(
    server, wire_format, text_deltas, cities, streamed, newline, content_type, is_abrupt, data
):
    chunks, headers = encode_response(wire_format, text_deltas, cities, streamed, newline)
    ends = list(accumulate(map(len, chunks)))
    near_boundary = st.sampled_from([end - distance for end in ends for distance in range(5)])
    length = data.draw(near_boundary | st.integers(1, ends[-1]))
    response = ScriptedResponse([b"".join(chunks)[:length]], headers=headers, aborts=is_abrupt)
    try:
        text, requested_cities, _ = await receive_reply(server, wire_format, response, content_type)
    except ModelError as error:
        assert error.kind == "unavailable"
    else:
        assert (text, requested_cities) == ("".join(text_deltas), cities)


@pytest.mark.parametrize("wire_format", FORMATS)
async def test_json_lines_with_another_content_type_are_incomplete_without_a_finish_reason(
    server, wire_format
):
    _, fragments = build_payloads(wire_format, ["So", " far", " so", " good"])
    with pytest.raises(ModelError, match="truncated"):
        await receive_reply(
            server, wire_format, build_json_lines_response(*fragments[:3]), "application/json"
        )
