"""Terminal rendering of workflows' steps, in a run and in its child runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from rich.console import Group, RenderableType
from rich.text import Text
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table

from outlast.cli.workflow_progress import MapProgress, WorkflowProgress
from outlast.core import events as e
from outlast.core.formatting import format_event
from outlast.core.text import sanitize_for_terminal

_MAX_BARS = 8
_CHILD_PREFIX = "  │ "


class StepPrinter:
    """Prints a line for each step and result. A `map` has a progress bar, or a line per tenth.

    It is also the Rich renderable of those bars.
    """

    def __init__(
        self, print_line: Callable[[str, str], None], has_bars: bool, history: Iterable[e.Event]
    ) -> None:
        self._print_line = print_line
        self._has_bars = has_bars
        self._runs: defaultdict[str, WorkflowProgress] = defaultdict(WorkflowProgress)
        self._open_maps: dict[int, tuple[MapProgress, str]] = {}
        self._announced_wake_at: float | None = None
        for event in history:
            self._runs[""].apply_event(event)
        for progress in self._runs[""].maps.values():
            progress.reported_count = progress.finished_count

    def __rich__(self) -> RenderableType:
        if not self._open_maps:  # Each printed line redraws this, and even an empty table is slow.
            return Group()
        bars = Table.grid(padding=(0, 1))
        # Rich calls this from its own thread, hence the copy.
        for progress, prefix in list(self._open_maps.values())[:_MAX_BARS]:
            bars.add_row(
                Text(sanitize_for_terminal(prefix + progress.format_title())),
                ProgressBar(progress.total_count, progress.finished_count, 30),
                progress.format_counts(),
            )
        return bars

    def handle_event(self, event: e.Event, run_id: str = "", prefix: str = "") -> bool:
        """Print or absorb `event`, and return False if it is left to the caller."""
        run = self._runs[run_id]
        run.apply_event(event)
        if progress := run.get_map(getattr(event, "call_id", "")):
            self._handle_map_event(event, progress, prefix)
            return True
        match event:
            case e.ChildEvent():
                return self.handle_event(event.event, event.run_id, prefix + _CHILD_PREFIX)
            case e.StepScheduled():
                self._close_idle_maps(prefix)
                self._announced_wake_at = event.wake_at
                self._print_line(prefix + format_event(event), "dim" if prefix else "cyan")
            case e.ToolFinished() if step := run.steps.get(event.call_id):
                if step.kind == "function" and not prefix:  # it may have streamed its output
                    return False
                style = "dim" if event.outcome in ("ok", "cancelled") else "red"
                self._print_line(prefix + format_step_result(step, event), style)
            case e.ToolStarted(child=str()) if event.call_id in run.steps:
                pass  # a child run has an attempt for each time that it wakes
            case e.StepReopened() if step := run.steps.get(event.call_id):
                self._print_line(prefix + format_step_retry(step), "cyan")
            case e.RunWaiting():
                self.report_open_maps()
                return event.wake_at == self._announced_wake_at
            case e.WorkflowEnded():
                self._close_idle_maps(prefix)
            case _:
                return False
        return True

    def report_open_maps(self) -> None:
        """Print the progress that no line shows yet, since the bars are erased."""
        for progress, prefix in self._open_maps.values():
            if self._has_bars or progress.reported_count != progress.finished_count:
                self._report_progress(progress, prefix)
        self._open_maps.clear()

    def _close_idle_maps(self, run_prefix: str) -> None:
        """Report the maps that the workflow has left without a step for their last items."""
        for key, (progress, prefix) in list(self._open_maps.items()):
            if prefix == run_prefix and progress.finished_count == progress.scheduled_count:
                del self._open_maps[key]
                progress.discard_remaining_items()
                self._report_progress(progress, prefix)

    def _handle_map_event(self, event: e.Event, progress: MapProgress, prefix: str) -> None:
        is_first_step = isinstance(event, e.StepScheduled) and progress.scheduled_count == 1
        if isinstance(event, e.AttemptFailed):
            self._print_line(prefix + format_event(event), "yellow")
        elif isinstance(event, e.ToolFinished) and event.outcome not in ("ok", "cancelled"):
            self._print_line(prefix + format_event(event), "red")
        if progress.is_finished:
            if isinstance(event, e.ToolFinished):
                self._open_maps.pop(id(progress), None)
                self._report_progress(progress, prefix)
            return
        self._open_maps[id(progress)] = progress, prefix
        if not self._has_bars and (is_first_step or progress.is_report_due):
            self._report_progress(progress, prefix)

    def _report_progress(self, progress: MapProgress, prefix: str) -> None:
        progress.reported_count = progress.finished_count
        self._print_line(f"{prefix}{progress.format_title()}: {progress.format_counts()}", "cyan")


def format_step_result(step: e.StepScheduled, event: e.ToolFinished) -> str:
    """Format a step's result. That of a wait has no value, unless a signal has arrived."""
    if step.kind not in ("timer", "signal") or (step.kind, event.outcome) == ("signal", "ok"):
        return format_event(event)
    outcomes = {"ok": "ended", "timeout": "timed out"}
    return sanitize_for_terminal(f"← {step.name} {outcomes.get(event.outcome, event.outcome)}")


def format_step_retry(step: e.StepScheduled) -> str:
    return sanitize_for_terminal(f"→ {step.name}, again")
