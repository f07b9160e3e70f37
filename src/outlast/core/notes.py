"""The keys of a run's notes, which separate those of user code from Outlast's own."""

from collections.abc import Iterator, Mapping
from typing import Any

INTERNAL_KEYS = frozenset(
    {
        "attached",
        "background",
        "completion",
        "host",
        "own credential files",
        "own files",
        "snapshot",
        "trace",
        "work",
        "workspace",
    }
)
"""Never add to these, since users may have stored the key. Give a new one `INTERNAL_PREFIX`."""
INTERNAL_PREFIX = "outlast:"
INTERACTIVE_NOTE = "outlast:interactive"
"""Marks a run in which someone can answer the assistant's questions."""
MISSING_SCRIPTS_NOTE = "outlast:missing scripts"
"""Records which of the scripts in a request the assistant's workspace lacked at an answer."""

_ESCAPE_PREFIX = "user:"


def is_internal_key(stored_key: str) -> bool:
    return stored_key in INTERNAL_KEYS or stored_key.startswith(INTERNAL_PREFIX)


def escape_user_key(key: str) -> str:
    """Return the key that stores the note that user code calls `key`."""
    is_reserved = is_internal_key(key) or key.startswith(_ESCAPE_PREFIX)
    return _ESCAPE_PREFIX + key if is_reserved else key


class UserNotes(Mapping[str, Any]):
    """A live view of the notes of user code, under the keys that it gave them."""

    def __init__(self, stored_notes: Mapping[str, Any]) -> None:
        self._stored_notes = stored_notes

    def __getitem__(self, key: str) -> Any:
        return self._stored_notes[escape_user_key(key)]

    def __iter__(self) -> Iterator[str]:
        keys = (key for key in self._stored_notes if not is_internal_key(key))
        return (key.removeprefix(_ESCAPE_PREFIX) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
