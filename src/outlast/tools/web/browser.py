"""Rendering of pages that need JavaScript, in one shared Chromium.

Each visit has its own browser context and its own filtering proxy. A run's cookies and local
storage are copied from visit to visit, so an idle run holds nothing open and survives a browser
crash.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from playwright.async_api import (
    Browser,
    BrowserContext,
    Error,
    Page,
    Request,
    Response,
    async_playwright,
)
from playwright_stealth import Stealth
from yarl import URL

from outlast.core.errors import ToolError
from outlast.core.messages import generate_id
from outlast.core.text import truncate_to_line
from outlast.core.toolset import Scope
from outlast.net.filtering_proxy import FilteringProxy
from outlast.system.event_loop import PerLoop
from outlast.system.settings import get_setting
from outlast.system.threads import run_in_thread
from outlast.tools.web import fetch
from outlast.tools.web.chromium import find_chromium
from outlast.tools.workspaces.servers import get_conversation_policy

MAX_SECONDS = 45
MAX_TRAFFIC_BYTES = 100_000_000
_MAX_CONCURRENT_PAGES = 4
_NO_STATUS = 0
_MAX_STORAGE_LENGTH = 200_000  # of a run's cookies, and of its local storage
_CHROMIUM_ARGUMENTS = (
    "--disable-background-networking",
    # Otherwise Chromium sends each page's form structure to Google.
    "--autofill-server-url=about:blank",
    "--disable-blink-features=AutomationControlled",
    # These disable the traffic that would bypass the proxy: Chromium's own DNS lookups, and UDP.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-quic",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
)
_EXCLUDED_VARIABLE = re.compile(r"(_KEY|_TOKEN|_PROXY)$", re.I)
_HAS_TEXT_SCRIPT = "() => document.body?.innerText.length > 200"
_GET_HTML_SCRIPT = "limit => document.documentElement.outerHTML.slice(0, limit + 1)"


@dataclass(frozen=True, slots=True)
class Visit:
    download: fetch.Download
    screenshot: str | None
    """A file name inside the run's directory."""


def _get_boolean_setting(name: str, default: str) -> bool:
    return (get_setting(name) or default).lower() not in ("0", "false", "no", "off")


class _Chromium:
    def __init__(self, path: str, headed: bool) -> None:
        self._path = path
        self._headed = headed
        self._exit_stack = AsyncExitStack()
        self._start_lock = asyncio.Lock()
        self._browser_and_user_agent: tuple[Browser, str] | None = None
        self.page_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PAGES)

    async def __aenter__(self) -> _Chromium:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def ensure_started(self) -> tuple[Browser, str]:
        """Return the browser, restarted if it has exited, and its user agent in headed mode."""
        async with self._start_lock:
            if not (
                self._browser_and_user_agent and self._browser_and_user_agent[0].is_connected()
            ):
                await self._exit_stack.aclose()
                try:
                    self._browser_and_user_agent = await self._start()
                except Error as error:
                    raise ToolError(
                        f"Chromium did not start. {_format_launch_error(error.message)}"
                    ) from None
            return self._browser_and_user_agent

    async def _start(self) -> tuple[Browser, str]:
        manager = async_playwright()
        self._exit_stack.push_async_callback(_reap_driver, manager)
        playwright = await self._exit_stack.enter_async_context(manager)
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
        browser = await playwright.chromium.launch(
            executable_path=self._path,
            headless=not self._headed,
            args=_CHROMIUM_ARGUMENTS,
            chromium_sandbox=not is_root and _get_boolean_setting("OUTLAST_BROWSER_SANDBOX", "1"),
            env={
                name: value
                for name, value in os.environ.items()
                if not _EXCLUDED_VARIABLE.search(name)
            },
        )
        version = await (await browser.new_browser_cdp_session()).send("Browser.getVersion")
        return browser, version["userAgent"].replace("HeadlessChrome", "Chrome")


async def _reap_driver(manager: Any) -> None:
    """Wait for Playwright's driver process to exit.

    When the event loop closes, Playwright's own wait is cancelled, and Python would warn about the
    running process.
    """
    # Playwright has no public API for its driver process.
    with suppress(AttributeError, TimeoutError):
        driver = manager._client._transport._proc
        driver.stdin.close()
        await asyncio.wait_for(driver.communicate(), 3)


def _format_launch_error(log: str) -> str:
    if re.search(r"No usable sandbox|sandboxing failed", log):
        return (
            "This system denies it a sandbox. The user can install the system's own Chromium or "
            "Chrome, or go without one by OUTLAST_BROWSER_SANDBOX=0."
        )
    if re.search(r"X ?[Ss]erver", log):
        return "There is no screen for OUTLAST_BROWSER_HEADED."
    error_line = re.search(r"\[err\] (.+)", log)
    return truncate_to_line(error_line[1] if error_line else log.partition("\n")[0], 200)


_instances = PerLoop(_Chromium)


async def _get_chromium() -> _Chromium:
    return await _instances.get(
        find_chromium(), _get_boolean_setting("OUTLAST_BROWSER_HEADED", "0")
    )


@asynccontextmanager
async def open_context(proxy: FilteringProxy, storage: Any = None) -> AsyncIterator[BrowserContext]:
    """Yield a new browser context, whose every connection goes through `proxy`."""
    browser, user_agent = await (await _get_chromium()).ensure_started()
    context = await browser.new_context(
        # Without `<-loopback>`, loopback addresses would bypass the proxy.
        proxy={"server": proxy.url, "bypass": "<-loopback>"},
        storage_state=storage,
        user_agent=user_agent,
        accept_downloads=False,
        service_workers="block",
    )
    try:
        yield context
    finally:
        with suppress(Error):
            await context.close()


