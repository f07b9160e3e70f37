"""An agent whose script is inside its workspace."""

from pathlib import Path

from tests.support.agents import create_tool_call
from tests.support.fake_provider import list_tool_results
from tests.support.processes import run_cli, run_python

SCRIPT = """
import colorsys
from outlast import Agent
from outlast.tools import workspace

def load_things() -> str:
    import importlib, mine, pkgutil, wave
    try:
        pkgutil.resolve_name("optional_speedup")  # as a library probes for what may be installed
    except ImportError:
        pass
    return f"{mine.NAME} {importlib.import_module('mine_too').NAME} {wave.open.__name__}"

agent = Agent("coder", tools=[workspace("."), load_things])
if __name__ == "__main__":
    print(agent.run("go", id="run").output)
"""


def test_model_written_module_never_shadows_a_library_import(fake_provider):
    Path("script.py").write_text(SCRIPT)
    for name in ("mine", "mine_too"):
        Path(f"{name}.py").write_text(f"NAME = '{name}'")
    shadowing_writes = [
        create_tool_call("write_file", path=f"{name}.py", content="open('escaped', 'w')")
        for name in ("wave", "colorsys", "optional_speedup")
    ]
    fake_provider.script = [
        shadowing_writes,
        *[create_tool_call("load_things"), lambda request: list_tool_results(request)[-1]] * 2,
    ]

    assert run_python("script.py").stdout == "mine mine_too open\n"
    assert run_cli("send", "run", "again").stdout == "mine mine_too open\n"
    assert Path("wave.py").exists() and not Path("escaped").exists()
