"""Starting tool calls: each start is journaled before its tool executes."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.events import Event, ToolFinished, ToolStarted
from outlast.core.middleware import select_middleware
from outlast.runtime.executors.guardrail import GuardrailExecutor
from outlast.runtime.executors.subagent import get_child_run_id
from outlast.runtime.executors.tool import ToolExecutor
from outlast.runtime.run_session import RunSession
lazy from outlast.runtime.executors.tool_middleware import ToolMiddlewareChain

_OWNERSHIP_RECHECK_SECONDS = 1.0


class CallDispatcher(Protocol):
    async def start_calls(
        self, calls: Sequence[ValidatedCall], binding: AgentBinding, *preceding: Event
    ) -> bool:
        """Journal `preceding` and the starts of `calls` in one write, then start their tasks.

        Return False, with nothing written, if the state has changed since `calls` were selected.
        """


class ConcurrentCallDispatcher:
    """Executes each call in a task of the session, keyed by its `call_id`."""

    def __init__(self, session: RunSession, tool_executor: ToolExecutor) -> None:
        self._session = session
        self._tool_executor = tool_executor

    async def start_calls(
        self, calls: Sequence[ValidatedCall], binding: AgentBinding, *preceding: Event
    ) -> bool:
        session = self._session
        decided_at = time.time()
        if not await session.commit_decision([*preceding, *map(_build_start_event, calls)]):
            return False
        # Calls that were selected before their reply was journaled are not the state's objects.
        state_calls = session.log.state.calls
        calls = [
            ValidatedCall(state_calls[item.call.id], item.tool, item.arguments) for item in calls
        ]
        if any(map(_requires_flush, calls)):
            await session.log.journal.flush()
        for validated_call in calls:
            session.start_task(
                validated_call.call.id,
                partial(self._execute_call, validated_call, binding, decided_at),
            )
        return True

    async def _execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding, decided_at: float
    ) -> Sequence[Event]:
        # The process may have been suspended since the decision, and fenced in the meantime.
        if time.time() - decided_at > _OWNERSHIP_RECHECK_SECONDS:
            await self._session.log.catch_up()
            self._session.verify_ownership(self._session.log.state)
        events = await self._tool_executor.execute_call(validated_call, binding)
        match events:
            case [ToolFinished(outcome="ok") as finished]:
                is_final = binding.tools.get(validated_call.call.name, validated_call.tool).final
                if is_final != finished.is_final:
                    return [replace(finished, is_final=is_final)]
        return events


class MiddlewareToolExecutor:
    """Passes the calls of an agent that has tool middleware through it."""

    def __init__(
        self, session: RunSession, executor: ToolExecutor, guardrail_executor: GuardrailExecutor
    ) -> None:
        self._session = session
        self._executor = executor
        self._guardrail_executor = guardrail_executor

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[Event]:
        call = validated_call.call
        middleware = binding.agent.middleware
        # The middleware that suspended the call may have been removed since.
        is_suspended = call.saved_results or call.rewrite
        if not (is_suspended or (middleware and select_middleware(middleware, "wrap_tool_call"))):
            return await self._executor.execute_call(validated_call, binding)
        chain = ToolMiddlewareChain(
            self._session, self._executor, self._guardrail_executor, validated_call, binding
        )
        return await chain.execute_call()


def _build_start_event(validated_call: ValidatedCall) -> ToolStarted:
    call = validated_call.call
    return ToolStarted(
        call.id, call.tool_call.name, call.attempts + 1, get_child_run_id(validated_call)
    )


def _requires_flush(validated_call: ValidatedCall) -> bool:
    """Return True if the start of the call must survive a power loss.

    A start without a result is the only evidence that a tool may have run. A tool that may run
    twice needs no such evidence, unless it can read its `call_id`, which must then stay the same.
    """
    return validated_call.tool.on_crash != "retry" or bool(
        validated_call.tool.signature.context_parameter
    )
