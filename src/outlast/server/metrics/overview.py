"""The overview's time axis, series and totals."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo
from functools import cache

from msgspec import Struct

from outlast.server.metrics.sums import (
    BUCKET_SECONDS,
    Grouping,
    Sums,
    SumTable,
    Totals,
    compute_totals,
    merge_sums,
)

_MAX_PLOT_COUNT = 6


class Plot(Struct):
    """One agent, model or tool, or the sum of the least frequent ones. A list has every slot."""

    name: str
    count: list[int]
    failures: list[int]
    mean_seconds: list[float | None]
    tokens: list[int]
    cost: list[float]


class Overview(Struct):
    start: int
    """The Unix time at which the first slot starts."""
    width: int
    """The seconds in a slot, unless daylight saving time starts or ends in it."""
    slots: int
    slot_starts: list[int]
    """The Unix time at which each slot starts."""
    uncounted: int
    """If it is not 0, up to this many runs of the period are not included yet."""
    series: dict[str, dict[str, dict[str, list[float]]]]
    """Under `all` and the value of `by`, by name and then by metric, the sum in each slot."""
    total: Totals
    groups: list[Totals]
    """One for each agent, model or tool, most frequent first."""
    plots: list[Plot]


class TimeAxis:
    """The slots of the last `days`, the last of which contains the present."""

    def __init__(self, days: int, zone: tzinfo) -> None:
        slot_hours = 1 if days <= 2 else 6 if days <= 14 else 24
        self.width = slot_hours * 3600
        now = datetime.fromtimestamp(time.time(), zone)
        hour = now.hour - now.hour % slot_hours
        current = now.replace(hour=hour, minute=0, second=0, microsecond=0)
        offsets = range(1 - days * 24 // slot_hours, 2)
        if slot_hours == 1:  # a local hour may be skipped or repeated
            times = [current.timestamp() + offset * self.width for offset in offsets]
        else:  # `datetime` adds wall clock time
            times = [
                (current + timedelta(0, offset * self.width)).timestamp() for offset in offsets
            ]
        *self.slot_starts, self.end = map(int, times)
        self.start = self.slot_starts[0]

    def find_slot(self, bucket: int) -> int | None:
        timestamp = bucket * BUCKET_SECONDS
        is_within = self.start <= timestamp < self.end
        return bisect_right(self.slot_starts, timestamp) - 1 if is_within else None


class SlotSeries:
    """Sums by name and by slot."""

    def __init__(self, axis: TimeAxis) -> None:
        self._find_slot = cache(axis.find_slot)
        self.by_name: dict[str, list[Sums]] = defaultdict(
            lambda: [Sums() for _ in axis.slot_starts]
        )

    def add_table(self, table: SumTable) -> None:
        for (bucket, name), sums in table.items():
            slot = self._find_slot(bucket)
            if slot is not None:
                self.by_name[name][slot].add_sums(sums)


def build_overview(
    axis: TimeAxis, overall: SlotSeries, grouping: Grouping, grouped: SlotSeries, uncounted: int
) -> Overview:
    groups = [compute_totals(name, slots) for name, slots in grouped.by_name.items()]
    groups.sort(key=lambda totals: (-totals.count, totals.name))
    plotted = [(totals.name, grouped.by_name[totals.name]) for totals in groups]
    if len(plotted) > _MAX_PLOT_COUNT:
        others = [slots for _, slots in plotted[_MAX_PLOT_COUNT - 1 :]]
        plotted[_MAX_PLOT_COUNT - 1 :] = [("others", [*map(merge_sums, zip(*others, strict=True))])]
    return Overview(
        axis.start,
        axis.width,
        len(axis.slot_starts),
        axis.slot_starts,
        uncounted,
        {"all": _list_metrics(overall), grouping: _list_metrics(grouped)},
        compute_totals("", overall.by_name.get("", ())),
        groups,
        [_build_plot(name, slots) for name, slots in plotted],
    )


def _list_metrics(series: SlotSeries) -> dict[str, dict[str, list[float]]]:
    return {
        name: {
            metric: [round(getattr(sums, metric), 9) for sums in slots]
            for metric in Sums.__struct_fields__
        }
        for name, slots in series.by_name.items()
    }


def _build_plot(name: str, slots: Sequence[Sums]) -> Plot:
    return Plot(
        name,
        [sums.count for sums in slots],
        [sums.failures for sums in slots],
        [sums.mean_seconds for sums in slots],
        [sums.tokens for sums in slots],
        [sums.cost for sums in slots],
    )
