"""The journal's record of the files attached to a run's messages."""

import re
from collections.abc import Iterable, Mapping, Sequence

from outlast.core import events as e
from outlast.core.messages import UserTurn

ATTACHMENTS_DIRECTORY = "attached"
"""The directory in a run's directory that stores the attachments."""
DELIVERED_NOTE = "attached"
"""The key of the note that maps a workspace's path to the names already copied into it."""

_LISTING = re.compile(r"\[Attached, in the workspace: (.*)\]")
_QUOTATION_SEPARATOR = re.compile(r"(?<=\n</file>)\n\n(?=<file[ >])")


def append_attachment_names(text: str, names: list[str]) -> tuple[str, e.Attachments]:
    """Return `text` with a last line that lists the workspace files `names`, and their record."""
    text_with_names = f"{text}\n\n{_format_listing(names)}".lstrip()
    return text_with_names, e.Attachments(names, text.lstrip())


def _format_listing(names: list[str]) -> str:
    return f"[Attached, in the workspace: {', '.join(names)}]"


def create_user_turn(event: e.RunStarted | e.MessageSent) -> UserTurn:
    text = _get_text(event)
    attachments = event.attachments
    if not attachments or attachments.is_inline:
        return UserTurn(text, event.images)
    return UserTurn(
        text, event.images, paths=attachments.names, text_without_paths=attachments.user_text
    )


def find_retained_attachments(text: str, events: Sequence[e.Event]) -> e.Attachments | None:
    """Return the attachments of a fork's message `text`, given the `events` of its source.

    An edited message keeps a file by repeating its name in a listing, or its quotation.
    """
    names: list[str] = []
    user_text = text
    is_inline = False
    for event in events:
        if isinstance(event, e.RunStarted | e.MessageSent) and (files := event.attachments):
            appended_text = _get_text(event).removeprefix(files.user_text).lstrip()
            retained_names, suffix = _select_retained(text, files, appended_text)
            if retained_names:
                names += retained_names
                is_inline = files.is_inline
                if text.endswith(suffix):
                    user_text = min(
                        user_text, text.removesuffix(suffix).removesuffix("\n\n"), key=len
                    )
    return e.Attachments([*dict.fromkeys(names)], user_text, is_inline) if names else None


def _select_retained(text: str, files: e.Attachments, appended_text: str) -> tuple[list[str], str]:
    """Return the names of the `files` that `text` retains, and `appended_text` for only those."""
    if appended_text in text:
        return files.names, appended_text
    if not files.is_inline:
        listed_names = {name for names in _LISTING.findall(text) for name in names.split(", ")}
        names = [name for name in files.names if name in listed_names]
        return names, _format_listing(names)
    quotations = _QUOTATION_SEPARATOR.split(appended_text)
    if len(quotations) != len(files.names):  # a file contains the separator
        return [], ""
    indexes = [index for index, quotation in enumerate(quotations) if quotation in text]
    return [files.names[i] for i in indexes], "\n\n".join(quotations[i] for i in indexes)


def _get_text(event: e.RunStarted | e.MessageSent) -> str:
    return event.prompt if isinstance(event, e.RunStarted) else event.text


def get_delivered_names(notes: Mapping[str, Mapping[str, list[str]]]) -> list[str]:
    """Return the attachments that were copied into the run's workspace, or its source's."""
    return [name for names in notes.get(DELIVERED_NOTE, {}).values() for name in names]


def find_attachment_names(events: Iterable[e.Event]) -> set[str]:
    """Return the names of the attachments that `events` refer to."""
    names: set[str] = set()
    for event in events:
        match event:
            case e.RunStarted() | e.MessageSent() if event.attachments:
                names.update(event.attachments.names)
            case e.Noted(key=key, value=dict(value)) if key == DELIVERED_NOTE:
                names.update(get_delivered_names({key: value}))
    return names
