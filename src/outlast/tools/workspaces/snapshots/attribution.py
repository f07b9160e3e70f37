"""Deciding which differences between two snapshots are the run's, and which are the user's.

A sandboxed command's change to a path is the run's if the write log leads without a gap from the
path's version in the first snapshot to its version in the second. A gap is an external write.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from outlast.tools.workspaces import exclusions, write_log
from outlast.tools.workspaces.snapshots.disk import Tree, has_kind, iter_parents
from outlast.tools.workspaces.snapshots.inventory import (
    Inventory,
    find_destroyed_paths,
    is_destroyed,
)
from outlast.tools.workspaces.snapshots.store import Attribution, Comparison
from outlast.tools.workspaces.write_log import FileVersion, get_file_version

_MAX_LOST_PATHS_PER_ROOT = 20


class LogPosition(NamedTuple):
    """The write log's offsets at the time of a snapshot."""

    start_offset: int = 0
    """The log's size before the scan."""
    end_offset: int = 0
    """Its size afterwards. The snapshot may or may not show the records between the two."""
    open_inodes: tuple[int, ...] = ()


class _LogReplay:
    """The versions that commands alone gave each path, starting from the previous snapshot."""

    def __init__(
        self, get_base_version: Callable[[str], FileVersion | None], open_inodes: Iterable[int]
    ) -> None:
        self.original_versions: dict[str, FileVersion | None] = {}
        self.unsaved_removals: set[str] = set()
        """Files that a command removed or moved in a version that the snapshot lacks."""
        self._get_base_version = get_base_version
        self._reachable: dict[str, set[FileVersion | int | None]] = {}
        """Each path's versions and their inodes."""
        self._changed_paths: set[str] = set()
        self._opened_versions: dict[int, FileVersion] = {}
        self._closed_versions: dict[int, FileVersion | None] = dict.fromkeys(open_inodes)
        """None while the file is open."""
        self._external_inodes: set[int] = set()

    @property
    def open_inodes(self) -> tuple[int, ...]:
        return tuple(inode for inode, version in self._closed_versions.items() if version is None)

    def apply(self, record: write_log.LogRecord, overlaps_scan: bool) -> None:
        match record:
            case write_log.PathChanged():
                self._apply_change(record, overlaps_scan)
            case write_log.FileClosed(version):
                self._closed_versions[version.inode] = version
            case write_log.ExternalWrite(inode):
                self._external_inodes.add(inode)
            case write_log.BrokerStarted():
                self.forget_open_files()

    def forget_open_files(self) -> None:
        """Handle the death of the broker: later writes to its open files may be anyone's."""
        for inode in self.open_inodes:
            del self._closed_versions[inode]

    def is_changed(self, path: str) -> bool:
        """Return True if a command changed `path`, or may have."""
        base = self._get_base_version(path)
        if path in self._changed_paths or not base:
            return path in self._changed_paths
        closed = self._closed_versions.get(base.inode, base)
        return closed is None or closed not in (base, self._opened_versions.get(base.inode))

    def is_reachable(self, path: str, version: FileVersion | None) -> bool:
        """Return True if commands alone can have given `path` this `version`."""
        reachable = self._get_reachable(path)
        if version is None or version in reachable:
            return version in reachable
        inode = version.inode
        if inode not in reachable or inode not in self._closed_versions:
            return False
        closed = self._closed_versions[inode]
        is_written = closed is None or closed == version or version.mtime_ns < closed.mtime_ns
        return is_written and inode not in self._external_inodes

    def _get_reachable(self, path: str) -> set[FileVersion | int | None]:
        if path not in self._reachable:
            base = self._get_base_version(path)
            self._reachable[path] = {base, base.inode} if base else {None}
        return self._reachable[path]

    def _apply_change(self, record: write_log.PathChanged, overlaps_scan: bool) -> None:
        path = os.fsdecode(record.path)
        before = record.before
        after = record.after
        self.original_versions.setdefault(path, before)
        if before != after or not record.is_open:  # an unwatched descriptor may write at any time
            self._changed_paths.add(path)
        is_contiguous = overlaps_scan or self.is_reachable(path, before)
        if is_contiguous:
            self._get_reachable(path).update([before, after], [after.inode] if after else [])
        elif before and before.has_content and not after:
            self.unsaved_removals.add(path)
        if after and record.is_open:
            self._opened_versions.setdefault(after.inode, after)
            self._closed_versions[after.inode] = None
            if is_contiguous:
                self._external_inodes.discard(after.inode)
            else:
                self._external_inodes.add(after.inode)


