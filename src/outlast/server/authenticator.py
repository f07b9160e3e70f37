"""Identification of a request's caller, by the server's token or the application's function."""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.types import Scope

from outlast.core.metadata import is_same_metadata
from outlast.runtime.validation import validate_metadata
from outlast.server.caller import OPERATOR, Caller
from outlast.system.threads import call_user_function

logger = logging.getLogger(__name__)

type Identity = Mapping[str, Any] | Caller | None
type Authenticate = Callable[[Request], Identity | Awaitable[Identity]]

_REAUTHENTICATION_INTERVAL_SECONDS = 1.0
_TOKEN_SUBPROTOCOL_PREFIX = "token."
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Authenticator:
    def __init__(self, token: str, tickets: set[str], authenticate: Authenticate | None) -> None:
        """Each of `tickets` can be exchanged for `token` exactly once."""
        self._token = token.encode()
        self._tickets = tickets
        self._authenticate = authenticate

    async def identify_caller(self, scope: Scope, accepts_ticket: bool = False) -> Caller:
        """Return the caller of a request or a WebSocket, or raise HTTPException."""
        request = _build_request(scope)
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        if accepts_ticket and credential in self._tickets:
            self._tickets.remove(credential)
            return OPERATOR
        is_token = secrets.compare_digest(credential.strip().encode(), self._token)
        if is_token and scheme.lower() == "bearer":
            return OPERATOR
        if not self._authenticate:
            hint = "Send 'Authorization: Bearer TOKEN', with the token in the server's link."
            raise HTTPException(401, f"The token is missing or invalid. {hint}", _CHALLENGE)
        try:
            caller = _convert_to_caller(await call_user_function(self._authenticate, request))
        except HTTPException:
            raise
        except Exception:
            logger.exception("The authenticate function failed")
            raise HTTPException(
                500, "The application's authenticate function failed. See the server's log."
            ) from None
        if not caller:
            raise HTTPException(401, "The credentials are missing or invalid.", _CHALLENGE)
        return caller


class Reauthenticator:
    """Authenticates an open connection again, since its credentials may have been revoked."""

    def __init__(self, connection: HTTPConnection, caller: Caller) -> None:
        self._connection = connection
        self._caller = caller
        self._verified_at = time.monotonic()
        self._lock = asyncio.Lock()

    async def refresh_caller(self) -> Caller:
        """Return the current caller. Raise HTTPException unless it sees what the first one did."""
        authenticator: Authenticator = self._connection.app.state.authenticator
        caller = await authenticator.identify_caller(self._connection.scope)
        is_same_scope = is_same_metadata(caller.required_metadata, self._caller.required_metadata)
        if not is_same_scope or caller.can_inspect != self._caller.can_inspect:
            raise HTTPException(401, "The caller's access has changed. Connect again.", _CHALLENGE)
        self._verified_at = time.monotonic()
        return caller

    async def verify_caller(self) -> None:
        """Like `refresh_caller`, but skipped shortly after one. Call it before sending data."""
        async with self._lock:
            if time.monotonic() - self._verified_at >= _REAUTHENTICATION_INTERVAL_SECONDS:
                await self.refresh_caller()


def _build_request(scope: Scope) -> Request:
    """Return the request without its body. For a WebSocket, that is the handshake.

    A browser can't set headers on a WebSocket, so it offers a bearer token as a subprotocol.
    """
    if scope["type"] == "http":
        return Request(scope)
    headers = list(scope["headers"])
    for subprotocol in scope.get("subprotocols", ()):
        if subprotocol.startswith(_TOKEN_SUBPROTOCOL_PREFIX):
            with suppress(ValueError):
                encoded_token = subprotocol.removeprefix(_TOKEN_SUBPROTOCOL_PREFIX)
                token = base64.urlsafe_b64decode(encoded_token, padded=False)
                headers.insert(0, (b"authorization", b"Bearer " + token))
    scheme = "https" if scope.get("scheme") == "wss" else "http"
    return Request({**scope, "type": "http", "method": "GET", "scheme": scheme, "headers": headers})


def _convert_to_caller(identity: Identity) -> Caller | None:
    if identity is None:
        return None
    caller = identity if isinstance(identity, Caller) else Caller(identity)
    caller = replace(caller, metadata=validate_metadata(caller.metadata) or {})
    # An empty scope would match every run, and {"user": None} would pool all anonymous callers.
    if all(value in (None, "") for value in caller.required_metadata.values()):
        logger.warning(
            "authenticate returned %r, which identifies no one, so the request was refused. "
            "Return a value such as {'user': ID}, or None.",
            caller.required_metadata,
        )
        return None
    return caller
