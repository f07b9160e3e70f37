"""The queue of a model's requests, shared by the threads and event loops of a process."""

import asyncio
import copy
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from outlast.core.errors import ModelError
from outlast.models.remote.rate_control import Permit, RateController
from outlast.models.remote.retry import MAX_RETRY_AFTER_SECONDS, RetryLimit
from outlast.system import forks

_MAX_RETAINED_QUEUES = 1024


class RequestLimits(NamedTuple):
    """The settings of the `Model` that sends a request."""

    max_concurrency: int | None
    requests_per_minute: float | None
    retry_limit: RetryLimit


@dataclass(eq=False, slots=True)
class _Waiter:
    future: asyncio.Future[None]
    start_time: float
    first_send_time: float
    """The time of its request's first attempt, or `start_time` if there has been none."""
    outcome: Permit | ModelError | None = None


class _Lane(NamedTuple):
    """Waiters that never overtake each other."""

    loop: asyncio.AbstractEventLoop
    limits: RequestLimits


class RequestQueue:
    """Grants permits, oldest waiter first, as the `RateController` and their limits allow.

    Any thread that changes the state grants them, and each event loop with waiters has a timer.
    So a loop that is blocked or closed delays no other.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._lock = forks.create_lock()
        self.reset_after_fork()
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._controller = RateController()
        self._lanes: defaultdict[_Lane, OrderedDict[_Waiter, None]] = defaultdict(OrderedDict)
        self._timer_times: dict[_Lane, float] = {}
        self._last_send_time = -math.inf
        self._last_progress_time = -math.inf
        self._last_refusal: ModelError | None = None

    async def acquire_permit(self, limits: RequestLimits, first: Permit | None = None) -> Permit:
        """Wait for a permit. Raise `ModelError` if the provider refuses others for too long.

        For a retry, `first` is the permit of the request's first attempt.
        """
        with self._lock:
            now = self._clock()
            if first and self._last_refusal and self._is_exhausted(limits, first.send_time, now):
                raise copy.copy(self._last_refusal)
            if not self._lanes:
                self._controller.record_idle_time(now)
                if self._get_send_time(limits) <= now:
                    return self._issue_permit(now)
            lane = _Lane(asyncio.get_running_loop(), limits)
            waiter = _Waiter(lane.loop.create_future(), now, first.send_time if first else now)
            self._lanes[lane][waiter] = None
            self._grant_permits(now)
        try:
            await waiter.future
        except asyncio.CancelledError:
            with self._lock:
                if waiter.outcome is None:
                    self._remove_waiter(lane, waiter)
            if isinstance(waiter.outcome, Permit):
                self.release_permit(waiter.outcome)
            raise
        if isinstance(waiter.outcome, ModelError):
            raise waiter.outcome
        assert waiter.outcome
        return waiter.outcome

    def release_permit(self, permit: Permit, refusal: ModelError | None = None) -> None:
        """End the request of `permit`. `refusal` is its error, if that was a rate limit."""
        with self._lock:
            now = self._clock()
            # A copy has no traceback, which would keep the request in memory.
            self._last_refusal = refusal and copy.copy(refusal)
            if refusal:
                retry_after = refusal.retry_after or 0.0
                is_waited_for = retry_after <= MAX_RETRY_AFTER_SECONDS
                self._controller.record_refusal(permit, retry_after if is_waited_for else 0, now)
                self._fail_stalled_waiters(refusal, now)
            else:
                self._controller.record_completion(permit)
                self._last_progress_time = now
            if self._lanes:
                self._grant_permits(now)

    def _get_send_time(self, limits: RequestLimits) -> float:
        if limits.max_concurrency and len(self._controller.permits) >= limits.max_concurrency:
            return math.inf
        # With `retries=0` the caller prefers an error, or its fallback, to a back-off.
        send_time = (
            self._controller.get_send_time() if limits.retry_limit.retry_count else -math.inf
        )
        if limits.requests_per_minute:
            return max(send_time, self._last_send_time + 60 / limits.requests_per_minute)
        return send_time

    def _issue_permit(self, now: float) -> Permit:
        self._last_send_time = now
        return self._controller.issue_permit(now)

    def _grant_permits(self, now: float) -> None:
        while ready := [lane for lane in self._lanes if self._get_send_time(lane.limits) <= now]:
            lane = min(ready, key=lambda lane: self._get_first_waiter(lane).start_time)
            if lane.loop.is_closed():
                self._remove_waiter(lane, self._get_first_waiter(lane))
            else:
                self._wake_waiter(lane, self._get_first_waiter(lane), self._issue_permit(now))
        for lane in self._lanes:
            send_time = self._get_send_time(lane.limits)
            if send_time < self._timer_times.get(lane, math.inf):
                self._timer_times[lane] = send_time
                _call_soon(lane.loop, self._start_timer, lane, send_time)

    def _start_timer(self, lane: _Lane, send_time: float) -> None:
        lane.loop.call_later(send_time - self._clock(), self._handle_timer, lane, send_time)

    def _handle_timer(self, lane: _Lane, send_time: float) -> None:
        with self._lock:
            if self._timer_times.get(lane) == send_time:
                del self._timer_times[lane]
                self._grant_permits(self._clock())

    def _fail_stalled_waiters(self, refusal: ModelError, now: float) -> None:
        for lane, waiters in list(self._lanes.items()):
            if not self._is_exhausted(lane.limits, -math.inf, now):
                continue  # No waiter can be, so a burst of refusals need not scan them.
            for waiter in list(waiters):
                if self._is_exhausted(lane.limits, waiter.first_send_time, now):
                    self._wake_waiter(lane, waiter, copy.copy(refusal))

    def _is_exhausted(self, limits: RequestLimits, first_send_time: float, now: float) -> bool:
        """Return True if a request would have used up its retries, had it been sent."""
        # The provider may be working on a request in flight.
        if not self._last_refusal or self._controller.permits:
            return False
        if (self._last_refusal.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            return True
        stall_seconds = now - max(first_send_time, self._last_progress_time)
        return (
            self._controller.consecutive_refusal_count > limits.retry_limit.retry_count
            and stall_seconds > limits.retry_limit.seconds
        )

    def _get_first_waiter(self, lane: _Lane) -> _Waiter:
        return next(iter(self._lanes[lane]))

    def _wake_waiter(self, lane: _Lane, waiter: _Waiter, outcome: Permit | ModelError) -> None:
        self._remove_waiter(lane, waiter)
        waiter.outcome = outcome
        _call_soon(lane.loop, _resolve_future, waiter.future)

    def _remove_waiter(self, lane: _Lane, waiter: _Waiter) -> None:
        self._lanes[lane].pop(waiter, None)
        if not self._lanes[lane]:
            del self._lanes[lane]
            self._timer_times.pop(lane, None)


def _call_soon[*Arguments](
    loop: asyncio.AbstractEventLoop, callback: Callable[[*Arguments], None], *arguments: *Arguments
) -> None:
    with suppress(RuntimeError):  # The loop is closed.
        loop.call_soon_threadsafe(callback, *arguments)


def _resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_queues: WeakValueDictionary[Hashable, RequestQueue] = WeakValueDictionary()
_queues_lock = forks.create_lock()


@lru_cache(_MAX_RETAINED_QUEUES)  # Keeps what a queue has learned between `Model` instances.
def get_request_queue(quota_key: Hashable) -> RequestQueue:
    """Return the process's queue for the quota that `quota_key` identifies."""
    with _queues_lock:
        return _queues.setdefault(quota_key, RequestQueue())
