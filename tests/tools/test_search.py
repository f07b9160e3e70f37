"""Web search, with each service mocked by a local server that follows its documented responses."""

import pytest
from aiohttp import web

from outlast.core.errors import ToolError, UsageError
from outlast.core.tool import Context
from outlast.tools.web.search import get_search_status, search
from tests.support.fake_website import create_redirect_handler, create_response_handler
from tests.support.fake_website import serve as serve

KEY = "k3y-0123456789abcdef"
SERVICES = {  # the setting of its key or URL, and its path
    "serper": ("SERPER_API_KEY", "/search"),
    "serpapi": ("SERPAPI_KEY", "/search.json"),
    "brave": ("BRAVE_API_KEY", "/res/v1/web/search"),
    "searxng": ("SEARXNG_URL", "/search"),
}


def build_results(link, snippet):
    return [
        {"title": f"Otter &amp; {n}", link: f"https://example.com/{n}", snippet: f"About\n {n}"}
        for n in range(9)
    ]


def build_error_handler(status, body, **options):
    return lambda request: web.json_response(body, status=status, **options)


@pytest.fixture
def start_service(serve, monkeypatch):
    async def start(name, response):
        setting, path = SERVICES[name]
        site = await serve({path: response}, opened=False)  # a configured endpoint is trusted
        monkeypatch.setenv(setting, site.url if name == "searxng" else KEY)
        monkeypatch.setenv(f"OUTLAST_{name.upper()}_URL", site.url)
        return site

    return start


@pytest.mark.parametrize(
    ("name", "response", "expected"),
    [
        (
            "serper",
            {"organic": build_results("link", "snippet")},
            {"X-API-KEY": KEY, "tbs": "qdr:d"},
        ),
        (
            "serpapi",
            {"organic_results": build_results("link", "snippet")},
            {"api_key": KEY, "tbs": "qdr:d"},
        ),
        (
            "brave",
            {"web": {"results": build_results("url", "description")}},
            {"X-Subscription-Token": KEY, "freshness": "pd", "text_decorations": "false"},
        ),
        (
            "searxng",
            {"results": build_results("url", "content")},
            {"format": "json", "time_range": "day"},
        ),
    ],
)
async def test_top_results_are_returned(start_service, name, response, expected):
    site = await start_service(name, response)
    result = await search("C++ & otters #1", recent="day", context=Context("run", "call"))
    assert "<quoted>\n1. Otter & 0\nhttps://example.com/0\nAbout 0\n2. " in result.text
    assert [hit["url"][-1] for hit in result.details["results"]] == list("01234")
    request = site.requests[0]
    sent = {**request.headers, **(await request.json() if name == "serper" else request.query)}
    assert (expected | {"q": "C++ & otters #1"}).items() <= sent.items()
    assert await search("otters") == result.text
    assert get_search_status()[1].endswith(SERVICES[name][0])


@pytest.mark.parametrize(
    ("name", "response"),
    [
        ("serper", {"organic": []}),
        ("serpapi", {"search_metadata": {"status": "Success"}, "error": "Google has no results."}),
        ("brave", {"type": "search"}),
        ("searxng", {"results": [], "unresponsive_engines": []}),
    ],
)
async def test_empty_result_is_not_an_error(start_service, name, response):
    await start_service(name, response)
    assert (await search("xqzzy")).startswith("No results")


@pytest.mark.parametrize(
    ("name", "response", "message"),
    [
        (
            "serper",
            build_error_handler(400, {"message": "Not enough credits"}),
            "Not enough credits",
        ),
        ("serper", "<html>a captive portal", "not the JSON expected"),
        (
            "serpapi",
            build_error_handler(401, {"error": f"Invalid API key {KEY}"}),
            "401.*Invalid API key",
        ),
        ("serpapi", build_error_handler(429, {"error": "x" * 190 + KEY}), "Too Many Requests"),
        ("serpapi", {"search_metadata": {"status": "Error"}, "error": "It broke"}, "It broke"),
        ("serpapi", lambda request: request.transport.abort(), "127.0.0.1"),
        (
            "brave",
            build_error_handler(422, {"error": {"detail": "The token is invalid."}}),
            "token is invalid",
        ),
        ("searxng", create_response_handler(403), "search.formats"),
        ("searxng", {"results": [], "unresponsive_engines": [["bing", "timeout"]]}, "bing"),
    ],
)
async def test_service_error_omits_the_api_key(start_service, name, response, message):
    await start_service(name, response)
    with pytest.raises(ToolError, match=f"failed.*{message}") as raised:
        await search("otters")
    assert KEY[:8] not in str(raised.value)


async def test_short_rate_limit_is_retried(start_service):
    rate_limit_handler = build_error_handler(429, {}, headers={"X-RateLimit-Reset": "0, 1419704"})
    results_body = {"web": {"results": build_results("url", "description")}}
    site = await start_service(
        "brave",
        lambda request: rate_limit_handler(request) if len(site.requests) < 3 else results_body,
    )
    assert "Otter" in await search("otters " * 99)
    assert len(site.requests[0].query["q"].split()) == 50


async def test_neither_trust_nor_the_key_follows_a_redirect(start_service, serve, monkeypatch):
    other_site = await serve({"/": {}}, opened=False)
    await start_service("brave", create_redirect_handler(other_site.url))
    with pytest.raises(ToolError, match="not a public address"):
        await search("otters")
    monkeypatch.setenv("OUTLAST_ALLOW_HOSTS", other_site.host)
    await search("otters")
    assert ["X-Subscription-Token" in request.headers for request in other_site.requests] == [False]


async def test_service_selection(serve, monkeypatch):
    assert get_search_status()[1].startswith("ddgs, with no key")
    monkeypatch.setenv("BRAVE_API_KEY", KEY)
    monkeypatch.setenv("OUTLAST_SEARCH", "ddgs")
    assert get_search_status()[1].startswith("ddgs")
    for service_name, message in {"serper": "needs SERPER_API_KEY", "bing": "Use one of"}.items():
        monkeypatch.setenv("OUTLAST_SEARCH", service_name)
        assert not get_search_status()[0]
        with pytest.raises(UsageError, match=message):
            await search("otters")


async def test_ddgs_distinguishes_no_results_from_a_block(serve, monkeypatch):
    """The real library, with one engine, which is pointed at a local page."""
    from ddgs.engines import ENGINES

    async def handle_search(request):
        results_body = """<div class="result__body"><h2>Otters</h2>
        <a href="https://example.com/otters">All about otters</a></div>"""
        return "<p>None</p>" if "xqzzy" in request.raw_path + await request.text() else results_body

    site = await serve({"/": handle_search})
    duckduckgo = ENGINES["text"]["duckduckgo"]
    monkeypatch.setattr(duckduckgo, "search_url", site.url)
    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": duckduckgo})
    assert "1. Otters\nhttps://example.com/otters\nAll about otters" in await search("otters")
    assert (await search("xqzzy")).startswith("No results")
    site.pages["/"] = create_response_handler(403)
    with pytest.raises(ToolError, match="refuse its requests"):
        await search("otters")
    site.pages["/"] = lambda request: request.transport.abort()
    with pytest.raises(ToolError, match="could not be reached"):
        await search("otters")
