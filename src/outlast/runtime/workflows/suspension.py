"""The functions of long workflows that are waiting, retained so that a wake need not replay them.

Otherwise a loop that sleeps in each iteration would take quadratic time. A retained function is
only data: it has no task on the process's event loop, and no lock.
"""

import asyncio
from dataclasses import dataclass

from outlast.core.workflow_state import WorkflowState
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import LiveSession
from outlast.runtime.workflows.replay import Replay

MIN_STEP_COUNT = 50
"""A run with fewer steps is replayed at each wake, which takes about a millisecond."""
MAX_SUSPENDED_FUNCTIONS = 100


@dataclass(frozen=True, slots=True)
class SuspendedFunction:
    replay: Replay
    task: asyncio.Task[str]
    log: RunLog
    definition: object
    deps: object
    session_count: int


def release_function(
    session: LiveSession, state: WorkflowState, replay: Replay, task: asyncio.Task[str]
) -> None:
    """Retain the function of a long run that is waiting, and close any other."""
    log, config, retained = session.log, session.config, session.engine.suspended_functions
    replay.scheduler.on_ready = None
    # After a takeover, the run may be waiting with steps that `replay` does not know.
    is_suspended = state.status == "waiting" and session.is_owner
    # A program's interpreter is a process, which ends with the session.
    if not (is_suspended and len(state.steps) >= MIN_STEP_COUNT) or state.started.is_program:
        replay.close()
        return
    retained[log.id] = SuspendedFunction(
        replay, task, log, config.agent, config.active_deps, state.session_count
    )
    if len(retained) > MAX_SUSPENDED_FUNCTIONS:
        retained.pop(next(iter(retained))).replay.close()


def take_function(session: LiveSession, state: WorkflowState) -> SuspendedFunction | None:
    """Return the run's retained function, unless its code, `deps` or steps may have changed."""
    log, config = session.log, session.config
    if not (suspended := session.engine.suspended_functions.pop(log.id, None)):
        return None
    if (
        suspended.log is log
        and suspended.definition is config.agent
        and suspended.deps is config.active_deps
        and suspended.session_count + 1 == state.session_count
    ):
        return suspended
    suspended.replay.close()
    return None
