"""Errors, retries and stalls."""

import asyncio
import itertools
import socket
import time
from email.utils import formatdate

import pytest

from outlast.core.errors import ModelError
from outlast.core.events import Notice, Retrying, TextDelta
from outlast.models import Model
from outlast.models.remote import errors, transport
from outlast.models.remote.retry import DEFAULT_RETRIES, RetryState
from tests.models.samples import (
    SPECS,
    build_chat_delta,
    build_chat_payload,
    build_payloads,
    build_question,
    build_response,
)
from tests.models.server import (
    ScriptedResponse,
    build_error_response,
    build_json_response,
    build_stream_response,
    encode_event,
)

pytestmark = pytest.mark.usefixtures("quick_retries")


async def capture_error(model):
    with pytest.raises(ModelError) as raised:
        await model.complete(build_question())
    return raised.value


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(400, "Too much.", code="context_length_exceeded"),
        build_error_response(400, "prompt is too long: 250000 tokens > 200000 maximum"),
        build_error_response(400, "This model's maximum context length is 8192 tokens."),
        build_error_response(
            400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."
        ),
        build_error_response(400, "Trying to keep the first 9 tokens when context the overflows."),
        build_error_response(
            400, "This model's maximum prompt length is 131072 but the request has more."
        ),
        build_error_response(400, "Input tokens exceed the configured limit of 272000 tokens."),
        build_error_response(400, "prompt token count of 130000 exceeds the limit of 128000"),
        build_error_response(400, "Range of input length should be [1, 30720]"),
        build_error_response(413, "Payload Too Large"),
        build_error_response(
            429, "Request too large for gpt on tokens per min: Limit 30000, Requested 50000."
        ),
        build_error_response(500, "Context size has been exceeded."),
        build_json_response({"error": "the input length exceeds the context length"}, 400),
    ],
)
async def test_overflow_in_any_wording_is_one_error_and_is_not_resent(server, response):
    server.set_responses(response)
    assert ((await capture_error(server.create_model())).kind, len(server.requests)) == (
        "overflow",
        1,
    )


async def test_an_output_limit_that_does_not_fit_is_lowered_before_the_prompt(server):
    def build_responder(max_tokens):
        def respond(request):
            requested_tokens = request.json["max_tokens"]
            message = (
                f"input length and `max_tokens` exceed context limit: 9 + {requested_tokens} > 10"
            )
            return (
                build_error_response(400, message)
                if requested_tokens > max_tokens
                else build_response("anthropic")
            )

        return respond

    server.set_responses(build_responder(5000))
    assert (await server.create_model("anthropic/m").ask("Hi")).text == "Sunny."
    limits = [request.json["max_tokens"] for request in server.requests]
    assert limits == [64000, 32000, 16000, 8000, 4000]
    server.set_responses(build_responder(0))
    assert (await capture_error(server.create_model("anthropic/m"))).kind == "overflow"


async def test_a_provider_that_counts_far_fewer_tokens_than_were_sent_is_warned_of(server):
    server.set_responses(build_chat_payload("A", usage={"prompt_tokens": 4096}))
    model, live_events = server.create_model(), []
    for word_count in (4_000, 40_000, 40_000):
        await model.complete(build_question("word " * word_count), live_events.append)
        assert sum(isinstance(event, Notice) for event in live_events) == (word_count > 4_000)


@pytest.mark.parametrize(
    ("response", "kind", "hint"),
    [
        (
            build_error_response(429, "You exceeded your quota.", code="insufficient_quota"),
            "billing",
            "Add credit",
        ),
        (build_error_response(402, "Insufficient Balance"), "billing", "Add credit"),
        (build_error_response(400, "Your credit balance is too low."), "billing", "Add credit"),
        (build_error_response(401, "Who are you?"), "auth", "GROQ_API_KEY"),
        (
            build_json_response({"error": "Incorrect API key provided."}, 400),
            "auth",
            "GROQ_API_KEY",
        ),
        (build_error_response(404, "No such model."), "invalid", "Check the model's name"),
    ],
)
async def test_an_invalid_key_or_exhausted_credit_fails_immediately_with_the_hint(
    server, response, kind, hint
):
    server.set_responses(response)
    error = await capture_error(server.create_model("groq/m"))
    assert (error.kind, len(server.requests)) == (kind, 1)
    assert hint in str(error)


