"""The `read_page` tool, which returns the content of a URL as text, in parts."""

import re
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

from yarl import URL

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, ToolResult, tool
from outlast.net import address_policy
from outlast.system.threads import run_in_thread
from outlast.tools.web import wikimedia
from outlast.tools.web.chromium import get_browser_setup_hint
from outlast.tools.web.fetch import Download, fetch, format_status_line, parse_web_url
from outlast.tools.web.untrusted_text import quote_untrusted_text
from outlast.tools.workspaces import servers
lazy from outlast.tools import extraction

_MAX_CACHE_BYTES = 50_000_000
_MAX_CACHED_PAGES = 500
_CACHE_TTL_SECONDS = 1800
_HTML_START = re.compile(
    rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|title|h1|div|p)[\s>]", re.I
)


@dataclass(slots=True)
class _Page:
    download: Download
    used_browser: bool = False
    screenshot: str | None = None
    note: str = ""
    text: str | None = None
    seen_queries: set[Hashable] = field(default_factory=set)
    expires_at: float = field(default_factory=lambda: time.monotonic() + _CACHE_TTL_SECONDS)


class _PageCache:
    """An LRU cache of pages, keyed by run and URL. Its limits apply to all runs together."""

    def __init__(self) -> None:
        self._pages: dict[Hashable, _Page] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Page | None:
        page = self._pages.get(key)
        return page if page and page.expires_at > time.monotonic() else None

    def put(self, key: Hashable, page: _Page) -> None:
        with self._lock:
            self._pages.pop(key, None)
            self._pages[key] = page
            sizes = [
                len(cached.download.body) + len(cached.text or "")
                for cached in self._pages.values()
            ]
            while len(sizes) > 1 and (
                len(sizes) > _MAX_CACHED_PAGES or sum(sizes) > _MAX_CACHE_BYTES
            ):
                del self._pages[next(iter(self._pages))], sizes[0]


_page_cache = _PageCache()


@tool(on_crash="retry")
async def read_page(
    url: str,
    part: int = 1,
    question: str = "",
    html: bool = False,
    selector: str = "",
    browser: bool = False,
    context: Context | None = None,
) -> str | ToolResult:
    """Read a web page or PDF.

    Args:
        question: Show only passages about this
        html: Show the tags, to write a scraper
        selector: CSS selector to try
        browser: Run JavaScript
    """
    parsed_url = parse_web_url(url)
    scope = context.scope if context else None
    key = (context and context.run_id, parsed_url, address_policy.get_configured_policy())
    page = _page_cache.get(key)
    query = (question.strip(), selector.strip())
    # Reading from the first part, or repeating a question, requests the current version of the
    # page. The conversation's own pages change with each edit.
    is_volatile = await servers.is_conversation_server(scope, parsed_url)
    is_refresh = (
        page and part <= 1 and (is_volatile or not any(query) or query in page.seen_queries)
    )
    if not page or is_refresh or (browser and not page.used_browser):
        try:
            page = await _load_page(parsed_url, browser, context)
        except ToolError as error:
            raise ToolError(f"{error}{await servers.get_server_hint(scope, parsed_url)}") from None
    page.seen_queries.add(query)
    try:
        content = await run_in_thread(_render_page, page, part, html, *query)
    finally:
        _page_cache.put(key, page)
    source = str(page.download.url.with_user(None))
    text = (
        quote_untrusted_text(content, source)
        if content.strip()
        else f"{truncate_to_line(source, 300)} has no text."
    )
    if page.note:
        text += f"\n{page.note}"
    elif page.used_browser and (html or selector):
        text += "\nThis is the page after its JavaScript ran, so a scraper needs a browser too."
    if page.screenshot:
        return ToolResult(text, details={"url": source, "screenshot": page.screenshot})
    return text


async def _load_page(url: URL, browser: bool, context: Context | None) -> _Page:
    if browser and (page := await _load_in_browser(url, context)):
        return page
    get_policy = partial(servers.get_conversation_policy, context.scope if context else None)
    download = _raise_for_status(await fetch(url, get_policy=get_policy), used_browser=browser)
    if not browser and _is_html(download) and await run_in_thread(_needs_browser, download):
        try:
            return await _load_in_browser(url, context) or _Page(download)
        except ToolError as error:
            return _Page(download, note=f"The page needs JavaScript, which was not run. {error}")
    return _Page(download, used_browser=browser)


async def _load_in_browser(url: URL, context: Context | None) -> _Page | None:
    if hint := await run_in_thread(get_browser_setup_hint):
        raise ToolError(hint)
    browser = await run_in_thread(import_module, "outlast.tools.web.browser")
    visit = await browser.visit_page(url, context and context.scope)
    return visit and _Page(
        _raise_for_status(visit.download, used_browser=True), True, visit.screenshot
    )


def _raise_for_status(download: Download, used_browser: bool) -> Download:
    if download.status < 300:
        return download
    may_need_browser = download.status in (403, 503) and not used_browser
    hint = " It may let a browser in: try browser=true." if may_need_browser else ""
    if download.status == 429 and wikimedia.is_wikimedia(download.url):
        hint = wikimedia.get_rate_limit_hint()
    raise ToolError(f"{download.url.host} answered {format_status_line(download.status)}.{hint}")


def _is_html(download: Download) -> bool:
    # This is also the default without a Content-Type header.
    if download.media_type == "application/octet-stream":
        return bool(_HTML_START.match(download.body))
    return "html" in download.media_type and not download.body.startswith(b"%PDF-")


def _needs_browser(download: Download) -> bool:
    return extraction.needs_browser(download.body)


def _render_page(page: _Page, part: int, html: bool, question: str, selector: str) -> str:
    download = page.download
    url = str(download.url.with_user(None))
    if (html or selector) and _is_html(download):
        return extraction.build_html_outline(download.body, url, selector or None, download.charset)
    if selector:
        raise ToolError("This is not an HTML page, so no selector applies. Read it without one.")
    if page.text is None:
        page.text = _extract_text(download, url)
    return extraction.build_excerpt(page.text, part=max(part, 1), question=question or None)


def _extract_text(download: Download, url: str) -> str:
    if _is_html(download):
        return extraction.page_markdown(download.body, url, download.charset)
    if download.media_type == "application/pdf" or download.body.startswith(b"%PDF-"):
        return extraction.extract_pdf_text(download.body)
    text = extraction.decode_text(download.body, download.charset)
    if "\0" in text[:4096]:
        media_type = truncate_to_line(download.media_type, 40)
        raise ToolError(
            f"This is a file of type {media_type}. Only HTML, PDF and text can be read."
        )
    return text
