"""A conversation's interactive browser page, and the errors that it reports."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from playwright.async_api import (
    BrowserContext,
    ConsoleMessage,
    Dialog,
    Error,
    Page,
    Request,
    Response,
    WebError,
)
from yarl import URL

from outlast.core.errors import ToolError
from outlast.core.text import truncate_middle, truncate_to_line
from outlast.core.toolset import Scope
from outlast.net.filtering_proxy import FilteringProxy
from outlast.tools.web import browser
from outlast.tools.workspaces.servers import get_conversation_policy

ACTION_TIMEOUT_SECONDS = 10
MAX_MESSAGES = 30
MAX_OUTLINE_LENGTH = 6000

MAX_SETTLE_SECONDS = 5
_QUIET_SECONDS = 0.25
_SCROLL_SCRIPT = "direction => scrollBy({top: direction * innerHeight * 0.9, behavior: 'instant'})"


class BrowserLostError(ToolError):
    """The session is unusable, and must be closed."""


@dataclass(frozen=True, slots=True)
class PageReport:
    url: URL
    outline: str
    """The accessibility tree."""
    screenshot: bytes
    messages: list[str]
    """The console errors, network errors and dialogs since the previous report."""
    has_failed: bool
    """Whether there was a script error, or HTTP status 404 or 5xx, since the last `open_url`."""


class BrowserSession:
    """A browser context. Its newest page is the current one, so it follows a pop-up."""

    def __init__(self, context: BrowserContext, proxy: FilteringProxy) -> None:
        self._context = context
        self._proxy = proxy
        self.has_history = False
        """Whether any page has loaded in this session."""
        self.has_page = False
        """Whether the last `open_url` succeeded."""
        self._is_started = False
        self._messages: dict[str, None] = {}
        self._omitted_count = 0
        self._has_failed = False
        self._open_requests: set[Request] = set()
        self._crashed_pages: set[Page] = set()
        context.set_default_timeout(ACTION_TIMEOUT_SECONDS * 1000)
        context.on("page", lambda page: page.on("crash", lambda _: self._crashed_pages.add(page)))
        context.on("console", self._handle_console_message)
        context.on("weberror", self._handle_script_error)
        context.on("dialog", self._accept_dialog)
        context.on("request", lambda request: self._open_requests.add(request))
        context.on("response", self._handle_response)
        context.on("requestfinished", lambda request: self._open_requests.discard(request))
        context.on("requestfailed", self._handle_failed_request)

    @property
    def is_lost(self) -> bool:
        """True if the page or Chromium has crashed or closed."""
        pages = self._context.pages
        is_alive = pages and not pages[-1].is_closed() and pages[-1] not in self._crashed_pages
        return self._is_started and not is_alive

    @property
    def _page(self) -> Page:
        return self._context.pages[-1]

    async def open_url(self, url: URL) -> None:
        if not self._is_started:
            self._is_started = True
            await self._context.new_page()
        page = self._page
        self.has_page = self._has_failed = False
        self._messages, self._omitted_count = {}, 0
        self._proxy.failures.clear()
        # A navigation that changes only the fragment would not load the edited files.
        if url.fragment and URL(page.url).with_fragment(None) == url.with_fragment(None):
            await page.goto("about:blank")
        try:
            await page.goto(str(url), wait_until="domcontentloaded", timeout=0)
        except Error as error:
            reason = self._get_proxy_failure(str(url))
            raise ToolError(reason or browser.format_navigation_error(error.message, url)) from None
        if reason := self._get_proxy_failure(page.url):
            raise ToolError(reason)
        self.has_page = self.has_history = True

    async def perform_action(
        self, action: Literal["click", "type", "press", "scroll"], selector: str, text: str
    ) -> str:
        """Return the reason if the action failed, and otherwise ""."""
        page = self._page
        element = page.locator(selector) if selector else None
        try:
            match action, element:
                case "press", None:
                    await page.keyboard.press(text)
                case "type", None:
                    await page.keyboard.type(text)
                case _, None:
                    await page.evaluate(_SCROLL_SCRIPT, -1 if text == "up" else 1)
                case "click", _:
                    await element.click()
                case "press", _:
                    await element.press(text)
                case "scroll", _:
                    await element.scroll_into_view_if_needed()
                case _ if await element.evaluate("element => element.tagName") == "SELECT":
                    await element.select_option(text)
                case _:
                    await element.fill(text)
        except Error as error:
            if element and error.name == "TimeoutError" and not await element.count():
                return f"No element matches {selector}"
            return truncate_middle(error.message, 800)
        return ""

    async def capture_report(self) -> PageReport:
        await self._wait_for_network()
        page = self._page
        screenshot = await page.screenshot(type="jpeg", quality=80, timeout=0)
        tree = await page.locator(":root").aria_snapshot(timeout=0)
        outline = truncate_middle(tree, MAX_OUTLINE_LENGTH)
        messages = list(self._messages)
        if self._omitted_count:
            messages.append(f"{self._omitted_count:,} more messages are omitted.")
        self._messages, self._omitted_count = {}, 0
        return PageReport(URL(page.url), outline, screenshot, messages, self._has_failed)

    def reset_traffic_limit(self) -> None:
        self._proxy.remaining_bytes = browser.MAX_TRAFFIC_BYTES

    async def _wait_for_network(self) -> None:
        """Wait until no request is open. Some never end, so there is a timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SETTLE_SECONDS):
                await asyncio.sleep(_QUIET_SECONDS)
                while self._open_requests:
                    await asyncio.sleep(_QUIET_SECONDS)
        self._open_requests.clear()

    def _add_message(self, text: str, is_failure: bool = False) -> None:
        self._has_failed |= is_failure
        if len(self._messages) < MAX_MESSAGES:
            self._messages[truncate_to_line(text, 500)] = None
        else:
            self._omitted_count += 1

    def _get_proxy_failure(self, address: str) -> str | None:
        url = URL(address)
        return self._proxy.failures.get((url.raw_host, url.port))

    def _handle_console_message(self, message: ConsoleMessage) -> None:
        # The network handlers report a failed request in more detail.
        if message.type in ("error", "warning") and not message.text.startswith("Failed to load r"):
            location = message.location
            source = f" ({location['url']}:{location['lineNumber'] + 1})" if location["url"] else ""
            text = f"Console {message.type}: {truncate_to_line(message.text, 350)}{source}"
            self._add_message(text, message.type == "error")

    def _handle_script_error(self, event: WebError) -> None:
        error = event.error
        self._add_message(f"Uncaught {error.stack or f'{error.name}: {error.message}'}", True)

    async def _accept_dialog(self, dialog: Dialog) -> None:
        self._add_message(f"Accepted the {dialog.type} dialog: {dialog.message}")
        with suppress(Error):
            await dialog.accept(dialog.default_value)

    def _handle_response(self, response: Response) -> None:
        status = response.status
        if status >= 400:
            proxy_reason = status in (403, 502) and self._get_proxy_failure(response.url)
            reason = proxy_reason or f"HTTP {status}"
            is_failure = not proxy_reason and (status == 404 or status >= 500)
            self._add_message(f"{_format_request(response.request)}: {reason}", is_failure)

    def _handle_failed_request(self, request: Request) -> None:
        self._open_requests.discard(request)
        # A navigation aborts the previous page's requests.
        if request.failure != "net::ERR_ABORTED":
            reason = self._get_proxy_failure(request.url) or request.failure
            self._add_message(f"{_format_request(request)}: {reason}")


def _format_request(request: Request) -> str:
    return f"{request.method} {truncate_to_line(request.url, 200)}"


@asynccontextmanager
async def open_session(scope: Scope) -> AsyncIterator[BrowserSession]:
    """Yield a session whose every connection follows the conversation's address policy."""
    proxy = FilteringProxy(get_policy=partial(get_conversation_policy, scope))
    async with proxy.listen(), browser.open_context(proxy) as context:
        yield BrowserSession(context, proxy)


@asynccontextmanager
async def limit_call() -> AsyncIterator[None]:
    """Limit the duration of a tool call, and raise BrowserLostError if the browser fails in it."""
    try:
        async with asyncio.timeout(browser.MAX_SECONDS):
            yield
    except TimeoutError:
        raise BrowserLostError(
            f"The page did not respond in {browser.MAX_SECONDS} s. A script may loop forever."
        ) from None
    except Error as error:
        raise BrowserLostError(f"The browser failed: {truncate_to_line(error.message)}") from None
