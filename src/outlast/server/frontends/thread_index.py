"""The messages, replies and waits in a thread's run, by the ids that a front end has for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast.core import events as e
from outlast.runtime.messaging import get_message_id
from outlast.server.frontends.turn_request import get_message_key


@dataclass(frozen=True, slots=True)
class StoredMessage:
    message_id: str
    key: str
    event: e.InputEvent
    step: int
    """The number of model replies before it."""


@dataclass(frozen=True, slots=True)
class Wait:
    """One request for a decision."""

    id: str
    """The call's id. A call in doubt gets another, so a repeated approval cannot run it again."""
    pending: e.Pending
    reply_seq: int
    """The `seq` of the reply that led to it, or of the message if no reply has followed that."""


@dataclass(slots=True)
class ThreadIndex:
    messages: list[StoredMessage] = field(default_factory=list)
    """The messages that front ends sent."""
    waits: dict[str, Wait] = field(default_factory=dict)
    """By call id, the call's latest wait."""
    reply_seqs: dict[str, int] = field(default_factory=dict)
    """By the id of each call and wait, as `Wait.reply_seq`."""
    fork_seq: int = 0
    """The events before this `seq` were copied from the previous branch."""

    @classmethod
    def from_events(cls, events: Sequence[e.Event]) -> ThreadIndex:
        index = cls()
        step = last_seq = 0
        for event in events:
            match event:
                case e.ModelReplied():
                    step += 1
                    last_seq = event.seq
                    for call in event.reply.tool_calls:
                        index.reply_seqs[call.call_id] = event.seq
                case e.ApprovalRequested(repeated=False):
                    index._add_waits(event, index.reply_seqs.get(event.call_id, last_seq))
                case e.RunForked():
                    index.fork_seq = event.seq
                case e.InputEvent():
                    index._add_input(event, step)
                    if isinstance(event, e.RunStarted | e.MessageSent):
                        last_seq = event.seq
        return index

    def _add_input(self, event: e.InputEvent, step: int) -> None:
        message_id = get_message_id(event) or ""
        if key := get_message_key(message_id):
            self.messages.append(StoredMessage(message_id, key, event, step))

    def _add_waits(self, event: e.ApprovalRequested, reply_seq: int) -> None:
        for pending in event.pending:
            is_in_doubt = pending.reason == "in_doubt"
            wait_id = f"{pending.call_id}-{event.seq}" if is_in_doubt else pending.call_id
            self.waits[pending.call_id] = Wait(wait_id, pending, reply_seq)
            self.reply_seqs[wait_id] = self.reply_seqs[pending.call_id] = reply_seq
