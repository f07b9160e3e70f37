"""Deleting runs, with their sub-agents and their files."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import batched

from outlast.core.errors import JournalError, UnknownRunError, UsageError
from outlast.core.events import ChildRunStarted, ToolStarted
from outlast.core.text import truncate_to_line
from outlast.journal import queries
from outlast.journal.base import Journal
from outlast.journal.codec import sanitize_value
from outlast.runtime import fork_files
from outlast.runtime.engine import Engine
from outlast.system.settings import get_prompt_cache_directory

_BATCH_SIZE = 500


async def delete_run(engine: Engine, run_id: str) -> list[str]:
    if not (info := await engine.journal.get_run_info(sanitize_value(run_id))):
        raise UnknownRunError(truncate_to_line(run_id))
    if info.parent and await engine.journal.get_run_info(info.parent):
        raise UsageError.from_template(
            t"Run {run_id:run} is a sub-agent of run {info.parent:run}. Delete that run."
        )
    if not (deleted_ids := await _delete_idle(engine, [run_id])):
        raise UsageError.from_template(
            t"Run {run_id:run} is live. Cancel it, or let it finish, and then delete it."
        )
    if info.wake_at:
        await engine.cancel_timer(info)
    return deleted_ids


async def delete_expired_runs(engine: Engine, age: timedelta) -> list[str]:
    """Delete the runs that ended more than `age` ago. Waiting and interrupted runs are retained."""
    expired_filter = queries.RunFilter(
        statuses=("completed", "stopped", "cancelled", "failed"),
        roots_only=True,
        updated_before=time.time() - age.total_seconds(),
    )
    run_ids = await queries.list_run_ids(engine.journal, expired_filter)
    deleted_ids = []
    for batch in batched(run_ids, _BATCH_SIZE, strict=False):
        deleted_ids += await _delete_idle(engine, batch)
    return deleted_ids


async def _delete_idle(engine: Engine, ids: Sequence[str]) -> list[str]:
    journal = engine.journal
    locked_ids = []
    try:
        # Holding a run's lock prevents any driver from starting before the deletion.
        for run_id in ids:
            if not await engine.has_live_driver(run_id) and await journal.try_acquire_lock(run_id):
                locked_ids.append(run_id)
        ids_to_delete = await _add_sub_agents(engine.journal, locked_ids)
        for run_id in ids_to_delete:
            await engine.close_run(run_id)
        await journal.delete(
            ids_to_delete[::-1]
        )  # children first, so that a crash leaves no orphan
        for run_id in ids_to_delete:
            await fork_files.remove_directory(journal.get_run_directory(run_id))
            await fork_files.remove_directory(get_prompt_cache_directory(run_id))
        await fork_files.remove_unreferenced(journal.files_directory)
    finally:
        for run_id in locked_ids:
            await journal.release_lock(run_id)
    return ids_to_delete


async def _add_sub_agents(journal: Journal, root_ids: Sequence[str]) -> list[str]:
    """Return `root_ids` and their sub-agents' runs, parents first.

    A fork's copied steps refer to its source's sub-agents. Such a run is deleted with the last run
    that refers to it, so until then it may be an orphan.
    """
    orphan_ids = await queries.list_orphan_ids(journal)
    ids = dict.fromkeys(root_ids)
    generation = list(root_ids)
    while generation:
        referrer_by_child = await queries.list_child_ids(journal, generation)
        for run_id in generation if orphan_ids else ():
            referrer_by_child |= dict.fromkeys(
                await _read_child_ids(journal, run_id) & orphan_ids, run_id
            )
        retained_ids = await _find_children_of_forks(journal, set(referrer_by_child.values()), ids)
        generation = [
            run_id
            for run_id in referrer_by_child
            if run_id not in retained_ids and run_id not in ids
        ]
        ids |= dict.fromkeys(generation)
    return list(ids)


async def _find_children_of_forks(
    journal: Journal, run_ids: Collection[str], deleted_ids: Collection[str]
) -> set[str]:
    """Return the sub-agents of the surviving runs that share their first event with `run_ids`."""
    start_times = {await _read_start_time(journal, run_id) for run_id in run_ids}
    child_ids: set[str] = set()
    for run_id in await queries.list_ids_with_same_prompt(journal, run_ids):
        if run_id not in deleted_ids and await _read_start_time(journal, run_id) in start_times:
            child_ids |= await _read_child_ids(journal, run_id)
    return child_ids


async def _read_start_time(journal: Journal, run_id: str) -> float | None:
    with suppress(JournalError):  # a corrupt run can still be deleted
        return next((event.at for event in await journal.read(run_id, 0, 1)), None)
    return None


async def _read_child_ids(journal: Journal, run_id: str) -> set[str]:
    with suppress(JournalError):
        return {
            event.child
            for event in await journal.read(run_id)
            if isinstance(event, ToolStarted | ChildRunStarted) and event.child
        }
    return set()
