"""The fold of a run's events that defines the metrics of the overview and of the run's page."""

from collections.abc import Iterable

from msgspec import Struct, field

from outlast.core import events as e
from outlast.core.messages import Usage
from outlast.core.working_time import WorkingTime
from outlast.journal.format_1 import find_failed_models
from outlast.server.metrics.sums import BUCKET_SECONDS, Sums, SumTables

_FAILED_OUTCOMES = frozenset({"error", "invalid", "timeout", "unknown"})


class CallTime(Struct, array_like=True, gc=False):
    attempt_started_at: float = 0.0
    """0 if no attempt is executing."""
    has_child: bool = False
    seconds: float | None = None
    """The total of the attempts whose duration is known."""


class RunFold(Struct, array_like=True):
    """Adds one run's events to sums. A child run has its own fold, so no request counts twice.

    A run and its failure are counted in the bucket of `created`, and the failure is retracted if
    the run continues. So in any period, the failures are a subset of the runs.
    """

    created: float
    updated: float = 0.0
    """The run's `updated` when its events were last read."""
    seq: int = 0
    is_root: bool = True
    is_inheriting: bool = False
    """True within the events that a fork copied, which its source has counted."""
    agent: str = ""
    counted_agents: tuple[str, ...] = ()
    is_failed: bool = False
    models: tuple[str, ...] = ()
    retry_at: float = 0.0
    """When the current attempt began, if an earlier attempt at the same request has failed."""
    working_time: WorkingTime = field(default_factory=WorkingTime)
    run_counted_seconds: float = 0.0
    """The working time when the run last ended."""
    agent_counted_seconds: float = 0.0
    """The working time when the run last ended, or was handed off."""
    calls: dict[str, CallTime] = {}
    """The calls that have started, and have no result."""
    wait_ids: set[str] = set()
    """A workflow's timers and waits for signals, which are not calls of a tool."""

    def apply_events(self, events: Iterable[e.Event], tables: SumTables) -> None:
        # This loop is most of the cost of a first overview. Comparing types is several times
        # faster than `match`, and the most frequent events come first.
        update_working_time = self.working_time.apply_event
        for event in events:
            self.seq = event.seq
            update_working_time(event)
            target = SumTables() if self.is_inheriting else tables
            if type(event) is e.ModelReplied:
                self._apply_reply(event, target)
            elif type(event) is e.ToolStarted:
                self._start_attempt(event)
            elif type(event) is e.ToolFinished:
                self._finish_call(event, target)
            elif type(event) is e.AgentSet:
                self.models = tuple([model["spec"] for model in event.setup.models])
            elif type(event) is e.RunFinished:
                self._finish_run(event, target)
            elif type(event) is e.RunStarted:
                self.agent, self.is_root = event.agent, not event.parent
                self._start_counting(event, tables)
            elif type(event) is e.RunForked:
                self._start_counting(event, tables)
            else:
                self._apply_other_event(event, target)

    def _apply_other_event(self, event: e.Event, tables: SumTables) -> None:
        match event:
            case e.RunQueued():
                self._set_failed(False, tables)
            case e.RunResumed():
                self._set_failed(False, tables)
                self._interrupt_attempts(event.child_activity_at)
                self.retry_at = 0.0
            case e.CancelRequested(is_driven=False):
                self._interrupt_attempts(event.child_activity_at)
            case e.StepScheduled(kind="timer" | "signal"):
                self.wait_ids.add(event.call_id)
            case (
                e.AttemptFailed()
                | e.CallSuspended()
                | e.ChildWaiting()
                | e.ApprovalRequested(repeated=False)
            ):
                self._end_attempt(event.call_id, event.at)
            case e.ChildRunStarted() if event.call_id in self.calls:
                self.calls[event.call_id].has_child = True
            case e.HandedOff():
                self._add_agent_duration(int(event.at // BUCKET_SECONDS), tables)
                self.agent = event.agent
                self._count_agent(tables)
            case e.RequestFailed():
                self._add_model_failure(event.at, event.model, tables)
                self.retry_at = event.at + (event.delay or 0)
            case e.Compacted(usage=Usage() as usage):
                self._add_usage(event.at, event.model, usage, tables).count += 1
                self.retry_at = 0.0

    # Runs

    def _start_counting(self, event: e.RunStarted | e.RunForked, tables: SumTables) -> None:
        """Count the run if `event` created it. Any other such event was copied by a fork."""
        self.is_inheriting = event.at != self.created
        if self.is_inheriting:
            return
        self.counted_agents, self.is_failed = (), False
        self.run_counted_seconds = self.agent_counted_seconds = 0.0
        self._count_agent(tables)
        if self.is_root:
            tables.all[int(self.created // BUCKET_SECONDS), ""].count += 1

    def _count_agent(self, tables: SumTables) -> None:
        if self.agent not in self.counted_agents:
            self.counted_agents += (self.agent,)
            tables.agent[int(self.created // BUCKET_SECONDS), self.agent].count += 1

    def _finish_run(self, event: e.RunFinished, tables: SumTables) -> None:
        bucket, seconds = int(event.at // BUCKET_SECONDS), self.working_time.seconds
        self._add_agent_duration(bucket, tables)
        if self.is_root:
            tables.all[bucket, ""].add_duration(seconds - self.run_counted_seconds)
        self.run_counted_seconds = seconds
        self._set_failed(event.status == "failed", tables)
        if self.is_failed:
            for call_id in self.calls:
                self._end_attempt(call_id, event.at)
            if not self.retry_at:
                for model in find_failed_models(event.reason, self.models):
                    self._add_model_failure(event.at, model, tables)

    def _add_agent_duration(self, bucket: int, tables: SumTables) -> None:
        seconds = self.working_time.total_seconds
        tables.agent[bucket, self.agent].add_duration(seconds - self.agent_counted_seconds)
        self.agent_counted_seconds = seconds

    def _set_failed(self, is_failed: bool, tables: SumTables) -> None:
        if change := is_failed - self.is_failed:
            self.is_failed = is_failed
            bucket = int(self.created // BUCKET_SECONDS)
            tables.agent[bucket, self.agent].failures += change
            if self.is_root:
                tables.all[bucket, ""].failures += change

    # Model requests

    def _apply_reply(self, event: e.ModelReplied, tables: SumTables) -> float:
        """Count the reply, and return the duration of the attempt that produced it."""
        reply, seconds = event.reply, event.seconds
        if self.retry_at:
            seconds, self.retry_at = max(min(seconds, event.at - self.retry_at), 0), 0.0
        if not event.is_cached:
            model_sums = self._add_usage(event.at, reply.model, reply.usage, tables)
            model_sums.count += 1
            if reply.finish != "cancelled":
                model_sums.add_duration(seconds)
        return seconds

    def _add_usage(self, timestamp: float, model: str, usage: Usage, tables: SumTables) -> Sums:
        """Add `usage` to every table that has usage, and return the sums of `model`."""
        bucket = int(timestamp // BUCKET_SECONDS)
        model_sums = tables.model[bucket, model or next(iter(self.models), "")]
        model_sums.add_usage(usage)
        tables.agent[bucket, self.agent].add_usage(usage)
        tables.all[bucket, ""].add_usage(usage)
        return model_sums

    def _add_model_failure(self, timestamp: float, model: str, tables: SumTables) -> None:
        tables.model[int(timestamp // BUCKET_SECONDS), model].add_sums(Sums(count=1, failures=1))

    # Tool calls

    def _start_attempt(self, event: e.ToolStarted) -> None:
        if event.call_id in self.calls:
            self._end_attempt(event.call_id, None)
            self.calls[event.call_id].attempt_started_at = event.at
        else:
            self.calls[event.call_id] = CallTime(event.at, bool(event.child))

    def _end_attempt(self, call_id: str, ended_at: float | None) -> None:
        """End the call's executing attempt, if it has one. `ended_at` is None if it is unknown."""
        call = self.calls.get(call_id)
        if call and call.attempt_started_at:
            seconds = None if ended_at is None else max(ended_at - call.attempt_started_at, 0)
            call.attempt_started_at = 0.0
            self._add_attempt(call_id, call, seconds)

    def _add_attempt(self, call_id: str, call: CallTime, seconds: float | None) -> None:
        if seconds is not None:
            call.seconds = (call.seconds or 0) + seconds

    def _interrupt_attempts(self, child_activity_at: float) -> None:
        """End the attempts that a crash cut off. Only a child run records how far it got."""
        for call_id, call in self.calls.items():
            is_known = call.has_child and child_activity_at > call.attempt_started_at
            self._end_attempt(call_id, child_activity_at if is_known else None)

    def _finish_call(self, event: e.ToolFinished, tables: SumTables) -> None:
        if event.call_id in self.wait_ids:
            return
        self._end_attempt(event.call_id, event.at)
        call = self.calls.pop(event.call_id, None)
        sums = tables.tool[int(event.at // BUCKET_SECONDS), event.name]
        sums.count += 1
        sums.failures += event.outcome in _FAILED_OUTCOMES
        if call and call.seconds is not None:
            sums.add_duration(call.seconds)
