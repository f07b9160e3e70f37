"""Restoring snapshot entries into a directory, without following symlinks."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from outlast.tools.workspaces.snapshots import disk
from outlast.tools.workspaces.snapshots.disk import (
    DirectoryHandle,
    Entry,
    Tree,
    group_by_directory,
    has_kind,
    open_directory,
)

ContentReader = Callable[[Entry], Iterable[bytes]]

_TEMPORARY_NAME = ".outlast-restoring"


def restore_paths(
    root: Path,
    current_tree: Tree,
    targets: Mapping[str, Entry | None],
    read_content: ContentReader,
) -> None:
    """Write each entry of `targets`, or remove the path if it is None.

    The children of a removed directory must be removed by `targets` too.
    """
    root.mkdir(parents=True, exist_ok=True)
    groups = group_by_directory(targets)
    modes = {
        path: current_tree[path].mode
        for path in groups
        if has_kind("folder", current_tree.get(path))
    }
    modes = {path: mode for path, mode in modes.items() if ~mode & stat.S_IRWXU}
    _set_modes(root, {path: mode | stat.S_IRWXU for path, mode in modes.items()})
    # Removals come first, since names that differ in case may be one file.
    for parent, children in reversed(groups.items()):
        if removals := [
            (p, name) for p, name in children if _needs_removal(current_tree.get(p), targets[p])
        ]:
            with open_directory(root, parent) as directory:
                for path, name in removals:
                    remove = os.rmdir if current_tree[path].kind == "folder" else os.unlink
                    remove(directory.get_child_path(name), dir_fd=directory.fd)
                    modes.pop(path, None)
    directory_modes = {path: e.mode for path, e in targets.items() if e and e.kind == "folder"}
    for parent, children in group_by_directory(directory_modes).items():
        with open_directory(root, parent) as directory:
            for _, name in children:
                with suppress(FileExistsError):
                    os.mkdir(directory.get_child_path(name), 0o700, dir_fd=directory.fd)

    _write_entries(
        root, {path: e for path, e in targets.items() if e and e.kind != "folder"}, read_content
    )
    _set_modes(root, modes | directory_modes)


def _write_entries(root: Path, files: Tree, read_content: ContentReader) -> None:
    should_flush_together = disk.should_flush_together(len(files))
    for parent, children in group_by_directory(files).items():
        with open_directory(root, parent) as directory:
            with suppress(FileNotFoundError):
                os.unlink(directory.get_child_path(_TEMPORARY_NAME), dir_fd=directory.fd)
            for path, name in children:
                _replace_entry(
                    directory, name, files[path], read_content, not should_flush_together
                )
            if not should_flush_together:
                directory.flush()
    if should_flush_together:
        with open_directory(root) as root_directory:
            root_directory.flush_file_system()


def _needs_removal(old: Entry | None, new: Entry | None) -> bool:
    return old is not None and (new is None or has_kind("folder", old) != has_kind("folder", new))


def _set_modes(root: Path, modes: Mapping[str, int]) -> None:
    for path in sorted(modes, reverse=True):
        with open_directory(root, path) as directory:
            os.chmod(directory.handle, modes[path])  # noqa: PTH101


def _replace_entry(
    directory: DirectoryHandle,
    name: str,
    entry: Entry,
    read_content: ContentReader,
    should_sync: bool,
) -> None:
    # Unlike a write in place, a rename is atomic and follows neither symlinks nor hard links.
    temporary_path = directory.get_child_path(_TEMPORARY_NAME)
    try:
        if entry.kind == "link":
            os.symlink(os.fsdecode(entry.data[0]), temporary_path, dir_fd=directory.fd)
        else:
            with directory.open(_TEMPORARY_NAME, "xb") as file:
                file.writelines(read_content(entry))
                file.flush()
                os.chmod(file.fileno() if directory.fd is not None else temporary_path, entry.mode)  # noqa: PTH101
                if should_sync:
                    os.fsync(file.fileno())
        os.replace(
            temporary_path,
            directory.get_child_path(name),
            src_dir_fd=directory.fd,
            dst_dir_fd=directory.fd,
        )
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary_path, dir_fd=directory.fd)
        raise
