"""Required tool calls: `Agent(tool_choice=)` and a guardrail's `required_tools`."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from outlast.core.errors import UsageError
from outlast.core.messages import FINAL_ANSWER, Reply, Turn, UserTurn
lazy from outlast.core.conversation_state import ConversationState


def validate_tool_choice(agent_name: str, tool_choice: object, tool_names: Collection[str]) -> None:
    """Raise UsageError unless one of `tool_names` can satisfy `tool_choice`."""
    if tool_choice == "auto" or (tool_choice == "required" and tool_names):
        return
    if not tool_names:
        raise UsageError(
            f"Agent {agent_name!r} has tool_choice={tool_choice!r} and no tools. "
            "Add a tool, or use 'auto'."
        )
    if not isinstance(tool_choice, str) or tool_choice not in tool_names:
        raise UsageError(
            f"Agent {agent_name!r}: tool_choice must be 'auto', 'required' or the name of one of "
            f"its tools ({', '.join(tool_names)}), got {tool_choice!r}."
        )


def select_required_tools(state: ConversationState) -> tuple[str, ...]:
    """Return the offered tools of which the next reply must call one, or () if it is free."""
    setup = state.setup
    if not setup or state.limit_reason:
        return ()
    names: Sequence[str] = state.required_tools
    if not names and (state.ignored_tools or setup.tool_choice != "auto"):
        if not _is_first_reply(state):
            names = state.ignored_tools
        elif setup.tool_choice == "required":
            names = [tool.name for tool in setup.tools if tool.name != FINAL_ANSWER]
        elif setup.tool_choice != "auto":
            names = [setup.tool_choice]
    if not names:
        return ()
    offered_names = {tool.name for tool in setup.tools}
    return tuple(name for name in names if name in offered_names)


def _is_first_reply(state: ConversationState) -> bool:
    """Return True if the current agent has not replied to the latest user message."""
    has_new_message = any(message.turn.from_person for message in state.inbox)
    return has_new_message or state.agent not in state.replied_agents


def find_ignored_tools(required_tools: Sequence[str], reply: Reply) -> tuple[str, ...]:
    """Return `required_tools` if `reply` calls none of them. An answer calls the answer tool."""
    called_names = [call.name for call in reply.tool_calls] or [FINAL_ANSWER]
    return () if any(name in required_tools for name in called_names) else tuple(required_tools)


def format_requirement(names: Sequence[str]) -> str:
    tools = f"the tool {names[0]}" if len(names) == 1 else f"one of the tools {', '.join(names)}"
    return f"You must call {tools} first."


def append_instruction(turns: Sequence[Turn], instruction: str) -> list[Turn]:
    """Return `turns` with `instruction` at the end, which leaves the cached prefix valid."""
    match turns:
        # Some chat templates reject consecutive user messages.
        case [*earlier_turns, UserTurn() as turn]:
            text = f"{turn.text}\n\n{instruction}"
            return [*earlier_turns, replace(turn, text=text, rendered={})]
    return [*turns, UserTurn(instruction, from_person=False)]
