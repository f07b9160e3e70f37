"""The pages label what the assistant's check has established."""

import pytest
from playwright.sync_api import expect

from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.workspace.support import requires_sandbox


@pytest.mark.exhaustive
@requires_sandbox
def test_chat_tells_a_clean_run_from_a_matched_example(serve, page):
    replies = [
        reply
        for value in (1, 120)
        for reply in (
            [create_write_call("x.py", f"print({value})"), create_command_call("python x.py 5")],
            "Done.",
        )
    ]
    page.goto(serve(assistant(model=ScriptedModel(*replies))).link)
    for message, label in (
        ("Write x.py", "Ran without error"),
        ("`python x.py 5` -> 120", "Matched your examples"),
    ):
        page.get_by_role("textbox", name="Message", exact=True).fill(message)
        page.keyboard.press("Enter")
        expect(page.get_by_text(label)).to_be_visible()
    expect(page.get_by_text("Verified")).to_have_count(0)
