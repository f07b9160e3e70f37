"""The `mcp(...)` toolset, which exposes the tools of MCP servers to an agent."""

import asyncio
import logging
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any
from zlib import crc32

lazy import mcp_types as types

from outlast.core.errors import UsageError
from outlast.core.tool import DEFAULT_TIMEOUT, Tool, ToolResult
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.system.extras import require_extra
from outlast.system.threads import run_in_thread
from outlast.tools.mcp_client.config import ServerConfig, Source, read_servers
from outlast.tools.mcp_client.resources import RESOURCE_TOOLS, ResourceTool
from outlast.tools.mcp_client.results import convert_tool_result, unwrap_result_schema
from outlast.tools.workspaces.access_rules import HOST_EXECUTED_PATHS
lazy from outlast.tools.mcp_client.connection import Listing, ReconnectingClient

logger = logging.getLogger(__name__)


class Mcp(Toolset):
    def __init__(
        self,
        server: Source = "",
        *arguments: str | Sequence[str],
        command: str = "",
        args: Sequence[str] = (),
        url: str = "",
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        approval: bool | Collection[str] = False,
        expected_tools: Collection[str] = (),
        resources: bool = True,
        prefix: str = "",
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Give an agent the tools of MCP servers. Nothing starts until a run needs it.

        Args:
            server: A command, a URL, the path of an `mcpServers` file, or its content as a dict.
            env: Variables for the server's process, which inherits no secrets.
            only: The names of the tools to offer. The default is all.
            approval: Whether calls need approval, or the names of the tools whose calls do.
            expected_tools: Tools that a server announces later, for `only` and `approval` to name.
            resources: Whether a server with resources gets `list_resources` and `read_resource`.
            prefix: Prepended to the name of each tool.
            timeout: Seconds that a call may take.
        """
        extra_args = [argument for group in (*arguments, args) for argument in _to_list(group)]
        overrides = {"env": env or {}, "headers": headers or {}, "cwd": cwd}
        source = server or command or {"url": url}
        self._servers, config_path = read_servers(source, extra_args, overrides)
        HOST_EXECUTED_PATHS.update(
            filter(None, [config_path]), *map(ServerConfig.find_scripts, self._servers)
        )
        self._only = None if only is None else _to_list(only)
        self._approval = approval if isinstance(approval, bool) else _to_list(approval)
        self._known_names: set[str] = set(_to_list(expected_tools))
        self._resources = resources
        self._prefix = prefix
        self._timeout = timeout
        self._cached_kit: tuple[object, Kit] | None = None

    @asynccontextmanager
    async def open(self, scope: Scope | None = None) -> AsyncIterator[Kit]:
        servers = [server.expand_variables() for server in self._servers]
        # A path may have contained a variable.
        HOST_EXECUTED_PATHS.update(*map(ServerConfig.find_scripts, servers))
        clients = await asyncio.gather(*map(_get_client, servers))
        listings = await asyncio.gather(*(client.fetch_listing() for client in clients))
        kit = await self._get_kit(servers, listings)
        self._validate_names()

        async def refresh() -> Kit | None:
            nonlocal listings
            latest = [await client.refresh_listing() for client in clients]
            if latest == listings:
                return None
            listings = latest
            return await self._get_kit(servers, listings)

        yield replace(kit, refresh=refresh)

    def _validate_names(self) -> None:
        """A misspelled name in `approval` would let the tool run without approval."""
        approval_names = [] if isinstance(self._approval, bool) else self._approval
        if unknown := {*(self._only or ()), *approval_names} - self._known_names:
            raise UsageError(
                f"mcp() names the tool '{min(unknown)}', which no server has. "
                f"Choose from: {', '.join(sorted(self._known_names))}. "
                "If a server announces it later, add it to expected_tools."
            )

    async def _get_kit(self, servers: list[ServerConfig], listings: list[Listing]) -> Kit:
        server_listings = list(zip(servers, listings, strict=True))
        for listing in listings:
            self._known_names.update(tool.name for tool in listing.tools)
            if listing.has_resources:
                self._known_names.update(tool.spec.name for tool in RESOURCE_TOOLS)
        # The kit is cached because validating its schemas is slow.
        if not self._cached_kit or self._cached_kit[0] != server_listings:
            self._cached_kit = (
                server_listings,
                await run_in_thread(self._build_kit, server_listings),
            )
        return self._cached_kit[1]

    def _is_selected(self, server: ServerConfig, name: str) -> bool:
        return (self._only is None or name in self._only) and server.is_tool_enabled(name)

    def _needs_approval(self, name: str) -> bool:
        return self._approval if isinstance(self._approval, bool) else name in self._approval

    def _build_kit(self, server_listings: list[tuple[ServerConfig, Listing]]) -> Kit:
        selected = [
            (server, tool)
            for server, listing in server_listings
            for tool in listing.tools
            if self._is_selected(server, tool.name)
        ]
        name_counts = Counter(tool.name for _, tool in selected)
        tools = []
        for server, tool in selected:
            name = f"{server.name}_{tool.name}" if name_counts[tool.name] > 1 else tool.name
            try:
                tools.append(self._build_tool(server, tool, name))
            except UsageError as error:
                logger.warning("A tool of MCP server '%s' is left out. %s", server.name, error)
        resource_tools = [
            self._build_resource_tool(server, listing, tool)
            for server, listing in server_listings
            for tool in RESOURCE_TOOLS
            if self._resources and listing.has_resources
            if self._is_selected(server, tool.spec.name)
        ]
        instructions = "\n\n".join(
            filter(None, (listing.instructions for _, listing in server_listings))
        )
        return Kit(tools, instructions, generic_tools=resource_tools)

    def _build_tool(self, server: ServerConfig, tool: types.Tool, name: str) -> Tool:
        hints = tool.annotations
        is_repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))

        async def call(**arguments: Any) -> ToolResult:
            client = await _get_client(server)
            return convert_tool_result(await client.call_tool(tool, arguments, is_repeatable))

        server_tool = Tool.from_schema(
            _sanitize_tool_name(self._prefix + name),
            tool.description or tool.title or tool.name,
            tool.input_schema,
            call,
            on_crash="retry" if is_repeatable else "report",
            approval=self._needs_approval(tool.name),
            timeout=self._timeout,
        )
        server_tool.result_schema = unwrap_result_schema(tool.output_schema)
        return server_tool

    def _build_resource_tool(
        self, server: ServerConfig, listing: Listing, tool: ResourceTool
    ) -> Tool:
        async def call(**arguments: Any) -> ToolResult:
            return await tool.execute(await _get_client(server), arguments)

        qualifier = f"{server.name}_" if len(self._servers) > 1 else ""
        return Tool.from_schema(
            _sanitize_tool_name(self._prefix + qualifier + tool.spec.name),
            tool.spec.description.format(server=listing.title),
            tool.spec.parameters,
            call,
            on_crash="retry",
            approval=self._needs_approval(tool.spec.name),
            timeout=self._timeout,
        )


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def _sanitize_tool_name(name: str) -> str:
    """Return a tool name that every provider accepts. A long or non-ASCII one gets a checksum."""
    sanitized = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    if len(sanitized) <= 64 and name.isascii():
        return sanitized
    return f"{sanitized[:55]}_{crc32(name.encode(errors='replace')):08x}"


async def _get_client(server: ServerConfig) -> ReconnectingClient:
    with require_extra("mcp"):  # in a thread, as the SDK takes most of a second to import
        module = await run_in_thread(import_module, "outlast.tools.mcp_client.connection")
    client: ReconnectingClient = await module.get_client(server)
    return client


mcp = Mcp
