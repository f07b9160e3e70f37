"""The JSON Lines protocol between Outlast and the supervisor process."""

import os
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from outlast.tools.workspaces.access_rules import Access

MAX_LOG_BYTES = 32 << 20

_BOOTSTRAP_CODE = (
    f"import sys; sys.path += sys.argv[1:]; import {__package__}.supervisor as k; k.main()"
)


class LaunchConfig(Struct):
    """The first message that the supervisor receives."""

    root: str
    temporary: str
    rules: dict[str, Access] | None = None
    """None runs commands unconfined."""
    allow_hosts: str = ""
    write_log: str = os.devnull
    """The file in which the sandbox's broker logs the changes that commands make."""


class StartCommand(Struct, tag=True):
    id: int
    argv: list[str]
    timeout: float
    input: str = ""
    background: bool = False


class StopCommand(Struct, tag=True):
    id: int


class CommandOutput(Struct, tag=True):
    id: int
    text: str


class CommandReport(Struct, tag=True):
    id: int
    output: str
    exit_code: int | None = None
    """None while it runs on in the background, or if it was stopped."""
    stopped: bool = False
    pid: int = 0
    ports: list[int] = []
    log: str = ""
    is_log_saved: bool = False
    """Set by the client, once it has copied the log out of the temporary directory."""


def encode_line(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def get_supervisor_argv() -> list[str]:
    """Return the supervisor's argv.

    It uses `-I`, or a workspace file could shadow a module and be executed outside the sandbox.
    """
    import_paths = {str(Path(sys.modules[n].__path__[0]).parent) for n in ("outlast", "msgspec")}
    return [sys.executable, "-I", "-c", _BOOTSTRAP_CODE, *import_paths]
