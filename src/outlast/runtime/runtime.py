"""`AsyncRuntime`, which starts, resumes and lists runs, and owns the journal."""

import builtins
import inspect
from collections.abc import Collection, Sequence
from contextlib import aclosing
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack, get_args

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.agent import AgentSpec, ModelChoice
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.metadata import Metadata, normalize_metadata
from outlast.core.model import LanguageModel
from outlast.core.result import Result
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.core.workflow import WorkflowSpec
from outlast.journal import Location, open_journal, resolve_location
from outlast.journal.base import Journal
from outlast.journal.codec import sanitize_value
from outlast.journal.queries import RunFilter, list_runs
from outlast.runtime import control
from outlast.runtime.agent_setup import validate_resume_agent
from outlast.runtime.engine import Engine, validate_same_start
from outlast.runtime.engine_provider import EngineProvider
from outlast.runtime.event_stream import OnEvent, forward_event
from outlast.runtime.input_cursor import InputCursor
from outlast.runtime.loader import abort_if_loading
from outlast.runtime.memory_api import MemoryMethods
from outlast.runtime.run import AsyncRun
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_start import RunOptions, StartOptions, build_start_event
from outlast.runtime.serving_api import ServingMethods
from outlast.runtime.validation import validate_run_id, validate_same_metadata
from outlast.system.settings import get_setting
lazy from outlast.runtime import messaging, retention
lazy from outlast.runtime.export import export_run, import_runs, read_export
lazy from outlast.runtime.liveness import resolve_statuses

STATUSES = get_args(e.Status)


