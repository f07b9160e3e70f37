"""Which of a workspace's files the server may send, and reading them without following symlinks."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

import msgspec
from starlette.exceptions import HTTPException

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage, sanitize_for_terminal
from outlast.server.caller import require_operator
from outlast.server.service import Service
from outlast.system.settings import get_projects_directory
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.credential_files import is_credential_file
from outlast.tools.workspaces.files.safe_io import (
    is_unlisted_directory,
    open_regular_file,
    walk_directory,
)
from outlast.tools.workspaces.protection import REPOSITORY_NAMES
from outlast.tools.workspaces.record import WorkspaceRecord, get_workspace_record

MAX_ZIP_BYTES = 2 << 30

_MAX_COMMENT_BYTES = 60_000  # the zip format allows 65,535

OmissionReason = Literal[
    "symlink", "repository", "packages or cache", "credentials", "special file", "unreadable"
]


class OmittedPath(msgspec.Struct):
    path: str
    reason: OmissionReason


@dataclass(slots=True)
class WorkspaceScan:
    """A workspace's content, by relative POSIX path."""

    files: dict[str, os.stat_result] = field(default_factory=dict)
    directories: list[str] = field(default_factory=list)
    omitted: list[OmittedPath] = field(default_factory=list)
    is_truncated: bool = False


async def get_own_workspace(service: Service, run_id: str) -> WorkspaceRecord | None:
    """Return the record of the workspace that the run has created, if the caller may read it."""
    state = await (await service.get_run(run_id)).state()
    record = get_workspace_record(state.notes)
    if record and not _is_private(record):
        require_operator(service.caller, "Access to a shared workspace")
    # A fork that has not started yet still has its source's note.
    return record if record and record.run == run_id and not record.unmade else None


async def get_workspace_root(service: Service, run_id: str) -> Path | None:
    record = await get_own_workspace(service, run_id)
    return record.root if record and record.root.is_dir() else None


def _is_private(record: WorkspaceRecord) -> bool:
    """Return False if all runs of the agent share the directory, or a fork has copied that one."""
    is_in_projects_directory = record.root.parent.resolve() == get_projects_directory().resolve()
    return is_in_projects_directory and not record.is_fixed


def _is_repository_path(path: Path) -> bool:
    return any(part.lower() in REPOSITORY_NAMES for part in path.parts)


def scan_workspace(root: Path, max_file_count: int | None = None) -> WorkspaceScan:
    scan = WorkspaceScan()
    for entry in walk_directory(root):
        path = Path(entry.path).relative_to(root)
        if _is_repository_path(path.parent):
            continue
        with suppress(OSError):  # a command may remove it meanwhile
            if reason := _find_omission_reason(entry):
                scan.omitted.append(OmittedPath(sanitize_for_storage(path.as_posix()), reason))
            elif entry.is_dir():
                scan.directories.append(path.as_posix())
            elif len(scan.files) == max_file_count:
                scan.is_truncated = True
                break
            else:
                scan.files[path.as_posix()] = entry.stat(follow_symlinks=False)
    return scan


def _find_omission_reason(entry: os.DirEntry[str]) -> OmissionReason | None:
    if entry.is_symlink():
        return "symlink"
    if entry.name.lower() in REPOSITORY_NAMES:
        return "repository"
    if not os.access(entry, os.R_OK):
        return "unreadable"
    if entry.is_dir():
        return "packages or cache" if is_unlisted_directory(entry) else None
    if not entry.is_file():
        return "special file"
    return "credentials" if is_credential_file(Path(entry.path)) else None


async def open_file_stream(root: Path, name: str) -> Iterator[bytes] | None:
    """Return the chunks of the file `name` in `root`, or None if it is absent or not servable."""
    with suppress(OSError, ToolError, ValueError):
        chunks = _stream_file(root, name)
        await run_in_thread(next, chunks)
        return chunks
    return None


def _stream_file(root: Path, name: str) -> Iterator[bytes]:
    """Yield an empty chunk once the file is open, and then its contents."""
    path = root / name
    is_inside_root = path.is_relative_to(root) and os.path.realpath(path) == str(path)
    if (
        not is_inside_root
        or _is_repository_path(path.relative_to(root))
        or is_credential_file(path)
    ):
        raise FileNotFoundError(name)
    with open_regular_file(path) as file:
        yield b""
        yield from read_chunks(file)


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 18):
            yield chunk


def create_zip(root: Path) -> IO[bytes]:
    scan = scan_workspace(root)
    if sum(stat.st_size for stat in scan.files.values()) > MAX_ZIP_BYTES:
        raise HTTPException(
            413, f"The files exceed {MAX_ZIP_BYTES >> 30} GB. Download them singly."
        )
    parents = {path.rpartition("/")[0] for path in (*scan.files, *scan.directories)}
    temporary_file = tempfile.TemporaryFile()  # noqa: SIM115 (the response closes it)
    with zipfile.ZipFile(temporary_file, "w") as archive:
        for name in sorted(set(scan.directories) - parents):
            archive.mkdir(sanitize_for_storage(name), 0o755)
        for name in scan.files:
            with suppress(FileNotFoundError, ToolError), open_regular_file(root / name) as source:
                entry = zipfile.ZipInfo.from_file(
                    root / name, sanitize_for_storage(name), strict_timestamps=False
                )
                entry.compress_type = zipfile.ZIP_DEFLATED
                with archive.open(entry, "w") as destination:
                    shutil.copyfileobj(source, destination)
        archive.comment = _format_omissions(scan.omitted)
    temporary_file.seek(0)
    return temporary_file


def _format_omissions(omitted: list[OmittedPath]) -> bytes:
    """Return the zip's comment, which `unzip` prints to a terminal."""
    if not omitted:
        return b""
    lines = [f"Omitted ({len(omitted)}):", *(f"{item.path} ({item.reason})" for item in omitted)]
    comment = sanitize_for_terminal("\n".join(lines)).encode()
    if len(comment) > _MAX_COMMENT_BYTES:
        return comment[:_MAX_COMMENT_BYTES].rpartition(b"\n")[0] + b"\n..."
    return comment
