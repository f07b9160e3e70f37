"""Finding the scripts that a request names and that the workspace does not have."""

import os
from itertools import islice
from pathlib import Path

from outlast.assistant.parsing.file_names import get_base_name
from outlast.core.notes import MISSING_SCRIPTS_NOTE
from outlast.core.toolset import Scope
from outlast.journal.codec import sanitize_value
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.files.safe_io import walk_directory
from outlast.tools.workspaces.record import get_workspace_record

_MAX_SCANNED_ENTRIES = 50_000


async def find_missing_scripts(names: list[str], scope: Scope) -> list[str]:
    """Return those of `names` that are not in the workspace.

    The result is journaled for the current step, since a replay does not have the same files.
    """
    note = scope.notes.get(MISSING_SCRIPTS_NOTE)
    if note and note["step"] == scope.step:
        return list(note["names"])
    if workspace := get_workspace_record(scope.notes):
        names = await run_in_thread(exclude_existing_files, names, workspace.root)
    await scope.note(MISSING_SCRIPTS_NOTE, sanitize_value({"step": scope.step, "names": names}))
    return names


def exclude_existing_files(names: list[str], root: Path) -> list[str]:
    """A request may omit a file's directory, so the same base name anywhere counts."""
    names = [name for name in names if not os.path.exists(root / name)]  # noqa: PTH110 (it never raises)
    if not names:
        return []
    entry_names = [entry.name for entry in islice(walk_directory(root), _MAX_SCANNED_ENTRIES)]
    if len(entry_names) == _MAX_SCANNED_ENTRIES:
        return []
    return [name for name in names if get_base_name(name) not in entry_names]
