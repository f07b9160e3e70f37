"""A command imports only the libraries that it uses, and creates one Markdown parser."""

import pytest
from markdown_it import MarkdownIt

from outlast.cli.markdown_stream import render_markdown
from outlast.models.remote.pricing import storage
from tests.support.processes import run_python

SCRIPT = """
import atexit, sys
from outlast.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""
UNUSED_MODULES = {"fastapi", "genai_prices", "markdown_it", "pydantic", "pygments"}


@pytest.mark.parametrize(
    ("arguments", "unused_modules"),
    [
        (["--help"], {"asyncio", "outlast.api"}),
        (["runs"], {"aiohttp", "outlast.assistant", "rich.table"}),
        (["run", "--agent", "shop.py:agent", "Hi"], {"outlast.assistant", "rich.table"}),
    ],
    ids=["help", "runs", "piped run"],
)
def test_a_command_imports_no_unused_library(
    arguments, unused_modules, shop_arguments, fake_provider
):
    storage.load_table()  # A version of genai-prices other than the bundled one is converted once.
    fake_provider.script = ["Hello."]
    module_names = set(run_python("-c", SCRIPT, *arguments).stdout.splitlines()[-1].split())
    assert "cyclopts" in module_names
    assert module_names & (UNUSED_MODULES | unused_modules) == set()


def test_creating_the_assistant_imports_no_http_client():
    run_python("-c", "import sys, outlast.assistant; assert 'aiohttp' not in sys.modules")


def test_blocks_share_a_parser_but_not_their_content(monkeypatch):
    first = render_markdown("first")
    monkeypatch.setattr(MarkdownIt, "__init__", lambda *_: pytest.fail("created another parser"))
    second = render_markdown("second")
    assert [block.parsed[1].content for block in (first, second)] == ["first", "second"]
