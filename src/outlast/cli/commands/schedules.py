"""The `schedules` command, which lists, pauses, resumes, runs and deletes schedules."""

import shlex
from datetime import datetime
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import msgspec
from cyclopts import App, Parameter

from outlast.cli.follow import follow_run, report_result
from outlast.cli.options import JsonOption
from outlast.cli.output import print_json, print_status, print_table, protect_json_output
from outlast.core.errors import UnknownRunError, UnknownScheduleError, UsageError
from outlast.core.events import Status
from outlast.core.schedule_info import MISSED_AFTER_SECONDS, ScheduleInfo
from outlast.runtime.loader import load_targets
from outlast.runtime.schedules.schedule import Schedule
from outlast.runtime.sync_api import Runtime
from outlast.system import clock

app = App("schedules", help="List, pause, resume, run or delete schedules.")

ScheduleName = Annotated[str, Parameter(help="The schedule's name.")]
FilesOption = Annotated[
    list[str] | None,
    Parameter(help="A file whose schedules are included even if they were never served."),
]

_COLUMNS = (
    "NAME",
    "TARGET",
    "CRON",
    "TIME ZONE",
    "NEXT",
    "LAST",
    "STATUS",
    "MISSED",
    "SKIPPED",
    "RUN",
)


@app.default
def list_schedules(*, agent: FilesOption = None, json: JsonOption = False) -> None:
    """List the schedules, with their next and last runs."""
    defined = _load_schedules(agent)
    with Runtime() as runtime:
        infos = {name: schedule.build_info() for name, schedule in defined.items()}
        infos |= {info.name: info for info in runtime.list_schedules()}
        rows = [(info, _get_last_status(runtime, info)) for info in infos.values()]
    if json:
        print_json([msgspec.to_builtins(info) | {"last_status": status} for info, status in rows])
    elif not rows:
        print_status("No schedule has been served yet. Serve one with: outlast worker --agent FILE")
    else:
        print_table(_COLUMNS, [_format_row(*row) for row in rows], ("MISSED", "SKIPPED"))
        for info, _ in rows:
            _print_problems(info)


@app.command(name="pause")
def pause_schedule(name: ScheduleName, /, *, agent: FilesOption = None) -> None:
    """Start no run of a schedule, in any process, until it is resumed."""
    schedule = _load_schedules(agent).get(name)
    with Runtime() as runtime:
        runtime.pause_schedule(schedule or name)
    print_status(f"Schedule {name} is paused.")


@app.command(name="resume")
def resume_schedule(name: ScheduleName, /, *, agent: FilesOption = None) -> None:
    """Continue a paused schedule from its next tick."""
    schedule = _load_schedules(agent).get(name)
    with Runtime() as runtime:
        info = runtime.resume_schedule(schedule or name)
    print_status(f"Schedule {name} runs next at {_format_next_tick(info)} ({info.timezone}).")


@app.command(name="run")
def run_schedule(
    name: ScheduleName, /, *, agent: FilesOption = None, json: JsonOption = False
) -> int:
    """Start a run of a schedule now, and follow it."""
    with protect_json_output(json), Runtime() as runtime:
        files = agent or [_find_schedule_file(runtime, name)]
        if not (schedule := _load_schedules(files).get(name)):
            raise UsageError(
                f"Schedule '{name}' is not defined in {', '.join(files)}. Pass its file as --agent."
            )
        result = follow_run(runtime.run_schedule(schedule), 0, json)
    return report_result(result, json)


@app.command(name="delete")
def delete_schedule(name: ScheduleName, /) -> None:
    """Delete a schedule that was removed from the code. Its runs are retained."""
    with Runtime() as runtime:
        runtime.delete_schedule(name)
    print_status(f"Deleted schedule {name}.")


def _load_schedules(references: list[str] | None) -> dict[str, Schedule]:
    targets = [item for reference in references or () for item in load_targets(reference, True)]
    return {target.name: target for target in targets if isinstance(target, Schedule)}


def _find_schedule_file(runtime: Runtime, name: str) -> str:
    if not (info := next((item for item in runtime.list_schedules() if item.name == name), None)):
        raise UnknownScheduleError(name)
    if not Path(info.file).is_file():
        raise UsageError(f"The file of schedule '{name}' can't be found. Pass it as --agent.")
    return info.file


def _get_last_status(runtime: Runtime, info: ScheduleInfo) -> Status | None:
    try:
        return runtime.get(info.last_run.id).status if info.last_run else None
    except UnknownRunError:
        return None


def _format_row(info: ScheduleInfo, last_status: Status | None) -> tuple[str, ...]:
    last_run = info.last_run
    return (
        info.name,
        info.target,
        " ".join(info.cron.split()),
        info.timezone,
        _format_next_tick(info),
        _format_time(last_run.scheduled_at, info) if last_run else "-",
        last_status or "-",
        f"{info.missed_count:,}",
        f"{info.skipped_count:,}",
        last_run.id if last_run else "-",
    )


def _format_next_tick(info: ScheduleInfo) -> str:
    if info.is_paused:
        return "paused"
    return _format_time(info.next_at or info.get_next_tick(clock.get_time()), info)


def _format_time(unix_time: float, info: ScheduleInfo) -> str:
    return f"{datetime.fromtimestamp(unix_time, ZoneInfo(info.timezone)):%Y-%m-%d %H:%M:%S}"


def _print_problems(info: ScheduleInfo) -> None:
    if info.error:
        print_status(f"The last run of {info.name} could not start: {info.error}", "red")
    if not info.is_paused and (info.next_at or 0) < clock.get_time() - MISSED_AFTER_SECONDS:
        file = shlex.quote(info.file or "FILE")
        print_status(
            f"No process serves {info.name}. Start one with: outlast worker --agent {file}",
            "yellow",
        )
