"""The checks of every request, and security headers. Agents execute tools, so none is anonymous."""

import ipaddress
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.core.errors import UsageError
from outlast.core.messages import generate_id
from outlast.core.text import truncate_to_line
from outlast.server.authenticator import Authenticator
from outlast.server.caller import Caller
from outlast.server.errors import build_error_response
from outlast.server.origins import is_allowed_origin
from outlast.system import redaction
from outlast.system.files import write_atomically
from outlast.system.settings import get_data_directory, get_setting

MAX_REQUEST_BYTES = 48 << 20
REQUEST_TOO_LARGE_MESSAGE = (
    f"The request exceeds {MAX_REQUEST_BYTES >> 20} MB. Split it into smaller requests."
)

_CALLER_KEY = "outlast.caller"
# The pages' code contains no user data, and a preview's path contains its own credential.
_PUBLIC_PATHS = re.compile(r"/|/docs|/static/.*|/preview/.*")
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types markup"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def resolve_token(explicit_token: str | None) -> str:
    token = explicit_token or get_setting("OUTLAST_TOKEN") or _load_or_create_token()
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError(
            "The token (`token` or OUTLAST_TOKEN) must be printable ASCII without spaces."
        )
    redaction.register_credentials(token)
    return token


def find_token_file(explicit_token: str | None) -> Path | None:
    """Return the file that has the token, or None if an argument or OUTLAST_TOKEN sets it."""
    return None if explicit_token or get_setting("OUTLAST_TOKEN") else _get_token_path()


def _get_token_path() -> Path:
    return get_data_directory() / "token"


def _load_or_create_token() -> str:
    token_path = _get_token_path()
    try:
        if not (token_path.exists() and token_path.read_bytes().strip()):
            token_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(token_path, f"token-{generate_id()}", mode=0o600) as token_file:
                token_file.write(secrets.token_hex(24).encode())
        token_path.chmod(0o600)
        return token_path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot use the token file {token_path} ({error}). Set OUTLAST_TOKEN instead."
        ) from None


def _get_routing_path(scope: Scope) -> str:
    """Return the decoded request path, with percent-encoded slashes still encoded."""
    parts = [unquote(part) for part in (scope.get("raw_path") or b"").split(b"/")]
    if "/".join(parts) != scope["path"]:
        parts = scope["path"].split("/")
    return "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)


def _get_app_path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _is_public_request(scope: Scope) -> bool:
    return scope["type"] == "http" and bool(_PUBLIC_PATHS.fullmatch(_get_app_path(scope)))


def get_caller(scope: Scope) -> Caller | None:
    """Return the caller that AuthMiddleware identified, or None for a public path."""
    return scope.get(_CALLER_KEY)


class AuthMiddleware:
    """Validates the Host, Origin, credentials and size of every request and WebSocket."""

    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        hosts: Collection[str] | None,
        origins: Collection[str],
    ) -> None:
        """If `hosts` is None, any host name is allowed."""
        self._app = app
        self._authenticator = authenticator
        self._hosts = None if hosts is None else {"localhost", *map(str.lower, hosts)}
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_REQUEST_BYTES:
                raise HTTPException(413, REQUEST_TOO_LARGE_MESSAGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            caller = await self._check_request(scope, Headers(scope=scope))
        except HTTPException as rejection:
            if scope["type"] == "http":
                response = build_error_response(rejection, None)
                return await response(scope, receive, send_with_headers)
            return await send({"type": "websocket.close", "code": 1008})
        app_scope = {**scope, "path": _get_routing_path(scope), _CALLER_KEY: caller}
        return await self._app(app_scope, receive_with_limit, send_with_headers)

    async def _check_request(self, scope: Scope, headers: Headers) -> Caller | None:
        host = headers.get("host", "").lower()
        content_length = headers.get("content-length", "")
        host_name = re.sub(r":\d+$", "", host).strip("[]")
        if not self._is_allowed_host(host_name):
            hint = "Use the server's IP address, or add the name to OUTLAST_SERVER_NAMES."
            raise HTTPException(403, f"Host '{truncate_to_line(host_name)}' is not allowed. {hint}")
        if _is_public_request(scope):
            return None
        if not is_allowed_origin(scope, headers, self._origins):
            hint = "Add the page's origin to create_app(allowed_origins=)."
            raise HTTPException(403, f"This cross-origin request is not allowed. {hint}")
        accepts_ticket = _get_app_path(scope) == "/api/token"
        caller = await self._authenticator.identify_caller(scope, accepts_ticket)
        if content_length.isdecimal() and int(content_length) > MAX_REQUEST_BYTES:
            raise HTTPException(413, REQUEST_TOO_LARGE_MESSAGE)
        return caller

    def _is_allowed_host(self, name: str) -> bool:
        """Return True for a configured name or any IP address. DNS rebinding needs a name."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return self._hosts is None or name in self._hosts
