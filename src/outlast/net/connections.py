"""TCP connections that follow the address policy, directly or through the user's proxy."""

import asyncio
import os
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from aiohappyeyeballs import start_connection
from yarl import URL

from outlast.core.text import truncate_to_line
from outlast.net.address_policy import AddressPolicy, get_configured_policy
from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.system import forks
from outlast.system.threads import run_in_thread

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
PolicyProvider = Callable[[URL], Awaitable[AddressPolicy]]
"""Returns the policy for a connection that is about to be made to a URL."""

CONNECT_TIMEOUT_SECONDS = 15
_INTERNAL_HOST_NAME = re.compile(
    r"[^.]*|.*\.(localhost|local|localdomain|internal|lan|corp|home|arpa|\d\w*)"
)
_tls_context_lock = forks.create_lock()
_NOT_PUBLIC = "not a public address"


class AddressBlockedError(OSError):
    """The policy forbids a connection."""

    def __init__(self) -> None:
        super().__init__(_NOT_PUBLIC)


async def get_default_policy(url: URL) -> AddressPolicy:
    return get_configured_policy()


def format_connection_error(error: BaseException, url: URL) -> str:
    """Return one line on why a connection failed, without `url`, which may contain a secret."""
    host = url.host
    # aiohttp wraps the underlying error in one of these attributes.
    cause = getattr(error, "certificate_error", getattr(error, "os_error", error))
    match cause:
        case AddressBlockedError():
            return (
                f"{host} is {_NOT_PUBLIC}, so it is closed to tools. The user can open it with "
                f"OUTLAST_ALLOW_HOSTS={url.host_subcomponent}:{url.port}"
            )
        case TimeoutError():
            return f"{host} timed out."
        case socket.gaierror():
            return f"The host name {host} was not found."
        case ssl.SSLCertVerificationError():
            return f"{host} has a bad certificate: {cause.verify_message.rstrip('.')}."
        case ssl.SSLError():
            return f"{host} failed to make a secure connection ({cause.reason})."
        case ConnectionRefusedError():
            return f"{host} refused the connection: nothing listens on port {url.port}."
        case OSError():
            reason = os.strerror(cause.errno) if cause.errno else truncate_to_line(str(cause))
            return f"The connection to {host} failed: {reason or 'it was closed'}."
    return f"{host} sent a broken or incomplete reply."


def format_proxy_authorization(proxy: URL) -> str:
    """Return the Proxy-Authorization header line for the credentials in `proxy`, or ""."""
    token = b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
    return f"Proxy-Authorization: Basic {token}\r\n" if proxy.user else ""


async def _resolve_host(url: URL) -> list[Any]:
    try:
        return await run_in_thread(
            socket.getaddrinfo, url.raw_host, url.port, type=socket.SOCK_STREAM
        )
    except UnicodeError:  # an empty or overlong label
        raise socket.gaierror(socket.EAI_NONAME, "no such name") from None


def _filter_permitted(url: URL, addresses: list[Any], policy: AddressPolicy) -> list[Any]:
    return [
        info
        for info in addresses
        if policy.permits_connection(url.raw_host or "", url.port or 0, info[4][0])
    ]


async def resolve_permitted_addresses(url: URL, policy: AddressPolicy) -> list[Any]:
    """Return the host's `getaddrinfo` entries that `policy` permits. Raise if there are none."""
    if permitted := _filter_permitted(url, await _resolve_host(url), policy):
        return permitted
    raise AddressBlockedError


async def validate_proxy_target(url: URL, policy: AddressPolicy) -> None:
    """Raise unless `policy` permits every address that the host resolves to locally.

    All must pass, because the proxy selects the address.
    """
    if policy.is_host_allowed(url.raw_host or "", url.port or 0):
        return
    try:
        addresses = await _resolve_host(url)
    except socket.gaierror:
        # Behind a proxy, external names often do not resolve, so check the name itself.
        host = url.raw_host or ""
        is_ipv6 = ":" in host
        if is_ipv6 or _INTERNAL_HOST_NAME.fullmatch(host.rstrip(".")):
            raise AddressBlockedError from None
    else:
        if _filter_permitted(url, addresses, policy) != addresses:
            raise AddressBlockedError


async def connect_to_addresses(addresses: list[Any]) -> Streams:
    sock = await start_connection(addresses, happy_eyeballs_delay=0.25)
    return await asyncio.open_connection(sock=sock)


@cache
def _create_tls_context(*_cache_key: str | None) -> ssl.SSLContext:
    return ssl.create_default_context()


def _get_shared_tls_context() -> ssl.SSLContext:
    # Otherwise concurrent first calls would each create a context and a connection pool.
    with _tls_context_lock:
        return _create_tls_context(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))


async def get_tls_context() -> ssl.SSLContext:
    """Return a context with the system's CA store, or that of SSL_CERT_FILE and SSL_CERT_DIR."""
    return await run_in_thread(_get_shared_tls_context)


async def open_stream(
    url: URL, policy: AddressPolicy, *, tunnel: bool
) -> tuple[Streams, URL | None]:
    """Connect to the host of `url`. Return the streams, and the proxy if they lead to one.

    If `tunnel` is True, the streams always lead to the host itself.
    """
    async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
        if not (proxy := select_upstream_proxy(url)):
            return await connect_to_addresses(await resolve_permitted_addresses(url, policy)), None
        await validate_proxy_target(url, policy)
        tls = await get_tls_context() if proxy.scheme == "https" else None
        streams = await asyncio.open_connection(proxy.raw_host, proxy.port, ssl=tls)
        if not tunnel:
            return streams, proxy
        try:
            await _request_tunnel(streams, url, proxy)
        except BaseException:
            streams[1].close()
            raise
        return streams, None


async def _request_tunnel(streams: Streams, url: URL, proxy: URL) -> None:
    reader, writer = streams
    target = f"{url.host_subcomponent}:{url.port}"
    head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{format_proxy_authorization(proxy)}\r\n"
    writer.write(head.encode())
    if (status := (await reader.readuntil(b"\r\n\r\n"))[9:12]) != b"200":
        raise OSError(f"the proxy answered {status.decode('latin-1')}")
