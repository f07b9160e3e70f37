"""The state of a schedule, which every process that serves it shares, and its transitions."""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from outlast.core.cron import Cron
from outlast.core.formatting import format_utc_time

OnMissed = Literal["run_latest", "skip"]
OnOverlap = Literal["skip", "allow"]

MISSED_AFTER_SECONDS = 60
"""A tick that no process has handled for this long is missed, and not merely late."""
MAX_COUNTED_TICKS = 10_000
CLOCK_CORRECTION_SECONDS = 3 * 3600
"""As in Debian's cron, ticks count from the new time if the clock is set back by more."""


class ScheduledRun(Struct, frozen=True):
    id: str
    scheduled_at: float
    """The Unix time of its tick, or of the request to run the schedule now."""


class ScheduleInfo(Struct, frozen=True):
    """A schedule, with its next tick and its last run. Times are Unix times."""

    name: str
    target: str
    cron: str
    timezone: str
    on_missed: OnMissed = "run_latest"
    on_overlap: OnOverlap = "skip"
    file: str = ""
    """The file that defines the schedule, if it can be loaded."""
    is_paused: bool = False
    next_at: float | None = None
    """The first tick that has not been handled. None while paused, and until it is first served."""
    last_run: ScheduledRun | None = None
    starting_runs: Sequence[ScheduledRun] = ()
    """The runs that were decided on and may not exist yet. Any process completes their start."""
    open_run_ids: Sequence[str] = ()
    """The runs that may still be unfinished."""
    missed_count: int = 0
    """The number of ticks that started no run because no process served the schedule."""
    skipped_count: int = 0
    """The number of ticks that started no run because an earlier run was unfinished."""
    last_skipped_at: float | None = None
    error: str = ""
    """Why the last run could not start, if it could not."""

    def get_next_tick(self, after: float) -> float:
        return Cron(self.cron, self.timezone).get_next_tick(after)

    def is_due(self, now: float) -> bool:
        """Return True if `next_at` has passed, or was set while the clock was far ahead."""
        if self.next_at is None:
            return False
        horizon = now + CLOCK_CORRECTION_SECONDS
        is_ahead = self.next_at > horizon and self.next_at > self.get_next_tick(horizon)
        return self.next_at <= now or is_ahead

    def add_run(self, run: ScheduledRun) -> ScheduleInfo:
        open_run_ids = [*self.open_run_ids, run.id] if self.on_overlap == "skip" else [run.id]
        starting_runs = [*self.starting_runs, run]
        return replace(
            self, last_run=run, starting_runs=starting_runs, open_run_ids=open_run_ids, error=""
        )

    def handle_due_ticks(self, now: float) -> ScheduleInfo:
        """Decide on every tick up to `now`. `open_run_ids` must hold only unfinished runs."""
        if self.next_at is None or not self.is_due(now):
            return self
        if self.next_at > now:
            return replace(self, next_at=self.get_next_tick(now))
        cron = Cron(self.cron, self.timezone)
        tick = cron.find_latest_tick(self.next_at, now)
        earlier_ticks = takewhile(lambda item: item < tick, cron.iterate_ticks(self.next_at - 1))
        missed_count = self.missed_count + len(list(islice(earlier_ticks, MAX_COUNTED_TICKS)))
        info = replace(self, next_at=cron.get_next_tick(now), missed_count=missed_count)
        if self.on_missed == "skip" and now - tick > MISSED_AFTER_SECONDS:
            return replace(info, missed_count=missed_count + 1)
        if self.on_overlap == "skip" and self.open_run_ids:
            return replace(info, skipped_count=self.skipped_count + 1, last_skipped_at=tick)
        return info.add_run(ScheduledRun(f"{self.name}@{format_utc_time(tick)}", tick))
