"""A handle's position among a run's inputs, which lets a script be executed again.

A script's input has an id derived from its content and from the inputs before it. If the journal
has that id, the input is a repeat: the cursor moves to it, nothing is written, and the handle shows
the run as it stood before the next input. A changed input has a new id, as do all that follow it.
"""

from bisect import bisect_right
from collections import Counter
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.decisions import Decision
from outlast.core.run_state import RunState
from outlast.journal import codec
from outlast.runtime.run_log import RunLog
lazy from outlast.runtime.messaging import get_message_id

_FIRST_INPUT_ID = "start"


def _derive_id(*parts: object) -> str:
    """Hash `parts` after redaction, or the id could be used to guess a secret in them."""
    text = ascii(codec.sanitize_value(msgspec.to_builtins(parts, enc_hook=repr)))
    return blake2b(text.encode(), digest_size=12).hexdigest()


def _get_content(event: e.InputEvent) -> e.InputEvent:
    """Return `event` without the fields that say when, and by whom, it was sent."""
    event = replace(event, seq=0, at=0.0, input_id="", previous_input_id="")
    stored = codec.round_trip_event(replace(event, by="") if isinstance(event, Decision) else event)
    return replace(stored, redacted=False)


class InputCursor:
    def __init__(self, position: int, is_script: bool) -> None:
        self.position = position
        """The `seq` of the handle's latest input."""
        self.attach_seq = 0
        """The run's `seq` when the handle attached to it, or 0 if the handle created it."""
        self.is_script = is_script
        """If False, every input is new, and only the position is tracked."""
        self.has_read = False
        """Whether the caller has read the run since its latest input."""
        self._input_id = self._message_id = _FIRST_INPUT_ID
        self._fork_counts: Counter[str] = Counter()

    def assign_input_ids[E: e.InputEvent](self, event: E) -> E:
        """Return `event` with the ids that it has as the script's next input."""
        if not self.is_script:
            return event
        previous_id = self._input_id
        if get_message_id(event) is not None or (
            isinstance(event, e.SignalSent) and event.input_id
        ):
            input_id = event.input_id
        elif isinstance(event, e.MessageSent):
            # Decisions are left out of the id: other processes may make some of them.
            input_id = _derive_id(self._message_id, event.text, event.images)
        elif isinstance(event, e.CancelRequested):
            input_id = _derive_id(self._message_id, event.type)
        else:
            input_id = _derive_id(previous_id, event)
        # A script that decides without reading the run has no `waiting` result to be shown again.
        is_linked = self.has_read or isinstance(event, e.MessageSent)
        linked_id = previous_id if is_linked else ""
        return replace(event, input_id=input_id, previous_input_id=linked_id)

    def identify_fork(self, *arguments: object) -> str:
        """Return the `input_id` of the script's next fork with these arguments."""
        key = _derive_id(self._message_id, *arguments)
        self._fork_counts[key] += 1
        return _derive_id(key, self._fork_counts[key])

    def advance(self, event: e.InputEvent, seq: int) -> None:
        """Move past the input `event`, which took effect at `seq`."""
        self.position = max(self.position, seq)
        self.has_read = False
        if self.is_script:
            self._input_id = event.input_id
            if isinstance(event, e.MessageSent):
                self._message_id = event.input_id

    def has_successor(self, state: RunState) -> bool:
        """Return True if an earlier execution of the script sent a further input from here."""
        return self.is_script and self._input_id in state.inputs.successors

    def find_checkpoint(self, state: RunState) -> RunState | None:
        """Return the state that the handle shows in place of the current `state`, if any."""
        turn_end = state.inputs.find_turn_end(self.position)
        # A turn that began after the handle attached is shown live, not as a checkpoint.
        candidates = [turn_end] if turn_end and turn_end.input_seq <= self.attach_seq else []
        successor = state.inputs.successors.get(self._input_id) if self.is_script else None
        if successor and successor.input_seq > self.position:
            candidates.append(successor)
        return min(candidates, key=lambda item: item.input_seq).state if candidates else None

    async def find_repeat(self, log: RunLog, event: e.InputEvent) -> int | None:
        """Return the position after `event` if the run has had this input, or else None."""
        if not self.is_script:
            return None
        inputs = log.state.inputs
        seq = inputs.seqs.get(event.input_id)
        if isinstance(event, e.CancelRequested):
            if seq is None:  # it wrote nothing if the run had ended, but the next input names it
                return self.position if event.input_id in inputs.successors else None
            return seq if self.position < seq <= self.attach_seq else None
        if seq is not None or self.position >= self.attach_seq:
            return seq
        if isinstance(event, e.MessageSent):
            return await self._find_legacy_message(log, event)
        if isinstance(event, Decision) and await self._has_equal_decision(log, event):
            return self.position
        return None

    async def _find_legacy_message(self, log: RunLog, message: e.MessageSent) -> int | None:
        seqs = log.state.inputs.legacy_message_seqs
        index = bisect_right(seqs, self.position)
        if index == len(seqs):
            return None
        (stored,) = await log.journal.read(log.id, seqs[index] - 1, limit=1)
        assert isinstance(stored, e.MessageSent)
        return stored.seq if _get_content(stored) == _get_content(message) else None

    async def _has_equal_decision(self, log: RunLog, decision: Decision) -> bool:
        """Return True if someone else made this decision before the handle attached.

        The script was shown the call as pending, so an error would stop every later execution.
        """
        if any(pending.call_id == decision.call_id for pending in log.state.pending):
            return False
        events = await log.journal.read(log.id, 0, limit=self.attach_seq)
        owner_ids = {
            pending.run_id
            for event in events
            if isinstance(event, e.ApprovalRequested)
            for pending in event.pending
            if pending.call_id == decision.call_id
        }
        for child_id in owner_ids - {log.id}:
            events += await log.journal.read(child_id)
        return any(
            isinstance(event, Decision)
            and event.call_id == decision.call_id
            and _get_content(event) == _get_content(decision)
            for event in events
        )
