"""Serving agents and workflows: the one mechanism behind `runtime.serve`, workers and servers."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from outlast.core.agent import AgentSpec
from outlast.core.errors import JournalError, UsageError
from outlast.core.run_state import RunState
from outlast.journal.queries import RunFilter, list_run_ids
from outlast.runtime.engine import Engine
from outlast.runtime.loader import LoadedAgent, is_assistant_substitute
from outlast.runtime.recovery import AgentResolver, LocalRecovery
from outlast.runtime.schedules.schedule import Schedule
lazy from outlast.runtime.schedules.scheduler import Scheduler

type Target = AgentSpec | LoadedAgent | Schedule

DEFAULT_CONCURRENCY = 1000
_DRAIN_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Targets:
    """What a process serves, by name. `agents` has the workflows and each schedule's target."""

    agents: dict[str, LoadedAgent]
    schedules: dict[str, Schedule]

    @classmethod
    def collect(cls, targets: Sequence[Target]) -> Self:
        """Raise UsageError for an invalid target, or for two with one name."""
        self = cls({}, {})
        for target in targets:
            if isinstance(target, AgentSpec | LoadedAgent):
                self._add_agent(target if isinstance(target, LoadedAgent) else LoadedAgent(target))
            elif not isinstance(target, Schedule):
                raise UsageError(f"Expected an agent, a workflow or a Schedule, got {target!r}.")
        for target in targets:
            if isinstance(target, Schedule):
                self._add_schedule(target)
        return self

    def _add_agent(self, loaded: LoadedAgent) -> None:
        name = loaded.agent.name
        if self.agents.setdefault(name, loaded).agent is not loaded.agent:
            raise UsageError(f"Two agents or workflows have the same name, '{name}'. Rename one.")

    def _add_schedule(self, schedule: Schedule) -> None:
        if self.schedules.setdefault(schedule.name, schedule) is not schedule:
            raise UsageError(
                f"Two schedules have the same name, '{schedule.name}'. Give each its own, with "
                "Schedule(..., name=)."
            )
        served = self.agents.get(schedule.target.name)
        # Each --agent loads its file again, which creates the target again.
        if not (served and served.agent.file and served.agent.file == schedule.target.file):
            self._add_agent(LoadedAgent(schedule.target))

    async def resolve_agent(self, state: RunState) -> LoadedAgent | None:
        loaded = self.agents.get(state.started.agent)
        return None if not loaded or is_assistant_substitute(loaded.agent, state) else loaded


async def start_serving(
    engine: Engine,
    targets: Targets,
    owner: str,
    resolve_agent: AgentResolver | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> LocalRecovery:
    """Recover the runs of `targets`, and fire their timers and schedules, until `engine` closes."""
    recovery = LocalRecovery(
        engine, targets.agents, resolve_agent or targets.resolve_agent, concurrency
    )
    if targets.schedules:
        scheduler = Scheduler(engine, targets, owner)
        await scheduler.register_schedules()
        engine.serving_tasks.append(asyncio.create_task(scheduler.run_forever()))
    if engine.drives_runs:  # in a cluster, the workers recover runs and Temporal fires timers
        engine.serving_tasks.append(asyncio.create_task(recovery.run_forever()))
    return recovery


async def drain_engine(engine: Engine, timeout_seconds: float) -> None:
    """Stop serving, and wait until no tool is running or for `timeout_seconds`."""
    engine.is_draining = True
    await engine.stop_serving()
    running = RunFilter(statuses=["running"])
    with suppress(TimeoutError, JournalError):
        async with asyncio.timeout(timeout_seconds):
            while await has_running_call(engine, await list_run_ids(engine.journal, running)):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)


async def has_running_call(engine: Engine, run_ids: Iterable[str]) -> bool:
    """Return True if `engine` is executing a tool or a step for one of `run_ids`."""
    for log in [engine.get_log(run_id) for run_id in run_ids if engine.has_active_task(run_id)]:
        await log.catch_up()  # this also waits for a start that is being committed
        if any(call.running and not call.child for call in log.state.open_calls):
            return True
    return False
