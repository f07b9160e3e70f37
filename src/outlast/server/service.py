"""The server's runtime and agents. The service owns the runs, so they outlive connections."""

import asyncio
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import unquote
from weakref import WeakValueDictionary

import msgspec
from fastapi import Depends
from fastapi import Path as PathParameter
from pydantic import AfterValidator
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from outlast.core.agent import AgentSpec, ModelChoice
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.events import Origin
from outlast.core.model import LanguageModel
from outlast.core.result import Result
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.journal.base import Journal
from outlast.journal.codec import sanitize_value
from outlast.journal.queries import RunFilter, list_runs
from outlast.models import Model
from outlast.runtime.configured_model import create_configured_model
from outlast.runtime.loader import ASSISTANT_FACTORY, LoadedAgent, is_assistant_substitute
from outlast.runtime.model_registry import to_model_list
from outlast.runtime.projects import is_foreign_run
from outlast.runtime.recovery import LocalRecovery, log_errors
from outlast.runtime.run import AsyncRun
from outlast.runtime.runtime import AsyncRuntime
from outlast.runtime.schedules.schedule import SCHEDULE_KEY, Schedule
from outlast.runtime.serving import Target, Targets
from outlast.runtime.validation import validate_run_id
from outlast.server.auth import get_caller
from outlast.server.caller import OPERATOR, Caller
from outlast.server.event_filter import EventFilter, UncheckedContentFilter, UserEventFilter
from outlast.server.maintenance import SERVER_OWNER, MaintenanceLoop, is_owned_by_server
from outlast.server.metrics.store import MetricsStore
from outlast.server.run_list import RunList
from outlast.server.schemas import Run
from outlast.server.shell_commands import ShellCommands
from outlast.system.settings import get_setting


