"""The results of parallel calls, which share a write while the journal is busy."""

import asyncio

import pytest

from outlast import AsyncRuntime
from outlast.core.errors import JournalError
from tests.support.agents import create_scripted_agent, create_tool_call, list_call_results

CALL_COUNT = 40


async def echo(index: int) -> int:
    return index


def join_results(request):
    return " ".join(result.text for result in list_call_results(request))


def create_agent():
    calls = [create_tool_call("echo", index=index) for index in range(CALL_COUNT)]
    return create_scripted_agent(calls, join_results, tools=[echo])


async def test_parallel_results_share_writes_on_postgres(postgres_url, monkeypatch):
    async with AsyncRuntime(postgres_url) as runtime:
        journal = await runtime.get_journal()
        append, result_counts = journal.append, []

        async def count_results(before, after, seq, bodies):
            result_counts.append(sum(b'"tool_finished"' in body for body in bodies))
            return await append(before, after, seq, bodies)

        monkeypatch.setattr(journal, "append", count_results)
        result = await runtime.run(create_agent(), "Go")
    assert result.output == " ".join(map(str, range(CALL_COUNT)))
    assert [count for count in result_counts if count] == [1, CALL_COUNT - 1]


async def test_a_failed_write_repeats_no_result(monkeypatch):
    async with AsyncRuntime() as runtime:
        journal = await runtime.get_journal()
        append = journal.append

        async def lose_acknowledgement(before, after, seq, bodies):
            await asyncio.sleep(0)
            is_stored = await append(before, after, seq, bodies)
            if sum(b'"tool_finished"' in body for body in bodies) > 1:
                raise JournalError("The connection was lost.")
            return is_stored

        monkeypatch.setattr(journal, "append", lose_acknowledgement)
        with pytest.raises(JournalError, match="connection was lost"):
            await runtime.run(create_agent(), "Go", id="r")
        events = await (await runtime.get("r")).history()
    outputs = [event.output for event in events if event.type == "tool_finished"]
    assert outputs == list(map(str, range(CALL_COUNT)))
