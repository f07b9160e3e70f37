"""Workers without Temporal, schedules and signals, in real processes."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from outlast import Runtime
from tests.support.environment import wait_until
from tests.support.processes import OUTLAST, kill_process, run_cli, start_process

SOURCE = """
import os, time
from pathlib import Path
from outlast import Schedule, tool, workflow

def record(line: str) -> None:
    with open("ticks", "a") as file:
        print(line, file=file)

@tool(on_crash="retry")
def hold() -> None:
    Path("holding").write_text(str(os.getpid()))
    while not Path("released").exists():
        time.sleep(0.01)

@workflow
async def tick(context) -> str:
    await context.run_step(record, context.run_id)
    return "ticked"

@workflow
async def review(context, numbers: list[int]) -> list[object]:
    value = await context.wait_for_signal("verdict")
    await context.sleep(0.3)
    await context.run_step(hold)
    return [*numbers, value]

every_second = Schedule(tick, "* * * * * *", on_overlap="allow")
"""


@pytest.fixture(autouse=True)
def write_source():
    Path("flows.py").write_text(SOURCE)


def read_ticks():
    return Path("ticks").read_text().split() if Path("ticks").exists() else []


@pytest.mark.exhaustive
def test_two_workers_share_a_schedule_and_take_over_a_run():
    run_cli("run", "--agent", "flows.py:review", "--id", "r", "[1, 2]", code=3)
    with ExitStack() as stack, Runtime() as runtime:
        workers = {}
        for _ in range(2):
            worker = start_process(*OUTLAST, "worker", "--agent", "flows.py:review")
            stack.callback(kill_process, worker)
            assert "Serving review, tick, schedule tick" in worker.stderr.readline()
            workers[str(worker.pid)] = worker
        runtime.get("r").signal("verdict", "fine")
        process_id = wait_until(lambda: Path("holding").exists() and Path("holding").read_text())
        tick_count = len(read_ticks())
        wait_until(lambda: len(read_ticks()) > tick_count + 1)
        runtime.pause_schedule("tick")
        workers.pop(process_id).kill()
        Path("released").touch()
        wait_until(lambda: runtime.get("r").status == "completed")
        assert runtime.get("r").result().output == [1, 2, "fine"]
        [survivor] = workers.values()
        survivor.send_signal(signal.SIGTERM)
        assert survivor.wait(60) == 0
    assert len(read_ticks()) == len(set(read_ticks()))


@pytest.mark.exhaustive
def test_a_signal_continues_the_run_and_resume_stays_through_its_timer():
    Path("released").touch()
    result = run_cli("run", "--agent", "flows.py:review", "--id", "r", input="[1]", code=3)
    assert "outlast signal r verdict VALUE" in result.stderr
    assert "not valid JSON" in run_cli("signal", "r", "verdict", "{ok: 1}", code=2).stderr
    run_cli("signal", "r", "verdict", '{"ok": true}', "--idempotency-key", "k", code=3)
    assert json.loads(run_cli("resume", "r").stdout) == [1, {"ok": True}]
    assert "has finished" in run_cli("signal", "r", "verdict", "late", code=2).stderr


def test_the_schedules_command():
    assert "No process serves tick" in run_cli("schedules", "--agent", "flows.py").stderr
    run_cli("schedules", "pause", "tick", "--agent", "flows.py")
    assert run_cli("schedules", "run", "tick").stdout == "ticked\n"
    [row] = run_cli("schedules").stdout.splitlines()[1:]
    assert "paused" in row and "completed" in row and read_ticks()[0] in row
    run_cli("schedules", "resume", "tick")
    [info] = json.loads(run_cli("schedules", "--json").stdout)
    assert info["next_at"] and not info["is_paused"]
    run_cli("schedules", "delete", "tick")
    assert "no schedule 'tick'" in run_cli("schedules", "run", "tick", code=2).stderr