class Service:
    """Each method that takes a run id treats a run that `caller` cannot reach as missing."""

    caller = OPERATOR
    journal: Journal
    run_list: RunList
    metrics: MetricsStore
    recovery: LocalRecovery
    maintenance: MaintenanceLoop
    shell_commands: ShellCommands

    def __init__(
        self, runtime: AsyncRuntime, targets: Sequence[Target], model: ModelChoice | None
    ) -> None:
        self.runtime = runtime
        self.targets = Targets.collect(targets)
        agents = [target for target in targets if not isinstance(target, Schedule)]
        self.agents = Targets.collect(agents).agents if agents else self.targets.agents
        """What a request may start. That excludes a target that only a schedule names."""
        self.models = to_model_list(model)
        self.warm_up_tasks: dict[asyncio.Task[None], tuple[str, str | None]] = {}
        """The agent's name and the selected model's spec of each unfinished warm-up."""
        self._open_lock = asyncio.Lock()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._background_tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        """Start the service once. Every request calls this, as a mounted app has no lifespan."""
        if self._is_open():
            return
        async with self._open_lock:
            if self._is_open():  # a concurrent request has opened it meanwhile
                return
            if self._background_tasks:
                self.run_list.index.close()
            journal = self.journal = await self.runtime.get_journal()
            await self.runtime.set_server_models(self.models)
            self.run_list = RunList(self.runtime, journal)
            self.metrics = MetricsStore(journal)
            self.maintenance = MaintenanceLoop(self.runtime)
            self.shell_commands = ShellCommands(journal, self.runtime.temporal)
            self.recovery = await self.runtime.start_serving(
                self.targets, self._resolve_recovery_agent
            )
            self._background_tasks = [
                asyncio.create_task(self.maintenance.run_forever()),
                asyncio.create_task(self._warm_index()),
            ]

    def _is_open(self) -> bool:
        """Return False again once the event loop has ended, as a TestClient's may."""
        return any(not task.done() for task in self._background_tasks)

    async def close(self) -> None:
        """Stop the service. Active runs become `interrupted`, and the next start resumes them."""
        if self._background_tasks:
            tasks = [*self._background_tasks, *self.warm_up_tasks]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.metrics.close()
            self.run_list.index.close()
            self._background_tasks = []
        await self.runtime.close(wait=False)

    def for_caller(self, caller: Caller) -> Self:
        """Return a view of the open service for one request."""
        view = copy.copy(self)
        view.caller = caller
        return view

    async def _warm_index(self) -> None:
        """Build the overview's sums and the search index, after the first requests."""
        await asyncio.sleep(1)
        with log_errors("Cannot compute the overview"):
            await self.metrics.synchronize()
        with log_errors("Cannot read the journal"):
            await self.run_list.synchronize()
            await self.run_list.index.preload_texts()

    async def _resolve_recovery_agent(self, state: RunState) -> LoadedAgent | None:
        """Leave a script's interrupted conversation to that script, but fire every timer."""
        if _is_unattended(state) or is_owned_by_server(state):
            return await self.get_run_agent(state.id)
        loaded_agent = await self.get_run_agent(state.id) if state.current_wait else None
        if loaded_agent:
            await (await self.runtime.get(state.id)).note("host", SERVER_OWNER)
        return loaded_agent

    async def has_run(self, run_id: str) -> bool:
        info = await self.journal.get_run_info(sanitize_value(run_id))
        return info is not None and self.caller.can_reach(info.metadata)

    async def verify_access(self, run_id: str) -> None:
        if not (self.caller.is_operator or await self.has_run(run_id)):
            raise UnknownRunError(truncate_to_line(run_id))

    async def get_run(self, run_id: str) -> AsyncRun:
        """Return a handle that reads the run and records inputs, without driving it."""
        await self.verify_access(run_id)
        return await self.runtime.get(run_id)

    async def get_run_to_follow(self, run_id: str) -> AsyncRun:
        """Like `get_run`, but first resume the run if a recovery scan is about to do so.

        Otherwise the first wait after a restart would end at once, with `interrupted`.
        """
        run = await self.get_run(run_id)
        info = await run.info()
        if info.status == "interrupted" and not (info.parent or self.runtime.temporal):
            with log_errors(f"Run {run_id} can't be resumed"):
                await self.recovery.recover_run(run_id)
        return run

    async def load_state(self, run_id: str) -> RunState:
        await self.verify_access(run_id)
        return await self.runtime.load_state(run_id)

    async def validate_new_id(self, requested_id: str | None) -> str:
        """Return the id for a new run: `requested_id` if it is unused or is the caller's run."""
        if requested_id in (".", ".."):
            raise UsageError(
                f"id must not be '{requested_id}', which a URL path cannot contain. Use another id."
            )
        run_id = validate_run_id(requested_id)
        if self.caller.is_operator or requested_id is None:
            return run_id
        if not self.caller.can_choose_id(run_id):
            raise UsageError(f"id '{run_id}' has a form that the server reserves. Use another id.")
        # A sub-agent's run may outlive its parent, and would belong to a new run with that id.
        infos = await list_runs(self.journal, RunFilter(ids=[run_id]))
        infos = infos or await list_runs(self.journal, RunFilter(parent_id=run_id), order_by=None)
        if not all(self.caller.can_reach(info.metadata) for info in infos):
            raise HTTPException(409, f"id '{run_id}' is not available. Use a random id.")
        return run_id

    async def create_event_filter(self, run_id: str, is_chat: bool = False) -> EventFilter:
        """Return the caller's view of a run. A chat client never gets unchecked content."""
        if self.caller.can_inspect and not is_chat:
            return EventFilter()
        started = (await self.load_state(run_id)).started
        agents = self.list_agents_named(started.agent)
        if self.caller.can_inspect:
            return UncheckedContentFilter(agents)
        return UserEventFilter(started, agents)

    def list_agents_named(self, name: str) -> list[AgentSpec]:
        """Return the agents called `name` among the served agents and their handoffs."""
        return [
            agent
            for loaded_agent in self.targets.agents.values()
            for agent in loaded_agent.agent.iterate_reachable_agents()
            if agent.name == name
        ]

    async def get_run_agent(self, run_id: str) -> LoadedAgent | None:
        """Return the run's agent if it is served. A matching name alone is not sufficient."""
        state = await self.load_state(run_id)
        loaded_agent = self.targets.agents.get(state.started.agent)
        if not loaded_agent or is_assistant_substitute(loaded_agent.agent, state):
            return None
        agent, origin = loaded_agent.agent, state.started.origin
        if _is_unattended(state):  # as a worker does, so that a new deployment fires its timers
            return None if is_foreign_run(self.journal, origin, agent) else loaded_agent
        return loaded_agent if _matches_origin(agent, origin) else None

    async def get_run_with_agent(self, run_id: str) -> AsyncRun:
        """Return a handle that drives the run if its agent is served, or else only records."""
        loaded_agent = await self.get_run_agent(run_id)
        return await (
            self.runtime.get(run_id, loaded_agent.agent, loaded_agent.deps)
            if loaded_agent
            else self.runtime.get(run_id)
        )

    def get_lock(self, run_id: str) -> asyncio.Lock:
        """Return the lock held from storing a message's files until the message is journaled."""
        return self._locks.setdefault(run_id, asyncio.Lock())

    def get_agent(self, name: str | None) -> LoadedAgent:
        """Return the served agent called `name`, or the first one if `name` is None."""
        if name is None:
            return next(iter(self.agents.values()))
        if loaded_agent := self.agents.get(name):
            return loaded_agent
        raise UsageError(
            f"This server has no agent '{truncate_to_line(name)}'. "
            f"It has: {', '.join(self.agents)}. "
            "Add one with `outlast serve --agent file.py:name`."
        )

    def resolve_model(self, spec: str | None) -> ModelChoice | None:
        """Return the model for `spec`. Its base URL comes only from the server's settings."""
        if not spec:
            return None
        for model in self.list_known_models():
            if model.spec == spec:
                return model
        is_default_provider = (
            spec.partition("/")[0] == (get_setting("OUTLAST_MODEL") or "").partition("/")[0]
        )
        return create_configured_model(spec) if is_default_provider else Model(spec)

    def list_known_models(self) -> list[LanguageModel]:
        agent_models = [
            model
            for loaded_agent in self.agents.values()
            for model in to_model_list(loaded_agent.agent.model)
        ]
        return self.models + agent_models

    async def get_root_run(self, run_id: str) -> AsyncRun:
        """Return the root run of the run tree that contains `run_id`."""
        if parent := (await self.load_state(run_id)).started.parent:
            return await self.get_root_run(parent)
        run = await self.get_run_with_agent(run_id)
        if await self.runtime.is_driven_elsewhere(run_id):
            try:
                await run.validate_config()
            # The driving process has the deps or models that this one lacks.
            except UsageError:
                return await self.runtime.get(run_id)
        return run

    async def describe_run(self, run_id: str, message_id: str | None = None) -> Run:
        """Describe the run. With `message_id`, its status and output are those of that turn."""
        run = await self.get_run(run_id)
        info, state = await run.info(), await run.state()
        result = Result.of(state, info.status)
        if message_id is not None:
            await run.select_message(message_id)
            if turn_end := state.inputs.find_turn_end(run.message_seq):
                info = msgspec.structs.replace(info, status=turn_end.state.status)
                result = Result.of(turn_end.state, info.status)
                await self.journal.flush()  # `info` does not flush while a later turn is running
        is_served = not info.parent and await self.get_run_agent(run_id) is not None
        resume_command = None
        if self.caller.is_operator and not (is_served or info.parent):
            resume_command = self.shell_commands.build_resume_command(state)
        description = Run(
            **msgspec.structs.asdict(info),
            seq=state.seq,
            output=result.output,
            reason=result.reason,
            pending=result.pending,
            verified=result.verified,
            usage=msgspec.structs.asdict(result.usage),
            served=is_served,
            resume_command=resume_command,
            holds_processes=run_id in self.runtime.get_resource_holder_ids(),
            working_seconds=state.working_time.total_seconds,
            working_as_of=state.working_time.counted_until,
            message_seq=run.message_seq or None,
        )
        return (await self.create_event_filter(run_id)).apply_to_description(description)


def _is_unattended(state: RunState) -> bool:
    return state.started.is_workflow or SCHEDULE_KEY in (state.started.metadata or {})


def _matches_origin(agent: AgentSpec, origin: Origin) -> bool:
    """Return True if `agent` matches `origin`. If the origin file is gone, the name suffices."""
    if origin.file:
        file = Path(origin.file)
        return not file.is_file() or file.resolve() == Path(agent.file).resolve()
    return not agent.file or (
        origin.factory != ASSISTANT_FACTORY and Path(origin.folder) == Path.cwd()
    )


async def get_service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    caller = get_caller(connection.scope)
    assert caller, "a public route must not use the service"
    await service.open()
    return service.for_caller(caller)


ServiceDependency = Annotated[Service, Depends(get_service)]
RunId = Annotated[str, PathParameter(description="The run's id."), AfterValidator(unquote)]
"""A path parameter. AuthMiddleware leaves its slashes encoded, so that routing ignores them."""
