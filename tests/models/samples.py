"""Builders of responses in each wire format, and of sample requests."""

import json

from hypothesis import HealthCheck, settings

from outlast.core.messages import CallResult, ModelTurn, Request, ResultsTurn, ToolSpec, UserTurn
from tests.models.server import (
    build_json_lines_response,
    build_json_response,
    build_stream_response,
)

SPECS = {
    "chat": "openai-chat/m",
    "responses": "openai-responses/m",
    "anthropic": "anthropic/m",
    "gemini": "gemini/m",
}
TURNS_FIELD = {
    "chat": "messages",
    "responses": "input",
    "anthropic": "messages",
    "gemini": "contents",
}
WEATHER = ToolSpec(
    "weather",
    "The weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)

HYPOTHESIS_SETTINGS = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def split_at_offsets(data, offsets):
    offsets = sorted(offset % (len(data) + 1) for offset in offsets)
    return [
        data[start:end]
        for start, end in zip([0, *offsets], [*offsets, len(data)], strict=True)
        if start < end
    ]


def join_deltas(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


def build_question(text="Weather?", **fields):
    return Request([UserTurn(text)], **{"tools": [WEATHER]} | fields)


def build_follow_up(reply, *extra_turns, **fields):
    """Return the request that follows `reply`, with a result for each call."""
    results = [CallResult(call, f"result {n}") for n, call in enumerate(reply.tool_calls)]
    turns = [UserTurn("Weather?"), ModelTurn(reply), *([ResultsTurn(results)] if results else [])]
    return Request([*turns, *extra_turns], **{"tools": [WEATHER]} | fields)


def build_chat_payload(content=None, calls=(), finish="stop", usage=None, **fields):
    message = {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def build_chat_call(arguments='{"city": "Oslo"}', id="call_1", name="weather", **fields):
    return {"id": id, "function": {"name": name, "arguments": arguments}, **fields}


def build_chat_delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def build_payloads(wire_format, text, calls=()):
    """Return a reply of 100 input and 10 output tokens, as a document and as stream events.

    `text` may be a list of deltas. Each call is (id, name, arguments).
    """
    deltas = [text[:2], text[2:]] if isinstance(text, str) else text
    return _BUILDERS[wire_format]("".join(deltas), deltas, calls)


def build_response(wire_format, text="Sunny.", calls=(), streamed=False):
    document, chunks = build_payloads(wire_format, text, calls)
    if not streamed:
        return build_json_response(document)
    return (
        build_json_lines_response(*chunks)
        if wire_format == "ollama"
        else build_stream_response(*chunks)
    )


def _build_chat(text, deltas, calls):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    call_payloads = [
        build_chat_call(json.dumps(arguments), id, name) for id, name, arguments in calls
    ]
    chunks = [build_chat_delta(content=fragment) for fragment in deltas]
    chunks += [
        build_chat_delta(tool_calls=[call | {"index": n}]) for n, call in enumerate(call_payloads)
    ]
    return build_chat_payload(text, call_payloads, usage=usage), [
        *chunks,
        build_chat_delta("stop") | {"usage": usage},
        "[DONE]",
    ]


def _build_responses(text, deltas, calls):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    output += [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
        for id, name, arguments in calls
    ]
    usage = {"input_tokens": 100, "output_tokens": 10}
    response = {"status": "completed", "error": None, "output": output, "usage": usage}
    chunks = [{"type": "response.output_text.delta", "delta": d} for d in deltas]
    return response, [*chunks, {"type": "response.completed", "response": response}]


def _build_anthropic(text, deltas, calls):
    tool_use_blocks = [
        {"type": "tool_use", "id": id, "name": name, "input": arguments}
        for id, name, arguments in calls
    ]
    usage = {"input_tokens": 100, "output_tokens": 10}
    chunks = [{"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}}]
    chunks += build_block_events(
        0, {"type": "text", "text": ""}, *({"text": fragment} for fragment in deltas)
    )
    for n, tool_use in enumerate(tool_use_blocks, 1):
        chunks += build_block_events(
            n, tool_use | {"input": {}}, {"partial_json": json.dumps(tool_use["input"])}
        )
    chunks.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage})
    content = [{"type": "text", "text": text}, *tool_use_blocks]
    message = {"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    return message, [*chunks, {"type": "message_stop"}]


def build_block_events(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *(
            {"type": "content_block_delta", "index": index, "delta": fragment}
            for fragment in deltas
        ),
        {"type": "content_block_stop", "index": index},
    ]


def build_gemini_payload(*parts, finish="STOP", **fields):
    return {"candidates": [{"content": {"parts": list(parts)}, "finishReason": finish}], **fields}


def _build_gemini(text, deltas, calls):
    call_payloads = [
        {"functionCall": {"name": name, "args": arguments}} for _, name, arguments in calls
    ]
    usage = {"usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10}}
    chunks = [build_gemini_payload({"text": fragment}, finish=None) for fragment in deltas]
    return build_gemini_payload({"text": text}, *call_payloads, **usage), [
        *chunks,
        build_gemini_payload(*call_payloads, **usage),
    ]


def _build_ollama(text, deltas, calls):
    call_payloads = [
        {"function": {"name": name, "arguments": arguments}} for _, name, arguments in calls
    ]
    end = {"done": True, "done_reason": "stop", "prompt_eval_count": 100, "eval_count": 10}
    messages = [
        *({"content": fragment} for fragment in deltas),
        {"content": "", "tool_calls": call_payloads},
    ]
    chunks = [{"message": message, "done": False} for message in messages]
    return {"message": {"content": text, "tool_calls": call_payloads}, **end}, [*chunks, end]


_BUILDERS = {
    "chat": _build_chat,
    "responses": _build_responses,
    "anthropic": _build_anthropic,
    "gemini": _build_gemini,
    "ollama": _build_ollama,
}
