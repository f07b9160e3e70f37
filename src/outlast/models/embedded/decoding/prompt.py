"""The chat for a request: what the model's template does not render is written into messages."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from outlast.core.messages import (
    Json,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
    Turn,
    UserTurn,
)
from outlast.models.embedded.chat_messages import (
    build_chat,
    build_message,
    build_system_messages,
    build_user_message,
    encode_turns,
    format_result,
)
from outlast.models.embedded.decoding import code_blocks
from outlast.models.embedded.decoding.deferred_tools import replace_dispatcher
from outlast.models.embedded.decoding.signatures import format_signature
from outlast.models.embedded.decoding.syntax import JSON_LIST, CallSyntax

_ANSWER_TOOL_SIGNATURE = (
    "(): Reply to the user in words: for greetings, writing and common knowledge, when no "
    "other tool fits, or to report results once the request is done."
)


def get_answer_tool_name(tools: Sequence[ToolSpec]) -> str:
    """Return the name of the pseudo-tool that the model calls to answer in text.

    A small model is far better at choosing which tool to call than whether to call one.
    """
    # Each candidate is one token, which must not be a prefix of any real tool's name.
    for candidate in ("answer", "reply", "respond"):
        if not any(tool.name.startswith(candidate) for tool in tools):
            return candidate
    return "talk"


def format_answer_prefix(tools: Sequence[ToolSpec]) -> str:
    """Return the pseudo-tool call that precedes a text answer, or "" if there are no tools."""
    return f'{JSON_LIST.start}{get_answer_tool_name(tools)}"{JSON_LIST.end}\n' if tools else ""


def build_request_chat(request: Request, syntax: CallSyntax, template: str) -> Json:
    """Return the body of /apply-template for `request`."""
    request = replace_dispatcher(request)
    listed_tools = [tool for tool in request.tools if tool.kind == "direct"]
    messages = build_system_messages(request.instructions)
    if syntax.template_support == "calls":
        turns = request.turns if syntax.separator else list(_split_calls(request.turns))
        messages += encode_turns(turns)
        if syntax.requires_alternation:
            messages = _alternate_roles(messages)
        return build_chat(messages, listed_tools)
    if syntax.template_support == "none" and request.tools:
        messages = _build_tool_messages(request, listed_tools, template)
    messages += (_encode_turn(turn, request.tools, syntax) for turn in request.turns)
    # Many templates require user and assistant messages to alternate.
    merged = [
        {"role": role, "content": "\n\n".join(entry["content"] for entry in group)}
        for role, group in groupby(messages, lambda entry: entry["role"])
    ]
    return build_chat(merged, listed_tools if syntax.template_support == "tools" else ())


def _split_calls(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Yield `turns` with one call in each reply. A guide or another model may have made several."""
    for turn, next_turn in pairwise([*turns, None]):
        if isinstance(turn, ModelTurn) and isinstance(next_turn, ResultsTurn):
            for index, result in enumerate(next_turn.results):
                yield ModelTurn(Reply("" if index else turn.reply.text, [result.call]))
                yield ResultsTurn([result])
        elif isinstance(turn, UserTurn | ModelTurn):
            yield turn


def _alternate_roles(messages: Sequence[Json]) -> list[Json]:
    """Return `messages` with one text answer between any two user messages."""
    alternating: list[Json] = []
    for message in messages:
        previous_role = alternating[-1]["role"] if alternating else ""
        if message["role"] == previous_role == "user":
            content = f"{alternating.pop()['content']}\n\n{message['content']}"
            alternating.append(message | {"content": content})
        elif (previous_role, message["role"]) == ("tool", "user"):
            alternating += build_message("assistant", "..."), message
        else:
            alternating.append(message)
    return alternating


def _build_tool_messages(
    request: Request, listed_tools: Sequence[ToolSpec], template: str
) -> list[Json]:
    """Return worked examples, followed by the tool list and the instructions."""
    answer_tool_name = get_answer_tool_name(request.tools)
    signatures = "\n".join(
        [
            *map(format_signature, map(code_blocks.remove_content_parameter, listed_tools)),
            answer_tool_name + _ANSWER_TOOL_SIGNATURE,
        ]
    )
    tool_section = f"You have access to the following tools:\n<tools>\n{signatures}\n</tools>"
    # Only ChatML is known to accept a second system message, which separates the examples.
    role = "system" if "<|im_start|>" in template else "user"
    # Instructions come last because they vary most, and the prefix before a change stays cached.
    return [
        *_load_examples(answer_tool_name),
        build_message(role, f"{tool_section}\n\n{request.instructions}".rstrip()),
    ]


@cache
def _load_examples(answer_tool_name: str) -> list[Json]:
    text = Path(__file__).with_name("examples.txt").read_text(encoding="utf-8")
    text = text.replace("MOCK()", answer_tool_name + _ANSWER_TOOL_SIGNATURE).replace(
        "MOCK", answer_tool_name
    )
    parts = re.split(r"^# (\w+)$", text, flags=re.M)[1:]
    return list(map(build_message, parts[::2], map(str.strip, parts[1::2]), strict=False))


def _encode_turn(turn: Turn, tools: Sequence[ToolSpec], syntax: CallSyntax) -> Json:
    if isinstance(turn, UserTurn):
        return build_user_message(turn)
    if isinstance(turn, ModelTurn):
        text, calls = turn.reply.text, turn.reply.tool_calls
        if syntax.template_support == "none":  # every reply begins with a call
            text = "" if calls else format_answer_prefix(tools) + text
        parts = [text, calls and _format_calls(calls, tools, syntax)]
        return build_message("assistant", "\n".join(part for part in parts if part))
    results = (
        f"<tool_response>\n{format_result(result)}\n</tool_response>" for result in turn.results
    )
    return build_message("user", "\n".join(results))


def _format_calls(calls: Sequence[ToolCall], tools: Sequence[ToolSpec], syntax: CallSyntax) -> str:
    block_tool_names = {tool.name for tool in tools if code_blocks.takes_code_block(tool)}
    parts = [
        code_blocks.split_content(call) if call.name in block_tool_names else (call, "")
        for call in calls
    ]
    call_list = str(syntax.separator).join(syntax.format_call(call) for call, _ in parts)
    return syntax.start + call_list + syntax.end + "".join(block for _, block in parts)
