"""The words that searches store in the journal, and the runs whose events they still read."""

import asyncio
import errno
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

from outlast import Agent, AsyncRuntime, Runtime
from outlast.journal import run_words
from outlast.journal.sqlite import connection
from outlast.server.run_list import PageQuery, RunList
from outlast.testing import ScriptedModel
from tests.runtime.test_stored_journals import extract_journal
from tests.server.support import authenticate_by_header, log_in

agent = Agent("a", ScriptedModel(lambda request: "Fine"))


@pytest.fixture
def read_ids(monkeypatch):
    """The runs whose events were read for a search."""
    run_ids = []

    async def record_ids(journal, ids, read=run_words.read_chat_texts):
        run_ids.extend(ids)
        return await read(journal, ids)

    monkeypatch.setattr(run_words, "read_chat_texts", record_ids)
    return run_ids


@asynccontextmanager
async def open_run_list(runtime):
    """Start as a server does."""
    run_list = RunList(runtime, await runtime.get_journal())
    with closing(run_list.index):
        await run_list.synchronize()
        await run_list.index.preload_texts()
        yield run_list


async def search_after_restart(runtime, text):
    async with open_run_list(runtime) as run_list:
        return [run.id for run in (await run_list.get_page(PageQuery(text=text))).runs]


async def list_stored_ids(runtime):
    rows = await (await runtime.get_journal())._query("SELECT id FROM run_words ORDER BY id")
    return [run_id for (run_id,) in rows]


async def test_a_restart_reads_only_the_runs_that_changed(each_database, read_ids):
    async with AsyncRuntime() as runtime:
        for run_id in "abcd":
            await runtime.run(agent, f"Zebra\0 {run_id}{run_id}!", id=run_id)
        async with open_run_list(runtime):
            assert read_ids == await list_stored_ids(runtime) == []
        assert await search_after_restart(runtime, "zebra") == list("dcba")
        read_ids.clear()
        assert await search_after_restart(runtime, "bb!") == ["b"]
        assert read_ids == []

        await (await runtime.send(agent, "Giraffe", id="a")).result()
        await (await runtime.get("b")).rename("Giraffes")
        await runtime.delete("d")
        assert await list_stored_ids(runtime) == list("abc")
        await runtime.run(agent, "Another giraffe", id="d")
        assert await search_after_restart(runtime, "giraffe") == list("dba")
        assert await search_after_restart(runtime, "zebra") == list("cba")
        assert read_ids == list("dba")


async def test_a_message_to_a_queued_run_is_found(each_database):
    async with AsyncRuntime() as runtime:
        await runtime.run(agent, "Go", id="chat")
    async with AsyncRuntime() as runtime, open_run_list(runtime) as run_list:
        run = await runtime.get("chat")  # without its agent, so that it stays queued
        for text in ("zebra", "giraffe"):
            await run.send(text)
            assert (await run_list.get_page(PageQuery(text=text))).total == 1
            assert await search_after_restart(runtime, text) == ["chat"]


async def test_a_deleted_run_leaves_no_words_in_the_files():
    def count_occurrences():
        return sum(
            path.read_bytes().count(b"zebra") for path in Path().glob("j.db*") if path.is_file()
        )

    async with AsyncRuntime("j.db") as runtime:
        long_prompt = " ".join(f"ZEBRA{number}" for number in range(3000))
        for run_id, prompt in {"short": "ZEBRA", "long": long_prompt, "other": "Giraffe"}.items():
            await runtime.run(agent, prompt, id=run_id)
        assert await search_after_restart(runtime, "zebra") == ["long", "short"]
    assert count_occurrences() > 2900
    async with AsyncRuntime("j.db") as runtime:
        for run_id in ("short", "long"):
            await runtime.delete(run_id)
    assert count_occurrences() == 0


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_a_read_only_journal_is_searched(format_version, monkeypatch):
    def refuse_writing(path, journal):
        raise PermissionError(errno.EROFS, "the disk is read-only")

    async def search_journal():
        async with AsyncRuntime(path) as runtime:
            return await search_after_restart(runtime, "two.")

    path = extract_journal(format_version)
    content = path.read_bytes()
    monkeypatch.setattr(connection, "open_database", refuse_writing)
    assert "completed" in asyncio.run(search_journal())
    assert path.read_bytes() == content


def test_imported_history_is_searched_only_for_callers_who_can_read_it(serve):
    history = [
        {"role": "system", "content": "Instructions"},
        {"role": "user", "content": "Zebra"},
        {"role": "assistant", "content": "Giraffe"},
    ]
    with Runtime() as runtime:
        runtime.run(agent, "Hello", history=history, metadata={"user": "ann"})
    operator = serve(agent, authenticate=authenticate_by_header)
    with log_in(operator, user="ann") as user:
        for client, expected_totals in [(operator, [1, 1, 0]), (user, [1, 0, 0])]:
            texts = "hello fine", "zebra giraffe hello", "instructions"
            totals = [client.request_json("runs", q=text)["total"] for text in texts]
            assert totals == expected_totals
