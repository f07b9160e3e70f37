"""The HTTP transport: one connection pool per event loop, with timeouts and size limits."""

import asyncio
import math
import re
import socket
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from outlast.core.errors import ModelError
from outlast.core.messages import Reply, Request
from outlast.models.formats.response_parser import ResponseParser
from outlast.models.json_codec import decode, encode
from outlast.models.remote import errors
from outlast.models.remote.endpoint import Endpoint
from outlast.models.remote.stream_parser import DONE_MARKER, StreamParser, build_unreadable_error
from outlast.system.event_loop import PerLoop
from outlast.system.redaction import redact_secrets

_MAX_RESPONSE_BYTES = 256 << 20
_MAX_ERROR_BYTES = 1 << 20
_CHUNK_BYTES = 64 << 10
_MAX_TIMEOUTS_PER_ATTEMPT = 12
# Keep-alives may mean hidden reasoning or a stalled upstream. At the default timeout, this limit
# ends the attempt while a retry may still begin.
_MAX_TIMEOUTS_WITHOUT_PROGRESS = 5
_TCP_KEEPALIVE_IDLE_SECONDS = 60
_USAGE_TIMEOUT_SECONDS = 10.0
_CLOSE_TIMEOUT_SECONDS = 1.0
_MALFORMED_RESPONSE_ERRORS = (AttributeError, LookupError, TypeError)

_is_connection_reused: ContextVar[bool] = ContextVar("reused")


class ReadTimeouts(NamedTuple):
    """Seconds for which the provider may send no bytes."""

    before_output: float
    after_output: float


class _ReuseTrackingConnector(aiohttp.TCPConnector):
    """A connector that records in `_is_connection_reused` whether a connection was used before."""

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        attributes = vars(connection.protocol)
        is_reused = "outlast_used" in attributes
        _is_connection_reused.set(is_reused)
        attributes["outlast_used"] = True
        # asyncio allocates this size for each read. Its default of 256 kB costs three system calls.
        if not is_reused and hasattr(connection.transport, "max_size"):
            vars(connection.transport)["max_size"] = _CHUNK_BYTES
        if not is_reused and connection.transport:
            _enable_tcp_keepalive(connection.transport)
        return connection


def _enable_tcp_keepalive(transport: asyncio.Transport) -> None:
    """Keep NAT gateways from dropping a connection that is idle while the model reasons."""
    # The socket may be closed, or the system may lack the option.
    with suppress(OSError, AttributeError):
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle_option = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket).get("TCP_KEEPALIVE")
        if idle_option:
            connection.setsockopt(socket.IPPROTO_TCP, idle_option, _TCP_KEEPALIVE_IDLE_SECONDS)


class _ChunkedPayload(aiohttp.Payload):
    """A payload that is written in chunks, which avoids copying a long conversation."""

    def __init__(self, body: bytes) -> None:
        super().__init__(body, content_type="application/json")
        self._body = memoryview(body)

    @property
    def size(self) -> int:
        return len(self._body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._body, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for start in range(0, len(self._body), _CHUNK_BYTES):
            await writer.write(self._body[start : start + _CHUNK_BYTES])


def _open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_ReuseTrackingConnector(limit=0, keepalive_timeout=60, ttl_dns_cache=60),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
    )


_sessions = PerLoop(_open_session)


async def post_request(
    endpoint: Endpoint,
    path: str,
    body: bytes,
    run_id: str,
    parser: ResponseParser,
    timeouts: ReadTimeouts,
) -> None:
    """Send `body` and feed the response to `parser`, or raise `ModelError`."""
    try:
        async with (
            asyncio.timeout(timeouts.before_output) as timeout_scope,
            await _send_request(endpoint, path, body, run_id) as response,
        ):
            await _read_response(response, parser, timeout_scope, timeouts)
    except (aiohttp.ClientError, OSError) as error:
        # A reply with a finish reason is complete, even if the connection fails afterwards.
        if not parser.finish:
            raise _translate_error(error, _select_timeout(parser, timeouts)) from None


def build_reply(parser: ResponseParser, request: Request) -> Reply:
    """Return the reply in `parser`, or raise `ModelError` if it is malformed or incomplete."""
    try:
        return parser.build_reply(request)
    except _MALFORMED_RESPONSE_ERRORS:
        raise build_unreadable_error(encode(parser.parts)) from None


async def fetch_json(
    endpoint: Endpoint, path: str, payload: Any = None, timeout_seconds: float = 10
) -> Any:
    """Return the JSON response to a metadata request: a GET, or a POST if `payload` is set."""
    body = None if payload is None else encode(payload)
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            await _send_request(endpoint, path, body) as response,
        ):
            body = await _read_up_to(response, _MAX_RESPONSE_BYTES)
    except (aiohttp.ClientError, OSError) as error:
        raise _translate_error(error, timeout_seconds) from None
    try:
        return decode(body)
    except ValueError:
        raise build_unreadable_error(body) from None


