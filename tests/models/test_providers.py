"""Behaviour that particular providers require."""

import itertools
import json

import msgspec
import pytest

from outlast import Agent, AsyncRuntime, Model
from outlast.core.builtin_tools import read_result
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import ModelError
from outlast.core.events import ModelReplied, RunStarted
from outlast.core.messages import Reply, Request, Usage, UserTurn
from outlast.models.embedded.model import EmbeddedModel
from outlast.models.providers import get_default_context_window
from outlast.models.remote import exchange
from tests.models.samples import (
    SPECS,
    WEATHER,
    build_block_events,
    build_chat_call,
    build_chat_delta,
    build_chat_payload,
    build_follow_up,
    build_gemini_payload,
    build_payloads,
    build_question,
    build_response,
)
from tests.models.sdk_types import validate_request
from tests.models.server import (
    ScriptedResponse,
    build_error_response,
    build_json_response,
    build_stream_response,
    encode_event,
)
from tests.models.test_requests import HISTORY, ITEM, REASONING

pytestmark = pytest.mark.usefixtures("quick_retries")

USE_RESPONSES = build_error_response(
    400,
    "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)


def list_paths(server):
    return [request.path.rpartition("/")[2] for request in server.requests]


@pytest.mark.parametrize("spec", ["openai-chat/m", "groq/m", "vllm/m"])
async def test_a_provider_that_asks_for_responses_gets_them_from_then_on(server, spec):
    server.set_responses(USE_RESPONSES, build_response("responses"))
    model = server.create_model(spec, extra_body={"reasoning_effort": "high"}, retries=0)
    for _ in range(2):
        assert (await model.complete(build_question())).text == "Sunny."
    assert list_paths(server) == ["completions", "responses", "responses"]
    assert server.last_json["reasoning"] == {"effort": "high"}
    validate_request("responses", server.last_json)


async def test_a_switch_that_fails_reports_the_first_error_and_is_not_kept(server):
    server.set_responses(
        USE_RESPONSES, build_json_response(b"Not found", 404), build_response("chat")
    )
    model = server.create_model()
    with pytest.raises(ModelError, match="Function tools"):
        await model.complete(build_question())
    await model.ask("Hi")
    assert list_paths(server) == ["completions", "responses", "completions"]


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(404, "Resource not found"),
        build_error_response(400, "This model is not supported by Responses API."),
        build_error_response(400, "Unknown parameter: 'seed'."),
    ],
)
async def test_azure_uses_responses_unless_the_deployment_rejects_them(server, response):
    server.set_responses(response, build_response("chat"))
    assert (await server.create_model("azure/m", extra_body={"seed": 1}).ask("Hi")).text == "Sunny."
    assert list_paths(server) == ["responses", "completions"]


async def test_reasoning_from_one_format_is_not_replayed_in_the_other(server):
    server.set_responses(
        build_chat_payload(calls=[build_chat_call()], reasoning_content="private"),
        USE_RESPONSES,
        {"output": [REASONING, ITEM]},
        build_response("chat"),
    )
    model = server.create_model()
    reply = await model.complete(build_follow_up(await model.complete(build_question())))
    validate_request("responses", server.last_json)
    await server.create_model().complete(build_follow_up(reply))
    validate_request("chat", server.last_json)


async def test_instructions_are_a_leading_developer_message_unless_that_is_rejected(server):
    server.set_responses(
        build_error_response(400, "Unexpected message role."), build_response("responses")
    )
    await server.create_model("openai/m").ask("Hi", instructions="Be brief.")
    first, second = (request.json for request in server.requests)
    assert first["input"][0] == {"role": "developer", "content": "Be brief."}
    assert "instructions" not in first
    assert (second["instructions"], len(second["input"])) == ("Be brief.", 1)


async def test_claude_gets_64000_output_tokens_in_a_stream(server):
    server.set_responses(build_response("anthropic", streamed=True))
    await server.create_model("anthropic/claude-sonnet-5-6").ask("Hi")
    assert (server.last_json["max_tokens"], server.last_json["stream"]) == (64_000, True)


@pytest.mark.parametrize("message", ["max_tokens: {} > 32000", "max_tokens must be in [1, 32000]"])
async def test_a_lower_output_limit_is_found_once(server, message):
    def respond(request):
        limit = request.json["max_tokens"]
        return (
            build_error_response(400, message.format(limit))
            if limit > 32_000
            else build_response("anthropic")
        )

    server.set_responses(respond)
    model = server.create_model("anthropic/m")
    for _ in range(2):
        await model.ask("Hi")
    assert [request.json["max_tokens"] for request in server.requests] == [64_000, 32_000, 32_000]


