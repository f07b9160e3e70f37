"""Looking up paths in the bytes of a git index, version 2 or 3, without running git. No I/O."""

import hashlib
from collections.abc import Iterable

_ASSUME_UNCHANGED_FLAG = 0x80
_SHA1_BYTES = 20


def find_index_entry(index: bytes, path: bytes) -> int | None:
    """Return the offset of the flags of the entry for `path`, or None if it is not tracked."""
    # An entry ends with two bytes of flags, which hold the path's length, and then the path.
    offset = index.find(len(path).to_bytes(2) + path + b"\0")
    return offset if offset > 0 else None


def mark_unchanged(index: bytes, paths: Iterable[bytes]) -> bytes:
    """Return `index` as `git update-index --assume-unchanged PATHS` would leave it."""
    offsets = [offset for path in paths if (offset := find_index_entry(index, path))]
    if not offsets:
        return index
    marked = bytearray(index)
    for offset in offsets:
        marked[offset] |= _ASSUME_UNCHANGED_FLAG
    if index.endswith(hashlib.sha1(index[:-_SHA1_BYTES]).digest()):
        marked[-_SHA1_BYTES:] = hashlib.sha1(marked[:-_SHA1_BYTES]).digest()
    return bytes(marked)
