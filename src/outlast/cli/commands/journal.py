"""The `runs`, `show`, `export`, `import` and `delete` commands."""

import re
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import msgspec
from rich.text import Text

from outlast.cli.options import JsonOption, MetadataOption, RunId, parse_metadata
from outlast.cli.output import (
    create_console,
    format_cost,
    format_usage,
    pluralize,
    print_json,
    print_status,
    print_table,
)
from outlast.cli.resolution import find_run
from outlast.cli.step_printer import format_step_result, format_step_retry
from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.formatting import format_event, format_pending_call, format_tool_call
from outlast.core.result import Result
from outlast.core.run_info import RunInfo
from outlast.core.text import sanitize_for_terminal, truncate_to_line
from outlast.core.tool import convert_to_json_values
from outlast.runtime.sync_api import Runtime
lazy from outlast.cli.commands.undo import show_diff

_NUMERIC_COLUMNS = "STEPS", "TOKENS", "COST"
_COLUMNS = "ID", "STATUS", "AGENT", "STARTED", *_NUMERIC_COLUMNS, "PROMPT"
_UNIT_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}


def list_runs(
    *,
    status: e.Status | None = None,
    agent: str | None = None,
    metadata: MetadataOption = None,
    before: str | None = None,
    limit: int = 30,
    json: JsonOption = False,
) -> None:
    """List runs.

    Args:
        status: Only runs with this status.
        agent: Only runs of the agent of this name.
        before: Only runs older than this one: its id, or a unique prefix.
        limit: The maximum number of runs to list, newest first. 0 lists all.
    """
    with Runtime() as runtime:
        infos = runtime.list(
            limit + 1 if limit > 0 else None,
            status=status,
            agent=agent,
            metadata=parse_metadata(metadata),
            before=None if before is None else find_run(runtime, before).id,
        )
    visible_infos = infos[:limit] if limit > 0 else infos
    if json:
        print_json(visible_infos)
    elif visible_infos:
        print_table(_COLUMNS, [*map(_format_row, visible_infos)], _NUMERIC_COLUMNS)
    else:
        is_filtered = status or agent or metadata or before
        print_status("No run matches." if is_filtered else 'No runs yet. Try: outlast run "Hello"')
    if len(infos) > len(visible_infos):
        print_status("There are older runs: --limit 0 lists all.", "dim")


def _format_row(info: RunInfo) -> tuple[str, ...]:
    agent, prompt = truncate_to_line(info.agent), info.prompt
    if info.is_workflow:
        agent, prompt = f"{agent} (workflow)", "" if prompt == "null" else prompt
    text_cells = info.id, _format_status(info), agent, _format_age(info.created)
    metric_cells = (
        str(info.steps),
        f"{info.input_tokens + info.output_tokens:,}",
        format_cost(info.cost),
    )
    return *text_cells, *metric_cells, truncate_to_line(info.title or prompt, 60)


def _format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    if seconds >= _UNIT_SECONDS["w"]:
        return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d}"
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds >= size), "s")
    return f"{max(seconds, 0) // _UNIT_SECONDS[unit]:.0f}{unit} ago"


def _format_status(info: RunInfo) -> str:
    if not (info.is_sleeping and info.wake_at):
        return info.status
    return f"sleeping until {datetime.fromtimestamp(info.wake_at):%Y-%m-%d %H:%M}"


def show_run(
    id: RunId, /, *, full: bool = False, diff: bool = False, json: JsonOption = False
) -> None:
    """Show what happened in a run.

    Args:
        full: Print every event, and prompts and results in full.
        diff: Print what the run changed in its workspace.
    """
    with Runtime() as runtime:
        run = find_run(runtime, id)
        if diff:
            show_diff(run)
            return
        events = run.history()
        info = run.info()
        state = run.state()
    result = Result.of(state, info.status)
    if json:
        print_json(
            convert_to_json_values(info) | convert_to_json_values(result) | {"events": events}
        )
        return
    stdout = create_console()
    step = 0
    steps_by_id = {event.call_id: event for event in events if isinstance(event, e.StepScheduled)}
    suffix = "a workflow" if info.is_workflow else f"on {info.model or 'no model yet'}"
    stdout.print(sanitize_for_terminal(f"Run {run.id} of {info.agent}, {suffix}"))
    if info.metadata:
        metadata_text = msgspec.json.encode(info.metadata).decode()
        stdout.print(sanitize_for_terminal(f"Metadata: {metadata_text}"))
    for event in events:
        is_step = isinstance(event, e.ModelReplied | e.StepScheduled)
        step += is_step
        scheduled = steps_by_id.get(getattr(event, "call_id", ""))
        if full or not _is_hidden_by_default(event, scheduled):
            label = f"step {step}" if is_step else ""
            margin = f"{datetime.fromtimestamp(event.at):%H:%M:%S} {label:>8}  "
            text = _format_history_entry(event, scheduled, full)
            text = text.replace("\n", "\n" + " " * len(margin))
            stdout.print(Text.assemble((margin, "dim"), text), soft_wrap=True)
    for pending in result.pending:
        stdout.print(format_pending_call(pending), style="yellow", soft_wrap=True)
    steps = pluralize(info.steps, "step")
    stdout.print(f"{_format_status(info)} · {steps} · {format_usage(result.usage)}", style="bold")


