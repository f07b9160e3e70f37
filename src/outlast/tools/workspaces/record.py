"""The journal's record of a run's workspace. No other module reads or writes its note."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from outlast.core.toolset import Scope

_NOTE_KEY = "workspace"


class WorkspaceRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    run: str
    """The id of the run that owns it. A fork that has not started has its source's record."""
    unmade: bool = False
    """True until a tool first needs the directory."""
    filled: bool = False
    """Whether it had files when it was last opened."""
    unconfined: bool = False
    share: list[str] = []
    """The paths shared with it, for the command line, which creates the assistant again."""
    is_fixed: bool = False
    """Whether it is a `workspace(path)`, which many runs use, or a fork's copy of one."""

    @property
    def root(self) -> Path:
        return Path(self.path)


def get_workspace_record(notes: Mapping[str, Any]) -> WorkspaceRecord | None:
    """Return the record in the `notes` of a run's state or internal scope, if it has one."""
    note = notes.get(_NOTE_KEY)
    return msgspec.convert(note, WorkspaceRecord) if note else None


async def save_workspace_record(scope: Scope, record: WorkspaceRecord) -> None:
    await scope.note(_NOTE_KEY, msgspec.to_builtins(record))
