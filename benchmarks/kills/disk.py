"""A model of one directory on a disk with a volatile cache. It promises only what POSIX does.

A file's changes are durable once a flush of the file that began after them has returned. A creation
or a removal needs a flush of the directory. Any of the other changes may survive a power loss, in
any combination, and a write may be torn at each sector boundary.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

SECTOR_BYTES = 512


class Change[T](Protocol):
    def apply(self, content: T) -> None: ...

    def split(self) -> Iterator[Change[T]]:
        """Yield the parts that reach the disk atomically."""
        yield self


@dataclass(frozen=True, slots=True)
class Write(Change[bytearray]):
    offset: int
    data: bytes

    def apply(self, content: bytearray) -> None:
        content.extend(bytes(max(self.offset - len(content), 0)))
        content[self.offset : self.offset + len(self.data)] = self.data

    def split(self) -> Iterator[Write]:
        for start in range(-(self.offset % SECTOR_BYTES), len(self.data), SECTOR_BYTES):
            index = max(start, 0)
            yield Write(self.offset + index, self.data[index : start + SECTOR_BYTES])


@dataclass(frozen=True, slots=True)
class Truncation(Change[bytearray]):
    size: int

    def apply(self, content: bytearray) -> None:
        content[:] = content[: self.size].ljust(self.size, b"\0")


@dataclass(frozen=True, slots=True)
class Link(Change[dict]):
    name: str
    file: Inode[bytearray] | None
    """None removes the name."""

    def apply(self, content: dict) -> None:
        content.pop(self.name, None)
        if self.file:
            content[self.name] = self.file


class Inode[T: (bytearray, dict)]:
    """A file or a directory."""

    def __init__(self, content: T) -> None:
        self.cached = content
        self.flushed = content.copy()
        self._changes: list[Change[T]] = []
        self._flushed_count = 0

    def apply_change(self, change: Change[T]) -> None:
        change.apply(self.cached)
        self._changes.append(change)

    def start_flush(self) -> Callable[[], None]:
        """Return the function that completes a flush of the changes so far."""
        change_count = len(self._changes)

        def complete_flush() -> None:
            for change in self._changes[self._flushed_count : change_count]:
                change.apply(self.flushed)
            self._flushed_count = max(self._flushed_count, change_count)

        return complete_flush

    def lose_power(self, generator: random.Random, loss_probability: float) -> int:
        """Drop each unflushed part with `loss_probability`, and return how many were dropped."""
        parts = [part for change in self._changes[self._flushed_count :] for part in change.split()]
        surviving_parts = [part for part in parts if generator.random() >= loss_probability]
        for part in surviving_parts:
            part.apply(self.flushed)
        self.cached, self._changes, self._flushed_count = self.flushed.copy(), [], 0
        return len(parts) - len(surviving_parts)


class Disk:
    def __init__(self) -> None:
        self.directory: Inode[dict] = Inode({})

    def get_cached_files(self) -> dict[str, bytes]:
        return {name: bytes(file.cached) for name, file in self.directory.cached.items()}

    def get_flushed_files(self) -> dict[str, bytes]:
        return {name: bytes(file.flushed) for name, file in self.directory.flushed.items()}

    def lose_power(self, generator: random.Random, loss_probability: float) -> int:
        """Apply `Inode.lose_power` to the directory, and then to the files that it still has."""
        dropped_count = self.directory.lose_power(generator, loss_probability)
        files = self.directory.cached.values()
        return dropped_count + sum(file.lose_power(generator, loss_probability) for file in files)
