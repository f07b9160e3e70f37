"""The `mcp` command: serves an agent as one MCP tool, over standard input and output."""

import asyncio
import shlex
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from cyclopts import App

from outlast.cli.options import (
    DEFAULT_ASSISTANT_OPTIONS,
    AgentOption,
    AssistantOptions,
    ModelOption,
)
from outlast.cli.resolution import create_models, resolve_agent
from outlast.core import events as e
from outlast.core.errors import OutlastError, UsageError
from outlast.core.formatting import format_event, format_pending_call
from outlast.core.result import Result
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, coerce_to_tool_result
from outlast.core.tool_signature import SchemaSignature
from outlast.models import Model
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.run import AsyncRun
from outlast.runtime.runtime import AsyncRuntime
from outlast.system import redaction
from outlast.system.extras import require_extra

with require_extra("mcp"):
    import anyio
    import mcp_types as types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

_OWNER = "mcp"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The whole task, or the run's next message."},
        "run_id": {
            "type": "string",
            "description": "An earlier run to go on with. With an empty prompt, gets its answer.",
        },
    },
    "required": ["prompt"],
}

app = App("mcp")
app.command(
    "outlast.cli.commands.mcp_login:log_in", "login", help="Sign in to an MCP server with OAuth."
)
app.command(
    "outlast.cli.commands.mcp_login:log_out", "logout", help="Delete an MCP server's tokens."
)


@app.default
def serve_mcp(
    *,
    agent: AgentOption = None,
    model: ModelOption = None,
    assistant: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
) -> None:
    """Serve an agent as an MCP tool, over standard input and output."""
    models = create_models(model)
    asyncio.run(_serve_stdio(resolve_agent(agent, assistant), models))


async def _serve_stdio(loaded: LoadedAgent, models: list[Model] | None) -> None:
    async with AsyncRuntime(host=_OWNER) as runtime, stdio_server() as (read_stream, write_stream):
        service = _AgentService(runtime, loaded, models)
        server = Server(
            "outlast",
            version=version("outlast"),
            on_list_tools=service.list_tools,
            on_call_tool=service.call_tool,
        )
        await server.run(read_stream, write_stream, server.create_initialization_options())


@dataclass(frozen=True, slots=True)
class _AgentService:
    """The MCP request handlers. Approval is not offered, because the caller is a model."""

    runtime: AsyncRuntime
    loaded: LoadedAgent
    models: list[Model] | None

    async def list_tools(self, *_: object) -> types.ListToolsResult:
        agent = self.loaded.agent
        description = agent.description or f"Give a task to the agent {agent.name}."
        tool = types.Tool(name=agent.tool_name, description=description, input_schema=_PARAMETERS)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        self, request: Any, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            name = self.loaded.agent.tool_name
            if call.name != name:
                raise UsageError(
                    f"There is no tool '{truncate_to_line(call.name)}'. Call '{name}'."
                )
            signature = SchemaSignature(name, _PARAMETERS, self._start_or_continue, Context)
            arguments = signature.convert_arguments(
                {key: value for key, value in (call.arguments or {}).items() if value is not None}
            )
            run, last_seq = await self._start_or_continue(
                arguments["prompt"], arguments.get("run_id")
            )
            result = await self._follow_run(request, run, last_seq)
            texts = _format_result(result)
            is_error = result.status == "failed"
        except (OutlastError, ValueError) as error:
            texts = [redaction.redact_secrets(str(error))]
            is_error = True
        content: list[types.ContentBlock] = [types.TextContent(text=text) for text in texts]
        return types.CallToolResult(content=content, is_error=is_error)

    async def _start_or_continue(self, prompt: str, run_id: str | None) -> tuple[AsyncRun, int]:
        """Start or continue a run. Return it, and the `seq` of its last earlier event."""
        agent = self.loaded.agent
        deps = self.loaded.deps
        if not run_id:
            return await self.runtime.start(agent, prompt, None, deps, model=self.models), 0
        run = await self.runtime.get(run_id, agent, deps)
        state = await run.state()
        if state.started.origin.host != _OWNER:  # the user's other conversations are private
            raise UsageError(f"Run {run.id} was not started over MCP. Leave run_id out.")
        last_seq = state.seq
        if prompt.strip():
            await run.send(prompt)
        elif await run.status in ("interrupted", "queued", "failed"):
            run = await self.runtime.resume(agent, run.id, deps)
        return run, last_seq

    async def _follow_run(self, request: Any, run: AsyncRun, last_seq: int) -> Result:
        try:
            async for event in run.events(last_seq):
                if isinstance(event, e.RunStarted | e.ToolStarted | e.ToolFinished):
                    message = truncate_to_line(f"run {run.id}: {format_event(event)}", 200)
                    await request.session.report_progress(event.seq, message=message)
            return await run.outcome()
        except BaseException:
            # The caller cancelled or disconnected, so stop the run that works on its behalf.
            with anyio.CancelScope(shield=True):
                await (await self.runtime.engine()).interrupt_run(run.id)
            raise


def _format_result(result: Result) -> list[str]:
    """Return the run's answer, if any, followed by its status and pending calls."""
    quoted_id = shlex.quote(result.id)
    lines = [f"Run {result.id} status: {result.status}. {result.reason}".rstrip()]
    for pending in result.pending:
        lines.append(format_pending_call(pending))
        if pending.reason == "question":
            lines.append(f'Call again with run_id "{result.id}" and the answer as the prompt.')
        else:
            lines.append(
                f"Ask the user to run `outlast approve {quoted_id} {pending.call_id}`"
                " (or `outlast deny`)."
                f' Then call again with run_id "{result.id}" and an empty prompt.'
            )
    answer = [] if result.output is None else [coerce_to_tool_result(result.output).text]
    return [*answer, "\n".join(lines)]
