"""An agent does not import the modules of features that it does not use."""

import gc
import subprocess
import sys

import pytest

from outlast.models.remote.pricing import storage
from outlast.system.imports import import_without_collection
from tests.support.fake_provider import FakeProvider

SCRIPT = """
import sys
from outlast import Agent, Model

def get_time() -> str:
    "Return the time."

model = Model("openai-chat/gpt-4.1-mini", base_url=sys.argv[1])
assert Agent("a", model, [get_time]).run("Hi").usage.cost > 0
print(*sys.modules)
"""
OPTIONAL_MODULES = {
    "docstring_parser",
    "genai_prices",
    "pydantic",
    "outlast.core.request_rewrites",
    "outlast.core.transcript",
    "outlast.events",
    "outlast.models.chat_completions",
    "outlast.models.remote.catalog",
    "outlast.runtime.executors.child_runs",
    "outlast.runtime.executors.middleware_chain",
    "outlast.runtime.export",
    "outlast.runtime.forking",
    "outlast.runtime.messaging",
    "outlast.runtime.output_stream",
    "outlast.runtime.schedules",
    "outlast.runtime.timers",
    "outlast.runtime.workflows",
}


def test_a_plain_run_imports_no_optional_module():
    storage.load_table()  # A version of genai-prices other than the bundled one is converted once.
    with FakeProvider("Hello.") as provider:
        output = subprocess.check_output([sys.executable, "-c", SCRIPT, provider.url], text=True)
    module_names = set(output.split())
    assert "outlast.runtime.driver" in module_names
    assert module_names & OPTIONAL_MODULES == set()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_an_import_pauses_the_collector_and_restores_it(is_enabled, tmp_path, monkeypatch):
    (tmp_path / "failing_module.py").write_text("import gc; raise ValueError(gc.isenabled())")
    monkeypatch.syspath_prepend(tmp_path)
    if not is_enabled:
        gc.disable()
    try:
        with pytest.raises(ValueError, match="False"):
            import_without_collection("failing_module")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_objects_that_the_application_froze_stay_frozen():
    code = "import gc; gc.freeze(); from outlast import Agent; assert gc.get_freeze_count()"
    subprocess.run([sys.executable, "-c", code], check=True)
