"""The Temporal worker, which receives runs and drives them on the caller's event loop.

The Temporal SDK has its own loop and thread. Otherwise an async tool that blocks would stop the
heartbeats, and every run on this worker would be reassigned during a call.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from typing import Any

from temporalio import activity
from temporalio import worker as sdk
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from outlast.core.errors import OutlastError, OwnershipLostError, UnknownRunError
from outlast.core.events import Event
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.recovery import TemporalRecovery
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.schedules.schedule import Schedule
from outlast.runtime.schedules.scheduler import Scheduler
from outlast.runtime.serving import Targets
from outlast.runtime.temporal import heartbeat
from outlast.runtime.temporal.client import WORKFLOW_TASK_TIMEOUT_SECONDS, Cluster
from outlast.runtime.temporal.schedules import get_schedule_id, publish_schedule
from outlast.runtime.temporal.worker_engine import WorkerEngine
from outlast.runtime.temporal.workflow import (
    CANCEL_ACTIVITY_NAME,
    DRIVE_ACTIVITY_NAME,
    TICK_ACTIVITY_NAME,
    RunWorkflow,
    TickWorkflow,
)
from outlast.system import clock, redaction
from outlast.system.error_formatting import format_error
from outlast.system.threads import run_in_thread

BLOCKED_LOOP_TIMEOUT_SECONDS = 60.0
RECOVERY_INTERVAL_SECONDS = 2.0

_SCANNED_RUNS_PER_SECOND = 500
_POLL_SHUTDOWN_SECONDS = 0.05
_LIVENESS_INTERVAL_SECONDS = 1
_ERROR_RETRY_DELAY = timedelta(seconds=10)
# Each open poll of a suspended worker holds one task until that task times out, so the number of
# pollers is kept small.
_POLLER_BEHAVIOR = sdk.PollerBehaviorSimpleMaximum(2)


class Worker:
    def __init__(self, cluster: Cluster, targets: Targets, concurrency: int, grace: float) -> None:
        interval_seconds = heartbeat.read_interval_setting()
        RunWorkflow.heartbeat_timeout = heartbeat.calculate_timeout(interval_seconds)
        self._cluster = cluster
        self._targets = targets
        self._concurrency = concurrency
        self._grace_seconds = grace
        self._engine = WorkerEngine(cluster.journal)
        self._scheduler = Scheduler(self._engine, targets, "", self._create_scheduled_run)
        self._loop = asyncio.get_running_loop()
        self._loop_alive_at = time.monotonic()
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """Stop accepting runs, and release each run as soon as none of its tools is running."""
        self._engine.is_draining = True
        self._stopping.set()

    async def run(self) -> None:
        """Serve runs until `stop` is called, then close the journal."""
        redaction.register_configured_secrets()
        # Import eagerly, so that the first run that this worker takes over is not delayed.
        import_module("outlast.models.remote.model")
        background_tasks = [
            asyncio.create_task(self._record_loop_liveness()),
            asyncio.create_task(self._recover_runs()),
        ]
        try:
            await self._publish_schedules()
            await run_in_thread(asyncio.run, self._run_sdk_workers())
        finally:
            self.stop()
            for task in background_tasks:
                task.cancel()
            await self._engine.close(wait=False)

    async def _record_loop_liveness(self) -> None:
        while True:
            self._loop_alive_at = time.monotonic()
            await asyncio.sleep(_LIVENESS_INTERVAL_SECONDS)

    async def _recover_runs(self) -> None:
        recovery = TemporalRecovery(self._engine, self._targets.agents, self._cluster)
        while True:
            run_count = await recovery.scan_runs()
            await asyncio.sleep(RECOVERY_INTERVAL_SECONDS + run_count / _SCANNED_RUNS_PER_SECOND)

    async def _publish_schedules(self) -> None:
        await self._scheduler.register_schedules()
        for schedule in self._targets.schedules.values():
            await publish_schedule(self._cluster, schedule)
            # Temporal has no action for a tick that passed before its schedule existed.
            await self._scheduler.handle_ticks(schedule, clock.get_time())

    async def _create_scheduled_run(
        self, log: RunLog, config: RunConfig, events: Sequence[Event]
    ) -> None:
        await log.create(*events)
        await self._cluster.start_workflow(log.info)

    # The methods below run on the Temporal SDK's event loop.

    def _submit_to_main_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def _run_sdk_workers(self) -> None:
        workers = [
            *map(self._create_run_worker, self._targets.agents.values()),
            *map(self._create_tick_worker, self._targets.schedules.values()),
        ]
        worker_tasks = [asyncio.create_task(worker.run()) for worker in workers]
        shutdown_futures: list[asyncio.Future[Any]] = [
            *worker_tasks,
            self._submit_to_main_loop(self._stopping.wait()),
        ]
        await asyncio.wait(shutdown_futures, return_when=asyncio.FIRST_COMPLETED)
        shutdown_futures += [asyncio.create_task(worker.shutdown()) for worker in workers]
        # Let the open polls close, or one of them would receive a run that this worker releases.
        await asyncio.sleep(_POLL_SHUTDOWN_SECONDS)
        await self._submit_to_main_loop(self._engine.drain(self._grace_seconds))
        # If Temporal is down, it detects the release from the missing heartbeats.
        finished_tasks, _ = await asyncio.wait(worker_tasks, timeout=WORKFLOW_TASK_TIMEOUT_SECONDS)
        for task in finished_tasks:
            if error := task.exception():
                raise OutlastError(
                    f"Temporal rejected this worker: {format_error(error.__cause__ or error)}"
                )

    def _create_run_worker(self, loaded: LoadedAgent) -> sdk.Worker:
        @activity.defn(name=CANCEL_ACTIVITY_NAME)
        async def cancel(run_id: str) -> None:
            await self._submit_to_main_loop(self._engine.cancel_run(run_id))

        task_queue = self._cluster.get_task_queue(loaded.agent.name)
        return self._create_sdk_worker(
            task_queue, RunWorkflow, self._create_activity(loaded), cancel
        )

    def _create_tick_worker(self, schedule: Schedule) -> sdk.Worker:
        @activity.defn(name=TICK_ACTIVITY_NAME)
        async def tick(temporal_time: float) -> None:
            now = max(temporal_time, clock.get_time())
            await self._submit_to_main_loop(self._scheduler.handle_ticks(schedule, now))

        # With its own task queue, a tick reaches only the workers that define the schedule.
        task_queue = get_schedule_id(self._cluster, schedule.name)
        return self._create_sdk_worker(task_queue, TickWorkflow, tick)

    def _create_sdk_worker(
        self, task_queue: str, workflow_class: type, *activities: Callable[..., Any]
    ) -> sdk.Worker:
        return sdk.Worker(
            self._cluster.client,
            task_queue=task_queue,
            build_id=f"outlast-{version('outlast')}",  # the default hashes every loaded module
            workflows=[workflow_class],
            activities=activities,
            max_concurrent_activities=self._concurrency,
            # `_drive_with_heartbeats` paces the heartbeats, so the SDK must not delay them.
            max_heartbeat_throttle_interval=timedelta(seconds=heartbeat.MIN_INTERVAL_SECONDS),
            graceful_shutdown_timeout=timedelta(seconds=self._grace_seconds + 3),
            # A cached workflow's next task would wait for this worker, even if it has crashed.
            max_cached_workflows=0,
            workflow_task_poller_behavior=_POLLER_BEHAVIOR,
            activity_task_poller_behavior=_POLLER_BEHAVIOR,
        )

    def _create_activity(
        self, loaded: LoadedAgent
    ) -> Callable[[str], Coroutine[Any, Any, bool | float]]:
        @activity.defn(name=DRIVE_ACTIVITY_NAME)
        async def drive(run_id: str) -> bool | float:
            info = activity.info()
            fencing_token = (info.scheduled_time.timestamp(), info.attempt)
            try:
                return await self._drive_with_heartbeats(
                    run_id, RunConfig(loaded.agent, loaded.deps, fencing_token=fencing_token)
                )
            except UnknownRunError:
                return True
            except Exception as error:
                # Always retryable: Temporal may still regard a fenced attempt as the current one.
                raise ApplicationError(
                    format_error(error),
                    type=type(error).__name__,
                    next_retry_delay=None
                    if isinstance(error, OwnershipLostError)
                    else _ERROR_RETRY_DELAY,
                    category=ApplicationErrorCategory.BENIGN,  # the engine has logged it
                ) from None

        return drive

    async def _drive_with_heartbeats(self, run_id: str, config: RunConfig) -> bool | float:
        # The worker that scheduled this activity may have another setting.
        timeout = activity.info().heartbeat_timeout or RunWorkflow.heartbeat_timeout
        interval_seconds = heartbeat.calculate_interval(timeout)
        serve_future = self._submit_to_main_loop(self._engine.serve_run(run_id, config))
        try:
            while not (await asyncio.wait([serve_future], timeout=interval_seconds))[0]:
                if time.monotonic() - self._loop_alive_at < BLOCKED_LOOP_TIMEOUT_SECONDS:
                    activity.heartbeat()
            return serve_future.result()
        except asyncio.CancelledError:
            # A shutdown or a timeout also cancels the activity, and neither may end the run. Its
            # driver continues in this process until another driver fences it.
            serve_future.cancel()
            details = activity.cancellation_details()
            if details and details.cancel_requested:
                await self._submit_to_main_loop(self._engine.cancel_run(run_id))
                raise
            raise OwnershipLostError(
                f"Temporal has abandoned this attempt at run {run_id}."
            ) from None
