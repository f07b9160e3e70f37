"""Web sites on loopback, which replace real ones."""

import asyncio
import os
import socket
import ssl
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import trustme
from aiohttp import web


class FakeWebsite:
    """`pages` maps a path to HTML, to JSON, or to a function of the request."""

    def __init__(self, pages):
        self.pages = pages
        self.requests = []
        self.connections = set()

    async def handle(self, request):
        await request.read()
        self.requests.append(request)
        self.connections.add(request.protocol)
        page = self.pages.get(request.path)
        if callable(page):
            page = page(request)
            page = await page if asyncio.iscoroutine(page) else page
        if isinstance(page, str):
            return web.Response(text=page, content_type="text/html")
        if isinstance(page, dict | list):
            return web.json_response(page)
        return web.Response(status=404) if page is None else page


def create_response_handler(status=200, **options):
    return lambda request: web.Response(status=status, **options)


def create_redirect_handler(location):
    return create_response_handler(302, headers={"Location": location})


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def resolve_loopback_only(host, *args, real=socket.getaddrinfo, **kwargs):
    """Names under `.test` are this machine, and no other name exists."""
    if host in ("localhost", "127.0.0.1") or str(host).endswith(".test"):
        return real("127.0.0.1", *args, **kwargs)
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


def create_certificate():
    """A server's TLS context, and the file of the authority that signed it."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "shop.test").configure_cert(tls)
    authority.cert_pem.write_to_path("authority.pem")
    return tls, str(Path("authority.pem").absolute())


@pytest.fixture
async def serve(monkeypatch):
    """Start a site. An `opened` one is added to OUTLAST_ALLOW_HOSTS."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SEARXNG_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)

    async def start(pages, opened=True, tls=None):
        site = FakeWebsite(pages)
        server = web.Server(site.handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        site.port = runner.addresses[0][1]
        site.host = f"127.0.0.1:{site.port}"
        site.url = f"{'https' if tls else 'http'}://{site.host}"
        if opened:
            monkeypatch.setenv("OUTLAST_ALLOW_HOSTS", site.host, prepend=",")
        return site

    async with AsyncExitStack() as stack:
        yield start
