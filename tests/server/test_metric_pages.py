"""Worked cases of the dashboard's metrics, in Chromium, on SQLite and on PostgreSQL."""

import asyncio
import json
import re
import threading
import time
from datetime import datetime, timedelta
from functools import reduce
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import msgspec
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from outlast import Agent, Model, Runtime, tool, workflow
from outlast.core import events as e
from outlast.core.errors import ModelError
from outlast.core.messages import Reply, ToolCall, Usage
from outlast.core.run_info import RunInfo, update_run_info
from outlast.journal import open_journal, resolve_location
from outlast.runtime import run_log
from outlast.server.metrics import overview
from outlast.testing import ScriptedModel, skip_time
from tests.server.test_pages import click_button, navigate_to, open_page
from tests.support.environment import wait_until

pytestmark = pytest.mark.exhaustive


class EventClock:
    """The time of journaled events. It starts an hour ago, and almost stands still."""

    def __init__(self):
        self.now = time.time() - 3600

    def time(self):
        self.now += 1e-5
        return self.now

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(each_database, monkeypatch):
    monkeypatch.setattr(run_log, "time", clock := EventClock())
    return clock


def create_work_tool(clock):
    def work(seconds: float) -> str:
        clock.advance(seconds)
        return "Worked"

    return tool(work)


def create_model(spec, *script):
    model = ScriptedModel(*script)
    model.spec = spec
    return model


def create_priced_reply(token_count, cost, *calls):
    return Reply("" if calls else "Done", list(calls), Usage(token_count, 0, cost=cost))


def expect_fact(page, name, value):
    expect(page.locator(f".facts dt:text-is('{name}') + dd")).to_have_text(value)


def expect_rows(page, grouping, rows):
    """Check the overview's table. A row's cells may end early."""
    click_button(page, f"By {grouping}")
    expect(page.locator("th.main")).to_have_text(grouping)
    expect(page.locator("tbody tr")).to_have_count(len(rows))
    for name, *cells in rows:
        row = page.locator("tbody tr", has=page.get_by_text(name, exact=True))
        for index, text in enumerate(cells):
            expect(row.locator("td.number").nth(index)).to_have_text(text)


def interrupt_and_cancel(clock, create_agent, run_id):
    """Interrupt a run in the tool `hang`, and cancel it a minute later."""
    has_started = threading.Event()

    async def hang() -> str:
        has_started.set()
        return await asyncio.Future()

    runtime = Runtime()
    runtime.start(create_agent(tool(hang)), run_id, run_id)
    assert has_started.wait(60)
    runtime.close(wait=False)
    clock.advance(61.4)
    with Runtime() as runtime:
        wait_until(lambda: runtime.get(run_id).status == "interrupted")
        runtime.get(run_id).cancel()


def test_downtime_before_a_cancellation_is_not_working_time(clock, serve, page):
    def create_worker(hang):
        script = ScriptedModel(ToolCall("work", {"seconds": 1.6}), ToolCall("hang"))
        return Agent("worker", script, [create_work_tool(clock), hang])

    def create_boss(hang):
        script = ScriptedModel(ToolCall("worker", {"prompt": "Go"}))
        return Agent("boss", script, [create_worker(hang).as_tool()])

    interrupt_and_cancel(clock, create_worker, "alone")
    interrupt_and_cancel(clock, create_boss, "team")
    open_page(page, serve(Agent("other", ScriptedModel())), "runs/alone")
    expect_fact(page, "Time", "1.6 s")
    navigate_to(page, "runs/team")
    expect_fact(page, "Id", "team")
    expect_fact(page, "Time", "1.6 s")
    navigate_to(page, "runs")
    expect(page.locator("tbody td:nth-child(5)")).to_have_text(["1.6 s", "1.6 s"])
    navigate_to(page, "overview")
    expect_rows(page, "agent", [("worker", "2", "0", "1.6 s"), ("boss", "1", "0", "1.6 s")])
    tool_rows = [
        ("work", "2", "0", "1.6 s"),
        ("hang", "2", "0", "–"),
        ("worker", "1", "0", "1.6 s"),
    ]
    expect_rows(page, "tool", tool_rows)


