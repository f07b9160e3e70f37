"""HTTP downloads that follow the address policy and limits on size, time and redirects."""

import asyncio
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from http.client import responses
from typing import Any
from urllib.parse import quote, urljoin

from yarl import URL
lazy import aiohttp

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.net import address_policy
from outlast.net.connections import (
    CONNECT_TIMEOUT_SECONDS,
    AddressBlockedError,
    PolicyProvider,
    format_connection_error,
    get_default_policy,
    get_tls_context,
    validate_proxy_target,
)
from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.system.event_loop import PerLoop
from outlast.tools.web import wikimedia

MAX_BYTES = 25_000_000
MAX_SECONDS = 30
MAX_REDIRECTS = 10
KEEPALIVE_SECONDS = 60
"""For an idle connection. A model request often takes longer than aiohttp's default of 15 s."""

_DEFAULT_HEADERS = {
    "User-Agent": "Mozilla/5.0 (compatible; Outlast)",
    "Accept": "text/html,application/xhtml+xml,*/*;q=0.8",
}
_HAS_SCHEME = re.compile(r"[a-z][a-z\d+.-]*:(?!\d+(?:[/?#]|$))", re.I)
_AFTER_AUTHORITY = re.compile(r"[^/]*//[^/?#]*(.*)", re.S)
_LOCAL_HOST = re.compile(r"[^.]*|.*\.localhost|[\d.]+")


@dataclass(frozen=True, slots=True)
class Download:
    url: URL
    """The final URL, after redirects."""
    status: int
    headers: Mapping[str, str]
    media_type: str
    charset: str | None
    body: bytes


def parse_web_url(text: str) -> URL:
    """Parse a URL leniently. Without a scheme, a domain gets https and a local server http."""
    text = text.strip().strip("<>\"'")
    try:
        if _HAS_SCHEME.match(text):
            return _parse_absolute_url(text)
        without_scheme = f"//{text.removeprefix('//')}"
        port = URL(without_scheme).explicit_port
        is_http = (
            port not in (443, 8443)
            if port
            else _LOCAL_HOST.fullmatch(URL(without_scheme).host or "")
        )
        return _parse_absolute_url(f"{'http' if is_http else 'https'}:{without_scheme}")
    except ValueError:
        raise ToolError(
            f"'{truncate_to_line(text, 80)}' is not an http or https URL. Give one like https://example.com/"
        ) from None


def _parse_absolute_url(text: str) -> URL:
    """Parse an HTTP(S) URL, preserving its percent-encoding, which a signature may cover."""
    url = URL(text)
    remainder = _AFTER_AUTHORITY.fullmatch(text)
    is_http_url = url.scheme in ("http", "https") and url.port
    if not (remainder and is_http_url and re.fullmatch(r"[\w.:-]+", url.raw_host or "")):
        raise ValueError(text)
    escaped = quote(remainder[1], "!#$%&'()*+,/:;=?@[]", errors="surrogateescape")
    return URL(f"{url.with_path('')}{escaped}", encoded=True)


def format_status_line(status: int) -> str:
    """Format `status` with the standard reason phrase, since the server's is untrusted text."""
    return f"HTTP {status} {responses.get(status, '')}".rstrip()


def build_size_limit_error(url: URL) -> ToolError:
    return ToolError(f"{url.host} sent more than the limit of {MAX_BYTES // 1_000_000} MB.")


def _create_checked_socket(policy: address_policy.AddressPolicy, info: Any) -> socket.socket:
    family, socket_type, protocol, _, (address, port, *_) = info
    if not policy.permits_connection("", port, address):
        raise AddressBlockedError
    return socket.socket(family, socket_type, protocol)