@asynccontextmanager
async def _open_visit_context(
    proxy: FilteringProxy, scope: Scope | None
) -> AsyncIterator[BrowserContext]:
    storage: Any = {"cookies": [], "origins": []}
    if scope:
        storage = await scope.keep("browser storage", lambda: nullcontext(storage))
    initial_state = storage.copy()
    async with open_context(proxy, initial_state) as context:
        await Stealth(navigator_platform_override=None).apply_stealth_async(context)
        yield context
        if scope:
            final_state: Any = await context.storage_state()
            # Items that a concurrent visit has added are retained.
            for kind, initial_items in initial_state.items():
                storage[kind] = [
                    item for item in storage[kind] if item not in initial_items
                ] + final_state[kind]
                while len(str(storage[kind])) > _MAX_STORAGE_LENGTH:
                    del storage[kind][: len(storage[kind]) // 2 + 1]


async def visit_page(url: URL, scope: Scope | None) -> Visit | None:
    """Return the page after its scripts have run, or None if `url` is not an HTML page."""
    chromium = await _get_chromium()
    proxy = FilteringProxy(get_policy=partial(get_conversation_policy, scope))
    proxy.remaining_bytes = MAX_TRAFFIC_BYTES
    try:
        async with (
            chromium.page_semaphore,
            proxy.listen(),
            asyncio.timeout(MAX_SECONDS),
            _open_visit_context(proxy, scope) as context,
        ):
            tab = _Tab(await context.new_page(), proxy, url)
            return await tab.capture(scope) if await tab.load() else None
    except TimeoutError:
        raise ToolError(f"{url.host} timed out in the browser.") from None
    except Error as error:
        raise ToolError(format_navigation_error(error.message, url)) from None


class _Tab:
    """A page that tracks its main frame's URL and status across redirects and script navigation."""

    def __init__(self, page: Page, proxy: FilteringProxy, url: URL) -> None:
        self._page = page
        self._proxy = proxy
        self._url = url
        self._status = _NO_STATUS
        self._content_type = "html"
        page.on("request", self._on_request)
        page.on("response", self._on_response)

    def _is_main_navigation(self, request: Request) -> bool:
        with suppress(Error):  # the first request of a pop-up has no frame yet
            return request.is_navigation_request() and request.frame is self._page.main_frame
        return False

    def _on_request(self, request: Request) -> None:
        if self._is_main_navigation(request):
            self._url = URL(request.url)
            self._status = _NO_STATUS

    def _on_response(self, response: Response) -> None:
        if self._is_main_navigation(response.request):
            self._status, self._content_type = (
                response.status,
                response.headers.get("content-type", "html"),
            )

    def _raise_if_failed(self) -> None:
        reason = self._proxy.failures.get((self._url.raw_host, self._url.port))
        # These may be the proxy's own responses.
        if reason and self._status in (_NO_STATUS, 403, 502):
            raise ToolError(reason)
        if self._proxy.remaining_bytes < 0:
            raise ToolError(
                f"The page loads more than the limit of {MAX_TRAFFIC_BYTES // 10**6} MB."
            )

    async def load(self) -> bool:
        """Navigate to the URL. Return True if the response is an HTML page."""
        try:
            await self._page.goto(str(self._url), wait_until="domcontentloaded", timeout=0)
        except Error as error:
            self._raise_if_failed()
            # Navigation also fails for a download and for an error with no body. The caller then
            # uses a plain fetch.
            if re.search("Download is starting|RESPONSE_CODE_FAILURE", error.message):
                return False
            raise
        self._raise_if_failed()
        if "html" not in self._content_type:
            return False
        # Some pages never become idle and some have little text, so both timeouts are ignored.
        with suppress(Error):
            await self._page.wait_for_load_state("networkidle", timeout=5000)
        self._raise_if_failed()
        if self._status != 404:
            with suppress(Error):
                await self._page.wait_for_function(_HAS_TEXT_SCRIPT, timeout=3000, polling=100)
        self._raise_if_failed()
        return True

    async def capture(self, scope: Scope | None) -> Visit:
        url = URL(self._page.url)
        if url.scheme not in ("http", "https"):
            raise ToolError(f"The page led on to {self._url.host}, which did not load.")
        html = await self._page.evaluate(_GET_HTML_SCRIPT, fetch.MAX_BYTES)
        if len(html) > fetch.MAX_BYTES:
            raise fetch.build_size_limit_error(url)
        name = None
        if scope and self._status < 300:
            with suppress(Error):
                screenshot = await self._page.screenshot(timeout=10_000)
                name = f"page-{generate_id()}.png"
                await run_in_thread((scope.folder / name).write_bytes, screenshot)
        body = f"<!DOCTYPE html>{html}".encode(errors="replace")
        return Visit(fetch.Download(url, self._status, {}, "text/html", "utf-8", body), name)


def format_navigation_error(message: str, url: URL) -> str:
    code = re.search(r"net::(ERR_\w+)", message)
    if code and "CERT" in code[1]:
        return f"{url.host} has a bad certificate: {code[1]}."
    reason = code[1] if code else truncate_to_line(message.partition("\n")[0])
    return f"The browser could not load {url.host}: {reason}"
