"""Which batches of a run's event stream wait for a flush of the journal."""

import asyncio
from contextlib import aclosing

from outlast import AsyncRuntime
from outlast import events as e
from tests.support.agents import BlockingTool, create_scripted_agent, create_tool_call


async def test_a_batch_is_flushed_unless_it_has_only_deltas(tmp_path, monkeypatch):
    blocking_tool = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "Done.", tools=[blocking_tool.tool])
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        run = await runtime.start(agent, "Go")
        await asyncio.to_thread(blocking_tool.wait)
        engine = await runtime.engine()
        flush, flushes = engine.journal.flush, []
        monkeypatch.setattr(engine.journal, "flush", lambda: flushes.append(None) or flush())
        log = engine.get_log(run.id)
        child_result = e.ChildEvent("call", "child", e.ToolFinished("call", "add", "3"))
        try:
            async with aclosing(run.batches()) as batches:
                assert (await anext(batches))[-1].type == "tool_started" and len(flushes) == 1
                log.emit(e.TextDelta("Hi"))
                assert (await anext(batches))[0].text == "Hi" and len(flushes) == 1
                log.emit(child_result)
                assert (await anext(batches))[0].type == "child_event" and len(flushes) == 2
        finally:
            blocking_tool.opened.set()
