"""Only a known success completes a reply, and a paused reply is continued."""

import json

import pytest

from outlast import Agent, AsyncRuntime, RunError
from outlast.core.errors import ModelError
from outlast.core.events import Retrying, TextDelta
from outlast.core.messages import ToolSpec, UserTurn
from tests.models.samples import (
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
)
from tests.models.sdk_types import validate_request
from tests.models.server import (
    build_error_response,
    build_json_lines_response,
    build_json_response,
    build_stream_response,
)

pytestmark = pytest.mark.usefixtures("quick_retries")

ALL_SPECS = SPECS | {"ollama": "ollama/m"}
TEXT = {"type": "text", "text": "Let me search."}
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "a"}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}


def build_message(content, reason, streamed):
    usage = {"input_tokens": 100, "output_tokens": 10}
    if not streamed:
        return build_json_response(
            {"type": "message", "content": content, "stop_reason": reason, "usage": usage}
        )
    events = []
    for index, item in enumerate(content):
        if "input" in item:
            start, deltas = item | {"input": {}}, [{"partial_json": json.dumps(item["input"])}]
        elif field := next((name for name in ("text", "thinking") if name in item), None):
            start, deltas = item | {field: ""}, [{field: item[field]}]
        else:
            start, deltas = item, []
        events += build_block_events(index, start, *deltas)
    final_delta = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    return build_stream_response(*events, final_delta, {"type": "message_stop"})


def build_finish_response(wire_format, reason, streamed):
    if wire_format == "anthropic":
        return build_message([TEXT], reason, streamed)
    if wire_format == "chat":
        events = [build_chat_delta(content="Half"), build_chat_delta(reason), "[DONE]"]
        return (
            build_stream_response(*events)
            if streamed
            else build_json_response(build_chat_payload("Half", finish=reason))
        )
    if wire_format == "gemini":
        return (build_stream_response if streamed else build_json_response)(
            build_gemini_payload({"text": "Half"}, finish=reason)
        )
    if wire_format == "ollama":
        document = {"message": {"content": "Half"}, "done": True, "done_reason": reason}
        return (build_json_lines_response if streamed else build_json_response)(document)
    status, _, cause = reason.partition("/")
    output = [{"type": "message", "content": [{"text": "Half"}]}]
    document = {"status": status, "incomplete_details": {"reason": cause}, "output": output}
    return (
        build_stream_response({"type": "response.done", "response": document})
        if streamed
        else build_json_response(document)
    )


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("wire_format", "reason"),
    [
        ("gemini", "MALFORMED_RESPONSE"),
        ("gemini", "OTHER"),
        ("gemini", "CONTINUATION"),
        ("anthropic", "schema_enforcement_failed"),
        ("chat", "abort"),
        ("responses", "in_progress"),
        ("responses", "incomplete/reasoning_deadline_exceeded"),
        ("ollama", "unload"),
        *((wire_format, "something_new") for wire_format in ALL_SPECS),
    ],
)
async def test_a_failed_or_unknown_reason_is_retried_twice_and_then_named(
    server, wire_format, reason, streamed
):
    response = build_finish_response(wire_format, reason, streamed)
    model = server.create_model(ALL_SPECS[wire_format], context_window=8000)
    server.set_responses(response)
    with pytest.raises(ModelError, match=f"{reason.rpartition('/')[2]}.*tried 3 times"):
        await model.ask("Hi")
    server.set_responses(response, build_response(wire_format))
    assert (await model.ask("Hi")).text == "Sunny."


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("wire_format", "reason", "expected"),
    [
        ("gemini", "LANGUAGE", "refused"),
        ("chat", "content_filter: PROHIBITED_CONTENT", "refused"),
        ("chat", "eos", "stop"),
        ("anthropic", "stop_sequence", "stop"),
        ("responses", "incomplete/content_filter", "refused"),
        ("ollama", "length", "length"),
    ],
)
async def test_a_known_reason_is_mapped(server, wire_format, reason, expected, streamed):
    server.set_responses(build_finish_response(wire_format, reason, streamed))
    assert (
        await server.create_model(ALL_SPECS[wire_format], context_window=8000).ask("Hi")
    ).finish == expected


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("wire_format", "reason"), [("chat", "tool_calls"), ("anthropic", "tool_use")]
)
async def test_a_tool_call_reason_without_a_call_is_incomplete(
    server, wire_format, reason, streamed
):
    server.set_responses(build_finish_response(wire_format, reason, streamed))
    with pytest.raises(ModelError, match=r"missing tool call.*tried 3 times"):
        await server.create_model(SPECS[wire_format]).complete(build_question())


