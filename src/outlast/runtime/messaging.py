"""Messages with a caller's `message_id`, which a run accepts only once."""

from collections.abc import Iterator, Sequence

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.files import File
from outlast.core.messages import generate_id
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.journal import codec
from outlast.journal.base import Journal
from outlast.runtime.run_log import RunLog
from outlast.runtime.validation import validate_id

_MESSAGE_ID_PREFIX = "message("


def create_input_id(message_id: str | None) -> str:
    """Return the `input_id` of a message. The parentheses keep it distinct from derived ids."""
    if message_id is None:
        return generate_id(12)
    return f"{_MESSAGE_ID_PREFIX}{validate_id('message_id', message_id)})"


def get_message_id(event: e.InputEvent) -> str | None:
    """Return the `message_id` that the caller gave `event`, if any."""
    input_id = event.input_id
    is_message_id = input_id.startswith(_MESSAGE_ID_PREFIX) and input_id.endswith(")")
    return input_id[len(_MESSAGE_ID_PREFIX) : -1] if is_message_id else None


def find_message_seq(state: RunState, message_id: str) -> int | None:
    return state.inputs.seqs.get(create_input_id(message_id))


def build_message(
    text: str, files: Sequence[File], attachments: e.Attachments | None, message_id: str | None
) -> e.MessageSent:
    """Return the event for the content that `prepare_message` returned."""
    return e.MessageSent(text, files, attachments, input_id=create_input_id(message_id))


async def find_stored_message(log: RunLog, message: e.MessageSent) -> int | None:
    """Return the `seq` at which the run received the `message_id` of `message`, if it has.

    Raise UsageError if that message had other content. The log must have caught up.
    """
    message_id = get_message_id(message)
    if message_id is None or not (seq := log.state.inputs.seqs.get(message.input_id)):
        return None
    stored_text, stored_images = _get_content(await read_input(log.journal, log.id, seq))
    text, images = _get_content(message)
    if stored_text != text:
        difference = f"another text ('{truncate_to_line(stored_text, 60)}')"
    elif stored_images is not None and stored_images != images:
        difference = "other attachments"
    else:
        return seq
    raise UsageError(
        f"Run {log.id} already has message_id {message_id!r}, with {difference}. "
        "Give each new message a new message_id."
    )


async def read_input(journal: Journal, run_id: str, seq: int) -> e.Event:
    """Return the input at `seq`. The answer to a child run's question is in that run."""
    (event,) = await journal.read(run_id, seq - 1, limit=1)
    if not isinstance(event, e.ChildWoke):
        return event
    requests = (item for item in await journal.read(run_id) if type(item) is e.ApprovalRequested)
    child_ids = {
        pending.run_id
        for request in requests
        for pending in request.pending
        if request.call_id == event.call_id and pending.reason == "question"
    }
    answers = [
        item
        for child_id in child_ids
        for item in await journal.read(child_id)
        if isinstance(item, e.CallApproved) and item.input_id == event.input_id
    ]
    return answers[0]


def _get_content(event: e.Event) -> tuple[str, list[File] | None]:
    """Return the text of a message, and its images or None if the event cannot store any."""
    if isinstance(event, e.CallApproved):
        text, images = event.answer or "", None
    else:
        assert isinstance(event, e.RunStarted | e.MessageSent)
        text = event.prompt if isinstance(event, e.RunStarted) else event.text
        images = list(event.images)
    # A secret in the stored text may have been registered since.
    return codec.sanitize_value(text), images


def restore_deltas(events: Sequence[e.Event], until_seq: int, is_typed: bool) -> Iterator[e.Event]:
    """Yield `events`, with each reply up to `until_seq` as one delta too.

    A caller that repeats an input and prints deltas then prints the same text. A typed answer is
    not streamed.
    """
    for event in events:
        if isinstance(event, e.ModelReplied) and event.seq <= until_seq:
            reply = event.reply
            seq = event.seq - 1
            if reply.reasoning:
                yield e.ReasoningDelta(reply.reasoning, seq=seq, at=event.at)
            if reply.text and not event.is_withheld and (reply.tool_calls or not is_typed):
                yield e.TextDelta(reply.text, seq=seq, at=event.at)
        elif isinstance(event, e.RunFinished) and event.answer and event.seq <= until_seq:
            yield e.TextDelta(event.answer, seq=event.seq - 1, at=event.at)
        elif isinstance(event, e.TextDelta | e.ReasoningDelta) and event.seq < until_seq:
            continue
        yield event
