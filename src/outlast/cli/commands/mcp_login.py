"""`outlast mcp login` and `outlast mcp logout`."""

import asyncio

from outlast.cli.output import print_status
from outlast.core.errors import UsageError
from outlast.net.urls import validate_url
from outlast.system import redaction
from outlast.system.extras import require_extra
from outlast.system.settings import get_setting

with require_extra("mcp"):
    from outlast.tools.mcp_client import oauth


def log_in(
    url: str,
    /,
    *,
    scope: list[str] | None = None,
    client_id: str | None = None,
    client_secret_env: str | None = None,
    redirect_uri: str | None = None,
) -> None:
    """Sign in to an MCP server with OAuth, in the browser.

    Args:
        url: The server's URL, as it is passed to `mcp()`.
        scope: A scope to request, besides those that the server suggests. Repeat it for several.
        client_id: A pre-registered OAuth client, for a server without dynamic registration.
        client_secret_env: The environment variable that holds that client's secret.
        redirect_uri: The loopback URI for the callback, such as http://127.0.0.1:8976/callback.
    """
    url = _validate_url(url)
    client_secret = get_setting(client_secret_env) if client_secret_env else None
    if client_secret_env and not (client_id and client_secret):
        raise UsageError(
            "--client-secret-env requires --client-id, and must name a variable that is set."
        )
    redaction.register_credentials(client_secret)
    asyncio.run(oauth.log_in(url, scope or (), client_id, client_secret, redirect_uri))
    print_status(redaction.redact_secrets(f"Signed in to {url}."))


def log_out(url: str, /) -> None:
    """Delete an MCP server's tokens, and ask the server to revoke them.

    Args:
        url: The URL that was passed to `outlast mcp login`.
    """
    url = _validate_url(url)
    messages = {
        True: f"Signed out of {url}.",
        False: f"Deleted the tokens for {url}. The server did not confirm that it revoked them.",
        None: f"No tokens are stored for {url}.",
    }
    print_status(redaction.redact_secrets(messages[asyncio.run(oauth.log_out(url))]))


def _validate_url(url: str) -> str:
    validate_url(url.strip(), "The MCP server's URL")
    return url.strip()