async def _send_request(
    endpoint: Endpoint, path: str, body: bytes | None, run_id: str = "", may_resend: bool = True
) -> aiohttp.ClientResponse:
    """Send the request and return the response, or raise `ModelError` unless its status is 2xx."""
    session = await _sessions.get()
    try:
        response = await (session.get if body is None else session.post)(
            endpoint.build_url(path),
            data=None if body is None else _ChunkedPayload(body),
            headers=endpoint.build_headers(run_id),
            proxy=endpoint.proxy,
            allow_redirects=False,  # A redirect would send the API key to another URL.
        )
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
        # A server may close an idle connection just as it is reused; llama.cpp does so after every
        # stream. Resending in that case does not count as a retry.
        if (
            may_resend
            and not isinstance(error, aiohttp.ClientConnectorError)
            and _is_connection_reused.get(False)
        ):
            return await _send_request(endpoint, path, body, run_id, may_resend=False)
        raise
    if response.status >= 300:
        async with response:
            raise await _read_error_response(response)
    return response


async def _read_response(
    response: aiohttp.ClientResponse,
    parser: ResponseParser,
    timeout_scope: asyncio.Timeout,
    timeouts: ReadTimeouts,
) -> None:
    content = response.content
    now = asyncio.get_running_loop().time
    stream_parser = StreamParser("ndjson" in response.headers.get("Content-Type", ""))
    deadline = now() + timeouts.after_output * _MAX_TIMEOUTS_PER_ATTEMPT
    progress_time = now()
    size = 0
    while not content.at_eof():
        chunk = await content.readany()
        size += len(chunk)
        if size > _MAX_RESPONSE_BYTES:
            raise ModelError(f"the reply is larger than {_MAX_RESPONSE_BYTES >> 20} MB")
        if _feed_values(stream_parser.feed(chunk), parser):
            progress_time = now()
        if not content.at_eof() and not timeout_scope.expired():
            expiry = _compute_expiry(parser, timeouts, progress_time, now())
            timeout_scope.reschedule(min(expiry, deadline))
    _feed_values(stream_parser.close(), parser)
    # A valid JSON document is complete, with or without a finish reason.
    if stream_parser.is_document and parser.parts:
        parser.mark_ended()
    if not parser.finish:
        raise build_unreadable_error(stream_parser.first_chunk)


def _select_timeout(parser: ResponseParser, timeouts: ReadTimeouts) -> float:
    return timeouts.after_output if parser.has_output() else timeouts.before_output


def _compute_expiry(
    parser: ResponseParser, timeouts: ReadTimeouts, progress_time: float, chunk_time: float
) -> float:
    """Return the loop time at which the attempt ends unless another chunk arrives."""
    if parser.finish:
        wait_seconds = _CLOSE_TIMEOUT_SECONDS if parser.has_ended else _USAGE_TIMEOUT_SECONDS
        return progress_time + min(wait_seconds, timeouts.after_output)
    if parser.is_reasoning:
        return math.inf
    return min(
        chunk_time + _select_timeout(parser, timeouts),
        progress_time + timeouts.after_output * _MAX_TIMEOUTS_WITHOUT_PROGRESS,
    )


def _feed_values(values: list[Any], parser: ResponseParser) -> bool:
    """Feed `values` to `parser`. Return True if any of them advanced the reply."""
    has_progress = False
    for value in values:
        if value is DONE_MARKER:
            parser.read_done_marker()
            has_progress = True
            continue
        try:
            if value.get("error") or "error" in (value.get("type"), value.get("object")):
                raise errors.parse_error_payload(value)
            has_progress |= parser.read_event(value)
        except _MALFORMED_RESPONSE_ERRORS:
            raise build_unreadable_error(encode(value)) from None
    return has_progress


async def _read_up_to(response: aiohttp.ClientResponse, size: int) -> bytes:
    body = bytearray()
    while len(body) < size and (chunk := await response.content.readany()):
        body += chunk
    return bytes(body)


async def _read_error_response(response: aiohttp.ClientResponse) -> ModelError:
    if response.status < 400:
        target = redact_secrets(re.sub(r"[^/]*@|\?.*", "", response.headers.get("Location", "")))
        message = (
            f"a redirect to '{target}', which is not followed. Set base_url to the new address"
        )
        return ModelError(message, "invalid", response.status)
    body = await _read_up_to(response, _MAX_ERROR_BYTES)
    return errors.parse_error_response(response.status, body, response.headers)


def _translate_error(error: Exception, timeout_seconds: float) -> ModelError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return ModelError(
            f"its certificate is not trusted ({error.certificate_error}). "
            "Set SSL_CERT_FILE to a file with the certificate of its issuer"
        )
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return errors.parse_error_payload(f"the proxy refused: {error.message}", error.status)
    if isinstance(error, aiohttp.ClientConnectorError):
        message = f"no connection to {error.host}:{error.port} ({error.strerror or 'it failed'})"
        return errors.UnreachableError(message, "unavailable")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return errors.UnreachableError("no connection (timed out)", "unavailable")
    if isinstance(error, TimeoutError):
        message = f"the reply stalled or never ended (timeout={timeout_seconds:g})"
        return errors.StalledError(message, "unavailable")
    # Only the class is named: aiohttp's messages may quote the URL.
    return ModelError(f"the connection was interrupted ({type(error).__name__})", "unavailable")
