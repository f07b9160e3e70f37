"""The manual's examples run, and its links and settings exist."""

import re
import sys
from pathlib import Path

import pytest

from outlast import ToolCall
from tests.support.environment import ROOT, wait_until
from tests.support.processes import kill_process, run_cli, run_python, start_process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def build_sample_value(schema):
    if schema["type"] == "object":
        return {name: build_sample_value(item) for name, item in schema["properties"].items()}
    return {"array": [], "string": "text", "boolean": True}.get(schema["type"], 1)


def build_reply(request):
    tools = {tool["function"]["name"]: tool["function"] for tool in request.get("tools", ())}
    if typed := tools.get("final_answer"):
        return ToolCall("final_answer", build_sample_value(typed["parameters"]))
    return "A plain answer."


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("page", [*filter(extract_code_blocks, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, fake_provider):
    fake_provider.script = [build_reply]
    Path("page.py").write_text("\n".join(extract_code_blocks(page)), encoding="utf-8")
    assert "Traceback" not in run_python("page.py").stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_first_agent_is_killed_and_resumed_as_its_page_says(fake_provider):
    fake_provider.script = [
        ToolCall("find_order", {"number": 7}),
        lambda r: r["messages"][-1]["content"],
    ]
    [code] = extract_code_blocks(ROOT / "docs" / "getting-started.md")
    Path("orders.py").write_text(code)
    script = start_process(sys.executable, "-u", "orders.py")
    wait_until(lambda: "find_order" in script.stdout.readline())
    kill_process(script)
    assert re.search("order-7 +interrupted", run_cli("runs").stdout)
    assert "left on Monday" in run_cli("resume").stdout
    assert "left on Monday" in run_python("orders.py").stdout
    assert len(fake_provider.requests) == 2


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_manual_and_the_code_have_the_same_settings():
    def find_setting_names(files):
        texts = (file.read_text(encoding="utf-8") for file in files)
        return {name for text in texts for name in re.findall(r"\bOUTLAST_[A-Z_]+\b", text)}

    assert find_setting_names((ROOT / "src").rglob("*.py")) == find_setting_names(PAGES)
