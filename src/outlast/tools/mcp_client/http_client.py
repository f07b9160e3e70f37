"""The HTTP client for MCP servers and their authorization servers."""

from typing import Any

import httpx2
from yarl import URL

from outlast.net.upstream_proxy import select_upstream_proxy

# The default of 5 s would close the connection during each model request.
_KEEPALIVE_SECONDS = 60
_TIMEOUT_SECONDS = 30


class _ProxyTransport(httpx2.AsyncBaseTransport):
    """Send each request directly or through a proxy. httpx itself ignores IP ranges in NO_PROXY."""

    def __init__(self) -> None:
        self._transports: dict[URL | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = select_upstream_proxy(URL(str(request.url)))
        if proxy not in self._transports:
            self._transports[proxy] = httpx2.AsyncHTTPTransport(
                proxy=str(proxy) if proxy else None,
                limits=httpx2.Limits(keepalive_expiry=_KEEPALIVE_SECONDS),
            )
        return await self._transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


def create_http_client(**options: Any) -> httpx2.AsyncClient:
    """Return a client with no read timeout, since each tool has its own timeout."""
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(_TIMEOUT_SECONDS, read=None),
        transport=_ProxyTransport(),
        **options,
    )
