"""The directories that runs keep beside the journal.

Runs share immutable files through hard links. Each run that uses such a file has a link in its own
`shared` directory, and the pool, a `shared` directory beside the runs' directories, has one more
through which other runs find it. The file system counts the references, so no lock is needed:
removing a link from the pool never affects a run.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outlast.core.attachments import ATTACHMENTS_DIRECTORY, find_attachment_names
from outlast.core.events import Event
from outlast.system.threads import run_in_thread

SHARED_DIRECTORY = "shared"


async def copy_run_directory(source: Path, target: Path, fork_events: Sequence[Event]) -> None:
    """Copy a run's directory for a fork, without the attachments that `fork_events` do not name."""
    attachment_names = find_attachment_names(fork_events)

    def copy_file(source_file: str, target_file: str) -> None:
        path = Path(source_file)
        is_attachment = path.parent == source / ATTACHMENTS_DIRECTORY
        if is_attachment and path.name not in attachment_names:
            return
        if path.parent == source / SHARED_DIRECTORY:
            with suppress(OSError):  # the file system may not support hard links
                os.link(source_file, target_file)
                return
        with suppress(FileNotFoundError):  # a live run's temporary file
            shutil.copy2(source_file, target_file)

    if source.is_dir():
        await remove_directory(target)
        await run_in_thread(shutil.copytree, source, target, copy_function=copy_file)


async def remove_directory(directory: Path) -> None:
    if directory.exists():
        await run_in_thread(shutil.rmtree, directory)


async def remove_unreferenced(files_directory: Path) -> None:
    """Remove the pool's files that no run in `files_directory` links to."""
    pool = files_directory / SHARED_DIRECTORY

    def sweep_pool() -> None:
        for path in pool.glob("*"):
            with suppress(FileNotFoundError):  # a concurrent deletion removed it
                if path.stat().st_nlink == 1:
                    path.unlink()

    if pool.is_dir():
        await run_in_thread(sweep_pool)
