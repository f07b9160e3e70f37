"""The pages in Chromium. The `page` fixture fails a test on any console error."""

import asyncio
import re
import threading
import zipfile
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from outlast import Agent, Context, Runtime, ToolResult, Verdict, check_answer, tool
from outlast.core.builtin_tools import ask_user
from outlast.core.errors import ModelError
from outlast.core.events import Retrying, TextDelta
from outlast.core.messages import Reply, ToolCall
from outlast.server import create_app
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.support import PNG, TOKEN, PausingModel, ThreadedServer, serve_mounted

echo_agent = Agent("echo", ScriptedModel(lambda request: f"You said: {request.turns[-1].text}"))


def send_message(page, text):
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_page(page, client, route=""):
    page.goto(f"{client.url}/?token={TOKEN.replace('+', '%2B')}#/{route}")


def navigate_to(page, route):
    """Change the route of an open page, which is much cheaper than loading it again."""
    page.evaluate("route => location.hash = `#/${route}`", route)


def locate_answers(page):
    return page.locator(".reply > .prose:not(:empty)")


def get_last_result(request):
    return request.turns[-1].results[0].text


def test_chat_streams_survives_a_reload_and_accepts_a_correction(serve, page):
    model = PausingModel(
        "**First** half |end\n\n```python\nif x: pass\n```", lambda r: r.turns[-1].text
    )
    page.goto(serve(Agent("a", model)).link)
    expect(page.get_by_text("Using scripted")).to_be_visible()
    assert "token" not in page.url
    send_message(page, "Go")
    expect(locate_answers(page).locator("strong")).to_have_text("First")
    page.reload()
    expect(locate_answers(page)).to_have_text("First half")
    send_message(page, "A correction")
    expect(page.locator(".bubble")).to_have_text(["Go", "A correction"])
    model.resume_event.set()
    expect(locate_answers(page)).to_have_text([re.compile(r"^First half \|end"), "A correction"])
    expect(page.locator(".code .k").first).to_have_text("if")
    click_button(page, "Copy code")
    assert page.evaluate("navigator.clipboard.readText()") == "if x: pass\n"


@pytest.mark.exhaustive
def test_streamed_markdown_equals_the_reloaded_html(serve, page):
    text = "# T\r\n\n1. a\n\n2. b\n\n```py\nx\n\ny\n```\n[r]\n\n|a|\n|-|\n|1|\n\n> q\n\n[r]: https://a.example\n\nEnd"

    class SlowStreamingModel(ScriptedModel):
        async def complete(self, request, emit=None):
            emit(TextDelta("A false start"))
            emit(Retrying("Overloaded", 1, 0))
            for start in range(0, len(text), 2):
                emit(TextDelta(text[start : start + 2]))
                await asyncio.sleep(0.02)
            await asyncio.to_thread(finish_event.wait, 60)
            return Reply(text)

    finish_event = threading.Event()
    client = serve(Agent("a", SlowStreamingModel()))
    page.goto(client.link)
    send_message(page, "Go")
    blocks = ["T", "a b", "pyx y", "r", "a 1", "q", "End"]
    expect(page.locator(".prose > *")).to_contain_text(blocks)
    expect(page.locator(".prose > *")).to_have_count(len(blocks))
    expect(page.locator('.prose a:not([href="https://a.example"])')).to_have_count(0)
    finish_event.set()
    expect(page.get_by_role("button", name="Copy the answer")).to_be_attached()
    loaded_page = page.context.new_page()
    open_page(loaded_page, client, page.url.partition("#/")[2])
    link = locate_answers(loaded_page).get_by_role("link")
    expect(link).to_have_attribute("href", "https://a.example")
    loaded_html = locate_answers(loaded_page).inner_html()
    expect(locate_answers(page)).to_have_js_property("innerHTML", loaded_html)


@pytest.mark.exhaustive
def test_message_to_a_waiting_run_shows_the_pending_decision(serve, page):
    pay = tool(lambda: "paid", name="pay", approval=True)
    client = serve(Agent("a", ScriptedModel(ToolCall("pay"), "Fine"), [pay]))
    open_page(page, client, "chat/" + client.run()["id"])
    send_message(page, "Never mind")
    expect(page.get_by_text("read once you decide")).to_be_visible()
    click_button(page, "Deny")
    expect(locate_answers(page)).to_have_text("Fine")


