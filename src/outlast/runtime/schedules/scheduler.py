"""Starting the runs of schedules.

A tick is decided by one compare-and-swap on the schedule's row, which names the run to start. Any
process may then create that run, and only the first does, so a crash neither loses nor repeats it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.formatting import format_utc_time
from outlast.core.messages import generate_id
from outlast.core.schedule_info import ScheduledRun, ScheduleInfo
from outlast.journal import schedules
from outlast.journal.codec import sanitize_value
from outlast.journal.queries import RunFilter, list_run_ids
from outlast.runtime.engine import Engine
from outlast.runtime.projects import is_other_project
from outlast.runtime.recovery import log_errors
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_start import StartOptions, build_start_event
from outlast.runtime.schedules import control
from outlast.runtime.schedules.schedule import SCHEDULE_KEY, Schedule
from outlast.runtime.serving import Targets
from outlast.runtime.timers import commit_and_dispatch
from outlast.system import clock

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1.0

type RunCreator = Callable[[RunLog, RunConfig, Sequence[e.Event]], Awaitable[object]]
"""Creates a run with these events unless it exists, and ensures that it gets a driver."""


class Scheduler:
    def __init__(
        self, engine: Engine, targets: Targets, owner: str, create_run: RunCreator | None = None
    ) -> None:
        self._engine = engine
        self._journal = engine.journal
        self._targets = targets
        self._owner = owner
        self._create_run = create_run or self._create_dispatched_run

    async def register_schedules(self) -> None:
        for schedule in self._targets.schedules.values():
            await control.register_schedule(self._journal, schedule, is_served=True)

    async def run_forever(self) -> None:
        """Handle each tick at its time. The rows are polled, since other processes change them."""
        while True:
            next_check_at = clock.get_time() + _POLL_INTERVAL_SECONDS
            with log_errors("The schedules can't be read"):
                for info in await schedules.list_schedules(self._journal):
                    with log_errors(f"Schedule {info.name} can't start its run"):
                        next_at = await self._handle_if_due(info)
                        next_check_at = min(next_check_at, next_at or next_check_at)
            # The timeout is relative, so that polling continues if the clock is set back.
            await clock.wait_until(next_check_at, partial(asyncio.sleep, _POLL_INTERVAL_SECONDS))

    async def _handle_if_due(self, info: ScheduleInfo) -> float | None:
        """Return the time of the schedule's next tick, or None if this process has none."""
        schedule = self._targets.schedules.get(info.name)
        if not (schedule and self._is_stored_as(schedule, info)):
            return None
        now = clock.get_time()
        if info.starting_runs or info.is_due(now):
            return await self.handle_ticks(schedule, now)
        return info.next_at

    def _is_stored_as(self, schedule: Schedule, info: ScheduleInfo) -> bool:
        """Return False if another target or project has since taken the schedule's name."""
        return schedule.target.name == info.target and not is_other_project(
            self._journal, info.file, schedule.file
        )

    async def handle_ticks(self, schedule: Schedule, now: float) -> float | None:
        """Decide on the ticks up to `now`, start the run, and return the time of the next tick."""

        async def decide(stored: ScheduleInfo | None) -> ScheduleInfo | None:
            if not (stored and self._is_stored_as(schedule, stored)):
                return None
            if not stored.is_due(now):
                return stored
            open_run_ids = await self._list_open_run_ids(stored)
            return replace(stored, open_run_ids=open_run_ids).handle_due_ticks(now)

        if not (info := await schedules.update_schedule(self._journal, schedule.name, decide)):
            return None
        await self._start_runs(schedule, info.starting_runs)
        return info.next_at

    async def start_now(self, schedule: Schedule) -> str:
        """Start a run, even if the schedule is paused or has an unfinished one. Return its id."""
        run = ScheduledRun(generate_id(), clock.get_time())
        await control.register_schedule(self._journal, schedule, is_served=False)
        await control.change_schedule(
            self._journal,
            schedule.name,
            lambda info: info if run in info.starting_runs else info.add_run(run),
        )
        if error := await self._start_runs(schedule, [run]):
            raise UsageError(error)
        return run.id

    async def _list_open_run_ids(self, info: ScheduleInfo) -> list[str]:
        unfinished = RunFilter(ids=info.open_run_ids, statuses=("queued", "running", "waiting"))
        run_ids = {run.id for run in info.starting_runs}
        return sorted(run_ids.union(await list_run_ids(self._journal, unfinished)))

    async def _start_runs(self, schedule: Schedule, runs: Sequence[ScheduledRun]) -> str:
        """Create `runs` and record that. Return the error of one that cannot start, or ""."""
        error_message = ""
        for run in runs:
            loaded = self._targets.agents[schedule.target.name]
            config = RunConfig(loaded.agent, loaded.deps)
            try:
                events = await self._build_first_events(schedule, run, config)
                log = await self._engine.find_log(run.id) or self._engine.get_log(run.id)
                await self._create_run(log, config, events)
            # Another attempt would fail in the same way.
            except UsageError as error:
                error_message = sanitize_value(str(error))
                logger.warning("Schedule %s can't start a run: %s", schedule.name, error_message)
            await self._journal.flush()
            await control.change_schedule(
                self._journal, schedule.name, partial(_finish_start, run, error_message)
            )
        return error_message

    async def _build_first_events(
        self, schedule: Schedule, run: ScheduledRun, config: RunConfig
    ) -> list[e.Event]:
        tick = {SCHEDULE_KEY: schedule.name, "scheduled_at": format_utc_time(run.scheduled_at)}
        options = StartOptions(metadata=schedule.metadata | tick)
        start_event = await build_start_event(config, schedule.input, self._owner, options)
        # A server's `model` applies to every conversation that it starts.
        models = None if start_event.is_workflow else self._engine.model_registry.server_models
        override = self._engine.create_override(config, models or None)
        return [start_event, *filter(None, [override]), e.RunQueued()]

    async def _create_dispatched_run(
        self, log: RunLog, config: RunConfig, events: Sequence[e.Event]
    ) -> None:
        await commit_and_dispatch(
            self._engine, log, config, lambda state: () if state.seq else events
        )


async def start_now(engine: Engine, schedule: Schedule, owner: str) -> str:
    """Start a run of `schedule` outside its ticks, and return the run's id."""
    if not isinstance(schedule, Schedule):
        raise UsageError(f"Expected a Schedule, got {schedule!r}.")
    return await Scheduler(engine, Targets.collect([schedule]), owner).start_now(schedule)


def _finish_start(run: ScheduledRun, error_message: str, info: ScheduleInfo) -> ScheduleInfo:
    if run not in info.starting_runs:
        return info
    starting_runs = [item for item in info.starting_runs if item != run]
    return replace(info, starting_runs=starting_runs, error=error_message)
