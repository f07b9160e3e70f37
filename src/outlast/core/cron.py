"""Cron expressions: their validation, and their ticks in a time zone."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from zoneinfo import ZoneInfo

lazy from cronsim import CronSim, CronSimError

from outlast.core.errors import UsageError
from outlast.core.text import truncate_to_line

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    """A cron expression in a time zone. Ticks are Unix times.

    As in Debian's cron, a fixed time of day occurs once on the day of a daylight-saving change,
    and an expression with `*` for the minute or the hour follows elapsed time.
    """

    def __init__(self, expression: str, timezone: str) -> None:
        self.zone = load_zone(timezone)
        if not isinstance(expression, str):
            raise _build_expression_error(expression, "it is not a str")
        expanded = _MACROS.get(expression.strip().lower(), expression)
        try:
            self.fields = CronSim(expanded, datetime.now(UTC))
        except (CronSimError, ValueError) as error:
            raise _build_expression_error(expression, str(error).lower()) from None
        # cronsim applies Debian's rules only to five fields, so the seconds are added here.
        self._minute_expression = " ".join(expanded.split()[-5:])
        self._seconds = sorted(self.fields.seconds)
        if next(self.fields, None) is None:
            raise _build_expression_error(expression, "no date matches it")

    def iterate_ticks(self, after: float) -> Iterator[float]:
        """Yield the ticks that are later than `after`, in order."""
        start = datetime.fromtimestamp(after // 60 * 60 - 1, self.zone)
        for minute in CronSim(self._minute_expression, start):
            for second in self._seconds:
                if (tick := minute.timestamp() + second) > after:
                    yield tick
                    after = tick

    def get_next_tick(self, after: float) -> float:
        return next(self.iterate_ticks(after))

    def find_latest_tick(self, first_tick: float, now: float) -> float:
        """Return the last tick from `first_tick` to `now`, without visiting all of them."""
        window_seconds = 1.0
        while True:
            start = max(now - window_seconds, first_tick)
            ticks = list(takewhile(lambda tick: tick <= now, self.iterate_ticks(start)))
            if ticks or start == first_tick:
                return max(ticks, default=first_tick)
            window_seconds *= 2


def load_zone(timezone: str) -> ZoneInfo:
    try:
        return ZoneInfo(timezone)
    except KeyError, ValueError, TypeError, OSError:
        raise UsageError(
            f"Unknown timezone {truncate_to_line(repr(timezone))}. Pass the IANA name of a time "
            "zone, such as 'Europe/Berlin' or 'UTC'. If the system has no time zone database, "
            "install the package tzdata."
        ) from None


def _build_expression_error(expression: object, cause: str) -> UsageError:
    return UsageError(
        f"Invalid cron expression {truncate_to_line(repr(expression))}: {cause}. Use five fields "
        "(minute, hour, day of month, month, day of week), as in '0 2 * * *', or six with the "
        "second first."
    )
