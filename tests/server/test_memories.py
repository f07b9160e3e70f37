"""Listing and deleting memories in the chat, over HTTP and in the terminal."""

import json

import pytest
from playwright.sync_api import expect

from outlast import Runtime
from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from outlast.tools import memory
from tests.server.support import authenticate_by_header, log_in
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.processes import run_cli

MARKUP = "<img src=x onerror=alert(1)> [bold]tea\x1b[2J"


def save_memories(namespace, *texts):
    calls = [create_tool_call("save_memory", text=text) for text in texts]
    create_scripted_agent(calls, "Done.", tools=[memory(namespace)]).run("Go.")


@pytest.mark.exhaustive
def test_the_chat_shows_a_save_and_deletes_a_memory(serve, page):
    save_memories("a/b", *(f"Fact {number}" for number in range(50)))
    model = ScriptedModel(create_tool_call("save_memory", text=MARKUP), "Saved.")
    page.goto(serve(assistant(model=model)).link)
    page.get_by_role("textbox", name="Message", exact=True).fill("Remember it.")
    page.keyboard.press("Enter")
    expect(page.locator(".reply").first).to_contain_text("<img src=x")
    expect(page.get_by_text("Saved.", exact=True)).to_be_visible()

    page.get_by_role("link", name="Memory", exact=True).click()
    texts = page.locator(".memories p")
    expect(texts.first).to_have_text(MARKUP)
    page.get_by_role("button", name="Older").click()
    expect(texts).to_have_text(["Fact 0"])
    page.get_by_role("button", name="Delete memory").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(texts).to_have_count(50)
    page.get_by_role("link", name="a/b").first.click()
    expect(texts).to_have_count(49)
    with Runtime() as runtime:
        assert runtime.list_memories("a/b")[-1].text == "Fact 1"


def test_users_of_a_shared_assistant_do_not_share_memory(serve, exit_stack):
    model = ScriptedModel(
        create_tool_call("search_memory", query=""),
        create_tool_call("save_memory", text="Likes tea."),
        lambda request: request.turns[2].results[0].text,
    )
    operator = serve(assistant(model=model), authenticate=authenticate_by_header)
    ana, ben = (exit_stack.enter_context(log_in(operator, user=name)) for name in ("ana", "ben"))
    found = ["Likes tea." in client.run()["output"] for client in (ana, ben, operator, ana)]
    assert found == [False, False, False, True]
    listing = operator.get("/api/memories", params={"namespace": 'assistant:{"user":"ana"}'}).json()
    [saved] = listing["memories"]
    path = f"/api/memories/{saved['id']}"
    statuses = [client.delete(path).status_code for client in (ben, operator, operator)]
    assert statuses == [403, 200, 404]
    assert operator.get("/api/memories?limit=1").json()["has_more"]


def test_the_terminal_lists_and_deletes():
    save_memories("a", MARKUP, "Jazz")
    save_memories("b", "Chess")
    assert MARKUP.replace("\x1b", "\ufffd") in run_cli("memory").stdout
    jazz, _ = json.loads(run_cli("memory", "list", "--namespace", "a", "--json").stdout)
    assert "no memory 'x'" in run_cli("memory", "delete", jazz["id"], "x", code=2).stderr
    assert "Deleted 1 memory" in run_cli("memory", "delete", jazz["id"]).stderr
    run_cli("memory", "delete", "--all", "--namespace", "b")
    with Runtime() as runtime:
        assert [item.text for item in runtime.list_memories()] == [MARKUP]
