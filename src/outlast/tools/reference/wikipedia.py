"""The `wikipedia` tool, which searches Wikipedia in any language."""

import asyncio
import re
from contextlib import nullcontext

from msgspec import Struct, field
from yarl import URL

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, ToolResult, tool
from outlast.system.event_loop import PerLoop
from outlast.system.settings import get_setting
from outlast.tools.web import wikimedia
from outlast.tools.web.json_api import ServiceError, parse_endpoint, request_json
from outlast.tools.web.untrusted_text import Hit, format_search_results

_MAX_CONCURRENT_REQUESTS = 3  # as Wikimedia asks
_MAX_RETRY_DELAY_SECONDS = 60  # Wikimedia counts requests per minute
_SUMMARY_LENGTHS = (1200, 300, 300)  # of each summary, by rank
_SEARCH_PARAMETERS = {
    "action": "query",
    "format": "json",
    "formatversion": "2",
    "generator": "search",
    "gsrlimit": str(len(_SUMMARY_LENGTHS)),
    "prop": "extracts|info",
    "inprop": "url",
    "exintro": "1",
    "explaintext": "1",
    "exlimit": "max",
}


class _Article(Struct):
    title: str
    index: int = 0
    fullurl: str = ""
    extract: str = ""


class _QueryResult(Struct):
    pages: list[_Article] = []


class _ApiError(Struct):
    info: str = "no reason given"


class _ApiResponse(Struct):
    query: _QueryResult = field(default_factory=_QueryResult)
    error: _ApiError | None = None


_semaphores = PerLoop(lambda: nullcontext(asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)))


async def _request_articles(url: URL) -> _ApiResponse:
    headers = {"User-Agent": wikimedia.get_user_agent()}
    try:
        async with await _semaphores.get():  # held during Retry-After, so queued calls wait too
            return await request_json(
                "Wikipedia",
                url,
                _ApiResponse,
                headers,
                max_retry_delay_seconds=_MAX_RETRY_DELAY_SECONDS,
            )
    except ServiceError as error:
        if error.status != 429:
            raise
        raise ServiceError(f"{error}{wikimedia.get_rate_limit_hint()}", error.status) from None


@tool(on_crash="retry")
async def wikipedia(
    query: str, language: str = "en", context: Context | None = None
) -> str | ToolResult:
    """Search Wikipedia for summaries."""
    if not query.strip():
        raise ToolError("The query is empty. Give a subject to look up.")
    # The code becomes part of a host name. A region, as in pt-BR, names no Wikipedia.
    code = re.sub(r"[-_][a-z]{2}$", "", language.strip().lower()) or "en"
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z]{3,9}){0,2}|simple", code):
        raise ToolError(
            f"'{truncate_to_line(language, 30)}' is no language code. Use one like en or de."
        )
    site = get_setting("OUTLAST_WIKIPEDIA_URL") or "https://{language}.wikipedia.org"
    url = parse_endpoint(site.replace("{language}", code), "OUTLAST_WIKIPEDIA_URL") / "w/api.php"
    response = await _request_articles(url % (_SEARCH_PARAMETERS | {"gsrsearch": query[:300]}))
    if response.error:
        raise ToolError(f"Wikipedia failed: {truncate_to_line(response.error.info, 200)}")
    ranked = sorted(response.query.pages, key=lambda article: article.index)
    hits = [
        Hit(article.title, article.fullurl, truncate_to_line(article.extract, length))
        for article, length in zip(ranked, _SUMMARY_LENGTHS, strict=False)
    ]
    return format_search_results(hits, "Wikipedia", context)
