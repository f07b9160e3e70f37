"""Finding the excluded files that a call destroyed, where no broker observes it. It blocks."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from outlast.tools.workspaces import exclusions
from outlast.tools.workspaces.write_log import FileVersion, get_file_version


class Listing(msgspec.Struct, array_like=True, gc=False):
    """The entries of one excluded directory. A stat of every file would slow each command."""

    ctime_ns: int | None = None
    """While the directory has this ctime, it has the same names."""
    file_names: list[bytes] = []
    directory_names: list[bytes] = []
    versions: dict[bytes, FileVersion] = {}
    """The files whose content is checked too."""


Inventory = dict[bytes, Listing]
"""Listings keyed by directory path, relative to the workspace."""


def take_inventory(root: Path, paths: Iterable[str], previous: Inventory) -> Inventory:
    """List the files at and under the excluded `paths`, reusing what is current in `previous`."""
    inventory: Inventory = {}
    root_prefix = bytes(root) + b"/"

    def add_version(listing: Listing, directory: bytes, name: bytes) -> None:
        version = get_file_version(b"%b%b/%b" % (root_prefix, directory, name))
        if version and version.has_content:
            listing.versions[name] = version

    for path in paths:
        if exclusions.is_generated_path(path):
            continue
        version = get_file_version(root / path)
        if not version:
            continue
        parent, _, name = os.fsencode(path).rpartition(b"/")
        if not stat.S_ISDIR(version.mode):
            add_version(inventory.setdefault(parent, Listing()), parent, name)
            continue
        directories = [os.fsencode(path)]
        for directory in directories:
            with suppress(OSError):
                listing = _list_directory(root_prefix + directory, previous.get(directory))
                inventory[directory] = listing
                directories += (b"%b/%b" % (directory, child) for child in listing.directory_names)
                for file_name in listing.file_names if name.lower() == b".cache" else ():
                    add_version(listing, directory, file_name)
    return inventory


def _list_directory(path: bytes, previous: Listing | None) -> Listing:
    listing = Listing(_get_ctime_ns(path))
    if previous and previous.ctime_ns == listing.ctime_ns:
        return Listing(previous.ctime_ns, previous.file_names, previous.directory_names)
    with os.scandir(path) as children:
        for child in children:
            if not child.is_dir(follow_symlinks=False):
                listing.file_names.append(child.name)
            elif not exclusions.is_generated_path(os.fsdecode(child.name)):
                listing.directory_names.append(child.name)
    return listing


def _get_ctime_ns(path: bytes) -> int:
    """On Windows the ctime is the time of creation, so the mtime counts too."""
    result = os.lstat(path)
    return max(result.st_ctime_ns, result.st_mtime_ns)


def read_inventory(path: Path) -> Inventory:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(path.read_bytes(), type=Inventory)
    return {}


def find_destroyed_paths(root: Path, inventory: Inventory) -> list[str]:
    """Return the paths in `inventory` that were removed or changed since it was taken."""
    destroyed_paths: set[str] = set()
    root_prefix = bytes(root) + b"/"
    for directory, listing in inventory.items():
        current_names: list[bytes] = []
        with suppress(OSError):
            if listing.file_names:
                current_names = _list_directory(root_prefix + directory, listing).file_names
        if current_names is not listing.file_names:
            removed_names = set(listing.file_names).difference(current_names)
            destroyed_paths.update(_join_path(directory, name) for name in removed_names)
        for name, version in listing.versions.items():
            path = _join_path(directory, name)
            if is_destroyed(path, version, get_file_version(f"{root}/{path}")):
                destroyed_paths.add(path)
    return sorted(destroyed_paths)


def is_destroyed(path: str, original: FileVersion, current: FileVersion | None) -> bool:
    """Every commit replaces a repository's index and refs, so only a removal counts there."""
    if current is None or exclusions.is_version_control_path(path):
        return current is None
    return current._replace(mode=original.mode) != original


def _join_path(directory: bytes, name: bytes) -> str:
    return os.fsdecode(b"%b/%b" % (directory, name)).removeprefix("/")
