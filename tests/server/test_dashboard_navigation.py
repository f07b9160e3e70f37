"""The dashboard's filters, its running times, and what it preserves across navigation."""

import re
import threading
import time

import pytest
from playwright.sync_api import expect

from outlast import Runtime, Schedule, tool
from tests.server.test_memories import save_memories
from tests.server.test_pages import click_button, echo_agent, navigate_to, open_page
from tests.server.test_workflow_pages import nap
from tests.support.agents import add, create_scripted_agent, create_tool_call
from tests.support.environment import wait_until

pytestmark = pytest.mark.exhaustive

pay = tool(lambda: "paid", name="pay", approval=True)


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def expect_tabs(page, *texts):
    expect(page.locator(".tabs button")).to_have_text(texts)


def expect_selected(page, *names):
    for name in names:
        expect(page.get_by_role("button", name=name, pressed=True)).to_be_visible()


def iterate_returns(page, link_name=None):
    """Leave the page and return to it in each way, and yield after each."""
    page.reload()
    yield
    for return_to_page in [page.go_back, link_name and (lambda: click_link(page, link_name))]:
        if return_to_page:
            click_link(page, "New chat")
            expect(page.locator(".composer")).to_be_visible()
            return_to_page()
            yield


def test_tab_counts_follow_every_filter(each_database, serve, page):
    payer = create_scripted_agent(create_tool_call("pay"), name="payer", tools=[pay])
    client = serve(echo_agent, payer, nap)
    client.run("Apple pie", metadata={"user": "ana", "order": 7})
    client.run("Pear tart", metadata={"user": "ana b", "order": "8"})
    client.run("Apple juice", agent="payer", metadata={"user": "ana"})
    client.request_json("runs", {"agent": "nap", "id": "nap", "metadata": {"user": "ana"}})
    wait_until(lambda: client.request_json("runs/nap")["is_sleeping"])
    for query in ({}, {"metadata": '{"user": "ana"}'}, {"q": "nap"}):
        assert client.request_json("runs", **query)["sleeping_count"] == 1
    assert client.request_json("runs", status="waiting")["total"] == 2

    open_page(page, client, "runs")
    rows, metadata = page.locator("td.main"), page.get_by_label("Metadata")
    expect_tabs(page, "All4", "Waiting1", "Sleeping1", "Completed2")
    page.get_by_role("button", name="Sleeping").click()
    expect(rows).to_have_text(["Workflownap()"])
    page.get_by_role("button", name="Waiting").click()
    expect(rows).to_have_text(["Apple juice"])
    page.get_by_label("Search runs").fill("apple")
    expect_tabs(page, "All2", "Waiting1", "Completed1")
    page.get_by_label("Agent").select_option("echo")
    expect_tabs(page, "All1", "Waiting0", "Completed1")
    click_button(page, "Clear the filters")

    metadata.fill("user=ana")
    expect_tabs(page, "All3", "Waiting1", "Sleeping1", "Completed1")
    for text, title in [
        ('user="ana b"', "Pear tart"),
        ("user=ana order=7", "Apple pie"),
        ("order = 8", "Pear tart"),
        ('{"order": 7}', "Apple pie"),
    ]:
        metadata.fill(text)
        expect(rows).to_have_text([title])
    metadata.fill("user")
    expect(page.get_by_text("Write the metadata as key=value")).to_be_visible()
    metadata.fill("order=8")
    rows.get_by_text("Pear tart").click()
    click_link(page, 'user="ana b"')
    expect(metadata).to_have_value('user="ana b"')
    expect(rows).to_have_text(["Pear tart"])


