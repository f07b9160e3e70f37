"""Journaling the attempts at one model request."""

import time

from outlast.core.events import RequestFailed
from outlast.core.model import AttemptObserver
from outlast.core.text import truncate_middle
from outlast.runtime.run_session import RunSession
from outlast.system.redaction import redact_secrets

_MAX_REASON_LENGTH = 2000


class AttemptRecorder(AttemptObserver):
    """Appends a `RequestFailed` for each failed attempt of the model `spec`."""

    def __init__(self, session: RunSession, spec: str) -> None:
        self._session = session
        self._spec = spec
        self._started_at = time.perf_counter()

    async def record_retry(self, reason: str, delay: float) -> None:
        await self.record_failure(reason, delay=round(delay, 4))
        self._started_at = time.perf_counter() + delay

    async def record_failure(
        self, reason: str, delay: float | None = None, fallback: str = ""
    ) -> None:
        seconds = round(max(time.perf_counter() - self._started_at, 0), 4)
        reason = truncate_middle(redact_secrets(reason), _MAX_REASON_LENGTH)
        await self._session.append(RequestFailed(self._spec, reason, seconds, delay, fallback))
