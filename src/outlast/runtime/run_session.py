"""The part of driving a run that every kind of run shares: ownership, appends and tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Protocol

from outlast.core import events as e
from outlast.core.errors import JournalError, OwnershipLostError, UnknownRunError
from outlast.core.run_state import RunState
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.tracing import trace_run
from outlast.system.error_formatting import format_error
lazy from outlast.runtime.engine import Engine

Operation = Callable[[], Awaitable[Sequence[e.Event]]]
"""Performs some I/O, and returns the events that record its outcome."""

_CANCEL_TIMEOUT_SECONDS = 2.0
_MAX_GROUPED_RESULT_LENGTH = 100_000


class RunSession(Protocol):
    """One period of ownership of a run. A driver schedules and journals through it."""

    engine: Engine
    log: RunLog
    config: RunConfig
    resources: AsyncExitStack
    """Closed when the session ends, by the task that runs the loop."""
    applies_deadlines: bool = True
    """False if timers and expirations come from a recording, and not from the clock."""

    @property
    def active_tasks(self) -> Collection[str]:
        """The keys of the tasks that have started and not finished."""

    @property
    def must_stop(self) -> bool:
        """True if the run has a pending termination, has another owner, or is not running."""

    async def run(self, loop: Callable[[], Awaitable[None]], is_new: bool) -> None:
        """Take ownership of the run and execute `loop`. A new run already has this owner."""

    async def synchronize(self) -> bool:
        """Apply the events of other writers, and return True if the run is still running."""

    def verify_ownership(self, state: RunState) -> bool:
        """Return True, or raise OwnershipLostError if `state` has a later owner."""

    def check_task_errors(self) -> bool:
        """Raise the error of a failed task, or return True if other tasks must finish first."""

    async def append(self, *events: e.Event) -> None:
        """Journal outcomes regardless of concurrent writes. Stale events are dropped."""

    async def commit_decision(self, events: Sequence[e.Event]) -> bool:
        """Journal `events` and return True, unless the state has changed since it was last read."""

    def start_task(self, key: str, operation: Operation) -> None:
        """Execute `operation` concurrently, and append its events."""

    async def run_exclusively(self, key: str, operation: Operation) -> Sequence[e.Event]:
        """Execute `operation` while no task is active, and return the events left to append."""

    async def run_interruptibly[T](self, awaitable: Awaitable[T]) -> T | None:
        """Await `awaitable` in the current task. Cancel it and return None once `must_stop`."""

    async def wait_for_change(self) -> None:
        """Wait until a task finishes or an event is appended."""

    async def cancel_tasks(self) -> None:
        """Cancel the active tasks, and discard their outcomes."""


async def validate_and_run(
    session: RunSession, loop: Callable[[], Awaitable[None]], is_new: bool
) -> None:
    # Recovery and cluster workers resume a run without a handle that has validated its config.
    if not (is_new or session.config.root_id):
        await session.log.catch_up()
        session.engine.validate_config(session.config, session.log.state)
    await session.run(loop, is_new)


async def find_child_activity(engine: Engine, state: RunState) -> float:
    """Return the time of the last activity of a running run's open descendants, or 0.

    A parent writes no event while a child run works, so after a crash only the child's journal
    shows how long the parent was alive.
    """
    if state.status != "running":
        return 0.0
    times = [0.0]
    for child in map(engine.get_log, state.open_children):
        await child.catch_up()
        times.append(child.state.working_time.last_activity_at)
        times.append(await find_child_activity(engine, child.state))
    return max(times)


def _can_share_write(result: e.ToolFinished) -> bool:
    """Return False for a large result, so that a write stays within the database's limits."""
    return len(result.output) <= _MAX_GROUPED_RESULT_LENGTH and not result.images


