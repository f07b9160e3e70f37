"""A message that the user clears after a lost response is new when it is typed again."""

import pytest
from playwright.sync_api import expect

from tests.server.browser_input import TimedInput
from tests.server.test_pages import echo_agent, locate_answers, send_message
from tests.server.test_repeated_input import lose_response


@pytest.mark.exhaustive
def test_a_retyped_prompt_starts_a_chat_and_a_retyped_message_is_sent(serve, page):
    client = serve(echo_agent)
    TimedInput(page)
    page.goto(client.link)
    for answer_count in (1, 3):
        lose_response(page, lambda: send_message(page, "Yes"))
        for run in client.request_json("runs")["runs"]:
            client.wait_until_idle(run["id"])
        page.get_by_label("Message", exact=True).fill("")
        send_message(page, "Yes")
        expect(locate_answers(page)).to_have_text(["You said: Yes"] * answer_count)
        assert client.request_json("runs")["total"] == 2
