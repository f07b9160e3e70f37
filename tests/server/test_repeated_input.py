"""In Chromium, a double click, a repeated key and a retry after a lost response each act once."""

import asyncio

import pytest
from playwright.sync_api import expect

from outlast import Agent, tool, workflow
from outlast.core.messages import ToolCall
from outlast.testing import ScriptedModel
from tests.server.browser_input import TimedInput
from tests.server.support import PNG, PausingModel
from tests.server.test_pages import click_button, locate_answers, open_page, send_message


def locate_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def create_refund_agent(refunds, *script):
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Refunded"

    return Agent("refunds", ScriptedModel(*script, "Done"), [tool(refund, approval=True)])


def create_refund_call(amount):
    return ToolCall("refund", {"amount": amount})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "interval_seconds"), [("double_click", 0.12), ("mouse", 0.3), ("touch", 0.2)]
)
def test_a_control_that_appears_under_the_pointer_ignores_the_second_click(
    serve, page, kind, interval_seconds
):
    async def wait_forever() -> None:
        await asyncio.Future()

    refunds = []
    first_calls = [create_refund_call(5), create_refund_call(9000)]
    client = serve(
        create_refund_agent(refunds, first_calls, create_refund_call(7)),
        Agent("slow", ScriptedModel("Hello", ToolCall("wait_forever")), [wait_forever]),
    )
    pointer = TimedInput(page, kind, interval_seconds)
    open_page(page, client, "runs/" + client.run()["id"])

    def locate_approve_button(amount):
        return locate_button(page.locator(".approval", has_text=f'"amount": {amount}'), "Approve")

    # The call below moves up, and then the next step's call appears.
    for amount, next_amount in [(5, 9000), (9000, 7)]:
        pointer.click(locate_approve_button(amount))
        expect(locate_approve_button(amount)).to_have_count(0)
        pointer.click_again(locate_approve_button(next_amount))
    assert (pointer.get_commands(), refunds) == (["approve"] * 2, [5, 9000])

    run_id = client.run(agent="slow")["id"]
    page.evaluate("id => location.hash = `#/chat/${id}`", run_id)
    page.get_by_label("Message", exact=True).fill("Wait")
    pointer.click(locate_button(page, "Send"))
    expect(page.locator(".card[data-status=running]")).to_be_visible()
    pointer.click_again(locate_button(page, "Stop"))

    page.evaluate("id => location.hash = `#/runs/${id}`", run_id)
    pointer.click(locate_button(page, "Cancel"))
    pointer.click_again(locate_button(page, "Resume"))
    assert pointer.get_commands()[2:] == ["send", "cancel"]
    assert client.wait_until_idle(run_id)["status"] == "cancelled"


@pytest.mark.exhaustive
def test_a_double_click_on_the_send_button_of_an_edit_makes_one_fork(serve, page):
    client = serve(Agent("a", ScriptedModel("Hello")))
    pointer = TimedInput(page)
    open_page(page, client, "chat/" + client.run()["id"])
    click_button(page, "Edit the message")
    page.get_by_label("Edited message").fill("Edited")
    # The editor stays open, as on a slow connection.
    send_button = locate_button(page.locator(".editing"), "Send")
    lose_response(page, lambda: pointer.click(send_button))
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    pointer.click_again(send_button)
    assert pointer.get_commands() == ["fork"]

    page.reload()
    expect(page.get_by_label("Edited message")).to_have_value("Edited")
    send_button.click()
    expect(page.locator(".bubble")).to_have_text("Edited")
    assert client.request_json("runs")["total"] == 2


@pytest.mark.exhaustive
def test_a_repeated_or_held_enter_acts_once(serve, page):
    refunds = []
    client = serve(create_refund_agent(refunds, create_refund_call(5), create_refund_call(9000)))
    keyboard = TimedInput(page)
    open_page(page, client, "chat/" + client.run()["id"])
    message_box = page.get_by_label("Message", exact=True)
    message_box.fill("An unfinished draft")
    locate_button(page, "Approve").focus()
    keyboard.press_enter()
    expect(page.locator(".approval")).to_contain_text("9000")
    expect(message_box).to_be_focused()
    keyboard.press_enter_again()
    assert (keyboard.get_commands(), refunds) == (["approve"], [5])

    locate_button(page, "Edit").focus()
    keyboard.press_enter()
    locate_button(page.get_by_role("dialog"), "Approve").focus()
    keyboard.press_enter_again()
    assert keyboard.get_commands() == ["approve"]
    keyboard.press_enter()
    expect(locate_answers(page)).to_have_text("Done")
    assert refunds == [5, 9000]


