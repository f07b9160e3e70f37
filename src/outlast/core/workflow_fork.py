"""Selection of the events that a workflow's fork copies from its source run.

Steps are numbered in the order in which they were scheduled. No step depends on a later one, so
the first steps retain their results even if they finished after later ones had started.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.messages import ToolCall
from outlast.core.workflow_state import Step, WorkflowState


def build_workflow_fork_events(
    source: str, events: Sequence[e.Event], step_count: int, input_text: str | None, now: float
) -> list[e.Event]:
    """Return the initial events of a fork that has the first `step_count` steps of `source`.

    `input_text` replaces the input. The waits that had not ended start again at `now`.
    """
    state = WorkflowState.from_events(source, events)
    steps = list(state.steps.values())
    _validate_step_count(source, steps, step_count)
    end_seq = steps[step_count].scheduled.seq if steps[step_count:] else state.seq + 1
    copier = _StepCopier(events, steps[:step_count], end_seq, now)
    start_event = replace(
        state.started, prompt=input_text or state.started.prompt, parent=None, depth=0
    )
    return [start_event, *copier.copy_events(), e.RunForked(source, step_count)]


def _validate_step_count(source: str, steps: Sequence[Step], step_count: int) -> None:
    if not (isinstance(step_count, int) and 0 <= step_count <= len(steps)):
        raise UsageError.from_template(
            t"Run {source:run} has no step {step_count!r}. Fork it at 0 to {len(steps)}."
        )
    for number, step in enumerate(steps[:step_count], 1):
        if not (step.finished or _is_wait(step)):
            raise UsageError.from_template(
                t"Step {number} ('{step.scheduled.name}') of run {source:run} has no result. "
                t"Let it finish, or fork at step {number - 1}."
            )


def _is_wait(step: Step) -> bool:
    return step.scheduled.kind in ("timer", "signal")


class _StepCopier:
    """Copies the events of `steps`. `end_seq` is that of the first step that the fork lacks."""

    def __init__(
        self, events: Sequence[e.Event], steps: Sequence[Step], end_seq: int, now: float
    ) -> None:
        self._events = events
        self._steps = {step.id: step for step in steps}
        self._end_seq = end_seq
        self._now = now
        parent_ids = {
            event.call_id
            for event in events
            if isinstance(event, e.ToolStarted | e.ChildRunStarted) and event.child
        }
        # A child run's id derives from its step's. If the fork retried the step under the same
        # id, it would continue the source's child run.
        self._new_ids = {
            step.id: ToolCall(step.scheduled.name).call_id
            for step in steps
            if (step.id in parent_ids or step.scheduled.kind in ("agent", "workflow"))
            and not (step.finished and step.finished.outcome == "ok")
        }

    def copy_events(self) -> Iterator[e.Event]:
        # Any other signal may answer work that the fork does again, as a review of a draft does.
        signal_seqs = {step.signal.seq for step in self._steps.values() if step.signal}
        for event in self._events:
            if step := self._steps.get(getattr(event, "call_id", "")):
                if copy := self._copy_step_event(event, step):
                    yield copy
            elif isinstance(event, e.WorkflowEnded):
                if failed_ids := self._convert_ids(event.failed_call_ids):
                    yield replace(event, failed_call_ids=failed_ids)
            elif event.seq in signal_seqs or (
                isinstance(event, e.Noted) and event.seq < self._end_seq
            ):
                yield event

    def _copy_step_event(self, event: e.Event, step: Step) -> e.Event | None:
        call_id = self._new_ids.get(step.id, step.id)
        if isinstance(event, e.StepScheduled):
            handled_ids = self._convert_ids(event.handled_call_ids)
            event = replace(event, call_id=call_id, handled_call_ids=handled_ids)
            if event.wake_at is not None and self._is_restarted(step):
                seconds = event.arguments.get("seconds", event.wake_at - event.at)
                return replace(event, at=self._now, wake_at=self._now + seconds)
            return event
        if self._is_restarted(step):
            return event if step.is_cancelled and event is step.finished else None
        if call_id == step.id:
            return event
        if isinstance(event, e.ToolStarted):
            return replace(event, call_id=call_id, child=None)
        is_own_event = isinstance(event, e.ToolFinished | e.StepReopened | e.CallApproved)
        return replace(event, call_id=call_id) if is_own_event else None

    def _is_restarted(self, step: Step) -> bool:
        """Return True for a wait that has not ended, or a timeout on steps that the fork redoes."""
        if not _is_wait(step):
            return False
        if step.finished is None or step.is_cancelled:
            return True
        is_timeout = (step.scheduled.kind, step.scheduled.name) == ("timer", "asyncio.timeout")
        return is_timeout and step.finished.seq > self._end_seq

    def _convert_ids(self, call_ids: Sequence[str]) -> tuple[str, ...]:
        """Return the fork's ids for those of `call_ids` that it has."""
        return tuple(self._new_ids.get(id, id) for id in call_ids if id in self._steps)
