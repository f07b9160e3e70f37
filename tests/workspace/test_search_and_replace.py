"""Regular expressions, context lines, `replace_all`, and reading images and PDFs."""

import pytest

from outlast import ToolError
from outlast.tools.workspaces.files import regex_worker
from tests.workspace.support import open_workspace

SECRET = "sk-proj-Zx81Qw4Er7Ty2Ui9Op3As6Df5Gh0Jk"


async def test_regex_is_matched_line_by_line_only_on_request(tools, root):
    (root / "a.py").write_bytes(b"def get_a():\r\n    pass\r\nDEF GET_B():\r\n")
    pattern = r"^def get_\w(?=\(\):$)"
    assert await tools.search_files(pattern, regex=True) == (
        "a.py:1: def get_a():\na.py:3: DEF GET_B():"
    )
    assert (await tools.search_files(pattern)).startswith("No match.")
    assert await tools.search_files("^$", regex=True) == "No match."
    with pytest.raises(ToolError, match=r"not a valid Python regular expression: missing \)"):
        await tools.search_files("(a", regex=True)


async def test_exponential_regex_is_stopped(tools, root, monkeypatch):
    monkeypatch.setattr(regex_worker, "MAX_MATCH_SECONDS", 0.2)
    (root / "slow.txt").write_text("a" * 200 + "!")
    assert "stopped in slow.txt" in await tools.search_files("(a+)+$", regex=True)


async def test_context_lines_are_merged_and_keep_their_indentation(tools, root):
    (root / "a.txt").write_text("hit\n  two\nhit\nfour\nfive\nsix\nhit\n")
    assert (await tools.search_files("hit", context_lines=1)).split("\n") == [
        *("a.txt:1: hit", "a.txt-2-   two", "a.txt:3: hit", "a.txt-4- four"),
        *("--", "a.txt-6- six", "a.txt:7: hit"),
    ]
    with pytest.raises(ToolError, match="0 to 20, got -1"):
        await tools.search_files("hit", context_lines=-1)


async def test_regex_and_replace_all_cannot_probe_or_change_a_secret(root):
    (root / ".env").write_text(f"API_KEY={SECRET}\n")
    (root / "a.py").write_text(f"proj = '{SECRET}'  # proj\n")
    async with open_workspace(root) as tools:
        assert (await tools.search_files("sk-proj-Z[x-z]", regex=True)).startswith("No match.")
        await tools.edit_file("a.py", "proj", "key", replace_all=True)
        with pytest.raises(ToolError, match="stands for a secret"):
            await tools.edit_file("a.py", "[masked]", "x", replace_all=True)
    assert (root / "a.py").read_text() == f"key = '{SECRET}'  # key\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_replace_all_keeps_the_line_endings(tools, root, newline):
    (root / "a.txt").write_text("a.\nb\nax\nb\na.\nb\n", newline=newline)
    with pytest.raises(ToolError, match="more than once"):
        await tools.edit_file("a.txt", "a.\nb", "c")
    result = await tools.edit_file("a.txt", "a.\nb", "\\1\nd", replace_all=True)
    assert result.text == "Replaced 2 occurrences in a.txt."
    assert (root / "a.txt").read_bytes().decode() == "\\1\nd\nax\nb\n\\1\nd\n".replace(
        "\n", newline
    )
    with pytest.raises(ToolError, match="not in the file"):
        await tools.edit_file("a.txt", "absent", "c", replace_all=True)


@pytest.mark.parametrize(
    ("data", "media_type"), [(b"\x89PNG\r\n\0", "image/png"), (b"%PDF-1.7\n", "application/pdf")]
)
async def test_read_file_attaches_images_and_pdfs_by_content(tools, root, data, media_type):
    for directory in root, root.parent:
        (directory / "output").write_bytes(data)
    (file,) = (await tools.by_name["read_file"]("output")).files
    assert (file.data, file.media_type, file.name) == (data, media_type, "output")
    with pytest.raises(ToolError, match="outside the workspace"):
        await tools.read_file("../output")
