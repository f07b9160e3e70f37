"""The `browser` tool, with which a model uses a page and sees the result."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Literal

from outlast.core.errors import ToolError
from outlast.core.files import File
from outlast.core.messages import collect_call_results
from outlast.core.tool import Context, Tool, ToolResult, tool
from outlast.core.toolset import Scope
from outlast.system.threads import run_in_thread
from outlast.tools.web.chromium import get_browser_setup_hint
from outlast.tools.web.fetch import parse_web_url
from outlast.tools.web.untrusted_text import quote_untrusted_text
from outlast.tools.workspaces import servers
lazy from outlast.tools.web import browser_session

_SESSION_KEY = "browser session"
_STATE_LOST = (
    "The browser was closed since its last result, by a crash or the end of a turn, so its page, "
    "cookies and storage are gone."
)


async def browser(
    context: Context,
    action: Literal["open", "click", "type", "press", "scroll", "look"],
    url: str = "",
    selector: str = "",
    text: str = "",
) -> ToolResult:
    """Use a web page, such as your own server's. Returns a screenshot and the page's errors.

    Args:
        selector: CSS, or Playwright's: role=button[name="Save"], text=Save
        text: What to type, a key such as Enter, or up/down
    """
    scope = context.scope
    assert scope
    if action == "open" and url.strip().lower().startswith("file:"):
        raise ToolError("Files can't be opened. Serve them: python -m http.server, in background.")
    if action == "click" and not selector:
        raise ToolError("click requires `selector`.")
    target = parse_web_url(url) if action == "open" else None
    if hint := await run_in_thread(get_browser_setup_hint):
        raise ToolError(hint)
    await run_in_thread(import_module, "outlast.tools.web.browser_session")
    try:
        async with browser_session.limit_call():
            session = await _get_session(scope)
            last_url = "" if session.has_history else _find_last_url(context)
            notice = _STATE_LOST if last_url else ""
            failure = ""
            session.reset_traffic_limit()
            if action == "open":
                assert target
                await session.open_url(target)
            elif not session.has_page:
                hint = f"{notice} Open {last_url} again." if last_url else "Open one first."
                raise ToolError(f"No page is open. {hint}")
            elif action != "look":
                failure = await session.perform_action(action, selector, text)
            report = await session.capture_report()
    except browser_session.BrowserLostError as error:
        await scope.release(_SESSION_KEY)
        raise ToolError(f"{error} The browser was closed. Open the page again.") from None
    except ToolError as error:
        hint = await servers.get_server_hint(scope, target) if target else ""
        raise ToolError(f"{error}{hint}") from None
    source = str(report.url.with_user(None) if report.url.host else report.url)
    sections = [
        failure and f"The {action} failed: {failure}",
        "\n".join(report.messages) or "No console or network errors.",
        report.outline,
    ]
    content = quote_untrusted_text("\n\n".join(filter(None, sections)), source)
    details = {
        "url": source,
        "is_own_server": await servers.is_conversation_server(scope, report.url),
        "has_failed": report.has_failed,
    }
    return ToolResult(
        f"{notice}\n{content}".lstrip(),
        [File(report.screenshot)],
        details,
        outcome="error" if failure else "ok",
    )


async def _get_session(scope: Scope) -> browser_session.BrowserSession:
    """Return the run's session, which is a new one if the page or Chromium has crashed."""
    session = await scope.keep(_SESSION_KEY, lambda: browser_session.open_session(scope))
    if session.is_lost:
        await scope.release(_SESSION_KEY)
        return await _get_session(scope)
    return session


def _find_last_url(context: Context) -> str:
    results = reversed(collect_call_results(context.history))
    all_details = (result.details or {} for result in results)
    return next((details["url"] for details in all_details if "is_own_server" in details), "")


@asynccontextmanager
async def open_browser_tool(scope: Scope) -> AsyncIterator[Tool]:
    """Yield the tool for one turn. Its page stays open afterwards only while a server runs."""
    yield tool(browser, in_order=True)
    if not await servers.list_conversation_ports(scope.root_id, scope.private_paths):
        await scope.release(_SESSION_KEY)
