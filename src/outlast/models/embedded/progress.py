"""Thread-safe progress reporting for slow operations."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from outlast.core.events import Notice
from outlast.core.model import EmitCallback

_MIN_INTERVAL_SECONDS = 0.2
_MIN_MEASURED_SECONDS = 1.0  # before a rate is extrapolated
_WARNING_THRESHOLD_BYTES = 100_000_000
log = logging.getLogger("outlast.local")


class _Channel:
    """The progress of the work on one model, for the requests that wait for that work."""

    def __init__(self) -> None:
        self.subscribers: set[ProgressReporter] = set()
        self.latest: Notice | None = None


_channels: dict[str, _Channel] = {}


class ProgressReporter:
    """Sends rate-limited `Notice` events to `emit`, or logs them if `emit` is None."""

    def __init__(self, emit: EmitCallback | None = None) -> None:
        self._emit = emit
        self._loop = asyncio.get_running_loop() if emit else None
        self._channel: _Channel | None = None
        self._last_notice = Notice("")
        self._last_time = self._start_time = 0.0
        self._start_count = 0

    def __call__(
        self,
        text: str,
        done: int = 0,
        total: int = 0,
        *,
        unit: Literal["bytes", "tokens"] = "bytes",
        warn: bool = False,
    ) -> None:
        last = self._last_notice
        is_new = (text, total) != (last.text, last.total) or done < last.done
        now = time.monotonic()
        is_throttled = done < total and now - self._last_time < _MIN_INTERVAL_SECONDS
        if not is_new and (not total or is_throttled):
            return
        if is_new:
            self._start_time, self._start_count = now, done
        elapsed_seconds = now - self._start_time
        remaining_seconds = None
        if self._start_count < done < total and elapsed_seconds >= _MIN_MEASURED_SECONDS:
            remaining_seconds = elapsed_seconds * (total - done) / (done - self._start_count)
        notice = Notice(text, done, total, unit=unit, remaining_seconds=remaining_seconds)
        self._last_notice, self._last_time = notice, now
        self._send_notice(notice)
        if total and (channel := self._channel):
            channel.latest = notice if done < total else None
            for subscriber in channel.subscribers - {self}:
                subscriber._send_notice(notice)
        if is_new and not self._emit:
            size = total if unit == "bytes" else 0
            level = logging.WARNING if warn or size > _WARNING_THRESHOLD_BYTES else logging.INFO
            log.log(level, "%s%s", text, f" ({size / 1e9:.1f} GB)" if size else "")

    def _send_notice(self, notice: Notice) -> None:
        if not (self._emit and self._loop):
            return
        if self._loop is asyncio._get_running_loop():  # keep its order with the reply's deltas
            self._emit(notice)
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._emit, notice)

    @contextmanager
    def publish_to(self, model_name: str) -> Iterator[None]:
        """Also send this reporter's progress to the subscribers of `model_name`."""
        channel = self._channel = _channels.setdefault(model_name, _Channel())
        try:
            yield
        finally:
            if channel.latest is self._last_notice:
                channel.latest = None
            self._channel = None

    @contextmanager
    def subscribe_to(self, model_name: str) -> Iterator[None]:
        """Forward the progress that other reporters publish to `model_name`."""
        channel = _channels.setdefault(model_name, _Channel())
        channel.subscribers.add(self)
        try:
            if latest := channel.latest:
                self._send_notice(latest)
            yield
        finally:
            channel.subscribers.discard(self)
