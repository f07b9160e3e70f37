"""Connections and processes are reused across calls and runs, and cookies are not."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from outlast import Agent, ToolCall
from outlast.net import connections
from outlast.testing import ScriptedModel
from outlast.tools import mcp, read_page, search, wikipedia, workspace
from outlast.tools.web.chromium import find_chromium
from outlast.tools.workspaces.sandbox import self_test
from tests.support.environment import ROOT, require_executable, wait_until
from tests.support.fake_website import find_free_port, is_listening
from tests.support.fake_website import serve as serve
from tests.workspace.support import requires_posix, requires_sandbox

SERVER = str(ROOT / "tests/support/mcp_server.py")


async def run_twice(tools, *calls):
    """Return the results of `calls` in each of two consecutive blocking runs."""

    def serialize_results(request):
        results = [result for turn in request.turns for result in getattr(turn, "results", ())]
        assert not [result.text for result in results if result.text.startswith("Error")]
        return json.dumps([result.text for result in results])

    agent = Agent("caller", ScriptedModel(*calls, serialize_results), tools)
    return [json.loads((await asyncio.to_thread(agent.run, "Go")).output) for _ in range(2)]


def build_cookie_handler(text, content_type="text/html"):
    headers = {"Set-Cookie": "seen=yes"}
    return lambda request: web.Response(text=text, content_type=content_type, headers=headers)


def get_cookies(site):
    return [request.cookies.get("seen") for request in site.requests]


async def test_pages_and_services_each_reuse_one_connection(serve, monkeypatch):
    pages = await serve({"/": build_cookie_handler("<p>Otters</p>")})
    empty = build_cookie_handler("{}", "application/json")
    services = await serve({"/search": empty, "/w/api.php": empty}, opened=False)
    monkeypatch.setenv("SEARXNG_URL", services.url)
    monkeypatch.setenv("OUTLAST_WIKIPEDIA_URL", services.url)
    await run_twice(
        [read_page, search, wikipedia],
        *[ToolCall("read_page", {"url": pages.url})] * 2,
        *[ToolCall(name, {"query": "otters"}) for name in ("search", "wikipedia")],
    )
    for site in (pages, services):
        assert (get_cookies(site), len(site.connections)) == ([None] * 4, 1)


async def test_ddgs_keeps_a_connection_and_its_cookies_for_each_run(serve, monkeypatch):
    from ddgs.engines import ENGINES

    html = '<div class="result__body"><h2>Otters</h2><a href="https://example.com/">Ott</a></div>'
    site = await serve({"/": build_cookie_handler(html)})
    duckduckgo = ENGINES["text"]["duckduckgo"]
    monkeypatch.setattr(duckduckgo, "search_url", site.url)
    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": duckduckgo})
    await run_twice([search], *[ToolCall("search", {"query": "otters"})] * 3)
    assert (get_cookies(site), len(site.connections)) == ([None, "yes", "yes"] * 2, 2)


@pytest.mark.exhaustive
@requires_posix
async def test_chromium_is_launched_once(serve):
    executable, wrapper = (
        find_chromium() or require_executable("chromium"),
        Path("chromium").absolute(),
    )
    wrapper.write_text(f'#!/bin/sh\necho >> "{wrapper}.log"\nexec "{executable}" "$@"\n')
    wrapper.chmod(0o755)
    site = await serve({"/": build_cookie_handler("<p>Otters hold hands as they sleep. </p>" * 9)})
    code = f"""if True:
        import os
        from outlast import Agent, ToolCall
        from outlast.testing import ScriptedModel
        from outlast.tools import read_page
        os.environ["OUTLAST_CHROMIUM"] = "{wrapper}"
        visit = ToolCall("read_page", dict(url="{site.url}", browser=True))
        for visits in (2, 1):
            Agent("reader", ScriptedModel(*[visit] * visits, "Read."), [read_page]).run("Go")"""
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], check=True)
    seen = [request.cookies.get("seen") for request in site.requests if request.path == "/"]
    assert seen == [None, "yes", None]
    assert Path(f"{wrapper}.log").read_text() == "\n"


async def test_an_mcp_server_is_started_once():
    runs = await run_twice([mcp(SERVER)], *[ToolCall("about_process")] * 2)
    assert len({json.loads(text)["pid"] for run in runs for text in run}) == 1


@pytest.mark.exhaustive
async def test_an_mcp_server_over_http_keeps_its_connection():
    port = find_free_port()
    with subprocess.Popen([sys.executable, SERVER, "streamable-http", str(port)]) as server:
        try:
            wait_until(lambda: is_listening(port), 90)
            tools = [mcp(f"http://127.0.0.1:{port}/mcp")]
            runs = await run_twice(tools, *[ToolCall("callers_port")] * 2)
        finally:
            server.kill()
    assert len({text for run in runs for text in run}) == 1


@requires_sandbox
async def test_commands_of_one_turn_share_one_shell():
    command_call = ToolCall("run_command", {"command": "echo $PPID; touch .env; mkdir -p a/.git"})
    write_call = ToolCall("write_file", {"path": "a/b.py", "content": ""})
    for first, _, second in await run_twice([workspace()], command_call, write_call, command_call):
        assert re.match(r"\d+\n", first) and first == second


async def test_parallel_first_calls_load_the_certificates_once():
    connections._create_tls_context.cache_clear()
    assert len(set(await asyncio.gather(*(connections.get_tls_context() for _ in range(4))))) == 1


@requires_sandbox
async def test_parallel_first_commands_share_one_self_test():
    self_test._get_cached_status.cache_clear()
    await asyncio.gather(*(asyncio.to_thread(self_test.get_sandbox_status) for _ in range(4)))
    assert self_test._get_cached_status.cache_info().misses == 1
