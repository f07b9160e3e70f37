"""The metrics that a run's page shows, from the same fold as the overview's."""

from collections.abc import Sequence
from typing import override

from msgspec import Struct, field

from outlast.core import events as e
from outlast.server.metrics.aggregation import CallTime, RunFold
from outlast.server.metrics.sums import (
    Sums,
    SumTable,
    SumTables,
    Totals,
    compute_totals,
    create_table,
)


class CallMetrics(Struct):
    seconds: float | None = None
    """The total of `attempt_seconds`, or None if no duration is known."""
    attempt_seconds: list[float | None] = []
    """For each attempt that has ended, its duration, or None if a crash cut it off."""


class RunMetrics(Struct):
    calls: dict[str, CallMetrics]
    """By id, the calls that have changed since the previous message."""
    reply_seconds: list[tuple[int, float]]
    """The `seq` of each new reply, and the duration of the attempt that produced it."""
    agents: list[Totals]
    models: list[Totals]
    children: Totals
    """The usage of the child runs, which `agents` and `models` do not include."""


class RunMetricsFold(RunFold):
    """Also retains the duration of each attempt and reply, including those that a fork copied."""

    tables: SumTables = field(default_factory=SumTables)
    child_sums: Sums = field(default_factory=Sums)
    call_metrics: dict[str, CallMetrics] = field(default_factory=dict)
    changed_calls: dict[str, CallMetrics] = field(default_factory=dict)
    new_reply_seconds: list[tuple[int, float]] = field(default_factory=list)

    def update_metrics(self, events: Sequence[e.Event]) -> RunMetrics:
        """Apply the run's next `events`. Return the totals, and the durations that they add."""
        self.changed_calls, self.new_reply_seconds = {}, []
        stored_events = [event for event in events if not isinstance(event, e.LiveEvent)]
        self.apply_events(stored_events, self.tables)
        for event in stored_events:
            if isinstance(event, e.RunForked):
                self.child_sums = Sums()
            elif isinstance(event, e.ToolFinished | e.ChildRunFinished) and event.usage:
                self.child_sums.add_usage(event.usage)
        tables = self.tables
        tables.agent, tables.model = _merge_buckets(tables.agent), _merge_buckets(tables.model)
        return RunMetrics(
            self.changed_calls,
            self.new_reply_seconds,
            [compute_totals(name, [sums]) for (_, name), sums in tables.agent.items()],
            [compute_totals(name, [sums]) for (_, name), sums in tables.model.items()],
            compute_totals("", [self.child_sums]),
        )

    @override
    def _apply_reply(self, event: e.ModelReplied, tables: SumTables) -> float:
        seconds = super()._apply_reply(event, tables)
        self.new_reply_seconds.append((event.seq, seconds))
        return seconds

    @override
    def _add_attempt(self, call_id: str, call: CallTime, seconds: float | None) -> None:
        # A reopened step gets a new `call`, and the page shows the attempts before it too.
        metrics = self.changed_calls[call_id] = self.call_metrics.setdefault(call_id, CallMetrics())
        metrics.attempt_seconds.append(seconds)
        if seconds is not None:
            metrics.seconds = (metrics.seconds or 0) + seconds


def _merge_buckets(table: SumTable) -> SumTable:
    merged = create_table()
    for (_, name), sums in table.items():
        merged[0, name].add_sums(sums)
    return merged
