import os
import tracemalloc

import pytest

from outlast.core.errors import ToolError
from tests.workspace.support import open_workspace, requires_posix


async def test_write_creates_directories_and_leaves_no_temporary_file(tools, root):
    result = await tools.write_file("a b/naïve 文件.txt", "one\ntwo\n")
    assert [path.name for path in (root / "a b").iterdir()] == ["naïve 文件.txt"]
    assert result.details["path"] == "a b/naïve 文件.txt"
    assert result.details["diff"].endswith("@@ -0,0 +1,2 @@\n+one\n+two\n")
    assert await tools.read_file("a b/naïve 文件.txt") == "1\tone\n2\ttwo"


async def test_write_is_atomic(tools, root):
    await tools.write_file("a.txt", "old")
    with (root / "a.txt").open() as reader:
        await tools.write_file("a.txt", "new")
        assert reader.read() == "old"


@pytest.mark.parametrize(
    ("name", "invalid", "valid"),
    [
        ("a.py", "def f(:\n", "x = '\\d'\n"),
        ("a.json", "{'a': 1}", "[]"),
        ("a.toml", "a =", "a = 1"),
    ],
)
async def test_syntax_errors_are_reported(tools, name, invalid, valid):
    assert "does not parse" in (await tools.write_file(name, invalid)).text
    assert (await tools.edit_file(name, invalid, valid)).text == f"Edited {name}."
    assert "does not parse" in (await tools.edit_file(name, valid, invalid)).text


async def test_read_file_paginates(tools, root):
    (root / "long.txt").write_bytes(
        b"\xef\xbb\xbf" + b"".join(b"%d\r\n" % n for n in range(1, 3001))
    )
    assert (await tools.read_file("long.txt")).startswith("1\t1\n2\t2\n")
    assert await tools.read_file("long.txt", 10, 2) == (
        "10\t10\n11\t11\n[There is more. Read on with start=12.]"
    )
    assert await tools.read_file("long.txt", 3000) == "3000\t3000"
    assert "no such line" in await tools.read_file("long.txt", 3001)


async def test_truncated_lines_are_marked(tools, root):
    (root / "a").write_bytes(b"x" * 2000 + b"\r\n" + b"x" * 2001 + b"\n")
    assert await tools.read_file("a") == f"1\t{'x' * 2000}\n2\t{'x' * 2000}[… 1 more bytes]"


async def test_a_huge_line_is_read_in_bounded_memory(tools, root):
    (root / "one.txt").write_bytes(b"x" * 50_000_000 + b"\nend\n")
    tracemalloc.start()
    text = await tools.read_file("one.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text.endswith("more bytes]\n2\tend") and len(text) < 3000
    assert peak < 10_000_000


@requires_posix
async def test_non_text_path_raises_a_specific_error(tools, root):
    (root / "program").write_bytes(b"\x7fELF\0\0")
    (root / "folder").mkdir()
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    for name, message in [
        ("program", "binary file of 6 bytes"),
        ("folder", "is a folder"),
        ("pipe", "not a regular file"),
        ("missing", "does not exist"),
        ("program/inner", "is a file"),
        ("loop", "symbolic links"),
        ("nul\0", "null"),
    ]:
        with pytest.raises(ToolError, match=message):
            await tools.read_file(name)
        with pytest.raises(ToolError, match=message):
            await tools.edit_file(name, "a", "b")
    for name in ("folder", "pipe", "program/inner", ".", "new/"):
        with pytest.raises(ToolError):
            await tools.write_file(name, "text")


@requires_posix
async def test_edit_preserves_line_endings_mode_bom_and_invalid_bytes(tools, root):
    script = root / "run.sh"
    script.write_bytes(b"\xef\xbb\xbfone\r\n# caf\xe9\ntwo\r\nthree")
    script.chmod(0o751)
    await tools.edit_file("run.sh", "two\nthree", "2\n3\n4")
    await tools.edit_file("run.sh", "one  ", "1")
    assert script.read_bytes() == b"\xef\xbb\xbf1\r\n# caf\xe9\n2\r\n3\r\n4"
    assert script.stat().st_mode & 0o777 == 0o751


async def test_a_diff_deep_in_a_large_file_has_the_right_line_numbers(tools, root):
    (root / "a").write_text("".join(f"{n}\n" for n in range(1, 200_001)))
    diff = (await tools.edit_file("a", "\n150000\n", "\nx\n")).details["diff"]
    assert "@@ -149997,7 +149997,7 @@\n 149997\n 149998\n 149999\n-150000\n+x\n" in diff


async def test_diff_includes_distant_changes(tools):
    middle = "".join(f"{n}\n" for n in range(5000))
    await tools.write_file("a", f"{middle}end")
    diff = (await tools.write_file("a", f"start\n{middle}")).details["diff"]
    assert [row for row in diff.splitlines()[2:] if row[0] not in " @"] == ["+start", "-end"]


