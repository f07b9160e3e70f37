"""Export and import of runs as JSON Lines: for each run, a header line and one line per event."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.metadata import normalize_metadata
from outlast.core.run_state import RunState, get_state_class
from outlast.journal import codec
from outlast.runtime.engine import Engine
from outlast.runtime.validation import validate_run_id
from outlast.system import redaction

EventsByRunId = dict[str, list[e.Event]]
"""Events by run id. The first entry is the exported run, and the others are its sub-agents."""


class _Header(msgspec.Struct):
    outlast: int
    run: str


async def export_run(engine: Engine, id: str) -> bytes:
    # A secret may have been configured since the run was journaled.
    redaction.register_configured_secrets()
    await engine.load_log(id)
    run_ids = [id]
    lines = []
    for id in run_ids:
        if events := await engine.journal.read(id):
            if isinstance(start := events[0], e.RunStarted):
                metadata = start.metadata and codec.redact_metadata(start.metadata)
                events[0] = replace(start, metadata=metadata, imported_seq=0)
            lines += [
                msgspec.json.encode(_Header(codec.FORMAT_VERSION, id)),
                *map(codec.encode, events),
            ]
            run_ids += dict.fromkeys(
                event.child
                for event in events
                if isinstance(event, e.ToolStarted | e.ChildRunStarted) and event.child
            )
    await engine.journal.flush()
    return b"".join(line + b"\n" for line in lines)


def read_export(file: Path) -> EventsByRunId:
    runs: EventsByRunId = {}
    state: RunState | None = None
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"{file} can't be read ({error}). Pass a file written by `export`."
        ) from None
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                state = _read_line(line.strip().encode(), state, runs)
        except (ValueError, LookupError, StopIteration, UsageError) as error:
            raise UsageError(
                f"{file}, line {line_number}: {error}. Export the run again with `outlast export`."
            ) from None
    if not runs or not all(runs.values()):
        raise UsageError(f"{file} contains no runs, or a run with no events. Export the run again.")
    return runs


def _read_line(line: bytes, state: RunState | None, runs: EventsByRunId) -> RunState:
    if state is None or "outlast" in msgspec.json.decode(line, type=dict):
        header = msgspec.json.decode(line, type=_Header)
        if header.outlast > codec.FORMAT_VERSION:
            raise ValueError(f"format {header.outlast} needs a newer version of Outlast")
        runs[validate_run_id(header.run)] = []
        return RunState(header.run)
    event = codec.decode(line)
    if event.seq != state.seq + 1 or isinstance(event, e.RunStarted) != (event.seq == 1):
        raise ValueError(f"event {state.seq + 1} of run {state.id} is missing or out of order")
    if isinstance(event, e.RunStarted):
        state = get_state_class(event)(state.id)
        if event.metadata:
            normalize_metadata(event.metadata)
    state.apply(event)
    runs[state.id].append(event)
    return state


async def import_runs(engine: Engine, runs: EventsByRunId) -> str:
    redaction.register_configured_secrets()
    new_runs = {}
    for id, events in runs.items():
        if not await engine.find_log(id):
            new_runs[id] = events
        elif [event.at for event in await engine.journal.read(id, 0, 1)] != [events[0].at]:
            raise UsageError(
                f"This journal has another run '{id}'. Delete it, or use a different journal."
            )
    root_id = next(iter(runs))
    if root_id not in new_runs:
        raise UsageError(
            f"This journal has run '{root_id}' already. Delete it first to replace it."
        )
    # The parent comes last, so that an import that was interrupted can be repeated.
    for id, events in reversed(new_runs.items()):
        await engine.get_log(id).create(*_clear_ownership(events, is_root=id == root_id))
    await engine.journal.flush()
    return root_id


def _clear_ownership(events: list[e.Event], is_root: bool) -> list[e.Event]:
    """Return `events` without an owner, so that no server or worker resumes the run implicitly."""
    cleared_events: list[e.Event] = []
    for event in events:
        match event:
            case e.RunStarted():
                event = replace(event, origin=replace(event.origin, host=""))
                event = replace(event, parent=None, depth=0) if is_root else event
            case e.RunResumed():
                event = replace(event, ticket=None)
            case e.Noted(key="host"):
                event = replace(event, value="")
        cleared_events.append(event)
    status = get_state_class(events[0]).from_events("", events).status if is_root else None
    if status == "queued":
        # Workers pick up queued runs, so this event leaves the run `interrupted` instead.
        cleared_events.append(e.RunResumed())
    if status in ("queued", "running", "waiting"):
        cleared_events[0] = replace(cleared_events[0], imported_seq=len(cleared_events))
    return cleared_events
