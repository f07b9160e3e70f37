"""Programs under `kill -9`, `crash_test`, `replay`, forks and exports."""

import sys
from pathlib import Path

import pytest

from outlast import Runtime, UsageError, check_call, tool
from outlast.testing import crash_test, replay
from tests.programs.support import create_agent, list_child_ids, run_program
from tests.support.agents import add, create_scripted_agent, create_tool_call
from tests.support.processes import run_cli, run_process

BILLING_SCRIPT = '''
import os, signal
from pathlib import Path
from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import code_mode

def charge(index: int) -> int:
    with Path("charges").open("a") as charges:
        charges.write(f"{index}\\n")
    if index == 150:
        os.kill(os.getpid(), signal.SIGKILL)
    return 1

code = """
total = 0
for index in range(200):
    try:
        total += await charge(index)
    except RuntimeError:
        print("unknown", index)
total
"""
model = ScriptedModel(ToolCall("run_code", {"code": code}), lambda r: r.turns[-1].results[0].text)
agent = Agent("billing", model, [code_mode([charge])])
if __name__ == "__main__":
    agent.run("Go", id="r")
'''


def test_a_program_killed_at_call_150_repeats_nothing():
    Path("billing.py").write_text(BILLING_SCRIPT)
    assert run_process(sys.executable, "billing.py").returncode == -9
    assert 'charge({"index": 150})' in run_cli("resume", "r", code=3).stderr
    with Runtime() as runtime:
        (pending,) = runtime.get("r").result().pending
    assert pending.reason == "in_doubt"
    process = run_cli("deny", "r", pending.call_id)
    assert "unknown 150\n199" in process.stdout and "→ charge(index=151)" in process.stderr
    assert Path("charges").read_text().split() == list(map(str, range(200)))


@pytest.mark.exhaustive
def test_crash_test_passes_after_this_process_has_run_a_program():
    assert run_program("1") == "1"  # the forks inherit an interpreter pool without its threads
    tools = [tool(add, on_crash="retry", approval=True)]
    report = crash_test(create_agent("await add(2, 1)", tools=tools), "Go")
    assert {(crash.status, crash.answer) for crash in report.crashes} == {("completed", "3")}
    assert sum(crash.point.startswith("inside add") for crash in report.crashes) == 1


def test_replay_compares_the_calls_of_a_program(runtime, tmp_path):
    code = """
        import random
        print(random.random(), await asyncio.gather(add(1, 2), clerk("x"), add(9, 9)))
    """

    def create(increment=0, approval=lambda a: a > 5, blocked_name="", instructions=""):
        def add(a: int, b: int) -> int:
            return a + b + increment

        script = create_tool_call("add", a=0, b=0), "Hello"
        clerk = create_scripted_agent(*script, name="clerk", tools=[add], instructions=instructions)
        tools = [tool(add, approval=approval), clerk.as_tool()]
        guardrails = [check_call(lambda call: call.name != blocked_name)]
        return create_agent(code, tools=tools, guardrails=guardrails)

    run = runtime.start(create(), "Go")
    run.approve(run.result().pending[0].call_id)
    output = run.result().output
    path = tmp_path / "run.jsonl"
    path.write_bytes(runtime.export(run.id))
    assert replay(create(increment=1), path).output == output
    assert replay(create(), path, run_tools=True).output == output
    for agent, message in [
        (create(approval=False), "the need for approval"),
        (create(blocked_name="add"), "This is not allowed"),
        (create(instructions="Be brief."), "the instructions"),
    ]:
        with pytest.raises(AssertionError, match=message):
            replay(agent, path)
    with pytest.raises(AssertionError, match="workflow 'run_code' differs"):
        replay(create(increment=1), path, run_tools=["add"])


def test_a_waiting_program_is_exported_and_forked(runtime, tmp_path):
    agent = create_agent("await add(1, 2)", tools=[tool(add, approval=True)])
    run = runtime.start(agent, "Go", id="r")
    (pending,) = run.result().pending
    (tmp_path / "run.jsonl").write_bytes(runtime.export("r"))
    with Runtime(tmp_path / "other.db") as other:
        other.restore(tmp_path / "run.jsonl")
        restored = other.get("r", agent)
        restored.approve(pending.call_id)
        assert restored.result().output == "3"
        assert restored.fork(1).result().output == "3"
        fork = restored.fork(0)
        assert fork.result().status == "waiting" and list_child_ids(fork) != list_child_ids(run)
    with pytest.raises(UsageError, match=r"is a program, .* Fork run r"):
        runtime.get(list_child_ids(run)[0]).fork(0)