@pytest.mark.parametrize(
    ("name", "is_nested"), [("gemini-4-hydrogen", True), ("gemini-2.5-pro", False), ("old", False)]
)
async def test_a_tools_image_is_never_beside_a_gemini_function_response(server, name, is_nested):
    unsupported = build_error_response(
        400, "Multimodal function responses are not supported for this model."
    )
    server.set_responses(*[unsupported] * (name == "old"), build_response("gemini"))
    await server.create_model(f"gemini/{name}").complete(Request(HISTORY[:3]))
    validate_request("gemini", server.last_json)
    results, *later_turns = server.last_json["contents"][2:]
    assert [list(part) for part in results["parts"]] == [["functionResponse"]] * 2
    assert ("inlineData" in str(results), "inlineData" in str(later_turns)) == (
        is_nested,
        not is_nested,
    )


@pytest.mark.parametrize("wire_format", SPECS)
async def test_the_tool_list_is_the_same_before_and_after_a_truncated_result(
    server, tmp_path, wire_format
):
    def read_log() -> str:
        """Read the log."""
        return "line\n" * 20_000

    server.set_responses(
        build_response(wire_format, "", [("a", "read_log", {})]), build_response(wire_format)
    )
    model = server.create_model(SPECS[wire_format])
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        await runtime.run(Agent("a", model=model, tools=[read_log]), "Read it.")
        await runtime.run(Agent("b", model=model), "Hi")
    before, after, without_tools = server.requests
    assert b"reads on" in after.body and "read_result" in json.dumps(before.json["tools"])
    assert after.body.startswith(before.body.removesuffix(b"]}"))
    assert "tools" not in without_tools.json


@pytest.mark.parametrize("has_truncated_output", [False, True])
async def test_the_embedded_model_gets_read_result_only_when_needed(
    monkeypatch, has_truncated_output
):
    async def list_tools(self, request, emit):
        return Reply(" ".join(tool.name for tool in request.tools))

    monkeypatch.setattr(EmbeddedModel, "complete", list_tools)
    request = build_question(
        tools=[WEATHER], builtin_tools=[read_result.spec], has_truncated_output=has_truncated_output
    )
    expected = "weather read_result" if has_truncated_output else "weather"
    assert (await Model("local").complete(request)).text == expected


async def test_rejected_signatures_stay_omitted_after_a_restart(server, tmp_path):
    def build_signed_message(signature):
        thinking = {"type": "thinking", "thinking": "", "signature": signature}
        return {"type": "message", "content": [thinking, {"type": "text", "text": "Hi."}]}

    stale_signature_error = build_error_response(
        400, "Invalid `signature` in `thinking` block. It is bound to another prefix."
    )
    server.set_responses(
        build_signed_message("old"), stale_signature_error, build_signed_message("new")
    )
    for index in range(3):
        agent = Agent("a", model=server.create_model("anthropic/m"))
        async with AsyncRuntime(tmp_path / "journal.db") as runtime:
            if index:
                run = await runtime.get("r", agent=agent)
                await run.send("And?")
            else:
                run = await runtime.start(agent, "Hi", id="r")
            await run.result()
    assert [b'"old"' in request.body for request in server.requests] == [False, True, False, False]
    assert b'"new"' in server.requests[-1].body


THINKING_START = build_block_events(0, {"type": "thinking", "thinking": ""})[0]
REASONING_START = {"type": "response.output_item.added", "item": {"type": "reasoning"}}


@pytest.mark.parametrize(
    ("wire_format", "reasoning"),
    [
        ("anthropic", [THINKING_START, *[{"type": "ping"}, 0.3] * 7]),
        ("responses", [REASONING_START, 0.9]),
        ("responses", [{"type": "keepalive"}, 0.1] * 6),
        ("chat", [b": PROCESSING\n\n", 0.1] * 6),
    ],
)
async def test_reasoning_without_output_may_exceed_the_timeout(server, wire_format, reasoning):
    server.set_responses(build_stream_response(*reasoning, *build_payloads(wire_format, "Yes.")[1]))
    assert (
        await server.create_model(SPECS[wire_format], timeout=0.4, retries=0).ask("Hi")
    ).text == "Yes."


async def test_endless_reasoning_times_out(server):
    pings = itertools.cycle([encode_event({"type": "ping"}), 0.01])
    server.set_responses(ScriptedResponse(itertools.chain([encode_event(THINKING_START)], pings)))
    with pytest.raises(ModelError, match="never ended"):
        await server.create_model("anthropic/m", timeout=0.03, retries=0).ask("Hi")