@pytest.mark.exhaustive
def test_the_keys_of_a_composition_neither_cancel_nor_send(serve, page):
    client = serve(Agent("a", PausingModel("First |end")))
    keyboard = TimedInput(page)
    page.goto(client.link)
    send_message(page, "Go")
    expect(locate_answers(page)).to_have_text("First")
    click_button(page, "Edit the message")
    for label in ("Edited message", "Message"):
        field = page.get_by_label(label, exact=True)
        field.focus()
        for key in ("Escape", "Enter"):
            keyboard.start_composition("にほん")
            page.keyboard.press(key)
            # Safari sends this after the composition has ended.
            field.dispatch_event("keydown", {"key": key, "keyCode": 229})
        expect(field).to_be_visible()
    assert keyboard.get_commands() == ["start"]
    page.keyboard.insert_text("日本")
    page.keyboard.press("Escape")
    expect(locate_button(page, "Resume")).to_be_visible()


def lose_response(page, action):
    """Call `action`, and wait until its command has been executed and the page has reconnected."""
    page.wait_for_function("() => window.socket?.readyState === WebSocket.OPEN")
    page.evaluate("dropsResponse = true; window.closedSocket = socket")
    action()
    page.wait_for_function("() => socket !== closedSocket && socket.readyState === WebSocket.OPEN")


@pytest.mark.exhaustive
def test_sending_again_after_a_lost_response_repeats_nothing(serve, page):
    calls = []
    charge = tool(lambda: calls.append("charge"), name="charge")
    client = serve(Agent("a", ScriptedModel(*[ToolCall("charge"), "Charged"] * 3), [charge]))
    TimedInput(page)
    page.goto(client.link)
    upload = {"name": "p.png", "mimeType": "image/png", "buffer": PNG}
    page.locator("[type=file]").set_input_files(upload)
    expect(page.get_by_label("Remove p.png")).to_be_visible()
    message_box = page.get_by_label("Message", exact=True)
    for turn_count in (1, 2):
        lose_response(page, lambda: send_message(page, "Charge"))
        lose_response(page, lambda: click_button(page, "Send"))
        page.reload()
        expect(message_box).to_have_value("Charge")
        click_button(page, "Send")
        expect(locate_answers(page)).to_have_text(["Charged"] * turn_count)
        expect(message_box).to_have_value("")
        (run,) = client.request_json("runs")["runs"]
        assert client.wait_until_idle(run["id"])["steps"] == 2 * turn_count
        assert len(calls) == turn_count
    # Once a message is acknowledged, the same text is a new message.
    send_message(page, "Charge")
    expect(locate_answers(page)).to_have_text(["Charged"] * 3)

    page.get_by_label("Fork from here").last.click()
    lose_response(page, lambda: click_button(page, "Fork"))
    click_button(page, "Fork")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert client.request_json("runs")["total"] == 2


@workflow
async def double(context, number: int) -> int:
    return 2 * number


@pytest.mark.exhaustive
def test_a_workflow_is_started_once_after_a_lost_response(serve, page):
    client = serve(double)
    TimedInput(page)
    open_page(page, client, "runs")
    page.get_by_role("button", name="Start a workflow").first.click()
    page.get_by_label("Input, as JSON").fill("21")
    lose_response(page, lambda: click_button(page, "Start"))
    click_button(page, "Start")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert client.request_json("runs")["total"] == 1


@pytest.mark.parametrize(("agent", "step"), [("a", 0), ("a", 1), ("double", 0)])
def test_only_the_same_fork_command_returns_an_existing_run(serve, agent, step):
    client = serve(Agent("a", ScriptedModel("One", "Two")), double)
    client.run("1", id="source", agent=agent)
    body = {"step": step, "message": "25", "id": "fork"}
    client.request_json("runs/source/fork", body)
    last_seq = client.wait_until_idle("fork")["seq"]
    assert client.request_json("runs/source/fork", body)["seq"] == last_seq
    for changes in ({"message": "2"}, {"step": 1 - step}, {"id": "source"}):
        assert client.post("/api/runs/source/fork", json=body | changes).status_code == 400
