"""The blocking and async APIs, called from threads, event loops, tools and forked processes."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast import Agent, Runtime
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.processes import run_process, run_python


def create_adding_agent():
    return create_scripted_agent(create_tool_call("add", a=1, b=2), "It is 3.", tools=[add])


def test_agent_run_is_durable_in_the_default_journal(home):
    result = create_adding_agent().run("go")
    with Runtime(home / "journal.db") as runtime:
        assert runtime.get(result.id).result() == result


def test_outlast_journal_names_the_default_journal(journal, second_runtime, monkeypatch):
    monkeypatch.setenv("OUTLAST_JOURNAL", journal)
    with Runtime() as runtime:
        id = runtime.run(create_adding_agent(), "go").id
    assert second_runtime.get(id).status == "completed"


async def test_blocking_calls_work_inside_a_running_loop():
    assert [create_adding_agent().run("go").output for _ in range(2)] == ["It is 3."] * 2


def test_blocking_calls_work_from_many_threads(runtime):
    agent = create_adding_agent()
    with ThreadPoolExecutor(8) as pool:
        results = [*pool.map(lambda _: runtime.run(agent, "go"), range(24))]
        results += pool.map(agent.run, ["go"] * 24)
    assert {result.output for result in results} == {"It is 3."}
    assert len({result.id for result in results}) == 48


def test_arun_works_on_successive_loops_and_runs_tools_on_the_callers_loop(fake_provider):
    loops = []

    async def record_loop() -> None:
        loops.append(asyncio.get_running_loop())

    async def main():
        assert (await Agent("agent", tools=[record_loop]).arun("go")).output == "done"
        return asyncio.get_running_loop()

    fake_provider.script = [create_tool_call("record_loop"), "done"]
    assert [asyncio.run(main()), asyncio.run(main())] == loops


async def test_the_async_runtime_has_the_same_names(async_runtime):
    run = await async_runtime.start(create_scripted_agent("one", "two"), "go", id="talk")
    assert [event.type async for event in run.events()][-1] == "run_finished"
    assert await run.status == run.status == "completed"
    await run.send("more")
    assert (await run.result()).output == "two"
    assert [info.id for info in await async_runtime.list()] == ["talk"]
    assert (await (await async_runtime.get("talk")).result()).output == "two"


async def test_many_concurrent_runs(async_runtime):
    agent = create_adding_agent()
    results = await asyncio.gather(*(async_runtime.run(agent, "go") for _ in range(100)))
    assert {result.output for result in results} == {"It is 3."}


async def test_one_id_started_concurrently_runs_once(async_runtime):
    agent = create_adding_agent()
    results = await asyncio.gather(*(async_runtime.run(agent, "go", id="same") for _ in range(10)))
    assert {result.output for result in results} == {"It is 3."}
    assert len(agent.model.requests) == 2


async def test_cancelling_the_caller_interrupts_the_run(async_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    task = asyncio.create_task(async_runtime.run(agent, "go", id="cut"))
    await asyncio.to_thread(gate.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    gate.opened.set()
    assert await (await async_runtime.get("cut")).status == "interrupted"


def test_on_event_print_shows_readable_steps(capsys):
    create_adding_agent().run("1 + 2?", on_event=print)
    assert capsys.readouterr().out.splitlines() == [
        "agent started: 1 + 2?",
        "model: scripted; tools: add",
        "→ add(a=1, b=2)",
        "running add",
        "← add: 3",
        "It is 3.",
        "completed",
    ]


def test_on_event_gets_every_token_in_the_callers_thread(fake_provider):
    fake_provider.script = ["A reply that comes in several pieces."]
    events = []
    Agent("agent").run("go", on_event=lambda event: events.append((event, threading.get_ident())))
    deltas = [event.text for event, _ in events if event.type == "text_delta"]
    assert len(deltas) > 1 and "".join(deltas) == fake_provider.script[0]
    assert {thread for _, thread in events} == {threading.get_ident()}


async def test_on_event_may_be_async():
    events = []

    async def record_event(event):
        events.append(event.type)

    await create_adding_agent().arun("go", on_event=record_event)
    create_adding_agent().run("go", on_event=record_event)
    assert events.count("run_finished") == 2
    assert events[0] == "run_started" and events[-1] == "run_finished"


def test_a_sync_tool_may_call_run_and_an_async_tool_gets_an_arun_hint():
    def run_nested() -> str:
        return create_adding_agent().run("go").output

    async def run_nested_from_async() -> str:
        return create_adding_agent().run("go").output

    agent = create_scripted_agent(
        [create_tool_call("run_nested"), create_tool_call("run_nested_from_async")],
        "done",
        tools=[run_nested, run_nested_from_async],
    )
    agent.run("go")
    nested_result, error_result = list_call_results(get_last_request(agent))
    assert nested_result.text == "It is 3." and "await agent.arun" in error_result.text


def test_the_library_prints_nothing_and_exits_cleanly(fake_provider):
    fake_provider.script = [create_tool_call("hang"), "done"]
    script = """
import asyncio, time
from outlast import Agent, tool
agent = Agent("agent", tools=[tool(lambda: time.sleep(600), name="hang", timeout=0.01)])
assert agent.run("go").output == asyncio.run(agent.arun("go")).output == "done"
"""
    process = run_python("-W", "error", "-c", script)
    assert (process.stdout, process.stderr) == ("", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_process_can_run_agents(fake_provider):
    fake_provider.script = ["done"]
    script = """
import multiprocessing
from outlast import Agent
def work(_=None): return Agent("agent").run("go").output
work()
with multiprocessing.get_context("fork").Pool(2) as pool: print(*pool.map(work, range(4)), work())
"""
    assert run_python("-c", script).stdout.split() == ["done"] * 5


@pytest.mark.parametrize(
    "arguments",
    [["-c", "from outlast import *; Agent('a', 'openai/x', [len])"], ["-m", "outlast", "--help"]],
)
def test_starting_loads_no_heavy_library(arguments):
    imports = run_process(sys.executable, "-X", "importtime", *arguments).stderr
    loaded_modules = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    heavy_modules = (
        "aiohttp fastapi uvicorn playwright xllamacpp numpy pydantic genai_prices temporalio"
    )
    assert "msgspec" in loaded_modules or "cyclopts" in loaded_modules
    assert not loaded_modules & set(heavy_modules.split())


async def test_cancelling_one_caller_does_not_interrupt_another(async_runtime):
    gate = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    cancelled_task = asyncio.create_task(async_runtime.run(agent, "go", id="same"))
    await asyncio.to_thread(gate.wait)
    attached_run = await async_runtime.start(agent, "go", id="same")
    cancelled_task.cancel()
    await asyncio.wait([cancelled_task])
    gate.opened.set()
    assert (await attached_run.result()).output == "done"
