"""Conversion of turns and tools to the input of a chat template."""

import json
import re
from collections.abc import Iterator, Sequence

from outlast.core.messages import (
    CallResult,
    Json,
    ModelTurn,
    ToolCall,
    ToolSpec,
    Turn,
    UserTurn,
)
from outlast.core.text import sanitize_for_storage
from outlast.models.files import convert_pdfs_to_text

# The control tokens that delimit turns in chat templates. They must stay plain text when they occur
# in a web page or a file.
_CONTROL_TOKEN_START = re.compile(r"<(?=[|｜][\w▁]+[|｜]?>|\w+\|>|(?:start|end)_of_turn>)")
_IMAGE_NOTICE = "\n[An image is attached, which you can't see.]"


def encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escape_control_tokens(text: str) -> str:
    return _CONTROL_TOKEN_START.sub("<\u200b", sanitize_for_storage(text))


def build_message(role: str, text: str) -> Json:
    return {"role": role, "content": escape_control_tokens(text)}


def build_system_messages(instructions: str) -> list[Json]:
    return [build_message("system", instructions)] if instructions else []


def build_user_message(turn: UserTurn) -> Json:
    return build_message("user", _format_content(turn))


def format_result(result: CallResult) -> str:
    return ("Error: " if result.failed else "") + _format_content(result)


def _format_content(message: UserTurn | CallResult) -> str:
    text, images = convert_pdfs_to_text(message.text, message.images)
    return text + _IMAGE_NOTICE if images else text


def build_chat(messages: list[Json], tools: Sequence[ToolSpec] = ()) -> Json:
    # Thinking takes minutes on a CPU.
    chat = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    return chat | {"tools": list(map(_encode_tool, tools))} if tools else chat


def _encode_tool(tool: ToolSpec) -> Json:
    """Omit empty defaults, which cost tokens and say no more than that a parameter is optional."""
    properties = {
        name: {key: value for key, value in schema.items() if key != "default" or value}
        if isinstance(schema, dict)
        else schema
        for name, schema in tool.parameters.get("properties", {}).items()
    }
    parameters = tool.parameters | {"properties": properties}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def encode_turns(turns: Sequence[Turn]) -> Iterator[Json]:
    """Yield the messages for a template that renders calls and their results."""
    for turn in turns:
        if isinstance(turn, UserTurn):
            yield build_user_message(turn)
        elif isinstance(turn, ModelTurn):
            yield encode_call_message(turn.reply.text, turn.reply.tool_calls)
        else:
            for result in turn.results:
                yield encode_result_message(result.call, format_result(result))


def encode_call_message(text: str, calls: Sequence[ToolCall]) -> Json:
    message = build_message("assistant", text)
    return message | {"tool_calls": list(map(_encode_tool_call, calls))} if calls else message


def encode_result_message(call: ToolCall, text: str) -> Json:
    return build_message("tool", text) | {"tool_call_id": call.call_id[-9:]}


def _encode_tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": escape_control_tokens(encode_json(call.arguments))}
    return {"id": call.call_id[-9:], "type": "function", "function": function}
