"""The engine of a Temporal client, which writes to the journal while workers drive the runs."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from outlast.core import events as e
from outlast.core.agent import ModelChoice
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import OutlastError, UsageError
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.runtime.engine import Engine
from outlast.runtime.model_registry import requires_instance
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.temporal.client import WORKFLOW_TASK_TIMEOUT_SECONDS, Cluster

logger = logging.getLogger(__name__)

NO_WORKER_TIMEOUT_SECONDS = 30.0
"""How long `result` waits for a run that has no worker."""


def _would_lose_deps(config: RunConfig) -> bool:
    """Return True if a worker cannot obtain `config.deps` by loading `file.py:name` itself."""
    return config.deps is not None and not config.agent.variable


class ClientEngine(Engine):
    """Its tasks only wait for runs to become idle, so `close` does not wait for them."""

    locks_new_runs = False
    drives_runs = False

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.journal)
        self.cluster = cluster
        self._idle_events: dict[str, asyncio.Event] = {}
        self._worker_errors: dict[str, tuple[float, str]] = {}
        """For each run without a worker: the monotonic time of detection, and the message."""
        self._worker_queries: dict[str, tuple[float, asyncio.Task[str]]] = {}
        cluster.journal.on_idle = self._handle_idle_notification

    async def start_run(self, log: RunLog, config: RunConfig, events: Sequence[e.Event]) -> None:
        if _would_lose_deps(config):
            raise UsageError(
                "deps stay in their process and cannot be sent to workers. Give the agent a "
                "deps_factory, and pass metadata= instead of deps=."
            )
        await super().start_run(log, config, events)

    def create_override(
        self, config: RunConfig | None, model: ModelChoice | None
    ) -> e.Overridden | None:
        override = super().create_override(config, model)
        if override and override.source in ("caller", "server"):
            raise UsageError(
                "model= is a subclass or has its own credentials, and cannot reach a worker. "
                "Make it the model of the worker's agent, or name its key with api_key_env=."
            )
        return override

    def validate_config(
        self, config: RunConfig, state: RunState, has_new_models: bool = False
    ) -> None:
        """Validate `config` without the models, which only the worker can supply and validate."""
        super().validate_config(config, state, has_new_models=True)

    async def dispatch_run(
        self, log: RunLog, config: RunConfig, has_lock: bool = False, is_new: bool = False
    ) -> None:
        await self.wake_run(log, config)

    async def wake_run(self, log: RunLog, config: RunConfig | None) -> None:
        """Signal the run's workflow. The signal has no payload: the input is in the journal."""
        if config and _would_lose_deps(config):
            logger.warning("Run %s gets its worker's deps: the caller's can't be sent.", log.id)
        root = log
        while parent := root.state.started.parent:
            root = await self.load_log(parent)
        if root.state.status == "running" and not await self._will_continue(root.id):
            # The script that drove the run has exited. Queue the run for workers, unless it has
            # advanced since.
            seq = root.state.seq
            await root.commit(lambda state: [e.RunQueued()] if state.seq == seq else [])
        if root.state.is_active:
            await self.cluster.start_workflow(root.info)
        if log.state.is_active:
            self._follow_run(log.id)

    async def cancel_timer(self, info: RunInfo) -> None:
        await self.cluster.wake_open_workflow(info)

    async def has_live_driver(self, run_id: str) -> bool:
        if self.has_active_task(run_id):
            return True
        will_continue = await self._will_continue(run_id)
        if will_continue:
            self._follow_run(run_id)
        return will_continue

    async def _will_continue(self, run_id: str) -> bool:
        run = await self.journal.get_run_info(run_id)
        if not run or run.status not in ("queued", "running"):
            return False
        if run.status == "running" and await self.is_locked(run_id):
            return True
        if run.parent:
            return await self._will_continue(run.parent)
        return await self.cluster.is_assigned_to_workers(run)

    def _follow_run(self, run_id: str) -> None:
        if run_id not in self._tasks:
            task = self._tasks[run_id] = asyncio.create_task(
                self._poll_until_idle(self.get_log(run_id))
            )
            task.add_done_callback(lambda _: self._untrack_run(run_id))

    def _untrack_run(self, run_id: str) -> None:
        for mapping in (self._tasks, self._idle_events, self._worker_errors):
            mapping.pop(run_id, None)
        self.journal.notify(run_id, self.get_log(run_id).state.seq)

    def _handle_idle_notification(self, run_id: str | None) -> None:
        run_ids = (
            self._idle_events.keys() if run_id is None else self._idle_events.keys() & {run_id}
        )
        for idle_id in run_ids:
            self._idle_events[idle_id].set()

    async def _poll_until_idle(self, log: RunLog) -> None:
        idle_event = self._idle_events.setdefault(log.id, asyncio.Event())
        delay_seconds = 1.0
        # A caller that waits for the run gets the same error from its own next read.
        with suppress(OutlastError):
            while await self._will_continue(log.id):
                try:
                    await asyncio.wait_for(idle_event.wait(), delay_seconds)
                except TimeoutError:
                    delay_seconds = min(delay_seconds * 2, WORKFLOW_TASK_TIMEOUT_SECONDS)
                    await self._check_worker_availability(log)
                idle_event.clear()

    async def _check_worker_availability(self, log: RunLog) -> None:
        run_info = await self.journal.get_run_info(log.id)
        error_message = ""
        if run_info and not run_info.parent:
            error_message = await self._get_worker_error(run_info.agent)
        if run_info and not error_message and await self._may_be_rejected(log):
            error_message = await self.cluster.get_usage_error(run_info)
        if not error_message or await self.is_locked(log.id):
            self._worker_errors.pop(log.id, None)
        elif log.id not in self._worker_errors:
            self._worker_errors[log.id] = time.monotonic(), error_message
            logger.warning("Run %s is waiting for a worker. %s", log.id, error_message)
            await log.catch_up()
            log.emit(e.Notice(error_message))

    async def _may_be_rejected(self, log: RunLog) -> bool:
        """Return True if the run has no driver, and needs something that a worker may lack."""
        if await self.is_locked(log.id):
            return False
        await log.catch_up()
        state = log.state
        if not isinstance(state, ConversationState):
            return state.started.origin.has_deps
        models = state.new_models or (state.setup.models if state.setup else [])
        return state.started.origin.has_deps or requires_instance(models)

    async def _get_worker_error(self, agent: str) -> str:
        """Return an error message if `agent` has no worker, or "". Cached for one second."""
        queried_at, query = self._worker_queries.get(agent, (0.0, None))
        if not query or (query.done() and time.monotonic() - queried_at > 1):
            query = asyncio.create_task(self._query_workers(agent))
            self._worker_queries[agent] = time.monotonic(), query
        return await asyncio.shield(query)

    async def _query_workers(self, agent: str) -> str:
        if await self.cluster.may_have_worker(agent):
            return ""
        return (
            f"No worker serves agent '{agent}' on this journal. Start one with: "
            f"outlast worker --agent FILE.py:NAME --temporal {self.cluster.address}"
        )

    async def wait_until_idle(self, run_id: str) -> None:
        """Wait until the run is idle. Raise OutlastError if it has no worker for too long."""
        started_at = time.monotonic()
        await self.has_live_driver(run_id)
        while task := self._tasks.get(run_id):
            await asyncio.wait([task], timeout=1)
            detected_at, error_message = self._worker_errors.get(run_id, (0.0, ""))
            if (
                error_message
                and time.monotonic() - max(detected_at, started_at) > NO_WORKER_TIMEOUT_SECONDS
            ):
                raise OutlastError(f"Run {run_id} stays queued for a worker. {error_message}")

    async def close(self, wait: bool) -> None:
        for _, query in self._worker_queries.values():
            query.cancel()
        await super().close(wait=False)
