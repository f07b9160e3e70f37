"""Detection of hallucinated arguments: values that do not occur in the conversation."""

import re
from collections.abc import Iterator, Sequence

from outlast.core.messages import ModelTurn, Request, ToolCall, Turn, UserTurn

_WORD = re.compile(r"\d+|[^\W\d_]+")
_STEM_LENGTH = 4  # letters, so that "kilometres" matches "kilometers"


def extract_user_words(turns: Sequence[Turn]) -> set[str]:
    """Return the words of the user's latest message."""
    user_messages = [turn.text for turn in turns if isinstance(turn, UserTurn) and turn.from_person]
    return set(_WORD.findall(user_messages[-1])) if user_messages else set()


def is_ungrounded(call: ToolCall, request: Request) -> bool:
    """Return True if at least half of `call`'s required values are not in the conversation."""
    known_stems = _extract_stems(" ".join([request.instructions, *_iter_texts(request.turns)]))
    schemas = (tool.parameters for tool in request.tools if tool.name == call.name)
    values = [call.arguments.get(key) for schema in schemas for key in schema.get("required", ())]
    matches = [
        bool(known_stems & _extract_stems(str(value)))
        for value in values
        if not isinstance(value, bool)
    ]
    return bool(matches) and matches.count(False) >= matches.count(True)


def _iter_texts(turns: Sequence[Turn]) -> Iterator[str]:
    for turn in turns:
        if isinstance(turn, UserTurn):
            yield turn.text
        elif isinstance(turn, ModelTurn):
            yield turn.reply.text
        else:
            yield from (result.text for result in turn.results)


def _extract_stems(text: str) -> set[str]:
    """Return the word stems of `text`. Zeros are stripped from numbers, so 0.04 matches "4%"."""
    words = _WORD.findall(text.casefold())
    return {word.strip("0") if word.isdecimal() else word[:_STEM_LENGTH] for word in words}
