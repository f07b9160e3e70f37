"""An undo that needs the user's consent, over HTTP and in the chat page."""

import pytest
from playwright.sync_api import expect

from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.test_pages import click_button, open_page
from tests.workspace.conversation import read_files, write_files
from tests.workspace.support import requires_posix

pytestmark = requires_posix


@pytest.fixture
def client(serve, tmp_path):
    write_files(tmp_path, {".cache/model": "weights"})
    commands = "mv .cache/model .", "echo 1 > '<b>made'"
    calls = [ToolCall("run_command", {"command": command}) for command in commands]
    client = serve(
        Agent("a", ScriptedModel(*calls, "Done"), [workspace(tmp_path, unconfined=True)])
    )
    client.run(id="r")
    return client


def test_conflict_includes_its_reason_and_paths(client):
    def request_conflict(**body):
        response = client.post("/api/runs/r/undo", json=body)
        assert response.status_code == 409
        return response.json()["error"]["reason"], response.json()["error"]["paths"]

    assert request_conflict(to=1) == ("unconfirmed", ["<b>made"])
    assert client.request_json("runs/r/undo", {"to": 1, "confirmed": ["<b>made"]})["removed"] == [
        "<b>made"
    ]
    assert request_conflict(confirmed=["model"]) == ("last_copy", [".cache/model"])
    assert client.request_json("runs/r/undo", {"force": True})["kept"] == ["model"]


@pytest.mark.exhaustive
def test_page_lists_the_files_and_requests_confirmation(client, page, tmp_path):
    open_page(page, client, "chat/r")
    click_button(page, "Files")
    click_button(page, "Changes")
    undo_buttons = page.get_by_role("button", name="Undo", exact=True)
    undo_buttons.first.click()
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text(["<b>made"])
    assert "<b>made" in read_files(tmp_path)
    click_button(page, "Go ahead")
    expect(page.get_by_text("0 files restored, 1 removed")).to_be_visible()
    undo_buttons.last.click()
    expect(page.get_by_role("dialog")).to_contain_text(".cache/model")
    click_button(page, "Undo the rest")
    expect(page.get_by_text("Kept: model")).to_be_visible()
    assert read_files(tmp_path) == {"model": "weights"}
    page.errors[:] = [error for error in page.errors if "409" not in error]
