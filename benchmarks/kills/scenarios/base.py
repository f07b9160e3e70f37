"""What defines a scenario, and what its result is checked against."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outlast import Request
from outlast.core.agent import AgentSpec
from outlast.testing import ScriptedModel

from ..effects import Effect, record_effect
from ..snapshots import Snapshot


class CompletedRun(NamedTuple):
    id: str
    output: Any
    """As the caller received it."""
    effects: list[Effect]
    snapshot: Snapshot
    directory: Path


class Comparison(NamedTuple):
    subject: str
    actual: object
    expected: object


@dataclass(frozen=True)
class Scenario:
    name: str
    create_target: Callable[[], AgentSpec]
    """Returns the agent or workflow. Its prompt or input is the run's id."""
    compare_results: Callable[[CompletedRun], Iterator[Comparison]]
    signal_count: int = 0
    """The caller sends the signal "vote" with each value below this."""
    is_script: bool = False
    """If True, the caller replays its inputs, and so denies every call in doubt."""


def create_model(build_reply: Callable[[Request], Any], **options) -> ScriptedModel:
    """Return a model that logs each request, except those for a summary."""

    def handle_request(request: Request):
        if request.is_summary:
            return "A summary."
        record_effect("request", run_id=request.run_id, index=request.step)
        return build_reply(request)

    return ScriptedModel(handle_request, **options)
