"""Blocking file I/O that is safe against concurrent changes by a running command."""

import os
import shutil
import stat
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from outlast.core.errors import ToolError
from outlast.core.messages import generate_id
from outlast.system.files import write_atomically

UNLISTED_DIRECTORIES = frozenset(
    {".git", ".hg", "node_modules", "__pycache__", ".tox", "site-packages"}
    | {".mypy_cache", ".ruff_cache", ".pytest_cache"}
)


def walk_directory(top: Path, *, enter_environments: bool = False) -> Iterator[os.DirEntry[str]]:
    """Yield entries breadth-first, without entering symlinks, caches or virtual environments."""
    directories = deque([str(top)])
    while directories:
        with suppress(OSError), os.scandir(directories.popleft()) as scan:
            for entry in sorted(scan, key=lambda entry: entry.name):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not is_unlisted_directory(
                    entry, enter_environments
                ):
                    directories.append(entry.path)


def is_unlisted_directory(entry: os.DirEntry[str], enter_environments: bool = False) -> bool:
    return entry.name in UNLISTED_DIRECTORIES or (
        not enter_environments and os.path.lexists(f"{entry.path}/pyvenv.cfg")
    )


def _verify_descriptor_path(fd: int, path: Path) -> None:
    """Raise ToolError if `fd` is not `path`: a command may add a symlink after the access check."""
    if sys.platform == "linux" and os.readlink(f"/proc/self/fd/{fd}") != str(path):  # noqa: PTH115
        raise ToolError(f"{path} was moved while it was being opened. Try again.")


@contextmanager
def _pin_directory(directory: Path) -> Iterator[Path]:
    """Create `directory`, and yield a path that refers to it even if it is renamed or replaced."""
    if not directory.is_dir():
        with _pin_directory(directory.parent) as parent:
            (parent / directory.name).mkdir(exist_ok=True)
    if sys.platform != "linux":
        yield directory
        return
    fd = os.open(directory, os.O_PATH)
    try:
        _verify_descriptor_path(fd, directory)
        yield Path(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


@contextmanager
def open_regular_file(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file by its real path."""
    if not path.is_file():
        kind = "a folder" if stat.S_ISDIR(path.stat().st_mode) else "not a regular file"
        raise ToolError(f"{path.name} is {kind}. list_files shows what a folder holds.")
    with path.open("rb") as file:
        _verify_descriptor_path(file.fileno(), path)
        yield file


@contextmanager
def open_replacement_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` when the block succeeds."""
    with (
        _pin_directory(path.parent) as directory,
        write_atomically(directory / path.name, f".outlast-{generate_id()}") as file,
    ):
        yield file


def copy_into_directory(directory: Path, source: Path) -> None:
    """Copy `source` into `directory` atomically, unless an entry with that name exists."""
    if not os.path.lexists(directory / source.name):
        with source.open("rb") as original, open_replacement_file(directory / source.name) as copy:
            shutil.copyfileobj(original, copy)