class LiveSession(RunSession):
    """The session of a process that holds the run's lock. Tasks are asyncio tasks."""

    def __init__(self, engine: Engine, log: RunLog, config: RunConfig) -> None:
        self.engine = engine
        self.log = log
        self.config = config
        self.resources = AsyncExitStack()
        self._state: RunState = log.state
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._unwritten_results: dict[str, e.ToolFinished] = {}
        """By task key, the results that wait for the log's current write to end."""
        self._task_error: BaseException | None = None
        self._changed = asyncio.Event()
        self._owner_seq = 0
        self._notified_seq = 0
        self._cancel_scope: asyncio.Timeout | None = None
        self._stop_monitor: asyncio.Task[None] | None = None

    @property
    def active_tasks(self) -> Collection[str]:
        return self._tasks

    @property
    def is_owner(self) -> bool:
        return self._state.owner_seq == self._owner_seq

    @property
    def must_stop(self) -> bool:
        state = self._state
        return bool(state.pending_termination) or not self.is_owner or state.status != "running"

    async def run(self, loop: Callable[[], Awaitable[None]], is_new: bool) -> None:
        with self.log.journal.watch(self.log.id, self._handle_notification):
            if not (is_new or await self._take_over()):
                return
            self._owner_seq = self._state.owner_seq
            self.config.error = None
            async with trace_run(self.log), self.resources:
                try:
                    await loop()
                except JournalError, UnknownRunError:
                    raise
                except Exception as error:
                    self.config.error = error
                    await self.append(e.RunFinished("failed", format_error(error)))
                finally:
                    await self.cancel_tasks()

    async def _take_over(self) -> bool:
        """Append `RunResumed`, and return True unless the run is inactive."""
        child_activity_at = await find_child_activity(self.engine, self._state)
        return await self.log.commit(partial(self._build_takeover_events, child_activity_at))

    def _build_takeover_events(self, child_activity_at: float, state: RunState) -> list[e.Event]:
        if not state.is_active:
            return []
        fencing_token = self.config.fencing_token
        if fencing_token and state.fencing_token and fencing_token < state.fencing_token:
            raise OwnershipLostError(f"A later worker has taken run {state.id} over.")
        return [e.RunResumed(state.status == "running", fencing_token, child_activity_at)]

    async def synchronize(self) -> bool:
        state = self._state
        while self.verify_ownership(state) and state.status == "running":
            self._changed.clear()
            if self._notified_seq <= state.seq:
                return True
            self._notified_seq = 0
            await self.log.catch_up()
        return False

    def verify_ownership(self, state: RunState) -> bool:
        if state.owner_seq != self._owner_seq:
            raise OwnershipLostError(f"Another process has taken run {state.id} over.")
        return True

    def check_task_errors(self) -> bool:
        error = self._task_error
        if error is None:
            return False
        is_fatal = isinstance(error, JournalError) or not isinstance(error, Exception)
        if is_fatal or not (self._tasks or self._state.pending_termination):
            raise error
        # The other tasks finish first, so that one error does not lose their results.
        return not self._state.pending_termination

    async def append(self, *events: e.Event) -> None:
        def select_events(state: RunState) -> Sequence[e.Event]:
            self.verify_ownership(state)
            return [event for event in events if state.accepts_event(event)]

        await self.log.commit(select_events)

    async def commit_decision(self, events: Sequence[e.Event]) -> bool:
        seq = self._state.seq
        return await self.log.commit(lambda state: events if state.seq == seq else ())

    def start_task(self, key: str, operation: Operation) -> None:
        self._tasks[key] = asyncio.create_task(self._run_task(key, operation))

    async def _run_task(self, key: str, operation: Operation) -> None:
        try:
            match await operation():
                case [e.ToolFinished() as result] if _can_share_write(result):
                    await self._append_result(key, result)
                case events:
                    await self.append(*events)
        except asyncio.CancelledError, GeneratorExit:
            raise
        except BaseException as error:
            is_crash = not isinstance(error, Exception)
            if is_crash or self._task_error is None:
                self._task_error = error
        finally:
            self._tasks.pop(key, None)
            self._changed.set()

    async def _append_result(self, key: str, result: e.ToolFinished) -> None:
        """Append `result`, in one write with those of the other tasks that wait for the log.

        Parallel calls would otherwise cost one database round trip each, in sequence.
        """
        unwritten = self._unwritten_results
        unwritten[key] = result
        selected_keys: list[str] = []

        def select_events(state: RunState) -> Sequence[e.Event]:
            if key not in unwritten:  # another task has written it
                return ()
            self.verify_ownership(state)
            selected_keys[:] = unwritten
            return [event for event in unwritten.values() if state.accepts_event(event)]

        try:
            await self.log.commit(select_events)
        finally:
            unwritten.pop(key, None)
        # The driver must not see an active task for a call that has a result.
        for selected_key in selected_keys:
            unwritten.pop(selected_key, None)
            self._tasks.pop(selected_key, None)

    async def run_exclusively(self, key: str, operation: Operation) -> Sequence[e.Event]:
        # No other task is active, so the operation does not need a task of its own.
        return await self.run_interruptibly(operation()) or ()

    async def run_interruptibly[T](self, awaitable: Awaitable[T]) -> T | None:
        # No task is created, because a toolset must be closed by the task that opened it.
        cancel_scope = self._cancel_scope = asyncio.timeout(None)
        try:
            async with cancel_scope:
                return await awaitable
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            return None
        finally:
            if self._stop_monitor:
                self._stop_monitor.cancel()
            self._cancel_scope = self._stop_monitor = None

    def _handle_notification(self, notification: int | e.LiveEvent) -> None:
        """Record that the journal has reached a `seq`. Live events are ignored."""
        if not isinstance(notification, int):
            return
        self._notified_seq = max(self._notified_seq, notification)
        self._changed.set()
        # The loop is blocked in run_interruptibly, so another task must read the new events.
        is_unmonitored = self._stop_monitor is None
        if self._cancel_scope and is_unmonitored:
            has_unread_events = notification > self._state.seq
            if has_unread_events or self.must_stop:
                self._stop_monitor = asyncio.create_task(self._cancel_on_stop(self._cancel_scope))

    async def _cancel_on_stop(self, cancel_scope: asyncio.Timeout) -> None:
        while not self.must_stop:
            await self._changed.wait()
            self._changed.clear()
            if self._notified_seq > self._state.seq:
                with suppress(JournalError):  # the next append raises a persistent error
                    await self.log.catch_up()
        cancel_scope.reschedule(0)

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    def notify_change(self) -> None:
        """End the current or the next `wait_for_change`."""
        self._changed.set()

    async def cancel_tasks(self, keys: Iterable[str] | None = None) -> None:
        """Cancel the tasks with `keys`, or by default all of them."""
        keys = self._tasks if keys is None else keys
        if tasks := {key: self._tasks[key] for key in keys if key in self._tasks}:
            for task in tasks.values():
                task.cancel()
            await asyncio.wait(tasks.values(), timeout=_CANCEL_TIMEOUT_SECONDS)
            for key in tasks:
                self._tasks.pop(key, None)
