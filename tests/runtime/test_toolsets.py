import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from outlast import Kit, RunError, Runtime, Toolset, UsageError
from outlast.runtime import engine
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    summarize_turns,
)


class RecordingToolset(Toolset):
    def __init__(self):
        self.lifecycle = []

    @asynccontextmanager
    async def run_server(self):
        self.lifecycle.append("server up")
        yield
        self.lifecycle.append("server down")

    @asynccontextmanager
    async def open(self, scope):
        await scope.keep("server", self.run_server)
        await scope.note("opened", scope.notes.get("opened", 0) + 1)
        self.lifecycle.append(f"open {scope.notes['opened']}")
        yield Kit([add], "You can add.")
        self.lifecycle.append("close")


def test_a_toolset_opens_each_turn_and_its_resources_close_with_the_runtime(journal):
    toolset = RecordingToolset()
    agent = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", "4", tools=[toolset], instructions="Be kind."
    )
    with Runtime(journal) as runtime:
        run = runtime.start(agent, "go")
        run.result()
        run.add_system_message("The files were put back.")
        assert run.result().output == "3"
        run.send("more")
        run.result()
    assert toolset.lifecycle == ["server up", "open 1", "close", "open 2", "close", "server down"]
    assert get_last_request(agent).instructions == "Be kind.\n\nYou can add."
    assert summarize_turns(get_last_request(agent))[-2:] == ["The files were put back.", "more"]


def test_the_resources_of_the_oldest_runs_are_evicted(runtime, monkeypatch):
    monkeypatch.setattr(engine, "MAX_OPEN_CONVERSATIONS", 2)
    toolsets = [RecordingToolset() for _ in range(3)]
    for toolset in toolsets:
        runtime.run(create_scripted_agent("done", tools=[toolset]), "go")
    assert ["server down" in toolset.lifecycle for toolset in toolsets] == [True, False, False]


def test_a_toolset_open_error_or_name_collision_fails_the_run(runtime):
    class FailingToolset(Toolset):
        def open(self, scope):
            raise UsageError("The directory is missing.")

    with pytest.raises(RunError, match="The directory is missing"):
        runtime.run(create_scripted_agent("done", tools=[FailingToolset()]), "go")
    with pytest.raises(RunError, match="two tools named 'add'"):
        runtime.run(create_scripted_agent("done", tools=[RecordingToolset(), add]), "go")


def test_a_run_can_be_cancelled_while_a_toolset_opens(runtime, second_runtime):
    opening = threading.Event()

    class SlowToolset(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            opening.set()
            await asyncio.sleep(600)
            yield Kit([])

    run = runtime.start(create_scripted_agent("done", tools=[SlowToolset()]), "go")
    assert opening.wait(30)
    second_runtime.get(run.id).cancel()
    assert run.result().status == "cancelled"
