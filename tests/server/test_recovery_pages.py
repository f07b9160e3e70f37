"""The pages after the token has changed, and their wording of errors."""

import json
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from outlast import tool
from outlast.server import create_app
from tests.server.support import TOKEN, Client, ThreadedServer
from tests.server.test_pages import click_button, echo_agent, open_page
from tests.support.agents import BlockingTool, create_scripted_agent, create_tool_call

pytestmark = pytest.mark.exhaustive


@tool(approval=True)
def refund(amount: int) -> str:
    return "refunded"


def create_refund_agent():
    calls = [create_tool_call("refund", amount=amount) for amount in (5, 9000)]
    return create_scripted_agent(calls, "Done", tools=[refund])


def discard_network_errors(page):
    """Chromium logs each failed request."""
    pattern = re.compile("Failed to load resource|WebSocket connection")
    page.errors[:] = [line for line in page.errors if not pattern.match(line)]


@pytest.fixture
def restart_server(exit_stack):
    """Return a function that replaces the server by one with another token, on the same port."""
    servers = []

    def start_server(token):
        if servers:
            servers[-1].close()
        port = servers[-1].port if servers else 0
        server = ThreadedServer(create_app([echo_agent], token=token), port)
        servers.append(exit_stack.enter_context(closing(server)))
        return server

    return start_server


def test_a_changed_token_leads_to_the_token_screen_and_back(restart_server, exit_stack, page):
    client = exit_stack.enter_context(Client(restart_server(TOKEN).url))
    client.run("Apple", id="r")
    open_page(page, client)
    expect(page.locator(".composer")).to_be_visible()
    routes = {
        "chat/r": ".reply",
        "runs?q=apple": "td.main",
        "runs/r?view=timeline": ".span",
        "schedules": ".blank:has-text('No schedules')",
        "memory": ".blank:has-text('No memories')",
        "overview?by=model": ".chart",
        "api": ".operation",
    }
    for index, (route, content) in enumerate(routes.items()):
        page.goto(f"{client.url}/#/{route}")
        expect(page.locator(content).first).to_be_visible()
        restart_server(f"token{index}")
        expect(page.get_by_text("That token was refused")).to_be_visible()
        expect(page.get_by_text("Reconnecting")).to_have_count(0)
        page.get_by_label("Token").fill(f"token{index}")
        click_button(page, "Continue")
        expect(page.locator(content).first).to_be_visible()
        assert page.url == f"{client.url}/#/{route}"
    discard_network_errors(page)


def test_a_new_link_signs_in_the_tab_that_was_refused(restart_server, page):
    url = restart_server("first").url
    page.goto(f"{url}/?token=first#/runs?q=apple")
    search = page.get_by_label("Search runs")
    expect(search).to_have_value("apple")
    for token, create_tab in [("second", lambda: page), ("third", page.context.new_page)]:
        restart_server(token)
        expect(page.get_by_text("That token was refused")).to_be_visible()
        create_tab().goto(f"{url}/#token={token}")
        expect(search).to_have_value("apple")
    discard_network_errors(page)


def test_a_stale_decision_names_the_chat_and_the_calls(serve, page):
    is_stale = False

    def connect_socket(socket):
        def forward_message(message):
            if not is_stale or json.loads(message)["type"] == "error":
                socket.send(message)

        socket.connect_to_server().on_message(forward_message)

    page.route_web_socket(re.compile("/ws$"), connect_socket)
    client = serve(create_refund_agent())
    run = client.run("Refund order 12")
    open_page(page, client, f"runs/{run['id']}")
    expect(page.locator(".approval")).to_have_count(2)
    is_stale = True
    decided_id, pending_id = (call["call_id"] for call in run["pending"])
    client.request_json(f"runs/{run['id']}/deny", {"call_id": decided_id})
    client.wait_until_idle(run["id"])
    page.get_by_role("button", name="Approve").first.click()
    expect(page.get_by_role("alert")).to_have_text(
        "Run “Refund order 12” has no call 'refund(5)' that waits for a decision: it is unknown "
        "or already decided. Pending calls: refund(9000)."
    )
    response = client.post(f"/api/runs/{run['id']}/approve", json={"call_id": decided_id})
    message, parts = (response.json()["error"][name] for name in ("message", "parts"))
    assert "".join(part["text"] for part in parts) == message
    ids = [part.get("run_id") or part.get("call_id") for part in parts]
    assert list(filter(None, ids)) == [run["id"], decided_id, pending_id]


def test_an_error_names_a_chat_that_is_not_open(serve, page):
    blocking_tool = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "Done", tools=[blocking_tool.tool])
    client = serve(agent)
    open_page(page, client, "overview")
    expect(page.locator(".tile").first).to_be_visible()
    client.request_json("runs", {"prompt": "<b>Hold</b> on"})
    page.locator(".chat-row").hover()
    click_button(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("alert")).to_contain_text("Run “<b>Hold</b> on” is live.")
    blocking_tool.opened.set()
    discard_network_errors(page)
