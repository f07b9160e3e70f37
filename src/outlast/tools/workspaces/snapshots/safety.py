"""Detection of content that an undo could destroy irrecoverably, and copies that preserve it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from outlast.tools.workspaces import exclusions
from outlast.tools.workspaces.snapshots import disk
from outlast.tools.workspaces.snapshots.disk import Entry, Tree, has_kind, iter_parents
from outlast.tools.workspaces.snapshots.store import Edit
from outlast.tools.workspaces.snapshots.undo_plan import ChangeSet, RestoreTarget

_COPY_SUFFIX = ".before-undo"
_MAX_COPY_STEM_LENGTH = 55  # at 4 bytes per character, the name stays under 255 bytes


def find_lost_paths(undone_calls: Sequence[ChangeSet]) -> list[str]:
    """Return the paths at which `undone_calls` removed or changed content that no snapshot has."""
    lost_paths: set[str] = set()
    created: dict[str, Entry] = {}
    """Excluded paths that the calls themselves produced, which no undo has to bring back."""
    for call in undone_calls:
        lost_paths.update(
            path
            for path in call.lost_paths
            if created.keys().isdisjoint((path, *iter_parents(path)))
        )
        for edit in call.edits:
            if created.pop(edit.path, None) != edit.old and _destroys_excluded_content(edit):
                lost_paths.add(edit.path)
            # Users keep downloads in `.cache`, so its files may be theirs whoever created it.
            elif edit.new and edit.new.kind == "left out" and not edit.path.endswith(".cache"):
                created[edit.path] = edit.new
    return sorted(path for path in lost_paths if lost_paths.isdisjoint(iter_parents(path)))


def _destroys_excluded_content(edit: Edit) -> bool:
    path, old, new = edit
    if not old or old.kind != "left out" or old == disk.SPECIAL:
        return False
    is_still_directory = not old.data and (has_kind("folder", new) or has_kind("left out", new))
    return not (is_still_directory or exclusions.is_generated_path(path))


def find_possible_copies(
    undone_calls: Iterable[ChangeSet],
    restore_targets: Mapping[str, RestoreTarget],
    current_tree: Tree,
) -> set[str]:
    """Return the files that commands wrote, and whose content the undo would remove.

    Any of them may hold what a command took from a lost path. What a file tool wrote is journaled.
    """
    restored_contents = {target.entry.data for target in restore_targets.values() if target.entry}
    return {
        path
        for call in undone_calls
        if call.kind != "file"
        for path, _, _ in call.edits
        if path in restore_targets and (entry := current_tree.get(path)) and entry.kind == "file"
        if entry.data and entry.data not in restored_contents
    }


def add_copies(
    targets: dict[str, Entry | None], paths: Iterable[str], current_tree: Tree
) -> list[str]:
    """Add a copy of each of `paths` that `targets` displaces. Return where each one ends up."""
    locations = []
    for path in sorted(paths):
        location = path
        if path in targets:
            directory, separator, name = path.rpartition("/")
            if any(p in targets and not has_kind("folder", targets[p]) for p in iter_parents(path)):
                directory = separator = ""
            stem = f"{directory}{separator}{name[-_MAX_COPY_STEM_LENGTH:]}{_COPY_SUFFIX}"
            candidates = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
            location = next(p for p in candidates if p not in current_tree and p not in targets)
            targets[location] = current_tree[path]
        locations.append(location)
    return locations


def find_unattributed_paths(
    undone_calls: Iterable[ChangeSet], targets: Mapping[str, Entry | None], current_tree: Tree
) -> set[str]:
    """Return the files that the undo displaces, and that changed during an unconfined command."""
    return {
        path
        for call in undone_calls
        if call.kind == "unconfined"
        for path, _, _ in call.edits
        if path in targets and path in current_tree and current_tree[path].kind != "folder"
    }
