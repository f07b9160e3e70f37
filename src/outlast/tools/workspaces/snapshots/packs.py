"""Content-addressed storage of snapshot chunks, deduplicated across runs.

Chunks are grouped into packs. Where a pack ends depends only on the chunks' digests, so two runs
that read the same files build the same packs, and a changed file changes only its own. A pack is
named by its content and shared through hard links; see `outlast.runtime.fork_files`.
"""

import os
import secrets
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from outlast.runtime.fork_files import SHARED_DIRECTORY
from outlast.system.files import replace_atomically
from outlast.tools.workspaces.snapshots import disk

ChunkIndex = dict[bytes, tuple[int, int]]
"""The offset and size of each chunk in a file, by its digest."""

_MEAN_PACK_BYTES = 512 * 1024
_MAX_PACK_BYTES = 4 * 1024 * 1024


class PackWriter:
    """Collects the new chunks of one snapshot. Its methods block."""

    def __init__(self, run_directory: Path) -> None:
        self.packs: dict[str, ChunkIndex] = {}
        self.buffer = bytearray()
        """The chunks that are in no pack yet."""
        self.buffer_index: ChunkIndex = {}
        self._directory = run_directory / SHARED_DIRECTORY
        self._pool = run_directory.parent / SHARED_DIRECTORY
        self._digests: set[bytes] = set()

    def add_chunk(self, digest: bytes, chunk: bytes) -> None:
        if digest in self._digests:
            return
        self._digests.add(digest)
        self.buffer_index[digest] = len(self.buffer), len(chunk)
        self.buffer += chunk
        is_boundary = int.from_bytes(digest[:4]) % _MEAN_PACK_BYTES < len(chunk)
        if is_boundary or len(self.buffer) >= _MAX_PACK_BYTES:
            self.write_pack()

    def write_pack(self) -> None:
        """Move the buffer into a pack, which is the pool's file if that has the same content."""
        name = f"pack-{sha256(b''.join(self.buffer_index)).hexdigest()[:32]}"
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_name = f"partial-{secrets.token_hex(6)}"
        with replace_atomically(self._directory / name, temporary_name) as temporary_path:
            if not self._link_from_pool(name, temporary_path):
                temporary_path.write_bytes(self.buffer)
                with suppress(OSError):  # without hard links, each run has its own copy
                    self._pool.mkdir(mode=0o700, exist_ok=True)
                    (self._pool / name).hardlink_to(temporary_path)
        self.packs[name] = self.buffer_index
        self.buffer = bytearray()
        self.buffer_index = {}

    def flush(self) -> None:
        """Make the packs durable. The run that wrote a linked pack may not have done so yet."""
        if not self.packs:
            return
        with disk.open_directory(self._directory.resolve()) as directory:
            if disk.should_flush_together(len(self.packs)):
                directory.flush_file_system()
                return
            for name in self.packs:
                with (self._directory / name).open("r+b") as file:
                    os.fsync(file.fileno())
            directory.flush()
        with disk.open_directory(self._directory.parent.resolve()) as run_directory:
            run_directory.flush()

    def _link_from_pool(self, name: str, path: Path) -> bool:
        """Link `path` to the pool's pack `name`, unless that is missing or corrupt."""
        with suppress(OSError):
            path.hardlink_to(self._pool / name)
            if path.read_bytes() == self.buffer:
                return True
            (self._pool / name).unlink()
        path.unlink(missing_ok=True)
        return False
