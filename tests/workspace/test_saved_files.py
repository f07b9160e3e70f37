"""Files as editors and spreadsheets save them."""

import codecs

import pytest

from outlast import Agent
from outlast.core.errors import ToolError
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.workspace.support import open_workspace

FORMATS = [
    (b"", "utf-8", "\r\n"),
    (b"", "utf-8", "\r"),
    (codecs.BOM_UTF8, "utf-8", "\n"),
    (codecs.BOM_UTF8, "utf-8", "\r\n"),
    (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
    (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
]


@pytest.mark.parametrize(("bom", "encoding", "newline"), FORMATS)
async def test_each_tool_reads_and_keeps_a_files_format(root, bom, encoding, newline):
    def encode_text(text):
        return bom + text.replace("\n", newline).encode(encoding)

    path = root / "AGENTS.md"
    path.write_bytes(encode_text("Évora\none\n"))
    async with open_workspace(root) as tools:
        assert "\nÉvora\none\n" in tools.instructions
        assert await tools.read_file(path.name) == "1\tÉvora\n2\tone"
        assert await tools.search_files("ONE") == "AGENTS.md:2: one"
        await tools.edit_file(path.name, "one", "one\ntwo")
        assert path.read_bytes() == encode_text("Évora\none\ntwo\n")
        await tools.write_file(path.name, "Faro\nthree\n")
        assert path.read_bytes() == encode_text("Faro\nthree\n")


async def test_a_rewrite_keeps_each_unchanged_lines_own_ending(tools, root):
    (root / "a").write_bytes(b"one\r\ntwo\nthree\r\nfour")
    await tools.write_file("a", "zero\none\ntwo\nthree\nfour\nfive\n")
    assert (root / "a").read_bytes() == b"zero\r\none\r\ntwo\nthree\r\nfour\r\nfive\r\n"


async def test_rewrite_preserves_undisplayed_bytes_and_line_endings(tools, root):
    long_line = b"x" * 3000
    (root / "a").write_bytes(b"Caf\xe9,3\n" + long_line + b"\nTea,2\n")
    displayed = f"Caf\ufffd,3\n{'x' * 2000}[… 1,000 more bytes]\n"
    await tools.write_file("a", f"Milk,1\n{displayed}Tea,4\n")
    expected = b"Milk,1\nCaf\xe9,3\n" + long_line + b"\nTea,4\n"
    assert (root / "a").read_bytes() == expected
    for content in (displayed.replace(",3", ",5"), displayed.replace("xx", "y")):
        with pytest.raises(ToolError, match="Nothing was written"):
            await tools.write_file("a", content)
    assert (root / "a").read_bytes() == expected


async def test_a_search_names_the_files_that_it_could_not_read(tools, root):
    (root / "menu.csv").write_text("café", "cp1252")
    (root / "wide.txt").write_text("café", "utf-16-le")
    (root / "logo.png").write_bytes(b"\x89PNG\0")
    assert (await tools.search_files("café")).endswith(
        "\n[Not searched: menu.csv (not UTF-8), wide.txt (binary)]"
    )


def test_an_unreadable_agents_file_is_reported(root):
    (root / "AGENTS.md").write_text("Never touch billing.", "utf-16-le")
    agent, events = Agent("coder", ScriptedModel("Done."), [workspace(root)]), []
    agent.run("Go", on_event=events.append)
    assert "AGENTS.md could not be loaded" in agent.model.requests[0].instructions
    assert any(event.type == "notice" and "AGENTS.md" in event.text for event in events)


async def test_a_read_only_file_is_not_changed(tools, root):
    (root / "rates.lock").write_text("19")
    (root / "rates.lock").chmod(0o444)
    for change in (tools.write_file("rates.lock", "21"), tools.edit_file("rates.lock", "19", "21")):
        with pytest.raises(ToolError, match="read-only"):
            await change
    assert (root / "rates.lock").read_text() == "19"


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("app/[orderId]/*.tsx", "app/[orderId]/page1.tsx"),
        ("app/\\[orderId\\]/*.tsx", "app/[orderId]/page1.tsx"),
        ("**/[orderId]/page[0-9].{ts,tsx}", "app/[orderId]/page1.tsx"),
        ("[[...slug]].ts", "app/[[...slug]].ts"),
        ("caf\xe9.*", "app/cafe\u0301.md"),
    ],
)
async def test_a_glob_matches_brackets_and_accents_as_written(tools, root, glob, expected):
    (root / "app/[orderId]").mkdir(parents=True)
    for name in ("[orderId]/page1.tsx", "[[...slug]].ts", "cafe\u0301.md"):
        (root / "app" / name).touch()
    assert await tools.list_files(glob=glob) == expected
