"""The messages of many runs at once, for searching and listing chats."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from outlast.core import events as e
from outlast.core.run_info import MAX_PROMPT_PREVIEW_LENGTH
from outlast.journal import codec
from outlast.journal.base import Journal

_TEXT_EVENTS = (
    e.RunStarted, e.MessageSent, e.ModelReplied, e.RunFinished, e.CallApproved, e.CallDenied
)  # fmt: skip


class ForkInfo(Struct, frozen=True):
    """Where a run was forked, and the start of the first message that it then received."""

    source: str
    step: int
    message: str = ""


class ChatTexts(NamedTuple):
    """The texts that a run's chat shows, without tool calls and their results."""

    messages: list[str]
    imported_messages: list[str]
    """Those of `history=`, which an application's users can't see."""


async def read_chat_texts(journal: Journal, run_ids: Sequence[str]) -> dict[str, ChatTexts]:
    events_by_run = await _read_events(journal, run_ids, _TEXT_EVENTS)
    return {run_id: _collect_texts(events_by_run[run_id]) for run_id in run_ids}


async def read_fork_infos(journal: Journal, run_ids: Sequence[str]) -> dict[str, ForkInfo | None]:
    """Return by run id its latest fork point, or None if it is not a fork."""
    forks: dict[str, ForkInfo | None] = dict.fromkeys(run_ids)
    events_by_run = await _read_events(journal, run_ids, (e.RunForked, e.MessageSent))
    for run_id, events in events_by_run.items():
        for event in events:
            if isinstance(event, e.RunForked):
                forks[run_id] = ForkInfo(event.source, event.step)
            elif (fork := forks[run_id]) and not fork.message:
                message = _get_text(event)[:MAX_PROMPT_PREVIEW_LENGTH]
                forks[run_id] = ForkInfo(fork.source, fork.step, message)
    return forks


async def _read_events(
    journal: Journal, run_ids: Sequence[str], event_classes: Iterable[type[e.Event]]
) -> defaultdict[str, list[e.Event]]:
    types = [str(event_class.__struct_config__.tag) for event_class in event_classes]
    events_by_run = defaultdict(list)
    for run_id, body in await journal.read_events_of_types(run_ids, types):
        # A damaged event is reported when its run is opened, and must not hide the other runs.
        with suppress(TypeError, ValueError):
            events_by_run[run_id].append(codec.decode(body))
    return events_by_run


def _collect_texts(events: Sequence[e.Event]) -> ChatTexts:
    history = events[0].history if events and isinstance(events[0], e.RunStarted) else []
    imported_texts = [message.text for message in history if message.role in ("user", "assistant")]
    return ChatTexts(list(map(_get_text, events)), imported_texts)


def _get_text(event: e.Event) -> str:
    match event:
        case e.ModelReplied(is_withheld=False):
            return event.reply.text
        case e.RunStarted():
            return event.prompt
        case e.MessageSent():
            return event.text
        case e.RunFinished() | e.CallApproved():
            return event.answer or ""
        case e.CallDenied():
            return event.reason
    return ""
