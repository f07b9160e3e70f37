"""The index of a run's inputs, by which a repeated input is recognized and answered."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from outlast.core import events as e
lazy from outlast.core.run_state import RunState

_TURN_END_STATUSES = ("completed", "stopped", "cancelled")
"""A message to a run with any other status joins the turn that has no answer yet."""
_DECISION_CLASSES = (e.CallApproved, e.CallDenied, e.ChildWoke)

type Snapshot = partial[RunState]
"""Builds a past state. A long conversation has one for each turn, and few are ever read."""


class Checkpoint(Struct, frozen=True):
    """The state of an idle run before the input at `input_seq` continued it."""

    input_seq: int
    snapshot: Snapshot

    @property
    def state(self) -> RunState:
        return self.snapshot()


@dataclass(slots=True)
class InputIndex:
    seqs: dict[str, int] = field(default_factory=dict)
    """The `seq` of the first event with each `input_id`."""
    successors: dict[str, Checkpoint | None] = field(default_factory=dict)
    """By `previous_input_id`. The value is None if the next input came while the run was active."""
    turn_ends: list[Checkpoint] = field(default_factory=list)
    legacy_message_seqs: list[int] = field(default_factory=list)
    """Format 1 stores messages with no `input_id`."""
    last_decision: e.InputEvent | None = None
    """The latest decision with an `input_id`, on a call of this run or of a sub-agent."""

    def add_input(
        self, event: e.InputEvent, status: e.Status, get_snapshot: Callable[[], Snapshot]
    ) -> None:
        """Index `event`. `status` and `get_snapshot` describe the run before it."""
        is_message = isinstance(event, e.MessageSent)
        if event.input_id:
            self.seqs.setdefault(event.input_id, event.seq)
            if type(event) in _DECISION_CLASSES:
                self.last_decision = event
        elif is_message:
            self.legacy_message_seqs.append(event.seq)
        ends_turn = is_message and status in _TURN_END_STATUSES
        previous_id = event.previous_input_id
        checkpoint = None
        if ends_turn or (previous_id and status not in ("queued", "running")):
            checkpoint = Checkpoint(event.seq, get_snapshot())
            if ends_turn:
                self.turn_ends.append(checkpoint)
        if previous_id:
            self.successors.setdefault(previous_id, checkpoint)

    def find_turn_end(self, after_seq: int) -> Checkpoint | None:
        """Return the end of the turn that `after_seq` is in, if another turn has followed it."""
        index = bisect_right(self.turn_ends, after_seq, key=lambda item: item.input_seq)
        return self.turn_ends[index] if index < len(self.turn_ends) else None
