"""How the filtering proxy forwards the head of a response."""

import asyncio

import pytest

from outlast.net.filtering_proxy import FilteringProxy
from tests.tools.test_proxy import send_raw_request

EARLY_HINTS = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"


async def fetch_through_proxy(response):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response.encode())
        writer.close()

    async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with FilteringProxy(extra_hosts=[("127.0.0.1", port)]).listen() as proxy:
            return await send_raw_request(proxy, f"GET http://127.0.0.1:{port}/ HTTP/1.1\r\n\r\n")


@pytest.mark.parametrize("interim", ["", EARLY_HINTS])
@pytest.mark.parametrize("status", ["HTTP/1.1 200 OK", "HTTP/1.0 404 Gone", "HTTP/1.1 101 Up"])
async def test_only_connection_headers_are_replaced(interim, status):
    head = f"{interim}{status}\r\nX-Name: café\r\n"
    response = await fetch_through_proxy(f"{head}Keep-Alive: 5\r\nProxy-Status: a\r\n\r\nbody")
    assert response == f"{head}Connection: close\r\n\r\nbody"


async def test_a_malformed_response_gets_502():
    assert (await fetch_through_proxy("not HTTP\r\n\r\n")).startswith("HTTP/1.1 502")
