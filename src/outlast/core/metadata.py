"""A run's metadata: the JSON object that identifies its caller.

Values are compared by JSON type and value. Python's `==` is unsuitable, because `1 == True`.
"""

import json
import math
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NoReturn

from outlast.core.errors import UsageError
from outlast.core.text import sanitize_for_storage, truncate_to_line

Metadata = Mapping[str, Any]

MAX_METADATA_BYTES = 65_536
MAX_METADATA_KEYS = 100
MAX_METADATA_DEPTH = 32
_MAX_INTEGER_BITS = 1024


def _reject_mutation(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A run's metadata is read-only. Modify a copy.deepcopy() of it instead.")


# These subclass dict and list, so that they equal their source and any JSON encoder accepts them.
class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


NO_METADATA: Metadata = _ReadOnlyDict()


def freeze_metadata(metadata: Metadata | None) -> Metadata:
    """Return a copy of `metadata` that is read-only at every level."""
    return _freeze_value(metadata) if metadata else NO_METADATA


def _freeze_value(value: Any) -> Any:
    if isinstance(value, dict):
        return _ReadOnlyDict({key: _freeze_value(item) for key, item in value.items()})
    return _ReadOnlyList(map(_freeze_value, value)) if isinstance(value, list) else value


def normalize_metadata(metadata: object) -> dict[str, Any]:
    """Return a copy of `metadata` in built-in types. Raise UsageError unless it can be stored."""
    if not isinstance(metadata, Mapping):
        raise UsageError(
            "metadata must be a JSON object, as in metadata={'user': 'ana'}; "
            f"got {type(metadata).__name__}."
        )
    if len(metadata) > MAX_METADATA_KEYS:
        raise UsageError(
            f"metadata must have at most {MAX_METADATA_KEYS} keys, got {len(metadata):,}. "
            "Nest the values that you do not filter by under one key."
        )
    normalizer = _Normalizer()
    normalized: dict[str, Any] = normalizer.copy_value(metadata, ())
    _validate_size(len(json.dumps(normalized, ensure_ascii=False, separators=(",", ":")).encode()))
    return normalized


type _Path = tuple[str | int, ...]


class _Normalizer:
    def __init__(self) -> None:
        self._min_byte_count = 0
        """A lower bound on the encoded size, so that a huge value is rejected early."""

    def copy_value(self, value: object, path: _Path) -> Any:
        self._count_bytes(1)
        if len(path) > MAX_METADATA_DEPTH:
            problem = f"is nested over {MAX_METADATA_DEPTH} levels deep, or contains itself"
            raise _build_error(path[:1], problem)
        match value:
            case None | bool():
                return value
            case str():
                return self._copy_text(value, path)
            case int() if value.bit_length() <= _MAX_INTEGER_BITS:
                return int(value)
            case float() if math.isfinite(value):
                return float(value)
            case int() | float():
                raise _build_error(path, "is NaN, infinite or too large for a JSON number")
            case list() | tuple():
                return [self.copy_value(item, (*path, index)) for index, item in enumerate(value)]
            case Mapping():
                return {
                    self._copy_key(key, path): self.copy_value(item, (*path, key))
                    for key, item in value.items()
                }
        raise _build_error(path, f"has the type {type(value).__name__}, which is not JSON")

    def _copy_key(self, key: object, path: _Path) -> str:
        if not isinstance(key, str):
            raise _build_error(path, f"has the key {truncate_to_line(repr(key))}, which is no str")
        return self._copy_text(key, (*path, key))

    def _copy_text(self, text: str, path: _Path) -> str:
        self._count_bytes(len(text))
        if sanitize_for_storage(text) != text:
            raise _build_error(path, "contains a NUL character or a lone surrogate")
        return str.__str__(text)

    def _count_bytes(self, byte_count: int) -> None:
        self._min_byte_count += byte_count
        _validate_size(self._min_byte_count)


def _validate_size(byte_count: int) -> None:
    if byte_count > MAX_METADATA_BYTES:
        raise UsageError(
            f"metadata is over {MAX_METADATA_BYTES:,} bytes as JSON. "
            "Store an id in it, and load the rest in deps_factory."
        )


def _build_error(path: _Path, problem: str) -> UsageError:
    subscripts = truncate_to_line("".join(f"[{part!r}]" for part in path), 200)
    return UsageError(
        f"metadata{subscripts} {problem}. "
        "Use only text, finite numbers, booleans, None, lists, and dicts with str keys."
    )


def compute_digests(metadata: Metadata) -> list[str]:
    """Return a hash of each key with its value. Journals store these, so they must never change."""
    return [
        blake2b(_encode_canonically([key, value]).encode(), digest_size=16).hexdigest()
        for key, value in metadata.items()
    ]


def includes_metadata(metadata: Metadata, subset: Metadata) -> bool:
    """Return True if `metadata` has every key of `subset`, with the same value."""
    return all(
        key in metadata and _encode_canonically(metadata[key]) == _encode_canonically(value)
        for key, value in subset.items()
    )


def is_same_metadata(first: Metadata, second: Metadata) -> bool:
    return len(first) == len(second) and includes_metadata(first, second)


def _encode_canonically(value: Any) -> str:
    return json.dumps(_unify_numbers(value), sort_keys=True, separators=(",", ":"))


def _unify_numbers(value: Any) -> Any:
    """Return `value` with 1 in place of 1.0, since JSON has only one type of number."""
    match value:
        case float() if value.is_integer():
            return int(value)
        case list() | tuple():
            return list(map(_unify_numbers, value))
        case Mapping():
            return {key: _unify_numbers(item) for key, item in value.items()}
    return value
