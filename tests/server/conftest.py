import shutil
from contextlib import ExitStack, closing

import pytest

from outlast.server import create_app
from tests.server.support import TOKEN, Client, ServerProcess, ThreadedServer
from tests.support.environment import require_executable
from tests.support.services import DATABASES, postgres, postgres_url  # noqa: F401

PAGE_TIMEOUT_MILLISECONDS = 60_000


@pytest.fixture(params=DATABASES)
def each_database(request, isolated_environment, monkeypatch):
    """Run the test with each kind of journal. List it first, so that servers stop before it."""
    if request.param == "postgres":
        monkeypatch.setenv("OUTLAST_JOURNAL", request.getfixturevalue("postgres_url"))
    return request.param


@pytest.fixture
def exit_stack(fake_provider):
    with ExitStack() as contexts:
        yield contexts


@pytest.fixture
def serve(exit_stack):
    """Return a function that serves the given agents and returns a client."""

    def start_server(*agents, **options):
        app = create_app(agents, token=TOKEN, **options)
        return exit_stack.enter_context(
            Client(exit_stack.enter_context(closing(ThreadedServer(app))).url)
        )

    return start_server


@pytest.fixture
def start_cli_server(exit_stack):
    return lambda *arguments: exit_stack.enter_context(closing(ServerProcess(*arguments)))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PAGE_TIMEOUT_MILLISECONDS)
    # The headless shell has no window to create and draw, so a test takes far less CPU time.
    executable_path = shutil.which("chromium-headless-shell") or require_executable("chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=flags)


@pytest.fixture
def page(browser, exit_stack):
    """Yield a page, and fail the test on a console error or a request to another host."""
    permissions = ["clipboard-read", "clipboard-write"]
    # Without a GPU, each frame of an animation is drawn by the CPU.
    with browser.new_context(permissions=permissions, reduced_motion="reduce") as context:
        context.set_default_timeout(PAGE_TIMEOUT_MILLISECONDS)
        page, errors, requested_urls = context.new_page(), [], []
        page.errors = errors
        context.on("console", lambda line: line.type == "error" and errors.append(line.text))
        context.on("weberror", lambda failure: errors.append(failure.error.stack))
        context.on("request", lambda request: requested_urls.append(request.url))
        yield page
        assert errors == []
        assert [
            url for url in requested_urls if not url.startswith(("http://127.0.0.1:", "blob:"))
        ] == []
        assert context.cookies() == []
