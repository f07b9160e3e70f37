import asyncio

import aiohttp
import pytest

from outlast.net.filtering_proxy import FilteringProxy
from tests.support.fake_website import serve as serve


@pytest.fixture
async def proxy():
    async with FilteringProxy().listen() as proxy:
        yield proxy


async def send_and_read(streams, request):
    reader, writer = streams
    writer.write(request.encode())
    response = await reader.read()
    writer.close()
    return response.decode()


async def send_raw_request(proxy, request):
    port = int(proxy.url.rpartition(":")[2])
    return await send_and_read(await asyncio.open_connection("127.0.0.1", port), request)


async def test_each_request_goes_to_its_own_host(serve, proxy):
    first, second = await serve({"/a b": "first"}), await serve({"/": "second"})
    async with aiohttp.ClientSession(proxy=proxy.url) as session:
        async with session.post(f"{first.url}/a%20b?c=%2F", data=b"x" * 300_000) as response:
            assert await response.text() == "first"
        async with session.get(second.url) as response:
            assert await response.text() == "second"
    assert first.requests[0].raw_path == "/a%20b?c=/"
    assert len(await first.requests[0].read()) == 300_000


async def test_tunnel_relays_raw_bytes(serve, proxy):
    site = await serve({"/": "inside"})
    response = await send_raw_request(
        proxy, f"CONNECT {site.host} HTTP/1.1\r\n\r\nGET / HTTP/1.0\r\n\r\n"
    )
    assert response.startswith("HTTP/1.1 200 Connection established")
    assert response.endswith("inside")


@pytest.mark.parametrize("line", ["CONNECT {}", "GET http://{}/"])
async def test_blocked_host_gets_403(serve, proxy, line):
    site = await serve({"/": "secret"}, opened=False)
    response = await send_raw_request(proxy, f"{line.format(site.host)} HTTP/1.1\r\n\r\n")
    assert response.startswith("HTTP/1.1 403")
    assert f"OUTLAST_ALLOW_HOSTS={site.host}" in response
    assert not site.requests


@pytest.mark.parametrize("line", ["GET / HTTP/1.1", "nonsense", "GET ftp://localhost/ HTTP/1.1"])
async def test_invalid_proxy_request_gets_400(proxy, line):
    assert (await send_raw_request(proxy, f"{line}\r\n\r\n")).startswith("HTTP/1.1 400")


async def test_extra_hosts_are_allowed(serve):
    site = await serve({"/": "index"}, opened=False)
    async with FilteringProxy(extra_hosts=[("127.0.0.1", site.port)]).listen() as proxy:
        assert (await send_raw_request(proxy, f"GET {site.url}/ HTTP/1.0\r\n\r\n")).endswith(
            "index"
        )


async def test_tunnel_is_chained_through_the_upstream_proxy(serve, proxy, monkeypatch):
    async def serve_upstream_proxy(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(
            b"HTTP/1.1 200 OK\r\n\r\nfrom afar" if len(heads) == 1 else b"HTTP/1.1 407 No\r\n\r\n"
        )
        writer.close()

    heads, request = [], "CONNECT far.example:443 HTTP/1.1\r\n\r\n"
    async with await asyncio.start_server(serve_upstream_proxy, "127.0.0.1", 0) as server:
        monkeypatch.setenv("ALL_PROXY", f"me:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}")
        assert (await send_raw_request(proxy, request)).endswith("from afar")
        assert "the proxy answered 407" in await send_raw_request(proxy, request)
    assert heads[0].startswith("CONNECT far.example:443 ")
    assert "Proxy-Authorization: Basic bWU6cHc=" in heads[0]
