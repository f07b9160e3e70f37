"""Real Chromium, against pages on loopback."""

import asyncio
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from outlast import Agent, AsyncRuntime, ToolError
from outlast.core.events import ToolFinished
from outlast.core.messages import ToolCall
from outlast.testing import ScriptedModel
from outlast.tools.web import browser
from outlast.tools.web.chromium import find_chromium, get_browser_setup_hint
from outlast.tools.web.read_page import read_page
from tests.support.environment import ROOT, require_executable
from tests.support.fake_website import (
    create_certificate,
    create_redirect_handler,
    create_response_handler,
)
from tests.support.fake_website import serve as serve

FILLER = "These words are here so that the page counts as loaded. " * 5


def build_script_page(script):
    """Return an empty page that displays the result of the async `script`."""
    return f"""<body><div id="root"></div><script>
    (async () => {{ {script} }})().then(t => root.innerHTML = `<p class="x">${{t}}. {FILLER}</p>`)
    </script></body>"""


def create_reader_agent(*calls):
    """Return an agent that calls read_page with each of `calls`, and replies after each."""
    script = [step for arguments in calls for step in (ToolCall("read_page", arguments), "Read.")]
    return Agent(name="reader", model=ScriptedModel(*script), tools=[read_page])


async def get_last_tool_result(run):
    await run.result()
    return [event for event in await run.history() if isinstance(event, ToolFinished)][-1]


@pytest.fixture
async def runtime():
    async with AsyncRuntime() as runtime:
        yield runtime


@pytest.fixture
async def chromium():
    if not find_chromium():
        require_executable("chromium")
    yield
    await browser._instances.discard(find_chromium(), False)


async def test_script_rendered_page_uses_the_browser_automatically_and_others_on_request(
    serve, chromium, runtime
):
    delay_script = "await new Promise(done => setTimeout(done, 900));"
    site = await serve(
        {
            "/": build_script_page(
                f"{delay_script} return (await (await fetch('/data')).json()).says"
            ),
            "/data": {"says": "Grüße from a script"},
            "/full": f"<p>{FILLER * 2}</p><script>document.write(navigator.webdriver)</script>",
        }
    )
    run = await runtime.start(
        create_reader_agent({"url": site.url}, {"url": site.url, "selector": "p.x"}), "Go"
    )
    result = await get_last_tool_result(run)
    assert "Grüße from a script" in result.output
    assert (run.folder / result.details["screenshot"]).read_bytes().startswith(b"\x89PNG")
    assert "Headless" not in site.requests[-1].headers["User-Agent"]
    request_count = len(site.requests)
    await run.send("Try a selector")
    matches = await get_last_tool_result(run)
    assert "Grüße" in matches.output
    assert "a scraper needs a browser too" in matches.output
    assert len(site.requests) == request_count
    assert "false" not in await read_page(f"{site.url}/full")
    assert "false" in await read_page(f"{site.url}/full", browser=True)
    assert '"says"' in await read_page(f"{site.url}/data", browser=True)


@pytest.mark.exhaustive
async def test_storage_is_per_run_and_survives_a_browser_restart(serve, chromium, runtime):
    counter_script = """localStorage.n = +(localStorage.n ?? 0) + 1; const had = document.cookie;
    document.cookie = 'c=' + localStorage.n; return `visit ${localStorage.n}, cookie (${had})`"""
    site = await serve({"/": build_script_page(counter_script)})
    agent = create_reader_agent({"url": site.url}, {"url": site.url})
    first_run = await runtime.start(agent, "Go")
    assert "visit 1, cookie ()" in (await get_last_tool_result(first_run)).output
    first, _ = await (await browser._get_chromium()).ensure_started()
    assert (
        "visit 1, cookie ()"
        in (await get_last_tool_result(await runtime.start(agent, "Go"))).output
    )
    assert (await (await browser._get_chromium()).ensure_started())[0] is first
    assert not first.contexts
    await first.close()
    await first_run.send("Again")
    assert "visit 1, cookie ()" in await read_page(site.url)
    assert "visit 2, cookie (c=1)" in (await get_last_tool_result(first_run)).output


