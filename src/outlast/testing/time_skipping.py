"""`skip_time`, with which a test passes through timers, deadlines and schedules without waiting."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from outlast.core.errors import UsageError
from outlast.system import clock


class SkippingClock:
    """This process's clock for timers, deadlines and schedules. It also runs in real time."""

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(clock.get_time(), UTC)

    def advance(self, duration: timedelta | float) -> None:
        """Move forward by a timedelta or by seconds. A serving runtime then fires what is due."""
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not 0 <= seconds < 1e10:
            raise UsageError(f"duration must be from 0 to 300 years, got {duration!r}.")
        clock.advance(seconds)


@contextmanager
def skip_time(start: datetime | None = None) -> Iterator[SkippingClock]:
    """In this block, `result()` and `run()` skip every timer that they would wait for.

    A deadline on a decision or a signal passes only through `advance`, so that the test can act
    first. Other processes, `time.time()` and the timeouts of tools are unaffected.

    Args:
        start: The time at which the clock starts. The default is the present.
    """
    was_skipping = clock.is_skipping
    previous_offset = clock.get_offset()
    clock.is_skipping = True
    try:
        if start:
            clock.set_offset(start.timestamp() - time.time())
        yield SkippingClock()
    finally:
        clock.is_skipping = was_skipping
        clock.set_offset(previous_offset)