async def test_the_shorter_default_timeout_begins_with_the_first_output(server, monkeypatch):
    monkeypatch.setattr(exchange, "_TIMEOUT_AFTER_OUTPUT_SECONDS", 0.2)
    model = server.create_model("gemini/m", stream=True, retries=0)
    server.set_responses(build_stream_response(0.4, build_gemini_payload({"text": "Yes."})))
    assert (await model.ask("Hi")).text == "Yes."
    server.set_responses(
        build_stream_response(build_gemini_payload({"text": "Ye"}, finish=None), 600)
    )
    with pytest.raises(ModelError, match="stalled"):
        await model.ask("Hi")


SPEND_LIMIT_ERROR = {
    "type": "rate_limit_error",
    "message": "Your organization has crossed its monthly threshold.",
    "details": {"error_code": "enforced_spend_limit_reached"},
}


@pytest.mark.parametrize(
    "response",
    [
        build_json_response({"type": "error", "error": SPEND_LIMIT_ERROR}, 429),
        build_stream_response({"type": "error", "error": SPEND_LIMIT_ERROR}),
        build_error_response(400, "You have reached your specified workspace API usage limits."),
    ],
)
async def test_a_spend_limit_is_a_billing_error_and_is_not_retried(server, response):
    server.set_responses(response)
    with pytest.raises(ModelError, match="spend limit") as raised:
        await server.create_model("anthropic/m").ask("Hi")
    assert (raised.value.kind, len(server.requests)) == ("billing", 1)


async def test_tokens_from_geminis_own_tools_are_input_but_not_context(server):
    counts = {"promptTokenCount": 40, "toolUsePromptTokenCount": 5200, "candidatesTokenCount": 12}
    server.set_responses(build_gemini_payload({"text": "Nine."}, usageMetadata=counts))
    reply = await server.create_model("gemini/m").ask("Hi")
    assert (reply.usage, reply.context_tokens) == (Usage(5240, 12), 40)


@pytest.mark.parametrize(
    ("spec", "response"),
    [
        ("ollama/m", {"done": True, "prompt_eval_count": 9, "prompt_eval_cached_count": 7}),
        ("mistral/m", build_chat_payload("A", usage={"prompt_tokens": 9, "num_cached_tokens": 7})),
        ("together/m", build_chat_payload("A", usage={"prompt_tokens": 9, "cached_tokens": 7})),
    ],
)
async def test_cached_tokens_are_counted(server, spec, response):
    server.set_responses(response)
    usage = (await server.create_model(spec, context_window=8000).ask("Hi")).usage
    assert (usage.input_tokens, usage.cached_tokens) == (9, 7)


def build_thinking(text, **fields):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **fields}


@pytest.mark.parametrize("streamed", [False, True])
async def test_mistrals_signed_thinking_is_replayed_block_by_block(server, streamed):
    text = {"type": "text", "text": "Yes."}
    content = [build_thinking("One.", signature="a"), build_thinking("Two.", signature="b"), text]
    signature = {"type": "thinking", "thinking": [], "signature": "a"}
    chunks = [build_thinking("On"), build_thinking("e."), signature]
    chunks += [build_thinking("Tw"), build_thinking("o.", signature="b"), text]
    streamed_response = build_stream_response(
        *(build_chat_delta(content=[chunk]) for chunk in chunks), build_chat_delta("stop")
    )
    server.set_responses(streamed_response if streamed else build_chat_payload(content))
    reply = await server.create_model("mistral/m").ask("Hi")
    reply = msgspec.json.decode(msgspec.json.encode(reply), type=Reply)
    await server.create_model("mistral/m").complete(build_follow_up(reply, UserTurn("And?")))
    assert server.last_json["messages"][1]["content"] == content


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("claude-sonnet-5-6", 1_000_000),
        ("anthropic/claude-opus-4.6", 1_000_000),
        ("claude-sonnet-4-20250514", 200_000),
        ("claude-3-5-haiku-20241022", 200_000),
        ("gpt-6-luna", 272_000),
        ("deepseek-flash", 1_000_000),
        ("zai-org/GLM-5.3-Flash", 1_000_000),
        ("mistral-large-2411", 128_000),
    ],
)
def test_the_context_window_follows_the_models_generation(name, expected):
    assert get_default_context_window(name) == expected


def test_input_from_a_providers_own_tools_does_not_inflate_the_context_estimate():
    reply = Reply("Nine.", usage=Usage(5240, 12), context_tokens=40)
    assert (
        ConversationState.from_events(
            "r", [RunStarted("a", "When?"), ModelReplied(reply)]
        ).token_estimate_ratio
        == 1
    )
