"""The shared back-off, on simulated time."""

import asyncio
import math
import random
from itertools import pairwise

import pytest

from outlast.core.errors import ModelError
from outlast.models.remote.request_queue import RequestLimits, RequestQueue
from outlast.models.remote.retry import compute_retry_limit
from tests.models.limited_providers import (
    ConcurrencyCap,
    FixedWindow,
    Limit,
    SlidingWindow,
    TokenBucket,
)
from tests.models.simulation import RETRY_AFTER_STYLES, SimulatedLoop, Simulation

TOKEN_COSTS = {"reply_seconds": (1, 3), "costs": (200, 2000)}
PROVIDERS = {
    "bucket 5/s": (lambda: TokenBucket(5, 5), {}),
    "bucket 5/s without a burst": (lambda: TokenBucket(5, 1), {}),
    "bucket 1/s": (lambda: TokenBucket(1, 1), {}),
    "bucket 100/s": (lambda: TokenBucket(100, 10), {"request_count": 600}),
    "bucket 60/min": (lambda: TokenBucket(1, 60), {}),
    "fixed 5/s": (lambda: FixedWindow(5, 1), {}),
    "fixed 20/s": (lambda: FixedWindow(20, 1), {}),
    "fixed 60/min": (lambda: FixedWindow(60, 60), {}),
    "sliding 5/s": (lambda: SlidingWindow(5, 1), {}),
    "sliding 60/min": (lambda: SlidingWindow(60, 60), {}),
    "sliding 5/s, far away": (lambda: SlidingWindow(5, 1), {"round_trip_seconds": 0.2}),
    "slow replies": (lambda: TokenBucket(5, 5), {"reply_seconds": (2, 10)}),
    "counted refusals 5/s": (lambda: SlidingWindow(5, 1, counts_refusals=True), {}),
    "counted refusals 60/min": (lambda: SlidingWindow(60, 60, counts_refusals=True), {}),
    "2 at a time": (lambda: ConcurrencyCap(2), {"reply_seconds": (0.2, 2)}),
    "20 at a time": (lambda: ConcurrencyCap(20), {"reply_seconds": (2, 20)}),
    "token bucket of tokens": (lambda: TokenBucket(500, 30_000), TOKEN_COSTS),
    "sliding window of tokens": (lambda: SlidingWindow(30_000, 60), TOKEN_COSTS),
}


class RuleLimit(Limit):
    """Accepts when `rule(now)` returns None."""

    def __init__(self, rule):
        self.rule = rule

    def admit(self, now, cost):
        return self.rule(now)


def create_limits(max_concurrency=None, requests_per_minute=None, retries=None):
    return RequestLimits(max_concurrency, requests_per_minute, compute_retry_limit(retries))


def run_with_queue(scenario):
    async def run_scenario():
        clock = asyncio.get_running_loop().time
        return await scenario(RequestQueue(clock), clock)

    return asyncio.run(run_scenario(), loop_factory=SimulatedLoop)


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("retry_after", RETRY_AFTER_STYLES)
@pytest.mark.parametrize("name", PROVIDERS)
def test_a_burst_completes_near_the_least_time_with_few_refusals(name, retry_after):
    create_limit, options = PROVIDERS[name]
    simulation = Simulation(create_limit(), retry_after=retry_after, **options).run()
    assert simulation.failure_count == 0
    assert simulation.refusal_count < 2 * simulation.request_count
    assert simulation.seconds < 1.3 * simulation.compute_least_seconds()


@pytest.mark.parametrize("retry_after", ["none", "rounded"])
def test_a_request_outlasts_the_slow_replies_that_fill_a_concurrency_cap(retry_after):
    simulation = Simulation(ConcurrencyCap(1), 3, (150, 200), retry_after=retry_after).run()
    assert simulation.failure_count == 0
    assert simulation.seconds < 1.3 * simulation.compute_least_seconds()


def test_the_rate_recovers_when_the_limit_is_lifted():
    bucket = TokenBucket(5, 5)
    limit = RuleLimit(lambda now: bucket.admit(now, 1) if now < 30 else None)
    simulation = Simulation(limit, request_count=1000).run()
    assert simulation.failure_count == 0
    assert simulation.seconds < 45  # At 5 requests a second, 200.


def test_the_rate_falls_when_the_limit_is_lowered():
    high, low = TokenBucket(50, 50), TokenBucket(2, 2)
    limit = RuleLimit(lambda now: (high if now < 4 else low).admit(now, 1))
    simulation = Simulation(limit, request_count=400).run()
    late_count = sum(accept_time >= 4 for accept_time in simulation.accept_times)
    assert simulation.failure_count == 0
    assert simulation.seconds < 4 + 1.3 * late_count / 2
    assert simulation.refusal_count < 2 * 400


def test_refusals_that_do_not_depend_on_the_rate_do_not_slow_the_other_requests():
    generator = random.Random(1)
    simulation = Simulation(RuleLimit(lambda _: 1 if generator.random() < 0.2 else None)).run()
    assert simulation.failure_count == 0
    assert sorted(simulation.accept_times)[190] < 2


@pytest.mark.parametrize(
    ("retry_after", "delay", "retries", "max_seconds", "max_refusals"),
    [
        ("none", 1, None, 150, 260),
        ("none", 1, 2, 5, 260),
        ("none", 1, 0, 1, 200),
        ("exact", 20, None, 150, 260),
        ("exact", 3600, None, 1, 200),
    ],
)
def test_a_provider_that_always_refuses_fails_every_request_in_bounded_time(
    retry_after, delay, retries, max_seconds, max_refusals
):
    limit = RuleLimit(lambda now: delay)
    simulation = Simulation(limit, retry_after=retry_after, retries=retries).run()
    assert simulation.failure_count == 200
    assert simulation.seconds < max_seconds
    assert simulation.refusal_count <= max_refusals


def test_retry_after_pauses_other_requests_unless_they_never_retry():
    async def scenario(queue, clock):
        permit = await queue.acquire_permit(create_limits())
        queue.release_permit(permit, ModelError("", "rate_limit", 429, 7))
        limits = [create_limits(retries=0), create_limits()]
        return [(await queue.acquire_permit(item)).send_time - permit.send_time for item in limits]

    assert run_with_queue(scenario) == pytest.approx([0, 7], abs=0.01)


def test_requests_per_minute_spaces_requests_in_their_order():
    async def scenario(queue, clock):
        limits = create_limits(requests_per_minute=30)
        return await asyncio.gather(*(queue.acquire_permit(limits) for _ in range(5)))

    times = [permit.send_time for permit in run_with_queue(scenario)]
    assert [end - start for start, end in pairwise(times)] == pytest.approx([2] * 4, abs=0.01)


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_cancelled_waiter_leaves_its_slot_to_the_next(is_granted):
    async def scenario(queue, clock):
        limits = create_limits(max_concurrency=1)
        permit = await queue.acquire_permit(limits)
        first, second = (asyncio.create_task(queue.acquire_permit(limits)) for _ in range(2))
        await asyncio.sleep(1)
        first.cancel()
        if not is_granted:
            await asyncio.sleep(1)
        assert not second.done()
        queue.release_permit(permit)
        await second
        assert first.cancelled()

    run_with_queue(scenario)


def test_a_request_that_need_not_wait_never_suspends():
    queue = RequestQueue()
    for _ in range(3):
        with pytest.raises(StopIteration) as stopped:  # There is not even an event loop.
            queue.acquire_permit(create_limits()).send(None)
        assert math.isfinite(stopped.value.value.send_time)
