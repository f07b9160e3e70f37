"""The sums from which every metric is derived."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from outlast.core.messages import Usage

BUCKET_SECONDS = 900
"""Every time zone's offset is a multiple of this, so a bucket lies within one local day."""

Grouping = Literal["agent", "model", "tool"]


class Sums(Struct, array_like=True, gc=False):
    count: int = 0
    failures: int = 0
    duration_count: int = 0
    """The number of durations in `seconds`."""
    seconds: float = 0.0
    tokens: int = 0
    cost: float = 0.0
    unpriced_count: int = 0
    """The number of requests that `cost` omits."""

    @property
    def mean_seconds(self) -> float | None:
        return self.seconds / self.duration_count if self.duration_count else None

    def add_duration(self, seconds: float) -> None:
        self.duration_count += 1
        self.seconds += seconds

    def add_usage(self, usage: Usage) -> None:
        self.tokens += usage.input_tokens + usage.output_tokens
        if usage.cost is None:
            self.unpriced_count += 1
        else:
            self.cost += usage.cost

    def add_sums(self, other: Sums) -> None:
        self.count += other.count
        self.failures += other.failures
        self.duration_count += other.duration_count
        self.seconds += other.seconds
        self.tokens += other.tokens
        self.cost += other.cost
        self.unpriced_count += other.unpriced_count


type SumTable = dict[tuple[int, str], Sums]
"""By the number of a time bucket, and the name of a series."""


def create_table(entries: SumTable | None = None) -> SumTable:
    """Return a table that creates a missing entry on access."""
    return defaultdict(Sums, entries or {})


class SumTables(Struct):
    all: SumTable = field(default_factory=create_table)
    """One series, with an empty name. It counts only root runs, and the usage of every run."""
    agent: SumTable = field(default_factory=create_table)
    model: SumTable = field(default_factory=create_table)
    tool: SumTable = field(default_factory=create_table)


class Totals(Struct):
    """The metrics of one agent, model or tool, or of all runs."""

    name: str
    count: int
    """An agent's runs, a model's attempts at a request, or a tool's calls."""
    failures: int
    failure_rate: float
    """From 0 to 1."""
    mean_seconds: float | None
    tokens: int
    cost: float
    """In US dollars, without the `unpriced_count` requests."""
    unpriced_count: int


def merge_sums(parts: Iterable[Sums]) -> Sums:
    total = Sums()
    for part in parts:
        total.add_sums(part)
    return total


def compute_totals(name: str, parts: Iterable[Sums]) -> Totals:
    sums = merge_sums(parts)
    return Totals(
        name,
        sums.count,
        sums.failures,
        sums.failures / sums.count if sums.count else 0.0,
        sums.mean_seconds,
        sums.tokens,
        round(sums.cost, 9),
        sums.unpriced_count,
    )
