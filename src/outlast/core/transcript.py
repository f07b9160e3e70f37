"""The complete conversation of a run, which compaction and truncation do not shorten."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.call_state import CallState
from outlast.core.chat_messages import ChatMessage, convert_to_messages
from outlast.core.conversation_state import ConversationState
from outlast.core.history import format_edited_result
from outlast.core.messages import CallResult, ResultsTurn, Turn

_OPEN_CALL_RESULT = "This call has no result yet."


def build_transcript(events: Sequence[e.Event]) -> list[ChatMessage]:
    """Return the messages of the run that has `events`, beginning with its imported history.

    An answer that the caller was not shown, such as one that a guardrail rejected, is omitted.
    """
    start_event, *later_events = events
    assert isinstance(start_event, e.RunStarted)
    state = ConversationState.from_events("", [replace(start_event, history=[])])
    outputs: dict[str, str] = {}
    withheld_indexes: set[int] = set()
    for event in later_events:
        if isinstance(event, e.ToolFinished):
            edited_arguments = state.calls[event.call_id].edited_arguments
            outputs[event.call_id] = format_edited_result(event.output, edited_arguments)
        if not isinstance(event, e.Compacted):
            state.apply(event)
        turn_count = len(state.history.turns)
        withheld_indexes.discard(turn_count)  # a message may have removed that turn
        if state.answer and state.answer.text.strip():
            if state.is_answer_withheld:
                withheld_indexes.add(turn_count - 1)
            else:
                withheld_indexes.discard(turn_count - 1)
    turns = [
        turn for index, turn in enumerate(state.history.turns) if index not in withheld_indexes
    ]
    if state.calls:
        turns.append(ResultsTurn(list(map(_get_result, state.calls.values()))))
    turns += (message.turn for message in state.inbox)
    complete_turns = (_restore_outputs(turn, outputs) for turn in turns)
    return [*start_event.history, *convert_to_messages(complete_turns)]


def _get_result(call: CallState) -> CallResult:
    """Return a placeholder for an open call, because providers refuse a call with no result."""
    return call.result or CallResult(call.tool_call, _OPEN_CALL_RESULT)


def _restore_outputs(turn: Turn, outputs: Mapping[str, str]) -> Turn:
    if not isinstance(turn, ResultsTurn):
        return turn
    return ResultsTurn(
        [replace(item, text=outputs.get(item.call.call_id, item.text)) for item in turn.results]
    )
