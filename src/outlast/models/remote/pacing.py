"""The send rate that a provider accepts, estimated from its refusals. No I/O and no clock.

A provider does not say which kind of limit it has, so the estimate assumes none. A *cycle* runs
from one refusal to the next that follows an accepted request. The quota is exhausted at both ends,
so a cycle's duration divided by its accepted requests is an interval that the provider sustains.
Each cycle starts faster than that and accelerates until it is refused, which uses any burst
capacity and finds a limit that was raised.

A request counts as accepted until it is refused, since a reply may take minutes. The constants
were chosen on the simulated providers of `tests/models/test_rate_limits.py`.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

_SAMPLE_REQUESTS = 24
# A cycle starts at a multiple of the gap that was last refused, within these shares of the measured
# interval. The upper one keeps refusals that do not depend on the rate from lowering it for ever.
_REFUSED_GAP_FACTOR = 1.2
_MIN_INTERVAL_SHARE = 0.6
_MAX_INTERVAL_SHARE = 0.9
# Acceleration is slowed, down to a limit, until a cycle is long enough to pay for its refusals.
_MIN_CYCLE_REQUESTS = 24
_INITIAL_RAMP_REQUESTS = 3
_RAMP_FACTOR = 4
_MAX_RAMP_REQUESTS = 48
_INITIAL_INTERVAL_SHARE = 0.025  # Of the first stall.
_INITIAL_INTERVAL_SECONDS = 0.2
_LAST_STALL_SHARE = 0.75
_MIN_GAP_SECONDS = 0.001
_MAX_LATENCY_SECONDS = 1.0
_MAX_PROBE_DELAY_SECONDS = 15.0
_COMMON_WINDOW_SECONDS = (1.01, 10.05, 60.1)


@dataclass(slots=True)
class Cycle:
    start_time: float
    has_refused_probe: bool = False
    first_send_time: float = 0.0
    seconds: float = 0.0
    accepted_count: int = 0


class PacedSend(NamedTuple):
    cycle: Cycle
    cycle_index: int


class Pacer:
    """Decides when the next request may be sent to a provider that has been refusing them.

    A *stall* is the time from a cycle's start to its first accepted request. It is spent on single
    requests, the *probes*, at growing delays.
    """

    def __init__(self, now: float, refusal_latency: float) -> None:
        self.is_finished = False
        """Whether the provider accepts so high a rate that pacing is no longer needed."""
        self._cycle = Cycle(now)
        self._past_cycles: deque[Cycle] = deque(maxlen=_SAMPLE_REQUESTS)
        self._interval = _INITIAL_INTERVAL_SECONDS
        self._ramp_requests = _INITIAL_RAMP_REQUESTS
        """The number of requests after which a cycle has doubled its rate."""
        self._refusal_latency = min(refusal_latency, _MAX_LATENCY_SECONDS)
        self._stall_start_time = now
        self._last_stall_seconds = 0.0
        self._window_start_times = [now]
        """The times at which a window that the provider has just filled may have started."""
        self.next_send_time = now + self._compute_probe_delay(now)

    def record_idle_time(self, now: float) -> None:
        """Exclude the time in which a request could have been sent, but none was waiting."""
        if now > self.next_send_time:
            self._cycle.start_time += now - self.next_send_time
            self.next_send_time = now

    def record_send(self, now: float) -> PacedSend:
        """Count a request, and set `next_send_time`."""
        cycle = self._cycle
        index = cycle.accepted_count
        if index == 0:
            cycle.first_send_time = now
            if not self._past_cycles:
                # The first stall paid for a burst of unknown size, so it is not a sample.
                stall_share = _INITIAL_INTERVAL_SHARE * (now - cycle.start_time)
                self._interval = max(stall_share, self._refusal_latency, _MIN_GAP_SECONDS)
        gap = self._compute_gap(index)
        cycle.accepted_count += 1
        # A timer that fired late does not delay the following requests.
        self.next_send_time = max(min(self.next_send_time, now), now - gap / 2) + gap
        self.is_finished = gap < _MIN_GAP_SECONDS and index > _MIN_CYCLE_REQUESTS
        return PacedSend(cycle, index)

    def record_refusal(self, send: PacedSend, now: float, latency: float) -> None:
        """Delay the next request, unless `send` was already in flight at the last delay."""
        cycle = send.cycle
        cycle.accepted_count -= 1
        if cycle is not self._cycle:
            return
        self.is_finished = False
        self._refusal_latency = min(latency, _MAX_LATENCY_SECONDS)
        if send.cycle_index == 0:
            self._cycle = Cycle(cycle.start_time, has_refused_probe=True)
        else:
            self._end_cycle(send.cycle_index, now)
        self.next_send_time = now + self._compute_probe_delay(now)

    def apply_retry_after(self, end_time: float) -> None:
        """Wait somewhat past `end_time` if the last cycles each had one accepted request.

        Where refusals count against the limit, a request at `end_time` takes the only free slot.
        The next is refused and takes the following one, and so on indefinitely.
        """
        counts = [cycle.accepted_count for cycle in islice(self._past_cycles, 2)]
        if counts == [1, 1]:
            self.next_send_time = max(self.next_send_time, end_time + self._interval)

    def _end_cycle(self, refused_index: int, now: float) -> None:
        cycle = self._cycle
        cycle.seconds = now - (cycle.start_time if self._past_cycles else cycle.first_send_time)
        self._past_cycles.appendleft(cycle)
        self._cycle = Cycle(now)
        # Without a refused probe, the stall may have been longer than the provider required.
        stall_seconds = cycle.first_send_time - cycle.start_time
        self._last_stall_seconds = stall_seconds if cycle.has_refused_probe else 0.0
        self._stall_start_time = now
        self._window_start_times = [cycle.first_send_time, now]
        measured = self._measure_interval()
        preferred = _REFUSED_GAP_FACTOR * self._compute_gap(refused_index - 1)
        self._interval = min(
            max(preferred, _MIN_INTERVAL_SHARE * measured), _MAX_INTERVAL_SHARE * measured
        )
        if refused_index < _MIN_CYCLE_REQUESTS:
            self._ramp_requests = min(self._ramp_requests * _RAMP_FACTOR, _MAX_RAMP_REQUESTS)

    def _measure_interval(self) -> float:
        seconds, accepted_count = 0.0, 0
        for cycle in self._past_cycles:
            seconds += cycle.seconds
            accepted_count += cycle.accepted_count
            if accepted_count >= _SAMPLE_REQUESTS:
                break
        return seconds / max(accepted_count, 1)

    def _compute_gap(self, index: int) -> float:
        """Return the seconds between the request at `index` in its cycle and the next one."""
        ramp_gap = self._interval * 0.5 ** ((index / self._ramp_requests) ** 3)
        # Requests continue until a refusal arrives. This bounds them to a quarter of the cycle.
        feedback_gap = self._refusal_latency / (1 + index / 4)
        return float(max(ramp_gap, min(feedback_gap, self._interval)))

    def _compute_probe_delay(self, now: float) -> float:
        """Grow with the stall, but do not skip a time at which a common window ends."""
        min_delay = max(self._interval / 4, _MIN_GAP_SECONDS)
        stall_seconds = now - self._stall_start_time
        if not stall_seconds:
            delay = min_delay
        elif stall_seconds <= self._last_stall_seconds:  # It is likely to last as long again.
            likely_delay = _LAST_STALL_SHARE * self._last_stall_seconds - stall_seconds
            delay = max(min_delay, stall_seconds / 4, likely_delay)
        else:
            delay = max(min_delay, stall_seconds / 2)
        delay = min(delay, _MAX_PROBE_DELAY_SECONDS)
        window_delays = [
            start_time + seconds - now
            for start_time in self._window_start_times
            for seconds in _COMMON_WINDOW_SECONDS
        ]
        return min([delay, *(seconds for seconds in window_delays if seconds > min_delay)])
