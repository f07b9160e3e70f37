"""The progress of a workflow's `map` calls, which the terminal shows in place of their steps."""

from dataclasses import dataclass, field

from outlast.core import events as e
from outlast.core.text import truncate_to_line

_REPORTS_PER_MAP = 10


@dataclass(slots=True)
class MapProgress:
    """The steps of one outermost `map` call."""

    name: str
    """The name of its first step."""
    item_count: int
    started_count: int = 0
    """Items start in order, so this includes those that needed no step."""
    scheduled_count: int = 0
    finished_count: int = 0
    failed_count: int = 0
    reported_count: int = 0
    """The value of `finished_count` in the latest printed line."""

    @property
    def total_count(self) -> int:
        """An item counts as one step until it starts, so this grows if items have several."""
        return self.scheduled_count + self.item_count - self.started_count

    @property
    def is_finished(self) -> bool:
        return self.finished_count == self.total_count

    @property
    def is_report_due(self) -> bool:
        return (self.finished_count - self.reported_count) * _REPORTS_PER_MAP >= self.total_count

    def discard_remaining_items(self) -> None:
        """Count the last items as needing no step, unless a failure may have cancelled them."""
        if not self.failed_count:
            self.item_count = self.started_count

    def format_title(self) -> str:
        return f"map {truncate_to_line(self.name, 40)}"

    def format_counts(self) -> str:
        failures = f", {self.failed_count:,} failed" if self.failed_count else ""
        return f"{self.finished_count:,} of {self.total_count:,} steps{failures}"


@dataclass(slots=True)
class WorkflowProgress:
    """A fold of one run's events. It stays empty for an agent's run."""

    maps: dict[int, MapProgress] = field(default_factory=dict)
    steps: dict[str, e.StepScheduled] = field(default_factory=dict)
    _failed_ids: set[str] = field(default_factory=set)

    def get_map(self, call_id: str) -> MapProgress | None:
        step = self.steps.get(call_id)
        return self.maps[step.maps[0].map_id] if step and step.maps else None

    def apply_event(self, event: e.Event) -> None:
        match event:
            case e.StepScheduled():
                self.steps[event.call_id] = event
                if event.maps:
                    self._add_map_step(event.name, event.maps[0])
            case e.ToolFinished() if progress := self.get_map(event.call_id):
                progress.finished_count += 1
                if event.outcome not in ("ok", "cancelled"):
                    self._failed_ids.add(event.call_id)
                    progress.failed_count += 1
            case e.StepReopened() if progress := self.get_map(event.call_id):
                progress.finished_count -= 1
                progress.reported_count = progress.finished_count
                progress.failed_count -= event.call_id in self._failed_ids
                self._failed_ids.discard(event.call_id)

    def _add_map_step(self, name: str, item: e.MapItem) -> None:
        progress = self.maps.setdefault(item.map_id, MapProgress(name, item.size))
        progress.item_count = item.size
        progress.started_count = max(progress.started_count, item.index + 1)
        progress.scheduled_count += 1