@pytest.mark.parametrize(
    ("wire_format", "events"),
    [
        ("anthropic", build_block_events(0, TEXT)),
        ("gemini", [build_gemini_payload({"text": "Half"}, finish=None)]),
    ],
)
async def test_a_done_marker_does_not_replace_the_finish_reason(server, wire_format, events):
    server.set_responses(
        build_stream_response(*events, "[DONE]"),
        build_stream_response(*build_response(wire_format, streamed=True).chunks, "[DONE]"),
    )
    assert (await server.create_model(SPECS[wire_format]).ask("Hi")).text == "Sunny."
    assert len(server.requests) == 2


@pytest.mark.parametrize("reason", ["MALFORMED_RESPONSE", "IMAGE_OTHER", "NO_IMAGE", "tool_use"])
async def test_a_routers_stop_does_not_hide_the_upstream_failure(server, reason):
    response = build_chat_payload("Half")
    response["choices"][0]["native_finish_reason"] = reason
    server.set_responses(response, build_response("chat"))
    assert (await server.create_model().ask("Hi")).text == "Sunny."


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (build_chat_call(), "abort"),
        (build_chat_call(""), "new"),
        (build_chat_call(name="final_answer"), "new"),
    ],
)
async def test_a_call_that_may_be_incomplete_is_discarded(server, call, reason):
    server.set_responses(build_chat_payload(calls=[call], finish=reason), build_response("chat"))
    reply = await server.create_model().complete(
        build_question(tools=[ToolSpec("final_answer", "", {})])
    )
    assert (reply.text, reply.tool_calls) == ("Sunny.", [])


async def test_a_run_does_not_complete_with_an_incomplete_reply(server, tmp_path):
    server.set_responses(build_finish_response("gemini", "OTHER", False))
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        with pytest.raises(RunError, match="OTHER"):
            await runtime.run(Agent("a", model=server.create_model("gemini/m")), "Hi")


@pytest.mark.parametrize("streamed", [False, True])
async def test_pause_turn_is_continued_and_the_parts_form_one_reply(server, streamed):
    paused, continuation = (
        [THINKING, TEXT, SEARCH],
        [SEARCH_RESULT, {"type": "text", "text": "Nine."}],
    )
    server.set_responses(
        build_message(paused, "pause_turn", streamed),
        build_error_response(529, "Overloaded"),
        build_message(continuation, "end_turn", streamed),
    )
    model, events = server.create_model("anthropic/claude-haiku-4-5"), []
    reply = await model.complete(build_question(), events.append)
    assert (reply.text, reply.reasoning, reply.finish) == ("Let me search.\n\nNine.", "Hm.", "stop")
    assert (reply.usage.total_tokens, reply.context_tokens) == (220, 100)
    assert reply.usage.cost == pytest.approx(0.0003)
    retry_index = [type(event) for event in events].index(Retrying)
    assert join_deltas(events[retry_index:], TextDelta) == reply.text
    assert server.last_json["messages"][1:] == [{"role": "assistant", "content": paused}]
    validate_request("anthropic", server.last_json)
    await model.complete(build_follow_up(reply, UserTurn("And?")))
    assert server.last_json["messages"][1]["content"] == paused + continuation


async def test_a_pause_without_text_is_continued_in_its_container(server):
    paused = {"content": [SEARCH], "stop_reason": "pause_turn", "container": {"id": "c1"}}
    server.set_responses(paused, build_response("anthropic"))
    assert (await server.create_model("anthropic/m").ask("Hi")).text == "Sunny."
    assert (server.last_json["container"], server.last_json["messages"][1]["content"]) == (
        "c1",
        [SEARCH],
    )


async def test_endless_pauses_end_as_a_reply_that_was_truncated(server):
    server.set_responses(build_message([TEXT, SEARCH], "pause_turn", False))
    model = server.create_model("anthropic/m")
    reply = await model.ask("Hi")
    assert (reply.finish, len(server.requests)) == ("length", 21)
    server.set_responses(build_response("anthropic"))
    await model.complete(build_follow_up(reply, UserTurn("Go on.")))
    assert server.last_json["messages"][1]["content"][-1] == TEXT


@pytest.mark.parametrize("encode_response", [build_json_response, build_stream_response])
async def test_gemini_is_continued_with_its_token(server, encode_response):
    paused = build_gemini_payload({"text": "It is "}, finish="CONTINUATION")
    paused["candidates"][0]["continuationToken"] = "dG9rZW4="
    server.set_responses(encode_response(paused), build_response("gemini"))
    assert (await server.create_model("gemini/m").ask("Hi")).text == "It is Sunny."
    assert server.last_json == server.requests[0].json | {"continuationToken": "dG9rZW4="}
