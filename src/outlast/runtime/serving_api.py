"""The methods of `AsyncRuntime` that serve targets and control schedules."""

from abc import ABC, abstractmethod

from outlast.core.agent import AgentSpec
from outlast.core.errors import UsageError
from outlast.runtime.engine import Engine
from outlast.runtime.loader import abort_if_loading
from outlast.runtime.run import AsyncRun
lazy from outlast.core.schedule_info import ScheduleInfo
lazy from outlast.journal.schedules import list_schedules
lazy from outlast.runtime.recovery import AgentResolver, LocalRecovery
lazy from outlast.runtime.schedules.control import delete_schedule, set_paused
lazy from outlast.runtime.schedules.schedule import Schedule
lazy from outlast.runtime.schedules.scheduler import start_now
lazy from outlast.runtime.serving import Target, Targets, start_serving


class ServingMethods(ABC):
    _owner: str

    @abstractmethod
    async def engine(self) -> Engine: ...

    @abstractmethod
    async def get(self, id: str, agent: AgentSpec | None = None) -> AsyncRun: ...

    async def serve(self, *targets: Target) -> None:
        """Resume the targets' interrupted runs, and fire their timers and schedules.

        It returns at once, and serving continues until the runtime closes.
        """
        abort_if_loading()
        if not targets:
            raise UsageError(
                "Pass the agents, workflows and schedules to serve, as in serve(agent)."
            )
        await self.start_serving(Targets.collect(targets))

    async def list_schedules(self) -> list[ScheduleInfo]:
        """List the schedules that have been served on this journal, by name."""
        return await list_schedules((await self.engine()).journal)

    async def pause_schedule(self, schedule: Schedule | str) -> ScheduleInfo:
        """Start no run of the schedule, in any process, until `resume_schedule`."""
        abort_if_loading()
        return await set_paused((await self.engine()).journal, schedule, is_paused=True)

    async def resume_schedule(self, schedule: Schedule | str) -> ScheduleInfo:
        """Continue a paused schedule from its next tick."""
        abort_if_loading()
        return await set_paused((await self.engine()).journal, schedule, is_paused=False)

    async def delete_schedule(self, name: str) -> None:
        """Delete a schedule's state, but not its runs. Serving it again recreates it."""
        abort_if_loading()
        await delete_schedule(await self.engine(), name)

    async def run_schedule(self, schedule: Schedule) -> AsyncRun:
        """Start a run of `schedule` now, even if it is paused or its last run is unfinished."""
        abort_if_loading()
        run_id = await start_now(await self.engine(), schedule, self._owner)
        return await self.get(run_id, schedule.target)

    async def start_serving(
        self, targets: Targets, resolve_agent: AgentResolver | None = None
    ) -> LocalRecovery:
        """Like `serve`, for Outlast's own server. `resolve_agent` selects the runs to continue."""
        return await start_serving(await self.engine(), targets, self._owner, resolve_agent)
