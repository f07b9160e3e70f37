"""The stored form of a request that middleware has rewritten.

A rewrite refers to ranges of the history and of the previous rewritten request, and stores only the
other turns. A middleware that changes every turn of every request then stores each turn once.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from outlast.core.events import RequestRewrite, TurnRange
from outlast.core.messages import Json, ModelTurn, Request, ResultsTurn, Turn, UserTurn

_TURN_CLASSES: Mapping[str, type[Turn]] = {
    "user": UserTurn,
    "model": ModelTurn,
    "results": ResultsTurn,
}
_TURN_KINDS = {turn_class: kind for kind, turn_class in _TURN_CLASSES.items()}
_UNENCODED_FIELDS = "turns", "guide"  # A guide is a function, which no provider is sent.


class RewrittenRequest(NamedTuple):
    turns: Sequence[Turn] = ()
    fields: Json = {}  # noqa: RUF012
    """The other fields of the `Request` that differ from those of the original."""


def encode_rewrite(
    original: Request, sent: Request, previous: RewrittenRequest | None
) -> RequestRewrite | None:
    """Return the changes from `original` to `sent`, or None if there are none."""
    previous = previous or RewrittenRequest()
    changed_fields = {
        name: getattr(sent, name)
        for name in Request.__struct_fields__
        if name not in _UNENCODED_FIELDS and getattr(sent, name) != getattr(original, name)
    }
    if not changed_fields and list(sent.turns) == list(original.turns):
        return None
    fields = msgspec.json.decode(msgspec.json.encode(changed_fields))
    turns = list(_encode_turns(sent.turns, original.turns, previous.turns))
    return RequestRewrite(turns, None if fields == previous.fields else fields)


def decode_rewrite(
    rewrite: RequestRewrite, history: Sequence[Turn], previous: RewrittenRequest | None
) -> RewrittenRequest:
    previous = previous or RewrittenRequest()
    turns: list[Turn] = []
    for item in rewrite.turns:
        if isinstance(item, TurnRange):
            turns += (history if item.source == "history" else previous.turns)[
                item.start : item.end
            ]
        else:
            turns.append(msgspec.convert(item, _TURN_CLASSES[item["kind"]]))
    return RewrittenRequest(turns, previous.fields if rewrite.fields is None else rewrite.fields)


def apply_rewrite(original: Request, rewritten: RewrittenRequest) -> Request:
    fields = {
        field.name: msgspec.convert(rewritten.fields[field.name], field.type)
        for field in msgspec.structs.fields(Request)
        if field.name in rewritten.fields
    }
    return replace(original, turns=rewritten.turns, **fields)


class _TurnSource:
    """A sequence of turns in which ranges are looked up by content."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._digests = list(map(_get_digest, turns))
        self._first_indexes = {
            digest: index for index, digest in reversed(list(enumerate(self._digests)))
        }
        self._next_index = 0

    def find_range(self, digests: Sequence[bytes], offset: int) -> range:
        """Return a range that matches the start of `digests[offset:]`. It may be empty."""
        start = self._next_index
        if self._digests[start : start + 1] != [digests[offset]]:
            start = self._first_indexes.get(digests[offset], len(self._digests))
        max_length = min(len(self._digests) - start, len(digests) - offset)
        length = 0
        while length < max_length and self._digests[start + length] == digests[offset + length]:
            length += 1
        if length:
            self._next_index = start + length
        return range(start, start + length)


def _encode_turns(
    turns: Sequence[Turn], history: Sequence[Turn], previous_turns: Sequence[Turn]
) -> Iterator[TurnRange | Json]:
    digests = list(map(_get_digest, turns))
    history_source = _TurnSource(history)
    previous_source = _TurnSource(previous_turns)
    index = 0
    while index < len(turns):
        in_history = history_source.find_range(digests, index)
        in_previous = previous_source.find_range(digests, index)
        if len(in_previous) > len(in_history):
            yield TurnRange("previous", in_previous.start, in_previous.stop)
        elif in_history:
            yield TurnRange("history", in_history.start, in_history.stop)
        else:
            yield msgspec.json.decode(_serialize_turn(turns[index])) | {
                "kind": _TURN_KINDS[type(turns[index])]
            }
        index += max(len(in_history), len(in_previous), 1)


def _serialize_turn(turn: Turn) -> bytes:
    return msgspec.json.encode(replace(turn, rendered={}))


def _get_digest(turn: Turn) -> bytes:
    if "digest" not in turn.rendered:
        turn.rendered["digest"] = hashlib.sha256(_serialize_turn(turn)).digest()
    return bytes(turn.rendered["digest"])