class Attributor:
    """Attributes the changes that one snapshot finds. Create it just before the scan. It blocks."""

    def __init__(
        self,
        root: Path,
        log_path: Path,
        position: LogPosition,
        target_paths: Iterable[str] | None = (),
        inventory: Inventory | None = None,
    ) -> None:
        """`target_paths` are what Outlast itself wrote. With None, any change may be the run's."""
        self._root = root
        self._log_path = log_path
        self._inventory = inventory or {}
        self._target_paths = None if target_paths is None else set(map(_fold_path, target_paths))
        self._has_broker = write_log.has_live_writer(log_path)
        self._log_size = log.size if (log := get_file_version(log_path)) else 0
        self.position = position if position.end_offset <= self._log_size else LogPosition()
        """After `attribute`, the position of the new snapshot."""

    def attribute(self, comparison: Comparison) -> Attribution:
        replay = self._replay_log(comparison)
        attribution = Attribution()
        for path, old, new in comparison.edits:
            if replay.is_changed(path):
                is_comparable = not (has_kind("left out", old) or has_kind("left out", new))
                version = comparison.get_new_version(path)
                if is_comparable and not replay.is_reachable(path, version):
                    attribution.mixed_paths.add(os.fsencode(path))
            elif self._target_paths is not None and _fold_path(path) not in self._target_paths:
                attribution.external_paths.add(os.fsencode(path))
        attribution.lost_paths = set(map(os.fsencode, self._find_lost_paths(replay, comparison)))
        return attribution

    def _replay_log(self, comparison: Comparison) -> _LogReplay:
        start_offset, overlap_offset, open_inodes = self.position
        replay = _LogReplay(comparison.get_old_version, open_inodes)
        next_offset = offset = start_offset
        next_open_inodes: tuple[int, ...] | None = None
        for record, offset in write_log.read_records(self._log_path, start_offset):
            if offset <= self._log_size:
                next_offset = offset
            elif next_open_inodes is None:
                next_open_inodes = replay.open_inodes
            replay.apply(record, overlaps_scan=offset <= overlap_offset)
        if not self._has_broker:
            replay.forget_open_files()
        if next_open_inodes is None:
            next_open_inodes = replay.open_inodes
        self.position = LogPosition(next_offset, offset, next_open_inodes)
        return replay

    def _find_lost_paths(self, replay: _LogReplay, comparison: Comparison) -> Iterable[str]:
        """Yield the paths at which the run destroyed content that no snapshot has."""
        tree = comparison.old_tree
        new_versions = {comparison.get_new_version(edit.path) for edit in comparison.edits}
        candidates = find_destroyed_paths(self._root, self._inventory)
        for path, version in replay.original_versions.items():
            if not version or not version.has_content or not find_excluded_root(tree, path):
                continue
            current = get_file_version(self._root / path)
            if exclusions.is_generated_path(path):
                is_lost = current is None and version in new_versions  # it was moved out
            else:
                is_lost = is_destroyed(path, version, current)
            if is_lost:
                candidates.append(path)
        paths_by_root: dict[str, list[str]] = {}
        for path in candidates:
            paths_by_root.setdefault(find_excluded_root(tree, path) or path, []).append(path)
        for root, paths in paths_by_root.items():
            yield from paths if len(paths) <= _MAX_LOST_PATHS_PER_ROOT else [root]
        for path in replay.unsaved_removals:
            if not (find_excluded_root(tree, path) or exclusions.has_excluded_name(path)):
                yield path


def find_excluded_root(tree: Tree, path: str) -> str | None:
    """Return `path` or the directory above it that `tree` excludes, if there is one."""
    return next((p for p in (path, *iter_parents(path)) if has_kind("left out", tree.get(p))), None)


def _fold_path(path: str) -> str:
    """Normalize `path` as a file system that ignores case and composition would."""
    return normalize("NFC", path).casefold()