@pytest.mark.exhaustive
def test_handoffs_and_compactions_are_shown(serve, page):
    def reply(request):
        steps.append(request)
        return ToolCall("read") if len(steps) < 12 else "Read it all"

    steps, read = [], tool(lambda: "word " * 300, name="read")
    reader = Agent("reader", ScriptedModel(reply, window=3000), [read])
    client = serve(Agent("desk", ScriptedModel(ToolCall("transfer_to_reader")), handoffs=[reader]))
    open_page(page, client, "chat/" + client.run()["id"])
    expect(page.locator(".note")).to_contain_text(["Handed to reader", "Context compacted"])


def test_approvals_and_questions(serve, page):
    pay = tool(lambda amount: f"paid {amount}", name="pay", approval=True)
    calls = [ToolCall("pay", {"amount": n}) for n in ("1\u202e\u3164\U000e0041", 2**60 + 1, 3, 4)]
    script = ScriptedModel(*calls, ToolCall("ask_user", {"question": "Who?"}), get_last_result)
    page.goto(serve(Agent("a", script, [pay, ask_user])).link)
    send_message(page, "Go")
    expect(page.locator(".approval")).to_contain_text("\\u202e\\u3164\\u{e0041}")
    page.get_by_label("Reason for denying").fill("Too dear")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    expect(page.locator(".approval")).to_contain_text(str(2**60 + 1))
    click_button(page, "Edit")
    page.get_by_label("Arguments").fill(f'{{"amount": {2**60 + 3}}}')
    page.get_by_role("dialog").get_by_role("button", name="Approve").click()
    expect(page.locator(".approval")).to_contain_text('"amount": 3')
    click_button(page, "Always in this chat")
    page.get_by_label("Your answer").fill("Me")
    click_button(page, "Answer")
    expect(locate_answers(page)).to_contain_text("Me")
    results = [turn.results[0].text for turn in script.requests[-1].turns[2:-1:2]]
    assert [text.split()[-1] for text in results] == ["dear", str(2**60 + 3), "3", "4"]
    page.locator(".card summary").nth(1).click()
    expect(page.get_by_text("Edited and approved by")).to_be_visible()


@pytest.mark.exhaustive
def test_page_reconnects_after_the_server_is_killed(start_cli_server, fake_provider, page):
    Path("slow.py").write_text(
        "import time\nfrom outlast import Agent, Context\n"
        "def slow(context: Context):\n    context.emit('under way')\n    time.sleep(100)\n"
        "agent = Agent('slow', tools=[slow])\n"
    )
    fake_provider.script = [ToolCall("slow"), "It went on."]
    server = start_cli_server("serve", "--agent", "slow.py:agent", "--port", "0")
    page.goto(server.link)
    send_message(page, "Go")
    expect(page.get_by_text("under way")).to_be_visible()
    server.close()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    start_cli_server("serve", "--agent", "slow.py:agent", "--port", server.port)
    expect(locate_answers(page)).to_have_text("It went on.")
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    page.get_by_role("link", name="Inspect").click()
    nodes = ["Prompt", "Step 1", "slow.*In doubt", "Resumed after a crash", "Answer"]
    expect(page.locator(".node")).to_have_text([re.compile(text) for text in nodes])
    assert len(fake_provider.requests) == 2
    # Chromium logs each reconnection attempt while the server is down.
    page.errors[:] = [line for line in page.errors if "net::ERR_CONNECTION" not in line]


