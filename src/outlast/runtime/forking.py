"""Creating a fork of a run, or finding the one that an earlier execution of a script created."""

from collections.abc import Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.agent import ModelChoice
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.files import File
from outlast.core.fork import build_fork_events
from outlast.core.run_state import get_state_class
from outlast.core.workflow import WorkflowSpec
from outlast.runtime import fork_files
from outlast.runtime.engine import Engine
from outlast.runtime.input_cursor import InputCursor
from outlast.runtime.messaging import create_input_id
from outlast.runtime.model_registry import to_model_list
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.validation import validate_run_id
from outlast.system import clock
lazy from outlast.core.workflow_fork import build_workflow_fork_events
lazy from outlast.runtime.run import AsyncRun


@dataclass(frozen=True, slots=True)
class ForkRequest:
    """The arguments of `Run.fork`."""

    step: int
    message: str | None
    model: ModelChoice | None
    instructions: str | None
    id: str | None
    images: Sequence[File]
    message_id: str | None
    attachments: e.Attachments | None


async def fork_run(
    engine: Engine,
    source: RunLog,
    source_config: RunConfig | None,
    source_cursor: InputCursor | None,
    request: ForkRequest,
) -> AsyncRun:
    step, message = request.step, request.message
    config = source_config and replace_fields(source_config, error=None)
    source_events = await engine.journal.read(source.id)
    start_event = source_events[0] if source_events else None
    if not isinstance(start_event, e.RunStarted):
        raise UnknownRunError(source.id)
    if start_event.is_program:
        raise UsageError(
            f"Run {source.id} is a program, which only its agent can execute. "
            f"Fork run {start_event.parent}."
        )
    if start_event.is_workflow:
        input_text = _encode_workflow_input(start_event.agent, config, request)
        now = clock.get_time()
        events = build_workflow_fork_events(source.id, source_events, step, input_text, now)
    else:
        events = build_fork_events(source.id, source_events, step, message, request.images)
    override = engine.create_override(config, request.model)
    input_id = _identify_fork(source, source_cursor, request)
    run_id = validate_run_id(input_id[:12] if request.id is None and input_id else request.id)
    has_deps = bool(config and config.deps is not None)
    _complete_fork_events(events, request, input_id, has_deps)
    position = len(events)
    if override or request.instructions is not None:
        events.append(replace(override or e.Overridden(), instructions=request.instructions))
    if not (log := await engine.find_log(run_id)):
        log = engine.get_log(run_id)
        if await _create_fork(engine, source, log, config, events):
            cursor = InputCursor(position, is_script=True) if input_id else None
            fork = AsyncRun(engine, log, config, cursor=cursor)
            await fork._wake_driver()
            return fork
    await log.catch_up()
    if not (fork_seq := log.state.inputs.seqs.get(input_id)):
        raise UsageError(f"Run {run_id} exists. Pass a different id to fork().")
    has_appended_message = bool(step and message)
    position = fork_seq + 1 if has_appended_message else fork_seq
    fork = AsyncRun(engine, log, config, cursor=InputCursor(position, is_script=True))
    assert fork.attachment
    await fork.attachment.attach(override)
    return fork


def _encode_workflow_input(name: str, config: RunConfig | None, request: ForkRequest) -> str | None:
    """Return the input that replaces the source's, if any. Refuse the options of an agent."""
    if request.model or request.instructions is not None or request.images:
        raise UsageError(
            f"Workflow '{name}' has no model, so its fork takes no `model`, `instructions` or "
            "`files`. Change the agents that it runs."
        )
    if request.message is None:
        return None
    if request.step:
        raise UsageError(
            f"Workflow '{name}' receives no messages. Omit `message`, or fork at step 0, where it "
            "replaces the input."
        )
    if not (config and isinstance(config.agent, WorkflowSpec)):
        raise UsageError(
            f"A new input must be validated by workflow '{name}'. Fork the handle from "
            "runtime.get(id, workflow), or pass the workflow with --agent."
        )
    return config.agent.encode_input(config.agent.parse_input(request.message))


def _identify_fork(source: RunLog, cursor: InputCursor | None, request: ForkRequest) -> str:
    """Return the `input_id` of a script's fork, or "" if the caller is not a script."""
    if not (cursor and cursor.is_script):
        return ""
    specs = [item.spec for item in to_model_list(request.model)]
    arguments = request.step, request.message, request.images, specs, request.instructions
    return cursor.identify_fork(source.id, source.info.created, *arguments, request.id)


async def _create_fork(
    engine: Engine, source: RunLog, log: RunLog, config: RunConfig | None, events: list[e.Event]
) -> bool:
    """Store the fork and its files. Return False if another process has just created it."""
    if config:
        numbered_events = (replace(event, seq=seq) for seq, event in enumerate(events, 1))
        state = get_state_class(events[0]).from_events(log.id, numbered_events)
        engine.validate_config(config, state)
    get_directory = engine.journal.get_run_directory
    await fork_files.copy_run_directory(get_directory(source.id), get_directory(log.id), events)
    return await log.create(*events)


def _complete_fork_events(
    events: list[e.Event], request: ForkRequest, input_id: str, has_deps: bool
) -> None:
    """Complete the events of a new fork in place, with what only its creator knows."""
    start_event = events[0]
    assert isinstance(start_event, e.RunStarted)
    origin = replace(start_event.origin, has_deps=True) if has_deps else start_event.origin
    events[0] = replace(start_event, origin=origin, imported_seq=0)
    fork_event_index = max(
        index for index, item in enumerate(events) if isinstance(item, e.RunForked)
    )
    for index, event in enumerate(events[fork_event_index:], fork_event_index):
        if isinstance(event, e.RunForked):
            events[index] = replace(event, input_id=input_id)
        elif isinstance(event, e.MessageSent):
            events[index] = replace(
                event,
                input_id=create_input_id(request.message_id),
                attachments=request.attachments or event.attachments,
            )
