"""The HTTP API for schedules. Only the operator may use it."""

from typing import Annotated
from urllib.parse import unquote

import msgspec
from fastapi import APIRouter
from pydantic import AfterValidator

from outlast.core.errors import UnknownScheduleError, UsageError
from outlast.core.schedule_info import ScheduleInfo
from outlast.core.text import truncate_to_line
from outlast.server.openapi import document_response
from outlast.server.schemas import MsgspecResponse, Run, ScheduleList, ScheduleStatus
from outlast.server.service import Service, ServiceDependency

router = APIRouter(prefix="/api/schedules", tags=["Schedules"])

ScheduleName = Annotated[str, AfterValidator(unquote)]


@router.get("", name="schedules", responses=document_response(ScheduleList))
async def list_schedules(service: ServiceDependency) -> MsgspecResponse:
    """Every schedule in the journal, with its next tick and its last run."""
    infos = await service.runtime.list_schedules()
    return MsgspecResponse(
        ScheduleList([await _describe_schedule(service, info) for info in infos])
    )


@router.post("/{name:path}/pause", responses=document_response(ScheduleStatus))
async def pause_schedule(service: ServiceDependency, name: ScheduleName) -> MsgspecResponse:
    """Start no run of the schedule, in any process, until it is resumed."""
    info = await service.runtime.pause_schedule(name)
    return MsgspecResponse(await _describe_schedule(service, info))


@router.post("/{name:path}/resume", responses=document_response(ScheduleStatus))
async def resume_schedule(service: ServiceDependency, name: ScheduleName) -> MsgspecResponse:
    """Continue a paused schedule from its next tick."""
    info = await service.runtime.resume_schedule(name)
    return MsgspecResponse(await _describe_schedule(service, info))


@router.post("/{name:path}/run", responses=document_response(Run))
async def run_schedule(service: ServiceDependency, name: ScheduleName) -> MsgspecResponse:
    """Start a run now, even if the schedule is paused or its last run is unfinished."""
    if schedule := service.targets.schedules.get(name):
        run = await service.runtime.run_schedule(schedule)
        return MsgspecResponse(await service.describe_run(run.id))
    if any(info.name == name for info in await service.runtime.list_schedules()):
        raise UsageError(
            f"This server does not serve schedule '{name}'. Add its file with --agent, or use "
            "`outlast schedules run`."
        )
    raise UnknownScheduleError(truncate_to_line(name))


async def _describe_schedule(service: Service, info: ScheduleInfo) -> ScheduleStatus:
    last_run = None
    if info.last_run and (stored := await service.journal.get_run_info(info.last_run.id)):
        [last_run] = await service.runtime.resolve_statuses([stored])
    is_served = info.name in service.targets.schedules
    return ScheduleStatus(
        **msgspec.structs.asdict(info),
        last_status=last_run.status if last_run else None,
        is_last_run_sleeping=bool(last_run and last_run.is_sleeping),
        served=is_served,
        run_command=None if is_served else service.shell_commands.build_schedule_command(info),
    )