async def test_a_rate_limit_that_resembles_exhausted_credit_is_retried(server):
    message = "You exceeded your current quota, please check your plan and billing details."
    rate_limited = build_error_response(429, f"{message} Please retry in 0.2s.", code=429)
    server.set_responses(rate_limited, build_response("chat"))
    live_events, start = [], time.monotonic()
    assert (
        await server.create_model().complete(build_question(), live_events.append)
    ).text == "Sunny."
    assert time.monotonic() - start >= 0.19
    assert (
        0.2 <= live_events[0].delay <= 0.23
        and live_events[0].attempt == 1
        and "quota" in live_events[0].reason
    )


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        (b"", {"Retry-After": "7"}, 7),
        (b"", {"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        (b"", {"Retry-After": formatdate(0, usegmt=True)}, 0),
        (b"", {"Retry-After": "-1"}, None),
        (b"", {"Retry-After": "nan"}, None),
        (b"Please try again in 1m2.5s.", {}, 62.5),
        (b"Please try again in 120ms.", {}, 0.12),
        (b"Please retry after 6 seconds.", {}, 6),
        (b'{"error": {"details": [{"retryDelay": "48s"}]}}', {}, 48),
    ],
)
def test_the_delay_is_read_from_a_header_or_the_body(body, headers, seconds):
    assert errors.parse_error_response(429, body, headers).retry_after == seconds


async def test_a_delay_above_the_maximum_is_reported_and_not_waited_for(server):
    server.set_responses(build_json_response({"error": "Daily limit."}, 429, Retry_After="3600"))
    error = await capture_error(server.create_model())
    assert (error.kind, error.retry_after, len(server.requests)) == ("rate_limit", 3600, 1)


def test_default_retries_cover_transient_errors_but_not_an_outage(monkeypatch):
    monkeypatch.undo()
    retries = RetryState(None)
    delays = list(iter(lambda: retries.compute_delay(ModelError("", "unavailable")), None))
    assert 0.3 ** (len(delays) + 1) < 1e-6
    assert 15 < sum(delays) < 36


@pytest.mark.parametrize(
    ("wire_format", "error"),
    [
        ("chat", {"error": {"code": 502, "message": "Upstream failed"}}),
        ("chat", build_chat_delta("error")),
        ("chat", b"event: error\ndata: upstream failed\n\n"),
        ("chat", b'error: {"code": 500, "message": "slot failed"}\n\n'),
        ("chat", b'data: {"choices": [{"del\n\n'),
        ("responses", {"type": "error", "code": "server_error", "message": "Oops"}),
        (
            "responses",
            {
                "type": "response.failed",
                "response": {"status": "failed", "error": {"code": "rate_limit_exceeded"}},
            },
        ),
        (
            "anthropic",
            {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
        ),
        ("gemini", {"error": {"code": 503, "status": "UNAVAILABLE", "message": "Overloaded"}}),
    ],
)
async def test_an_error_in_mid_stream_discards_partial_output_and_notifies_listeners(
    server, wire_format, error
):
    _, chunks = build_payloads(wire_format, "Lost words")
    start = chunks[: 3 if wire_format == "anthropic" else 1]
    server.set_responses(
        build_stream_response(*start, 0.01, error, "[DONE]"),
        build_response(wire_format, streamed=True),
    )
    live_events = []
    assert (
        await server.create_model(SPECS[wire_format]).complete(build_question(), live_events.append)
    ).text == "Sunny."
    assert [type(event) for event in live_events] == [TextDelta, Retrying, TextDelta, TextDelta]


async def test_an_error_under_status_200_is_classified_like_any_other(server):
    server.set_responses(
        build_error_response(200, "Overloaded"), build_error_response(200, "No.", code=401)
    )
    assert ((await capture_error(server.create_model())).kind, len(server.requests)) == ("auth", 2)


@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize("wire_format", SPECS)
async def test_a_stream_that_ends_with_no_finish_is_retried(server, wire_format, aborts):
    server.set_responses(
        build_stream_response(*build_payloads(wire_format, "Lost words")[1][:2], aborts=aborts),
        build_response(wire_format),
    )
    assert (await server.create_model(SPECS[wire_format]).ask("Hi")).text == "Sunny."


@pytest.mark.parametrize(
    "response",
    [
        build_json_response(b'{"choices": [{"mess'),
        build_json_response(b""),
        build_json_response(b"<html>"),
        build_json_response({}),
        build_json_response([1]),
        build_json_response(build_chat_payload(calls=[{"function": {"name": 5}}])),
        build_stream_response("[DONE]"),
        ScriptedResponse([], aborts=True),
    ],
)
async def test_a_body_that_is_not_a_reply_is_retried(server, response):
    server.set_responses(response, build_response("chat"))
    assert (await server.create_model().ask("Hi")).text == "Sunny."


@pytest.mark.parametrize(
    ("wire_format", "keep_alive"),
    [
        ("chat", b": alive\n\n"),
        ("chat", b" "),
        ("chat", build_chat_delta(content="")),
        ("anthropic", {"type": "ping"}),
    ],
)
async def test_keep_alive_bytes_do_not_hide_a_stall(server, wire_format, keep_alive):
    server.set_responses(ScriptedResponse(itertools.cycle([encode_event(keep_alive), 0.01])))
    error = await capture_error(server.create_model(SPECS[wire_format], timeout=0.1, retries=0))
    assert error.kind == "unavailable" and "stalled" in str(error)


async def test_real_events_keep_a_slow_reply_alive(server):
    server.set_responses(
        build_stream_response(
            *[build_chat_delta(reasoning="Hm"), 0.05] * 24, build_chat_delta("stop", content="Yes.")
        )
    )
    assert (await server.create_model(timeout=1, retries=0).ask("Hi")).text == "Yes."


async def test_an_endless_reply_times_out(server):
    server.set_responses(
        ScriptedResponse(itertools.cycle([encode_event(build_chat_delta(content="a")), 0.002]))
    )
    assert "never ended" in str(await capture_error(server.create_model(timeout=0.05, retries=0)))


async def test_after_a_read_timeout_the_retry_asks_for_a_stream(server):
    server.set_responses(
        lambda request: (
            build_response("chat") if request.json.get("stream") else ScriptedResponse([60])
        )
    )
    assert (await server.create_model(timeout=0.2).ask("Hi")).text == "Sunny."


@pytest.mark.parametrize("wire_format", ["chat", "responses", "anthropic"])
async def test_a_stream_that_stays_open_is_closed_after_its_end_marker(
    server, wire_format, monkeypatch
):
    monkeypatch.setattr(transport, "_CLOSE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(transport, "_USAGE_TIMEOUT_SECONDS", 600)
    server.set_responses(build_stream_response(*build_payloads(wire_format, "Yes.")[1], 600))
    assert (await server.create_model(SPECS[wire_format], retries=0).ask("Hi")).text == "Yes."


async def test_a_finished_reply_is_kept_although_its_stream_hangs_or_breaks(server):
    done = build_chat_delta("stop", content="Yes.")
    server.set_responses(
        build_stream_response(done, "[DONE]", 600),
        build_stream_response(done, b"data: {", 0.01, aborts=True),
    )
    for _ in range(2):
        assert (await server.create_model(retries=0).ask("Hi")).text == "Yes."


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "The cause"}},
        {"error": "The cause"},
        [{"error": {"message": "The cause"}}],
        {"detail": "The cause"},
        {"detail": [{"loc": ["body"], "msg": "The cause"}]},
        {"message": "The cause", "error": "Bad Request"},
        {"error": {"message": "Provider failed", "metadata": {"raw": "The cause"}}},
        b"<html><h1>The cause</h1>\xff\x1b[2J</html>",
    ],
)
async def test_an_error_body_of_any_shape_gives_its_message(server, body):
    server.set_responses(build_json_response(body, 400, Content_Type="application/octet-stream"))
    message = str(await capture_error(server.create_model()))
    assert "The cause" in message and message.isprintable()