class AsyncRuntime(ServingMethods, MemoryMethods):
    """Leaving `async with` waits until its runs are idle. An exception interrupts them.

    Args:
        journal: A SQLite path or a PostgreSQL URL. The default is in OUTLAST_HOME.
        temporal: The address of a Temporal server, whose workers then drive the runs.
        host: An owner name stored with each run, by which a service identifies its runs.
    """

    def __init__(
        self, journal: Location | None = None, temporal: str | None = None, *, host: str = ""
    ) -> None:
        self._location = resolve_location(journal)
        self.temporal = get_setting("OUTLAST_TEMPORAL") if temporal is None else temporal
        self._owner = host
        self._engines = EngineProvider(self._open_engine)

    async def __aenter__(self) -> Self:
        await self.engine()
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        await self.close(wait=error_type is None)

    async def engine(self) -> Engine:
        """Return the engine, opening it on first use. For Outlast's own CLI and workers."""
        return await self._engines.get()

    @property
    def is_gone(self) -> bool:
        engine = self._engines.get_if_open()
        return engine is not None and engine.journal.is_removed()

    async def _open_engine(self) -> Engine:
        journal = await open_journal(self._location)
        if not self.temporal:
            return Engine(journal)
        try:
            from outlast.runtime.temporal.client import Cluster
            from outlast.runtime.temporal.client_engine import ClientEngine

            return ClientEngine(await Cluster.connect(journal, self.temporal))
        except BaseException:
            await journal.close()
            raise

    async def close(self, wait: bool = True) -> None:
        await self._engines.close(wait)

    async def run[DepsT, OutputT](
        self,
        agent: AgentSpec[DepsT, OutputT],
        prompt: Any = None,
        id: str | None = None,
        deps: DepsT | None = None,
        on_event: OnEvent | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[OutputT]:
        """Start a run and wait for it. If this is cancelled, the run is left `interrupted`."""
        config = _create_config(agent, deps, streams=on_event is not None)
        run = await self._start(config, prompt, id, options, replay=False)
        try:
            if on_event:
                async with aclosing(run.events(through_timers=True)) as events:
                    async for event in events:
                        callback_result = forward_event(event, on_event)
                        if inspect.isawaitable(callback_result):
                            await callback_result
            return await run.result()
        finally:
            await run.detach()

    async def start[DepsT, OutputT](
        self,
        agent: AgentSpec[DepsT, OutputT],
        prompt: Any = None,
        id: str | None = None,
        deps: DepsT | None = None,
        *,
        replay: bool = True,
        **options: Unpack[RunOptions],
    ) -> AsyncRun[OutputT]:
        """Start a run without waiting, or attach to the run with this id, agent and prompt.

        With an `id` and `replay`, a message, decision or fork that an earlier execution of the
        script made through its `Run` is not repeated, and returns its original result.
        """
        config = _create_config(agent, deps, streams=True)
        run = await self._start(config, prompt, id, options, replay)
        await (await self.engine()).journal.flush()
        return run

    async def _start(
        self, config: RunConfig, prompt: Any, id: str | None, options: StartOptions, replay: bool
    ) -> AsyncRun:
        cursor = None if id is None else InputCursor(1, is_script=replay)
        id = validate_run_id(id)
        start_event = await build_start_event(config, prompt, self._owner, options)
        engine = await self.engine()
        override = engine.create_override(config, options.get("model"))
        existing_log = await engine.find_log(id)
        log = existing_log or engine.get_log(id)
        run = AsyncRun(engine, log, config, cursor=cursor)
        try:
            if existing_log and run.attachment:
                await log.catch_up()
                stored_input, agent = log.state.started.prompt, config.agent
                if isinstance(agent, WorkflowSpec) and agent.is_same_input(
                    stored_input, start_event.prompt
                ):
                    start_event = replace(start_event, prompt=stored_input)
                validate_same_start(log.state, start_event)
                await run.attachment.attach(override)
            else:
                await engine.start_run(
                    log, config, [start_event, override] if override else [start_event]
                )
        except BaseException:
            await run.detach()
            raise
        return run

    async def send[DepsT, OutputT](
        self,
        agent: AgentSpec[DepsT, OutputT],
        text: str,
        id: str | None = None,
        deps: DepsT | None = None,
        *,
        message_id: str | None = None,
        **options: Unpack[StartOptions],
    ) -> AsyncRun[OutputT]:
        """Start run `id` with `text`, or add `text` to it, without waiting.

        The handle's `result` and `events` cover this message's turn. If the run already has
        `message_id`, nothing is added, and a turn that was interrupted or has failed continues.
        """
        config = _create_config(agent, deps, streams=True)
        if isinstance(agent, WorkflowSpec):
            raise control.build_message_error(agent.name)
        id = validate_run_id(id)
        model = options.get("model")
        start_event = await build_start_event(config, text, self._owner, options)
        message = messaging.build_message(
            start_event.prompt, start_event.images, start_event.attachments, message_id
        )
        engine = await self.engine()
        if not await engine.journal.get_run_info(id):
            start_event = replace(start_event, input_id=message.input_id)
            if run := await _try_create_run(engine, id, config, start_event, model):
                return run
        if start_event.metadata is not None:
            validate_same_metadata(
                id, (await engine.get_run_info(id)).metadata, start_event.metadata
            )
        run = await self.get(id, agent, deps)
        await run._send_message(message, model, follows_turn=True)
        return run

    async def resume[DepsT, OutputT](
        self,
        agent: AgentSpec[DepsT, OutputT],
        id: str,
        deps: DepsT | None = None,
        *,
        model: ModelChoice | None = None,
    ) -> AsyncRun[OutputT]:
        """Continue a run, or follow its live driver. A completed run is left unchanged."""
        config, engine = _create_config(agent, deps, streams=True), await self.engine()
        log, info = await _find_run(engine, id, agent)
        await log.catch_up()
        validate_resume_agent(agent, log.state)
        overrides = engine.filter_override(config, log.state, engine.create_override(config, model))
        if overrides or log.state.status != "completed":
            engine.validate_config(config, log.state, has_new_models=bool(overrides))
        await control.requeue_run(log, ["failed", "stopped", "cancelled"], *overrides)
        run = AsyncRun(engine, log, config, info)
        await run._wake_driver()
        return run

    async def get[DepsT = Any, OutputT = Any](
        self, id: str, agent: AgentSpec[DepsT, OutputT] | None = None, deps: DepsT | None = None
    ) -> AsyncRun[OutputT]:
        """Return a handle on a run. With `agent`, a message or a decision makes it drive."""
        config = None if agent is None else _create_config(agent, deps, streams=True)
        engine = await self.engine()
        log, info = await _find_run(engine, id, agent)
        # A completed run has no open call to validate, and its journal may be long.
        if agent and info.status != "completed":
            await log.catch_up()
            validate_resume_agent(agent, log.state)
        return AsyncRun(engine, log, config, info)

    async def list(
        self,
        limit: int | None = None,
        *,
        status: e.Status | None = None,
        agent: str | None = None,
        parent: str | None = None,
        prefix: str = "",
        metadata: Metadata | None = None,
        before: str | None = None,
    ) -> list[RunInfo]:
        """List runs, newest first. Sub-agent runs are included only with `parent` or `prefix`.

        Args:
            metadata: Only runs whose metadata has all of these keys, with the same values.
            before: Only runs older than the run with this id: the last of the previous page.
        """
        engine = await self.engine()
        if before is not None and not await engine.journal.get_run_info(
            sanitize_value(str(before))
        ):
            raise UnknownRunError(truncate_to_line(str(before)))
        if status not in (None, *STATUSES):
            raise UsageError(f"status must be one of {', '.join(STATUSES)}; got {status!r}.")
        stored_status = "running" if status == "interrupted" else status
        run_filter = RunFilter(
            id_prefix=sanitize_value(prefix or ""),
            agents=None if agent is None else [sanitize_value(agent)],
            statuses=None if stored_status is None else [stored_status],
            parent_id=sanitize_value(parent),
            roots_only=not (parent or prefix),
            metadata=None if metadata is None else normalize_metadata(metadata),
            before_id=None if before is None else str(before),
        )
        row_limit = None if stored_status == "running" else limit
        rows = await list_runs(engine.journal, run_filter, limit=row_limit)
        infos = await self.resolve_statuses(rows)
        return [info for info in infos if status in (None, info.status)][:limit]

    async def delete(
        self, id: str | None = None, *, older_than: timedelta | None = None
    ) -> builtins.list[str]:
        """Delete run `id`, or all runs that ended before `older_than`. Return the deleted ids."""
        abort_if_loading()
        if id is not None and older_than is None:
            return await retention.delete_run(await self.engine(), id)
        if id is None and older_than is not None:
            return await retention.delete_expired_runs(await self.engine(), older_than)
        raise UsageError(
            f"Pass exactly one of id and older_than; got id={id!r}, older_than={older_than!r}."
        )

    async def export(self, id: str) -> bytes:
        """Return a run and its sub-agents' runs as JSON Lines, without their files."""
        return await export_run(await self.engine(), id)

    async def restore(self, file: Location) -> str:
        """Import a file that `export` wrote, and return the run's id."""
        return await import_runs(await self.engine(), read_export(Path(file)))

    # The methods below are for Outlast's own server.

    async def get_journal(self) -> Journal:
        return (await self.engine()).journal

    async def has_run(self, run_id: str) -> bool:
        return await (await self.engine()).find_log(run_id) is not None

    async def load_state(self, run_id: str) -> RunState:
        """Return the run's current state, which the caller must not modify."""
        return (await (await self.engine()).load_log(run_id)).state

    async def resolve_statuses(self, infos: Sequence[RunInfo]) -> builtins.list[RunInfo]:
        """Return `infos`, with `interrupted` for each `running` run that has no driver.

        They are flushed, so that a power loss reverts no status that the caller has seen.
        """
        engine = await self.engine()
        resolved_infos = await resolve_statuses(engine, infos)
        await engine.journal.flush()
        return resolved_infos

    def has_active_task(self, run_id: str) -> bool:
        """Return True if this runtime drives the run, or follows its driver."""
        engine = self._engines.get_if_open()
        return engine is not None and engine.has_active_task(run_id)

    async def has_live_driver(self, run_id: str) -> bool:
        """Return True if the run continues without a resume, in this process or another."""
        return await (await self.engine()).has_live_driver(run_id)

    async def is_driven_elsewhere(self, run_id: str) -> bool:
        """Return True if the run has a driver, and this runtime has no task for it."""
        engine = await self.engine()
        return not engine.has_active_task(run_id) and await engine.is_locked(run_id)

    def get_resource_holder_ids(self) -> Collection[str]:
        """Return a live view of the runs whose tools hold resources here, such as a shell."""
        engine = self._engines.get_if_open()
        return engine.resource_registries.keys() if engine else ()

    async def set_server_models(self, models: builtins.list[LanguageModel]) -> None:
        """Register the server's model instances, for the runs that were started with them."""
        (await self.engine()).model_registry.server_models = models


async def _find_run(engine: Engine, id: str, agent: AgentSpec | None) -> tuple[RunLog, RunInfo]:
    if not (log := await engine.find_log(str(id))):
        raise UnknownRunError(truncate_to_line(str(id)))
    info = await engine.get_run_info(log.id)
    if agent and info.agent != agent.name:
        raise UsageError(
            f"Run {id} belongs to agent '{info.agent}', not '{agent.name}'. Use that agent."
        )
    engine.cache_state(log)
    return log, info


async def _try_create_run(
    engine: Engine, id: str, config: RunConfig, start_event: e.RunStarted, model: ModelChoice | None
) -> AsyncRun | None:
    """Start a run, or return None if a concurrent sender has started it with another message."""
    override = engine.create_override(config, model)
    log = await engine.find_log(id) or engine.get_log(id)
    try:
        await engine.start_run(log, config, [start_event, override] if override else [start_event])
    except UsageError:
        if not log.state.seq:
            raise
        return None
    if log.state.started.input_id != start_event.input_id:
        return None
    run = AsyncRun(engine, log, config)
    run.message_seq = 1
    await engine.journal.flush()
    return run


def _create_config(agent: AgentSpec, deps: Any, streams: bool) -> RunConfig:
    if not isinstance(agent, AgentSpec):
        raise UsageError(
            f"agent must be an Agent, got {agent!r}. It is the first argument, as in run(agent, "
            "prompt)."
        )
    abort_if_loading(agent, deps)
    return RunConfig(agent, deps, is_streaming=streams)
