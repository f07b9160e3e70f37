"""One connection to an MCP server, over stdio, streamable HTTP or HTTP+SSE."""

import asyncio
import logging
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from outlast.tools.mcp_client import oauth
from outlast.tools.mcp_client.config import ServerConfig
from outlast.tools.mcp_client.http_client import create_http_client
from outlast.tools.mcp_client.tasks import TasksExtension

START_TIMEOUT_SECONDS = 120  # npx and uvx may first download the server
_SSE_FALLBACK_TIMEOUT_SECONDS = 15
_MAX_RESUBSCRIBE_DELAY_SECONDS = 60
_MAX_EVENT_BYTES = 256 * 2**20  # the SDK's 1 MB would reject an ordinary screenshot
_SSE_FALLBACK_STATUSES = (400, 404, 405)
_LIST_CHANGED_METHODS = ("notifications/tools/list_changed", "notifications/resources/list_changed")

# Beyond the SDK's own short list, a server inherits only what it needs to reach the network.
_INHERITED_VARIABLE = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_\w+|NODE_EXTRA_CA_CERTS|LANG|TMPDIR|(DY)?LD_LIBRARY_PATH", re.I
)
# After kill -9, no Outlast process remains to stop a server that ignores EOF on stdin. This script
# kills the server's process group once the server or its parent exits. On Windows, the SDK's job
# object does the same.
_WATCHDOG_SCRIPT = (
    "(while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -s KILL 0) "
    '</dev/null >/dev/null 2>&1 & exec "$@"'
)

