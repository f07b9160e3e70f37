"""Real providers' traffic, replayed in chunks of arbitrary size."""

import json
import random
import re

import pytest

from outlast.core.errors import ModelError
from outlast.core.events import ReasoningDelta, TextDelta
from outlast.core.messages import ToolSpec, UserTurn
from tests.models.samples import SPECS, TURNS_FIELD, build_follow_up, build_question, build_response
from tests.models.sdk_types import validate_request
from tests.models.server import ScriptedResponse, build_json_response
from tests.support.environment import find_external_dataset

RECORDINGS_DIRECTORY = find_external_dataset("recordings")
RECORDINGS = sorted(RECORDINGS_DIRECTORY.glob("*/*.json")) if RECORDINGS_DIRECTORY else []
FORMATS_BY_API = {"openai-chat": "chat", "openai-responses": "responses"}
ERROR_KINDS = {
    "-key": "auth",
    "-context": "overflow",
    "-429-": "rate_limit",
    "tool-use-failed": "bad_call",
    "tools-need-jinja": "no_tools",
    "-500-": "unavailable",
}


def load_recording(path):
    recording = json.loads(path.read_text(encoding="utf-8"))
    return recording, FORMATS_BY_API.get(recording["api"], recording["api"])


def replay_response(recording, seed):
    body, chunks, choose = recording["body"].encode(), [], random.Random(seed).choice
    while body:
        size = choose([1, 2, 3, 7, 50, 400, 4000])
        chunks.append(body[:size])
        body = body[size:]
    return ScriptedResponse(
        chunks, recording["status"], {"Content-Type": recording["content_type"]}
    )


def build_tool_specs(recording):
    names = {call["name"] for call in recording["expect"].get("tool_calls", ())}
    return [ToolSpec(name, "", {"type": "object"}) for name in names]


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recording_is_parsed_as_expected(server, path):
    recording, wire_format = load_recording(path)
    expect, events = recording["expect"], []
    server.set_responses(replay_response(recording, path.stem))
    model = server.create_model(SPECS[wire_format], retries=0)
    completion = model.complete(build_question(tools=build_tool_specs(recording)), events.append)
    if expect.get("error"):
        with pytest.raises(ModelError) as raised:
            await completion
        kind = next(
            (kind for marker, kind in ERROR_KINDS.items() if marker in path.stem), "invalid"
        )
        assert raised.value.kind == kind
        assert "no reason given" not in str(raised.value)
        assert len(server.requests) == 1
        return
    reply = await completion

    text = expect["text"]
    if text.lstrip().startswith("<think>"):  # the recordings leave such markup in the text
        thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        text = text.lstrip()
        assert reply.reasoning == thought
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == text
    assert reply.text == re.sub(r"(?s)\s*<tool_call>.*</tool_call>\s*", "", text)
    streamed_reasoning = "".join(e.text for e in events if isinstance(e, ReasoningDelta))
    assert streamed_reasoning.split() == reply.reasoning.split()
    calls = [
        {"name": c.name, "arguments": c.arguments if c.unreadable is None else c.unreadable}
        for c in reply.tool_calls
    ]
    assert calls == expect["tool_calls"]
    assert len({call.id for call in reply.tool_calls} - {""}) == len(calls)
    assert (reply.finish == "length") == ("cutoff" in path.stem)
    assert reply.usage.input_tokens == (expect["input_tokens"] or 0)
    unlisted = reply.usage.reasoning_tokens if "google-compat" in path.stem else 0
    assert reply.usage.output_tokens - unlisted == (expect["output_tokens"] or 0)

    # A replayed reply must be valid according to the provider's SDK.
    server.set_responses(build_response(wire_format))
    await model.complete(build_follow_up(reply, UserTurn("And?")))
    if path.stem.startswith(("openai-", "anthropic-")) or (
        wire_format == "gemini" and "sig" not in path.stem
    ):
        validate_request(wire_format, server.last_json)


def reconstruct_response(wire_format, turns):
    """Return the response that produced a recorded request's model turn, and the turn's entries."""
    if wire_format == "responses":
        items = [item for item in turns if item.get("type") in ("reasoning", "function_call")]
        return {"status": "completed", "output": items}, items
    turn = next(turn for turn in turns if turn["role"] in ("assistant", "model"))
    if wire_format == "chat":
        return {"choices": [{"message": turn}]}, [turn]
    if wire_format == "anthropic":
        return {"type": "message", "content": turn["content"]}, [turn]
    return {"candidates": [{"content": turn, "finishReason": "STOP"}]}, [turn]


def normalize_entry(value):
    if isinstance(value, list):
        return [normalize_entry(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("reasoning") and value.get("reasoning") == value.get("reasoning_content"):
        value = value | {"reasoning": None}  # one client sends the text under both names
    if str(value.get("content")).startswith("<think>"):
        value = value | {"content": None}  # another client sends reasoning back as text
    return {
        name: json.loads(inner) if name == "arguments" else normalize_entry(inner)
        for name, inner in value.items()
        if inner not in (None, "") and name != "index" and (name, inner) != ("thought", False)
    }


@pytest.mark.parametrize(
    "path",
    [path for path in RECORDINGS if "followup" in path.stem],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
async def test_a_model_turn_is_replayed_as_in_the_recorded_follow_up(server, path):
    recording, wire_format = load_recording(path)
    previous_response, entries = reconstruct_response(
        wire_format, recording["request"][TURNS_FIELD[wire_format]]
    )
    server.set_responses(build_json_response(previous_response), build_response(wire_format))
    model = server.create_model(SPECS[wire_format])
    await model.complete(build_follow_up(await model.complete(build_question())))
    sent = server.last_json[TURNS_FIELD[wire_format]][1 : 1 + len(entries)]
    if wire_format == "responses" and entries[0]["type"] != "reasoning":
        entries = [item | {"id": None, "status": None} for item in entries]
    assert normalize_entry(sent) == normalize_entry(entries)
