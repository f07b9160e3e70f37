"""An edit of a message removes some or all of its attachments."""

import pytest
from playwright.sync_api import expect

from outlast.tools import workspace
from tests.server.support import PNG, build_upload
from tests.server.test_pages import click_button, locate_answers, open_page
from tests.support.agents import create_scripted_agent, get_last_request

pytestmark = pytest.mark.exhaustive

UPLOADS = [build_upload("a.csv", b"1,2"), build_upload("p.png", PNG), build_upload("b.csv", b"3")]


def edit_last_message(page, removed_labels):
    page.get_by_role("button", name="Edit the message").last.click()
    page.get_by_label("Edited message").fill("Edited")
    for label in removed_labels:
        click_button(page, f"Remove {label}")
    page.locator(".editing").get_by_role("button", name="Send").click()
    expect(locate_answers(page).last).to_have_text("Edited")
    return page.url.rpartition("/")[2]


def create_agent(*tools):
    return create_scripted_agent(lambda request: request.turns[-1].text[:6], tools=list(tools))


@pytest.mark.parametrize(
    ("is_first_message", "removed_names", "remaining_names"),
    [
        (True, ["a.csv", "p.png"], ["b.csv"]),
        (False, ["b.csv"], ["a.csv", "p.png"]),
        (False, ["a.csv", "p.png", "b.csv"], []),
    ],
)
def test_a_removed_file_reaches_neither_the_model_nor_the_workspace(
    serve, page, is_first_message, removed_names, remaining_names
):
    agent = create_agent(workspace())
    client = serve(agent)
    client.run(id="r", files=UPLOADS if is_first_message else [])
    if not is_first_message:
        client.request_json("runs/r/send", {"text": "Second", "files": UPLOADS})
        client.wait_until_idle("r")
    open_page(page, client, "chat/r")
    fork_id = edit_last_message(page, removed_names)
    expect(page.locator(".message .bubble").last).to_have_text("Edited")
    expect(page.locator(".message .chip")).to_have_text(remaining_names)
    turn = get_last_request(agent).turns[-1]
    assert list(turn.paths) == remaining_names
    assert len(turn.images) == remaining_names.count("p.png")
    assert not any(name in turn.text for name in removed_names)
    for run_id, names in [(fork_id, remaining_names), ("r", ["a.csv", "b.csv", "p.png"])]:
        files = client.request_json(f"runs/{run_id}/files")["files"]
        assert [file["path"] for file in files] == names


def test_a_quoted_file_and_an_image_are_removed_without_a_workspace(serve, page):
    agent = create_agent()
    client = serve(agent)
    client.run(id="r", files=UPLOADS)
    open_page(page, client, "chat/r")
    edit_last_message(page, ["a.csv", "image 1"])
    expect(page.locator(".message .bubble")).to_have_text("Edited")
    expect(page.locator(".message .chip")).to_have_text(["b.csv"])
    [turn] = get_last_request(agent).turns
    assert (turn.text, list(turn.images)) == ('Edited\n\n<file name="b.csv">\n3\n</file>', [])
