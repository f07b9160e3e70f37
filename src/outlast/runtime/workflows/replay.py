"""Matching the calls of a workflow's function with its recorded steps. This module does no I/O.

A call claims the recorded step that has its identity. Results are delivered in journal order,
whether they were recorded a month ago or a moment ago, so a replay and a live run take one path.
"""

import asyncio
import weakref
from collections.abc import Coroutine, Hashable
from dataclasses import dataclass
from functools import partial
from heapq import heapify, heappop, heappush
from typing import Any

import msgspec

from outlast.core import events as e
from outlast.core.errors import OutlastError, UsageError
from outlast.core.formatting import format_tool_call
from outlast.core.messages import Json
from outlast.core.workflow_state import Step, WorkflowState
from outlast.journal import codec
from outlast.runtime.workflows.errors import find_failed_call_ids
from outlast.runtime.workflows.scheduler import TIMEOUT_NAME, Scheduler

_encode_sorted = msgspec.json.Encoder(order="sorted").encode

type Callee = tuple[e.StepKind, str]
"""The kind and the name of what a step calls."""


@dataclass(slots=True, eq=False)
class StepRequest:
    """One call that the function has made in this execution."""

    kind: e.StepKind
    name: str
    arguments: Json
    """As JSON values."""
    positional_count: int = 0
    key: str | None = None
    target: Any = None
    """What executes the step: a `FunctionCall`, or the definition of a child run."""
    duration_seconds: float | None = None
    """The length of a timer, or the timeout of a wait for a signal."""
    maps: tuple[e.MapItem, ...] = ()
    handled_call_ids: tuple[str, ...] = ()
    occurrence: int = 1
    step: Step | None = None
    """The recorded step, once there is one."""
    future: asyncio.Future[e.ToolFinished] | None = None

    @property
    def is_abandoned(self) -> bool:
        return self.future is not None and self.future.cancelled()


def _get_signature(call: StepRequest | e.StepScheduled) -> Hashable:
    """Return a value that is equal for calls with the same callee and arguments.

    Both sides are redacted first, so that the stored arguments match the real ones.
    """
    items = call.arguments
    if call.positional_count == len(items):
        values: list[Any] = [*items.values(), None]
    else:
        pairs = list(items.items())
        values = [value for _, value in pairs[: call.positional_count]]
        values.append(dict(pairs[call.positional_count :]))
    return call.kind, codec.encode_value([call.name, values], _encode_sorted)


def _get_identity(event: e.StepScheduled) -> Hashable:
    return (_get_signature(event), event.occurrence) if event.key is None else event.key


def _is_equivalent(request: StepRequest, step: Step) -> bool:
    """Return True for a timer, or for a call that only passes its arguments in another way.

    A timer has no side effect, and its duration often comes from the clock.
    """
    recorded = step.scheduled
    return request.kind == "timer" or (
        recorded.key is None
        and request.positional_count != recorded.positional_count
        and codec.encode_value(request.arguments, _encode_sorted)
        == codec.encode_value(recorded.arguments, _encode_sorted)
    )


