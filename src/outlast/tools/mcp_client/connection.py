"""A persistent client for one MCP server, which reconnects when its connection is lost."""

import asyncio
import atexit
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import NamedTuple

import httpx2
import mcp_types as types
import msgspec
from mcp import Client
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from outlast.core.errors import ToolError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.system import redaction
from outlast.system.event_loop import PerLoop
from outlast.tools.mcp_client import oauth
from outlast.tools.mcp_client.config import ServerConfig
from outlast.tools.mcp_client.tasks import call_tool, is_callable
from outlast.tools.mcp_client.transport import START_TIMEOUT_SECONDS, Connection

logger = logging.getLogger(__name__)

_EXIT_TIMEOUT_SECONDS = 5
_RESOURCE_PROBE_TIMEOUT_SECONDS = 10


class Listing(NamedTuple):
    """The tools, instructions and resource support of a server."""

    title: str
    """The name that the server reports."""
    tools: list[types.Tool]
    instructions: str
    has_resources: bool


class ReconnectingClient:
    def __init__(self, server: ServerConfig) -> None:
        self._server = server
        self._connections: list[Connection] = []  # the last is current; others are closing
        self._is_exiting = False
        self._capabilities = types.ServerCapabilities()
        self._revision = 0
        """Incremented whenever the server's listing may have changed."""
        self._listing = Listing(server.name, [], "", False)
        self._listing_revision = 0
        self._has_resources = False
        self._is_resource_probe_due = True

    def _build_error(self, message: str) -> ToolError:
        return ToolError(
            truncate_to_line(
                redaction.redact_secrets(f"MCP server '{self._server.name}' {message}"), 600
            )
        )

    def _invalidate_listing(self) -> None:
        self._revision += 1
        self._is_resource_probe_due = True

    async def _connect(self) -> tuple[Connection, Client]:
        if not self._connections or self._connections[-1].closed.is_set():
            closing = [previous for previous in self._connections if not previous.task.done()]
            self._connections = [*closing, Connection(self._server, self._invalidate_listing)]
            self._invalidate_listing()
        connection = self._connections[-1]
        await connection.handshake_finished.wait()
        if not connection.client:
            raise self._build_error(connection.failure)
        return connection, connection.client

    async def send_request[T](
        self, send: Callable[[Client], Awaitable[T]], is_repeatable: bool
    ) -> T:
        """Return the result of `send`. After a disconnect, retry once if that is safe."""
        for is_last_attempt in (False, True):
            connection, client = await self._connect()
            try:
                return await send(client)
            except OAuthError as error:
                raise self._build_error(oauth.format_error(error, self._server.url)) from None
            except (ConnectionClosedError, SessionNotFoundError) as error:
                connection.closed.set()
                # This process is exiting, so leave the call unfinished, as a crash would.
                if self._is_exiting:
                    await asyncio.Future()
                was_not_sent = isinstance(error, SessionNotFoundError) or isinstance(
                    error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout
                )
                if is_last_attempt or not (is_repeatable or was_not_sent):
                    raise self._build_error(
                        "stopped during the call, which may or may not have had its effect. "
                        "Check before you repeat it. The next call connects again."
                    ) from None
            except MCPError as error:
                raise self._build_error(f"refused the request: {error}") from None
        raise AssertionError

    async def fetch_listing(self) -> Listing:
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS * 2):
                return await self.send_request(self._request_listing, is_repeatable=True)
        except TimeoutError:
            self._connections[-1].closed.set()
            raise self._build_error("did not list its tools in time.") from None

    async def refresh_listing(self) -> Listing:
        """Return the latest listing. After `fetch_listing`, only a change causes a request."""
        if self._listing_revision < self._revision:
            try:
                await self.fetch_listing()
            except (ToolError, ValueError) as error:  # the run may not need this server again
                self._listing_revision = self._revision
                logger.warning(
                    "Keeping the previous MCP tools: %s", redaction.redact_secrets(str(error))
                )
        return self._listing

    async def _request_listing(self, client: Client) -> Listing:
        revision = self._revision  # first, so that a change during the request is not lost
        self._capabilities = client.server_capabilities
        tools: list[types.Tool] = []
        if self._capabilities.tools:
            pages = await _fetch_pages(lambda cursor: client.list_tools(cursor=cursor))
            tools = [tool for page in pages for tool in page.tools]
            tools = [tool for tool in tools if is_callable(tool, self._capabilities)]
        # Some servers' order varies, which would count as a change and invalidate prompt caches.
        positions = {tool.name: index for index, tool in enumerate(self._listing.tools)}
        tools.sort(key=lambda tool: positions.get(tool.name, len(positions)))
        if self._capabilities.resources and self._is_resource_probe_due and not self._has_resources:
            await self._probe_resources(client)
        title = client.server_info.name if client.server_info else self._server.name
        if revision >= self._listing_revision:  # a concurrent request may have a newer one
            self._listing = Listing(title, tools, client.instructions or "", self._has_resources)
            self._listing_revision = revision
        return self._listing

    async def _probe_resources(self, client: Client) -> None:
        """Many servers declare the resources capability and have none."""
        try:
            async with asyncio.timeout(_RESOURCE_PROBE_TIMEOUT_SECONDS):
                page = await _fetch_resources(client, None)
                if page.resources or page.next_cursor or await _fetch_templates(client):
                    self._has_resources = True
        except TimeoutError:  # probably a long list
            self._has_resources = True
        except (MCPError, OAuthError, ValueError) as error:  # its tools may work regardless
            logger.debug("MCP server '%s' lists no resources: %r", self._server.name, type(error))
        self._is_resource_probe_due = False

    async def call_tool(
        self, tool: types.Tool, arguments: Json, is_repeatable: bool
    ) -> types.CallToolResult:
        result = await call_tool(self, tool, arguments, is_repeatable)
        tools = self._capabilities.tools
        resources = self._capabilities.resources
        is_read_only = tool.annotations and tool.annotations.read_only_hint
        if tools and tools.list_changed and not is_read_only:
            # The notification may arrive after the result: over HTTP it uses another stream.
            self._revision += 1
        has_link = any(block.type == "resource_link" for block in result.content)
        if resources and has_link and not self._has_resources:  # it need not be in any list
            self._has_resources = True
            self._revision += 1
        return result

    async def list_resources(self, cursor: str | None) -> types.ListResourcesResult:
        return await self.send_request(
            lambda client: _fetch_resources(client, cursor), is_repeatable=True
        )

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        return await self.send_request(_fetch_templates, is_repeatable=True)

    async def read_resource(self, uri: str) -> types.ReadResourceResult:
        return await self.send_request(lambda client: client.read_resource(uri), is_repeatable=True)

    async def __aenter__(self) -> ReconnectingClient:
        atexit.register(self._close_at_exit, asyncio.get_running_loop(), os.getpid())
        return self

    def _close_at_exit(self, loop: asyncio.AbstractEventLoop, pid: int) -> None:
        """Close the connections before a background loop finalizes the SDK's async generators.

        The SDK fails if they are finalized from another task.
        """
        if loop.is_running() and pid == os.getpid():
            self._is_exiting = True
            wait([asyncio.run_coroutine_threadsafe(self._close(), loop)], _EXIT_TIMEOUT_SECONDS)

    async def __aexit__(self, *_: object) -> None:
        atexit.unregister(self._close_at_exit)
        await self._close()

    async def _close(self) -> None:
        for connection in self._connections:
            connection.closed.set()
            if not connection.handshake_finished.is_set():
                connection.task.cancel()
        tasks = [connection.task for connection in self._connections]
        await asyncio.gather(*tasks, return_exceptions=True)


