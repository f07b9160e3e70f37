"""The public API under mypy and pyright, and its type arguments at run time."""

import ast
import inspect
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import pytest

from outlast import Agent, Context, tool
from outlast.testing import ScriptedModel
from tests.support.agents import create_tool_call, list_call_results
from tests.support.environment import ROOT
from tests.support.npm import install_npm_packages
from tests.support.processes import run_process
from tests.test_docs import PAGES, extract_code_blocks

if TYPE_CHECKING:
    from decimal import Decimal

APPLICATION = Path(__file__).with_name("application.py")
EXPECTED_ERROR_LINES = {
    number
    for number, line in enumerate(APPLICATION.read_text().splitlines(), 1)
    if line.endswith("  # error")
}

pytestmark = pytest.mark.timeout(300)


def run_mypy(*files):
    """Run mypy with the project's strict settings, and with the cache of `scripts/lint`."""
    return run_process(sys.executable, "-m", "mypy", "src", *files, cwd=ROOT, timeout=240)


@pytest.mark.exhaustive
def test_mypy_reports_exactly_the_mistakes():
    output = run_mypy(APPLICATION).stdout
    assert set(map(int, re.findall(r":(\d+): error", output))) == EXPECTED_ERROR_LINES, output


@pytest.mark.exhaustive
def test_the_examples_of_the_manual_pass_strict_mypy(tmp_path):
    for page in PAGES:
        file = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
        file.write_text("\n".join(extract_code_blocks(page)), encoding="utf-8")
    examples = (ROOT / "examples" / name for name in ("support_desk/app.py", "nightly_report.py"))
    process = run_mypy(*tmp_path.glob("*.py"), *examples)
    assert process.returncode == 0, process.stdout


@pytest.mark.exhaustive
def test_pyright_reports_exactly_the_mistakes():
    pyright = install_npm_packages("pyright") / ".bin" / "pyright"
    options = ["--outputjson", "--pythonpath", sys.executable]
    output = run_process(pyright, *options, APPLICATION, timeout=240).stdout
    diagnostics = json.loads(output)["generalDiagnostics"]
    error_lines = {item["range"]["start"]["line"] + 1 for item in diagnostics}
    assert error_lines == EXPECTED_ERROR_LINES, output


def test_the_overloads_of_agent_have_each_parameter():
    tree = ast.parse(inspect.getsource(inspect.getmodule(Agent)))
    nodes = {getattr(node, "name", ""): node for node in ast.walk(tree)}
    _, general_overload, _ = (
        node.args for node in ast.walk(nodes["Agent"]) if getattr(node, "name", "") == "__init__"
    )
    names = {item.arg for item in general_overload.args[1:] + general_overload.kwonlyargs}
    names |= {item.target.id for item in nodes["_AgentOptions"].body}
    assert names == inspect.signature(Agent).parameters.keys()


type StringContext = Context[str]


def use_argument(run: Context[str]):
    return run.deps


def use_alias(run: StringContext):
    return run.deps


def use_union(run: Context[str] | None = None):
    return run.deps


def use_annotated(run: Annotated[Context[str], "note"]):
    return run.deps


def use_unimported_name(run: Context[Decimal]):
    return run.deps


def use_string(run: "Context[Decimal]"):  # noqa: UP037
    return run.deps


@pytest.mark.parametrize(
    "function", [use_argument, use_alias, use_union, use_annotated, use_unimported_name, use_string]
)
def test_a_context_with_a_type_argument_is_filled_in(function):
    model = ScriptedModel(create_tool_call("read"), "done")
    read_tool = tool(function, name="read", description="Read.")
    assert Agent[str, str]("agent", model, [read_tool]).run("Go.", deps="ana").output == "done"
    assert not read_tool.spec.parameters["properties"]
    assert list_call_results(model.requests[-1])[0].text == "ana"
