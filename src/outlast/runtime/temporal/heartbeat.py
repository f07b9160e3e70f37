"""The interval of a run's heartbeats to Temporal, and the timeout that goes with it."""

from contextlib import suppress
from datetime import timedelta

from outlast.core.errors import UsageError
from outlast.system.settings import get_setting

DEFAULT_INTERVAL_SECONDS = 1.0
MIN_INTERVAL_SECONDS = 0.1
MAX_INTERVAL_SECONDS = 3600.0
LATENCY_SECONDS = 3.0


def read_interval_setting() -> float:
    if not (text := get_setting("OUTLAST_HEARTBEAT_SECONDS")):
        return DEFAULT_INTERVAL_SECONDS
    with suppress(ValueError):
        if MIN_INTERVAL_SECONDS <= float(text) <= MAX_INTERVAL_SECONDS:
            return float(text)
    raise UsageError(
        f"OUTLAST_HEARTBEAT_SECONDS must be a number from {MIN_INTERVAL_SECONDS:g} to "
        f"{MAX_INTERVAL_SECONDS:g}, got {text!r}."
    )


def calculate_timeout(interval_seconds: float) -> timedelta:
    """Return a timeout that allows for one lost heartbeat, followed by a late one."""
    return timedelta(seconds=2 * interval_seconds + LATENCY_SECONDS)


def calculate_interval(timeout: timedelta) -> float:
    """Return the heartbeat interval in seconds: the inverse of `calculate_timeout`."""
    return max((timeout.total_seconds() - LATENCY_SECONDS) / 2, MIN_INTERVAL_SECONDS)
