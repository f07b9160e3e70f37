"""Deferred tools on the embedded model.

The grammar is not part of the prompt, so it can grow without invalidating the KV cache. The model
therefore calls a tool that it has found directly, constrained by its schema, with no dispatcher.
"""

from msgspec.structs import replace

from outlast.core.deferred_tools import FOUND_TOOLS_KEY
from outlast.core.messages import Request, ToolSpec, UserTurn, collect_call_results


def replace_dispatcher(request: Request) -> Request:
    """Return `request` with its deferred tools in `tools`, in place of the dispatcher."""
    if not request.has_dispatcher:
        return request
    tools = [tool for tool in request.tools if tool.kind != "dispatcher"]
    last_turn = request.turns[-1]
    required_tools = request.required_tools
    if required_tools and isinstance(last_turn, UserTurn):
        required_tools = [*required_tools, *last_turn.required_tools]
    return replace(request, tools=[*tools, *request.deferred_tools], required_tools=required_tools)


def select_callable_tools(request: Request) -> list[ToolSpec]:
    """Return the tools of `request` whose definitions the model has seen."""
    known_names = set(request.required_tools)
    for result in collect_call_results(request.turns) if request.deferred_tools else ():
        known_names.update([result.call.name, *(result.details or {}).get(FOUND_TOOLS_KEY, ())])
    return [tool for tool in request.tools if tool.kind == "direct" or tool.name in known_names]