def test_options_survive_a_reload_back_and_links(each_database, serve, page):
    client = serve(echo_agent)
    client.run("Apple", metadata={"user": "ana"})
    client.run("Pear")
    open_page(page, client, "runs")
    page.get_by_label("Search runs").fill("a?&#")
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.get_by_label("Search runs").fill("apple")
    page.get_by_label("Metadata").fill("user=ana")
    page.get_by_label("Agent").select_option("echo")
    page.get_by_role("button", name="Completed").click()
    for _ in iterate_returns(page, "Runs"):
        expect(page.locator("td.main")).to_have_text(["Apple"])
        expect(page.get_by_label("Search runs")).to_have_value("apple")
        expect(page.get_by_label("Metadata")).to_have_value("user=ana")
        expect(page.get_by_label("Agent")).to_have_value("echo")
        expect_selected(page, "Completed")

    page.locator("td.main a").click()
    click_button(page, "Timeline")
    page.locator(".span", has_text="Answer").click()
    for _ in iterate_returns(page):
        expect_selected(page, "Timeline")
        expect(page.get_by_label("Details", exact=True)).to_contain_text("You said: Apple")

    click_link(page, "Overview")
    click_button(page, "By model")
    click_button(page, "30 days")
    for _ in iterate_returns(page, "Overview"):
        expect_selected(page, "By model", "30 days")
        expect(page.locator("th.main")).to_have_text("model")
        expect(page.get_by_role("link", name="Overview")).to_have_attribute("aria-current", "page")


def test_back_shows_the_options_of_its_own_history_entry(serve, page):
    open_page(page, serve(echo_agent), "overview?by=unknown&days=x")
    expect_selected(page, "By agent", "7 days")
    click_link(page, "Runs")
    click_link(page, "Schedules")
    expect(page.get_by_text("No schedules yet")).to_be_visible()
    click_link(page, "Runs")
    page.get_by_label("Search runs").fill("apple")
    page.go_back()
    page.go_back()
    expect(page.get_by_label("Search runs")).to_have_value("")


def test_scroll_positions_survive_a_reload_back_and_links(serve, page):
    calls = [create_tool_call("add", a=number, b=1) for number in range(8)]
    save_memories("a/b", *(f"Fact {number}" for number in range(60)))
    with Runtime() as runtime:
        for number in range(15):
            runtime.run(echo_agent, f"Number {number}.")
        runtime.run(create_scripted_agent(*calls, "Done", tools=[add]), "Add", "long")
    schedules = [Schedule(nap, "0 2 1 1 *", name=f"nap {number}") for number in range(5)]
    client = serve(echo_agent, *schedules)
    page.set_viewport_size({"width": 1100, "height": 480})
    open_page(page, client, "runs")
    for route, link_name, content in [
        ("runs", "Runs", "tbody tr"),
        ("runs/long", None, ".node"),
        ("schedules", "Schedules", ".schedule"),
        ("memory?namespace=a%2Fb&offset=50", "Memory", ".memories li"),
        ("overview", "Overview", ".chart"),
        ("api", "API", ".operation"),
    ]:
        navigate_to(page, route)
        expect(page.locator(content).first).to_be_visible()
        scroller = page.locator("main .scroller, main .canvas").first
        scroller.evaluate("element => element.scrollTo(0, 160)")
        for _ in iterate_returns(page, link_name):
            expect(scroller, route).to_have_js_property("scrollTop", 160)
            assert page.url.endswith(f"#/{route}")


def test_running_times_tick_on_the_servers_clock(serve, page):
    release_event = threading.Event()
    hold = tool(lambda: release_event.wait(200), name="hold")
    client = serve(create_scripted_agent(create_tool_call("hold"), "Done", tools=[hold]))
    client.request_json("runs", {"prompt": "Go", "id": "r"})
    page.clock.install(time=time.time() + 5 * 3600)
    try:
        for route, selectors in [
            ("runs", ["td.number >> nth=0", "td.faint >> nth=0"]),
            ("runs/r", [".facts div:has-text('Time') dd", ".node:has-text('hold')"]),
            ("chat/r", [".took"]),
        ]:
            open_page(page, client, route)
            expect(page.locator(selectors[-1])).to_contain_text(re.compile(r"\d s|now|min"))
            page.clock.fast_forward("20:00")
            for selector in selectors:
                expect(page.locator(selector)).to_contain_text(re.compile(r"2\d min"))
    finally:
        release_event.set()
    client.wait_until_idle("r")
    expect(page.locator(".took")).not_to_contain_text(re.compile(r"2\d min"))
