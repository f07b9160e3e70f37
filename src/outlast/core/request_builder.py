"""Building the model's request from a run's state."""

from outlast.core.builtin_tools import read_result
from outlast.core.chat_messages import join_instructions
from outlast.core.conversation_state import ConversationState
from outlast.core.events import ModelReplied
from outlast.core.messages import FINAL_ANSWER, Request
from outlast.core.tool_choice import select_required_tools
lazy from outlast.core.request_rewrites import apply_rewrite, decode_rewrite


def build_request(state: ConversationState) -> Request:
    """Return the next request."""
    setup = state.setup
    assert setup, "a run has its setup before its first request"
    history = state.history
    tools = [tool for tool in setup.tools if tool.kind != "deferred"]
    deferred_tools = [tool for tool in setup.tools if tool.kind == "deferred"]
    # Offered from the first request: a changed tool list invalidates prompt caches and signed
    # thinking. An agent without tools needs it only for output from before a handoff.
    has_output = history.has_truncated_output or any(tool.name != FINAL_ANSWER for tool in tools)
    builtin_tools = [read_result.spec] if has_output else []
    allow_tool_calls = not state.limit_reason
    if not allow_tool_calls:
        # An agent with an `output_type` must still be able to call the answer tool.
        answer_tools = [tool for tool in tools if tool.name == FINAL_ANSWER]
        if answer_tools:
            tools = answer_tools
            builtin_tools = []
            deferred_tools = []
            allow_tool_calls = True
    turns = history.turns + [message.turn for message in state.inbox]
    return Request(
        turns,
        join_instructions(setup.instructions, history.instructions),
        tools,
        allow_tool_calls,
        state.id,
        state.step,
        builtin_tools=builtin_tools,
        has_truncated_output=history.has_truncated_output,
        omitted_images=history.omitted_images,
        requires_latest_images=False,
        required_tools=select_required_tools(state),
        deferred_tools=deferred_tools,
    )


def rebuild_sent_request(state: ConversationState, replied: ModelReplied) -> Request:
    """Return the request for `replied` as middleware sent it, from the state at its `seen`."""
    request = build_request(state)
    if not replied.rewrite:
        return request
    return apply_rewrite(
        request, decode_rewrite(replied.rewrite, request.turns, state.last_rewrite)
    )
