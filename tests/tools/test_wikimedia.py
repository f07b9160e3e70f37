import asyncio

import pytest
from aiohttp import web

from outlast.core.errors import ToolError
from outlast.tools import read_page, wikipedia
from tests.support.fake_website import create_redirect_handler, create_response_handler
from tests.support.fake_website import serve as serve


async def test_contact_is_sent_only_to_wikimedia(serve, monkeypatch):
    pages = {
        "/": create_redirect_handler("http://wikipedia.org.example/end"),
        "/end": "<p>Text</p>",
    }
    proxy = await serve(pages, opened=False)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("OUTLAST_CONTACT", "me@example.com")
    await read_page("http://de.wikipedia.org/")
    first, second = (request.headers["User-Agent"] for request in proxy.requests)
    assert first.startswith("OutlastBot/") and "(me@example.com)" in first
    assert "me@example.com" not in second


async def test_rate_limit_error_names_the_missing_setting(serve, monkeypatch):
    rate_limit_handler = create_response_handler(429, headers={"Retry-After": "3600"})
    site = await serve({"/": rate_limit_handler, "/w/api.php": rate_limit_handler}, opened=False)
    monkeypatch.setenv("OUTLAST_WIKIPEDIA_URL", site.url)
    monkeypatch.setenv("HTTP_PROXY", site.url)
    for call in (wikipedia("otter"), read_page("http://commons.wikimedia.org/")):
        with pytest.raises(ToolError, match=r"429.*OUTLAST_CONTACT"):
            await call
    assert len(site.requests) == 2
    monkeypatch.setenv("OUTLAST_CONTACT", "me@example.com")
    with pytest.raises(ToolError, match=r"Too Many Requests\.$"):
        await wikipedia("otter")


async def test_retry_after_is_respected(serve, monkeypatch):
    responses = [web.Response(status=429, headers={"Retry-After": "39"}), {}]
    site = await serve({"/w/api.php": lambda request: responses.pop(0)}, opened=False)
    monkeypatch.setenv("OUTLAST_WIKIPEDIA_URL", site.url)
    delays, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: delays.append(seconds) or sleep(0))
    assert (await wikipedia("otter")).startswith("No results")
    assert 39 in delays


async def test_at_most_three_requests_are_concurrent(serve, monkeypatch):
    site = await serve({"/w/api.php": {}}, opened=False)
    monkeypatch.setenv("OUTLAST_WIKIPEDIA_URL", site.url)
    await asyncio.gather(*(wikipedia(f"otter {index}") for index in range(10)))
    assert len(site.requests) == 10
    assert len(site.connections) <= 3
