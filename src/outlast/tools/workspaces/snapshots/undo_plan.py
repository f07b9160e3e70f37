"""Reading a run's changes from its events and snapshots, and planning how to revert them."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from outlast.core.events import Event, ModelReplied, Noted
from outlast.tools.workspaces.snapshots.disk import Entry, Tree, has_kind, iter_parents
from outlast.tools.workspaces.snapshots.recorder import SNAPSHOT_NOTE, RecordKind, SnapshotRecord
from outlast.tools.workspaces.snapshots.store import Edit, SnapshotStore


class ChangeSet(NamedTuple):
    """What the run changed in a call, in an undo, or through a background command."""

    step: int
    record: SnapshotRecord
    edits: Sequence[Edit] = ()
    mixed_paths: Collection[str] = ()
    """The edited paths that another process changed too."""
    lost_paths: Collection[str] = ()
    """Where it removed or changed content that no snapshot has."""

    @property
    def kind(self) -> RecordKind | None:
        """None for a call in format 1."""
        return self.record.get("kind") or ("undo" if self.record["call"] is None else None)

    @property
    def is_undo(self) -> bool:
        return self.kind == "undo"


class PathChange(NamedTuple):
    """The change that one `ChangeSet` made to one path."""

    is_undo: bool
    old: Entry | None
    new: Entry | None
    is_mixed: bool


class RestoreTarget(NamedTuple):
    """The entry to restore at a path."""

    entry: Entry | None
    replaceable_entries: Sequence[Entry | None]
    """The current entries that can be overwritten without losing an edit by the user."""


def read_change_sets(events: Iterable[Event], store: SnapshotStore) -> list[ChangeSet]:
    change_sets = []
    step = 0
    start_step = 0
    for event in events:
        if isinstance(event, ModelReplied):
            step += 1
        elif isinstance(event, Noted) and event.key == SNAPSHOT_NOTE:
            record = cast(SnapshotRecord, event.value)
            if "after" not in record:
                start_step = step  # after a crash, the record may be closed in a later step
                continue
            change_sets.append(
                _read_change_set(
                    step if record.get("kind") == "checkpoint" else start_step, record, store
                )
            )
    return change_sets


def _read_change_set(step: int, record: SnapshotRecord, store: SnapshotStore) -> ChangeSet:
    if record["after"] == record["before"]:
        return ChangeSet(step, record)
    edits = store.get_edits(record["after"])
    attribution = store.get_attribution(record["after"])
    return ChangeSet(
        step,
        record,
        [edit for edit in edits if os.fsencode(edit.path) not in attribution.external_paths],
        set(map(os.fsdecode, attribution.mixed_paths)),
        set(map(os.fsdecode, attribution.lost_paths)),
    )


def group_changes_by_path(change_sets: Iterable[ChangeSet]) -> dict[str, list[PathChange]]:
    by_path: dict[str, list[PathChange]] = {}
    for change_set in change_sets:
        for path, old, new in change_set.edits:
            change = PathChange(change_set.is_undo, old, new, path in change_set.mixed_paths)
            by_path.setdefault(path, []).append(change)
    return by_path


def count_change_sets_through(step: int, change_sets: Sequence[ChangeSet]) -> int:
    """Return how many `change_sets` existed at the end of `step`, which precedes its undos."""
    count = 0
    for number, change_set in enumerate(change_sets, 1):
        effective_step = change_set.step + 1 if change_set.is_undo else change_set.step
        if effective_step <= step:
            count = number
    return count


def count_change_sets_before(step: int, change_sets: Sequence[ChangeSet]) -> int:
    """Return how many `change_sets` precede the changes of `step`, including earlier undos."""
    indexes = (
        index
        for index, change_set in enumerate(change_sets)
        if change_set.step >= step and not change_set.is_undo
    )
    return next(indexes, len(change_sets))


def get_redo_stack(undos: Sequence[ChangeSet]) -> list[int]:
    """Return the numbers of the `undos` that have not been reverted, oldest first."""
    stack: list[int] = []
    for number, undo in enumerate(undos, 1):
        redone_number = undo.record.get("redo")
        # Format 1 does not mark a redo, but its edits are the inverse of an undo's.
        if "kind" not in undo.record and stack:
            inverse = {Edit(path, new, old) for path, old, new in undos[stack[-1] - 1].edits}
            redone_number = stack[-1] if inverse == set(undo.edits) else None
        if redone_number not in stack:
            stack.append(number)
        elif not undo.record.get("failed"):
            stack.remove(redone_number)
    return stack


def find_undone_steps(change_sets: Sequence[ChangeSet]) -> set[int]:
    """Return the steps whose changes the undos and redos in `change_sets` leave reverted.

    An undo does not record its target, which is the point just before the earliest change that it
    reverts. Sets of steps are bit masks, since one is retained for each change set.
    """
    changed_mask = applied_mask = 0
    masks_before: list[int] = []
    undo_masks: list[tuple[int, int]] = []
    index_by_replaced_version: dict[tuple[str, Entry | None], int] = {}
    for index, change_set in enumerate(change_sets):
        masks_before.append(applied_mask)
        if redone_number := change_set.record.get("redo"):
            before, after = undo_masks[redone_number - 1]
            applied_mask = (applied_mask | before & ~after) & ~(after & ~before)
        elif change_set.is_undo:
            indexes = (
                index_by_replaced_version.get((path, new), index)
                for path, _, new in change_set.edits
            )
            applied_mask = masks_before[min(indexes, default=index)]
        elif change_set.edits:
            applied_mask |= 1 << change_set.step
            changed_mask |= applied_mask
        if change_set.is_undo:
            undo_masks.append((masks_before[index], applied_mask))
        index_by_replaced_version |= {(path, old): index for path, old, _ in change_set.edits}
    undone_mask = changed_mask & ~applied_mask
    return {step for step in range(undone_mask.bit_length()) if undone_mask >> step & 1}


def compute_restore_targets(end: int, change_sets: Sequence[ChangeSet]) -> dict[str, RestoreTarget]:
    """Return the targets that revert the `change_sets` from index `end` on."""
    earlier_changes = group_changes_by_path(change_sets[:end])
    later_changes = group_changes_by_path(change_sets[end:])
    targets = {}
    call_paths = {
        path
        for change_set in change_sets
        if not change_set.is_undo
        for path, _, _ in change_set.edits
    }
    later_changes = {
        path: path_changes for path, path_changes in later_changes.items() if path in call_paths
    }
    file_paths = {
        p
        for p, path_changes in later_changes.items()
        if path_changes[0].old and path_changes[0].old.kind != "folder"
    }
    user_edit_paths = _find_moved_user_edits(change_sets[end:])
    for path, path_changes in later_changes.items():
        # Restore the version before the next change, which preserves the user's earlier edits.
        entry = path_changes[0].old if file_paths.isdisjoint(iter_parents(path)) else None
        last_entry = path_changes[-1].new
        if entry == last_entry:
            continue
        calls = [change for change in earlier_changes.get(path, ()) if not change.is_undo]
        run_versions = {
            entry,
            *(version for change in calls for version in (change.old, change.new)),
        }
        for change in path_changes:
            # A version that a call derived from the user's edit contains that edit too.
            if not (change.is_undo or change.is_mixed) and change.old in run_versions:
                run_versions.add(change.new)
        is_partially_restored = last_entry is None and path_changes[-1].is_undo
        is_replaceable = (
            last_entry in run_versions and path not in user_edit_paths
        ) or is_partially_restored
        targets[path] = RestoreTarget(entry, [last_entry] if is_replaceable else [])
    return targets


def _find_moved_user_edits(change_sets: Sequence[ChangeSet]) -> set[str]:
    """Return the files that a command created while it removed one that the user had edited.

    After `mv draft.md final.md`, only `final.md` holds the user's edits to the run's draft.
    """
    user_edit_paths: set[str] = set()
    latest_versions: dict[str, Entry | None] = {}
    for change_set in change_sets:
        removes_user_edit = any(
            has_kind("file", old)
            and new is None
            and (path in user_edit_paths or latest_versions[path] != old)
            for path, old, new in change_set.edits
            if latest_versions.get(path)
        )
        for path, _, new in change_set.edits:
            latest_versions[path] = new
            if change_set.is_undo or new is None:
                user_edit_paths.discard(path)
            elif removes_user_edit and has_kind("file", new):
                user_edit_paths.add(path)
    return user_edit_paths


@dataclass
class RestorePlan:
    target_entries: dict[str, Entry | None] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    """The target paths whose current version contains an edit by the user."""
    excluded_paths: list[str] = field(default_factory=list)
    """The paths that are not restored, because snapshots exclude them."""


def build_restore_plan(targets: Mapping[str, RestoreTarget], current_tree: Tree) -> RestorePlan:
    targets = {
        path: target for path, target in targets.items() if target.entry != current_tree.get(path)
    }
    excluded_paths = {
        path for path, target in targets.items() if has_kind("left out", target.entry)
    }
    excluded_paths |= {path for path, entry in current_tree.items() if entry.kind == "left out"}
    # A directory that contains an excluded path cannot be replaced by a file either.
    excluded_ancestors = {
        parent for path in excluded_paths if path in current_tree for parent in iter_parents(path)
    }
    excluded_paths |= {
        p
        for p in excluded_ancestors
        if p in targets and targets[p].entry and not has_kind("folder", targets[p].entry)
    }
    result = RestorePlan()
    for path, target in targets.items():
        if excluded_prefixes := [p for p in (path, *iter_parents(path)) if p in excluded_paths]:
            result.excluded_paths.append(excluded_prefixes[-1])
        else:
            result.target_entries[path] = target.entry
    _reconcile_directories(result.target_entries, current_tree)
    for path, entry in result.target_entries.items():
        current_entry = current_tree.get(path)
        replaceable_entries = targets[path].replaceable_entries if path in targets else [None]
        # A directory has no content of its own, and its files are checked individually.
        if current_entry not in replaceable_entries and not has_kind(
            "folder", current_entry or entry
        ):
            result.conflicts.append(path)
    return result


def _reconcile_directories(target_entries: dict[str, Entry | None], current_tree: Tree) -> None:
    """Adjust `target_entries` so that every ancestor of each remaining path is a directory."""
    for path in [path for path, entry in target_entries.items() if entry]:
        for parent in iter_parents(path):
            if has_kind("folder", target_entries.get(parent)):
                continue
            if has_kind("folder", current_tree.get(parent)):
                target_entries.pop(parent, None)
            else:
                target_entries[parent] = Entry("folder", 0o755)
    for path in [path for path in current_tree if path not in target_entries]:
        target_ancestors = [parent for parent in iter_parents(path) if parent in target_entries]
        if any(
            target_entries[parent] and not has_kind("folder", target_entries[parent])
            for parent in target_ancestors
        ):
            target_entries[path] = None
        else:
            for parent in target_ancestors:
                if target_entries[parent] is None:
                    del target_entries[parent]
