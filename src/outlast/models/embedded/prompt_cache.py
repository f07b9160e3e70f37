"""Persistence of the server's KV cache, so that a restart need not evaluate a prompt again.

The state after the instructions and tools is stored in the model cache. A conversation's state is
private and large, so only the latest is stored, in the user's data directory, and deleting its run
removes it. A recurrent model's state includes its checkpoints, from which it can rewind.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from outlast.core.errors import ModelError
from outlast.core.history import BYTES_PER_TOKEN, estimate_turn_tokens
from outlast.core.messages import Request, generate_id
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.server import LlamaClient, LlamaServer
from outlast.models.embedded.weights import compute_digest
from outlast.system.settings import get_prompt_cache_directory
from outlast.system.threads import run_in_thread

_MIN_SAVED_LENGTH = 400  # characters
_PROGRESS_TEXT = "Reading the instructions and tools, which is slow only the first time"
_MAX_SAVED_STATES = 6  # per model; a state takes up to 0.2 MB per token


async def load_prompt(
    server: LlamaServer, client: LlamaClient, text: str, report_progress: ProgressReporter
) -> int:
    """Load `text` into the server's KV cache. Return the number of tokens that were evaluated."""
    # The state about to be loaded must not be saved for the previous run.
    server.set_cache_directory(None)
    saved_states = {
        file.stem: file for file in await run_in_thread(_list_complete_files, server.slot_directory)
    }
    # Dates and paths tend to be in the last paragraph, and a recurrent model rewinds only to a
    # checkpoint, so the state before that paragraph is saved too.
    prefixes = ["".join(text.rstrip().rpartition("\n\n")[:2]), text]
    loaded_length = evaluated_tokens = 0
    if saved_states.keys() & map(compute_digest, prefixes):
        await _stash_current_state(server, client)
    for prefix in reversed(prefixes):
        file = saved_states.get(compute_digest(prefix))
        if file and await _run_slot_action(client, "restore", file):
            with suppress(OSError):
                os.utime(file)
            loaded_length = len(prefix)
            break
    # The most recent prompt probably shares a prefix with this one.
    if saved_states and not loaded_length and not server.loaded_prefixes:
        await _run_slot_action(client, "restore", next(iter(saved_states.values())))
    for prefix in prefixes:
        if len(prefix) - loaded_length >= _MIN_SAVED_LENGTH:
            evaluated_tokens += await client.evaluate_prompt(prefix, _PROGRESS_TEXT)
            loaded_length = len(prefix)
            temporary_path = server.slot_directory / f"{generate_id()}.draft"
            await run_in_thread(
                _commit_state_file,
                temporary_path,
                compute_digest(prefix),
                await _run_slot_action(client, "save", temporary_path),
            )
    return evaluated_tokens


async def restore_conversation(server: LlamaServer, client: LlamaClient, run_id: str) -> bool:
    """Restore the state that an earlier process saved for `run_id`. Return True on success."""
    directory = get_prompt_cache_directory(run_id)
    temporary_path = server.slot_directory / f"{generate_id()}.draft"
    if not run_id or server.cache_directory == directory:
        return False
    # The state about to be loaded must not be saved for the previous run.
    server.set_cache_directory(None)
    try:
        if not await run_in_thread(
            _move_saved_state, directory, server.slot_directory.name, temporary_path
        ):
            return False
        await _stash_current_state(server, client)
        return await _run_slot_action(client, "restore", temporary_path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


async def save_conversation_on_exit(server: LlamaServer, request: Request) -> None:
    """Arrange for the server to save its KV cache for this run when the process exits."""
    if not request.run_id:
        return
    is_long = sum(map(estimate_turn_tokens, request.turns)) * BYTES_PER_TOKEN >= _MIN_SAVED_LENGTH
    if not is_long:
        return
    directory = get_prompt_cache_directory(request.run_id)
    if await run_in_thread(_create_sole_directory, directory):
        server.set_cache_directory(directory)


def _move_saved_state(directory: Path, model: str, target: Path) -> bool:
    """Move the state saved for `model` to `target`, since the server reads only one directory."""
    with suppress(OSError):
        return any(
            shutil.move(file, target)
            for file in _list_complete_files(directory)
            if file.stem == model
        )
    return False


def _create_sole_directory(directory: Path) -> bool:
    """Create `directory` and delete its siblings. Return True if it exists afterwards."""
    with suppress(OSError):
        directory.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        for sibling in set(directory.parent.iterdir()) - {directory}:
            shutil.rmtree(sibling)
    return directory.is_dir()


async def _stash_current_state(server: LlamaServer, client: LlamaClient) -> None:
    """Move the current conversation to the server's RAM cache, by sending a new prompt.

    A restore would otherwise overwrite it.
    """
    if server.loaded_prefixes:
        await client.request_json("/completion", {"prompt": ".", "n_predict": 0})


async def _run_slot_action(client: LlamaClient, action: str, file: Path) -> bool:
    """Save or restore the slot, and return True on success. A failure only costs time."""
    with suppress(ModelError):
        return bool(await client.request_json(f"/slots/0?action={action}", {"filename": file.name}))
    return False


def _list_newest_first(directory: Path) -> list[Path]:
    return sorted(directory.iterdir(), key=lambda file: -file.stat().st_mtime)


def _list_complete_files(directory: Path) -> list[Path]:
    """Return the files whose suffix equals their size: llama.cpp aborts on a truncated one."""
    with suppress(OSError):  # another process may be deleting files
        return [
            file
            for file in _list_newest_first(directory)
            if file.suffix == f".{file.stat().st_size}"
        ]
    return []


def _commit_state_file(temporary_path: Path, name: str, is_complete: bool) -> None:
    with suppress(OSError):
        if is_complete:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(
                temporary_path.with_name(f"{name}.{temporary_path.stat().st_size}")
            )
        temporary_path.unlink(missing_ok=True)
        for old_file in _list_newest_first(temporary_path.parent)[_MAX_SAVED_STATES:]:
            old_file.unlink()
