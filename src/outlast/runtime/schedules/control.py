"""Operations that any process may apply to a schedule by writing to its journal."""

import logging
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from outlast.core.errors import UnknownScheduleError, UsageError
from outlast.core.schedule_info import ScheduleInfo
from outlast.core.text import truncate_to_line
from outlast.journal import schedules
from outlast.journal.base import Journal
from outlast.runtime.engine import Engine
from outlast.runtime.projects import is_other_project
from outlast.runtime.schedules.schedule import Schedule
from outlast.system import clock
lazy from outlast.runtime.temporal.client_engine import ClientEngine
lazy from outlast.runtime.temporal.schedules import delete_schedule as delete_temporal_schedule

logger = logging.getLogger(__name__)

_DEFINITION_FIELDS = "target", "cron", "timezone", "on_missed", "on_overlap", "file"


async def register_schedule(journal: Journal, schedule: Schedule, is_served: bool) -> ScheduleInfo:
    """Store the definition of `schedule`. Its ticks begin to count once it `is_served`."""
    defined = schedule.build_info()

    async def merge_definition(stored: ScheduleInfo | None) -> ScheduleInfo:
        if stored and is_other_project(journal, stored.file, schedule.file):
            raise UsageError(
                f"Schedule '{schedule.name}' belongs to another project, at {stored.file}. Give "
                "this one its own name, with Schedule(..., name=), or replace the other after "
                f"`outlast schedules delete {shlex.quote(schedule.name)}`."
            )
        if stored and not is_served:  # the definition of those that serve it stays in force
            return stored
        previous = stored or defined
        if previous.target != defined.target:
            logger.warning(
                "Schedule %s now starts '%s' in place of '%s'.",
                schedule.name,
                defined.target,
                previous.target,
            )
        info = replace(previous, **{name: getattr(defined, name) for name in _DEFINITION_FIELDS})
        has_same_ticks = (previous.cron, previous.timezone) == (info.cron, info.timezone)
        if is_served and not info.is_paused and not (info.next_at and has_same_ticks):
            return replace(info, next_at=info.get_next_tick(clock.get_time()))
        return info

    info = await schedules.update_schedule(journal, schedule.name, merge_definition)
    assert info
    return info


async def change_schedule(
    journal: Journal, name: str, change: Callable[[ScheduleInfo], ScheduleInfo]
) -> ScheduleInfo:
    """Apply `change` to the stored schedule. Raise UnknownScheduleError if there is none."""

    async def apply_change(stored: ScheduleInfo | None) -> ScheduleInfo | None:
        return stored and change(stored)

    if not (info := await schedules.update_schedule(journal, name, apply_change)):
        raise UnknownScheduleError(truncate_to_line(str(name)))
    await journal.flush()
    return info


async def set_paused(journal: Journal, schedule: Schedule | str, is_paused: bool) -> ScheduleInfo:
    """Pause or resume a schedule. The ticks during a pause are never run."""

    def change(info: ScheduleInfo) -> ScheduleInfo:
        if info.is_paused == is_paused:
            return info
        next_at = None if is_paused else info.get_next_tick(clock.get_time())
        return replace(info, is_paused=is_paused, next_at=next_at)

    if isinstance(schedule, Schedule):
        schedule = (await register_schedule(journal, schedule, is_served=False)).name
    return await change_schedule(journal, schedule, change)


async def delete_schedule(engine: Engine, name: str) -> None:
    await change_schedule(engine.journal, name, lambda info: info)
    if not engine.drives_runs:
        assert isinstance(engine, ClientEngine)
        await delete_temporal_schedule(engine.cluster, name)
    await schedules.delete_schedule(engine.journal, name)
