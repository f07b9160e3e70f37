import io
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from outlast import Agent
from outlast.core.messages import ToolCall
from outlast.server import rendering
from outlast.server.uploads import Upload
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.support import PNG, build_upload


def create_writer_agent():
    calls = [ToolCall("write_file", {"path": "src/a.html", "content": c}) for c in ("1\n", "2\n")]
    return Agent("writer", ScriptedModel(*calls, "Done"), [workspace()])


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
def test_only_regular_workspace_files_are_served(serve, tmp_path):
    client = serve(create_writer_agent())
    client.run(id="r")
    root = Path(client.request_json("runs/r/files")["folder"])
    outside = tmp_path / "outside.txt"
    outside.write_text("private")
    (root / "link").symlink_to(outside)
    (root / "folder").symlink_to(tmp_path)
    (root / ".env").write_text("private")
    os.mkfifo(root / "pipe")
    assert [file["path"] for file in client.request_json("runs/r/files")["files"]] == ["src/a.html"]
    archive = zipfile.ZipFile(io.BytesIO(client.get("/api/runs/r/zip").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {"src/a.html": b"2\n"}
    traversal_path = os.path.relpath(outside, root)
    for path in [
        "link",
        "folder/outside.txt",
        ".env",
        "pipe",
        "src",
        "",
        "\0",
        traversal_path,
        outside,
    ]:
        assert client.get("/api/runs/r/file", params={"path": str(path)}).status_code == 404
    assert client.get("/api/runs/r/screenshot?name=../../journal.db").status_code == 404
    response = client.get("/api/runs/r/file?path=src/a.html")
    assert (response.text, response.headers["Content-Type"]) == ("2\n", "application/octet-stream")
    assert response.headers["Content-Security-Policy"] == "sandbox"


def test_undo_requires_force_to_overwrite_a_user_edit(serve):
    client = serve(create_writer_agent())
    client.run(id="r")
    listing = client.request_json("runs/r/files")
    file = Path(listing["folder"], "src/a.html")
    assert [step["step"] for step in listing["steps"]] == [1, 2]
    assert "-1\n+2" in client.request_json("runs/r/diff", step=2)["diff"]
    file.write_text("mine")
    assert client.post("/api/runs/r/undo", json={"to": 1}).status_code == 409
    assert client.request_json("runs/r/undo", {"to": 1, "force": True})["restored"] == [
        "src/a.html"
    ]
    assert file.read_text() == "1\n"
    client.request_json("runs/r/undo", {"redo": True})
    assert file.read_text() == "mine"


def test_filesystem_error_includes_the_path(serve, home):
    client = serve(create_writer_agent())
    (home / "journal.db-files").touch()
    error = client.post(
        "/api/runs", json={"prompt": "Go", "files": [build_upload("a", b"a")]}
    ).json()
    assert error["error"]["status"] == 500 and "journal.db-files" in error["error"]["message"]


def test_attachments_reach_the_workspace(serve):
    def read_attachment(request):
        return ToolCall("read_file", {"path": request.turns[-1].text.split()[-1].rstrip("]")})

    def return_tool_result(request):
        return request.turns[-1].results[0].text

    client = serve(
        Agent(
            "reader",
            ScriptedModel(read_attachment, return_tool_result, read_attachment, return_tool_result),
            [workspace()],
        )
    )
    assert (
        client.run(id="r", files=[build_upload("../my data.csv", b"first")])["output"] == "1\tfirst"
    )
    assert client.run(id="r", files=[build_upload("my data.csv", b"first")])["steps"] == 2
    conflicting_request = {
        "prompt": "Go.",
        "id": "r",
        "files": [build_upload("my data.csv", b"other")],
    }
    assert client.post("/api/runs", json=conflicting_request).status_code == 400
    client.request_json(
        "runs/r/send", {"text": "", "files": [build_upload("C:\\x\\my data.csv", b"second")]}
    )
    assert client.wait_until_idle("r")["output"] == "1\tsecond"
    names = [file["path"] for file in client.request_json("runs/r/files")["files"]]
    assert names == ["my_data-2.csv", "my_data.csv"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("हिंदी रिपोर्ट.csv", "हिंदी_रिपोर्ट.csv"),
        ("รายงานปีนี้.txt", "รายงานปีนี้.txt"),
        ("re\u0301sume\u0301.pdf", "r\u00e9sum\u00e9.pdf"),
        ("📊.csv", "📊.csv"),
        ("👩\u200d💻.md", "👩\u200d💻.md"),
        ("報" * 300 + ".tar.gz", "報" * 66 + ".tar.gz"),
        ("???.csv", "file.csv"),
        ("a\u202e$(x), b].csv", "a_x_b_.csv"),
        ("--force", "force"),
        (".env", "env"),
        ("..", "file"),
        ("NUL.txt", "file-NUL.txt"),
    ],
    ids=lambda name: ascii(name)[1:20],
)
def test_an_attachment_keeps_its_name_and_extension(name, expected):
    assert Upload(**build_upload(name, b"")).safe_name == expected


def test_an_edited_message_keeps_its_own_attachment_and_no_later_one(serve):
    client = serve(Agent("reader", ScriptedModel(lambda request: "Seen"), [workspace()]))
    long_name = "报" * 100 + ".csv"
    prompt = client.run(
        id="r", files=[build_upload("📊.csv", b"1"), build_upload(long_name, b"2")]
    )["prompt"]
    client.request_json("runs/r/send", {"text": "More", "files": [build_upload("later.csv", b"3")]})
    client.wait_until_idle("r")
    client.request_json(
        "runs/r/fork", {"step": 0, "message": prompt.replace("Go.", "Edited."), "id": "f"}
    )
    client.wait_until_idle("f")
    names = [file["path"] for file in client.request_json("runs/f/files")["files"]]
    assert names == ["报" * 66 + ".csv", "📊.csv"]


def test_concurrent_starts_store_a_file_once(serve):
    client = serve(create_writer_agent())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: client.run(id="r", files=[build_upload("a.txt", b"a")]), range(4)))
    assert [file["path"] for file in client.request_json("runs/r/files")["files"]] == [
        "a.txt",
        "src/a.html",
    ]


