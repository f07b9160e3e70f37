"""A run's working time, which excludes waiting for a user and downtime after a crash."""

from msgspec import Struct

from outlast.core import events as e

_ACTIVITY_CLASSES = frozenset({
    e.AgentSet, e.HandedOff, e.ModelReplied, e.RequestFailed, e.Checked, e.Compacted,
    e.ToolStarted, e.AttemptFailed, e.ToolFinished, e.CallRewritten, e.CallSuspended,
    e.ChildWaiting, e.ChildRunStarted, e.ChildRunFinished, e.StepScheduled, e.WorkflowEnded,
})  # fmt: skip
"""During an interval of work, these events prove that the driver was alive."""


class WorkingTime(Struct, gc=False, array_like=True):
    """A fold of a run's events. Work that a crash interrupted counts up to its last event."""

    interval_started_at: float = 0.0
    """When the open interval of work began, or 0 if the run is idle."""
    last_activity_at: float = 0.0
    seconds: float = 0.0
    """The total of the closed intervals."""

    @property
    def total_seconds(self) -> float:
        """The working time, up to the last activity if an interval is still open."""
        if not self.interval_started_at:
            return self.seconds
        return self.seconds + max(self.last_activity_at - self.interval_started_at, 0)

    @property
    def counted_until(self) -> float | None:
        """The Unix time up to which `total_seconds` counts an open interval, if there is one."""
        return self.last_activity_at if self.interval_started_at else None

    def apply_event(self, event: e.Event) -> None:
        if not self.interval_started_at:
            if type(event) is e.RunStarted or type(event) is e.RunResumed:
                self.interval_started_at = self.last_activity_at = event.at
        elif type(event) in _ACTIVITY_CLASSES:
            self.last_activity_at = event.at
        elif type(event) is e.RunFinished or type(event) is e.RunWaiting:
            self._close_interval(event.at)
        elif type(event) is e.ApprovalRequested and not event.repeated:
            self.last_activity_at = event.at
        elif type(event) is e.RunResumed:
            self._close_interval(max(self.last_activity_at, event.child_activity_at))
            self.interval_started_at = self.last_activity_at = event.at
        elif type(event) is e.CancelRequested and not event.is_driven:
            self._close_interval(max(self.last_activity_at, event.child_activity_at))
        if type(event) is e.RunForked:  # the copied events are the source run's work
            self.interval_started_at = self.last_activity_at = self.seconds = 0.0

    def _close_interval(self, ended_at: float) -> None:
        self.last_activity_at = ended_at
        self.seconds = self.total_seconds
        self.interval_started_at = 0.0
