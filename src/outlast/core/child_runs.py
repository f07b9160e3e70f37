"""The state of the child runs that a run's tools and guardrails start with `run_agent`."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class ChildRunIndex:
    """The `call_id` of a child is empty if a guardrail of a message or an answer started it."""

    open: dict[str, str] = field(default_factory=dict)
    """By child id, the `call_id` of each child whose usage has not been added to the run's."""
    abandoned: list[str] = field(default_factory=list)
    """The children that were open when their tool or guardrail finished, until cancelled."""
    finished: set[str] = field(default_factory=set)

    def is_unfinished(self, child_id: str) -> bool:
        return child_id in self.open or child_id in self.abandoned

    def abandon_children(self, call_id: str) -> None:
        for child_id in [key for key, owner in self.open.items() if owner == call_id]:
            del self.open[child_id]
            self.abandoned.append(child_id)

    def finish_child(self, child_id: str) -> None:
        if self.open.pop(child_id, None) is None:
            self.abandoned.remove(child_id)
        self.finished.add(child_id)
