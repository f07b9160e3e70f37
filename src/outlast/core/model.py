"""The interface that a driver requires of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar

from outlast.core.events import LiveEvent, RequestEncoding
from outlast.core.messages import Json, Reply, Request, Usage

EmitCallback = Callable[[LiveEvent], None]


class AttemptObserver(ABC):
    """Receives what a run journals about the attempts at a request, even if it does not stream."""

    encoding: RequestEncoding | None = None
    """That of the attempt that succeeded."""

    @abstractmethod
    async def record_retry(self, reason: str, delay: float) -> None:
        """Record a failed attempt, which is repeated after `delay` seconds."""


attempt_observer: ContextVar[AttemptObserver | None] = ContextVar("attempt_observer", default=None)
"""Set while a run awaits `LanguageModel.complete`."""


class LanguageModel(ABC):
    spec: str

    @abstractmethod
    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        """Make one request, with retries, or raise `ModelError`.

        `emit` receives deltas and notices. It is None if the run can have no subscribers.
        """

    async def warm_up(  # noqa: B027 (optional)
        self, request: Request | None, emit: EmitCallback | None = None
    ) -> None:
        """Prepare, on this machine only, for requests with the instructions and tools of `request`.

        `request` has no turns. It is None if the instructions and tools are not known yet.
        """

    async def get_context_window(self) -> int:
        """Return the maximum token count of a request, excluding the tokens reserved for output."""
        return 120_000

    async def estimate_cost(self, usage: Usage) -> float | None:
        """Return the US dollars for a cancelled request's `usage`, or None for an unknown price."""
        return 0.0

    def settings(self) -> Json:
        """Return the keyword arguments that recreate this model on resume, without secrets."""
        return {"spec": self.spec}
