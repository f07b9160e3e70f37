"""A PDF reaches the model through HTTP, `/v1` and the chat page."""

from base64 import b64encode
from pathlib import Path

import pytest
from playwright.sync_api import expect

from outlast.tools import workspace
from tests.server.support import build_upload
from tests.server.test_pages import click_button, locate_answers, send_message
from tests.support.agents import create_scripted_agent, get_last_request
from tests.tools.test_page_pdf import build_pdf

DATA = build_pdf("Revenue rose")
ENCRYPTED = build_upload("locked.pdf", build_pdf("Secret", password="key"))


@pytest.mark.parametrize("has_workspace", [False, True])
def test_an_encrypted_pdf_needs_a_workspace(serve, has_workspace):
    agent = create_scripted_agent("Seen", tools=[workspace()] if has_workspace else [])
    client = serve(agent)
    files = [build_upload("q3.pdf", DATA), ENCRYPTED]
    if has_workspace:
        client.run(files=files)
        [turn] = get_last_request(agent).turns
        assert [file.name for file in turn.images] == ["q3.pdf"]
        assert list(turn.paths) == ["q3.pdf", "locked.pdf"]
    else:
        response = client.post("/api/runs", json={"prompt": "Go", "files": files})
        assert response.status_code == 400 and "'locked.pdf' is an encrypted" in response.text


def test_a_chat_completion_takes_a_file_part(serve):
    agent = create_scripted_agent("Seen")
    client = serve(agent)
    url = f"data:application/pdf;base64,{b64encode(DATA).decode()}"
    for fields, status in (
        ({"filename": "q3.pdf", "file_data": url}, 200),
        ({"file_id": "f"}, 400),
    ):
        messages = [{"role": "user", "content": [{"type": "file", "file": fields}]}]
        response = client.post(
            "/v1/chat/completions", json={"model": "agent", "messages": messages}
        )
        assert response.status_code == status
    [file] = get_last_request(agent).turns[0].images
    assert file.name == "q3.pdf" and "Revenue rose" in file.text


@pytest.mark.exhaustive
def test_the_chat_offers_a_pdf_for_download_and_an_edit_keeps_it(serve, page):
    agent = create_scripted_agent(lambda request: request.turns[0].text)
    page.goto(serve(agent).link)
    upload = {"name": "q3.pdf", "mimeType": "application/pdf", "buffer": DATA}
    page.locator("[type=file]").set_input_files(upload)
    expect(page.get_by_label("Remove q3.pdf")).to_be_visible()
    send_message(page, "Read")
    expect(locate_answers(page)).to_have_text("Read")
    with page.expect_download() as download:
        page.get_by_role("link", name="q3.pdf").click()
    assert Path(download.value.path()).read_bytes() == DATA

    click_button(page, "Edit the message")
    page.get_by_label("Edited message").fill("Plot")
    page.locator(".editing").get_by_role("button", name="Send").click()
    expect(locate_answers(page)).to_have_text("Plot")
    [file] = get_last_request(agent).turns[0].images
    assert (file.name, file.data) == ("q3.pdf", DATA)