def _is_hidden_by_default(event: e.Event, step: e.StepScheduled | None) -> bool:
    match event:
        case e.ToolStarted(attempt=attempt, child=child) if step:
            # A function's retries are shown, and a child run's first start, which has its id.
            return attempt > 1 if child else attempt == 1
        case e.ChildWaiting() | e.WorkflowEnded(output=None):
            return True
        case e.Checked(action="pass", reason="") | e.Noted() | e.RunQueued() | e.ChildWoke():
            return True
    return False


def _format_history_entry(event: e.Event, step: e.StepScheduled | None, full: bool) -> str:
    match event:
        case e.ToolFinished() if step and (step.kind == "timer" or not full):
            return format_step_result(step, event)
        case e.StepReopened() if step:
            return format_step_retry(step)
        case e.StepScheduled(kind="function" | "agent" | "workflow") if full:
            call = format_tool_call(event.name, event.arguments, sys.maxsize)
            return sanitize_for_terminal(f"→ {call}")
        case e.WorkflowEnded(output=str(output)) if full:
            return sanitize_for_terminal(f"returned {output}")
        case (
            e.ToolFinished(output=full_text)
            | e.MessageSent(text=full_text)
            | e.RunStarted(prompt=full_text)
        ):
            if not full:
                return str(event)
            label = format_event(event).partition(":")[0]
            return f"{label}: {sanitize_for_terminal(full_text)}"
        case e.ToolStarted(child=str(child)):
            return f"{event} as run {sanitize_for_terminal(child)}"
    return format_event(event)


def export_run(id: RunId, /, output: Path | None = None) -> None:
    """Write a run to a file.

    Args:
        output: The file. The default is standard output.
    """
    with Runtime() as runtime:
        data = runtime.export(find_run(runtime, id).id)
    if output:
        output.write_bytes(data)
        print_status(f"Wrote {output}.")
    else:
        sys.stdout.buffer.write(data)


def import_run(file: Path, /) -> None:
    """Read an exported run into this journal.

    Args:
        file: A file written by `outlast export`.
    """
    with Runtime() as runtime:
        print_status(f"Imported run {runtime.restore(file)}.")


def delete_runs(*ids: str, older_than: str | None = None) -> None:
    """Delete runs, and free their space.

    Args:
        ids: The runs' ids, or unique prefixes of them.
        older_than: Delete the runs that ended longer ago than this, such as 30d, 12h or 2w.
    """
    if bool(ids) == bool(older_than):
        raise UsageError("Pass either the ids of runs or --older-than, such as --older-than 30d.")
    with Runtime() as runtime:
        deleted_ids = runtime.delete(older_than=_parse_duration(older_than)) if older_than else []
        for id in dict.fromkeys(find_run(runtime, id).id for id in ids):
            deleted_ids += runtime.delete(id)
    print_status(f"Deleted {pluralize(len(deleted_ids), 'run')}.")


def _parse_duration(text: str) -> timedelta:
    units = "w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
    match = re.fullmatch(rf"(\d{{1,6}}(?:\.\d+)?) ?({units})", text.strip())
    if not match:
        raise UsageError(
            f"--older-than '{truncate_to_line(text)}' is not a duration. "
            "Write it as 30d, 12h, 45m or 2w."
        )
    return timedelta(seconds=float(match[1]) * _UNIT_SECONDS[match[2][0]])
