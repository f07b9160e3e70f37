"""A model's syntax for tool calls, detected by rendering sample calls with its chat template."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from outlast.core.errors import ModelError
from outlast.core.messages import Json, ToolCall, ToolSpec
from outlast.core.text import get_common_prefix_length
from outlast.models.embedded.chat_messages import (
    build_chat,
    build_message,
    encode_call_message,
    encode_json,
    encode_result_message,
    escape_control_tokens,
)

RenderChat = Callable[[Json], Awaitable[str]]

TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_SAMPLE_ARGUMENTS = {"probe_a": "probe_x", "probe_b": 731, "probe_c": 842}
_SAMPLE_TOOL = ToolSpec(
    "probe_tool",
    "A sample.",
    {
        "type": "object",
        "properties": {
            key: {"type": "string" if isinstance(value, str) else "integer", "description": "A."}
            for key, value in _SAMPLE_ARGUMENTS.items()
        },
        "required": [],
    },
)
_SAMPLE_QUESTION = build_message("user", "probe_question")
_JSON_CALL = re.compile(r'(.*?)probe_tool(.*?)\{\s*"probe_a".*?842\s*\}(.*)', re.DOTALL)
_DELIMITED_CALL = re.compile(
    r"(.*?)probe_tool(.*?)probe_a(.*?)probe_x(.*?)probe_b(.*?)731(.*?)probe_c.*?842(.*)", re.DOTALL
)


class ArgumentDelimiters(Struct, frozen=True):
    """The syntax of arguments that are not one JSON object, such as Qwen3.5's XML."""

    before_value: str
    separator: str
    """The text from the end of a value to the next key."""
    opening_quote: str
    closing_quote: str
    empty_end: str
    """The text after the name of a call that has no arguments."""


class CallSyntax(Struct, frozen=True):
    """A reply is `start` NAME `after_name` ARGUMENTS (`separator` NAME ...) `end`."""

    start: str
    after_name: str
    separator: str | None
    """None if a reply can have only one call."""
    end: str
    template_support: Literal["none", "tools", "calls"]
    """What the template renders: nothing, the tool list, or also calls and their results."""
    end_of_turn: str = ""
    delimiters: ArgumentDelimiters | None = None
    """None if the arguments are a JSON object."""
    answer_start: str = ""
    """The text that precedes a text answer, such as the name of a channel."""
    requires_alternation: bool = False
    """Whether the template rejects a user message that no text answer precedes, as Mistral's do."""

    @property
    def tags(self) -> list[str]:
        """The tags in a call, which may be special tokens."""
        texts = [self.start, self.after_name, self.separator or "", self.end]
        return TAG.findall(
            " ".join([*texts, *(astuple(self.delimiters) if self.delimiters else ())])
        )

    def format_call(self, call: ToolCall) -> str:
        """Return the name and the JSON arguments of `call`."""
        return call.name + self.after_name + escape_control_tokens(encode_json(call.arguments))

    def list_call_markers(self, tools: Sequence[ToolSpec]) -> list[str]:
        """Return the strings that begin a call within text."""
        tag = TAG.match(self.start.lstrip())
        return [tag[0]] if tag else [self.start.lstrip() + tool.name for tool in tools]


JSON_LIST = CallSyntax(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>", "none"
)
"""SmolLM2's syntax, which the prompt teaches to any model whose template has no tools."""
TAGGED_JSON = CallSyntax(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
    "tools",
)
"""The syntax of templates that list tools and render no calls, such as SmolLM3's."""


async def detect_syntax(render_chat: RenderChat) -> CallSyntax:
    """Return the syntax of the template that `render_chat` applies."""

    async def render_reply(*messages: Json) -> str:
        """Return the text that `messages` add to `prompt`, or "" if the template rejects them."""
        with suppress(ModelError):
            text = await render_chat(build_chat([_SAMPLE_QUESTION, *messages], [_SAMPLE_TOOL]))
            length = get_common_prefix_length(prompt, text)
            if length < len(prompt):  # as when only the prompt has an empty think block
                length = max(prompt.rfind("\n", 0, length), prompt.rfind(">", 0, length)) + 1
            if prompt.rstrip().endswith("</think>"):  # a reply need not close the block again
                return text[length:].removeprefix("</think>")
            return text[length:]
        return ""

    async def render_calls(*arguments: Json) -> str:
        calls = [
            ToolCall(_SAMPLE_TOOL.name, item, call_id=f"probe000{index}")
            for index, item in enumerate(arguments)
        ]
        results = [encode_result_message(call, "probe_result") for call in calls]
        text = await render_reply(encode_call_message("", calls), *results)
        return text.partition(end_of_turn or "probe_result")[0].partition("probe_result")[0]

    try:
        prompt = await render_chat(build_chat([_SAMPLE_QUESTION], [_SAMPLE_TOOL]))
    except ModelError:
        return JSON_LIST
    if _SAMPLE_TOOL.name not in prompt:
        return JSON_LIST
    answer = await render_reply(build_message("assistant", "probe_answer"), _SAMPLE_QUESTION)
    answer_start, _, after_answer = answer.partition("probe_answer")
    end_of_turn = tag[0] if (tag := TAG.search(after_answer)) else ""
    syntax = _parse_samples(
        await render_calls(_SAMPLE_ARGUMENTS),
        await render_calls(_SAMPLE_ARGUMENTS, _SAMPLE_ARGUMENTS),
        await render_calls({}),
    )
    # `CallSyntax` cannot express a call that repeats the name of its tool.
    if syntax and _SAMPLE_TOOL.name not in syntax.after_name:
        return replace(
            syntax,
            end_of_turn=end_of_turn,
            answer_start=answer_start.strip(),
            requires_alternation=not await render_reply(_SAMPLE_QUESTION),
        )
    return replace(TAGGED_JSON, end_of_turn=end_of_turn) if "<tool_call>" in prompt else JSON_LIST


def _parse_samples(one_call: str, two_calls: str, empty_call: str) -> CallSyntax | None:
    delimiters = None
    if match := _JSON_CALL.fullmatch(one_call):
        start, after_name, end = match.groups()
    elif match := _DELIMITED_CALL.fullmatch(one_call):
        start, after_name, before_string, after_string, before_value, separator, end = (
            match.groups()
        )
        delimiters = ArgumentDelimiters(
            before_value,
            separator,
            before_string.removeprefix(before_value),
            after_string.removesuffix(separator),
            empty_call.partition(_SAMPLE_TOOL.name)[2],
        )
    else:
        return None
    after_first_call = two_calls[match.start(match.lastindex or 0) :]
    call_separator = re.match(r"(.*?)probe_tool.*842", after_first_call, re.DOTALL)
    return CallSyntax(
        start, after_name, call_separator and call_separator[1], end, "calls", delimiters=delimiters
    )
