"""An HTTP proxy that applies the address policy to another program, such as a browser.

It opens each connection itself, so redirects, WebSockets and DNS rebinding are all checked against
the address that is actually connected to.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace

import h11
from yarl import URL

from outlast.core.errors import UsageError
from outlast.net import address_policy
from outlast.net.connections import (
    AddressBlockedError,
    PolicyProvider,
    Streams,
    format_connection_error,
    format_proxy_authorization,
    get_default_policy,
    open_stream,
)

_CONNECTION_ERRORS = (OSError, EOFError, asyncio.LimitOverrunError)
_CONNECTION_HEADERS = (b"connection", b"keep-alive")
_MAX_FAILURES = 100


class FilteringProxy:
    def __init__(
        self,
        extra_hosts: Sequence[tuple[str, int | None]] = (),
        get_policy: PolicyProvider = get_default_policy,
    ) -> None:
        """Allow `extra_hosts` besides the policy's. A port of None allows all ports."""
        self._get_base_policy = get_policy
        self._extra_hosts = extra_hosts
        self.url = ""
        self.failures: dict[tuple[str | None, int | None], str] = {}
        """The latest connection errors, by host and port. A browser does not report them."""
        self.remaining_bytes = float("inf")
        """The bytes that may still be downloaded. Connections are closed once it is negative."""
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[FilteringProxy]:
        """Listen on a free loopback port."""
        server = await asyncio.start_server(self._accept_client, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve_client((reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_client(self, client: Streams) -> None:
        reader, writer = client
        with closing(writer), suppress(*_CONNECTION_ERRORS):
            head = await reader.readuntil(b"\r\n\r\n")
            try:
                request, version = _parse_request(head)
                url = _parse_target(request)
            except h11.ProtocolError, ValueError:
                writer.write(_encode_response("400 Bad Request", "This is an HTTP proxy."))
                return
            tunnel = request.method == b"CONNECT"
            try:
                server, proxy = await open_stream(url, await self._get_policy(url), tunnel=tunnel)
            except (*_CONNECTION_ERRORS, UsageError) as error:
                writer.write(self._record_failure(url, error))
                return
            self.failures.pop((url.raw_host, url.port), None)
            with closing(server[1]):
                if tunnel:
                    writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    target = str(url) if proxy else url.raw_path_qs
                    request_line = f"{request.method.decode()} {target} HTTP/{version}\r\n"
                    server[1].write(
                        (request_line + format_proxy_authorization(proxy or URL())).encode()
                    )
                    server[1].write(_encode_final_headers(request))
                await self._relay_streams(client, server, tunnel)

    async def _get_policy(self, url: URL) -> address_policy.AddressPolicy:
        policy = await self._get_base_policy(url)
        return replace(policy, hosts=(*policy.hosts, *self._extra_hosts))

    def _record_failure(self, url: URL, error: Exception) -> bytes:
        reason = (
            str(error) if isinstance(error, UsageError) else format_connection_error(error, url)
        )
        if len(self.failures) >= _MAX_FAILURES:
            del self.failures[next(iter(self.failures))]
        self.failures[url.raw_host, url.port] = reason
        return _encode_response(
            "403 Forbidden" if isinstance(error, AddressBlockedError) else "502 Bad Gateway", reason
        )

    async def _relay_streams(self, client: Streams, server: Streams, tunnel: bool) -> None:
        upload_task = asyncio.create_task(_forward_to_server(client[0], server[1]))
        try:
            if not tunnel:
                await _relay_response_head(server[0], client[1])
            while self.remaining_bytes >= 0 and (data := await server[0].read(1 << 16)):
                self.remaining_bytes -= len(data)
                client[1].write(data)
                await client[1].drain()
        except h11.ProtocolError as error:
            client[1].write(
                _encode_response("502 Bad Gateway", f"The response is not valid HTTP: {error}")
            )
        finally:
            upload_task.cancel()


async def _forward_to_server(client: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
    with closing(server), suppress(OSError):
        while data := await client.read(1 << 16):
            server.write(data)
            await server.drain()


def _parse_request(head: bytes) -> tuple[h11.Request, str]:
    """Return the request in `head` and its HTTP version, or raise h11.ProtocolError."""
    # h11 requires a Host header in HTTP/1.1. A proxy takes the host from the target, and some
    # clients omit the header, so the head is parsed as HTTP/1.0.
    is_http_1_1 = head.partition(b"\r\n")[0].endswith(b" HTTP/1.1")
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(head.replace(b"HTTP/1.1\r\n", b"HTTP/1.0\r\n", 1) if is_http_1_1 else head)
    request = parser.next_event()
    if not isinstance(request, h11.Request):
        raise h11.RemoteProtocolError("incomplete request head")
    return request, "1.1" if is_http_1_1 else request.http_version.decode()


def _parse_target(request: h11.Request) -> URL:
    """Return the URL of a CONNECT request or an absolute `http` target, or raise ValueError."""
    target = request.target.decode("ascii")
    is_tunnel = request.method == b"CONNECT"
    url = URL(f"https://{target}" if is_tunnel else target, encoded=True)
    if not (url.host and url.port and (is_tunnel or url.scheme == "http")):
        raise ValueError(f"target must be host:port or an http URL, got {target!r}")
    return url


def _parse_response(head: bytes) -> h11.Response | h11.InformationalResponse:
    """Return the response in `head`, or raise h11.ProtocolError."""
    parser = h11.Connection(h11.CLIENT)
    # h11 accepts status 101 only after a request that proposes an upgrade.
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", ""), ("Upgrade", "any")]))
    parser.receive_data(head)
    response = parser.next_event()
    if not isinstance(response, h11.Response | h11.InformationalResponse):
        raise h11.RemoteProtocolError("incomplete response head")
    return response


async def _relay_response_head(server: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    """Forward any interim responses, and then the head of the final one."""
    while True:
        head = await server.readuntil(b"\r\n\r\n")
        response = _parse_response(head)
        if isinstance(response, h11.Response) or response.status_code == 101:
            status = response.http_version, response.status_code, response.reason
            client.write(b"HTTP/%b %d %b\r\n" % status + _encode_final_headers(response))
            return
        client.write(head)


def _encode_final_headers(message: h11.Request | h11.Response | h11.InformationalResponse) -> bytes:
    """Encode the headers with `Connection: close`, and without those addressed to the proxy.

    On a reused connection, a request for another host would be sent to this one.
    """
    lines = [
        b"%b: %b\r\n" % (name, value)
        for name, value in message.headers.raw_items()
        if name.lower() not in _CONNECTION_HEADERS and not name.lower().startswith(b"proxy-")
    ]
    return b"".join(lines) + b"Connection: close\r\n\r\n"


def _encode_response(status: str, text: str) -> bytes:
    body = f"{text}\n".encode()
    headers = f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}"
    return f"HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n".encode() + body
