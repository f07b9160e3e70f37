"""Rendering of a run's changes as a unified diff."""

import json
from collections.abc import Container, Iterator

from outlast.core.text import sanitize_for_storage
from outlast.tools.workspaces.files.line_diff import format_hunks, split_lines
from outlast.tools.workspaces.protection import is_protected_path
from outlast.tools.workspaces.snapshots import disk, undo_plan
from outlast.tools.workspaces.snapshots.disk import Entry
from outlast.tools.workspaces.snapshots.store import Edit, SnapshotStore
from outlast.tools.workspaces.snapshots.undo_plan import ChangeSet

_MAX_DIFF_CHUNKS = 4  # 1 MB


def format_unified_diff(calls: list[ChangeSet], store: SnapshotStore) -> Iterator[str]:
    edits = list(_merge_edits(calls))
    credential_edits = [edit for edit in edits if _is_credential_path(edit.path)]
    # By content, so that a renamed credential file stays hidden.
    hidden_contents = {e.data for _, *entries in credential_edits for e in entries if e and e.data}
    for edit in edits:
        yield from _format_edit(edit, store, hidden_contents)


def _is_credential_path(path: str) -> bool:
    return is_protected_path(path.lower())


def _merge_edits(calls: list[ChangeSet]) -> Iterator[Edit]:
    """Merge each path's consecutive edits, unless an external edit separates them."""
    for path, (first, *rest) in sorted(undo_plan.group_changes_by_path(calls).items()):
        old = first.old
        new = first.new
        for change in rest:
            if change.old != new:
                yield Edit(path, old, new)
                old = change.old
            new = change.new
        yield Edit(path, old, new)


def _format_edit(
    edit: Edit, store: SnapshotStore, hidden_contents: Container[tuple[bytes, ...]]
) -> Iterator[str]:
    old, new = (None if e == disk.IGNORED or disk.has_kind("folder", e) else e for e in edit[1:])
    if old == new:
        return
    a = _format_label("a", edit.path, old)
    b = _format_label("b", edit.path, new)
    if old and new and old.kind == new.kind == "file" and old.mode != new.mode:
        yield f"Mode of {b} changed from {old.mode:o} to {new.mode:o}\n"
        if old.data == new.data:
            return
    if any(entry and entry.data in hidden_contents for entry in (old, new)):
        yield f"Credential files {a} and {b} differ\n"
        return
    before = _read_lines(old, store)
    after = _read_lines(new, store)
    if before is None or after is None:
        yield f"Binary or large files {a} and {b} differ\n"
    elif before == after:
        yield f"Empty file {b} was made\n" if new else f"Empty file {a} was removed\n"
    else:
        yield f"--- {a}\n+++ {b}\n"
        yield from format_hunks(before, after)


def _format_label(side: str, path: str, entry: Entry | None) -> str:
    label = sanitize_for_storage(f"{side}/{path}") if entry else "/dev/null"
    return label if label.isprintable() else json.dumps(label, ensure_ascii=False)


def _read_lines(entry: Entry | None, store: SnapshotStore) -> list[str] | None:
    """Return the lines of `entry`, or None if it is binary, too large or excluded."""
    if entry is None:
        return []
    if entry.kind == "link":
        return [f"A link to {entry.data[0].decode(errors='replace')}\n"]
    if entry.kind != "file" or len(entry.data) > _MAX_DIFF_CHUNKS:
        return None
    content = b"".join(store.read_chunks(entry))
    try:
        return None if b"\0" in content else split_lines(content.decode())
    except UnicodeDecodeError:
        return None
