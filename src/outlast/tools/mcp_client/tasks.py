"""Calls to tools, including those that a server runs only as tasks.

In protocol version 2025-11-25 such a tool is marked in its definition. In later versions the server
rejects the call unless the client declares the tasks extension. The SDK has a client for neither.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import mcp_types as types
from mcp import Client
from mcp.client.extension import ClaimContext, ClientExtension, ResultClaim
from mcp.shared.exceptions import MCPError
from pydantic import AliasChoices, Field

from outlast.core.errors import ToolError
from outlast.core.messages import Json
lazy from outlast.tools.mcp_client.connection import ReconnectingClient

_DEFAULT_POLL_INTERVAL_MS = 1000
_MIN_POLL_INTERVAL_MS = 50
_CANCEL_TIMEOUT_SECONDS = 1.0


class _Task(types.Result):
    """A task in either version. Only the extension has `result` and `error`."""

    task_id: str
    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = Field(
        default=None, validation_alias=AliasChoices("pollIntervalMs", "pollInterval")
    )
    result: types.CallToolResult | None = None
    error: types.ErrorData | None = None


class _CreatedTask(_Task):
    result_type: Literal["task"]


class _LegacyCreatedTask(types.Result):
    task: _Task


class _TaskRequest(types.Request[types.GetTaskRequestParams, str]):
    name_param = "taskId"


class _TaskCreated(Exception):
    """Moves polling out of `send_request`, which after a disconnect could create a second task."""

    def __init__(self, task: _Task) -> None:
        self.task = task


class TasksExtension(ClientExtension):
    identifier = "io.modelcontextprotocol/tasks"

    def claims(self) -> Sequence[ResultClaim[Any]]:
        async def resolve(task: _CreatedTask, context: ClaimContext) -> types.CallToolResult:
            raise _TaskCreated(task)

        return [ResultClaim(result_type="task", model=_CreatedTask, resolve=resolve)]

    def middleware_layers(self) -> Sequence[Any]:
        return [_wrap_tool_call]


async def _wrap_tool_call(message: Any, call_next: Any) -> Any:
    if message.method != "tools/call":
        return await call_next(message)
    if "task" in message.params:  # the SDK rejects any result without `content`, even a task
        return {"content": [], **await call_next(message)}
    if capabilities := message.meta.get(types.CLIENT_CAPABILITIES_META_KEY):
        # First without the extension: where a task is optional, polling only adds latency.
        reduced = {key: value for key, value in capabilities.items() if key != "extensions"}
        try:
            return await call_next(message.with_meta({types.CLIENT_CAPABILITIES_META_KEY: reduced}))
        except MCPError as error:
            if error.code != types.MISSING_REQUIRED_CLIENT_CAPABILITY:
                raise
    return await call_next(message)


def _is_task_only(tool: types.Tool) -> bool:
    return bool(tool.execution and tool.execution.task_support == "required")


def _supports_legacy_tasks(capabilities: types.ServerCapabilities) -> bool:
    tasks = capabilities.tasks
    return bool(tasks and tasks.requests and tasks.requests.tools and tasks.requests.tools.call)


def is_callable(tool: types.Tool, capabilities: types.ServerCapabilities) -> bool:
    """Return False for a task-only tool of a server that accepts no tasks."""
    has_extension = TasksExtension.identifier in (capabilities.extensions or {})
    return not _is_task_only(tool) or has_extension or _supports_legacy_tasks(capabilities)


async def call_tool(
    server_client: ReconnectingClient, tool: types.Tool, arguments: Json, is_repeatable: bool
) -> types.CallToolResult:
    """Return the tool's result, after its task has ended if it has one."""

    async def send(client: Client) -> types.CallToolResult:
        if not (_is_task_only(tool) and _supports_legacy_tasks(client.server_capabilities)):
            return await client.call_tool(tool.name, arguments)
        params = types.CallToolRequestParams(
            name=tool.name, arguments=arguments, task=types.TaskMetadata()
        )
        request = types.CallToolRequest(params=params)
        raise _TaskCreated((await client.session.send_request(request, _LegacyCreatedTask)).task)

    try:
        return await server_client.send_request(send, is_repeatable)
    except _TaskCreated as created:
        task = created.task
    return await _wait_for_task(server_client, task)


async def _wait_for_task(server_client: ReconnectingClient, task: _Task) -> types.CallToolResult:
    """Poll `task` and return its result. Cancelling this cancels the task."""
    is_legacy = not isinstance(task, _CreatedTask)
    params = types.GetTaskRequestParams(task_id=task.task_id)

    async def send[T: types.Result](method: str, result_type: type[T]) -> T:
        request = _TaskRequest(method=method, params=params)
        return await server_client.send_request(
            lambda client: client.session.send_request(request, result_type), is_repeatable=True
        )

    async def cancel_task() -> None:
        with suppress(ToolError, TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT_SECONDS):
                await send("tasks/cancel", types.Result)

    try:
        # The response that creates a task has no result, even if the task has already ended.
        while task.status == "working" or isinstance(task, _CreatedTask):
            if task.status == "working":
                interval_ms = task.poll_interval_ms or _DEFAULT_POLL_INTERVAL_MS
                await asyncio.sleep(max(interval_ms, _MIN_POLL_INTERVAL_MS) / 1000)
            task = await send("tasks/get", _Task)
        if is_legacy:
            return await send("tasks/result", types.CallToolResult)
        if task.result:
            return task.result
        if task.status == "input_required":  # this client offers no elicitation or sampling
            await cancel_task()
        detail = task.error.message if task.error else ""
    except ToolError as error:
        detail = str(error)
    except asyncio.CancelledError:
        await cancel_task()
        raise
    status = f"{task.status} ({task.status_message})" if task.status_message else task.status
    raise ToolError(
        "The task has no result, but may have had its effect. Check before you repeat it. "
        f"Its last status: {status}. {detail}".strip()
    )
