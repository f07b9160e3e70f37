"""Requests to external JSON APIs, with readable error messages."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from yarl import URL

from outlast.core.errors import ToolError, UsageError
from outlast.core.text import truncate_to_line
from outlast.system import redaction
from outlast.system.settings import get_setting
from outlast.tools.web.fetch import Download, fetch, format_status_line, parse_web_url

_DELAY_SECONDS = re.compile(r"\d{1,5}\b")
_MAX_ATTEMPTS = 4


class ServiceError(ToolError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(redaction.redact_secrets(message))
        self.status = status


def parse_endpoint(text: str, name: str) -> URL:
    """Parse the URL that the user configured as `name`. Errors omit it: it may hold a password."""
    try:
        url = parse_web_url(text)
    except ToolError:
        raise UsageError(f"{name} must be an http or https URL.") from None
    redaction.register_credentials(url.password)
    return url


def get_base_url(name: str, default: str) -> URL:
    return parse_endpoint(get_setting(name) or default, name)


async def request_json[T](
    service: str,
    url: URL,
    response_type: type[T],
    headers: Mapping[str, str] | None = None,
    json: object = None,
    max_retry_delay_seconds: int = 2,
) -> T:
    """Request `url` and decode the JSON response as `response_type`.

    The user configured the endpoint, so the address policy does not apply. HTTP 429 is retried
    after the delay that it requests, if that is at most `max_retry_delay_seconds`.
    """
    headers = {"Accept": "application/json", **(headers or {})}
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            response = await fetch(url, trusted=True, headers=headers, json=json)
        except ToolError as error:
            raise ServiceError(f"{service} failed: {error}") from None
        # Concurrent calls can exceed a rate limit of one request per second.
        retry_after = response.headers.get("Retry-After") or response.headers.get(
            "X-RateLimit-Reset", ""
        )
        delay = _DELAY_SECONDS.match(retry_after) if response.status == 429 else None
        if not delay or int(delay[0]) > max_retry_delay_seconds or attempt == _MAX_ATTEMPTS:
            break
        await asyncio.sleep(int(delay[0]))
    if response.status >= 300:
        raise ServiceError(f"{service} failed: {_format_error_response(response)}", response.status)
    try:
        return msgspec.json.decode(response.body, type=response_type)
    except ValueError, RecursionError:
        raise ServiceError(f"{service} failed: its reply was not the JSON expected.") from None


def _format_error_response(response: Download) -> str:
    message: Any = None
    with suppress(ValueError, RecursionError):
        message = msgspec.json.decode(response.body)
    while isinstance(message, dict):
        message = next(
            filter(None, map(message.get, ("reason", "message", "detail", "error"))), None
        )
    # Redact before truncating, which could otherwise leave part of a secret.
    detail = (
        f": {truncate_to_line(redaction.redact_secrets(message), 200).rstrip('.')}"
        if isinstance(message, str)
        else ""
    )
    return f"{format_status_line(response.status)}{detail}."
