"""The engine of a worker, which drives the runs that Temporal assigns, and their sub-agents."""

import asyncio
from contextlib import suppress

from outlast.core.errors import JournalError, OutlastError
from outlast.journal.postgres.journal import PostgresJournal
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.serving import has_running_call
from outlast.runtime.timers import wake_if_due

_DRAIN_POLL_SECONDS = 0.02


class WorkerEngine(Engine):
    journal: PostgresJournal
    locks_new_runs = False  # so that a sub-agent's first owner also has a fencing token

    def __init__(self, journal: PostgresJournal) -> None:
        super().__init__(journal)
        self._activations: dict[str, asyncio.Task[bool | float]] = {}
        self._run_trees: dict[str, set[str]] = {}
        """For each root run, the ids of the runs in its tree that the activation has driven."""

    async def try_acquire_lock(self, run_id: str) -> bool:
        # A responsive lock holder is followed, not fenced: Temporal also retries after its own
        # outages, and fencing a healthy worker would put its calls in doubt.
        return await self.journal.take_over_stale_lock(run_id)

    async def dispatch_run(
        self, log: RunLog, config: RunConfig, has_lock: bool = False, is_new: bool = False
    ) -> None:
        self._run_trees.setdefault(config.root_id or log.id, set()).add(log.id)
        await super().dispatch_run(log, config, has_lock, is_new)

    async def serve_run(self, run_id: str, config: RunConfig) -> bool | float:
        """Drive the run until it is idle, and return its `wake_at` or else True.

        Return False if this worker stops first.
        A retry on the same worker first waits for the attempt that Temporal has abandoned.
        """
        while activation := self._activations.get(run_id):
            await asyncio.wait([activation])
        if self.is_draining:
            return False
        activation = self._activations[run_id] = asyncio.create_task(
            self._run_activation(run_id, config)
        )
        return await asyncio.shield(activation)

    async def _run_activation(self, run_id: str, config: RunConfig) -> bool | float:
        try:
            if not (log := await self.find_log(run_id)):
                return True
            await log.catch_up()
            if log.info.agent != config.agent.name:  # the id was reused for another run
                return True
            if not self.is_draining:
                await wake_if_due(self, log, config)
                await self.dispatch_run(log, config)
                await self.wait_until_idle(run_id)
            if log.state.is_active and config.error:
                # Unwrapped, a tool's KeyboardInterrupt would end this worker's other runs.
                is_exception = isinstance(config.error, Exception)
                raise config.error if is_exception else OutlastError(repr(config.error))
            return log.info.wake_at or not log.state.is_active
        finally:
            # The next activation may be on another machine, so no resources are retained here.
            await asyncio.gather(*map(self.close_run, self._run_trees.pop(run_id, ())))
            del self._activations[run_id]

    async def cancel_run(self, run_id: str) -> None:
        if log := await self.find_log(run_id):
            await control.cancel_run(self, log)

    async def drain(self, timeout_seconds: float) -> None:
        """Release each run once none of its tools is running, or after `timeout_seconds`."""
        self.is_draining = True

        async def release_run(run_id: str) -> None:
            with suppress(TimeoutError, JournalError):
                async with asyncio.timeout(timeout_seconds):
                    while await has_running_call(self, self._run_trees.get(run_id, ())):
                        await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self.interrupt_run(run_id)

        await asyncio.gather(*map(release_run, list(self._activations)))
