"""Diff, undo and redo of a run's changes to its workspace."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from outlast.core.errors import UsageError
from outlast.core.events import Noted
from outlast.core.text import sanitize_for_storage
from outlast.runtime.run import AsyncRun
from outlast.system import redaction
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.credential_files import register_workspace_secrets
from outlast.tools.workspaces.locking import lock_workspace
from outlast.tools.workspaces.record import get_workspace_record
from outlast.tools.workspaces.snapshots import safety, undo_plan
from outlast.tools.workspaces.snapshots.diff import format_unified_diff
from outlast.tools.workspaces.snapshots.disk import Entry, Tree
from outlast.tools.workspaces.snapshots.recorder import SNAPSHOT_NOTE, Recorder
from outlast.tools.workspaces.snapshots.restore import restore_paths
from outlast.tools.workspaces.snapshots.store import Edit, SnapshotError, SnapshotStore
from outlast.tools.workspaces.snapshots.tracker import format_paths, list_display_paths
from outlast.tools.workspaces.snapshots.undo_plan import ChangeSet, RestoreTarget

ConflictReason = Literal["last_copy", "edits", "unconfirmed"]

_CONFLICT_MESSAGES: dict[ConflictReason, str] = {
    "last_copy": (
        "The undone steps removed or changed {}, which snapshots exclude, so a file that their "
        "commands wrote may be the last copy. Forcing the undo keeps those files."
    ),
    "edits": (
        "The undo would lose edits to {} that the run did not make. "
        "Forcing it saves them first, and a redo brings them back."
    ),
    "unconfirmed": (
        "The undo would remove or overwrite {}. These changed while a command ran with no sandbox, "
        "so check that you did not save them yourself."
    ),
}


@dataclass(frozen=True, slots=True)
class Step:
    step: int
    paths: list[str]


@dataclass(frozen=True, slots=True)
class ChangeHistory:
    steps: list[Step]
    undone_steps: list[int]
    """The numbers of the `steps` whose changes are currently reverted."""
    can_redo: bool


@dataclass(frozen=True, slots=True)
class Undone:
    folder: str
    number: int | None
    """The `number` to pass to `redo`. None if there was nothing to change."""
    restored: list[str]
    removed: list[str]
    left: list[str]
    """Paths that were not restored because snapshots exclude them."""
    kept: list[str] = field(default_factory=list)
    """Files that a forced undo kept, since they may be the last copy of something in `left`."""


class ConflictError(UsageError):
    """Raised, before any change, if an undo could destroy content that the run did not write."""

    def __init__(self, conflicts: Mapping[ConflictReason, list[str]]) -> None:
        """`conflicts` has the paths for each reason. `reason` and `paths` are its first item."""
        super().__init__(conflicts)
        self.reason, self.paths = next(iter(conflicts.items()))
        self.description = " ".join(
            _CONFLICT_MESSAGES[reason].format(format_paths(paths))
            for reason, paths in conflicts.items()
        )

    def __str__(self) -> str:
        is_unconfirmed = self.reason == "unconfirmed"
        option = "--yes (confirmed=error.paths" if is_unconfirmed else "--force (force=True"
        return f"Nothing was changed. {self.description} To go ahead, use {option} in Python)."


@dataclass(frozen=True, slots=True)
class _Selection:
    """The restore targets of an undo or a redo, and the changes that it reverts."""

    goals: Mapping[str, RestoreTarget]
    undone_calls: Sequence[ChangeSet] = ()
    redone_number: int | None = None


async def steps(run: AsyncRun) -> list[Step]:
    """Return the steps that changed files."""
    return (await read_change_history(run)).steps


async def read_change_history(run: AsyncRun) -> ChangeHistory:
    change_sets = await _read_change_sets(run, SnapshotStore(run.folder))
    return await run_in_thread(_build_change_history, change_sets)


def _build_change_history(change_sets: Sequence[ChangeSet]) -> ChangeHistory:
    by_step: dict[int, list[Edit]] = {}
    undos = []
    for change_set in change_sets:
        if change_set.is_undo:
            undos.append(change_set)
        else:
            by_step.setdefault(change_set.step, []).extend(change_set.edits)
    all_steps = (Step(step, list_display_paths(edits)) for step, edits in by_step.items())
    return ChangeHistory(
        [step for step in all_steps if step.paths],
        sorted(undo_plan.find_undone_steps(change_sets)),
        can_redo=bool(undo_plan.get_redo_stack(undos)),
    )


async def diff(run: AsyncRun, step: int | None = None) -> str:
    """Return a unified diff of the changes by `run`, or by one `step`, without external edits."""
    await _validate_step(run, step or 0)
    redaction.register_configured_secrets()
    if record := get_workspace_record((await run.state()).notes):
        await run_in_thread(register_workspace_secrets, record.root, recursive=True)
    store = SnapshotStore(run.folder)
    calls = [
        change_set
        for change_set in await _read_change_sets(run, store)
        if not change_set.is_undo and step in (None, change_set.step)
    ]
    return await run_in_thread(
        lambda: redaction.redact_secrets("".join(format_unified_diff(calls, store)))
    )


async def undo(
    run: AsyncRun, to: int = 0, force: bool = False, *, confirmed: Collection[str] = ()
) -> Undone:
    """Restore the files that `run` changed to the end of step `to`, where 0 is before the run.

    Files that changed during an unconfined command are displaced only if they are in `confirmed`.
    """
    await _validate_step(run, to)
    select = partial(_select_steps, undo_plan.count_change_sets_through, to)
    time_description = f"at the end of your reply number {to}" if to else "before this conversation"
    return await _run_shielded(_apply_undo(run, select, force, confirmed, time_description))


async def undo_step(
    run: AsyncRun, step: int, force: bool = False, *, confirmed: Collection[str] = ()
) -> Undone:
    """Revert `step` and all later ones. Unlike `undo(run, step - 1)`, keep an undo before it."""
    await _validate_step(run, step)
    select = partial(_select_steps, undo_plan.count_change_sets_before, step)
    time_description = f"before your reply number {step}"
    return await _run_shielded(_apply_undo(run, select, force, confirmed, time_description))


def _select_steps(
    count_retained: Callable[[int, Sequence[ChangeSet]], int],
    step: int,
    change_sets: list[ChangeSet],
) -> _Selection:
    end = count_retained(step, change_sets)
    return _Selection(
        undo_plan.compute_restore_targets(end, change_sets),
        [change_set for change_set in change_sets[end:] if not change_set.is_undo],
    )


async def redo(run: AsyncRun, number: int | None = None, force: bool = False) -> Undone:
    """Revert the undo `number`, by default the latest one that has not been reverted."""

    def select_undo(change_sets: list[ChangeSet]) -> _Selection:
        undos = [change_set for change_set in change_sets if change_set.is_undo]
        stack = undo_plan.get_redo_stack(undos)
        if not undos or (number is None and not stack):
            raise UsageError.from_template(t"Run {run.id:run} has no undo to revert.")
        if number is not None and not 1 <= number <= len(undos):
            raise UsageError.from_template(
                t"Run {run.id:run} has no undo {number}. Choose 1 to {len(undos)}."
            )
        redone_number = number or stack[-1]
        goals = {
            path: RestoreTarget(old_entry, [new])
            for path, old_entry, new in undos[redone_number - 1].edits
        }
        return _Selection(goals, redone_number=redone_number)

    return await _run_shielded(_apply_undo(run, select_undo, force, (), "before an earlier undo"))


async def _run_shielded(operation: Awaitable[Undone]) -> Undone:
    """Finish `operation` even if cancelled, or its thread would continue without lock or record."""
    task = asyncio.ensure_future(operation)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _apply_undo(
    run: AsyncRun,
    select: Callable[[list[ChangeSet]], _Selection],
    force: bool,
    confirmed: Collection[str],
    time_description: str,
) -> Undone:
    root = await _get_workspace_root(run, force)
    store = SnapshotStore(run.folder)
    recorder = Recorder(store, root, run.note)
    try:
        with lock_workspace(root):
            last_record = (await run.state()).notes.get(SNAPSHOT_NOTE)
            checkpoint = await recorder.take_checkpoint(last_record) if last_record else None
            change_sets = await run_in_thread(
                undo_plan.read_change_sets, await run.history(), store
            )
            tree = await run_in_thread(store.get_tree, checkpoint["after"]) if checkpoint else {}
            selection = await run_in_thread(select, change_sets)
            plan, kept = await run_in_thread(_plan_undo, selection, tree, force, confirmed)
            left = _sort_names(plan.excluded_paths)
            # A redo is recorded even if it changes nothing, so that the next one goes further back.
            if not (checkpoint and (plan.target_entries or selection.redone_number)):
                return Undone(str(root), None, [], [], left, _sort_names(kept))
            record = await run_in_thread(recorder.create_record, checkpoint, "undo")
            if selection.redone_number:
                record["redo"] = selection.redone_number
            record["failed"] = True
            async with recorder.record_change(record, plan.target_entries):
                await run_in_thread(
                    restore_paths, root, tree, plan.target_entries, store.read_chunks
                )
                del record["failed"]
            targets = {
                path: plan.target_entries[path] for path in plan.target_entries.keys() - set(kept)
            }
            restored, removed = await run_in_thread(_split_restored_and_removed, targets, tree)
            if changed := format_paths(restored + removed):
                await run.add_system_message(
                    f"The user put the files back as they were {time_description}. "
                    f"Changed: {changed}."
                )
    except OSError as error:
        raise SnapshotError(
            f"The files in {root} could not all be restored: {error}. Fix that, and try again."
        ) from None
    number = 1 + sum(change_set.is_undo for change_set in change_sets)
    return Undone(str(root), number, restored, removed, left, _sort_names(kept))


def _plan_undo(
    selection: _Selection, tree: Tree, force: bool, confirmed: Collection[str]
) -> tuple[undo_plan.RestorePlan, list[str]]:
    """Return the plan and the files that it keeps as possible last copies, or raise a conflict."""
    goals = selection.goals
    calls = selection.undone_calls
    lost_paths = safety.find_lost_paths(calls)
    copies = safety.find_possible_copies(calls, goals, tree) if lost_paths else set()
    plan = undo_plan.build_restore_plan(
        {p: target for p, target in goals.items() if target.entry or p not in copies}, tree
    )
    unattributed = _sort_names(safety.find_unattributed_paths(calls, plan.target_entries, tree))
    conflicts: dict[ConflictReason, list[str]] = {
        "last_copy": _sort_names(lost_paths),
        "edits": _sort_names(plan.conflicts),
        "unconfirmed": [] if set(unattributed) <= set(confirmed) else unattributed,
    }
    if not force and any(conflicts.values()):
        raise ConflictError({reason: paths for reason, paths in conflicts.items() if paths})
    plan.excluded_paths += lost_paths
    return plan, safety.add_copies(plan.target_entries, copies, tree)


def _sort_names(paths: Collection[str]) -> list[str]:
    return sorted(set(map(sanitize_for_storage, paths)))


async def _read_change_sets(run: AsyncRun, store: SnapshotStore) -> list[ChangeSet]:
    notes, events = (await run.state()).notes, await run.history()
    if (
        (last_record := notes.get(SNAPSHOT_NOTE))
        and "after" not in last_record
        and await run.status == "interrupted"
    ):
        # Include the call that a crash interrupted. Only the workspace lock's owner may record it.
        record = get_workspace_record(notes)
        assert record, "a snapshot is taken of a recorded workspace"
        recorder = Recorder(store, record.root, run.note)
        if recorder.root.is_dir():
            events.append(
                Noted(
                    SNAPSHOT_NOTE,
                    await run_in_thread(recorder.close_interrupted_record, last_record),
                )
            )
    return await run_in_thread(undo_plan.read_change_sets, events, store)


def _split_restored_and_removed(
    target_entries: Mapping[str, Entry | None], old_tree: Tree
) -> tuple[list[str], list[str]]:
    edits = [Edit(path, old_tree.get(path), entry) for path, entry in target_entries.items()]
    return list_display_paths(e for e in edits if e.new), list_display_paths(
        e for e in edits if not e.new
    )


async def _get_workspace_root(run: AsyncRun, force: bool) -> Path:
    state = await run.state()
    record = get_workspace_record(state.notes)
    # A fork that has not started yet still has its source's note.
    if not record or record.run != run.id:
        raise UsageError.from_template(
            t"Run {run.id:run} has no workspace of its own, so there is nothing to undo."
        )
    if SNAPSHOT_NOTE not in state.notes and state.started.parent:
        raise UsageError.from_template(
            t"Run {run.id:run} is a sub-agent's. Undo run {state.started.parent:run} instead."
        )
    root = record.root
    if SNAPSHOT_NOTE in state.notes and not force and not root.is_dir():
        raise UsageError(
            f"The workspace {root} is gone or not on this machine. Put it back, "
            "or fork the run to get its files in a new directory."
        )
    return root


async def _validate_step(run: AsyncRun, step: int) -> None:
    last_step = (await run.state()).step
    if not 0 <= step <= last_step:
        raise UsageError.from_template(
            t"Run {run.id:run} has no step {step}. Choose 0 to {last_step}."
        )
