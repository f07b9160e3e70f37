"""Requiring a tool call by instruction, where a model cannot be forced to make one."""

from collections.abc import Sequence

from outlast.core.history import READ_RESULT
from outlast.core.messages import Request


def allows_every_tool(request: Request) -> bool:
    """Return True if a call of any of the agent's tools satisfies `request.required_tools`."""
    return {tool.name for tool in request.tools} <= {READ_RESULT, *request.required_tools}


def format_call_instruction(request: Request, names: Sequence[str]) -> str:
    """Return the instruction to call one of `names`, which are spelled as the model sees them."""
    if len(names) == 1:
        return f"Call the tool {names[0]} now. Do not reply with text alone."
    choices = "one of your tools" if allows_every_tool(request) else f"one of {', '.join(names)}"
    return f"Call {choices} now. Do not reply with text alone."
