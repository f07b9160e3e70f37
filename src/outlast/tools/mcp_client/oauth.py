"""OAuth sign-in to MCP servers.

The SDK runs the flows. It refreshes tokens under a lock in the store, which processes share.
"""

import shlex
from collections.abc import Sequence
from contextlib import suppress

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthUnavailableError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from outlast.core.errors import OutlastError, UsageError
from outlast.core.text import truncate_to_line
from outlast.system import redaction
from outlast.system.settings import get_data_directory
from outlast.tools.mcp_client.config import ServerConfig
from outlast.tools.mcp_client.http_client import create_http_client

DEFAULT_REDIRECT_URI = "http://127.0.0.1:8976/callback"
"""For a pre-registered client. A dynamically registered one uses a free port."""


class _TokenStore(FileOAuthStore):
    """The SDK's owner-only SQLite store. Every secret that passes is registered for redaction."""

    def __init__(self) -> None:
        self._directory = get_data_directory() / "mcp"
        super().__init__(self._directory, encryption_key=None)

    async def get(self, key: StoreKey) -> str | None:
        if not self._directory.exists():  # a server without sign-in must not need a writable home
            return None
        value = await super().get(key)
        _register_secrets(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        _register_secrets(key, value)
        self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return await super().compare_and_set(key, expected, value, ttl)


def _register_secrets(key: StoreKey, value: str | None) -> None:
    if key.kind != "tokens" or not value:
        return
    with suppress(ValueError):  # the SDK ignores an invalid value too
        if tokens := StoredTokens.model_validate_json(value).tokens:
            client_secret = tokens.client.client_secret if tokens.client else None
            for secret in (tokens.access_token, tokens.refresh_token, client_secret):
                redaction.register_credentials(secret)


def create_auth(server: ServerConfig) -> UserAuth | None:
    """Return an auth that never opens a browser, or None if `server` has its own credentials."""
    has_header = any(name.lower() == "authorization" for name in server.headers)
    if has_header or httpx2.URL(server.url).userinfo:
        return None
    return _create_user_auth(server.url)


def _create_user_auth(url: str, settings: ServerSettings | None = None) -> UserAuth:
    url = str(httpx2.URL(url))  # the store's key: lowercase host, no default port
    app = OAuthApp(
        "Outlast",
        store=_TokenStore(),
        server_settings={url: settings} if settings else None,
        http_client_factory=create_http_client,
    )
    return app.auth(url, user_id="local")


async def log_in(
    url: str,
    scopes: Sequence[str] = (),
    client_id: str | None = None,
    client_secret: str | None = None,
    redirect_uri: str | None = None,
) -> None:
    """Run the authorization code flow in the browser, and store the tokens.

    Args:
        scopes: Requested in addition to those that the server suggests and those already granted.
        client_id: A pre-registered client. Without one, the client registers dynamically.
    """
    try:
        client = None
        if client_id:
            issuer = (await _create_user_auth(url).discover()).authorization_server.issuer
            client = RegisteredClient(
                issuer=issuer, client_id=client_id, client_secret=client_secret
            )
            redirect_uri = redirect_uri or DEFAULT_REDIRECT_URI
        settings = ServerSettings(
            client=client, redirect_uri=redirect_uri, allow_fixed_redirect_uri=bool(redirect_uri)
        )
        auth = _create_user_auth(url, settings)
        step_up = {"error": "insufficient_scope", "scope": " ".join(scopes)}
        challenge = Challenge(server_url=auth.server_url, params=step_up) if scopes else None
        await authorize_in_browser(auth, challenge)
        if client_secret and (tokens := await auth.get_tokens()) and tokens.client:
            # The SDK omits a secret that is in its settings, but a refresh in a run needs it.
            client = tokens.client.model_copy(update={"client_secret": client_secret})
            await _create_user_auth(url).set_tokens(tokens.model_copy(update={"client": client}))
    except PreRegistrationRequiredError as error:
        raise UsageError(
            f"{error.issuer} does not register clients dynamically. Register an OAuth application "
            f"there with the redirect URI {redirect_uri or DEFAULT_REDIRECT_URI}, and run: "
            f"outlast mcp login {shlex.quote(url)} --client-id ID"
        ) from None
    except OAuthError as error:
        raise OutlastError(f"The sign-in to {url} failed: {_format_cause(error)}") from None
    except ValueError as error:
        raise UsageError(f"The sign-in to {url} has an invalid option: {error}") from None


async def log_out(url: str) -> bool | None:
    """Delete the tokens. Return whether the server revoked them, or None if there were none."""
    auth = _create_user_auth(url)
    try:
        had_tokens = await auth.get_tokens() is not None
        is_revoked = await auth.delete_tokens()
    except OAuthError as error:
        raise OutlastError(f"The sign-out from {url} failed: {_format_cause(error)}") from None
    return is_revoked if had_tokens else None


def format_error(error: OAuthError, url: str) -> str:
    """Describe a request's authorization error, in a sentence whose subject is the server."""
    command = ["outlast", "mcp", "login", url]
    if isinstance(error, OAuthUnavailableError):
        return f"can't be authorized at the moment: {_format_cause(error)} Try again later."
    if not isinstance(error, AuthorizationRequiredError):
        return f"can't be authorized: {_format_cause(error)} Run `{shlex.join(command)}`."
    if error.challenge and error.challenge.insufficient_scope:
        command += [f"--scope={scope}" for scope in error.challenge.scopes]
        return f"needs a sign-in with more scopes (HTTP 403). Run `{shlex.join(command)}`."
    if error.reason == "no_tokens":
        return (
            f"needs a sign-in (HTTP 401). Run `{shlex.join(command)}`, "
            "or give its API key in `headers`."
        )
    return f"needs a new sign-in: {_format_cause(error)} Run `{shlex.join(command)}`."


def _format_cause(error: OAuthError) -> str:
    if error.reason == "insecure_server_url":  # the SDK's message names its own options
        return "OAuth requires an https:// URL, except on a loopback address."
    detail = error.description or error.__cause__
    return truncate_to_line(f"{error} ({detail})" if detail else str(error), 250) + "."
