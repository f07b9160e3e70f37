"""`fork()` with open runtimes, and short-lived event loops. Each script is a real process."""

import os
import signal
import sys

import pytest

from outlast import Runtime
from tests.support.environment import wait_until
from tests.support.processes import kill_process, run_python, start_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

PRELUDE = """
import asyncio, gc, multiprocessing, os, signal, sys, threading, time, warnings
from outlast import *
from outlast.testing import ScriptedModel
warnings.filterwarnings("ignore", message=".*use of fork")
warnings.simplefilter("always", ResourceWarning)
agent = Agent("agent", ScriptedModel("one", "two"))
entered, released = threading.Event(), threading.Event()
def block() -> None: entered.set(); released.wait(100)
blocked_agent = Agent("blocked", ScriptedModel(ToolCall("block"), "done", "again"), [block])

def start_child(function):
    "The child runs its exit handlers and finalizers, as a gunicorn worker does."
    if not (pid := os.fork()):
        signal.alarm(60)
        function()
        gc.collect()
        sys.exit()
    return pid

def wait_for_child(pid): assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture(autouse=True)
def default_journal(isolated_environment, journal, monkeypatch):
    monkeypatch.setenv("OUTLAST_JOURNAL", journal)


def run_script(code):
    result = run_python("-c", PRELUDE + code)
    assert result.stderr == ""
    return result.stdout.split()


def test_an_inherited_runtime_and_its_handles_work_and_leave_the_parent_intact(fake_provider):
    fake_provider.script = ["hosted"]
    assert run_script("""
def use_inherited():
    assert runtime.run(Agent("hosted"), "go").output == "hosted"
    finished.send("more")
    assert finished.result().output == "two"
    assert live.status == "running"
    live.rename("renamed")
    runtime.close()

with Runtime() as runtime:
    runtime.run(Agent("hosted"), "go")
    (finished := runtime.start(agent, "go")).result()
    live = runtime.start(blocked_agent, "go", id="live")
    entered.wait()
    wait_for_child(start_child(use_inherited))
    with Runtime() as other: print(other.get("live").status)
    released.set()
    print(live.result().output, live.info().title, finished.result().output)
    print(runtime.run(Agent("hosted"), "go").output)
    print(any(event.type == "run_resumed" for event in live.history()))
""") == ["running", "done", "renamed", "two", "hosted", "False"]  # fmt: skip


def test_a_child_receives_a_cancellation():
    assert run_script("""
runtime = Runtime(); runtime.run(agent, "go")
child = start_child(lambda: print(runtime.run(blocked_agent, "go", id="child").status))
while not runtime.list(prefix="child") or not runtime.get("child").info().steps: time.sleep(0.02)
runtime.get("child").cancel()
wait_for_child(child)
""") == ["cancelled"]  # fmt: skip


def test_an_inherited_async_runtime_and_its_handles_work():
    assert run_script("""
async def use_inherited():
    await run.send("more")
    print((await run.result()).output, (await runtime.run(agent, "go")).output, flush=True)

loop, runtime = asyncio.new_event_loop(), AsyncRuntime()
run = loop.run_until_complete(runtime.start(agent, "go"))
loop.run_until_complete(run.result())
wait_for_child(start_child(lambda: asyncio.run(use_inherited())))
print(len(loop.run_until_complete(runtime.list(status="completed"))))
loop.close()
""") == ["two", "one", "2"]  # fmt: skip


def test_children_forked_while_threads_run_agents_do_not_deadlock(fake_provider):
    fake_provider.script = ["hosted"]
    assert run_script("""
agent = Agent("hosted")
def run_blocking():
    while not released.is_set(): agent.run("go")
def run_async():
    while not released.is_set(): asyncio.run(agent.arun("go"))
def run_in_child():
    signal.alarm(60)
    assert agent.run("go").output == "hosted"
threads = [threading.Thread(target=target) for target in (run_blocking, run_async)]
for thread in threads: thread.start()
children = [multiprocessing.get_context("fork").Process(target=run_in_child) for _ in range(8)]
for child in children: time.sleep(0.03); child.start()  # the first ones meet lazy imports
released.set()
for each in threads + children: each.join()
print(*{child.exitcode for child in children})
""") == ["0"]  # fmt: skip


def test_an_async_tool_can_fork_a_child_that_runs_an_agent():
    assert run_script("""
async def delegate() -> int:
    (child := multiprocessing.get_context("fork").Process(target=agent.run, args=["go"])).start()
    await asyncio.to_thread(child.join)
    print(child.exitcode)
Agent("parent", ScriptedModel(ToolCall("delegate"), "done"), [delegate]).run("go")
""") == ["0"]  # fmt: skip


def test_a_surviving_child_does_not_keep_its_parents_run_locked(journal):
    parent = start_process(sys.executable, "-c", PRELUDE + """
Runtime().start(blocked_agent, "go", id="orphan"); entered.wait()
print(start_child(lambda: time.sleep(60)), flush=True); time.sleep(60)
""")  # fmt: skip
    child_id = int(parent.stdout.readline())
    try:
        with Runtime(journal) as runtime:
            assert runtime.get("orphan").status == "running"
            parent.kill()
            wait_until(lambda: runtime.get("orphan").status == "interrupted", 15)
    finally:
        os.kill(child_id, signal.SIGKILL)
        kill_process(parent)


@pytest.mark.parametrize(
    "task",
    [
        "(loop := asyncio.new_event_loop()).run_until_complete(agent.arun('go')); loop.close()",
        "(loop := asyncio.new_event_loop()).run_until_complete(agent.arun('go'))",
        "asyncio.run(shared_runtime.run(agent, 'go'))",
    ],
    ids=["closed", "abandoned", "shared runtime"],
)
def test_an_event_loop_for_each_task_leaks_nothing(fake_provider, task):
    fake_provider.script = ["hosted"]
    descriptors, threads = map(int, run_script(f"""
if "close" not in {task!r}: warnings.simplefilter("ignore", ResourceWarning)
agent, shared_runtime, counts = Agent("hosted"), AsyncRuntime(), []
for task_count in (6, 12):
    for _ in range(task_count): {task}
    gc.collect()
    counts.append((len(os.listdir("/proc/self/fd")), threading.active_count()))
print(*(after - before for before, after in zip(*counts)), flush=True)
os._exit(0)
"""))  # fmt: skip
    assert descriptors < 6 and threads < 6


def test_closing_a_loop_interrupts_its_runs_and_keeps_their_handles_usable():
    assert run_script("""
async def start():
    run = await runtime.start(blocked_agent, "go")
    await asyncio.to_thread(entered.wait)
    return run
async def close_and_read():
    loop.close()
    print(await run.status)
    await run.send("continue")
    print((await run.result()).output)
loop, runtime = asyncio.new_event_loop(), AsyncRuntime()
run = loop.run_until_complete(start())
asyncio.run(close_and_read())
""") == ["interrupted", "done"]  # fmt: skip
