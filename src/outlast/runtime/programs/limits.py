"""The limits on one program."""

import math
import sys
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from outlast.core.errors import UsageError


class LimitOptions(TypedDict, total=False):
    max_calls: int
    max_concurrency: int
    max_cpu_seconds: float
    max_sleep_seconds: float
    max_memory_bytes: int
    max_output_length: int


@dataclass(frozen=True, slots=True)
class ProgramLimits:
    max_calls: int = 5000
    """Tool calls and sleeps, each of which is a journaled step."""
    max_concurrency: int = 50
    max_cpu_seconds: float = 30.0
    """The time that the interpreter executes, without that of calls and waits."""
    max_sleep_seconds: float = 600.0
    """The sum of all sleeps."""
    max_memory_bytes: int = 256 << 20
    max_output_length: int = 100_000
    """The characters that are retained of the printed text, and of the returned value."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_duration = name.endswith("_seconds")
            is_number = type(value) is int or (is_duration and type(value) is float)
            if not (is_number and 0 < value < math.inf):
                expected = "a finite number" if is_duration else "an int"
                raise UsageError(f"code_mode: {name} must be {expected} > 0, got {value!r}.")


def estimate_expanded_size(value: object, instance_class: type[Any]) -> int:
    """Return the bytes that `value` takes once each shared reference has become a copy.

    That can be exponential in the memory that it takes now, so each object is visited once.
    An `instance_class` object counts as its `attributes`.
    """
    # An entry retains its object, whose id could otherwise be reused.
    sizes: dict[int, tuple[object, int]] = {}

    def estimate_size(item: object) -> int:
        if isinstance(item, instance_class):
            children = [item.attributes]
        elif isinstance(item, dict):
            children = [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            children = [*item]
        else:
            return sys.getsizeof(item)
        return sys.getsizeof(item) + sum(map(get_size, children))

    def get_size(item: object) -> int:
        if id(item) not in sizes:
            sizes[id(item)] = item, estimate_size(item)
        return sizes[id(item)][1]

    return get_size(value)
