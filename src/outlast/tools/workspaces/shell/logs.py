"""The complete output of long commands, which is stored with the run and outlives the shell."""

import sys
from contextlib import suppress
from pathlib import Path

from outlast.core.errors import ToolError
from outlast.system.redaction import redact_partial_text
from outlast.tools.workspaces.files.safe_io import open_regular_file
from outlast.tools.workspaces.shell.protocol import MAX_LOG_BYTES

LOGS_DIRECTORY = "logs"
"""The subdirectory of a root run's directory that has the logs."""
LOGS_VARIABLE = "OUTLAST_LOGS"
LOGS_ALIAS = f"$env:{LOGS_VARIABLE}" if sys.platform == "win32" else f"${LOGS_VARIABLE}"
"""How results name that directory. Its path is private, and a fork's copy has another."""


def get_log_name(call_id: str) -> str:
    return f"{call_id}.log"


def save_log(source: Path, destination: Path) -> bool:
    """Copy `source` without secrets, and return True if that succeeded.

    Commands can write to the directory of `source`, so it must be a real path to a regular file.
    """
    with suppress(OSError, ToolError):
        if source.resolve() == source:
            with open_regular_file(source) as file:
                text = file.read(MAX_LOG_BYTES).decode(errors="surrogateescape")
            destination.parent.mkdir(exist_ok=True)
            destination.write_bytes(redact_partial_text(text).encode(errors="surrogateescape"))
            return True
    return False
