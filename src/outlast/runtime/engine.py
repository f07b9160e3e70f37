"""The runs that this process drives or follows, on one journal."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from weakref import WeakValueDictionary

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.agent import ModelChoice
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.core.workflow import WorkflowSpec
from outlast.journal import codec
from outlast.journal.base import Journal
from outlast.runtime import control
from outlast.runtime.agent_setup import validate_resume_agent
from outlast.runtime.driver import Driver, DriverFactory, create_conversation_driver
from outlast.runtime.loader import is_assistant_substitute
from outlast.runtime.model_registry import ModelRegistry, to_model_list
from outlast.runtime.model_selection import select_models
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.scope import ResourceRegistry
from outlast.runtime.state_cache import FoldedRun, StateCache
from outlast.runtime.validation import validate_same_metadata
from outlast.system import redaction
lazy from outlast.runtime.workflows.driver import create_workflow_driver
lazy from outlast.runtime.workflows.suspension import SuspendedFunction

logger = logging.getLogger(__name__)

MAX_OPEN_CONVERSATIONS = 500
_MAX_CONCURRENT_STARTS = 16
_FOLLOW_INTERVAL_SECONDS = 0.05


def create_live_driver(engine: Engine, log: RunLog, config: RunConfig) -> Driver:
    if isinstance(config.agent, WorkflowSpec):
        return create_workflow_driver(engine, log, config)
    return create_conversation_driver(engine, log, config)


class Engine:
    locks_new_runs = True
    """If True, the lock is acquired before a run is created, so it never appears interrupted."""

    drives_runs = True
    """False if workers drive the runs that this engine dispatches."""

    is_draining = False
    """If True, running tool calls may finish, but no new call may start."""

    reopen: Callable[[], Awaitable[Engine]] | None = None
    """Set when the engine closes. Opens a temporary engine, so that its runs remain readable."""

    get_current: Callable[[], Awaitable[Engine]] | None = None
    """Returns its runtime's engine for the running loop: another one in a forked child."""

    def __init__(self, journal: Journal, create_driver: DriverFactory = create_live_driver) -> None:
        self.journal = journal
        self._create_driver = create_driver
        self.resource_registries: dict[str, ResourceRegistry] = {}
        self.suspended_functions: dict[str, SuspendedFunction] = {}
        self._logs: WeakValueDictionary[str, RunLog] = WeakValueDictionary()
        self.model_registry = ModelRegistry()
        self._state_cache = StateCache()
        self._start_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_STARTS)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.serving_tasks: list[asyncio.Task[None]] = []
        """The background loops of `start_serving`."""

    def get_log(self, run_id: str) -> RunLog:
        """Return the log that this process shares for `run_id`. It may be behind the journal."""
        if (log := self._logs.get(run_id)) is None:
            log = self._logs[run_id] = RunLog(self.journal, run_id)
        return log

    async def find_log(self, run_id: str) -> RunLog | None:
        """Return the run's log, which may be behind the journal, or None if there is no run."""
        info = await self.journal.get_run_info(codec.sanitize_value(run_id))
        log = self._logs.get(run_id)
        folded = log.folded if log else self._state_cache.get(run_id)
        if folded and folded.state.seq and not (info and await self._is_stored(folded, info)):
            self._state_cache.discard(run_id)
            if log and self._logs.get(run_id) is log:
                log.cache = None
                del self._logs[run_id]
        if not info:
            return None
        # The entry may have changed during the query, and two logs must never share a state.
        if run_id not in self._logs and folded and folded is self._state_cache.get(run_id):
            log = self._logs[run_id] = RunLog(self.journal, run_id, folded)
            log.cache = self._state_cache
        return self.get_log(info.id)

    async def _is_stored(self, folded: FoldedRun, info: RunInfo) -> bool:
        """Return False if the run was deleted since, and its id reused or an export restored."""
        if info.created != folded.info.created:
            return False
        if self.has_active_task(info.id):
            return True
        last_event_at = folded.last_event_at
        events = await self.journal.read(info.id, folded.state.seq - 1, limit=1)
        return [event.at for event in events] == [last_event_at]

    def cache_state(self, log: RunLog) -> None:
        """Retain the state of `log` after its last handle is gone, within the cache's limits."""
        log.cache = self._state_cache
        self._state_cache.put(log.folded)

    async def load_log(self, run_id: str) -> RunLog:
        if not (log := await self.find_log(run_id)):
            raise UnknownRunError(truncate_to_line(run_id))
        await log.catch_up()
        return log

    async def start_run(self, log: RunLog, config: RunConfig, events: Sequence[e.Event]) -> None:
        """Create the run, or attach to the existing one with this id, and dispatch it."""
        # Limit concurrent starts, so that a burst of runs does not wait for the model all at once.
        async with self._start_semaphore:
            await asyncio.sleep(0)
        has_lock = self.locks_new_runs and not log.state.seq and await self.try_acquire_lock(log.id)
        try:
            initial_events = events if has_lock else [*events, e.RunQueued()]
            is_new = await log.create(*initial_events)
            if not is_new:
                await log.catch_up()
                validate_same_start(log.state, events[0])
                override = next((item for item in events if isinstance(item, e.Overridden)), None)
                await self.requeue_attached(log, config, override)
        except BaseException:
            if has_lock:
                await self.journal.release_lock(log.id)
            raise
        await self.dispatch_run(log, config, has_lock, is_new and has_lock)

    async def requeue_attached(
        self, log: RunLog, config: RunConfig, override: e.Overridden | None
    ) -> None:
        """Prepare a run that was started again: retry it if it failed, on the caller's models."""
        state = log.state
        if state.status in ("completed", "stopped", "cancelled"):
            return
        overrides = self.filter_override(config, state, override)
        if state.status != "waiting" or state.open_children:
            validate_resume_agent(config.agent, state)
            self.validate_config(config, state, has_new_models=bool(overrides))
        await control.requeue_run(log, ["failed"], *overrides)

    def create_override(
        self, config: RunConfig | None, model: ModelChoice | None
    ) -> e.Overridden | None:
        """Return the event that selects `model`, and store its instances in `config`."""
        if not (models := to_model_list(model)):
            return None
        override = self.model_registry.create_override(config.agent if config else None, models)
        if config:
            config.models, config.instance_id = models, override.instance_id
        return override

    def filter_override(
        self, config: RunConfig, state: RunState, override: e.Overridden | None
    ) -> list[e.Overridden]:
        """Return `[override]`, or `[]` if the run has those models and only lacks the instances."""
        if override is None:
            return []
        if not isinstance(state, ConversationState):
            return [override]
        if override.models != (state.new_models or (state.setup and state.setup.models)):
            return [override]
        current = state.model_override
        if override.source != "settings" and not (current and current.source == override.source):
            return [override]
        if current and current.instance_id:
            config.instance_id = current.instance_id
            self.model_registry.register_chain(current.instance_id, config.models)
        return []

    def validate_config(
        self, config: RunConfig, state: RunState, has_new_models: bool = False
    ) -> None:
        """Raise UsageError if `config` lacks the run's agent, `deps` or model instances."""
        config.registry = self.model_registry
        is_workflow = isinstance(config.agent, WorkflowSpec)
        _validate_same_kind(state, is_workflow)
        if is_workflow and has_new_models and config.models:
            raise UsageError(f"Workflow '{config.agent.name}' has no model. Omit `model`.")
        if not state.started.parent and is_assistant_substitute(config.agent, state):
            raise UsageError.from_template(
                t"Run {state.id:run} belongs to an agent named '{state.started.agent}' that is not "
                t"the bundled assistant. Continue it with that agent, as with --agent file.py:name."
            )
        has_deps = config.deps is not None or config.agent.deps_factory is not None
        if state.started.origin.has_deps and not has_deps and not config.is_deps_waived:
            raise UsageError.from_template(
                t"Run {state.id:run} was started with `deps`, which are never journaled, and "
                t"cannot continue without them. Pass them again from Python, with "
                t"runtime.resume(agent, id, deps=...) or runtime.get(id, agent, deps=...), "
                t"or give the agent a deps_factory."
            )
        if isinstance(state, ConversationState) and not has_new_models:
            select_models(
                config, state, to_model_list(config.agent.get_agent_by_name(state.agent).model)
            )

    async def try_acquire_lock(self, run_id: str) -> bool:
        return await self.journal.try_acquire_lock(run_id)

    async def dispatch_run(
        self, log: RunLog, config: RunConfig, has_lock: bool = False, is_new: bool = False
    ) -> None:
        """Drive the run if it is active, or follow its driver and take over if that crashes."""
        if log.state.is_active and log.id not in self._tasks:
            config.error, config.registry = None, self.model_registry
            self._tasks[log.id] = asyncio.create_task(
                self._supervise_run(log, config, has_lock, is_new)
            )
            # Let the task start: from then on it releases the lock, however it ends.
            await asyncio.sleep(0)
        elif has_lock:
            await self.journal.release_lock(log.id)

    async def wake_run(self, log: RunLog, config: RunConfig | None) -> None:
        """Dispatch the run after an input. `config` is None for a handle that never drives."""
        if config:
            await self.dispatch_run(log, config)

    async def cancel_timer(self, info: RunInfo) -> None:
        """Release the timer of a run that was cancelled or deleted. Only a cluster has one."""

    async def _supervise_run(
        self, log: RunLog, config: RunConfig, has_lock: bool, is_new: bool
    ) -> None:
        try:
            while True:
                if has_lock or await self.try_acquire_lock(log.id):
                    try:
                        await self._create_driver(self, log, config).drive(is_new)
                    finally:
                        await self.journal.release_lock(log.id)
                    has_lock = is_new = False
                else:
                    await asyncio.sleep(_FOLLOW_INTERVAL_SECONDS)
                    await log.catch_up()
                await self._evict_idle_resources(log.id)
                if not log.state.is_active:
                    return
        except asyncio.CancelledError, GeneratorExit:
            raise
        # The error is raised again in the caller that waits for the result.
        except BaseException as error:
            config.error = error
            logger.warning(
                "Run %s was interrupted: %s", log.id, redaction.redact_secrets(str(error))
            )
        finally:
            del self._tasks[log.id]
            self.journal.notify(log.id, log.state.seq)

    def has_active_task(self, run_id: str) -> bool:
        return run_id in self._tasks

    async def is_locked(self, run_id: str) -> bool:
        return await self.journal.is_locked(run_id)

    async def has_live_driver(self, run_id: str) -> bool:
        """Return True if this process has a task for `run_id`, or any process holds its lock."""
        return self.has_active_task(run_id) or await self.is_locked(run_id)

    async def get_run_info(self, run_id: str) -> RunInfo:
        if not (info := await self.journal.get_run_info(run_id)):
            raise UnknownRunError(run_id)
        return await self.resolve_status(info)

    async def resolve_status(self, info: RunInfo) -> RunInfo:
        """Return `info`, with status `interrupted` if it is `running` but has no live driver."""
        if info.status != "running" or await self.has_live_driver(info.id):
            return info
        # The driver may have finished normally between the read of `info` and the lock check.
        latest_info = await self.journal.get_run_info(info.id) or info
        if latest_info == info:
            return replace(info, status="interrupted")
        return await self.resolve_status(latest_info)

    async def wait_until_idle(self, run_id: str) -> None:
        """Wait until this process has no task for `run_id`."""
        while task := self._tasks.get(run_id):
            await asyncio.wait([task])

    async def interrupt_run(self, run_id: str) -> None:
        """Cancel the run's task without journaling anything, as in a crash."""
        if task := self._tasks.get(run_id):
            task.cancel()
            await asyncio.wait([task])

    async def close_run(self, run_id: str) -> None:
        """Close the resources that the run's tools retain across turns."""
        if registry := self.resource_registries.pop(run_id, None):
            await registry.close()

    async def _evict_idle_resources(self, latest_run_id: str) -> None:
        """Close the resources of the least recently used idle runs above MAX_OPEN_CONVERSATIONS.

        A server rarely closes its runs, so their resources would otherwise grow without bound.
        """
        if latest_run_id in self.resource_registries:
            self.resource_registries[latest_run_id] = self.resource_registries.pop(latest_run_id)
        if len(self.resource_registries) > MAX_OPEN_CONVERSATIONS:
            idle_ids = [
                run_id for run_id in self.resource_registries if not self.has_active_task(run_id)
            ]
            for run_id in idle_ids[: len(self.resource_registries) - MAX_OPEN_CONVERSATIONS]:
                await self.close_run(run_id)

    async def stop_serving(self) -> None:
        tasks, self.serving_tasks = self.serving_tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self, wait: bool) -> None:
        try:
            await self.stop_serving()
            while wait and self._tasks:
                await asyncio.wait(list(self._tasks.values()))
        finally:
            await asyncio.gather(*map(self.interrupt_run, list(self._tasks)))
            await asyncio.gather(*map(self.close_run, list(self.resource_registries)))
            while self.suspended_functions:
                self.suspended_functions.popitem()[1].replay.close()
            await self.journal.close()