async def test_address_policy_applies_to_all_subresources(serve, chromium):
    async def handle_websocket(request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        await websocket.send_str("socket works")
        await websocket.receive()
        return websocket

    blocked_site = await serve({"/": "secret"}, opened=False)
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.setblocking(False)
    script = f"""
    const stun = 'stun:127.0.0.1:{udp.getsockname()[1]}';
    const peer = new RTCPeerConnection({{iceServers: [{{urls: stun}}]}});
    peer.createDataChannel('a'); await peer.setLocalDescription();
    const open = url => new Promise(done => {{
        const line = new WebSocket(url); line.onmessage = e => done(e.data); line.onerror = done
    }});
    const urls = ['{blocked_site.url}/', 'http://localhost:{blocked_site.port}/', '/away'];
    await Promise.allSettled([...urls.map(url => fetch(url)), open('ws://{blocked_site.host}/')]);
    new Worker(URL.createObjectURL(new Blob([`fetch('{blocked_site.url}/')`])));
    return open(`ws://${{location.host}}/socket`)"""
    tags = f"<img src='{blocked_site.url}/'><iframe src='{blocked_site.url}/'></iframe>"
    site = await serve(
        {
            "/": build_script_page(script) + tags,
            "/socket": handle_websocket,
            "/away": create_redirect_handler(blocked_site.url),
            "/leaves": f"<script>location = '{blocked_site.url}/'</script>",
        }
    )
    assert "socket works" in await read_page(site.url, browser=True)
    for url in (f"https://{blocked_site.host}", f"{site.url}/away", f"{site.url}/leaves"):
        with pytest.raises(ToolError, match=f"OUTLAST_ALLOW_HOSTS={blocked_site.host}"):
            await read_page(url, browser=True)
    assert not blocked_site.requests
    with udp, pytest.raises(BlockingIOError):
        udp.recv(100)


@pytest.mark.exhaustive
async def test_browser_failures_have_clear_messages(serve, chromium, monkeypatch):
    tls_site = await serve({}, tls=create_certificate()[0])
    site = await serve(
        {
            "/gone": create_response_handler(404, text=FILLER, content_type="text/html"),
            "/empty": create_response_handler(404),
            "/busy": "<script>while (true);</script>",
            "/file": create_response_handler(
                text="a,b", headers={"Content-Disposition": "attachment"}
            ),
            "/heavy": f"<p>{FILLER}</p><img src='/picture'>",
            "/picture": create_response_handler(body=bytes(3_000_000)),
        }
    )
    assert "a,b" in await read_page(f"{site.url}/file", browser=True)
    monkeypatch.setattr(browser, "MAX_TRAFFIC_BYTES", 1_000_000)
    for url, message in {
        tls_site.url: "has a bad certificate",
        f"{site.url}/gone": "HTTP 404",
        f"{site.url}/empty": "HTTP 404",
        f"{site.url}/heavy": "limit of 1 MB",
        "http://nowhere.invalid/": "was not found",
    }.items():
        with pytest.raises(ToolError, match=message):
            await read_page(url, browser=True)
    monkeypatch.setattr(browser, "MAX_SECONDS", 1.5)
    with pytest.raises(ToolError, match="timed out"):
        await read_page(f"{site.url}/busy", browser=True)


@pytest.mark.exhaustive
async def test_browser_uses_the_upstream_proxy(serve, chromium, monkeypatch):
    proxy = await serve({"/": build_script_page("return 'by proxy'")}, opened=False)
    monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@{proxy.host}")
    assert "by proxy" in await read_page("http://only-the-proxy-knows.example/", browser=True)
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cHc="


@pytest.mark.exhaustive
async def test_browser_contacts_no_other_host_and_exits_without_warnings(serve, chromium):
    form = "<form><input name=email><input type=password name=password></form>"
    site = await serve({"/": form + build_script_page("return 'rendered'")})
    code = f"""if True:
        import asyncio, socket, sys
        sys.path.append({str(ROOT)!r})
        from tests.support.fake_website import resolve_loopback_only
        from outlast.tools.web.read_page import read_page
        hosts = set()
        socket.getaddrinfo = lambda host, *a, **k: (
            hosts.add(host) or resolve_loopback_only(host, *a, **k)
        )
        print(asyncio.run(read_page("{site.url}", browser=True)), hosts)"""
    process = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-c", code], capture_output=True, text=True, timeout=90
    )
    assert "rendered" in process.stdout
    assert process.stdout.endswith("{'127.0.0.1'}\n")
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
async def test_headed_mode_requires_a_display(serve, chromium, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OUTLAST_BROWSER_HEADED", "1")
    with pytest.raises(ToolError, match="no screen for OUTLAST_BROWSER_HEADED"):
        await read_page((await serve({})).url, browser=True)


async def test_missing_chromium_is_reported_to_the_model(serve, monkeypatch):
    monkeypatch.setenv("OUTLAST_CHROMIUM", "no-such-program")
    site = await serve({"/": build_script_page("return 1")})
    assert "needs JavaScript, which was not run. OUTLAST_CHROMIUM" in await read_page(site.url)
    with pytest.raises(ToolError, match="which is no program"):
        await read_page(site.url, browser=True)


@pytest.mark.skipif(sys.platform != "linux", reason="uses the Linux directory layout")
def test_chromium_discovery_order(monkeypatch, tmp_path):
    def create_executable(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o755)
        return str(path)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    assert "-m playwright install chromium" in get_browser_setup_hint()
    assert create_executable(tmp_path / "chromium-1200/chrome-linux64/chrome") == find_chromium()
    assert create_executable(tmp_path / "google-chrome") == find_chromium()
    monkeypatch.setenv("OUTLAST_CHROMIUM", create_executable(tmp_path / "own/browser"))
    assert find_chromium() == str(tmp_path / "own/browser")
    assert get_browser_setup_hint() is None
