"""Selection of the events that a fork copies from its source run."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.attachments import DELIVERED_NOTE, find_retained_attachments
from outlast.core.errors import UsageError
from outlast.core.files import File


def build_fork_events(
    source: str, events: Sequence[e.Event], step: int, message: str | None, images: Sequence[File]
) -> list[e.Event]:
    """Return the initial events of a fork of the run `source` after `step`.

    `message` replaces the next message, which at step 0 is the prompt.
    """
    end_index = _find_step_end(source, events, step)
    start_event, *copied_events = events[:end_index]
    assert isinstance(start_event, e.RunStarted)
    start_event = replace(start_event, parent=None, depth=0)
    fork_event = e.RunForked(source, step)
    attachments = find_retained_attachments(message, events) if message else None
    if not step:
        setup_events = [
            item for item in copied_events if isinstance(item, e.AgentSet | e.Noted | e.Overridden)
        ]
        if message:
            start_event = replace(
                start_event, prompt=message, images=images, attachments=attachments
            )
            setup_events = [item for item in setup_events if not isinstance(item, e.Noted)]
            setup_events += (
                item for item in _take_until_attachments(copied_events) if isinstance(item, e.Noted)
            )
        return [start_event, *setup_events, fork_event]
    trailing_events = list(
        takewhile(lambda item: not isinstance(item, e.ModelReplied), events[end_index:])
    )
    if message and any(isinstance(event, e.MessageSent) for event in trailing_events):
        # The replaced message came after these undos and edits to the workspace.
        trailing_events = _take_until_attachments(trailing_events)
    else:
        turn_end = takewhile(
            lambda item: not isinstance(item, e.MessageSent | e.RunResumed), trailing_events
        )
        trailing_events = [event for event in turn_end if _is_note_of_step(event, step)]
    notes = [event for event in trailing_events if isinstance(event, e.Noted)]
    system_messages = [
        item for item in trailing_events if isinstance(item, e.Nudged) and item.cause == "aside"
    ]
    messages = []
    if message:
        copied_events += _find_answer_release(events[end_index:])
        messages = [e.MessageSent(message, images, attachments)]
    return [start_event, *copied_events, *notes, fork_event, *system_messages, *messages]


def _find_answer_release(later_events: Sequence[e.Event]) -> list[e.Event]:
    """Return the verdicts on a step's withheld answer and the event that released it, if any.

    Guardrails do not execute again for an answer that a fork's message follows.
    """
    verdicts: list[e.Event] = []
    for event in later_events:
        match event:
            case e.Checked(subject="answer"):
                verdicts.append(event)
            case e.RunFinished() if event.answer:
                return [*verdicts, event]
            case e.ModelReplied() | e.MessageSent():
                break
    return []


def _take_until_attachments(events: Sequence[e.Event]) -> list[e.Event]:
    """Return the events before the replaced message's attachments reached the workspace."""
    return list(
        takewhile(
            lambda event: not (isinstance(event, e.Noted) and event.key == DELIVERED_NOTE), events
        )
    )


def _is_note_of_step(event: e.Event, step: int) -> bool:
    """Return True if `event` is a note that a toolset marked with `step`.

    A toolset closes after a turn's last step has ended, so its notes follow that step's events.
    """
    value = event.value if isinstance(event, e.Noted) else None
    return isinstance(value, dict) and value.get("step") == step


def _find_step_end(source: str, events: Sequence[e.Event], step: int) -> int:
    """Return the index after the last event of `step`, including its results and handoff."""
    reply_indexes = [
        index for index, event in enumerate(events) if isinstance(event, e.ModelReplied)
    ]
    if not (isinstance(step, int) and 0 <= step <= len(reply_indexes)):
        raise UsageError.from_template(
            t"Run {source:run} has no step {step!r}. Fork it at 0 to {len(reply_indexes)}."
        )
    if step == 0:
        return reply_indexes[0] if reply_indexes else len(events)
    start_index = reply_indexes[step - 1]
    unfinished_count = 0
    for index in range(start_index, len(events)):
        event = events[index]
        match event:
            case e.ModelReplied():
                unfinished_count = len(event.reply.tool_calls)
            case e.ToolFinished():
                unfinished_count -= 1
        if not unfinished_count:
            has_handoff = any(isinstance(event, e.HandedOff) for event in events[index : index + 2])
            return index + 2 if has_handoff else index + 1
    raise UsageError.from_template(
        t"Step {step} of run {source:run} has calls without results. "
        t"Let it finish, or fork at step {step - 1}."
    )