def _validate_same_kind(state: RunState, is_workflow: bool) -> None:
    if state.started.is_workflow != is_workflow:
        kind = "workflow" if state.started.is_workflow else "agent"
        raise UsageError(
            f"Run {state.id} belongs to the {kind} '{state.started.agent}'. Use that {kind}, or "
            "a new id."
        )


def validate_same_start(state: RunState, start_event: e.Event) -> None:
    assert isinstance(start_event, e.RunStarted)
    validate_same_metadata(state.id, state.started.metadata, start_event.metadata)
    stored = state.started
    _validate_same_kind(state, start_event.is_workflow)
    # A secret in the stored prompt may have been registered since.
    is_same_prompt = codec.sanitize_value(stored.prompt) == codec.sanitize_value(start_event.prompt)
    if stored.agent != codec.sanitize_value(start_event.agent):
        difference = f"belongs to agent '{stored.agent}'"
    elif stored.is_workflow and not is_same_prompt:
        raise UsageError(
            f"Run {state.id} exists and began with another input "
            f"({truncate_to_line(stored.prompt, 60)}). Use a new id, or resume that run."
        )
    elif not (is_same_prompt and list(stored.images) == list(start_event.images)):
        difference = f"began with another prompt ('{truncate_to_line(stored.prompt, 60)}')"
    elif start_event.history and not _has_same_history(stored, start_event):
        difference = "began with another history"
    else:
        return
    raise UsageError(
        f"Run {state.id} exists and {difference}. Use a new id, or continue that run with `send`."
    )


def _has_same_history(stored: e.RunStarted, start_event: e.RunStarted) -> bool:
    return codec.round_trip_event(stored).history == codec.round_trip_event(start_event).history
