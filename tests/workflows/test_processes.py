"""Workflows in real processes: `kill -9`, the terminal, and exports."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from outlast import Runtime
from tests.support.processes import run_cli
from tests.support.services import DATABASES, postgres, postgres_url  # noqa: F401

SCRIPT = """
import asyncio, os, signal
from pathlib import Path
from outlast import WorkflowContext, workflow

def record(name: str) -> str:
    with open("calls", "a") as file:
        print(name, file=file)
    if name == "send" and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return name.upper()

@workflow
async def report(context: WorkflowContext, names: list[str]) -> list[str]:
    results = await context.map(lambda name: context.run_step(record, name), names)
    await context.sleep(0.01)
    return [*results, await context.run_step(record, "send")]

if __name__ == "__main__":
    report.run(["a", "b"], id="report")
"""


@pytest.mark.parametrize("database", DATABASES)
def test_a_killed_workflow_continues_from_the_terminal(database, request, monkeypatch):
    if database == "postgres":
        monkeypatch.setenv("OUTLAST_JOURNAL", request.getfixturevalue("postgres_url"))
    Path("flow.py").write_text(SCRIPT)
    assert subprocess.run([sys.executable, "flow.py"]).returncode == -signal.SIGKILL
    [pending] = json.loads(run_cli("resume", "report", "--json", code=3).stdout)["pending"]
    assert (pending["reason"], pending["arguments"]) == ("in_doubt", {"name": "send"})
    assert '["A","B","SEND"]' in run_cli("approve", "report", pending["call_id"]).stdout
    assert sorted(Path("calls").read_text().split()) == ["a", "b", "send", "send"]
    with Runtime() as runtime:
        Path("export.jsonl").write_bytes(runtime.export("report"))
    with Runtime("other.db") as runtime:
        assert runtime.get(runtime.restore("export.jsonl")).result().output == ["A", "B", "SEND"]
