"""A `RunSession` that follows the order of a recorded run.

Nothing runs concurrently. A task is deferred until its outcome is the next recorded event, and an
external event, such as a message or a crash, is applied at its recorded position.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, suppress

from outlast.core import events as e
from outlast.core.errors import OutlastError
from outlast.core.notes import INTERACTIVE_NOTE, MISSING_SCRIPTS_NOTE
from outlast.core.planner import MODEL_TASK_KEY
from outlast.core.run_state import RunState
from outlast.runtime.engine import Engine
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_session import Operation, RunSession
from outlast.testing.replayer.diff import Difference, diff_events
from outlast.testing.replayer.dynamic_tools import ToolChanges

_EXTERNAL_EVENTS = (
    e.RunForked | e.RunQueued | e.RunResumed | e.Noted | e.MessageSent | e.CancelRequested
    | e.Overridden | e.CallApproved | e.CallDenied | e.Renamed | e.ChildWoke
    | e.ChildRunStarted | e.ChildRunFinished | e.CallRewritten | e.CallSuspended
    | e.RequestFailed
)  # fmt: skip
_INPUT_NOTES = INTERACTIVE_NOTE, MISSING_SCRIPTS_NOTE


def is_external(event: e.Event) -> bool:
    """Return True if a user, a crash or an error caused `event`, and not the agent."""
    is_aside = isinstance(event, e.Nudged) and event.cause == "aside"
    is_failure = isinstance(event, e.RunFinished) and event.status == "failed"
    is_repeated = isinstance(event, e.ApprovalRequested) and event.repeated
    return isinstance(event, _EXTERNAL_EVENTS) or is_aside or is_failure or is_repeated


class _EndOfRecordingError(Exception):
    pass


class ReplaySession(RunSession):
    """Journals only recorded events, and raises `Difference` if the driver produces others."""

    applies_deadlines = False

    def __init__(
        self, engine: Engine, run_id: str, config: RunConfig, events: Sequence[e.Event]
    ) -> None:
        self.engine = engine
        self.log = engine.get_log(run_id)
        self.config = config
        self.resources = AsyncExitStack()
        self.log.initialize_state(events[0])
        self._state = self.log.state
        # Recorded notes refer to the original run's directories, so toolsets write new ones.
        # The notes that record an input of the run remain.
        self._events = [
            e.Noted("", None)
            if isinstance(event, e.Noted) and event.key not in _INPUT_NOTES
            else event
            for event in events
        ]
        self.tool_changes = ToolChanges(self._events)
        self._deferred: dict[str, Operation] = {}
        self._model_task_seq = 0

    @property
    def active_tasks(self) -> Collection[str]:
        return self._deferred

    @property
    def must_stop(self) -> bool:
        return self._state.status != "running"

    async def run(self, loop: Callable[[], Awaitable[None]], is_new: bool) -> None:
        # The events that a fork copied are not compared: another agent may have produced them.
        fork_seqs = [event.seq for event in self._events if isinstance(event, e.RunForked)]
        await self.advance(max(fork_seqs, default=1))
        try:
            with suppress(_EndOfRecordingError):
                while True:
                    await (self.advance() if self.must_stop else loop())
        except OutlastError as error:
            raise self.build_difference(f"today's agent fails. {error}") from error
        finally:
            await self.cancel_tasks()
            await self.resources.aclose()

    async def synchronize(self) -> bool:
        return not self.must_stop

    def verify_ownership(self, state: RunState) -> bool:
        """Return True: one session replays all of the recorded owners."""
        return True

    def check_task_errors(self) -> bool:
        """Return False: a deferred operation raises its error directly."""
        return False

    async def append(self, *events: e.Event) -> None:
        """Apply the notes of toolsets to the state, without journaling them."""
        self._state.notes.update(
            (event.key, event.value) for event in events if isinstance(event, e.Noted)
        )

    async def commit_decision(self, events: Sequence[e.Event]) -> bool:
        if await self.apply_intervening_event():
            return False
        await self._compare_and_advance(events)
        return True

    def start_task(self, key: str, operation: Operation) -> None:
        self._deferred[key] = operation
        if key == MODEL_TASK_KEY:
            self._model_task_seq = self._state.seq

    async def run_exclusively(self, key: str, operation: Operation) -> Sequence[e.Event]:
        self.start_task(key, operation)
        return ()

    async def run_interruptibly[T](self, awaitable: Awaitable[T]) -> T | None:
        return await awaitable

    async def wait_for_change(self) -> None:
        if await self.apply_intervening_event():
            return
        operation = self._deferred.pop(MODEL_TASK_KEY, None)
        if operation is None:
            event = self.get_next_event()
            raise self.build_difference(f"calls are under way, where the record has: {event}")
        # An event applied since this task started may originally have preceded it, in which case
        # the planner selected another action.
        is_stale = self._model_task_seq != self._state.seq
        try:
            await self._compare_and_advance(await operation())
        except Difference:
            if not is_stale:
                raise

    async def cancel_tasks(self) -> None:
        self._deferred.clear()

    def get_next_event(self) -> e.Event:
        """Return the next recorded event. If there is none, the replay ends."""
        if self._state.seq == len(self._events):
            raise _EndOfRecordingError
        return self._events[self._state.seq]

    def iter_remaining_events(self) -> Iterator[e.Event]:
        return (self._events[index] for index in range(self._state.seq, len(self._events)))

    async def advance(self, event_count: int = 1) -> None:
        """Journal the next recorded events, and the rest of any termination that they start."""
        seq = self._state.seq
        owner_seq = self._state.owner_seq
        await self.log.append(self.get_next_event(), *self._events[seq + 1 : seq + event_count])
        while self._state.pending_termination:
            await self.log.append(self.get_next_event())
        if self._state.owner_seq != owner_seq:  # a new owner starts without tasks
            await self.cancel_tasks()

    async def apply_intervening_event(self) -> bool:
        """Apply the next event and return True, if it is external or the outcome of a call."""
        event = self.get_next_event()
        call_id = getattr(event, "call_id", "")
        if (
            is_external(event)
            or self._is_stub_rejection(event)
            or self._is_guardrail_wait(event)
            or self._is_bookkeeping_verdict(event)
        ):
            await self.advance()
        elif call_id in self._deferred:
            await self._compare_and_advance(await self._deferred.pop(call_id)())
        else:
            return False
        return True

    def _is_bookkeeping_verdict(self, event: e.Event) -> bool:
        """Stored runs of the assistant have a `keep_track` guardrail, which passed every call."""
        return (
            isinstance(event, e.Checked)
            and (event.guardrail, event.action) == ("keep_track", "pass")
            and event.guardrail not in self.config.agent.guardrails_by_name
        )

    def _is_guardrail_wait(self, event: e.Event) -> bool:
        """A guardrail's child run is replayed to its end, so it does not wait again."""
        if not isinstance(event, e.ApprovalRequested) or event.call_id in self._deferred:
            return False
        return all(pending.call_id != event.call_id for pending in event.pending)

    def _is_stub_rejection(self, event: e.Event) -> bool:
        """A stub has only the real tool's schema, so it cannot reproduce a validation error."""
        is_invalid = isinstance(event, e.ToolFinished) and event.outcome == "invalid"
        return is_invalid and getattr(event, "name", "") in self.tool_changes.stub_names

    async def _compare_and_advance(self, events: Sequence[e.Event]) -> None:
        for recorded, event in zip(self.iter_remaining_events(), events, strict=False):
            if message := diff_events(recorded, event):
                raise self.build_difference(message)
        if events:
            await self.advance(len(events))

    def build_difference(self, message: str) -> Difference:
        """Return a `Difference` that names the current agent and step."""
        state = self._state
        step = state.step if state.calls or state.answer else state.step + 1
        role = "sub-agent" if self.config.root_id else "agent"
        return Difference(f"{role} '{state.agent}' differs at step {step}: {message}")
