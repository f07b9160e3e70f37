"""A `Schedule` as a Temporal schedule, whose actions only make a worker look at the journal.

The journal decides which ticks start runs, by the same rules as on one machine. So Temporal's
calendar must contain every tick, and any other time that it contains has no effect.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import blake2b

from temporalio import client as sdk
from temporalio.service import RPCError, RPCStatusCode

from outlast.core.cron import Cron
from outlast.runtime.schedules.schedule import Schedule
from outlast.runtime.temporal.client import (
    WORKFLOW_TASK_TIMEOUT_SECONDS,
    Cluster,
    translate_error,
)
from outlast.runtime.temporal.workflow import TICK_WORKFLOW_NAME
from outlast.system import clock

_DAY_SECONDS = 86_400
_TRANSITION_STEP_SECONDS = 900
_TRANSITION_HORIZON_DAYS = 3650


def get_schedule_id(cluster: Cluster, name: str) -> str:
    """Return the id of the Temporal schedule, which also names its task queue."""
    digest = blake2b(name.encode(), digest_size=6).hexdigest()
    return f"outlast-{cluster.journal.id}/{name[:40]}-{digest}"


async def publish_schedule(cluster: Cluster, schedule: Schedule) -> None:
    """Create the Temporal schedule, or update it to this definition."""
    schedule_id = get_schedule_id(cluster, schedule.name)
    action = sdk.ScheduleActionStartWorkflow(
        TICK_WORKFLOW_NAME,
        id=schedule_id,
        task_queue=schedule_id,
        task_timeout=timedelta(seconds=WORKFLOW_TASK_TIMEOUT_SECONDS),
    )
    calendars = build_calendars(Cron(schedule.cron, schedule.timezone))
    definition = sdk.Schedule(
        action,
        sdk.ScheduleSpec(calendars),
        # While no worker runs, at most two actions accumulate.
        sdk.SchedulePolicy(overlap=sdk.ScheduleOverlapPolicy.BUFFER_ONE),
        sdk.ScheduleState(note=f"{schedule.cron} ({schedule.timezone})"),
    )
    try:
        try:
            await cluster.client.create_schedule(schedule_id, definition)
        except sdk.ScheduleAlreadyRunningError:
            handle = cluster.client.get_schedule_handle(schedule_id)
            await handle.update(lambda _: sdk.ScheduleUpdate(definition))
    except RPCError as error:
        raise translate_error(cluster.address, error) from None


async def delete_schedule(cluster: Cluster, name: str) -> None:
    """Delete the Temporal schedule, if it exists, and the actions that wait for a worker."""
    handle = cluster.client.get_schedule_handle(get_schedule_id(cluster, name))
    try:
        actions = (await handle.describe()).info.running_actions
        await handle.delete()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return
        raise translate_error(cluster.address, error) from None
    for action in actions:
        assert isinstance(action, sdk.ScheduleActionExecutionStartWorkflow)
        with suppress(RPCError):  # it has finished since
            await cluster.client.get_workflow_handle(action.workflow_id).terminate()


def build_calendars(cron: Cron) -> list[sdk.ScheduleCalendarSpec]:
    """Return daily calendars in UTC that contain every tick of `cron`.

    Temporal has no `L` or `#`, combines the two day fields differently, and omits times around a
    daylight-saving change. So it gets each time of day, for each UTC offset of the time zone.
    """
    fields = cron.fields
    local_minutes = [hour * 60 + minute for hour in fields.hours for minute in fields.minutes]
    offsets, shifted_minutes = _scan_transitions(cron)
    groups = [[minute - offset for minute in local_minutes] for offset in sorted(offsets)]
    return [
        sdk.ScheduleCalendarSpec(
            second=_to_ranges(fields.seconds),
            minute=_to_ranges({minute % 60 for minute in group}),
            hour=_to_ranges({minute // 60 % 24 for minute in group}),
        )
        for group in filter(None, [*groups, shifted_minutes])
    ]


def _scan_transitions(cron: Cron) -> tuple[set[int], list[int]]:
    """Return the coming UTC offsets, and the ticks that leave a skipped hour, all in minutes."""

    def get_offset(unix_time: int) -> int:
        offset = datetime.fromtimestamp(unix_time, cron.zone).utcoffset() or timedelta()
        return offset // timedelta(minutes=1)

    offsets = set()
    shifted_minutes = []
    today = int(clock.get_time()) // _DAY_SECONDS * _DAY_SECONDS
    for day in range(today, today + _TRANSITION_HORIZON_DAYS * _DAY_SECONDS, _DAY_SECONDS):
        offsets.add(offset := get_offset(day))
        if offset < get_offset(day + _DAY_SECONDS):
            instants = range(day, day + _DAY_SECONDS + 1, _TRANSITION_STEP_SECONDS)
            transition = next(instant for instant in instants if get_offset(instant) > offset)
            if cron.get_next_tick(transition - 1) < transition + 60:
                shifted_minutes.append(transition // 60)
    return offsets, shifted_minutes


def _to_ranges(values: Iterable[int]) -> list[sdk.ScheduleRange]:
    ranges: list[sdk.ScheduleRange] = []
    for value in sorted(values):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(sdk.ScheduleRange(start, value))
    return ranges
