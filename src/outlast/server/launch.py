"""Binding a port and serving the app with uvicorn."""

import asyncio
import errno
import logging
import secrets
import socket
import threading
import webbrowser
from collections.abc import Callable
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI

from outlast.core.errors import UsageError
from outlast.server.auth import MAX_REQUEST_BYTES

FIRST_PORT = 8000
_TICKET_LIFETIME_SECONDS = 120


def create_listener(host: str, port: int | None) -> socket.socket:
    """Return a listening socket. If `port` is None, use the first free port from FIRST_PORT."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    candidate_ports = range(FIRST_PORT, FIRST_PORT + 100) if port is None else [port]
    for candidate_port in candidate_ports:
        try:
            listener = socket.create_server((host, candidate_port), family=family)
            # Accepted connections inherit this option.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
        except (OSError, OverflowError) as error:
            last_error = error
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                break
    reason = str(getattr(last_error, "strerror", None) or last_error).partition(" (while")[0]
    raise UsageError(
        f"Can't listen on {host}, port {candidate_port} ({reason}). Pass another --port or --host."
    )


def build_uvicorn_config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=1,
        ws="wsproto",
        # Up to this size, an oversized message gets an error event instead of a disconnect.
        ws_max_size=2 * MAX_REQUEST_BYTES,
        ws_per_message_deflate=False,
    )


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for records about streams cancelled at shutdown, which is expected."""
    is_cancelled = record.exc_info and record.exc_info[0] is asyncio.CancelledError
    return not is_cancelled and "graceful shutdown" not in str(record.msg)


def _open_browser(app: FastAPI, base_url: str) -> None:
    """Open the chat with a single-use ticket, since other users can read a command line."""
    ticket = secrets.token_hex(24)
    app.state.tickets.add(ticket)
    asyncio.get_running_loop().call_later(
        _TICKET_LIFETIME_SECONDS, app.state.tickets.discard, ticket
    )
    # Use a thread, since some browsers block until they are closed.
    threading.Thread(
        target=webbrowser.open, args=[f"{base_url}#ticket={ticket}"], daemon=True
    ).start()


async def run_server(
    app: FastAPI, listener: socket.socket, announce: Callable[[str], None], open_browser: bool
) -> None:
    """Serve `app` until a signal arrives.

    `announce` receives the link. The token is in its fragment, which a browser never transmits.
    """
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    logging.getLogger("uvicorn.error").addFilter(_should_log)
    # Open the service before uvicorn starts, so that a journal error has no traceback.
    await app.state.service.open()
    address = f"[{host}]" if ":" in host else host
    base_url = f"http://{address}:{port}/"
    link = f"{base_url}#token={quote(app.state.token, safe='')}"
    asyncio.get_running_loop().call_soon(announce, link)
    if open_browser:
        _open_browser(app, base_url)
    await uvicorn.Server(build_uvicorn_config(app)).serve([listener])
