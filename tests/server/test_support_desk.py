"""The multi-tenant example, run by uvicorn as its docstring says, and used through a browser."""

import socket
import sqlite3
import sys
import threading
from contextlib import closing
from itertools import takewhile

import pytest

from outlast import ToolCall
from tests.server.support import Client
from tests.support.environment import ROOT
from tests.support.fake_provider import count_replies, list_tool_results
from tests.support.processes import kill_process, start_process

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uvicorn inherits a socket"),
    pytest.mark.timeout(300),
]

MARKUP_ANSWER = "<b>You are welcome.</b>"
RECORD_TEXT_CHUNKS = """() => {
    window.chunks = [];
    new MutationObserver((records) => {
        const nodes = records.flatMap((record) => [...record.addedNodes]);
        chunks.push(...nodes.filter((node) => node instanceof Text).map((node) => node.data));
    }).observe(document.querySelector("main"), { childList: true, subtree: true });
}"""


class ExampleServer:
    """The test owns the listening socket, so the port is the same after a restart."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._start()

    def _start(self):
        descriptor = self._listener.fileno()
        options = ["--app-dir", ROOT / "examples" / "support_desk", "--fd", descriptor]
        command = [sys.executable, "-m", "uvicorn", *options, "--no-access-log", "app:app"]
        self._process = start_process(*command, pass_fds=[descriptor])
        log = "".join(takewhile(lambda line: "Uvicorn running" not in line, self._process.stderr))
        assert "startup complete" in log, log

    def kill_and_restart(self):
        assert "Traceback" not in kill_process(self._process)[1]
        self._start()

    def close(self):
        kill_process(self._process)
        self._listener.close()

    def log_in(self, account):
        return Client(f"{self.url}/agents", {"Cookie": f"account={account}"})


@pytest.fixture
def server(exit_stack):
    return exit_stack.enter_context(closing(ExampleServer()))


def list_refunded_orders():
    with closing(sqlite3.connect("orders.db")) as database:
        return database.execute("SELECT number FROM orders WHERE refund_id NOT NULL").fetchall()


def test_each_account_has_its_own_instructions_tools_and_runs(server, fake_provider):
    def call_first_tool(request):
        return ToolCall(request["tools"][0]["function"]["name"])

    fake_provider.script = [call_first_tool, lambda request: list_tool_results(request)[0]]
    for account, language, tools, items, run_ids in [
        ("tea-customer-1", "English", ["list_my_orders", "refund"], ["teapot"], []),
        ("tea-customer-2", "German", ["list_my_orders", "refund"], ["kettle"], []),
        ("bike-staff", "English", ["list_shop_orders"], ["saddle"], []),
        (
            "tea-staff",
            "English",
            ["list_shop_orders"],
            ["teapot", "kettle"],
            ["tea-customer-2", "tea-customer-1"],
        ),
    ]:
        with server.log_in(account) as client:
            assert [run["id"] for run in client.request_json("runs")["runs"]] == run_ids
            output = client.run(id=account)["output"]
        assert [item for item in ("teapot", "kettle", "saddle") if item in output] == items
        request = fake_provider.requests[-1]
        assert [tool["function"]["name"] for tool in request["tools"]] == [*tools, "read_result"]
        assert f"Answer in {language}" in request["messages"][0]["content"]
    with server.log_in("unknown") as client:
        assert client.get("/api/runs").status_code == 401


@pytest.mark.exhaustive
def test_a_refund_survives_two_kills_and_is_streamed_to_the_page(server, fake_provider, browser):
    from playwright.sync_api import expect

    is_requested, may_answer = threading.Event(), threading.Event()

    def answer_when_allowed(request):
        is_requested.set()
        assert may_answer.wait(100)
        return list_tool_results(request)[0] if count_replies(request) == 1 else MARKUP_ANSWER

    fake_provider.script = [ToolCall("refund", {"order": 7}), answer_when_allowed]
    with browser.new_context() as customer_context, browser.new_context() as staff_context:
        customer_page, staff_page = customer_context.new_page(), staff_context.new_page()
        customer_page.goto(server.url, timeout=90_000)
        expect(customer_page.get_by_label("Chat")).to_have_text("New chat")
        customer_page.get_by_label("Message").fill("Refund order 7.")
        customer_page.get_by_role("button", name="Send").click()
        expect(customer_page.get_by_text("waits for the staff")).to_be_visible()

        server.kill_and_restart()
        with server.log_in("tea-customer-1") as customer, server.log_in("bike-staff") as outsider:
            [run] = customer.request_json("runs")["runs"]
            decision = {"call_id": customer.wait_until_idle(run["id"])["pending"][0]["call_id"]}
            path = f"/api/runs/{run['id']}/approve"
            assert customer.post(path, json=decision).status_code == 403
            assert outsider.post(path, json=decision).status_code == 404
        assert list_refunded_orders() == []

        staff_page.goto(server.url)
        expect(staff_page.get_by_label("Chat")).to_contain_text("New chat")
        staff_page.get_by_label("Account").select_option("tea-staff")
        staff_page.get_by_label("Chat").select_option(run["id"])
        staff_page.get_by_role("button", name="approve").click()
        assert is_requested.wait(60)
        server.kill_and_restart()
        may_answer.set()
        expected_lines = ["Refund order 7.", "The teapot is refunded."]
        expect(customer_page.locator("main p")).to_have_text(expected_lines, timeout=90_000)
        assert list_refunded_orders() == [(7,)]

        may_answer.clear()
        customer_page.evaluate(RECORD_TEXT_CHUNKS)
        customer_page.get_by_label("Message").fill("Thanks.")
        customer_page.get_by_role("button", name="Send").click()
        expect(customer_page.get_by_text("Thanks.")).to_be_visible()
        may_answer.set()
        expected_lines += ["Thanks.", MARKUP_ANSWER]
        expect(customer_page.locator("main p")).to_have_text(expected_lines)
        assert customer_page.evaluate("chunks") == ["<b>You a", "re welco", "me.</b>"]
