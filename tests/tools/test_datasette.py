"""The datasette tool, against a real Datasette server."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from outlast.core.errors import ToolError
from outlast.core.messages import ToolCall
from outlast.tools import datasette
from tests.support.environment import ROOT, wait_until
from tests.support.fake_website import find_free_port, is_listening

POSTS = [
    (1, "shopping", "Shopping", "Bread and milk. " * 100 + "I saw an otter on the way home."),
    (2, "cats", "Cats", "Cats sleep all day."),
    (3, "all about", "The otter", "An otter is an otter, and every otter swims."),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasette")
    for name in ("blog", "nosql"):
        with closing(sqlite3.connect(directory / f"{name}.db")) as db, db:
            db.execute("create table plain (a)")
            for table, module in {"entries": "fts5", "old.posts": "fts4"}.items():
                index = f"[{table}_fts]"
                db.execute(f"create table [{table}] (id integer primary key, slug, title, body)")
                db.executemany(f"insert into [{table}] values (?, ?, ?, ?)", POSTS)
                db.execute(
                    f'create virtual table {index} using {module}(title, body, content="{table}")'
                )
                db.execute(f"insert into {index}({index}) values ('rebuild')")
    (directory / "metadata.json").write_text('{"databases": {"nosql": {"allow_sql": false}}}')
    port = find_free_port()
    command = [sys.executable, "-m", "datasette", str(directory), "-p", str(port)]
    with subprocess.Popen([*command, "--setting", "sql_time_limit_ms", "30000"]) as server:
        try:
            wait_until(lambda: is_listening(port), 90)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize("path", ["", "/blog", "/blog/", "/blog.json", "/nosql"])
@pytest.mark.parametrize("table", ["entries", "old.posts"])
async def test_the_best_match_is_first(site, path, table):
    text = await datasette(site + path, table)("otter")
    assert re.findall(r"\d\. title: (.*)", text) == ["The otter", "Shopping"]
    assert "I saw an otter" in text
    assert len(text) < 700


@pytest.mark.parametrize("table", ["entries", "old.posts"])
async def test_query_syntax_is_treated_as_search_terms(site, table):
    search = datasette(f"{site}/blog", table)
    assert "Shopping" not in await search("otter swims")
    any_term_result = await search('Do "cats" NEAR( dogs\' * -- ;')
    assert "no row has all the words" in any_term_result
    assert "1. title: Cats" in any_term_result
    assert (await search("zebra giraffe")).startswith("No results")


async def test_columns_links_and_limit(site):
    search = datasette(
        f"{site}/blog/entries",
        "entries",
        columns=["title"],
        link="https://b.example/{slug}",
        limit=1,
    )
    assert (
        "<quoted>\n1. title: The otter\nhttps://b.example/all%20about\n</quoted>"
        in await search("otter")
    )
    assert (search.spec.name, search.on_crash) == ("search_entries", "retry")


@pytest.mark.parametrize(
    ("path", "table", "options", "message"),
    [
        ("/blog", "plain", {}, "no table 'plain' with a full-text index. Tables with one: entries"),
        ("/blog", "entries", {"link": "/{path}"}, "no column 'path'"),
        ("/none", "entries", {}, "404"),
    ],
)
async def test_misconfiguration_is_reported(site, path, table, options, message):
    with pytest.raises(ToolError, match=message):
        await datasette(site + path, table, **options)("otter")


def test_the_blog_example(site, fake_provider):
    fake_provider.script = [ToolCall("search_blog", {"query": "otter"}), "Otters swim."]
    command = [sys.executable, ROOT / "examples/blog_search.py", site, "entries", "Do otters swim?"]
    assert subprocess.check_output(command, text=True) == "Otters swim.\n"
    assert "every otter swims" in str(fake_provider.requests[-1])
