"""Atomic file replacement. The functions block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replace_atomically(path: Path, temporary_name: str) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` unless the block raises.

    The block creates the temporary file, which only a crash leaves behind. Nothing is synced.
    """
    temporary_path = path.with_name(temporary_name)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        # A rename does nothing if both names are hard links to one file.
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path, temporary_name: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file, which is synced to disk and replaces `path` unless the block raises.

    `temporary_name` must be unique in the directory. The umask applies to `mode`.
    """
    with (
        replace_atomically(path, temporary_name) as temporary_path,
        open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file,
    ):
        yield file
        file.flush()
        os.fsync(file.fileno())
