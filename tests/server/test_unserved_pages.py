"""The notice of a run or a schedule that is not served, and the command in it."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from outlast import Runtime, Schedule
from outlast.runtime.loader import load_agent
from tests.server.support import authenticate_by_header, log_in
from tests.server.test_pages import click_button, echo_agent, open_page
from tests.server.test_recovery_pages import create_refund_agent
from tests.server.test_workflow_pages import nap
from tests.support.processes import run_process

pytestmark = pytest.mark.exhaustive

PAYER_SOURCE = """
from outlast import Agent, ToolCall, tool
from outlast.testing import ScriptedModel
pay = tool(lambda: "paid", name="pay", approval=True)
agent = Agent("payer", ScriptedModel(ToolCall("pay"), "It is paid."), [pay])
"""


def test_the_shown_command_continues_a_run_that_is_not_served(serve, page, tmp_path):
    run_id, journal = "-it's $(a) run", tmp_path / "my journal.db"
    Path("payer.py").write_text(PAYER_SOURCE)
    with Runtime(journal) as runtime:
        runtime.run(load_agent("payer.py").agent, "Pay", run_id)
    open_page(page, serve(echo_agent, journal=journal), "runs")
    page.locator("td.main a").click()
    notice = page.get_by_role("note")
    expect(notice).to_contain_text("does not serve this run's agent “payer”. A decision")
    click_button(page, "Approve")
    expect(notice).to_contain_text("To continue this run")
    click_button(page, "Copy the command")
    command = page.evaluate("navigator.clipboard.readText()")
    expect(notice.locator("code")).to_have_text(command)

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "OUTLAST_HOME": str(tmp_path / "other home")}
    result = run_process("sh", "-c", command, env=environment, cwd=tmp_path)
    assert (result.returncode, result.stdout.strip()) == (0, "It is paid."), result.stderr
    expect(page.locator(".title .badge")).to_have_text("Completed")
    expect(notice).to_be_hidden()


def test_a_command_says_what_it_lacks(serve, page, monkeypatch, home, postgres_url):
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    with Runtime() as runtime:
        runtime.run(create_refund_agent(), "Refund", "r", deps=1, metadata={"user": "ana"})
        runtime.pause_schedule(Schedule(nap, "0 2 * * *", name="night shift"))
    client = serve(echo_agent, authenticate=authenticate_by_header)
    open_page(page, client, "runs/r")
    notice, prefix = page.get_by_role("note"), f"OUTLAST_HOME={shlex.quote(str(home))} outlast"
    expect(notice.locator(".command")).to_have_text(f"{prefix} resume --agent FILE.py:NAME r")
    expect(notice.locator(".faint")).to_contain_text(["No file is known", "deps", "PostgreSQL"])
    page.get_by_role("link", name="Schedules").click()
    command = f"{prefix} schedules run --agent FILE.py:NAME 'night shift'"
    expect(notice.locator(".command")).to_have_text(command)
    with log_in(client, user="ana") as user:
        assert user.request_json("runs/r")["resume_command"] is None
        assert "OUTLAST_HOME" not in user.post("/api/runs/r/resume").text
