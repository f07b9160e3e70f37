"""A run's snapshots. Each is one file that never changes, and the packs that it names.

The file holds the new chunks that fill no pack, then a manifest of what differs from its parent,
then the manifest's offset. So a small change costs one flush. Format 1 has no packs.
"""

import os
import secrets
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec

from outlast.core.errors import OutlastError
from outlast.runtime.fork_files import SHARED_DIRECTORY
from outlast.system.files import write_atomically
from outlast.tools.workspaces.snapshots import disk, scanning
from outlast.tools.workspaces.snapshots.disk import Entry, FileStat, Tree, has_kind
from outlast.tools.workspaces.snapshots.packs import ChunkIndex, PackWriter
from outlast.tools.workspaces.write_log import FileVersion

MAX_FILE_BYTES = 100_000_000
MAX_TOTAL_BYTES = 2_000_000_000

_CHUNK_BYTES = 256 * 1024
_MIN_FINAL_PACK_BYTES = 64 * 1024
_UNTRUSTED_CTIME = -1


class SnapshotError(OutlastError):
    """A snapshot cannot be taken or restored."""


class Edit(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None


class Comparison(NamedTuple):
    """A scan of the workspace, beside the snapshot before it."""

    edits: Sequence[Edit]
    old_tree: Tree
    old_stats: Mapping[str, FileStat]
    new_stats: Mapping[str, FileStat | Entry]

    def get_old_version(self, path: str) -> FileVersion | None:
        return _get_version(self.old_stats.get(path))

    def get_new_version(self, path: str) -> FileVersion | None:
        return _get_version(self.new_stats.get(path))


class Attribution(msgspec.Struct, array_like=True):
    """Who made a snapshot's edits. Those that it does not list are the run's."""

    external_paths: set[bytes] = set()
    """The run did not change these."""
    mixed_paths: set[bytes] = set()
    """Both the run and another process changed these."""
    lost_paths: set[bytes] = set()
    """Here the run removed or changed content that no snapshot has."""


class _Manifest(msgspec.Struct, array_like=True):
    """Paths are bytes here, since not every name is valid text."""

    parent: str | None
    edits: list[tuple[bytes, Entry | None, Entry | None]]
    stamps: dict[bytes, FileStat | None]
    chunks: ChunkIndex
    packs: dict[str, ChunkIndex] = {}
    attribution: Attribution = msgspec.field(default_factory=Attribution)


class SnapshotStore:
    """The snapshots of one run. All methods do blocking I/O."""

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / "snapshots"
        self._packs_directory = run_directory / SHARED_DIRECTORY
        self._manifests: dict[str, _Manifest] = {}
        self._chunks: dict[bytes, tuple[Path, int, int]] = {}
        # The worker thread of a cancelled call keeps running.
        self._lock = threading.Lock()
        self._head: str | None = None
        self._tree: dict[str, Entry] = {}
        self._file_stats: dict[str, FileStat] = {}
        """A path's entry in the tree is current for as long as the path has this `FileStat`."""
        self._unsaved_paths: set[str] = set()

    def get_first_id(self) -> str | None:
        self._load_manifests()
        return min(self._manifests, default=None)

    def remove_partial_files(self) -> None:
        """Remove the partial files that a crash left behind."""
        for directory in (self.directory, self._packs_directory):
            for path in directory.glob("partial-*"):
                path.unlink(missing_ok=True)

    def get_edits(self, id: str) -> list[Edit]:
        """Return the differences between snapshot `id` and its parent."""
        return [
            Edit(os.fsdecode(path), old, new) for path, old, new in self._get_manifest(id).edits
        ]

    def get_attribution(self, id: str) -> Attribution:
        return self._get_manifest(id).attribution

    def get_tree(self, id: str) -> Tree:
        with self._lock:
            self._load_tree(id)
            return dict(self._tree)

    def read_chunks(self, entry: Entry) -> Iterator[bytes]:
        for digest in entry.data:
            if digest not in self._chunks:
                raise self._build_corruption_error()
            path, offset, size = self._chunks[digest]
            chunk = b""
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                file.seek(offset)
                chunk = file.read(size)
            if sha256(chunk).digest() != digest:
                raise self._build_corruption_error()
            yield chunk

    def take_snapshot(
        self,
        root: Path,
        parent: str | None,
        until: int | None = None,
        attribute: Callable[[Comparison], Attribution] | None = None,
    ) -> str:
        """Snapshot `root`, and return the id: `parent` itself if nothing differs.

        Files that changed later than `until`, in nanoseconds, count as unchanged. The snapshot
        stores the result of `attribute`.
        """
        with self._lock:
            self._load_tree(parent)
            start_time_ns = time.time_ns()
            scan_results = scanning.scan_workspace(root, self._tree)
            file_stats = self._file_stats
            tree = self._tree
            stale = {
                p: s for p, s in scan_results.items() if s != file_stats.get(p) and s != tree.get(p)
            }
            if until is not None:
                stale = {path: s for path, s in stale.items() if not _is_changed_after(s, until)}
            new_entries: dict[str, Entry | None] = dict.fromkeys(tree.keys() - scan_results.keys())
            writer = PackWriter(self.directory.parent)
            size_limit = _compute_size_limit(scan_results.values()) if stale else 0
            new_entries.update(self._read_entries(root, stale, size_limit, writer))
            edits = [Edit(p, tree.get(p), e) for p, e in new_entries.items() if e != tree.get(p)]
            comparison = Comparison(edits, tree, file_stats, scan_results)
            attribution = attribute(comparison) if attribute else Attribution()
            # Attribution after a crash starts from the stored versions, so they must be current.
            must_save = bool(edits or attribution.lost_paths or not parent) or any(
                comparison.get_old_version(path) != comparison.get_new_version(path)
                for path, entry in new_entries.items()
                if entry != disk.UNREADABLE
            )
            self._head = "changing"  # if saving fails, the next snapshot starts from the disk
            for path, entry in new_entries.items():
                is_readable = entry not in (None, disk.UNREADABLE)
                _set_or_remove(tree, path, entry)
                _set_or_remove(
                    file_stats,
                    path,
                    _get_stored_stat(stale[path], start_time_ns) if is_readable else None,
                )
            self._unsaved_paths.update(new_entries)
            if parent and not must_save:
                self._head = parent
            else:
                with self._translate_write_errors():
                    self._head = self._save_snapshot(writer, parent, edits, attribution)
            return self._head

    def _read_entries(
        self, root: Path, stale: dict[str, FileStat | Entry], size_limit: int, writer: PackWriter
    ) -> Iterator[tuple[str, Entry | None]]:
        """Yield the entry of each stale path, in an order that is the same for every run."""
        for parent, children in disk.group_by_directory(stale).items():
            with ExitStack() as stack:
                directory = None
                for path, name in sorted(children):
                    try:
                        if isinstance(file_stat := stale[path], Entry):
                            yield path, file_stat
                            continue
                        directory = directory or stack.enter_context(
                            disk.open_directory(root, parent)
                        )
                        limit = (
                            MAX_FILE_BYTES if has_kind("file", self._tree.get(path)) else size_limit
                        )
                        yield path, self._read_entry(directory, name, file_stat, limit, writer)
                    except FileNotFoundError:
                        yield path, None
                    except OSError:
                        yield path, disk.UNREADABLE

    def _read_entry(
        self,
        directory: disk.DirectoryHandle,
        name: str,
        file_stat: FileStat,
        size_limit: int,
        writer: PackWriter,
    ) -> Entry:
        mode, size, mtime_ns = file_stat[:3]
        if stat.S_ISDIR(mode):
            return Entry("folder", stat.S_IMODE(mode))
        if stat.S_ISLNK(mode):
            target = os.readlink(directory.get_child_path(name), dir_fd=directory.fd)
            return Entry("link", 0, (os.fsencode(target),))
        if not stat.S_ISREG(mode):
            return disk.SPECIAL
        if size > size_limit:
            return Entry("left out", 0, (b"%d %d" % (size, mtime_ns),), "it is too large")
        digests = []
        with directory.open(name, "rb") as file:
            while size > 0 and (chunk := file.read(min(size, _CHUNK_BYTES))):
                size -= len(chunk)
                digests.append(digest := sha256(chunk).digest())
                if digest not in self._chunks:
                    with self._translate_write_errors():
                        writer.add_chunk(digest, chunk)
        return Entry("file", mode & 0o777, tuple(digests))

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Raise SnapshotError for a store write error, to distinguish it from a workspace read
        error.
        """
        try:
            yield
        except OSError as error:
            raise SnapshotError(f"{self.directory} can't be written: {error}.") from None

    def _save_snapshot(
        self, writer: PackWriter, parent: str | None, edits: list[Edit], attribution: Attribution
    ) -> str:
        if not parent and len(writer.buffer) >= _MIN_FINAL_PACK_BYTES:
            writer.write_pack()
        writer.flush()
        manifest = _Manifest(
            parent,
            [(os.fsencode(path), old, new) for path, old, new in edits],
            {os.fsencode(path): self._file_stats.get(path) for path in self._unsaved_paths},
            writer.buffer_index,
            writer.packs,
            attribution,
        )
        id = f"{len(self._manifests):08}-{secrets.token_hex(6)}"
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        snapshot_path = self.directory / id
        with write_atomically(snapshot_path, f"partial-{id}") as file:
            file.write(writer.buffer)
            file.write(msgspec.msgpack.encode(manifest) + len(writer.buffer).to_bytes(8))
        # The first snapshot may also be the first use of the directories that lead to it.
        for path in snapshot_path.parents[: 1 if self._manifests else 4]:
            with suppress(OSError), disk.open_directory(path.resolve()) as directory:
                directory.flush()
        self._index_manifest(id, manifest)
        self._unsaved_paths.clear()
        return id

    def _load_tree(self, id: str | None) -> None:
        if id and id == self._head:
            return
        self._load_manifests()
        chain = []
        ancestor_id = id
        while ancestor_id:
            chain.append(self._get_manifest(ancestor_id))
            ancestor_id = chain[-1].parent
        self._head, self._tree, self._file_stats, self._unsaved_paths = id, {}, {}, set()
        for manifest in reversed(chain):
            for path, _, entry in manifest.edits:
                _set_or_remove(self._tree, os.fsdecode(path), entry)
            for path, file_stat in manifest.stamps.items():
                _set_or_remove(self._file_stats, os.fsdecode(path), file_stat)

    def _get_manifest(self, id: str) -> _Manifest:
        if id not in self._manifests:
            self._load_manifests()
        if id not in self._manifests:
            raise self._build_corruption_error()
        return self._manifests[id]

    def _load_manifests(self) -> None:
        for path in self.directory.glob("[0-9]*"):
            if path.name not in self._manifests:
                # A corrupt snapshot raises an error only when it is requested.
                with suppress(OSError, ValueError, OverflowError), path.open("rb") as file:
                    end = file.seek(-8, os.SEEK_END)
                    start = file.seek(int.from_bytes(file.read()))
                    encoded = file.read(end - start)
                    self._index_manifest(path.name, msgspec.msgpack.decode(encoded, type=_Manifest))

    def _index_manifest(self, id: str, manifest: _Manifest) -> None:
        self._manifests[id] = manifest
        indexes = {self._packs_directory / name: index for name, index in manifest.packs.items()}
        for path, index in (indexes | {self.directory / id: manifest.chunks}).items():
            self._chunks.update((digest, (path, *extent)) for digest, extent in index.items())

    def _build_corruption_error(self) -> SnapshotError:
        return SnapshotError(
            f"A snapshot in {self.directory} is missing or damaged. "
            "Bring that folder back from a backup, or go on in a new run."
        )


def _compute_size_limit(scan_results: Iterable[FileStat | Entry]) -> int:
    """Return the largest file size for which all files up to that size fit in MAX_TOTAL_BYTES."""
    sizes = [s[1] for s in scan_results if not isinstance(s, Entry) and s[1] <= MAX_FILE_BYTES]
    if sum(sizes) <= MAX_TOTAL_BYTES:
        return MAX_FILE_BYTES
    sizes.sort()
    return next(s for s, t in zip(sizes, accumulate(sizes), strict=True) if t > MAX_TOTAL_BYTES) - 1


def _get_stored_stat(file_stat: FileStat | Entry, now_ns: int) -> FileStat | None:
    """Return `file_stat`, with a ctime that matches no scan if it is within the current clock tick.

    Such a file could change again without a change to its timestamps.
    """
    if isinstance(file_stat, Entry):
        return None
    changed_ns = max(file_stat[2:4])
    # FAT timestamps have a resolution of two seconds.
    tick_ns = 50_000_000 if changed_ns % 1_000_000_000 else 2_100_000_000
    return (
        file_stat
        if changed_ns < now_ns - tick_ns
        else (*file_stat[:3], _UNTRUSTED_CTIME, file_stat[4])
    )


def _get_version(file_stat: FileStat | Entry | None) -> FileVersion | None:
    if not isinstance(file_stat, tuple):
        return None
    mode, size, mtime_ns, _, inode = file_stat
    return FileVersion.create(inode, mode, size, mtime_ns)


def _is_changed_after(file_stat: FileStat | Entry, time_ns: int) -> bool:
    return (
        not isinstance(file_stat, Entry)
        and not stat.S_ISDIR(file_stat[0])
        and max(file_stat[2:4]) > time_ns
    )


def _set_or_remove[T](values: dict[str, T], path: str, value: T | None) -> None:
    if value is None:
        values.pop(path, None)
    else:
        values[path] = value
