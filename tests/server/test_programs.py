"""The programs of `code_mode`, as the operator's pages and an application's user see them."""

import pytest
from playwright.sync_api import expect

from outlast import tool
from outlast.tools import code_mode
from tests.programs.support import create_program_call
from tests.server.support import authenticate_by_header, log_in
from tests.server.test_pages import click_button, locate_answers, open_page, send_message
from tests.support.agents import add, create_scripted_agent


@tool(approval=True)
def pay(amount: int) -> str:
    return f"paid {amount}"


def create_agent(code, *tools):
    return create_scripted_agent(create_program_call(code), "Done", tools=[code_mode(tools)])


@pytest.mark.exhaustive
def test_the_chat_and_the_graph_show_a_program(serve, page):
    client = serve(create_agent("total = await add(20, 22)\nprint(await pay(total))", add, pay))
    page.goto(client.link)
    send_message(page, "Pay")
    program = page.locator(".step-list")
    expect(program).to_contain_text("total = await add(20, 22)")
    expect(program.locator(".span b")).to_have_text(["add", "pay"])
    click_button(page, "Approve")
    expect(locate_answers(page)).to_have_text("Done")
    expect(program).to_contain_text("paid 42")
    open_page(page, client, f"runs/{page.url.rpartition('/')[2]}")
    expect(page.locator(".node", has_text="paid 42")).to_have_count(1)


def test_a_user_decides_a_call_and_does_not_see_exceptions(serve, exit_stack):
    def fail() -> None:
        raise OSError("hidden-text")

    agent = create_agent("await pay(1)\nawait fail()", pay, fail)
    operator = serve(agent, authenticate=authenticate_by_header)
    user = exit_stack.enter_context(log_in(operator, user="u1"))
    (pending,) = user.run(id="r")["pending"]
    user.request_json("runs/r/approve", {"call_id": pending["call_id"]})
    assert user.wait_until_idle("r")["status"] == "completed"
    child_id = pending["run_id"]
    assert "hidden-text" in operator.get(f"/api/runs/{child_id}/history").text
    history = user.get(f"/api/runs/{child_id}/history").text
    assert "paid 1" in history and "step_scheduled" in history and "seed" not in history
    for path in ("r/history", "r/export", child_id, f"{child_id}/events"):
        response = user.get(f"/api/runs/{path}")
        assert response.status_code == 200 and "hidden-text" not in response.text, path