def test_each_agent_has_its_own_usage_and_a_fork_only_its_new_usage(clock, serve, page):
    handoff = create_priced_reply(100, 0.25, ToolCall("transfer_to_billing"))
    model = ScriptedModel(handoff, create_priced_reply(700, 0.5))
    client = serve(Agent("triage", model, handoffs=[Agent("billing", model)]))
    client.run(id="r")
    open_page(page, client, "runs/r")
    expect(page.locator(".run-usage li")).to_have_text(
        ["triage 100 tokens · $0.25", "billing 700 tokens · $0.50"]
    )
    fork_id = client.request_json("runs/r/fork", {"step": 1})["id"]
    client.wait_until_idle(fork_id)
    navigate_to(page, f"runs/{fork_id}")
    expect_fact(page, "Tokens", "700")
    expect(page.locator(".run-usage")).to_have_count(0)
    navigate_to(page, "overview")
    instant = re.compile(r"\d ms")
    expect_rows(
        page,
        "agent",
        [
            ("triage", "1", "0", instant, "100", "$0.25"),
            ("billing", "2", "0", instant, "1,400", "$1.00"),
        ],
    )
    expect(page.locator(".tile b")).to_have_text(["2", "0", instant, "1,500", "$1.25"])


def test_a_call_takes_all_of_its_attempts_and_none_of_its_waits(clock, serve, page):
    attempts = []

    @tool(retries=2)
    def flaky() -> str:
        clock.advance(1)
        attempts.append(None)
        return "Fine" if len(attempts) % 3 == 0 else 1 / 0

    @tool(approval=True)
    def pay() -> str:
        clock.advance(4)
        return "Paid"

    clerk_script = ScriptedModel(ToolCall("work", {"seconds": 2}), ToolCall("pay"), "Paid")
    clerk = Agent("clerk", clerk_script, [create_work_tool(clock), pay])
    script = ScriptedModel(ToolCall("flaky"), ToolCall("clerk", {"prompt": "Pay"}), "Done")

    @workflow
    async def nightly(context) -> None:
        await context.run_step(flaky)
        await context.sleep(timedelta(days=1))
        await context.run_step(pay)

    def approve_later(run_id):
        [call] = wait_until(lambda: client.request_json(f"runs/{run_id}")["pending"])
        clock.advance(600)
        client.request_json(f"runs/{run_id}/approve", {"call_id": call["call_id"]})
        wait_until(lambda: client.request_json(f"runs/{run_id}")["status"] == "completed")

    with skip_time() as timers:
        client = serve(Agent("boss", script, [flaky, clerk.as_tool()]), nightly)
        client.run(id="r")
        open_page(page, client, "runs/r")  # the second half arrives live
        expect(page.locator(".node", has_text="flaky")).to_contain_text("×3 · 3.0 s")
        approve_later("r")
        client.request_json("runs", {"agent": "nightly", "id": "w"})
        wait_until(lambda: client.request_json("runs/w")["is_sleeping"])
        clock.advance(600)
        timers.advance(timedelta(days=1))
        approve_later("w")
    expect(page.locator(".node", has_text="clerk").locator(".aside")).to_have_text("6.0 s")
    expect_fact(page, "Time", "9.0 s")
    navigate_to(page, "chat/r")
    expect(page.locator(".took").first).to_have_text("3.0 s")
    navigate_to(page, "runs/w")
    expect_fact(page, "Time", "7.0 s")
    expect(page.locator(".node", has_text="flaky")).to_contain_text("×3 · 3.0 s")
    navigate_to(page, "overview")
    expect(page.locator(".tile b").nth(2)).to_have_text("8.0 s")
    expect_rows(
        page,
        "tool",
        [
            ("flaky", "2", "0", "3.0 s"),
            ("pay", "2", "0", "4.0 s"),
            ("clerk", "1", "0", "6.0 s"),
            ("work", "1", "0", "2.0 s"),
        ],
    )


