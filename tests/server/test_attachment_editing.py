"""The chat shows a message's attachments from its event, and an edit keeps them."""

import pytest
from playwright.sync_api import expect

from outlast.tools import workspace
from tests.server.test_pages import click_button, locate_answers, send_message
from tests.support.agents import create_scripted_agent, get_last_request


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("has_workspace", "appended_text"),
    [
        (True, "[Attached, in the workspace: a.csv]"),
        (False, '<file name="a.csv">\n1,2\n</file>'),
    ],
)
def test_an_edited_message_keeps_its_attachment(serve, page, has_workspace, appended_text):
    tools = [workspace()] if has_workspace else []
    agent = create_scripted_agent(lambda request: request.turns[0].text[:4], tools=tools)
    page.goto(serve(agent).link)
    upload = {"name": "a.csv", "mimeType": "text/csv", "buffer": b"1,2"}
    page.locator("[type=file]").set_input_files(upload)
    expect(page.get_by_label("Remove a.csv")).to_be_visible()
    send_message(page, "Read it")
    expect(locate_answers(page)).to_have_text("Read")

    click_button(page, "Edit the message")
    expect(page.get_by_label("Edited message")).to_have_value("Read it")
    page.get_by_label("Edited message").fill("Plot it")
    page.locator(".editing").get_by_role("button", name="Send").click()
    expect(locate_answers(page)).to_have_text("Plot")
    expect(page.locator(".message .bubble")).to_have_text("Plot it")
    expect(page.locator(".message .chip")).to_have_text("a.csv")
    [turn] = get_last_request(agent).turns
    assert turn.text == f"Plot it\n\n{appended_text}"
    assert list(turn.paths) == (["a.csv"] if has_workspace else [])
