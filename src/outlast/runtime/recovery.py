"""Run recovery: finding the runs that are interrupted or due, and continuing them."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from outlast.core.errors import OutlastError, UnknownRunError, UsageError
from outlast.core.events import RunStarted
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.journal.queries import RunFilter, list_runs, list_timers
from outlast.runtime.agent_setup import validate_resume_agent
from outlast.runtime.deadlines import is_due
from outlast.runtime.engine import Engine
from outlast.runtime.liveness import resolve_statuses
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.projects import is_foreign_run
from outlast.runtime.run_config import RunConfig
from outlast.runtime.timers import wake_if_due
from outlast.system import clock

if TYPE_CHECKING:
    from outlast.runtime.temporal.client import Cluster

logger = logging.getLogger(__name__)

_SCAN_INTERVAL_SECONDS = 1.0
_TIMER_POLL_SECONDS = 0.15
_RECENT_TIMER_SECONDS = 2.0
_OVERDUE_SECONDS = 5.0
_SCANNED_TIMERS_PER_SECOND = 200

AgentResolver = Callable[[RunState], Awaitable[LoadedAgent | None]]
"""Returns the agent that continues a run, or None if the run is not this process's to recover."""


@contextmanager
def log_errors(message: str) -> Iterator[None]:
    """Log and suppress any exception, so that one run's error does not stop a background loop."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", message, error, exc_info=not isinstance(error, OutlastError))


async def _list_active_runs(engine: Engine, agent_names: Collection[str]) -> list[RunInfo]:
    run_filter = RunFilter(statuses=("queued", "running"), agents=agent_names, roots_only=True)
    return await list_runs(engine.journal, run_filter, order_by=None)


def _is_only_imported(state: RunState) -> bool:
    """Return True if no user has continued the run since its import. It may be untrusted."""
    return state.status_seq <= state.started.imported_seq


class LocalRecovery:
    """Drives in this process the root runs of `agents` that have no driver or are due.

    Each is attempted once, and again only if it changes. At most `concurrency` runs of an agent
    are driven at once, and the others wait in its backlog.
    """

    def __init__(
        self,
        engine: Engine,
        agents: Mapping[str, LoadedAgent],
        resolve_agent: AgentResolver,
        concurrency: int,
    ) -> None:
        self._engine = engine
        self._agents = agents
        self._resolve_agent = resolve_agent
        self._concurrency = concurrency
        self._backlogs = {name: asyncio.Queue[str]() for name in agents}
        self._backlog_ids: set[str] = set()
        self._attempted_runs: set[tuple[str, float]] = set()
        """The `id` and `updated` of each active run that a scan has submitted."""
        self._refused_timers: set[tuple[str, float]] = set()
        """The `id` and `wake_at` of each due run that this process cannot drive."""

    async def run_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll_active_runs())
            tasks.create_task(self._poll_timers())
            for backlog in self._backlogs.values():
                tasks.create_task(self._consume_backlog(backlog, tasks))

    async def recover_run(self, run_id: str) -> None:
        """Continue the run if it is due, or is active with no live driver."""
        engine = self._engine
        log = await engine.load_log(run_id)
        state = log.state
        if state.is_active and await engine.has_live_driver(run_id):
            # That driver may crash before it changes the run.
            self._attempted_runs.discard((run_id, log.info.updated))
            return
        if not (state.is_active or is_due(state)):
            return
        timer = (run_id, state.current_wait.wake_at or 0) if state.current_wait else None
        try:
            self._validate_project(state.started)
            if not _is_only_imported(state) and (loaded := await self._resolve_agent(state)):
                validate_resume_agent(loaded.agent, state)
                config = RunConfig(loaded.agent, loaded.deps)
                await (wake_if_due(engine, log, config) if timer else engine.wake_run(log, config))
            elif timer:
                self._refused_timers.add(timer)
        except UsageError:
            if timer:
                self._refused_timers.add(timer)
            raise

    def _validate_project(self, started: RunStarted) -> None:
        served, origin = self._agents.get(started.agent), started.origin
        if served and is_foreign_run(self._engine.journal, origin, served.agent):
            raise UsageError(
                f"It belongs to the '{started.agent}' of another project, at "
                f"{origin.file or origin.folder}. If that is this project, give both the same name "
                "in pyproject.toml, or use `outlast resume RUN --agent file.py:name`."
            )

    def _submit_run(self, agent_name: str, run_id: str) -> None:
        if run_id not in self._backlog_ids:
            self._backlog_ids.add(run_id)
            self._backlogs[agent_name].put_nowait(run_id)

    async def _consume_backlog(self, backlog: asyncio.Queue[str], tasks: asyncio.TaskGroup) -> None:
        slots = asyncio.Semaphore(self._concurrency)
        while True:
            await slots.acquire()
            run_id = await backlog.get()
            with log_errors(f"Run {run_id} can't be resumed"), suppress(UnknownRunError):
                await self.recover_run(run_id)
            self._backlog_ids.remove(run_id)
            idle_task = tasks.create_task(self._engine.wait_until_idle(run_id))
            idle_task.add_done_callback(lambda _: slots.release())
            await asyncio.sleep(0)

    async def _poll_active_runs(self) -> None:
        while True:
            with log_errors("The journal can't be read"):
                active_runs = await _list_active_runs(self._engine, self._backlogs)
                attempted = self._attempted_runs
                attempted.intersection_update((info.id, info.updated) for info in active_runs)
                candidates = [run for run in active_runs if (run.id, run.updated) not in attempted]
                for info in await resolve_statuses(self._engine, candidates):
                    if info.status != "running" and not await self._engine.has_live_driver(info.id):
                        attempted.add((info.id, info.updated))
                        self._submit_run(info.agent, info.id)
            await asyncio.sleep(_SCAN_INTERVAL_SECONDS)

    async def _poll_timers(self) -> None:
        """Submit each run when its timer is due. Polling finds the timers of other processes.

        Most polls read only the timers around the present, so that runs which stay overdue, in a
        backlog or refused, cost little.
        """
        polled_at = full_scan_at = -math.inf
        while True:
            now = clock.get_time()
            next_poll_at = now + _OVERDUE_SECONDS  # after an error
            is_full_scan = not polled_at <= now < full_scan_at
            start = 0 if is_full_scan else polled_at - _RECENT_TIMER_SECONDS
            with log_errors("The timers can't be read"):
                end = now + _TIMER_POLL_SECONDS
                timers = await list_timers(self._engine.journal, self._backlogs, start, end)
                for run_id, agent_name, wake_at in timers:
                    if wake_at <= now and (run_id, wake_at) not in self._refused_timers:
                        self._submit_run(agent_name, run_id)
                if is_full_scan:
                    self._refused_timers &= {(timer.run_id, timer.wake_at) for timer in timers}
                    full_scan_at = now + _OVERDUE_SECONDS + len(timers) / _SCANNED_TIMERS_PER_SECOND
                next_poll_at = min(
                    (item.wake_at for item in timers if item.wake_at > now), default=end
                )
                polled_at = now
            # A relative delay, so that polling continues if the clock is set back.
            await asyncio.sleep(min(next_poll_at - clock.get_time(), next_poll_at - now))


class TemporalRecovery:
    """Wakes the Temporal workflow of a run, or starts one, if a crash or an outage prevented it."""

    def __init__(self, engine: Engine, agent_names: Collection[str], cluster: Cluster) -> None:
        self._engine = engine
        self._agent_names = agent_names
        self._cluster = cluster
        self._scan_counts: dict[tuple[str, float], int] = {}

    async def scan_runs(self) -> int:
        """Return the number of runs that are active or overdue. Errors are logged, not raised."""
        with log_errors("The journal can't be read"):
            overdue_at = clock.get_time() - _OVERDUE_SECONDS
            timers = await list_timers(self._engine.journal, self._agent_names, 0, overdue_at)
            active_runs = await _list_active_runs(self._engine, self._agent_names)
            keys = [(info.id, info.updated) for info in active_runs]
            keys += [(timer.run_id, timer.wake_at) for timer in timers]
            self._scan_counts = {key: self._scan_counts.get(key, 0) + 1 for key in keys}
            for (run_id, _), scan_count in self._scan_counts.items():
                # Back off for a run that stays unchanged: most only wait for a free worker.
                if scan_count in (2, 8, 32) or scan_count % 128 == 0:
                    with log_errors(f"Run {run_id} can't be resumed"):
                        await self._recover_run(run_id)
        return len(self._scan_counts)

    async def _recover_run(self, run_id: str) -> None:
        info = await self._engine.journal.get_run_info(run_id)
        if not info or (info.status == "running" and await self._engine.is_locked(run_id)):
            return
        if info.wake_at is None:
            should_start = await self._cluster.is_assigned_to_workers(info)
        else:
            should_start = not _is_only_imported((await self._engine.load_log(run_id)).state)
        if should_start:
            await self._cluster.start_workflow(info)