async def test_list_and_search_skip_environments(tools, root):
    for name in ("src/app.py", "notes.md", "env/pyvenv.cfg", "node_modules/a/b.py"):
        await tools.write_file(name, "first\nthe Needle\n")
    (root / "data.bin").write_bytes(b"needle\0")
    assert (await tools.list_files()).split() == [
        *("data.bin", "env/", "node_modules/", "notes.md", "src/", "src/app.py")
    ]
    assert await tools.list_files(glob="**/*.py") == "src/app.py"
    assert await tools.search_files("needle") == "notes.md:2: the Needle\nsrc/app.py:2: the Needle"
    assert await tools.search_files("needle", "notes.md") == "notes.md:2: the Needle"
    await tools.write_file("many.txt", "hay\n" * 500)
    assert (await tools.search_files("hay")).endswith(
        "100: hay\n[There is more. Narrow the search.]"
    )


@requires_posix
async def test_paths_outside_the_workspace_are_rejected(tools, root, home):
    decoy = root.parent / "my wörkspace-2" / "decoy.txt"
    decoy.parent.mkdir()
    decoy.write_text("secret")
    (root / "file").symlink_to(decoy)
    (root / "folder").symlink_to(decoy.parent)
    (root / "dangling").symlink_to(decoy.parent / "new")
    paths = [
        f"../{decoy.parent.name}/decoy.txt",
        str(decoy),
        "file",
        "folder/decoy.txt",
        "dangling",
    ]
    for path in [*paths, "folder/new/deeper", str(home / "journal.db")]:
        for operation in (
            tools.read_file(path),
            tools.write_file(path, "x"),
            tools.edit_file(path, "secret", "x"),
            tools.list_files(path),
            tools.search_files("secret", path),
        ):
            with pytest.raises(ToolError, match="outside the workspace"):
                await operation
    assert "No match" in await tools.search_files("secret")
    assert list(decoy.parent.iterdir()) == [decoy] and decoy.read_text() == "secret"


@requires_posix
async def test_protected_files_are_read_only_and_secrets_are_hidden(root):
    for name in (".git/config", "agent.py", "mcp.json", ".env", "api/.env.local", ".env.example"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"KEY in {name}")
    (root / "AGENTS.md").symlink_to(".env")
    async with open_workspace(root, root / "agent.py", protect=[root / "mcp.json"]) as tools:
        for name in (".git/config", ".git/hooks/pre-commit", ".GIT/x", "agent.py", "mcp.json"):
            with pytest.raises(ToolError, match="read-only"):
                await tools.write_file(name, "x")
        for name in (".env", "api/.env.local", "AGENTS.md"):
            with pytest.raises(ToolError, match="secrets"):
                await tools.read_file(name)
        assert "KEY in agent.py" in await tools.read_file("agent.py")
        assert await tools.search_files("key in", glob=".env*") == (
            ".env.example:1: KEY in .env.example"
        )
        assert (await tools.search_files("absent")).endswith(
            "[Not searched: .env (secrets), AGENTS.md (link), api/.env.local (secrets)]"
        )
        assert "KEY" not in tools.instructions


async def test_json_with_comments_is_not_reported_as_invalid(tools):
    for name in ("tsconfig.json", "web/tsconfig.app.json", ".vscode/settings.json"):
        assert (await tools.write_file(name, "// strict\n{}")).text == f"Wrote {name}."


async def test_non_utf8_file_is_flagged_and_encodings_are_not_mixed(tools, root):
    (root / "menu.csv").write_bytes("Café,3\nTea,2\n".encode("cp1252"))
    assert (await tools.read_file("menu.csv")).startswith("1\tCaf\ufffd,3\n2\tTea,2\n[Not UTF-8")
    assert (await tools.edit_file("menu.csv", "2", "4")).text == "Edited menu.csv."
    with pytest.raises(ToolError, match="mix encodings"):
        await tools.edit_file("menu.csv", "Tea", "Thé")
    assert (root / "menu.csv").read_bytes() == "Café,3\nTea,4\n".encode("cp1252")
    (root / "long.txt").write_text("x" + "é" * 1000, encoding="utf-8")
    assert await tools.read_file("long.txt") == f"1\tx{'é' * 999}[… 2 more bytes]"


async def test_cr_line_endings_and_decomposed_accents_are_supported(tools, root):
    (root / "menu.csv").write_bytes("Cafe\u0301,3\rTea,2\r".encode())
    assert (await tools.search_files("caf\xe9")).startswith("menu.csv:1:")
    await tools.edit_file("menu.csv", "Caf\xe9,3\nTea,2", "Caf\xe9,3\nTea,2\nMilk,1")
    assert (root / "menu.csv").read_bytes() == "Cafe\u0301,3\rTea,2\rMilk,1\r".encode()


async def test_globs_support_braces_and_double_stars(tools, root):
    (root / "src/ui").mkdir(parents=True)
    for name in ("src/a.ts", "src/ui/b.tsx", "src/test_c.py", "latest_d.py"):
        (root / name).touch()
    for path, glob, expected in [
        (".", "*.{ts,tsx}", "src/a.ts src/ui/b.tsx"),
        (".", "./src/**/*.ts", "src/a.ts"),
        (".", "{src/**/*.ts,lib/**/*.ts}", "src/a.ts"),
        (".", "**/test_*.py", "src/test_c.py"),
        ("src", "ui/*", "src/ui/b.tsx"),
        ("src", "src/ui/*", "src/ui/b.tsx"),
    ]:
        assert (await tools.list_files(path, glob)).split() == expected.split()
    with pytest.raises(ToolError, match="too many"):
        await tools.list_files(glob="{a,b}" * 40)