@pytest.mark.exhaustive
def test_a_parallel_run_is_inspected_and_forked(serve, page):
    attempts = []

    @tool(retries=1)
    def flaky(city: str) -> str:
        attempts.append(city)
        return f"Sun in {city}" if attempts[1:] else 1 / 0

    calls = [ToolCall("flaky", {"city": "Oslo"}), ToolCall("echo", {"prompt": "Hi"})]
    verified = check_answer(lambda answer: Verdict("pass", "It ran", True))
    script = ScriptedModel(calls, lambda request: "Done")
    client = serve(
        Agent("a", script, [flaky, echo_agent.as_tool()], "Be brief.", guardrails=[verified])
    )
    open_page(page, client, "runs/" + client.run()["id"])
    node, details = page.locator(".node"), page.get_by_label("Details", exact=True)
    expect(node.filter(has_text="You said: Hi")).to_be_visible()
    left, right = (node.filter(has_text=name).bounding_box() for name in ("flaky", "echo"))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    node.filter(has_text="flaky").click()
    expect(details).to_contain_text(re.compile('"city": "Oslo".*Sun in Oslo.*ZeroDivision', re.S))
    page.keyboard.press("End")
    expect(details).to_contain_text("It ran")
    page.keyboard.press("ArrowUp")
    expect(details.locator(".turn")).to_contain_text(["Be brief.", "Go.", "Sun in Oslo"])
    expect(page.locator("main")).to_contain_text(re.compile(r"Time\s*[\d.]+ ?m?s"))
    click_button(page, "Timeline")
    expect(page.locator(".span", has_text="flaky").locator(".track i")).to_have_count(2)
    click_button(page, "Fork after step 2")
    page.get_by_label("Message").fill("And then?")
    click_button(page, "Fork")
    expect(node.filter(has_text="And then?")).to_be_attached()
    assert len(attempts) == 2


def test_the_dashboard_shows_a_scripts_runs_live(serve, page):
    open_page(page, serve(echo_agent), "runs")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    with Runtime() as runtime:
        for n in range(52):
            runtime.run(echo_agent, f"Number {n}.")
    expect(page.get_by_text("1–50 of 52 runs")).to_be_visible()
    click_button(page, "Older runs")
    expect(page.locator("td.main")).to_have_text(["Number 1.", "Number 0."])
    page.get_by_label("Search runs").fill("number 17")
    page.locator("td.main", has_text="Number 17.").click()
    with page.expect_download() as download:
        click_button(page, "Export")
    assert "You said: Number 17." in download.value.path().read_text()
    page.get_by_role("main").get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    # The search may still match another run, by its random id.
    expect(page.get_by_label("Search runs")).to_have_value("number 17")
    expect(page.locator("td.main", has_text="Number 17.")).to_have_count(0)
    page.get_by_label("Search runs").fill("")
    expect(page.get_by_text("of 51 runs")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".tile b").first).to_have_text("51")
    expect(page.locator(".chart")).to_have_count(5)
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/v1/chat/completions")).to_be_visible()


def test_files_are_attached_previewed_and_undone(serve, page):
    html = "<script>document.write('origin ' + origin)</script>"
    script = ScriptedModel(ToolCall("write_file", {"path": "a.html", "content": html}), "Done")
    page.goto(serve(Agent("a", script, [workspace()])).link)
    page.locator("[type=file]").set_input_files(
        {"name": "p.png", "mimeType": "image/png", "buffer": PNG}
    )
    expect(page.get_by_label("Remove p.png")).to_be_visible()
    send_message(page, "Go")
    expect(page.locator(".diff .added")).to_contain_text(html)
    expect(locate_answers(page)).to_have_text("Done")
    assert script.requests[0].turns[0].images[0].data == PNG
    click_button(page, "Files")
    with page.expect_download() as download:
        click_button(page, "Download all as a zip")
    assert zipfile.ZipFile(download.value.path()).namelist() == ["a.html", "p.png"]
    page.locator(".entry", has_text="a.html").click()
    click_button(page, "Preview")
    expect(page.frame_locator("iframe").get_by_text("origin null")).to_be_visible()
    click_button(page, "Changes")
    click_button(page, "Undo")
    expect(page.get_by_text("0 files restored, 1 removed")).to_be_visible()


def test_the_app_that_a_run_started_is_opened_and_stopped(serve, page):
    start = {"command": "python3 -m http.server 0 --bind 127.0.0.1", "background": True}
    script = ScriptedModel(ToolCall("run_command", start), "It is up.")
    page.goto(serve(Agent("a", script, [workspace(unconfined=True)])).link)
    send_message(page, "Go")
    expect(locate_answers(page)).to_have_text("It is up.")
    app = page.get_by_role("link", name="Open app")
    url = app.get_attribute("href")
    assert "Directory listing" in httpx.get(url, trust_env=False).text
    click_button(page, "Stop the app")
    expect(app).to_be_hidden()
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)


