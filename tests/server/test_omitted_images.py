"""The chat shows that a model refused an image."""

import pytest
from playwright.sync_api import expect

from outlast import Agent
from tests.server.support import PNG
from tests.server.test_pages import locate_answers, send_message


@pytest.mark.exhaustive
def test_the_chat_reports_an_omitted_image_also_after_a_reload(serve, page, fake_provider):
    def respond(request):
        if "image_url" in str(request):
            raise ValueError("Could not process image")
        return "No image here."

    fake_provider.script = [respond]
    page.goto(serve(Agent("a", fake_provider.model())).link)
    upload = {"name": "p.png", "mimeType": "image/png", "buffer": PNG}
    page.locator("[type=file]").set_input_files(upload)
    expect(page.get_by_label("Remove p.png")).to_be_visible()
    send_message(page, "Look")
    expect(locate_answers(page)).to_have_text("No image here.")
    page.reload()
    expect(page.locator(".note.warn")).to_contain_text(["was retried", "1 image omitted"])