# Without a handler, the SDK prints servers' protocol errors to stderr.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    """A connection that runs in its own task: the SDK must be entered and exited by one task."""

    def __init__(self, server: ServerConfig, on_list_changed: Callable[[], None]) -> None:
        self.server = server
        self.client: Client | None = None
        self.failure = "stopped."
        """Why there is no `client`, as a sentence whose subject is the server."""
        self.handshake_finished = asyncio.Event()
        self.closed = asyncio.Event()
        self._on_list_changed = on_list_changed
        self._http_status = 0
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as log:
            try:
                await self._serve(log, self.server.type == "sse", START_TIMEOUT_SECONDS)
            except Exception as error:
                self.failure = self._format_failure(error, log)
                if self._should_try_sse(error):
                    await self._fall_back_to_sse(log)
            finally:
                self.closed.set()
                self.handshake_finished.set()

    def _should_try_sse(self, error: Exception) -> bool:
        """The specification's test for a server that has only the older HTTP+SSE transport."""
        cause = _find_cause(error)
        is_modern = isinstance(cause, MCPError) and cause.code == types.UNSUPPORTED_PROTOCOL_VERSION
        was_rejected = self._http_status in _SSE_FALLBACK_STATUSES and not self.client
        return was_rejected and not is_modern and self.server.type != "sse"

    async def _fall_back_to_sse(self, log: IO[str]) -> None:
        try:
            await self._serve(log, True, _SSE_FALLBACK_TIMEOUT_SECONDS)
        except Exception as error:
            if self._http_status in (401, 403):  # otherwise the first failure is the relevant one
                self.failure = self._format_failure(error, log)

    async def _serve(self, log: IO[str], use_sse: bool, timeout_seconds: float) -> None:
        client = Client(
            self._open_streams(log, use_sse),
            mode="legacy" if use_sse else "auto",
            extensions=[TasksExtension()],
            cache=None,  # a cached resource would be stale after a tool has changed it
            validate_tool_results=False,  # the call has had its effect, so its result must be kept
        )
        async with asyncio.timeout(timeout_seconds) as timeout, client:
            timeout.reschedule(None)
            subscription = asyncio.create_task(self._subscribe(client))
            self.client = client
            self.handshake_finished.set()
            try:
                await self.closed.wait()
            finally:
                subscription.cancel()
                await asyncio.wait([subscription])

    async def _subscribe(self, client: Client) -> None:
        """Since protocol version 2026-07-28, list changes are sent to subscribers only."""
        tools = client.server_capabilities.tools
        resources = client.server_capabilities.resources
        has_changes = any(feature and feature.list_changed for feature in (tools, resources))
        if not has_changes or client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return
        delay_seconds = 1
        while True:
            try:
                async with client.listen(
                    tools_list_changed=True, resources_list_changed=True
                ) as notifications:
                    self._on_list_changed()  # earlier changes are not sent again
                    async for _ in notifications:  # `_open_streams` has already reported it
                        delay_seconds = 1
            except SubscriptionLost, ConnectionClosedError, OAuthError:
                pass
            except MCPError:  # the server rejects subscriptions
                return
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RESUBSCRIBE_DELAY_SECONDS)

    @asynccontextmanager
    async def _open_streams(self, log: IO[str], use_sse: bool) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            transport = await self._create_transport(stack, log, use_sse)
            incoming, outgoing = await stack.enter_async_context(transport)
            # The relay detects a disconnect before the next call is sent, and a list change before
            # the result that follows it is delivered.
            relay, relayed = anyio.create_memory_object_stream[Any]()

            async def relay_messages() -> None:
                with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for item in incoming:
                        if (
                            getattr(getattr(item, "message", None), "method", "")
                            in _LIST_CHANGED_METHODS
                        ):
                            self._on_list_changed()
                        await relay.send(item)
                    if self.client:  # a failed handshake may be followed by the SSE fallback
                        self.closed.set()

            stack.callback(asyncio.create_task(relay_messages()).cancel)
            yield stack.enter_context(relayed), outgoing

    async def _create_transport(self, stack: AsyncExitStack, log: Any, use_sse: bool) -> Any:
        server = self.server
        if server.command:
            return stdio_client(_build_stdio_parameters(server), log)
        http = create_http_client(
            headers=server.headers,
            auth=oauth.create_auth(server),
            event_hooks={"response": [self._record_status]},
        )
        if use_sse:
            return sse_client(
                server.url,
                httpx_client_factory=lambda headers=None, timeout=None, auth=None: http,
                max_sse_event_size=_MAX_EVENT_BYTES,
            )
        return streamable_http_client(
            server.url,
            http_client=await stack.enter_async_context(http),
            keep_open_on_network_error=True,
            max_sse_event_size=_MAX_EVENT_BYTES,
        )

    async def _record_status(self, response: httpx2.Response) -> None:
        self._http_status = response.status_code  # the SDK's errors omit it

    def _format_failure(self, error: Exception, log: IO[str]) -> str:
        cause = _find_cause(error)
        if isinstance(cause, OAuthError):
            return oauth.format_error(cause, self.server.url)
        reason = (str(cause) or type(cause).__name__).rstrip(".")
        if isinstance(cause, TimeoutError):
            reason = f"it did not answer within {START_TIMEOUT_SECONDS} s"
        elif self._http_status in (401, 403):
            reason = f"it answered HTTP {self._http_status}. Check its key in `headers`"
        elif isinstance(cause, httpx2.HTTPStatusError):  # whose text has the URL
            reason = f"it answered HTTP {cause.response.status_code}"
        elif isinstance(cause, MCPError) and self._http_status >= 400:
            reason = f"it answered HTTP {self._http_status} ({reason})"
        log.seek(max(0, os.fstat(log.fileno()).st_size - 300))
        verb = "did not start" if self.server.command else "can't be reached"
        return f"{verb}: {reason}. {log.read()}"


def _build_stdio_parameters(server: ServerConfig) -> StdioServerParameters:
    env = {name: value for name, value in os.environ.items() if _INHERITED_VARIABLE.fullmatch(name)}
    command = Path(server.cwd, server.command) if os.sep in server.command else server.command
    if not (program := shutil.which(command, path=server.env.get("PATH"))):
        raise FileNotFoundError(
            f"there is no program '{server.command}'. Install it, or give its path"
        )
    argv = [str(program), *server.args]
    if os.name == "posix":
        argv = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *argv]
    return StdioServerParameters(
        command=argv[0], args=argv[1:], env=env | server.env, cwd=server.cwd
    )


def _find_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError) and isinstance(error.__cause__, httpx2.HTTPError | OAuthError):
        return error.__cause__
    return error
