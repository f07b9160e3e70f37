"""Previews load a workspace's own files, and nothing else."""

import json
from contextlib import closing

import httpx
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from outlast.server import create_app, previews, rendering
from outlast.tools import workspace
from tests.server.support import PNG, TOKEN, Client, ThreadedServer, authenticate_by_header, log_in
from tests.server.test_app_pages import get_workspace_path
from tests.server.test_pages import click_button, open_page
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.workspace.conversation import write_files
from tests.workspace.support import requires_posix

SITE = {
    "site/my page #1.html": (
        '<link rel="stylesheet" href="css/main.css"><link rel="stylesheet" href="/css/root.css">'
        '<h1>Title</h1><img src="../images/dot.png"><p id="module"></p><a href="more/">More</a>'
        '<script src="js/classic.js"></script><script type="module" src="js/main.mjs"></script>'
    ),
    "site/css/main.css": "@import 'color.css';",
    "site/css/color.css": "h1 { color: rgb(1, 2, 3) }",
    "site/css/root.css": "h1 { font-size: 41px }",
    "site/js/classic.js": "document.querySelector('h1').append(' in ' + origin)",
    "site/js/main.mjs": (
        "import { load } from './lib/load.js';"
        "document.getElementById('module').append((await load()).text)"
    ),
    "site/js/lib/load.js": "export const load = async () => (await fetch('data.json')).json()",
    "site/data.json": '{"text": "Größe"}',
    "site/more/index.html": "<h1>Second page</h1>",
}


@pytest.fixture
def client(exit_stack):
    """Return the operator's client of a mounted app that also has users."""
    call = create_tool_call("write_file", path="note.txt", content="A note")
    agent = create_scripted_agent(call, "Done", tools=[workspace()])
    parent_app = FastAPI()
    parent_app.mount(
        "/agents", create_app([agent], token=TOKEN, authenticate=authenticate_by_header)
    )
    server = exit_stack.enter_context(closing(ThreadedServer(parent_app)))
    return exit_stack.enter_context(Client(f"{server.url}/agents"))


def create_site(client, files):
    client.run(id="r")
    root = get_workspace_path(client)
    write_files(root, files)
    (root / "images").mkdir()
    (root / "images/dot.png").write_bytes(PNG)
    return root


def open_preview(page, client, name):
    open_page(page, client, "chat/r")
    click_button(page, "Files")
    page.locator("button.entry", has_text=name).click()
    click_button(page, "Preview")


def fetch_anonymously(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


@pytest.mark.exhaustive
def test_a_page_loads_its_styles_scripts_and_images_and_follows_changes(client, page):
    root = create_site(client, SITE)
    open_preview(page, client, "my page")
    frame = page.frame_locator("iframe")
    heading = frame.locator("h1")
    expect(heading).to_have_text("Title in null")
    expect(heading).to_have_css("color", "rgb(1, 2, 3)")
    expect(heading).to_have_css("font-size", "41px")
    expect(frame.locator("#module")).to_have_text("Größe")
    expect(frame.locator("img")).to_have_js_property("naturalWidth", 1)
    (root / "new.tmp").write_text("h1 { color: rgb(40, 50, 60) }")
    (root / "new.tmp").replace(root / "site/css/color.css")
    expect(heading).to_have_css("color", "rgb(40, 50, 60)")
    frame.get_by_role("link", name="More").click()
    expect(heading).to_have_text("Second page")


@pytest.mark.exhaustive
def test_a_page_reaches_neither_the_token_nor_the_api_nor_another_workspace(client, page):
    client.run(id="other")
    other_url = client.request_json("runs/other/preview", {})["url"]
    urls = ["note.txt", "../../api/runs", "../../static/icon.svg", f"{other_url}note.txt"]
    script = f"""
        const attempts = [
          ...{json.dumps(urls)}.map((url) => () => fetch(url, {{ mode: "no-cors" }})),
          () => sessionStorage.length, () => localStorage.length, () => parent.document.title,
        ];
        const results = await Promise.allSettled(attempts.map(async (attempt) => attempt()));
        document.body.append(results.map((result) => result.status).join(" "));
    """
    create_site(client, {"check.html": f'<body><script type="module">{script}</script>'})
    open_preview(page, client, "check.html")
    expect(page.frame_locator("iframe").locator("body")).to_have_text("fulfilled" + " rejected" * 6)
    assert TOKEN not in page.locator("iframe").get_attribute("src")
    page.errors[:] = [line for line in page.errors if "Content Security Policy" not in line]


@requires_posix
def test_a_key_serves_only_the_servable_files_of_its_workspace(client, exit_stack, tmp_path):
    owner = exit_stack.enter_context(log_in(client, user="u1"))
    root = get_workspace_path(client, owner.run(id="r")["id"])
    other_root = get_workspace_path(client, client.run()["id"])
    write_files(tmp_path, {"outside.txt": "private"})
    write_files(root, {".env": "KEY=private", ".git/config": "private"})
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "directory").symlink_to(tmp_path)
    url = owner.request_json("runs/r/preview", {})["url"]
    assert url.startswith(f"{client.url}/preview/")
    response = fetch_anonymously(f"{url}note.txt")
    assert response.text == "A note"
    assert response.headers["Content-Security-Policy"].startswith("sandbox ")
    for path in [
        "link.txt",
        "directory/outside.txt",
        ".env",
        ".git/config",
        f"%2E%2E/{other_root.name}/note.txt",
        f"..%2F{other_root.name}%2Fnote.txt",
        f"{tmp_path}/outside.txt",
        "%00",
        "",
    ]:
        assert fetch_anonymously(url + path).status_code == 404, path
    new_tab_headers = {"Sec-Fetch-Dest": "document"}
    assert fetch_anonymously(f"{url}note.txt", headers=new_tab_headers).status_code == 404
    key_headers = {"Authorization": f"Bearer {url.split('/')[-2]}"}
    assert fetch_anonymously(f"{client.url}/api/runs", headers=key_headers).status_code == 401

    assert owner.delete("/api/runs/r").status_code == 200
    exit_stack.enter_context(log_in(client, user="u2")).run(id="r")
    assert fetch_anonymously(f"{url}note.txt").status_code == 404


def test_a_key_is_renewed_until_it_expires(client, monkeypatch):
    client.run(id="r")
    url = client.request_json("runs/r/preview", {})["url"]
    monkeypatch.setattr(previews, "KEY_LIFETIME_SECONDS", 0)
    assert client.request_json("runs/r/preview", {})["url"] == url
    assert fetch_anonymously(f"{url}note.txt").status_code == 404
    assert client.request_json("runs/r/preview", {})["url"] != url


@pytest.mark.exhaustive
def test_markdown_shows_relative_images_and_loads_no_others(client, page):
    document = (
        "![relative](../images/dot.png) ![rooted](/images/dot.png)\n\n"
        "![outside](../../../static/icon.svg) ![remote](https://a.example/a.png) [link](b.md)"
    )
    create_site(client, {"docs/guide.md": document})
    open_preview(page, client, "guide.md")
    for name in ("relative", "rooted"):
        expect(page.get_by_alt_text(name)).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".preview img")).to_have_count(2)
    expect(page.locator(".preview p").last).to_have_text("[outside] remote link")
    expect(page.locator(".preview a[href]")).to_have_text("remote")


@pytest.mark.parametrize("url", ["javascript:x", "//a.example/a.png", "data:image/png;base64,AA"])
def test_a_document_has_no_image_with_another_scheme_or_host(url):
    assert "<img" not in rendering.render_markdown(f"![a]({url})", is_document=True)
