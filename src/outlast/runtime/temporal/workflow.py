"""The Temporal workflows of a run and of a schedule's tick. The journal has all of their state.

Workers of two versions may replay each other's workflows, so guard a change of its commands with
`workflow.patched`.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

from outlast.runtime.temporal import heartbeat
from outlast.runtime.temporal.client import WAKE_SIGNAL_NAME, WORKFLOW_NAME

DRIVE_ACTIVITY_NAME = "drive"
CANCEL_ACTIVITY_NAME = "cancel"
TICK_ACTIVITY_NAME = "tick"
TICK_WORKFLOW_NAME = "OutlastTick"

_RETRY_POLICY = RetryPolicy(timedelta(seconds=0.1), backoff_coefficient=1, maximum_attempts=20)
_SHORT_ACTIVITY_TIMEOUT = timedelta(seconds=10)
_SHORT_RETRY_POLICY = RetryPolicy(maximum_interval=timedelta(seconds=10))
_MIN_TIMER_SECONDS = 0.1  # a worker whose clock is behind finds the run not yet due


# The sandbox would import Outlast again for each run, and asyncpg crashes when imported twice.
@workflow.defn(name=WORKFLOW_NAME, sandboxed=False)
class RunWorkflow:
    """It has only the run's id, and ends when the run is idle with no timer."""

    heartbeat_timeout = heartbeat.calculate_timeout(heartbeat.DEFAULT_INTERVAL_SECONDS)
    """Set by this process's worker. Replay does not compare it, so workers may differ."""
    is_wake_pending = True

    @workflow.signal(name=WAKE_SIGNAL_NAME)
    def wake(self) -> None:
        self.is_wake_pending = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        while self.is_wake_pending:
            # Clear the flag first: a signal that arrives as the activity ends must start another
            # activity.
            self.is_wake_pending = False
            outcome = await self._execute_drive_activity(run_id)
            if not isinstance(outcome, bool):
                await self._wait_for_timer(run_id, outcome)
            self.is_wake_pending |= outcome is not True
            if self.is_wake_pending and workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(run_id)

    async def _wait_for_timer(self, run_id: str, wake_at: float) -> None:
        delay_seconds = max(wake_at - workflow.time(), _MIN_TIMER_SECONDS)
        try:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self.is_wake_pending, timeout=delay_seconds)
        except asyncio.CancelledError:
            await _execute_short_activity(CANCEL_ACTIVITY_NAME, run_id)
            raise

    async def _execute_drive_activity(self, run_id: str) -> bool | float:
        """Return the run's `wake_at`, or else True if it is idle and False if it needs a retry."""
        try:
            outcome: bool | float = await workflow.execute_activity(
                DRIVE_ACTIVITY_NAME,
                run_id,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=self.heartbeat_timeout,
                retry_policy=_RETRY_POLICY,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
        except ActivityError as error:
            if is_cancelled_exception(error):
                raise
            # A new activity has a newer fencing token, even if a clock was once ahead.
            return False
        return outcome


@workflow.defn(name=TICK_WORKFLOW_NAME, sandboxed=False)
class TickWorkflow:
    @workflow.run
    async def run(self) -> None:
        # The activity gets Temporal's time, since the worker's clock may be behind it.
        await _execute_short_activity(TICK_ACTIVITY_NAME, workflow.time())


async def _execute_short_activity(name: str, argument: object) -> None:
    await workflow.execute_activity(
        name,
        argument,
        start_to_close_timeout=_SHORT_ACTIVITY_TIMEOUT,
        retry_policy=_SHORT_RETRY_POLICY,
    )