def _create_session(
    policy: address_policy.AddressPolicy | None, tls: ssl.SSLContext, *traces: aiohttp.TraceConfig
) -> aiohttp.ClientSession:
    """Create a session. With a `policy`, each socket's address is checked before it connects."""
    factory = partial(_create_checked_socket, policy) if policy else None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            ssl=tls, socket_factory=factory, limit=0, keepalive_timeout=KEEPALIVE_SECONDS
        ),
        cookie_jar=aiohttp.DummyCookieJar(),  # runs share the session
        headers=_DEFAULT_HEADERS,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS),
        trace_configs=list(traces),
        # Some sites' Content-Security-Policy headers exceed the default of 8 kB.
        max_field_size=1 << 16,
    )


_sessions = PerLoop(_create_session)


async def fetch(
    url: URL,
    *,
    trusted: bool = False,
    headers: Mapping[str, str] | None = None,
    json: object = None,
    traces: Sequence[aiohttp.TraceConfig] = (),
    get_policy: PolicyProvider = get_default_policy,
) -> Download:
    """GET a URL, or POST `json` to it. Any status is returned; other failures raise ToolError.

    Args:
        trusted: The user chose this endpoint. Trust, `headers` and `json` don't follow a redirect
            to another origin.
        traces: Tracing hooks. A traced request uses new connections.
        get_policy: Called for `url` and for each redirect's target.
    """
    tls = await get_tls_context()
    cookies = aiohttp.CookieJar(unsafe=True)
    traced_sessions: dict[object, aiohttp.ClientSession] = {}
    try:
        async with asyncio.timeout(MAX_SECONDS), AsyncExitStack() as stack:
            for _ in range(MAX_REDIRECTS + 1):
                policy = await get_policy(url)
                proxy = select_upstream_proxy(url)
                if proxy and not trusted:
                    await validate_proxy_target(url, policy)
                skips_socket_check = (
                    trusted or proxy or policy.is_host_allowed(url.raw_host or "", url.port or 0)
                )
                key = (None if skips_socket_check else policy, tls)
                if traces and key not in traced_sessions:
                    traced_sessions[key] = await stack.enter_async_context(
                        _create_session(*key, *traces)
                    )
                session = traced_sessions.get(key) or await _sessions.get(*key)
                user_agent_header = {}
                if wikimedia.is_wikimedia(url):
                    user_agent_header["User-Agent"] = wikimedia.get_user_agent()
                async with session.request(
                    "GET" if json is None else "POST",
                    url,
                    headers={**user_agent_header, **(headers or {})},
                    json=json,
                    cookies=cookies.filter_cookies(url),
                    proxy=proxy,
                    allow_redirects=False,
                ) as response:
                    if not (target := _get_redirect_target(url, response)):
                        return await _read_response(url, response)
                    cookies.update_cookies(response.cookies, url)
                if not _is_same_service(url, target):
                    trusted = False
                    headers = None
                    json = None
                url = target
    except aiohttp.InvalidURL:  # such as 127.1, which programs parse differently
        raise ToolError(f"{url.host} is not a valid host name or address.") from None
    except aiohttp.ClientHttpProxyError as error:
        raise ToolError(
            f"The proxy refused {url.host}: {format_status_line(error.status)}."
        ) from None
    except aiohttp.ClientProxyConnectionError:
        raise ToolError("The proxy that the proxy variables name can't be reached.") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise ToolError(format_connection_error(error, url)) from None
    raise ToolError(f"{url.host} redirected more than {MAX_REDIRECTS} times.")


def _get_redirect_target(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
        return None
    try:
        return _parse_absolute_url(urljoin(str(url), response.headers["Location"]))
    except ValueError:
        raise ToolError(f"{url.host} redirected to what is not an http or https URL.") from None


def _is_same_service(url: URL, target: URL) -> bool:
    upgraded = url.with_scheme("https").origin() if url.explicit_port is None else None
    return target.origin() in (url.origin(), upgraded)


async def _read_response(url: URL, response: aiohttp.ClientResponse) -> Download:
    if (response.content_length or 0) > MAX_BYTES:
        raise build_size_limit_error(url)
    body = bytearray()
    # decompressed, in chunks of bounded size
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_BYTES:
            raise build_size_limit_error(url)
    return Download(
        url, response.status, response.headers, response.content_type, response.charset, bytes(body)
    )
