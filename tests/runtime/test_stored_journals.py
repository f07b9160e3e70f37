"""A journal of each format must open without loss in every later version. Never edit the files."""

import asyncio
import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

from outlast import Runtime, check_answer, tool
from outlast.journal.postgres import schema as postgres_schema
from outlast.journal.sqlite.schema import MIGRATIONS
from tests.support.agents import BlockingTool, add, create_scripted_agent, create_tool_call

JOURNALS = Path(__file__).with_name("journals")
blocker = BlockingTool()


def create_agent():
    child = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "Added.", name="child", tools=[tool(add, approval=True)]
    )
    script = (
        create_tool_call("child", prompt="add"),
        "One.",
        "Two.",
        create_tool_call("hold"),
        "Three.",
    )
    checks = [check_answer(lambda answer: True)]
    return create_scripted_agent(*script, tools=[child.as_tool(), blocker.tool], guardrails=checks)


def extract_journal(format_version):
    path = Path("stored.db")
    path.write_bytes(gzip.decompress((JOURNALS / f"format-{format_version}.db.gz").read_bytes()))
    return path


@pytest.fixture(params=range(1, len(MIGRATIONS) + 1))
def stored_runtime(request):
    with Runtime(extract_journal(request.param)) as runtime:
        yield runtime


async def copy_to_format_1_postgres(path, url):
    """Create format 1's tables at `url`, and copy the rows of the SQLite journal at `path`."""
    with closing(sqlite3.connect(path)) as source:
        source.row_factory = sqlite3.Row
        runs = [dict(row) for row in source.execute("SELECT * FROM runs ORDER BY number")]
        events = source.execute("SELECT key >> 32, key & 0xFFFFFFFF, body FROM events").fetchall()
    target = await asyncpg.connect(url)
    try:
        await target.execute(postgres_schema.MIGRATIONS[0])
        await target.execute("UPDATE outlast_journal SET version = 1")
        for run in runs:
            source_number = run.pop("number")
            rows = [(seq, body.decode()) for number, seq, body in events if number == source_number]
            run["seq"] = len(rows)
            placeholders = ", ".join(f"${index}" for index in range(1, len(run) + 1))
            insert = f"INSERT INTO runs ({', '.join(run)}) VALUES ({placeholders}) RETURNING number"
            run_number = await target.fetchval(insert, *run.values())
            await target.executemany(f"INSERT INTO events VALUES ({run_number}, $1, $2)", rows)
    finally:
        await target.close()


def assert_unfinished_runs_resume(runtime):
    waiting = runtime.resume(create_agent(), "waiting")
    waiting.approve(waiting.result().pending[0].call_id)
    assert waiting.result().output == "One."
    assert runtime.resume(create_agent(), "interrupted").result().output == "Three."
    assert blocker.calls == 0


def test_every_run_and_every_kind_of_event_can_be_read(stored_runtime):
    results = {info.id: stored_runtime.get(info.id).result() for info in stored_runtime.list()}
    assert {id: (result.status, result.output) for id, result in results.items()} == {
        "waiting": ("waiting", None),
        "completed": ("completed", "Two."),
        "fork": ("completed", "One."),
        "denied": ("completed", "One."),
        "cancelled": ("cancelled", None),
        "long": ("completed", "done"),
        "handed": ("completed", "done"),
        "interrupted": ("interrupted", None),
    }
    runs = [*results, *(child.id for id in results for child in stored_runtime.list(parent=id))]
    event_types = {type(event) for id in runs for event in stored_runtime.get(id).history()}
    assert len(event_types) >= 24  # the number of event types in format 1


def test_unfinished_runs_resume(stored_runtime):
    assert_unfinished_runs_resume(stored_runtime)


def test_a_format_1_postgres_journal_opens_without_loss_and_resumes(postgres, postgres_url):
    path = extract_journal(1)
    asyncio.run(copy_to_format_1_postgres(path, postgres_url))
    with Runtime(path) as expected, Runtime(postgres_url) as migrated:
        assert len(migrated.list()) == 8 and migrated.list() == expected.list()
        for info in expected.list():
            assert migrated.list(parent=info.id) == expected.list(parent=info.id)
            assert migrated.export(info.id) == expected.export(info.id)
        assert_unfinished_runs_resume(migrated)
    version = postgres.sql("SELECT version FROM outlast_journal", postgres_url)
    assert int(version) == len(postgres_schema.MIGRATIONS)
