"""Reading and writing a conversation as a list of Chat Completions message dicts."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct

from outlast.core.chat_messages import (
    ChatMessage,
    ChatToolCall,
    Role,
    convert_to_turns,
    join_instructions,
)
from outlast.core.errors import UsageError
from outlast.core.file_parts import decode_file_part, encode_file_part
from outlast.core.files import File
from outlast.core.messages import Json, Request, ToolSpec
from outlast.models.files import prepare_files
from outlast.models.formats.request_encoder import format_files_caption

MAX_MESSAGE_COUNT = 100_000
MAX_TOTAL_LENGTH = 20_000_000


class _Function(Struct):
    name: str
    arguments: str | Json | None = None


class _Call(Struct):
    id: str
    function: _Function
    type: Literal["function"] = "function"


class _Message(Struct):
    """Other keys, such as `name` and `annotations`, are ignored."""

    role: Role
    content: str | list[Json] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: None = None


async def build_chat_request(
    items: Sequence[Mapping[str, Any]], instructions: str, tools: Sequence[ToolSpec]
) -> Request:
    leading_instructions, turns = convert_to_turns(await parse_messages(items, "messages"))
    if not turns:
        raise UsageError("messages has no message with the role 'user'. Add one.")
    return Request(turns, join_instructions(instructions, leading_instructions), tools)


async def parse_messages(items: Sequence[Mapping[str, Any]], parameter: str) -> list[ChatMessage]:
    """Validate `items`. Raise UsageError that names `parameter` and the index of the bad item."""
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise UsageError(
            f"{parameter} must be a list of dicts such as {{'role': 'user', 'content': 'Hi'}}; "
            f"got {type(items).__name__}."
        )
    if len(items) > MAX_MESSAGE_COUNT:
        raise UsageError(
            f"{parameter} has over {MAX_MESSAGE_COUNT:,} messages (got {len(items):,}). "
            "Omit the oldest."
        )
    messages = []
    total_length = 0
    for index, item in enumerate(items):
        try:
            message = await _parse_message(item)
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"{parameter}[{index}] is invalid: {error}") from None
        messages.append(message)
        total_length += len(message.text) + sum(len(call.arguments) for call in message.tool_calls)
        if total_length > MAX_TOTAL_LENGTH:
            raise UsageError(
                f"{parameter} exceeds {MAX_TOTAL_LENGTH:,} characters at {parameter}[{index}]. "
                "Omit the oldest messages."
            )
    _validate_results(messages, parameter)
    return messages


async def _parse_message(item: Mapping[str, Any]) -> ChatMessage:
    if not isinstance(item, Mapping):
        hint = " Convert it with .model_dump()." if hasattr(item, "model_dump") else ""
        raise UsageError(f"a message must be a dict, got {type(item).__name__}.{hint}")
    message = msgspec.convert(item, _Message)
    role = message.role
    if message.content is None and not (role == "assistant" and _has_output(item)):
        raise UsageError(f"a message with the role {role!r} requires content.")
    if message.tool_calls and role != "assistant":
        raise UsageError(f"only the role 'assistant' has tool_calls, got {role!r}.")
    if role == "tool" and not message.tool_call_id:
        raise UsageError("a message with the role 'tool' requires tool_call_id.")
    text, files = _parse_content(message.content or message.refusal or "")
    if files:
        if role not in ("user", "tool"):
            raise UsageError(f"only the roles 'user' and 'tool' have files, got {role!r}.")
        text, files, _ = await prepare_files(text, files)
    calls = list(map(_parse_call, message.tool_calls or ()))
    if len({call.id for call in calls}) < len(calls):
        raise UsageError("two of its tool_calls have the same id.")
    return ChatMessage(role, text, files, calls, message.tool_call_id or "")


def _has_output(item: Mapping[str, Any]) -> bool:
    """Return True for a reply as providers send it, in which `content` may be None."""
    return "content" in item or bool(item.get("tool_calls") or item.get("refusal"))


def _parse_content(content: str | list[Json]) -> tuple[str, list[File]]:
    if isinstance(content, str):
        return content, []
    texts = []
    files = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image_url" | "file"}:
                files.append(decode_file_part(part))
            case _:
                raise UsageError(
                    f"content[{index}] must be a part of type 'text' (with a str), 'image_url' or "
                    f"'file'; got type {part.get('type')!r:.40}."
                )
    return "\n".join(texts), files


def _parse_call(call: _Call) -> ChatToolCall:
    name, arguments = call.function.name, call.function.arguments
    if not (call.id and name):
        raise UsageError("each of its tool_calls requires an id and a function name.")
    try:
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        msgspec.json.decode(text.strip() or "{}", type=Json | None)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"the arguments of {call.id!r} must be a JSON object: {error}") from None
    return ChatToolCall(call.id, name, text)


def _validate_results(messages: Sequence[ChatMessage], parameter: str) -> None:
    """Raise UsageError unless the results of each message's calls directly follow it."""
    open_ids: set[str] = set()
    caller_index = 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            if open_ids:
                break
            open_ids, caller_index = {call.id for call in message.tool_calls}, index
        elif message.tool_call_id in open_ids:
            open_ids.remove(message.tool_call_id)
        else:
            raise UsageError(
                f"{parameter}[{index}] is invalid: its tool_call_id {message.tool_call_id!r} is "
                "not an unanswered call of the preceding assistant message."
            )
    if open_ids:
        raise UsageError(
            f"{parameter}[{caller_index}] is invalid: its call {min(open_ids)!r} has no result. "
            "Imported calls are never executed, so add a message with the role 'tool' after it."
        )


def format_messages(messages: Iterable[ChatMessage]) -> list[Json]:
    """Return `messages` as dicts that a Chat Completions request accepts."""
    items: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            items += map(_format_message, group)
            continue
        files: list[File] = []
        for result in group:
            items.append(
                {"role": "tool", "tool_call_id": result.tool_call_id, "content": result.text}
            )
            files += result.files
        if files:  # the format allows only text in a result
            items.append(_format_message(ChatMessage("user", format_files_caption(files), files)))
    return items


def _format_message(message: ChatMessage) -> Json:
    item: Json = {"role": message.role, "content": message.text}
    if message.files:
        text_parts = [{"type": "text", "text": message.text}] if message.text else []
        item["content"] = [*text_parts, *map(encode_file_part, message.files)]
    if message.tool_calls:
        item["content"] = message.text or None
        item["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    return item
