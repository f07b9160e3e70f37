"""Listing a workspace: the `stat` fields of each path, or the reason why snapshots exclude it."""

import os
import stat
from contextlib import suppress
from itertools import islice
from pathlib import Path

from outlast.tools.workspaces import exclusions
from outlast.tools.workspaces.snapshots import disk
from outlast.tools.workspaces.snapshots.disk import (
    IGNORED,
    TOO_MANY_ENTRIES,
    DirectoryHandle,
    Entry,
    FileStat,
    Tree,
)


def scan_workspace(root: Path, previous_tree: Tree) -> dict[str, FileStat | Entry]:
    """List everything under `root`. `previous_tree` is the last snapshot."""
    scanner = _Scanner(previous_tree)
    with suppress(FileNotFoundError), disk.open_directory(root) as directory:
        scanner.scan_directory(directory, "", depth=0)
    return scanner.results


class _Scanner:
    def __init__(self, previous_tree: Tree) -> None:
        self.results: dict[str, FileStat | Entry] = {}
        self._previous_tree = previous_tree

    def scan_directory(
        self, directory: DirectoryHandle, path: str, depth: int, is_environment_part: bool = False
    ) -> int:
        """Add the paths under `path`, and return how many count toward its parent's limit."""
        with os.scandir(directory.handle) as listing:
            children = {child.name: child for child in listing}
        has_environment = exclusions.has_environment(children)
        if not path or self._is_included(path):
            # An environment created in one of the project's directories must not hide its files.
            is_excluded = False
        elif is_environment_part:
            is_excluded = not any(map(_is_project_entry, children.values()))
        else:
            is_excluded = has_environment and exclusions.has_only_environment(children)
        if is_excluded:
            self.results[path] = IGNORED
            return 0
        prefix = path and f"{path}/"
        start_index = len(self.results)
        entry_count = len(children)
        for name, child in children.items():
            child_path = prefix + name
            is_part = has_environment and name in exclusions.ENVIRONMENT_PARTS
            is_installed = (is_part and not _may_hold_source(child, children)) or (
                is_environment_part and exclusions.is_installed_name(name)
            )
            if exclusions.is_excluded_name(name) or (
                is_installed and not self._is_included(child_path)
            ):
                self.results[child_path] = IGNORED
            elif (
                self._previous_tree.get(child_path) == TOO_MANY_ENTRIES
            ):  # to rescan would slow every call
                self.results[child_path] = TOO_MANY_ENTRIES
            else:
                entry_count += self._scan_child(directory, child, child_path, depth, is_part)
        if path and entry_count > disk.MAX_DIRECTORY_ENTRIES:
            self._exclude_bulk_data(path, start_index)
            return 0
        return entry_count

    def _scan_child(
        self, parent: DirectoryHandle, child: os.DirEntry[str], path: str, depth: int, is_part: bool
    ) -> int:
        try:
            info = child.stat(follow_symlinks=False)
            self.results[path] = (
                info.st_mode,
                info.st_size,
                info.st_mtime_ns,
                info.st_ctime_ns,
                info.st_ino,
            )
            if stat.S_ISDIR(info.st_mode) and depth >= disk.MAX_DEPTH:
                self.results[path] = disk.TOO_DEEP
            elif stat.S_ISDIR(info.st_mode):
                with parent.open_child(child.name) as directory:
                    return self.scan_directory(directory, path, depth + 1, is_part)
        except FileNotFoundError:
            self.results.pop(path, None)
        except OSError:
            self.results[path] = disk.UNREADABLE
        return 0

    def _is_included(self, path: str) -> bool:
        """Return True if the previous snapshot has the content of `path`."""
        return self._previous_tree.get(path, IGNORED).kind != "left out"

    def _exclude_bulk_data(self, directory_path: str, start_index: int) -> None:
        """Exclude the directory's paths, except source files and those that were included."""
        paths = list(islice(reversed(self.results), len(self.results) - start_index))
        retained = {
            path
            for path in paths
            if self._is_included(path) or exclusions.is_source_name(path.rpartition("/")[2])
        }
        retained |= {parent for path in retained for parent in disk.iter_parents(path)}
        for path in paths:
            if path.rpartition("/")[0] not in retained:
                del self.results[path]
            elif path not in retained and self.results[path] != IGNORED:
                self.results[path] = TOO_MANY_ENTRIES
        if not retained:
            self.results[directory_path] = TOO_MANY_ENTRIES


def _is_project_entry(entry: os.DirEntry[str]) -> bool:
    """Return True if `entry`, in a directory such as `lib`, is not the virtual environment's."""
    name = entry.name
    if entry.is_dir(follow_symlinks=False):
        return not (exclusions.is_installed_name(name) or exclusions.is_excluded_name(name))
    return exclusions.is_source_name(name)


def _may_hold_source(part: os.DirEntry[str], siblings: dict[str, os.DirEntry[str]]) -> bool:
    """Return True if a project may share `part`, such as `bin`, with a virtual environment."""
    return "pyvenv.cfg" in siblings and part.is_dir(follow_symlinks=False)