def test_a_run_that_fails_five_times_is_one_failure(each_database, serve, page):
    broken = Agent("broken", create_model("a/broken", ModelError("No key")))
    client = serve(Agent("sound", create_model("a/sound", "Done")), broken)
    for _ in range(3):
        client.run()
    client.run(agent="broken", id="r")
    for _ in range(4):
        client.request_json("runs/r/resume", {})
        assert client.wait_until_idle("r")["status"] == "failed"
    open_page(page, client, "overview")
    expect(page.locator(".tile", has_text="Failures")).to_have_text("Failures125% of runs")
    expect_rows(page, "agent", [("sound", "3", "0"), ("broken", "1", "1")])
    expect_rows(page, "model", [("a/sound", "3", "0"), ("a/broken", "5", "5")])
    broken.model.script = ["Done"]
    client.request_json("runs/r/resume", {})
    expect(page.locator(".tile", has_text="Failures")).to_have_text("Failures00% of runs")


def test_retries_and_a_fallback_show_afterwards(each_database, serve, page, fake_provider):
    statuses = [503]
    fake_provider.script = [
        lambda request: (
            500 if request["model"] == "first" else (statuses.pop() if statuses else "Done")
        )
    ]
    models = [
        Model(f"openai-chat/{name}", base_url=fake_provider.url, retries=1)
        for name in ("first", "second")
    ]
    agent = Agent("a", models)
    with Runtime() as runtime:
        runtime.run(agent, "Go", "r")
    titles = [
        "openai-chat/first failed 2 times, so openai-chat/second took over",
        "openai-chat/second failed, and was retried",
    ]
    open_page(page, serve(agent), "chat/r")
    expect(page.locator(".note b")).to_have_text(titles)
    navigate_to(page, "runs/r")
    expect_fact(page, "Model", "openai-chat/second")
    expect(page.locator(".run-usage li")).to_contain_text(
        ["first 2 requests, 2 failed", "second 2 requests, 1 failed · 110 tokens"]
    )
    page.locator(".node", has_text=titles[0]).click()
    expect(page.locator(".inspector .problem")).to_contain_text(["HTTP 500", "HTTP 500"])
    navigate_to(page, "overview")
    expect_rows(
        page,
        "model",
        [
            ("openai-chat/first", "2", "2", "–", "0"),
            ("openai-chat/second", "2", "1", re.compile("s$"), "110"),
        ],
    )


def test_a_request_and_a_calls_input_are_exact(each_database, serve, page, fake_provider):
    arguments = {"zeta": 1.0, "table": {"10": "a", "2": "b"}, "alpha": 12345678901234567890}

    def save(zeta: float, table: dict[str, str], alpha: int) -> str:
        return "Saved"

    fake_provider.script = [ToolCall("save", arguments), "Done"]
    agent = Agent("a", fake_provider.model(extra_body={"logit_bias": {"9": 1.0, "3": 2}}), [save])
    agent.run("Go", id="script")
    client = serve(agent)
    client.run(id="served")
    open_page(page, client)
    details = page.get_by_label("Details", exact=True)
    for run_id, sent in (
        ("script", fake_provider.requests[1]),
        ("served", fake_provider.requests[3]),
    ):
        # On PostgreSQL every run streams, for the watchers in other processes.
        assert sent.get("stream", False) == (run_id == "served" or each_database == "postgres")
        navigate_to(page, f"runs/{run_id}")
        expect_fact(page, "Id", run_id)
        page.locator(".node.is-call").click()
        expect(details.locator("section", has_text="Input").locator("pre")).to_have_text(
            json.dumps(arguments, indent=2)
        )
        page.locator(".node.is-answer").click()
        click_button(page, "JSON")
        request = details.locator("section", has_text="Request as sent")
        expect(request.locator("pre")).to_have_text(json.dumps(sent, indent=2))


