import os

import pytest
from yarl import URL

from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.tools.mcp_client.http_client import create_http_client
from tests.support.fake_website import serve as serve

PROXY = "http://proxy.example:3128"


@pytest.mark.parametrize(
    ("no_proxy", "direct_url", "proxied_url"),
    [
        ("10.0.0.0/8", "http://10.2.3.4:8000", "http://11.0.0.1"),
        ("10.1.2.3/16", "https://10.1.200.1", "http://10.2.0.1"),
        ("10.0.0.0/8", "http://10.0.0.1", "http://10.0.0.1.example"),
        ("10.0.0.0/8:81", "http://10.0.0.1:81", "http://10.0.0.1"),
        ("192.168.*", "http://192.168.1.5", "http://192.169.1.5"),
        ("10.0.0.1,0.2", "http://10.0.0.1", "http://10.0.0.2"),
        ("fd00::/8", "http://[fd12::1]:8000", "http://[fe80::1]"),
        ("[fd00::]/8", "http://[fd12::1]", "http://10.0.0.1"),
        ("FD00:0::1", "http://[fd00::1]", "http://[fd00::2]"),
        ("[fd00::1]:81", "http://[fd00::1]:81", "http://[fd00::1]"),
        ("*.corp.example", "http://a.b.corp.example", "http://notcorp.example"),
        ("*.corp.example:443", "https://a.corp.example", "http://a.corp.example"),
        (".corp.example", "http://corp.example", "http://corp.example.com"),
        ("Corp.Example.", "http://a.corp.example.", "http://notcorp.example"),
        ("bücher.example", "http://xn--bcher-kva.example", "http://bucher.example"),
        ("http://corp.example/", "http://corp.example", "https://corp.example"),
        ('"a.example , b.example;c.example"', "http://c.example", "http://d.example"),
        ("10.0.0.0/99,[,:,.,a:b,,b.example", "http://b.example", "http://10.0.0.1"),
    ],
)
def test_no_proxy_entry_matches_only_its_hosts(no_proxy, direct_url, proxied_url, monkeypatch):
    monkeypatch.setattr(os, "environ", {"ALL_PROXY": PROXY, "NO_PROXY": no_proxy})
    assert select_upstream_proxy(URL(direct_url)) is None
    assert select_upstream_proxy(URL(proxied_url)) == URL(PROXY)


def test_asterisk_in_a_list_disables_the_proxy(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ALL_PROXY": PROXY, "no_proxy": "a.example, *"})
    assert select_upstream_proxy(URL("https://b.example")) is None


async def test_mcp_client_follows_the_same_rules(serve, monkeypatch):
    proxy, server = await serve({"/": "proxied"}), await serve({"/": "direct"})
    url = f"http://0.0.0.0:{server.port}/"  # reaches the server, but is not a loopback address
    monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@{proxy.host}")
    async with create_http_client() as client:
        assert (await client.get(url)).text == "proxied"
        assert (await client.get(server.url)).text == "direct"
        monkeypatch.setenv("NO_PROXY", "0.0.0.0/8")
        assert (await client.get(url)).text == "direct"
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cHc="
