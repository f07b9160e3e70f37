"""The real request queue and retry policy against a limited provider, on simulated time."""

import asyncio
import copy
import heapq
import math
import random
import selectors
from dataclasses import dataclass, field

from outlast.core.errors import ModelError
from outlast.models.remote.request_queue import RequestLimits, RequestQueue
from outlast.models.remote.retry import RetryState, compute_retry_limit
from tests.models.limited_providers import Limit

RETRY_AFTER_STYLES = {"none": lambda seconds: None, "exact": float, "rounded": math.ceil}


class _SkippingSelector(selectors.SelectSelector):
    now = 0.3

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout + 1e-7
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer."""

    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now

    def _write_to_self(self):
        pass


@dataclass
class Simulation:
    limit: Limit
    request_count: int = 200
    reply_seconds: tuple = (0.05, 0.05)
    costs: tuple = (1, 1)
    retry_after: str = "none"
    round_trip_seconds: float = 0.02
    retries: int | None = None
    seed: int = 0
    refusal_count: int = 0
    accept_times: list = field(default_factory=list)

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.requests = [
            (self.random.randint(*self.costs), self.random.uniform(*self.reply_seconds))
            for _ in range(self.request_count)
        ]
        self.unused_limit = copy.deepcopy(self.limit)

    def run(self):
        """Send every request at once. Set `seconds` and `failure_count`."""
        random.seed(self.seed)  # The jitter of retries.
        asyncio.run(self._send_all(), loop_factory=SimulatedLoop)
        return self

    def compute_least_seconds(self):
        """Return the time that a client needs which knows the limit, and is never refused."""
        now = start_time = _SkippingSelector.now
        limit, end_times = self.unused_limit, []
        for cost, reply_seconds in self.requests:
            while (delay := limit.admit(now, cost)) is not None:
                if hasattr(limit, "free_count"):
                    now = heapq.heappop(end_times)
                    limit.release()
                else:
                    now += delay + 1e-9
            heapq.heappush(end_times, now + reply_seconds)
        return max(end_times) - start_time + self.round_trip_seconds

    async def _send_all(self):
        clock = asyncio.get_running_loop().time
        self.queue, start_time = RequestQueue(clock), clock()
        outcomes = await asyncio.gather(*(self._complete(*request) for request in self.requests))
        self.seconds, self.failure_count = clock() - start_time, outcomes.count(False)

    async def _complete(self, cost, reply_seconds):
        retries = RetryState(self.retries)
        limits = RequestLimits(None, None, compute_retry_limit(self.retries))
        first_permit = None
        while True:
            try:
                permit = await self.queue.acquire_permit(limits, first_permit)
            except ModelError:
                return False
            first_permit = first_permit or permit
            refusal = await self._send(cost, reply_seconds)
            self.queue.release_permit(permit, refusal)
            if not refusal:
                return True
            if permit.was_provider_busy:
                retries.add_retry()
            if (delay := retries.compute_delay(refusal)) is None:
                return False
            await asyncio.sleep(delay)

    async def _send(self, cost, reply_seconds):
        await asyncio.sleep(self.round_trip_seconds * self.random.uniform(0.45, 0.55))
        now = asyncio.get_running_loop().time()
        delay = self.limit.admit(now, cost)
        if delay is None:
            self.accept_times.append(now)
            await asyncio.sleep(reply_seconds)
            self.limit.release()
        await asyncio.sleep(self.round_trip_seconds / 2)
        if delay is None:
            return None
        self.refusal_count += 1
        retry_after = RETRY_AFTER_STYLES[self.retry_after](delay)
        return ModelError("Too many requests.", "rate_limit", 429, retry_after)