def test_model_and_tool_output_is_escaped(serve, page):
    tag = "<img src=x onerror=console.error(1)>"
    release_event = threading.Event()

    def look(text: str, context: Context) -> ToolResult:
        context.emit(tag)
        release_event.wait(60)
        (context.scope.folder / "page-1.png").write_bytes(PNG)
        search_details = {"results": [{"title": tag, "url": "javascript:console.error(1)"}]}
        return ToolResult(
            tag, details=search_details if text == tag else {"screenshot": "page-1.png"}
        )

    calls = [ToolCall("look", {"text": text}) for text in (tag, "page")]
    script = ScriptedModel(calls, f"{tag} ![a](https://a.example/a.png) [b](javascript:1)")
    page.goto(serve(Agent("a", script, [look])).link)
    send_message(page, tag)
    expect(page.locator(".output").first).to_have_text(tag)
    release_event.set()
    expect(locate_answers(page)).to_have_text(f"{tag} a [b](javascript:1)")
    expect(page.locator(".hits")).to_have_text(tag)
    expect(page.locator("main img")).to_have_attribute("src", re.compile("^data:image/png"))
    expect(page.locator(".thread a")).to_have_attribute("href", "https://a.example/a.png")


@pytest.mark.exhaustive
def test_cancel_retry_edit_and_rename_in_a_mobile_viewport(serve, page):
    errors = [ModelError("The key is wrong.")]
    model = PausingModel(
        lambda request: errors.pop() if errors else f"{request.turns[0].text} |end"
    )
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve(echo_agent, Agent("a", model)).link)
    page.get_by_label("Agent").select_option("a")
    send_message(page, "First")
    expect(page.get_by_text("The key is wrong.")).to_be_visible()
    click_button(page, "Try again")
    expect(locate_answers(page)).to_have_text("First")
    click_button(page, "Stop")
    expect(page.locator(".note", has_text="Cancelled")).to_be_visible()
    model.resume_event.set()
    click_button(page, "Edit the message")
    page.get_by_label("Edited message").fill("Second")
    page.locator(".editing").get_by_role("button", name="Send").click()
    expect(locate_answers(page)).to_have_text("Second |end")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    click_button(page, "Menu")
    expect(page.locator(".chat-label > .cut")).to_have_text(["Second", "First"])
    click_button(page, "Rename")
    page.keyboard.type("Mine\n")
    expect(page.locator(".chat-label > .cut")).to_have_text(["Mine", "First"])


@pytest.mark.exhaustive
def test_ticket_link_signs_in(exit_stack, page):
    app = create_app([echo_agent], token=TOKEN)
    app.state.tickets.add("once")
    page.goto(f"{exit_stack.enter_context(closing(ThreadedServer(app))).url}/#ticket=once")
    send_message(page, "Hi")
    expect(locate_answers(page)).to_have_text("You said: Hi")
    assert not app.state.tickets


@pytest.mark.exhaustive
def test_mounted_app_gets_the_token_from_the_form_or_another_tab(exit_stack, page):
    url = exit_stack.enter_context(serve_mounted(echo_agent))
    page.goto(f"{url}/docs")
    page.get_by_label("Token").fill(f"{url}/#token={quote(TOKEN, safe='')}")
    click_button(page, "Continue")
    expect(page.get_by_role("heading", name="HTTP API")).to_be_visible()
    page.get_by_role("link", name="New chat").click()
    send_message(page, "Hi")
    expect(locate_answers(page)).to_have_text("You said: Hi")
    assert TOKEN not in page.evaluate("JSON.stringify(localStorage)")
    second_tab = page.context.new_page()
    second_tab.goto(f"{url}/#/chat/none")
    expect(second_tab.get_by_text("There is no run 'none'")).to_be_visible()
    echo_agent.run("Late", id="none")
    expect(locate_answers(second_tab)).to_have_text("You said: Late")
