"""The back-off that all requests to one model share. No I/O and no clock."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from outlast.models.remote.pacing import PacedSend, Pacer

_MIN_EXCESS_REFUSALS = 3
_PACING_TIMEOUT_SECONDS = 600.0
_ACCEPTED_AFTER_SECONDS = 1.0  # A refusal would have arrived by then.
_INITIAL_REPLACEMENT_SCORE = 2
_MAX_REPLACEMENT_SCORE = 20
_REPLACEMENT_PENALTY = 8
_ROUNDED_RETRY_AFTER_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Permit:
    """The right to send one request."""

    send_time: float
    paced_send: PacedSend | None = None
    is_replacement: bool = False
    was_provider_busy: bool = False
    """Whether it was refused while the provider worked on another request of this process."""


class RateController:
    """Decides when a request may be sent, from the outcomes of the earlier ones.

    It has three responses to refusals:

    - A Retry-After delay pauses every request.
    - Once about a third of the requests are refused, a `Pacer` spaces them.
    - While they are spaced, a completed request may be *replaced* at once. That keeps a provider
      with a concurrency cap full. Any other provider refuses replacements, which ends them.
    """

    def __init__(self) -> None:
        self.permits: OrderedDict[Permit, None] = OrderedDict()
        """The requests in flight, oldest first."""
        self.consecutive_refusal_count = 0
        self._pacer: Pacer | None = None
        self._pause_end_time = -math.inf
        self._replacement_pause_end_time = -math.inf
        self._last_refusal_time = -math.inf
        self._excess_refusals = 0.0
        """The refusals beyond one for every two accepted requests."""
        self._concurrency_at_refusal = 0
        self._replacement_count = 0
        """The completed requests that have not been replaced yet."""
        self._replacement_score = _INITIAL_REPLACEMENT_SCORE
        """The evidence for a concurrency cap. Replacements end once it is negative."""

    def get_send_time(self) -> float:
        """Return the earliest time at which the next request may be sent."""
        if not self._pacer:
            return self._pause_end_time
        if self._replacement_count:
            return self._replacement_pause_end_time
        return max(self._pause_end_time, self._pacer.next_send_time)

    def record_idle_time(self, now: float) -> None:
        """Note that no request was waiting until `now`."""
        if not self._pacer:
            return
        if self._pacer.is_finished or now - self._last_refusal_time > _PACING_TIMEOUT_SECONDS:
            self._stop_pacing()
        elif now > self._pause_end_time:
            self._pacer.record_idle_time(now)

    def issue_permit(self, now: float) -> Permit:
        permit = Permit(now)
        self.permits[permit] = None
        if self._replacement_count:
            self._replacement_count -= 1
            permit.is_replacement = True
        elif self._pacer:
            permit.paced_send = self._pacer.record_send(now)
        return permit

    def record_completion(self, permit: Permit) -> None:
        """Record that the request ended in any way other than a refusal."""
        self.permits.pop(permit, None)
        self.consecutive_refusal_count = 0
        self._excess_refusals = max(0.0, self._excess_refusals - 0.5)
        if self._pacer and self._replacement_score >= 0:
            self._replacement_count += 1
            if permit.is_replacement:
                self._replacement_score = min(self._replacement_score + 1, _MAX_REPLACEMENT_SCORE)

    def record_refusal(self, permit: Permit, retry_after: float | None, now: float) -> None:
        self.permits.pop(permit, None)
        self.consecutive_refusal_count += 1
        self._last_refusal_time = now
        self._excess_refusals += 1
        oldest = next(iter(self.permits), permit)
        permit.was_provider_busy = oldest.send_time < permit.send_time - _ACCEPTED_AFTER_SECONDS
        send = permit.paced_send
        if permit.is_replacement:
            self._record_replacement_refusal()
        else:
            self._concurrency_at_refusal = len(self.permits)
            if self._pacer and send:
                self._pacer.record_refusal(send, now, now - permit.send_time)
            elif self._excess_refusals >= _MIN_EXCESS_REFUSALS + len(self.permits) / 2:
                self._pacer = self._pacer or Pacer(now, now - permit.send_time)
        if retry_after:
            self._apply_retry_after(retry_after, now, is_paced=bool(send) or permit.is_replacement)

    def _record_replacement_refusal(self) -> None:
        # Under a concurrency cap too, a paced request may have taken the free slot.
        is_full = len(self.permits) >= max(self._concurrency_at_refusal, 1)
        self._replacement_score -= 1 if is_full else _REPLACEMENT_PENALTY
        if self._replacement_score < 0:
            self._replacement_count = 0

    def _apply_retry_after(self, retry_after: float, now: float, is_paced: bool) -> None:
        end_time = now + retry_after
        if self._pacer and self.consecutive_refusal_count >= _MIN_EXCESS_REFUSALS:
            # The provider's delay replaces a longer guess.
            self._pacer.next_send_time = min(self._pacer.next_send_time, end_time)
        # A header in whole seconds is at least 1, though the next request may be due much sooner.
        if is_paced and retry_after == _ROUNDED_RETRY_AFTER_SECONDS:
            return
        self._pause_end_time = max(self._pause_end_time, end_time)
        if self._pacer:
            self._pacer.apply_retry_after(end_time)
        if not is_paced:
            self._replacement_pause_end_time = self._pause_end_time

    def _stop_pacing(self) -> None:
        self._pacer = None
        self._excess_refusals = 0.0
        self._replacement_count = 0
        self._replacement_score = _INITIAL_REPLACEMENT_SCORE