class Replay:
    """One execution of a workflow's function against the steps in `state`."""

    def __init__(self, state: WorkflowState, started_at: float) -> None:
        # A reference cycle would retain each finished run's state until a garbage collection.
        self.scheduler = Scheduler(partial(Replay._create_timer, weakref.proxy(self)), started_at)
        self.unrecorded: dict[StepRequest, None] = {}
        """The calls that may be recorded as new steps, in the order in which they were made."""
        self.claimed_open: list[StepRequest] = []
        """The calls that have claimed a step with no result. The driver removes them."""
        self.abandoned: list[StepRequest] = []
        """The recorded calls that the function has cancelled. The driver removes them."""
        self.awaited: dict[str, StepRequest] = {}
        """By `call_id`, the recorded calls whose result the function still awaits."""
        self.blocking_seq = 0
        """The `seq` of an unclaimed result that delays later ones, or 0."""
        self.last_timeout_id = ""
        """The `call_id` of the latest `asyncio.timeout` that has expired."""
        self._state = state
        self._is_closed = False
        self._occurrences: dict[Hashable, int] = {}
        self._keys: set[str] = set()
        self._steps_by_identity: dict[Hashable, Step] = {}
        self._unclaimed: dict[Callee, dict[Step, None]] = {}
        self._held: dict[Callee, list[StepRequest]] = {}
        """The new calls that must not start while `_unclaimed` has a step of their callee."""
        self._deliverable: list[tuple[int, str]] = []
        """A heap of the `seq` and `call_id` of the results that the function awaits."""
        self._claimed_ids: set[str] = set()
        self._function_task: asyncio.Task[str] | None = None
        self._received_error_ids: list[str] = []
        """The failed steps whose errors were delivered before the function ended, in order."""
        self._handler_indexes: dict[str, int] = {}
        """By `call_id`, the length of that list when a handler of its error first made a call."""
        self._head_index = 0
        self._seen_count = len(state.results)
        for step in state.steps.values():
            self._index_step(step)

    def _index_step(self, step: Step) -> None:
        event = step.scheduled
        self._steps_by_identity[_get_identity(event)] = step
        if not step.is_superseded:
            self._unclaimed.setdefault((event.kind, event.name), {})[step] = None

    def start_function(self, coroutine: Coroutine[Any, Any, str]) -> asyncio.Task[str]:
        self._function_task = self.scheduler.start_task(coroutine)
        return self._function_task

    def close(self) -> None:
        """Unwind the function's tasks. A call from their cleanup code is cancelled."""
        self._is_closed = True
        self.scheduler.close()

    # The function's side

    def submit(self, request: StepRequest) -> asyncio.Future[e.ToolFinished]:
        """Return the future of the call's result. If it is cancelled, call `abandon`."""
        future = request.future = self.scheduler.loop.create_future()
        for call_id in request.handled_call_ids:
            self._handler_indexes.setdefault(call_id, len(self._received_error_ids))
        if self._is_closed:
            future.cancel()
        elif step := self._find_step(request):
            self._claim_step(request, step)
        elif request.key is None and (request.kind, request.name) in self._unclaimed:
            self._held.setdefault((request.kind, request.name), []).append(request)
        else:
            self.unrecorded[request] = None
        return future

    def deliver_if_next(self, request: StepRequest) -> None:
        """Deliver a recorded result at once if the caller, which awaits it next, is the only task.

        The order is the same as through the scheduler, and a sequential replay is faster.
        """
        deliverable = self._deliverable
        is_next = deliverable and request.step and deliverable[0][1] == request.step.id
        if is_next and len(deliverable) == 1 and self.scheduler.is_current_task_alone():
            self._deliver_next_result()

    def abandon(self, request: StepRequest) -> None:
        if request.step is None:
            self.unrecorded.pop(request, None)
        elif self.awaited.pop(request.step.id, None):
            self.abandoned.append(request)

    def _create_timer(self, name: str, seconds: float) -> asyncio.Future[Any]:
        request = StepRequest("timer", name, {"seconds": seconds}, 1, duration_seconds=seconds)
        future = self.submit(request)

        def handle_outcome(future: asyncio.Future[e.ToolFinished]) -> None:
            if future.cancelled():
                self.abandon(request)
            elif name == TIMEOUT_NAME:
                self.last_timeout_id = future.result().call_id

        future.add_done_callback(handle_outcome)
        return future

    def _find_step(self, request: StepRequest) -> Step | None:
        if request.key is None:
            signature = _get_signature(request)
            request.occurrence = self._occurrences.get(signature, 0) + 1
            self._occurrences[signature] = request.occurrence
            return self._steps_by_identity.get((signature, request.occurrence))
        key = codec.sanitize_value(request.key)
        if key in self._keys:
            raise UsageError(
                f"Step '{request.name}' has key={request.key!r}, which this run has already used. "
                "Give each call its own key."
            )
        self._keys.add(key)
        step = self._steps_by_identity.get(key)
        if step and step.scheduled.kind != request.kind:
            raise UsageError(
                f"The {request.kind} step '{request.name}' has key={request.key!r}, which is that "
                f"of the recorded {step.scheduled.kind} step '{step.scheduled.name}'. Change it."
            )
        return step

    def _claim_step(self, request: StepRequest, step: Step) -> None:
        callee = step.scheduled.kind, step.scheduled.name
        if (unclaimed := self._unclaimed.get(callee)) is not None:
            unclaimed.pop(step, None)
            if not unclaimed:
                del self._unclaimed[callee]
                held = self._held.pop(callee, ())
                self.unrecorded |= {item: None for item in held if not item.is_abandoned}
        self.attach_step(request, step)
        if step.finished is None or step.finished.outcome == "cancelled":
            self.claimed_open.append(request)
        else:
            heappush(self._deliverable, (step.finished.seq, step.id))

    # The driver's side

    def attach_step(self, request: StepRequest, step: Step) -> None:
        """Associate `request` with its recorded step."""
        request.step = step
        self.unrecorded.pop(request, None)
        self.awaited[step.id] = request
        self._claimed_ids.add(step.id)

    def advance(self) -> None:
        """Run the function until it needs a result that it cannot be given yet."""
        results = self._state.results
        self.blocking_seq = 0
        for result in results[self._seen_count :]:
            if result.call_id in self.awaited:
                heappush(self._deliverable, (result.seq, result.call_id))
        self._seen_count = len(results)
        if self._deliverable or self.scheduler.has_ready_task:
            self.scheduler.run_until_blocked(self._deliver_next_result)

    def _deliver_next_result(self) -> bool:
        self.blocking_seq = 0
        deliverable = self._deliverable
        while deliverable and deliverable[0][1] not in self.awaited:
            heappop(deliverable)
        if not deliverable:
            return False
        next_seq, call_id = deliverable[0]
        head_seq = self._find_unclaimed_result(next_seq)
        if not head_seq or self._state.steps[call_id].opened_seq > head_seq:
            heappop(deliverable)
        elif not (call_id := self._pop_inserted_result(head_seq)):
            self.blocking_seq = head_seq
            return False
        request = self.awaited.pop(call_id)
        assert request.step and request.step.finished and request.future
        self.scheduler.time = max(self.scheduler.time, request.step.finished.at)
        if not request.future.done():
            request.future.set_result(request.step.finished)
            has_ended = self._function_task and self._function_task.done()
            if request.step.finished.outcome != "ok" and not has_ended:
                self._received_error_ids.append(call_id)
        return True

    def _find_unclaimed_result(self, before_seq: int) -> int:
        """Return the `seq` of the first unclaimed result before `before_seq`, or 0.

        There is one only if the function has changed, or a step has been reopened.
        """
        results = self._state.results
        while (result := results[self._head_index]).seq < before_seq:
            is_current = self._state.steps[result.call_id].finished is result
            if is_current and result.call_id not in self._claimed_ids:
                return result.seq
            self._head_index += 1
        return 0

    def _pop_inserted_result(self, head_seq: int) -> str:
        """Remove the first result of a step that is newer than `head_seq`, and return its id.

        A deployment may have inserted that step before the one whose result is at `head_seq`.
        Delivering it first lets the function reach that result in its recorded order.
        """
        steps = self._state.steps
        entries = [
            entry
            for entry in self._deliverable
            if steps[entry[1]].opened_seq > head_seq and entry[1] in self.awaited
        ]
        if not entries:
            return ""
        self._deliverable.remove(entry := min(entries))
        heapify(self._deliverable)
        return entry[1]

    def skip_unclaimed_results(self) -> None:
        """Stop waiting for the function to claim the results before the next deliverable one."""
        while self._state.results[self._head_index].seq < self._deliverable[0][0]:
            self._head_index += 1

    def match_held_call(self) -> bool:
        """Let a held call claim an equivalent unclaimed step, and return True if one did."""
        for callee, requests in self._held.items():
            for index, request in enumerate(requests):
                if request.is_abandoned:
                    continue
                steps = (item for item in self._unclaimed[callee] if _is_equivalent(request, item))
                if not (step := next(steps, None)):
                    break
                del requests[: index + 1]
                self._steps_by_identity.pop(_get_identity(step.scheduled), None)
                self._claim_step(request, step)
                return True
        return False

    def list_uncaught_call_ids(self, error: BaseException) -> tuple[str, ...]:
        """Return the steps that a resume retries, after the function has raised `error`.

        Besides its causes, these are the concurrent steps whose errors came too late to be caught.
        Otherwise an outage in a fan-out would need one resume for each failed step.
        """
        steps = self._state.steps
        cause_ids = [id for id in find_failed_call_ids(error, self.last_timeout_id) if id in steps]
        cause_seqs = [result.seq for id in cause_ids if (result := steps[id].finished)]
        first_seq = min(cause_seqs, default=0)
        end = min(filter(None, map(self._handler_indexes.get, cause_ids)), default=None)
        excluded_ids = {*cause_ids, *self._received_error_ids[:end]}
        concurrent_ids = [
            step.id
            for step in steps.values()
            if step.finished
            and step.finished.outcome not in ("ok", "cancelled")
            and step.opened_seq < first_seq < step.finished.seq
            and step.id not in excluded_ids
        ]
        return (*cause_ids, *concurrent_ids)

    def raise_if_diverged(self) -> None:
        """Raise OutlastError if a call is held. Call this once nothing else can progress."""
        for callee, requests in self._held.items():
            for request in (item for item in requests if not item.is_abandoned):
                recorded = next(iter(self._unclaimed[callee])).scheduled
                # Redact first, or the truncation could leave a part of a secret.
                arguments = codec.sanitize_value(request.arguments)
                raise OutlastError(
                    f"The workflow calls {format_tool_call(request.name, arguments, 600)}, "
                    "but has not repeated the recorded call "
                    f"{format_tool_call(recorded.name, recorded.arguments, 600)}, so the new call "
                    "did not start. If an argument comes from the clock, a random number or I/O, "
                    "compute it in a step. If it is a different call, give it a `key`. Then resume."
                )
