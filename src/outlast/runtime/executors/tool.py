"""Executing one attempt at a tool call."""

import asyncio
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.builtin_tools import ReadResult, SubAgent
from outlast.core.call_state import CallState
from outlast.core.chat_messages import get_imported_result
from outlast.core.events import AttemptFailed, Event, RunStarted, ToolFinished
from outlast.core.files import quote_pdf_texts
from outlast.core.history import READ_RESULT, get_max_result_length
from outlast.core.text import PLACEHOLDER, truncate_middle
from outlast.core.tool import Context, Tool, ToolResult, coerce_to_tool_result
from outlast.core.tool_calls import build_tool_finished
from outlast.journal import codec
from outlast.models.files import prepare_result_files
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.subagent import ChildDriver, SubAgentExecutor, drive_child_run
from outlast.runtime.executors.user_errors import USER_CODE_ERRORS, reraise_if_cancelled
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import RunSession
from outlast.system import threads
from outlast.system.error_formatting import format_error
lazy from outlast.runtime.executors.suspendable_tool import execute_with_children
lazy from outlast.runtime.programs.values import encode_result

MAX_OUTPUT_LENGTH = 100_000_000
_FIRST_RETRY_DELAY_SECONDS = 0.05
_MAX_RETRY_DELAY_SECONDS = 5.0
_CONTINUATION_NOTE_LENGTH = 150


class ToolExecutor(Protocol):
    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[Event]:
        """Execute a call whose start is journaled, and return the events left to append."""


class ToolRouter:
    """Selects an executor by the class of the tool."""

    def __init__(self, routes: Mapping[type[Tool], ToolExecutor], default: ToolExecutor) -> None:
        self._routes = routes
        self._default = default

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[Event]:
        for tool_class, executor in self._routes.items():
            if isinstance(validated_call.tool, tool_class):
                return await executor.execute_call(validated_call, binding)
        return await self._default.execute_call(validated_call, binding)


def route_builtin_tools(session: RunSession, default: ToolExecutor) -> ToolExecutor:
    """Return an executor that handles the built-in tools, and passes all others to `default`."""
    return ToolRouter(
        {SubAgent: SubAgentExecutor(session), ReadResult: StoredResultExecutor(session.log)},
        default,
    )


class FunctionToolExecutor:
    """Calls the user's tool, with exponential backoff after an attempt that will be retried."""

    def __init__(self, session: RunSession, drive_child: ChildDriver = drive_child_run) -> None:
        self._session = session
        self._drive_child = drive_child

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[Event]:
        if validated_call.tool.final:
            validated_call = replace(validated_call, output=binding.agent.output)
        if self._session.log.state.started.is_program:
            validated_call = replace(validated_call, is_from_program=True)
        if validated_call.tool.signature.context_parameter:
            context = create_context(self._session, validated_call.call.id)
            events = await execute_with_children(
                self._session, validated_call, context, self._drive_child
            )
        else:
            events = [await execute_tool(validated_call, None)]
        match events:
            case [AttemptFailed() as failure]:
                return await delay_retry(self._session, validated_call.call, failure)
        return events


async def delay_retry(
    session: RunSession, call: CallState, failure: AttemptFailed
) -> Sequence[Event]:
    """Journal `failure`, and wait until the next attempt is due."""
    delay_seconds = _FIRST_RETRY_DELAY_SECONDS * 2 ** (call.failures + 1)
    # Journal the failure first, so that a crash during the delay leaves no call in doubt.
    await session.append(failure)
    await asyncio.sleep(min(delay_seconds, _MAX_RETRY_DELAY_SECONDS))
    return []


async def execute_tool(
    validated_call: ValidatedCall, context: Context | None, deadline: asyncio.Timeout | None = None
) -> ToolFinished | AttemptFailed:
    """Call the tool once. Return `AttemptFailed` if it raised and has retries left."""
    call = validated_call.call
    tool = validated_call.tool
    arguments = validated_call.arguments
    if name := tool.signature.context_parameter:
        arguments = arguments | {name: context}
    positional, keywords = tool.signature.split_arguments(arguments)
    deadline = deadline or asyncio.timeout(tool.timeout)
    try:
        async with deadline:
            value = await call_tool_function(tool.run, positional, keywords)
        if validated_call.output and not isinstance(value, ToolResult):
            value = validated_call.output.encode_answer(value) or value
        is_text = False
        if validated_call.is_from_program:
            value, is_text = encode_result(value)
        output = coerce_to_tool_result(
            "Done." if value is None and not tool.returns_value else value
        )
        if output.images or output.files:
            output = await prepare_files(output)
        text = truncate_middle(output.text, MAX_OUTPUT_LENGTH)
        finished = ToolFinished(
            call.id, call.tool_call.name, text, output.outcome, output.images, output.details
        )
        if is_text:
            finished = replace(finished, is_text=True)
        if output.details or output.outcome != "ok":
            codec.round_trip_event(finished)  # an output that cannot be encoded is the tool's error
        return finished
    except USER_CODE_ERRORS as error:
        reraise_if_cancelled(error)
        if deadline.expired():
            message = (
                f"Error: the call timed out after {tool.timeout:g} s. It may have had its effect, "
                "and may still be running. Check before you repeat it."
            )
            return build_tool_finished(call, message, "timeout")
        if call.failures < tool.retries:
            return AttemptFailed(call.id, call.tool_call.name, format_error(error))
        # The message is already redacted, so the journal cannot set the flag itself.
        message = f"Error: {format_error(error)}"
        return replace(build_tool_finished(call, message, "error"), redacted=PLACEHOLDER in message)


async def call_tool_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a tool's function, sync or async. A generator's items are returned as a list."""
    value = await threads.call_user_function(function, *args, **kwargs)
    if inspect.isasyncgen(value):
        return [item async for item in value]
    if inspect.isgenerator(value):  # its body has not run yet, and may block
        return await threads.call_user_function(list, value)
    return value


async def prepare_files(result: ToolResult) -> ToolResult:
    prepared, outcome = await prepare_result_files(result)
    return dataclasses.replace(prepared, outcome=result.outcome if outcome == "ok" else outcome)


class StoredResultExecutor:
    """Executes `read_result`: returns a page of an earlier call's output from the journal."""

    def __init__(self, log: RunLog) -> None:
        self._log = log

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[Event]:
        call_id, start = validated_call.tool.run(**validated_call.arguments)
        state = self._log.conversation
        seq = state.result_seqs.get(call_id)
        if seq is None:
            message = "Error: no result has that call_id. Copy it from the note in the result."
            return [build_tool_finished(validated_call.call, message, "error")]
        (event,) = await self._log.journal.read(state.id, seq - 1, limit=1)
        if isinstance(event, RunStarted):
            result = get_imported_result(event.history, call_id)
            event = ToolFinished(call_id, "", result.text, images=result.files)
        assert isinstance(event, ToolFinished) and state.setup
        end = (
            start
            + get_max_result_length(state.setup.window, len(state.calls))
            - _CONTINUATION_NOTE_LENGTH
        )
        # A PDF may exceed the context window, and only its text can be read in pages.
        output = event.output + quote_pdf_texts(event.images)
        text = output[start:end]
        if end < len(output):
            next_call = f'{READ_RESULT}("{call_id}", start={end})'
            text += f"\n[{len(output) - end:,} more characters; {next_call} reads on]"
        text = text or f"The result ends at {len(output):,} characters."
        images = () if start else [file for file in event.images if not file.text]
        return [ToolFinished(validated_call.call.id, READ_RESULT, text, images=images)]
