"""The retry policy for model requests."""

import random
import time
from functools import cache
from typing import NamedTuple

from outlast.core.errors import ModelError, ModelErrorKind
from outlast.models.remote.errors import IncompleteReplyError, UnreachableError

# At a 30% failure rate, one request in six million exhausts these retries. A provider outage
# exhausts them in about 30 seconds.
DEFAULT_RETRIES = 12
_MAX_UNREACHABLE_RETRIES = 4
_MAX_INCOMPLETE_RETRIES = 2  # Each incomplete reply is billed.
_INITIAL_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = {"unavailable": 4.0, "rate_limit": 16.0}  # Most rate limits last a minute.
MAX_RETRY_AFTER_SECONDS = 120.0
_RETRY_TIMEOUT_SECONDS = 1800.0


class RetryLimit(NamedTuple):
    """How long a request outlasts a rate limit: its retries, and their total back-off."""

    retry_count: int
    seconds: float


@cache
def compute_retry_limit(max_retries: int | None) -> RetryLimit:
    count = DEFAULT_RETRIES if max_retries is None else max_retries
    listed_count = min(count, DEFAULT_RETRIES)
    seconds = sum(_compute_backoff("rate_limit", index) for index in range(listed_count))
    return RetryLimit(count, seconds + (count - listed_count) * _MAX_DELAY_SECONDS["rate_limit"])


def _compute_backoff(kind: ModelErrorKind, retry_index: int) -> float:
    return min(_INITIAL_DELAY_SECONDS * 2.0 ** min(retry_index, 10), _MAX_DELAY_SECONDS[kind])


class RetryState:
    """Counts the failures of one request and computes its retry delays."""

    def __init__(self, max_retries: int | None) -> None:
        self.failure_count = 0
        self._max_retries = max_retries
        self._unreachable_count = 0
        self._incomplete_count = 0
        self._extra_retries = 0
        self._start_time = time.monotonic()

    def compute_delay(self, error: ModelError) -> float | None:
        """Record `error`. Return the retry delay in seconds, or None to stop retrying."""
        self.failure_count += 1
        self._unreachable_count = (
            self._unreachable_count + 1 if isinstance(error, UnreachableError) else 0
        )
        if isinstance(error, IncompleteReplyError):
            self._incomplete_count += 1
        if error.kind not in _MAX_DELAY_SECONDS or self._is_exhausted():
            return None
        if retry_after := error.retry_after:
            # Jitter keeps concurrent runs from retrying at the same time.
            return (
                retry_after * random.uniform(1, 1.1)
                if retry_after <= MAX_RETRY_AFTER_SECONDS
                else None
            )
        return _compute_backoff(error.kind, self.failure_count - 1) * random.uniform(0.5, 1)

    def add_retry(self) -> None:
        """Raise the default limit by one, for a refusal that another request's end may lift."""
        self._extra_retries += 1

    def exclude_time(self, seconds: float) -> None:
        """Do not count `seconds`, which the request spent in a queue, toward the retry timeout."""
        self._start_time += seconds

    def _is_exhausted(self) -> bool:
        if self._max_retries is not None:
            return self.failure_count > self._max_retries
        return (
            self.failure_count > DEFAULT_RETRIES + self._extra_retries
            or self._unreachable_count > _MAX_UNREACHABLE_RETRIES
            or self._incomplete_count > _MAX_INCOMPLETE_RETRIES
            or time.monotonic() - self._start_time > _RETRY_TIMEOUT_SECONDS
        )