async def test_server_errors_are_retried_a_bounded_number_of_times(server):
    server.set_responses(build_error_response(500, "context deadline exceeded"))
    error = await capture_error(server.create_model())
    assert (error.kind, error.status) == ("unavailable", 500)
    assert len(server.requests) == DEFAULT_RETRIES + 1
    assert "tried 3 times" in str(await capture_error(server.create_model(retries=2)))


async def test_a_provider_that_rejects_connections_gets_few_retries():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        model = Model("vllm/m", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}/v1")
        error = await capture_error(model)
        assert "tried 5 times. Start the server" in str(error)
        with pytest.raises(ModelError, match="no connection"):
            await model.check()


async def test_an_idle_connection_that_the_provider_has_closed_costs_no_retry(server):
    disconnect = ScriptedResponse([], aborts=True)
    server.set_responses(build_response("chat"), disconnect, build_response("chat"), disconnect)
    model = server.create_model(retries=0)
    assert [(await model.ask("Hi")).text for _ in range(2)] == ["Sunny."] * 2
    assert (await capture_error(model)).kind == "unavailable"
    assert (await capture_error(model)).kind == "unavailable"
    assert len(server.requests) == 6


async def test_cancelling_stops_a_request_in_mid_stream(server):
    server.set_responses(
        build_stream_response(build_chat_delta(content="So"), 600), build_response("chat")
    )
    model, started = server.create_model(), asyncio.Event()
    task = asyncio.create_task(model.complete(build_question(), lambda _: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await model.ask("Hi")).text == "Sunny."


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(400, "registry.ollama.ai/library/gemma does not support tools"),
        build_error_response(400, '"auto" tool choice requires --enable-auto-tool-choice'),
        build_error_response(400, "`tool calling` is not supported with this model"),
        build_error_response(404, "No endpoints found that support tool use."),
        build_error_response(500, "tools param requires --jinja flag"),
    ],
)
async def test_a_model_that_rejects_tools_falls_back_to_react(server, response):
    action = 'Action: {"function_name": "weather", "function_parms": {"city": "Oslo"}}\nPAUSE'
    server.set_responses(
        lambda request: response if "tools" in request.json else build_chat_payload(action)
    )
    model = server.create_model()
    for _ in range(2):
        assert (await model.complete(build_question())).tool_calls[0].arguments == {"city": "Oslo"}
    assert len(server.requests) == 3
