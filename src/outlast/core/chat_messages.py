"""`ChatMessage`, the stored form of an imported message, and its conversion to and from turns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Literal

import msgspec
from msgspec import Struct

from outlast.core.files import File
from outlast.core.messages import (
    CallResult,
    Json,
    ModelTurn,
    Reply,
    ResultsTurn,
    ToolCall,
    Turn,
    UserTurn,
)

Role = Literal["system", "developer", "user", "assistant", "tool"]

_CALL_ID_PREFIX = "history_"


class ChatToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text, as it was imported."""


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    """A Chat Completions message. In a valid list, each call is followed by its one result."""

    role: Role
    text: str = ""
    files: list[File] = []
    tool_calls: list[ChatToolCall] = []
    tool_call_id: str = ""

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


def join_instructions(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def convert_to_turns(messages: Sequence[ChatMessage]) -> tuple[str, list[Turn]]:
    """Return the text of the leading system messages, and the other messages as turns."""
    instructions = [message.text for message in takewhile(lambda item: item.is_system, messages)]
    turns: list[Turn] = []
    used_ids: set[str] = set()
    for index in range(len(instructions), len(messages)):
        message = messages[index]
        if message.tool_calls:
            results = _collect_results(messages, index, used_ids)
            reply = Reply(message.text, [result.call for result in results])
            turns += ModelTurn(reply), ResultsTurn(results)
        elif message.role == "assistant" and message.text.strip():
            turns.append(ModelTurn(Reply(message.text)))
        elif message.role == "user" or message.is_system:
            turns.append(UserTurn(message.text, message.files, from_person=not message.is_system))
    return join_instructions(*instructions), turns


def _collect_results(
    messages: Sequence[ChatMessage], index: int, used_ids: set[str]
) -> list[CallResult]:
    """Return the results of the calls of `messages[index]`, in the order of the calls."""
    calls = messages[index].tool_calls
    result_indexes = {
        messages[result_index].tool_call_id: result_index
        for result_index in range(index + 1, index + 1 + len(calls))
    }
    results = []
    for call in calls:
        result_index = result_indexes[call.id]
        arguments: Json = {}
        with suppress(ValueError):  # the text is empty, or redaction has made it invalid
            arguments = msgspec.json.decode(call.arguments, type=Json)
        # Some servers number the calls of each reply from 0, and others refuse a repeated id.
        provider_id = "" if call.id in used_ids else call.id
        used_ids.add(call.id)
        call_id = f"{_CALL_ID_PREFIX}{result_index}"
        tool_call = ToolCall(call.name, arguments, provider_id, call_id=call_id)
        result = messages[result_index]
        results.append(CallResult(tool_call, result.text, images=result.files))
    return results


def get_imported_result(messages: Sequence[ChatMessage], call_id: str) -> ChatMessage:
    """Return the result of the call to which `convert_to_turns` gave `call_id`."""
    return messages[int(call_id.removeprefix(_CALL_ID_PREFIX))]


def convert_to_messages(turns: Iterable[Turn]) -> Iterator[ChatMessage]:
    for turn in turns:
        match turn:
            case UserTurn():
                role: Role = "user" if turn.from_person else "system"
                yield ChatMessage(role, turn.text, [*turn.images])
            case ModelTurn(reply=reply):
                calls = [
                    ChatToolCall(_get_provider_id(call), call.name, _encode_arguments(call))
                    for call in reply.tool_calls
                ]
                yield ChatMessage("assistant", reply.text, tool_calls=calls)
            case ResultsTurn():
                for result in turn.results:
                    call_id = _get_provider_id(result.call)
                    yield ChatMessage("tool", result.text, [*result.images], tool_call_id=call_id)


def _get_provider_id(call: ToolCall) -> str:
    return call.id or call.call_id


def _encode_arguments(call: ToolCall) -> str:
    return msgspec.json.encode(call.arguments).decode()
