"""The chat in Chromium shows what happened, in the order in which the model saw it."""

import asyncio
import re

import pytest
from playwright.sync_api import expect

from outlast import Agent, tool
from outlast.core.builtin_tools import ask_user
from outlast.core.events import Retrying
from outlast.core.messages import ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.support import PausingModel
from tests.server.test_pages import click_button, locate_answers, open_page, send_message

pytestmark = pytest.mark.exhaustive

RICH_REPLY = r"""It costs $5 and $10, and $e^{i\pi} = -1$.

$$
\begin{aligned} \sum_{k=1}^n k &= \frac{n(n+1)}{2} \\ \sin x &\le \sqrt{\mathbf{v}} \end{aligned}
$$

- [x] Derive it
- [ ] Check it
"""


def test_corrections_stopped_replies_formulas_and_the_list_of_chats(serve, page):
    model = PausingModel("First |end", "Second |end", RICH_REPLY)
    client = serve(Agent("a", model))
    page.goto(client.link)
    send_message(page, "Go")
    expect(locate_answers(page)).to_have_text("First")
    send_message(page, "A correction")
    turns = page.locator(".bubble, .reply > .prose:not(:empty), .stopped-marker")
    expect(turns).to_have_text(["Go", "First", "A correction"])
    click_button(page, "Stop")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    expected_turns = ["Go", "First", re.compile("^Stopped before"), "A correction"]
    expect(turns).to_have_text(expected_turns)
    page.reload()
    expect(turns).to_have_text(expected_turns)
    expect(page.locator(".spent")).to_have_text(re.compile("^[1-9]"))
    chat_id = page.url.rpartition("/")[2]

    model.resume_event.set()
    client.run("A newer chat")
    chats = page.locator(".chat-label")
    expect(chats).to_have_text(["A newer chat", "Go"])
    click_button(page, "Resume")
    expect(locate_answers(page)).to_have_text(["First", "Second |end"])
    expect(chats).to_have_text(["Go", "A newer chat"])
    send_message(page, "Some algebra")
    expect(page.locator("math")).to_have_count(2)
    expect(locate_answers(page).last).to_contain_text("It costs $5 and $10, and")
    expect(page.locator(".prose input:checked")).to_have_count(1)
    expect(page.locator(".prose input:disabled")).to_have_count(2)

    client.request_json(f"runs/{chat_id}/fork", {"step": 1, "message": "Geometry", "id": "fork"})
    expect(chats).to_have_text(["GoGeometry", "Go", "A newer chat"])
    page.get_by_role("searchbox").fill("algebra derive")
    expect(chats.first).to_have_text("Go")
    expect(chats).to_have_count(1)
    open_page(page, client, "chat/fork")
    expect(page.locator(".bubble")).to_have_text(["Go", "Geometry"])


class RateLimitedModel(ScriptedModel):
    spec = "limited"

    async def complete(self, request, emit=None):
        emit(Retrying("Rate limited", 1, 3600))
        await asyncio.Future()


def test_decisions_arguments_and_a_model_that_is_selected_during_a_wait(serve, page):
    def deploy(command: str, input: str, hosts: list[str]) -> str:
        """Deploy."""

    command = "\n".join([*(f'echo "{number}"' for number in range(20)), "rm \u202etxt.a"])
    arguments = {"command": command, "input": "yes\nno", "hosts": ["a"]}
    script = ToolCall("ask_user", {"question": "Which region?"}), ToolCall("deploy", arguments)
    other_model = ScriptedModel("", "", "From the other model")
    other_model.spec = "other"
    client = serve(
        Agent("a", RateLimitedModel(), [ask_user, tool(deploy, approval=True)]),
        Agent("b", ScriptedModel(*script)),
        Agent("c", other_model),
    )
    page.goto(client.link)
    send_message(page, "Go")
    expect(page.get_by_text("Rate limited")).to_be_visible()
    page.get_by_label("Model", exact=True).select_option("scripted")
    page.get_by_label("Your answer").fill("Europe")
    click_button(page, "Answer")
    blocks = page.locator(".approval pre")
    expect(blocks).to_have_count(3)
    assert blocks.first.inner_text().strip() == command.replace("\u202e", r"\u202e")
    assert blocks.last.inner_text().strip() == "yes\nno"
    assert blocks.first.evaluate("block => block.scrollHeight <= block.clientHeight")
    page.get_by_label("Model", exact=True).select_option("other")
    page.get_by_label("Reason for denying").fill("Not on Friday")
    click_button(page, "Deny")
    expect(locate_answers(page)).to_have_text("From the other model")
    for text in ("Which region?", "Europe", "Denied: Not on Friday"):
        expect(page.locator(".card-input").get_by_text(text)).to_be_visible()


def test_the_logs_of_a_long_and_of_a_stopped_command_outlive_the_turn(serve, page):
    def read_earlier_log(request):
        path = re.search(r"(\S+\.log) has all", request.turns[2].results[0].text)[1]
        return ToolCall("run_command", {"command": f"sed -n 12345p {path}; sleep 600"})

    long_command = ToolCall("run_command", {"command": "seq 1 20000"})
    model = ScriptedModel(long_command, "Counted", read_earlier_log, "Noted")
    client = serve(Agent("a", model, [workspace()]))
    open_page(page, client, "chat/" + client.run()["id"])
    click_button(page, "Show the whole log")
    expect(page.locator(".card-body > pre")).to_contain_text("9999 10000 10001")
    send_message(page, "Again")
    expect(page.locator("pre.output")).to_have_text("12345")
    click_button(page, "Stop")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.reload()
    output = page.locator(".card-body > pre").last
    expect(output).to_have_text(re.compile(r"^12345\s\[This call was cancelled"))
    page.get_by_role("button", name="Show the whole log").last.click()
    expect(output).to_have_text("12345")
    send_message(page, "And?")
    expect(locate_answers(page).last).to_have_text("Noted")
    assert model.requests[-1].turns[-2].results[0].text.startswith("12345\n")
