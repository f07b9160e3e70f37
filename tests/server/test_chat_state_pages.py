"""In Chromium, a chat keeps what was entered and where it was scrolled, and shows its history."""

import re

import pytest
from playwright.sync_api import expect

from outlast import Agent, Runtime, ask_user, tool
from outlast.core.messages import ToolCall
from outlast.testing import ScriptedModel
from tests.server.test_pages import click_button, locate_answers, open_page, send_message

pytestmark = pytest.mark.exhaustive


def leave_and_return(page):
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.go_back()


def reload_page(page):
    page.reload()


def test_entered_text_and_choices_survive_navigation_and_reload(serve, page):
    calls = [ToolCall("pay"), ToolCall("ask_user", {"question": "Who?"})]
    pay = tool(lambda: "paid", name="pay", approval=True)
    other_model = ScriptedModel("Unused")
    other_model.spec = "other"
    client = serve(Agent("a", other_model), Agent("b", ScriptedModel(calls, "Ok"), [pay, ask_user]))

    def assert_values_survive(values):
        for navigate in (leave_and_return, reload_page):
            navigate(page)
            for label, value in values.items():
                expect(page.get_by_label(label, exact=True)).to_have_value(value)

    page.goto(client.link)
    page.get_by_label("Agent").select_option("b")
    page.get_by_label("Model", exact=True).select_option("other")
    page.get_by_label("Message", exact=True).fill("Pay")
    assert_values_survive({"Agent": "b", "Model": "other", "Message": "Pay"})
    page.get_by_label("Model", exact=True).select_option("scripted")
    click_button(page, "Send")
    values = {
        "Reason for denying": "Too exp",
        "Your answer": "Ann and",
        "Message": "Also",
        "Search chats": "pay",
    }
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(value)
    assert_values_survive(values)
    click_button(page, "Deny")
    click_button(page, "Answer")
    expect(locate_answers(page)).to_have_text("Ok")
    stored_text = page.evaluate("JSON.stringify(sessionStorage)")
    assert "Also" in stored_text and "Too exp" not in stored_text and "Ann and" not in stored_text


def test_imported_history_is_shown_and_the_scroll_position_survives(serve, page):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"a": 1}'}}
    history = [{"role": "system", "content": "Be brief."}]
    for number in range(50):
        history.append({"role": "user", "content": f"Question {number}"})
        history.append({"role": "assistant", "content": f"# Answer {number}\n\n- one\n- two"})
    history.append({"role": "assistant", "tool_calls": [call]})
    history.append({"role": "tool", "tool_call_id": "c", "content": "<b>A result</b>"})
    agent = Agent("a", ScriptedModel("New answer", "Last answer"))
    with Runtime() as runtime:
        runtime.run(agent, "New question", id="chat", history=history)
    open_page(page, serve(agent), "chat/chat")
    expect(page.get_by_text("New answer", exact=True)).to_be_in_viewport()
    expect(page.locator(".note")).to_contain_text("Imported")
    page.locator(".card summary").click()
    expect(page.locator(".card-body")).to_contain_text("<b>A result</b>")
    click_button(page, "Show earlier messages")
    expect(page.locator(".bubble")).to_have_count(51)
    expect(page.get_by_role("heading", name="Answer 0")).to_be_attached()
    expect(page.get_by_text("Be brief.")).to_have_count(0)
    expect(page.get_by_label("Edit the message")).to_have_count(1)

    anchor = page.get_by_text("Question 7", exact=True)
    anchor.evaluate("element => element.scrollIntoView({ block: 'center' })")
    expected_top = anchor.bounding_box()["y"]
    for navigate in (leave_and_return, reload_page):
        navigate(page)
        expect(anchor).to_be_visible()
        assert abs(anchor.bounding_box()["y"] - expected_top) < 2
    send_message(page, "Last question")
    expect(page.get_by_text("Last answer", exact=True)).to_be_in_viewport()
    page.reload()
    expect(page.get_by_text("Last answer", exact=True)).to_be_in_viewport()


def test_a_chat_whose_agent_is_not_served_shows_the_command_that_continues_it(serve, page):
    pay = tool(lambda: "paid", name="pay", approval=True)
    with Runtime() as runtime:
        runtime.run(Agent("billing", ScriptedModel(ToolCall("pay")), [pay]), "Pay", id="chat")
    open_page(page, serve(Agent("other", ScriptedModel())), "chat/chat")
    notice = page.locator(".unserved")
    expect(notice).to_contain_text("does not serve this run's agent “billing”. A decision")
    click_button(page, "Approve")
    expect(notice).to_contain_text("To continue this run")
    expect(notice.locator(".command")).to_contain_text(re.compile(r"outlast .*resume.* chat$"))
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
