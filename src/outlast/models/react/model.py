"""The ReAct adapter: tool calling in plain text, for models without native support."""

import json
from typing import Literal

from msgspec.structs import replace

from outlast.core.messages import (
    FINAL_ANSWER,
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
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.tool_choice import append_instruction
from outlast.models.files import list_files
from outlast.models.react.parser import Tools, get_primary_parameter, parse_reply
from outlast.models.react.stream_filter import StreamFilter
from outlast.models.tool_choice import format_call_instruction

_INSTRUCTIONS_TEMPLATE = """\
You can use these tools:
{tools}

To use one, write exactly this and then stop:
Thought: why you need it
Action: {action}
PAUSE

The result then comes to you as "{label}: ...". Never write that yourself.
{ending}

An example, with another tool:
Question: Is Ada older than Bo, who is 30?
Thought: I need Ada's age, which get_age can tell me.
Action: {example}
PAUSE
{label}: 36
{example_ending}"""
_ACTION_FORMATS = {
    "react": '{"function_name": "tool_name", "function_parms": {"parameter": "value"}}',
    "react-line": "tool_name: input",
}
_EXAMPLES = {
    "react": '{"function_name": "get_age", "function_parms": {"person": "Ada"}}',
    "react-line": "get_age: Ada",
}
_PLAIN_ENDING = "When you can answer, or need no tool, write:\nAnswer: your answer"
_TYPED_ENDING = f"When you can answer, do so with the tool {FINAL_ANSWER}."


class ReAct(LanguageModel):
    """An adapter around a model that reads and writes only text."""

    def __init__(self, inner: LanguageModel, protocol: Literal["react", "react-line"]) -> None:
        self.inner = inner
        self.protocol = protocol
        self.spec = inner.spec

    async def get_context_window(self) -> int:
        return await self.inner.get_context_window()

    async def warm_up(self, request: Request | None, emit: EmitCallback | None = None) -> None:
        if request:
            request = self.convert_request(request)
        await self.inner.warm_up(request, emit)

    def settings(self) -> Json:
        return self.inner.settings() | {"protocol": self.protocol}

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        tools = _index_tools(request)
        follows_result = bool(request.turns) and isinstance(request.turns[-1], ResultsTurn)
        stream_filter = StreamFilter(emit, tools, follows_result) if emit else None
        reply = await self.inner.complete(self.convert_request(request), stream_filter)
        parsed = parse_reply(
            reply.text, tools, follows_result=follows_result, is_truncated=reply.finish != "stop"
        )
        calls = parsed.calls if request.may_call else []
        if stream_filter:
            stream_filter.emit_new_text(parsed)
            calls = stream_filter.finish_calls(calls)
        return replace(
            reply,
            text=parsed.text,
            tool_calls=(calls or reply.tool_calls) if request.may_call else [],
            reasoning="\n".join(filter(None, [reply.reasoning, parsed.thought])),
            opaque=None,  # It may contain the raw text, including hallucinated observations.
        )

    def convert_request(self, request: Request) -> Request:
        """Return the request for the inner model, whose tools and results are text."""
        tools = _index_tools(request)
        # Instructions that describe the protocol themselves may use the alternative label.
        label = "Action_Response" if "Action_Response" in request.instructions else "Observation"
        key = (self.protocol, label, bool(tools))
        for turn in request.turns:
            if key not in turn.rendered:
                turn.rendered[key] = self._convert_turn(turn, tools, label)
        turns = [turn.rendered[key] or turn for turn in request.turns]
        if request.required_tools:
            instruction = format_call_instruction(request, request.required_tools)
            turns = append_instruction(turns, instruction)
        if tools:
            instructions = (
                f"{request.instructions}\n\n{self._format_instructions(tools, label)}".lstrip()
            )
            request = replace(request, instructions=instructions, protocol=self.protocol)
        return replace(request, turns=turns, tools=(), may_call=True)

    def _format_instructions(self, tools: Tools, label: str) -> str:
        offered_tools = (tool for tool in tools.values() if tool.kind != "deferred")
        return _INSTRUCTIONS_TEMPLATE.format(
            tools="\n".join(map(self._describe_tool, offered_tools)),
            action=_ACTION_FORMATS[self.protocol],
            example=_EXAMPLES[self.protocol],
            example_ending="" if FINAL_ANSWER in tools else "Answer: Yes. Ada is 36.",
            label=label,
            ending=_TYPED_ENDING if FINAL_ANSWER in tools else _PLAIN_ENDING,
        )

    def _describe_tool(self, tool: ToolSpec) -> str:
        properties = tool.parameters.get("properties", {})
        if not properties:
            input_description = "No input."
        elif self.protocol == "react":
            input_description = f"Parameters: {_encode_json(tool.parameters)}"
        elif len(properties) == 1 and "$defs" not in tool.parameters:
            name = get_primary_parameter(tool)
            input_description = f"Input: the {name} itself, {_encode_json(*properties.values())}"
        else:
            input_description = f"Input: a JSON object, {_encode_json(tool.parameters)}"
        return f"- {tool.name}: {tool.description}\n  {input_description}"

    def _convert_turn(self, turn: Turn, tools: Tools, label: str) -> Turn | None:
        """Return `turn` converted to text, or None if it is text already."""
        if isinstance(turn, UserTurn):
            return None
        if isinstance(turn, ResultsTurn):
            texts = (
                f"{label}: Error: {result.text}" if result.failed else f"{label}: {result.text}"
                for result in turn.results
            )
            return UserTurn("\n\n".join(texts), list_files(turn), from_person=False)
        reply = turn.reply
        if not reply.tool_calls:
            return ModelTurn(Reply(f"Answer: {reply.text}" if tools else reply.text))
        thought = reply.text or reply.reasoning.rpartition("\n")[2]
        lines = [f"Thought: {thought}"] if thought else []
        lines += (f"Action: {self._format_action(call, tools)}" for call in reply.tool_calls)
        return ModelTurn(Reply("\n".join([*lines, "PAUSE"])))

    def _format_action(self, call: ToolCall, tools: Tools) -> str:
        if call.unreadable is not None:
            includes_name = call.name == "action" or call.name in call.unreadable
            return call.unreadable if includes_name else f"{call.name}: {call.unreadable}"
        if self.protocol == "react":
            return _encode_json({"function_name": call.name, "function_parms": call.arguments})
        line = ": ".join([call.name, *map(str, call.arguments.values())])
        parsed_arguments = [
            parsed_call.arguments for parsed_call in parse_reply(f"Action: {line}", tools).calls
        ]
        return (
            line
            if parsed_arguments == [call.arguments]
            else f"{call.name}: {_encode_json(call.arguments)}"
        )


def _index_tools(request: Request) -> Tools:
    return {tool.name: tool for tool in (*request.tools, *request.deferred_tools)}


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