async def _fetch_pages[T: types.PaginatedResult](
    fetch_page: Callable[[str | None], Awaitable[T]],
) -> list[T]:
    pages: dict[str | None, T] = {}
    cursor = None
    while cursor not in pages:  # a repeated cursor ends the list too
        pages[cursor] = await fetch_page(cursor)
        cursor = pages[cursor].next_cursor or None
    return list(pages.values())


async def _fetch_resources(client: Client, cursor: str | None) -> types.ListResourcesResult:
    with _ignore_missing_method():
        return await client.list_resources(cursor=cursor)
    return types.ListResourcesResult(resources=[])


async def _fetch_templates(client: Client) -> list[types.ResourceTemplate]:
    with _ignore_missing_method():
        pages = await _fetch_pages(lambda cursor: client.list_resource_templates(cursor=cursor))
        return [template for page in pages for template in page.resource_templates]
    return []


@contextmanager
def _ignore_missing_method() -> Iterator[None]:
    """A server may implement only one of the two resource lists."""
    try:
        yield
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise


_clients = PerLoop(
    lambda encoded: ReconnectingClient(msgspec.json.decode(encoded, type=ServerConfig))
)


async def get_client(server: ServerConfig) -> ReconnectingClient:
    """Return the client for `server`. Toolsets with the same configuration share one."""
    return await _clients.get(msgspec.json.encode(server))
