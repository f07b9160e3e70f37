"""Passing one attempt at a tool call through an agent's middleware."""

import dataclasses
from collections.abc import Sequence
from typing import Any, override

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, EvaluateApproval, RunGuardrail, ValidatedCall
from outlast.core.builtin_tools import Handoff, Question, SubAgent
from outlast.core.call_state import CallState
from outlast.core.messages import ToolCall
from outlast.core.middleware import select_middleware
from outlast.core.text import truncate_middle
from outlast.core.tool import ToolResult
from outlast.core.tool_calls import UNKNOWN_OUTCOME_MESSAGE, build_tool_finished, select_call_action
from outlast.journal import codec
from outlast.runtime.deadlines import add_deadlines
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.guardrail import GuardrailExecutor
from outlast.runtime.executors.middleware_chain import (
    MiddlewareChain,
    MiddlewareError,
    require_type,
)
from outlast.runtime.executors.tool import (
    MAX_OUTPUT_LENGTH,
    ToolExecutor,
    delay_retry,
    prepare_files,
)
from outlast.runtime.run_session import RunSession


class _CallMustWait(BaseException):
    """Unwinds the middleware, past its `except Exception`, when the call cannot finish yet."""

    def __init__(self, *events: e.Event) -> None:
        self.events = events


class ToolMiddlewareChain(MiddlewareChain[ToolCall, ToolResult]):
    method = "wrap_tool_call"

    def __init__(
        self,
        session: RunSession,
        tool_executor: ToolExecutor,
        guardrail_executor: GuardrailExecutor,
        validated_call: ValidatedCall,
        binding: AgentBinding,
    ) -> None:
        call = self._call = validated_call.call
        middleware = select_middleware(binding.agent.middleware, self.method)
        super().__init__(middleware, create_context(session, call.id))
        self._session = session
        self._tool_executor = tool_executor
        self._guardrail_executor = guardrail_executor
        self._tool = validated_call.tool
        self._binding = binding
        self._approved_rewrite = call.rewrite if call.is_rewrite_approved else None
        self._checked_keys = {_get_call_key(call.current_call)}
        """The calls that have passed the guardrails and have any approval that they need."""
        self._results = dict(enumerate(call.saved_results))
        """The results of the tool's executions, by their 0-based number."""
        self._execution_count = 0

    async def execute_call(self) -> Sequence[e.Event]:
        call = self._call
        wait_events: Sequence[e.Event] | None = None
        try:
            try:
                result = await self.call_chain(_copy_call(call.current_call))
            except* _CallMustWait as group:
                wait_events = _find_first_wait(group).events
        except Exception as error:
            if self._results or isinstance(error, MiddlewareError):
                await self._session.append(self._build_suspension())
            raise
        if wait_events is not None:
            is_child_waiting = call.child and not any(map(self._is_own_request, wait_events))
            return wait_events if is_child_waiting else [*wait_events, self._build_suspension()]
        has_tool_failed = any(item.outcome == "error" for item in self._results.values())
        if result.outcome == "error" and has_tool_failed and call.failures < self._tool.retries:
            failure = e.AttemptFailed(call.id, call.name, result.text.removeprefix("Error: "))
            return await delay_retry(self._session, call, failure)
        is_prepared = any(item.images is result.images for item in self._results.values())
        if result.files or (result.images and not is_prepared):
            result = await prepare_files(result)
        return [self._build_result_event(result)]

    def _is_own_request(self, event: e.Event) -> bool:
        return isinstance(event, e.ApprovalRequested) and any(
            pending.call_id == self._call.id for pending in event.pending
        )

    def _build_suspension(self) -> e.CallSuspended:
        return e.CallSuspended(self._call.id, list(self._results.values()))

    def _build_result_event(self, result: ToolResult) -> e.ToolFinished:
        call = self._call
        executions = self._results.values()
        return e.ToolFinished(
            call.id,
            call.tool_call.name,
            truncate_middle(result.text, MAX_OUTPUT_LENGTH),
            result.outcome,
            result.images,
            result.details,
            # Every execution of a sub-agent's call reports the same child run.
            next((item.usage for item in reversed(executions) if item.usage), None),
            is_text=any(item.is_text for item in executions),
            redacted=any(item.redacted for item in executions),
        )

    @override
    def validate_input(self, value: Any) -> ToolCall:
        call = require_type(value, ToolCall, "the argument of call_next")
        require_type(call.arguments, dict, "ToolCall.arguments")
        require_type(call.name, str, "ToolCall.name")
        return _copy_call(replace(call, call_id=self._call.id))

    @override
    def validate_output(self, value: Any) -> ToolResult:
        result = require_type(value, ToolResult, "the return value")
        codec.round_trip_event(self._build_result_event(result))
        return result

    @override
    async def call_executor(self, value: ToolCall) -> ToolResult:
        is_saved = self._execution_count < len(self._call.saved_results)
        if is_saved:
            self._execution_count += 1
            event = self._call.saved_results[self._execution_count - 1]
        else:
            action = await self._check_call(self._apply_approval(value))
            event = (
                await self._execute_tool(action) if isinstance(action, ValidatedCall) else action
            )
        return ToolResult(event.output, event.images, event.details, outcome=event.outcome)

    def _apply_approval(self, tool_call: ToolCall) -> ToolCall:
        """Return the rewrite that a user has approved since the last attempt, or `tool_call`.

        The user may have edited it, and the middleware need not produce the same call twice.
        """
        approved, self._approved_rewrite = self._approved_rewrite, None
        if approved is None:
            return tool_call
        self._checked_keys.add(_get_call_key(approved))
        # The journal's copy of an equal call lacks its secrets.
        return tool_call if _get_call_key(tool_call) == _get_call_key(approved) else approved

    async def _check_call(self, tool_call: ToolCall) -> ValidatedCall | e.ToolFinished:
        """Journal a rewrite, and subject it to the checks that a call of the model must pass."""
        call = self._call
        session = self._session
        binding = self._binding
        key = _get_call_key(tool_call)
        if key != _get_call_key(call.rewrite or call.current_call):
            await session.append(e.CallRewritten(call.id, tool_call.name, tool_call.arguments))
            await session.log.journal.flush()
        tool = binding.tools.get(tool_call.name)
        is_builtin = isinstance(tool, Handoff | Question | SubAgent) or call.child
        if is_builtin and tool_call.name != call.tool_call.name:
            message = f"Error: a middleware cannot turn this into a call of {tool_call.name}."
            return build_tool_finished(call, message, "invalid")
        # A call with an earlier attempt is only validated.
        candidate = CallState(tool_call, True, attempts=int(key in self._checked_keys))
        binding.approval_required.pop(call.id, None)
        while True:
            match action := select_call_action(session.log.state, binding, candidate):
                case RunGuardrail():
                    await self._run_guardrail(action, candidate)
                case EvaluateApproval(validated_call):
                    await self._guardrail_executor.evaluate_approval(
                        validated_call, binding, self._context
                    )
                case ValidatedCall() | e.ToolFinished():
                    return action
                case _:
                    raise _CallMustWait(*add_deadlines([action], session.log.state, binding))

    async def _run_guardrail(self, check: RunGuardrail, candidate: CallState) -> None:
        context = create_context(self._session, candidate.id)
        match await self._guardrail_executor.run_guardrail(check, context):
            case [e.Checked(action="pass" | "revise") as verdict]:
                candidate.checked_guardrails |= {verdict.guardrail}
                candidate.rejection_reason = verdict.reason if verdict.action == "revise" else None
            case events:
                raise _CallMustWait(*events)

    async def _execute_tool(self, action: ValidatedCall) -> e.ToolFinished:
        index = self._execution_count
        self._execution_count += 1
        if action.tool.on_crash != "retry":
            # This remains if the middleware cancels `call_next`, as after a timeout of its own.
            self._results[index] = build_tool_finished(
                self._call, UNKNOWN_OUTCOME_MESSAGE, "unknown"
            )
        # With no retries left, the executor returns an error, which the middleware then sees.
        call = dataclasses.replace(self._call, failures=action.tool.retries)
        validated_call = ValidatedCall(call, action.tool, action.arguments, self.allows_streaming)
        match await self._tool_executor.execute_call(validated_call, self._binding):
            case [e.ToolFinished() as event]:
                self._results[index] = event
                return event
            case events:
                self._results.pop(index, None)
                raise _CallMustWait(*events)


def _find_first_wait(error: BaseException) -> _CallMustWait:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    assert isinstance(error, _CallMustWait)
    return error


def _copy_call(call: ToolCall) -> ToolCall:
    """Return a copy whose arguments are JSON values that share nothing with the original's."""
    return replace(call, arguments=msgspec.json.decode(msgspec.json.encode(call.arguments)))


def _get_call_key(call: ToolCall) -> bytes:
    return msgspec.json.encode(codec.sanitize_value([call.name, call.arguments]), order="sorted")
