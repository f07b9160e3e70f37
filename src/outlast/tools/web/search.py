"""The `search` tool, which uses the configured search service, or else ddgs."""

import html
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from yarl import URL
lazy from ddgs.ddgs import DDGS

from outlast.core.errors import ToolError, UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, ToolResult, tool
from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.system import extras, redaction
from outlast.system.settings import get_setting
from outlast.system.threads import run_in_thread
from outlast.tools.web.json_api import ServiceError, get_base_url, parse_endpoint, request_json
from outlast.tools.web.untrusted_text import Hit, format_search_results

MAX_RESULTS = 5
_MAX_SNIPPET_LENGTH = 250
_PROBE_QUERY = "how to boil an egg step by step"


class _Query(NamedTuple):
    text: str
    recent: str
    """A period such as "week", or empty."""
    run_id: str | None

    def build_period_parameter(self, name: str, template: str) -> dict[str, str]:
        """Return the parameter `name` that limits results to the period, or {} if there is none."""
        return {name: template.format(self.recent)} if self.recent else {}


def _parse_hits(items: Any, url_key: str, snippet_key: str) -> list[Hit]:
    def clean_text(text: object, limit: int) -> str:
        return truncate_to_line(html.unescape(str(text or "")), limit)

    return [
        Hit(
            clean_text(item.get("title"), 120),
            "".join(item[url_key].split()),
            clean_text(
                " — ".join(filter(None, [item.get("date"), item.get(snippet_key)])),
                _MAX_SNIPPET_LENGTH,
            ),
        )
        for item in items or ()
        if str(item.get(url_key)).startswith(("http://", "https://"))
    ]


async def _search_serper(key: str, query: _Query) -> list[Hit]:
    url = get_base_url("OUTLAST_SERPER_URL", "https://google.serper.dev") / "search"
    body = {"q": query.text} | query.build_period_parameter("tbs", "qdr:{:.1}")
    response = await request_json("Serper", url, Json, {"X-API-KEY": key}, body)
    answer_box = response.get("answerBox") or {}
    answer = _parse_hits(
        [answer_box | {"snippet": answer_box.get("answer") or answer_box.get("snippet")}],
        "link",
        "snippet",
    )
    return answer + _parse_hits(response.get("organic"), "link", "snippet")


async def _search_serpapi(key: str, query: _Query) -> list[Hit]:
    url = get_base_url("OUTLAST_SERPAPI_URL", "https://serpapi.com") / "search.json"
    parameters = {"engine": "google", "q": query.text, "api_key": key}
    response = await request_json(
        "SerpApi", url % (parameters | query.build_period_parameter("tbs", "qdr:{:.1}")), Json
    )
    # SerpApi also reports an empty result as an error, but with the status "Success".
    if response.get("error") and response.get("search_metadata", {}).get("status") != "Success":
        raise ServiceError(
            f"SerpApi failed: "
            f"{truncate_to_line(redaction.redact_secrets(str(response['error'])), 200)}"
        )
    return _parse_hits(response.get("organic_results"), "link", "snippet")


async def _search_brave(key: str, query: _Query) -> list[Hit]:
    url = get_base_url("OUTLAST_BRAVE_URL", "https://api.search.brave.com") / "res/v1/web/search"
    truncated_query = " ".join(query.text.split()[:50])[:400]
    parameters = {"q": truncated_query, "count": str(MAX_RESULTS), "text_decorations": "false"}
    url %= parameters | query.build_period_parameter("freshness", "p{:.1}")
    response = await request_json("Brave Search", url, Json, {"X-Subscription-Token": key})
    return _parse_hits((response.get("web") or {}).get("results"), "url", "description")


async def _search_searxng(base: str, query: _Query) -> list[Hit]:
    url = parse_endpoint(base.rstrip("/").removesuffix("/search"), "SEARXNG_URL") / "search"
    url %= {"q": query.text, "format": "json"} | query.build_period_parameter("time_range", "{}")
    try:
        response = await request_json("SearXNG", url, Json)
    except ServiceError as error:
        if error.status != 403:
            raise
        raise ToolError(f"{error} Its settings.yml must list json in search.formats.") from None
    if not response.get("results") and (unresponsive := response.get("unresponsive_engines")):
        raise ToolError(
            f"SearXNG failed: its engines did not answer: {truncate_to_line(str(unresponsive))}"
        )
    return _parse_hits(response.get("results"), "url", "content")


