"""The new chat's page warms up the embedded model."""

import asyncio
import threading

import pytest
from playwright.sync_api import expect

from outlast import Agent
from outlast.core.events import Notice
from outlast.testing import ScriptedModel
from tests.support.environment import wait_until


class SlowWarmUpModel(ScriptedModel):
    def __init__(self, *replies):
        super().__init__(*replies)
        self.spec = "local/slow"
        self.may_finish = threading.Event()
        self.warmed_instructions = []

    async def warm_up(self, request, emit=None):
        emit(Notice("Reading the instructions", 128, 512, unit="tokens", remaining_seconds=29.5))
        while not self.may_finish.is_set():
            await asyncio.sleep(0.01)
        self.warmed_instructions.append(request.instructions)


@pytest.mark.exhaustive
def test_page_shows_the_warm_up_which_continues_after_the_first_message(serve, page):
    model = SlowWarmUpModel("Hello there.")
    client = serve(Agent("greeter", model, instructions="Be brief."))
    page.goto(client.link)
    page.locator(".progress").wait_for()
    expect(page.locator(".progress")).to_have_text("Reading the instructions25%, about 30 s left")
    page.get_by_role("textbox", name="Message", exact=True).fill("Hello")
    page.keyboard.press("Enter")
    page.locator(".prose", has_text="Hello there.").wait_for()
    model.may_finish.set()
    wait_until(lambda: model.warmed_instructions == ["Be brief."])
