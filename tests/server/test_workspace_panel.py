"""The workspace panel shows the files as they are now."""

import zipfile

import pytest
from playwright.sync_api import expect

from outlast.tools import workspace
from tests.server.test_app_pages import build_wait_command, create_command, get_workspace_path
from tests.server.test_pages import click_button, locate_answers, open_page, send_message
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.workspace.conversation import read_files, write_files
from tests.workspace.support import requires_posix


def create_write(path, content):
    return create_tool_call("write_file", path=path, content=content)


def start_run(serve, *script):
    client = serve(create_scripted_agent(*script, tools=[workspace(unconfined=True)]))
    client.run(id="r")
    return client, get_workspace_path(client)


def open_panel(page, client):
    open_page(page, client, "chat/r")
    click_button(page, "Files")


@pytest.mark.exhaustive
def test_changes_shows_the_state_of_the_files_and_whether_redo_can_act(serve, page):
    script = create_write("a", "1"), create_write("a", "2"), "Done", create_write("b", "3"), "More"
    client, root = start_run(serve, *script)
    open_panel(page, client)
    click_button(page, "Changes")

    def undo_step(step):
        page.locator(".change", has_text=f"Step {step}").get_by_role("button").click()

    def verify_state(description, undone_steps, can_redo, files):
        expect(page.locator(".changes-head b")).to_have_text(f"The files are as {description}")
        expect(page.locator(".change.undone b")).to_have_text([f"Step {n}" for n in undone_steps])
        expect(page.locator(".change.undone button")).to_have_count(0)
        expect(page.get_by_role("button", name="Redo")).to_be_enabled(enabled=can_redo)
        assert read_files(root) == files

    verify_state("after step 2", [], False, {"a": "2"})
    undo_step(2)
    verify_state("after step 1", [2], True, {"a": "1"})
    undo_step(1)
    verify_state("before step 1", [2, 1], True, {})
    click_button(page, "Redo")
    verify_state("after step 1", [2], True, {"a": "1"})
    click_button(page, "Redo")
    verify_state("after step 2", [], False, {"a": "2"})

    undo_step(2)
    verify_state("after step 1", [2], True, {"a": "1"})
    send_message(page, "Go on")
    expect(locate_answers(page)).to_have_text(["Done", "More"])
    client.wait_until_idle("r")
    verify_state("after step 4, without 1 undone step", [2], True, {"a": "1", "b": "3"})
    undo_step(4)
    verify_state("after step 1", [4, 2], True, {"a": "1"})


@pytest.mark.parametrize(
    ("requests", "undone_steps"),
    [
        ([{"to": 0}, {"to": 2}], [3]),
        ([{"to": 1}, {"to": 3}], []),
        ([{"to": 0}, {"to": 2}, {"redo": True}], [1, 2, 3]),
        ([{"to": 2}, {"redo": True}, {"step": 2}], [2, 3]),
    ],
)
def test_undone_steps_follow_undos_in_both_directions(serve, requests, undone_steps):
    script = create_write("a", "1"), create_write("b", "2"), create_write("a", "3"), "Done"
    client, _ = start_run(serve, *script)
    for request in requests:
        client.request_json("runs/r/undo", request)
    assert client.request_json("runs/r/files")["undone_steps"] == undone_steps


@pytest.mark.exhaustive
@requires_posix
def test_the_panel_notices_background_writes_and_a_moved_workspace(serve, page, tmp_path):
    command = (
        f"({build_wait_command('.first')}; echo one > out.log;"
        f" {build_wait_command('.second')}; echo two >> out.log) &"
    )
    client, root = start_run(serve, create_command(command), "Done")
    open_panel(page, client)
    expect(page.get_by_text("No files")).to_be_visible()
    (root / ".first").touch()
    page.locator("button.entry", has_text="out.log").click()
    expect(page.locator(".preview")).to_have_text("one")
    (root / ".second").touch()
    expect(page.locator(".preview")).to_have_text("one two")
    click_button(page, "Back to the files")

    root.rename(tmp_path / "moved")
    expect(page.get_by_text("The workspace is gone")).to_be_visible()
    expect(page.locator(".panel-foot")).to_have_text(str(root))
    expect(page.get_by_label("Download all as a zip")).to_be_disabled()
    (tmp_path / "moved").rename(root)
    expect(page.locator("button.entry", has_text="out.log")).to_be_visible()


@pytest.mark.exhaustive
@requires_posix
def test_the_zip_keeps_empty_directories_and_names_what_it_omits(serve, page):
    client, root = start_run(serve, create_write("src/a.txt", "a"), "Done")
    write_files(root, {".env": "KEY=1", ".jj/repo/store": "", "web/node_modules/x/index.js": ""})
    (root / "data/empty").mkdir(parents=True)
    (root / "link").symlink_to("src")
    omissions = [
        ".env (credentials)",
        ".jj (repository)",
        "link (symlink)",
        "web/node_modules (packages or cache)",
    ]
    open_panel(page, client)
    page.get_by_text("4 items not shown or zipped").click()
    expect(page.locator(".omissions p")).to_have_text(omissions)
    with page.expect_download() as download:
        click_button(page, "Download all as a zip")
    expect(page.locator(".toast")).to_contain_text(f"The zip leaves out {', '.join(omissions[:3])}")
    with zipfile.ZipFile(download.value.path()) as archive:
        assert archive.namelist() == ["data/empty/", "web/", "src/a.txt"]
        assert archive.comment.decode().splitlines() == ["Omitted (4):", *omissions]
