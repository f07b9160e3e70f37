"""`Context.run_agent`: the child runs of one tool call or guardrail."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from outlast.core import events as e
from outlast.core.actions import Budget
from outlast.core.agent import AgentSpec
from outlast.core.errors import RunError, UsageError
from outlast.core.result import Result
from outlast.core.run_state import RunState
from outlast.core.tool_calls import MAX_SUBAGENT_DEPTH
from outlast.journal import codec
from outlast.runtime import control
from outlast.runtime.deadlines import is_due
from outlast.runtime.executors.subagent import (
    ChildDriver,
    build_child_start,
    build_wait_events,
    create_child_config,
)
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import RunSession
from outlast.runtime.validation import validate_message


class ChildRunGroup[T]:
    """Runs the children of one function, and suspends them all while any waits for a user.

    A child's id derives from `owner_key`, its agent and its prompt, and not from the order of the
    calls, so a function that executes again reattaches to its children.
    """

    _task: asyncio.Task[T | BaseException]

    def __init__(
        self, session: RunSession, call_id: str, owner_key: object, drive_child: ChildDriver
    ) -> None:
        self._session = session
        self._call_id = call_id
        self._owner_key = owner_key
        self._drive_child = drive_child
        self._loop = asyncio.get_running_loop()
        self._occurrences: Counter[bytes] = Counter()
        self._running_count = 0
        self._waiting: dict[str, RunLog] = {}
        self._changed = asyncio.Event()
        self._resumed = asyncio.Event()
        self._is_suspended = False
        self._is_closed = False

    def start(self, function: Callable[[], Awaitable[T]]) -> None:
        """Execute the function that owns the children, in a task that can outlive the session."""

        async def capture_error() -> T | BaseException:
            try:
                return await function()
            except KeyboardInterrupt as error:  # raised by a task, it would stop the event loop
                return error

        self._task = asyncio.create_task(capture_error())
        self._task.add_done_callback(lambda task: self._changed.set())

    def get_result(self) -> T:
        result = self._task.result()
        if isinstance(result, BaseException):
            raise result
        return result

    async def supervise(self) -> Sequence[e.Event]:
        """Return () when the function is done, or the events that say what it waits for."""
        try:
            while not self._task.done():
                if self._waiting and not self._running_count:
                    self._is_suspended = True
                    child_ids = list(self._waiting)
                    waiting = await load_waiting_children(self._session, child_ids)
                    if len(waiting) == len(child_ids):
                        return build_wait_events(self._call_id, waiting)
                    self.resume(self._session)  # a decision has arrived since a child became idle
                await self._changed.wait()
                self._changed.clear()
        except asyncio.CancelledError:
            await self.cancel()
            raise
        self._is_closed = True
        return ()

    async def cancel(self) -> None:
        self._is_closed = True
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    def resume(self, session: RunSession) -> None:
        """Continue the children in `session`, which has replaced the one that suspended them."""
        self._session = session
        self._is_suspended = False
        self._waiting.clear()
        self._resumed.set()
        self._resumed = asyncio.Event()

    async def run_agent(self, agent: AgentSpec, prompt: str) -> Result:
        if asyncio.get_running_loop() is not self._loop:  # a sync function's `asyncio.run`
            future = asyncio.run_coroutine_threadsafe(self.run_agent(agent, prompt), self._loop)
            return await asyncio.wrap_future(future)
        self._validate_start(agent, prompt)
        child_id = self._derive_child_id(agent, prompt)
        if self._is_suspended:
            await self._resumed.wait()
        while True:
            self._running_count += 1
            try:
                child = await self._run_child(child_id, agent, prompt)
            finally:
                self._running_count -= 1
                self._changed.set()
            if child.status != "waiting":
                return Result.of(child, child.status, agent)
            self._waiting[child_id] = self._session.engine.get_log(child_id)
            try:
                await self._resumed.wait()
            finally:
                self._waiting.pop(child_id, None)

    def _validate_start(self, agent: object, prompt: str) -> None:
        if not isinstance(agent, AgentSpec):
            raise UsageError(f"run_agent: agent must be an Agent, got {agent!r}.")
        validate_message(prompt, ())
        if self._is_closed:
            raise UsageError("run_agent was called after its tool or guardrail had finished.")
        if self._session.log.state.started.depth >= MAX_SUBAGENT_DEPTH:
            raise UsageError(f"run_agent: child runs nest at most {MAX_SUBAGENT_DEPTH} deep.")

    def _derive_child_id(self, agent: AgentSpec, prompt: str) -> str:
        key = msgspec.json.encode([self._owner_key, codec.sanitize_value([agent.name, prompt])])
        self._occurrences[key] += 1
        return f"sub_{hashlib.sha256(b'%s%d' % (key, self._occurrences[key])).hexdigest()[:20]}"

    async def _run_child(self, child_id: str, agent: AgentSpec, prompt: str) -> RunState:
        session = self._session
        state = session.log.state
        if child_id not in state.children.finished:
            await session.append(e.ChildRunStarted(child_id, self._call_id))
        await asyncio.sleep(0)  # so that children that start together all count in the shares
        config = create_child_config(session, agent, self._get_budget_share())
        start_event = build_child_start(state, agent, prompt)
        child = await self._drive_child(session, self._call_id, child_id, config, start_event)
        # A failed child stays open, since the function may execute again and resume it.
        if child.status == "failed":
            raise RunError(child_id, child.reason) from config.error
        if child.status != "waiting":
            await session.append(build_child_finished(child, self._call_id))
        return child

    def _get_budget_share(self) -> Budget:
        config = self._session.config
        state = self._session.log.state
        agent = config.agent.get_agent_by_name(state.agent)
        other_count = sum(owner != self._call_id for owner in state.open_children.values())
        budget = config.budget.apply_limits(agent.max_tokens, agent.max_cost)
        own_count = self._running_count + len(self._waiting)
        return budget.split_remaining(state.usage, other_count + own_count)


async def load_waiting_children(session: RunSession, child_ids: Sequence[str]) -> list[RunState]:
    """Return the states of the children that cannot continue yet."""
    children = list(map(session.engine.get_log, child_ids))
    for child in children:
        await child.catch_up()
    return [
        child.state for child in children if child.state.current_wait and not is_due(child.state)
    ]


def build_child_finished(child: RunState, call_id: str = "") -> e.ChildRunFinished:
    return e.ChildRunFinished(child.id, child.usage, call_id, redacted=child.has_redactions)


async def cancel_abandoned_child(session: RunSession, child_id: str) -> None:
    """Cancel a child whose tool or guardrail has finished, and add its usage to the run's."""
    child = session.engine.get_log(child_id)
    await control.cancel_run(session.engine, child, parent=session.log.state)
    if session.log.state.children.is_unfinished(child_id):
        await session.commit_decision([build_child_finished(child.state)])