async def _search_ddgs(_: str, query: _Query) -> list[Hit]:
    results = await run_in_thread(_query_ddgs, query)
    # ddgs reports a blocked request as an empty result, so check with a query that always has
    # results.
    if not results and not await run_in_thread(_query_ddgs, _Query(_PROBE_QUERY, "", query.run_id)):
        _get_ddgs_client.cache_clear()  # A new client impersonates a different browser.
        raise ToolError("ddgs failed: the search engines refuse its requests. Try again later.")
    return _parse_hits(results, "href", "body")


@lru_cache(maxsize=8)
def _get_ddgs_client(proxy: str | None, _run_id: str | None) -> Any:
    """Return the ddgs client of a run. It has cookies, so runs do not share one."""
    return DDGS(proxy=proxy, timeout=10)


def _query_ddgs(query: _Query) -> list[Json]:
    with extras.require_extra("search"):
        from ddgs.exceptions import DDGSException, TimeoutException

    proxy = get_setting("DDGS_PROXY") or select_upstream_proxy(URL("https://duckduckgo.com"))
    try:
        client = _get_ddgs_client(str(proxy) if proxy else None, query.run_id)
        return list(
            client.text(query.text, max_results=MAX_RESULTS, timelimit=query.recent[:1] or None)
        )
    except DDGSException as error:
        if str(error) == "No results found.":
            return []
        reason = "timed out" if isinstance(error, TimeoutException) else "could not be reached"
        raise ToolError(f"ddgs failed: the search engines {reason}.") from None


class _Engine(NamedTuple):
    name: str
    settings: tuple[str, ...]
    search: Callable[[str, _Query], Awaitable[list[Hit]]]


_ENGINES = {
    "serper": _Engine("Serper", ("SERPER_API_KEY",), _search_serper),
    "serpapi": _Engine("SerpApi", ("SERPAPI_API_KEY", "SERPAPI_KEY"), _search_serpapi),
    "brave": _Engine("Brave Search", ("BRAVE_API_KEY", "BRAVE_SEARCH_API_KEY"), _search_brave),
    "searxng": _Engine("SearXNG", ("SEARXNG_URL", "SEARXNG_BASE_URL"), _search_searxng),
    "ddgs": _Engine("ddgs", (), _search_ddgs),
}


def _select_engine() -> _Engine:
    if not (engine_name := get_setting("OUTLAST_SEARCH")):
        return next(
            candidate
            for candidate in _ENGINES.values()
            if not candidate.settings or get_setting(*candidate.settings)
        )
    if not (engine := _ENGINES.get(engine_name.lower())):
        raise UsageError(f"OUTLAST_SEARCH is '{engine_name}'. Use one of: {', '.join(_ENGINES)}.")
    if engine.settings and not get_setting(*engine.settings):
        raise UsageError(
            f"OUTLAST_SEARCH is '{engine_name}', which needs {engine.settings[0]}. Set it."
        )
    return engine


def get_search_status() -> tuple[bool, str]:
    """Return whether `search` is usable, and a line naming its service or what is missing."""
    try:
        engine = _select_engine()
    except UsageError as error:
        return False, str(error)
    if engine.settings:
        return True, f"{engine.name}, by {next(filter(get_setting, engine.settings))}"
    others = ", ".join(other.settings[0] for other in _ENGINES.values() if other.settings)
    if extras.is_installed("search"):
        return True, f"ddgs, with no key. For steadier results set one of {others}."
    return False, f"Set one of {others}, or run: {extras.get_install_command('search')}"


@tool(on_crash="retry", timeout=120)
async def search(
    query: str,
    recent: Literal["any", "day", "week", "month", "year"] = "any",
    context: Context | None = None,
) -> str | ToolResult:
    """Search the web."""
    if not query.strip():
        raise ToolError("The query is empty. Give some words to search for.")
    engine = _select_engine()
    credential = get_setting(*engine.settings) or ""
    if engine.search is not _search_searxng:
        redaction.register_credentials(credential)
    search_query = _Query(
        query.strip(), "" if recent == "any" else recent, context.run_id if context else None
    )
    hits = await engine.search(credential, search_query)
    hits_by_url: dict[str, Hit] = {}
    for hit in hits:
        hits_by_url.setdefault(hit.url, hit)
    return format_search_results(list(hits_by_url.values())[:MAX_RESULTS], engine.name, context)