def test_agent_without_a_workspace_accepts_text_and_images(serve):
    client = serve(Agent("plain", model := ScriptedModel("Seen")))
    client.run(files=[build_upload("a.txt", b"\xef\xbb\xbfhello"), build_upload("b", PNG)])
    [turn] = model.requests[0].turns
    assert '<file name="a.txt">\nhello\n' in turn.text and turn.images[0].data == PNG
    response = client.post(
        "/api/runs", json={"prompt": "Go", "files": [build_upload("a.bin", b"\xff")]}
    )
    assert response.status_code == 400 and "no workspace" in response.text


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b onclick=x>", "<p>&lt;b onclick=x&gt;</p>"),
        ("[a](javascript:x)", "<p>[a](javascript:x)</p>"),
        ("[a](/api/runs)", "<p>[a](/api/runs)</p>"),
        ("![a](https://a.example/p.png)", '<p><a href="https://a.example/p.png" target'),
        ('See http://a.example/"b.', '<p>See <a href="http://a.example/" target'),
        ("(https://a.example/B_(c)).", '<p>(<a href="https://a.example/B_(c)" target'),
        ('```"><i>\n<i>\n```', '<pre data-language="&quot;&gt;&lt;i&gt;"><code class="code">&lt;i'),
        ("```py\nif\n```", '<pre data-language="py"><code class="code"><span class="k">if'),
        pytest.param(">" * 200 + "deep", '<p class="plain">' + "&gt;" * 200 + "deep", id="deep"),
        ("|a|\n|-:|", '<table>\n<thead>\n<tr>\n<th class="right">'),
    ],
)
def test_markdown_is_rendered_as_safe_html(text, html):
    assert rendering.render_markdown(text).replace(' data-line="0"', "", 1).startswith(html)
