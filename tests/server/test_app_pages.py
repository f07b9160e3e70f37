"""Open app and Stop follow the ports on which a chat's commands listen."""

import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from outlast.server import maintenance
from outlast.tools import workspace
from tests.server.test_pages import (
    click_button,
    locate_answers,
    navigate_to,
    open_page,
    send_message,
)
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.environment import wait_until
from tests.workspace.support import requires_sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ports are read from /proc")

SERVE = "python3 -m http.server 0 --bind 127.0.0.1"
SANDBOX_MODES = pytest.mark.parametrize(
    "unconfined", [True, pytest.param(False, marks=requires_sandbox)]
)


def create_command(command, **options):
    return create_tool_call("run_command", command=command, **options)


def build_wait_command(name):
    return f"until [ -e {name} ]; do sleep 0.2; done"


def get_workspace_path(client, run_id="r"):
    return Path(wait_until(lambda: client.request_json(f"runs/{run_id}/files")["folder"]))


def list_ports(client, run_id="r"):
    return client.request_json(f"runs/{run_id}/app")["ports"]


def locate_app_link(page):
    return page.get_by_role("link", name="Open app")


def fetch_app_page(page):
    return httpx.get(locate_app_link(page).get_attribute("href"), trust_env=False, timeout=60).text


@pytest.mark.exhaustive
@pytest.mark.parametrize(("suffix", "background"), [("", True), (" &", False)])
def test_the_controls_appear_when_a_server_listens_and_go_when_it_exits(
    serve, page, suffix, background
):
    command = f"({build_wait_command('start')}; {SERVE} & {build_wait_command('exit')}; kill $!)"
    call = create_command(command + suffix, background=background, timeout=1 if background else 60)
    client = serve(create_scripted_agent(call, "Started", tools=[workspace(unconfined=True)]))
    client.run(id="r")
    with page.expect_response("**/runs/r/app"):
        open_page(page, client, "chat/r")
    expect(locate_answers(page)).to_have_text("Started")
    expect(locate_app_link(page)).to_be_hidden()

    (get_workspace_path(client) / "start").touch()
    assert "Directory listing" in fetch_app_page(page)
    (get_workspace_path(client) / "exit").touch()
    expect(locate_app_link(page)).to_be_hidden()
    expect(page.get_by_label("Stop the app")).to_be_hidden()


@pytest.mark.exhaustive
@SANDBOX_MODES
def test_stop_ends_every_server_during_a_turn_and_the_turn_continues(serve, page, unconfined):
    agent = create_scripted_agent(
        create_command(f"while true; do {SERVE}; done &"),
        create_command(SERVE, background=True),
        create_command(
            f"touch waiting; {build_wait_command('continue')}; echo survived", timeout=300
        ),
        "Finished",
        tools=[workspace(unconfined=unconfined)],
    )
    client = serve(agent)
    client.request_json("runs", {"prompt": "Go", "id": "r"})
    root = get_workspace_path(client)
    wait_until(lambda: (root / "waiting").exists() and len(list_ports(client)) == 2, 90)
    ports = list_ports(client)
    open_page(page, client, "chat/r")
    click_button(page, "Show all ports")
    expect(page.locator(".port-menu a")).to_have_text([f"localhost:{port}" for port in ports])
    page.keyboard.press("Escape")

    click_button(page, "Stop the app")
    expect(locate_app_link(page)).to_be_hidden()
    (root / "continue").touch()
    expect(locate_answers(page)).to_have_text("Finished")
    request = get_last_request(agent)
    assert "survived" in list_call_results(request)[-1].text
    assert "The user stopped the app at" in request.turns[-1].text
    # The shell closes only if no command is left, such as the loop that restarts the server.
    assert not client.wait_until_idle("r")["holds_processes"]


@pytest.mark.exhaustive
def test_a_fork_neither_shows_nor_stops_its_sources_app(serve, page):
    script = create_command(SERVE, background=True), "Up", create_command("sleep 600 &"), "Forked"
    client = serve(create_scripted_agent(*script, tools=[workspace(unconfined=True)]))
    client.run(id="r")
    ports = wait_until(lambda: list_ports(client))
    client.request_json("runs/r/fork", {"step": 2, "message": "More", "id": "f"})
    assert client.wait_until_idle("f")["holds_processes"]
    with page.expect_response("**/runs/f/app"):
        open_page(page, client, "chat/f")
    expect(locate_answers(page)).to_have_text(["Up", "Forked"])
    expect(page.locator("main a[href*='localhost']")).to_have_count(0)
    assert client.request_json("runs/f/stop_app", {}) == {"ports": []}
    navigate_to(page, "chat/r")
    expect(locate_app_link(page)).to_have_attribute("href", f"http://localhost:{ports[0]}")


@pytest.mark.exhaustive
def test_the_controls_go_when_the_server_restarts(start_cli_server, fake_provider, page):
    Path("app.py").write_text(
        "from outlast import Agent\nfrom outlast.tools import workspace\n"
        "agent = Agent('app', tools=[workspace(unconfined=True)])\n"
    )
    fake_provider.script = [create_command(SERVE, background=True), "Up", "Still here"]
    server = start_cli_server("serve", "--agent", "app.py:agent", "--port", "0")
    page.goto(server.link)
    send_message(page, "Go")
    expect(locate_answers(page)).to_have_text("Up")
    assert "Directory listing" in fetch_app_page(page)
    server.close()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    start_cli_server("serve", "--agent", "app.py:agent", "--port", server.port)
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    send_message(page, "Again")
    expect(locate_answers(page)).to_have_text(["Up", "Still here"])
    expect(locate_app_link(page)).to_be_hidden()
    page.errors[:] = [line for line in page.errors if "net::ERR_" not in line]


def test_idle_cleanup_spares_a_server_that_was_started_with_an_ampersand(serve, monkeypatch):
    monkeypatch.setattr(maintenance, "_IDLE_CHECK_INTERVAL_SECONDS", 0.05)
    agent = create_scripted_agent(
        lambda request: create_command(request.turns[0].text),
        "Up",
        tools=[workspace(unconfined=True)],
    )
    client = serve(agent)
    client.run(f"{SERVE} &", id="r")
    ports = wait_until(lambda: list_ports(client))
    client.run("sleep 600 &", id="other")
    monkeypatch.setattr(maintenance, "_IDLE_TIMEOUT_SECONDS", 0)
    wait_until(lambda: not client.request_json("runs/other")["holds_processes"])
    assert list_ports(client) == ports
