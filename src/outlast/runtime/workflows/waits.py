"""The index of the steps that wait for a time, a signal, a decision or a waiting child run."""

from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush

from outlast.core import events as e
from outlast.core.workflow_state import Step, WorkflowState


def get_deadline(step: Step) -> float | None:
    """Return the Unix time at which an open step continues without any input."""
    if step.scheduled.kind in ("timer", "signal"):
        return step.wake_at
    if step.call.depends_on_child:
        return step.call.child_wait.wake_at if step.call.child_wait else None
    return step.call.pending[0].expires_at if step.call.pending else None


class WaitIndex:
    """Finds the next wait that ends, without a scan. A read removes the stale entries."""

    def __init__(self, state: WorkflowState, awaited_ids: Mapping[str, object]) -> None:
        self._state = state
        self._awaited_ids = awaited_ids
        self._deadlines: list[tuple[float, int, str]] = []
        self._signal_waits: dict[str, deque[Step]] = {}
        self._changed_signal_names: dict[str, None] = {}

    def add_step(self, step: Step) -> None:
        if (deadline := get_deadline(step)) is not None:
            heappush(self._deadlines, (deadline, step.scheduled.seq, step.id))
        if step.scheduled.kind == "signal":
            self._signal_waits.setdefault(step.scheduled.name, deque()).append(step)
            self.add_signal(step.scheduled.name)

    def add_signal(self, name: str) -> None:
        self._changed_signal_names[name] = None

    def _is_open(self, step: Step) -> bool:
        return step.finished is None and step.id in self._awaited_ids

    def find_next_deadline(self) -> tuple[float, Step] | None:
        while self._deadlines:
            deadline, _, call_id = self._deadlines[0]
            step = self._state.steps[call_id]
            if self._is_open(step) and get_deadline(step) == deadline:
                return deadline, step
            heappop(self._deadlines)
        return None

    def remove_next_deadline(self) -> None:
        heappop(self._deadlines)

    def find_next_signal(self) -> tuple[e.SignalSent, Step] | None:
        """Return the earliest buffered signal that a step waits for, and the first such step."""
        matches = []
        for name in list(self._changed_signal_names):
            waits = self._signal_waits.get(name)
            while waits and not self._is_open(waits[0]):
                waits.popleft()
            if waits and (signals := self._state.signals.get(name)):
                matches.append((signals[0], waits[0]))
            else:
                del self._changed_signal_names[name]
        return min(matches, key=lambda match: match[0].seq, default=None)
