"""Workflows and schedules on the pages, in Chromium."""

import asyncio
import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from outlast import Reply, Schedule, StepError, Usage, tool, workflow
from outlast.testing import skip_time
from tests.server.test_pages import click_button, locate_answers, open_page, send_message
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.environment import wait_until

MARKUP = "<img src=x onerror=alert(1)>"


async def invert(number: int) -> float:
    return 1 / number


@workflow
async def invert_all(context, count: int) -> int:
    async def invert_or_skip(number):
        try:
            return await context.run_step(invert, count - number - 1)
        except StepError:
            return None

    return len(await context.map(invert_or_skip, range(count), max_concurrency=200))


@workflow
async def nap(context) -> None:
    await context.sleep(timedelta(days=3))


def locate_node(page, text):
    return page.locator(".node", has_text=text)


def submit_dialog(page, label, text=None):
    if text is not None:
        page.locator("dialog textarea").fill(text)
    page.locator("dialog").get_by_role("button", name=label, exact=True).click()


def test_a_workflow_is_started_signalled_approved_and_redone(serve, page):
    payments = []

    @tool(approval=True, approval_timeout=3600)
    def pay(amount: int) -> None:
        payments.append(amount)

    @workflow
    async def order(context, note: str) -> object:
        await asyncio.gather(context.run_step(invert, 2), context.run_agent(clerk, note))
        review = await context.wait_for_signal("review", timeout=3600)
        await context.run_step(pay, 1)
        await context.run_step(pay, 2)
        return review

    clerk = create_scripted_agent("Checked", name="clerk")
    client = serve(order)
    page.goto(client.link)
    expect(page.get_by_role("link", name="New chat")).to_have_count(0)
    click_button(page, "Start a workflow")
    submit_dialog(page, "Start", f'"{MARKUP}"')
    expect(locate_node(page, "review")).to_contain_text("until")
    left, right = (locate_node(page, name).bounding_box() for name in ("invert", "clerk"))
    assert left["y"] == right["y"] and left["x"] < right["x"]
    expect(locate_node(page, "clerk")).to_contain_text(MARKUP)

    click_button(page, "Send the signal")
    submit_dialog(page, "Send", "{approved")
    expect(page.locator("dialog .problem")).to_contain_text("not JSON")
    submit_dialog(page, "Send", str(2**60 + 1))
    expect(page.locator(".approval")).to_contain_text("denied unless approved by")
    # The second click of this double click lands on the next step's button.
    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(), page.mouse.up()
    expect(page.locator(".approval pre")).to_contain_text("2")
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    click_button(page, "Deny")
    expect(page.locator(".title .badge")).to_have_text("Failed")
    assert payments == [1]
    click_button(page, "Resume")
    click_button(page, "Approve")
    expect(locate_node(page, "Output")).to_contain_text(str(2**60 + 1))

    source_url = page.url
    locate_node(page, "review").click()
    click_button(page, "Redo from step 3")
    submit_dialog(page, "Redo")
    expect(page.get_by_role("button", name="Send the signal")).to_be_visible()
    assert page.url != source_url and len(clerk.model.requests) == 1
    locate_node(page, "clerk").click()
    page.get_by_role("link", name="Open its run").click()
    expect(locate_node(page, "Answer")).to_contain_text("Checked")


@pytest.mark.exhaustive
def test_a_wide_map_is_folded_and_only_visible_steps_are_rendered(serve, page):
    client = serve(invert_all)
    open_page(page, client, "runs/" + client.run("", input=10_000)["id"])
    expect(page.locator(".node")).to_contain_text(["Input", "9,999 done · 1 failed", "Output"])
    locate_node(page, "10,000 items").click()
    page.locator(".step-link").click()
    expect(page.locator(".inspector")).to_contain_text("ZeroDivisionError")
    expect(page.locator('.node[aria-pressed="true"]')).to_be_in_viewport()
    assert page.locator(".node").count() < 200
    click_button(page, "Timeline")
    expect(page.locator('.span[aria-pressed="true"]')).to_contain_text("Error")
    assert page.locator(".span").count() < 200


@pytest.mark.exhaustive
def test_the_chat_shows_a_workflow_tool_and_redirects_a_workflow_run(serve, page):
    @workflow
    async def confirm(context) -> object:
        await asyncio.gather(*(context.run_step(invert, number) for number in range(1, 7)))
        return await context.wait_for_signal("confirmed")

    desk = create_scripted_agent(create_tool_call("confirm"), "Booked", tools=[confirm.as_tool()])
    client = serve(nap, desk)
    page.goto(client.link)
    send_message(page, "Book it")
    expect(page.locator(".step-list")).to_contain_text("6 done")
    click_button(page, "Send the signal")
    submit_dialog(page, "Send")
    expect(locate_answers(page)).to_have_text("Booked")

    client.request_json("runs", {"agent": "nap", "id": "nap"})
    open_page(page, client, "chat/nap")
    expect(page).to_have_url(re.compile("#/runs/nap$"))
    expect(page.locator(".title .badge")).to_have_text("Sleeping")
    expect(page.locator(".composer, .approval")).to_have_count(0)
    page.get_by_role("link", name="All runs").click()
    expect(page.locator("tbody tr").first).to_contain_text("Sleepingwakes in 3 daysWorkflownap()")


@pytest.mark.exhaustive
def test_a_schedule_is_run_once_paused_and_resumed(serve, page):
    with skip_time() as clock:
        client = serve(Schedule(nap, "0 2 * * *", timezone="Asia/Tokyo", name=f"a/{MARKUP}"))
        open_page(page, client, "schedules")
        card = page.locator(".schedule")
        expect(card).to_contain_text(re.compile(r"<img.*Asia/Tokyo.*2:00\sAM"))
        page.get_by_role("button", name="Run now").dblclick()
        expect(card.locator(".badge")).to_have_text("Sleeping")
        clock.advance(timedelta(days=1))
        expect(card).to_contain_text("Skipped1 tick")
        page.get_by_role("button", name="Pause").dblclick(delay=100)
        expect(card).to_contain_text(re.compile("Paused.*Next runNone"))
        click_button(page, "Resume")
        expect(card).not_to_contain_text("Paused")
        assert client.request_json("runs")["total"] == 1


def test_the_overview_counts_cost_once_and_no_waits(serve):
    clerk = create_scripted_agent(Reply("Done", usage=Usage(10, 5, cost=0.25)), name="clerk")

    @workflow
    async def ask(context) -> None:
        await context.run_agent(clerk, "Go")
        await context.sleep(timedelta(days=3))

    @workflow
    async def delegate(context) -> None:
        await context.run_workflow(ask)

    with skip_time() as clock:
        client = serve(delegate)
        path = "runs/" + client.request_json("runs", {"agent": "delegate"})["id"]
        wait_until(lambda: client.request_json(path)["is_sleeping"])
        clock.advance(timedelta(days=3))
        wait_until(lambda: client.request_json(path)["status"] == "completed")
    wait_until(lambda: not client.request_json("overview")["uncounted"])
    series = client.request_json("overview", by="tool")["series"]
    totals = {name: sum(values) for name, values in series["all"][""].items()}
    assert (totals["count"], totals["tokens"], totals["cost"]) == (1, 15, 0.25)
    assert totals["duration_count"] == 1 and totals["seconds"] < 3600
    assert series["tool"].keys() == {"ask", "clerk"}
