"""The folded states of recently continued runs, so that a turn does not read the whole journal."""

from collections import OrderedDict
from dataclasses import dataclass

from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState

MAX_CACHED_RUNS = 500
MAX_CACHED_BYTES = 32_000_000
"""Counted as stored events. The latest run stays cached whatever its size."""


@dataclass(slots=True)
class FoldedRun:
    """All that is derived from a run's events up to `state.seq`."""

    state: RunState
    info: RunInfo
    last_event_at: float = 0.0
    byte_count: int = 0


class StateCache:
    """Evicts the least recently used. An entry must be checked against the journal before use."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[FoldedRun, int]] = OrderedDict()
        self._byte_count = 0

    def get(self, run_id: str) -> FoldedRun | None:
        entry = self._entries.get(run_id)
        return entry[0] if entry else None

    def put(self, run: FoldedRun) -> None:
        """Add `run`, or account for its growth."""
        self.discard(run.state.id)
        self._entries[run.state.id] = run, run.byte_count
        self._byte_count += run.byte_count
        while len(self._entries) > MAX_CACHED_RUNS or (
            self._byte_count > MAX_CACHED_BYTES and len(self._entries) > 1
        ):
            self.discard(next(iter(self._entries)))

    def discard(self, run_id: str) -> None:
        if entry := self._entries.pop(run_id, None):
            self._byte_count -= entry[1]