def write_format_1_runs(runs):
    """Store each run's timestamped events without a format, as the released code did."""

    async def write():
        journal = await open_journal(resolve_location())
        for run_id, events in runs.items():
            events = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]
            info = reduce(update_run_info, events, RunInfo(run_id))
            await journal.append(None, info, 1, [*map(msgspec.json.encode, events)])
        await journal.close()

    # Playwright's event loop occupies this thread.
    thread = threading.Thread(target=lambda: asyncio.run(write()))
    thread.start()
    thread.join()


def test_runs_of_format_1_have_the_same_metrics(each_database, serve, page):
    start, call = time.time() - 3600, ToolCall("hang")
    setup = e.Setup("a", [{"spec": "a/first"}, {"spec": "a/second"}])
    opening = [e.RunStarted("a", "Go" * 10_000, at=start), e.AgentSet(setup, at=start)]
    reply = Reply("", [call], Usage(5, 5, cost=0.0), model="a/second")
    reason = "Every model failed.\na/first (HTTP 500): Down.\na/second: Down."
    write_format_1_runs(
        {
            "killed": [
                *opening,
                e.ModelReplied(reply, 2, 1.6, at=start + 1.6),
                e.ToolStarted(call.call_id, "hang", at=start + 1.6),
                e.CancelRequested(at=start + 63),
                e.ToolFinished(call.call_id, "hang", "", "cancelled", at=start + 63),
                e.RunFinished("cancelled", at=start + 63),
            ],
            "failed": [*opening, e.RunFinished("failed", reason, at=start + 0.4)],
        }
    )
    open_page(page, serve(Agent("other", ScriptedModel())), "runs/killed")
    expect_fact(page, "Time", "1.6 s")
    page.locator(".node.is-model").click()
    expect(page.get_by_text("Request, rebuilt from the journal")).to_be_visible()
    navigate_to(page, "overview")
    expect_rows(page, "agent", [("a", "2", "1", "1.0 s")])
    expect_rows(page, "model", [("a/first", "1", "1"), ("a/second", "2", "1", "1.6 s")])


@pytest.mark.parametrize("zone_name", ["Asia/Kolkata", "America/New_York"])
def test_a_run_is_plotted_on_its_local_day(each_database, serve, browser, monkeypatch, zone_name):
    # New York's daylight saving time ends on November 1.
    def get_timestamp(*fields):
        return datetime(2026, *fields, tzinfo=ZoneInfo(zone_name)).timestamp()

    monkeypatch.setattr(overview, "time", SimpleNamespace(time=lambda: get_timestamp(11, 10, 12)))
    starts = [(10, 12, 0, 5), (10, 25, 0, 5), (10, 25, 23, 55), (11, 1, 23, 55), (11, 10, 0, 5)]
    write_format_1_runs(
        {
            f"r{index}": [e.RunStarted("a", "Go", at=at), e.RunFinished("completed", at=at)]
            for index, at in enumerate(get_timestamp(*fields) for fields in [*starts, (10, 11, 23)])
        }
    )
    with browser.new_context(timezone_id=zone_name, locale="en-US") as context:
        page = context.new_page()
        open_page(page, serve(Agent("other", ScriptedModel())), "overview?days=30")
        expect(page.locator(".tile b").first).to_have_text("5")
        chart = page.locator(".chart").first
        expect(chart.locator(".x-axis span")).to_have_text(["Oct 12", "Oct 27", "Nov 10"])
        for slot, text in {0: "Oct 12a1", 13: "Oct 25a2", 20: "Nov 1a1", 29: "Nov 10a1"}.items():
            chart.locator(".slot").nth(slot).hover()
            expect(chart.locator(".tip")).to_have_text(text)
