"""The SQLite journal's file: permissions, size, durability and failure modes."""

import asyncio
import errno
import re
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from outlast import AsyncRuntime, JournalError, Runtime, UsageError, tool
from outlast.journal.sqlite import connection, journal, schema, wal
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.environment import require_executable
from tests.support.processes import run_cli, run_process, run_python, start_process

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
AGENT_SCRIPT = """
import sys
from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
def mark(size: int) -> str:
    open("tool-runs", "w").close()
    return "x" * size
script = [ToolCall("mark", {"size": int(sys.argv[2])})] * int(sys.argv[1])
agent = Agent("agent", ScriptedModel(*script, "done"), [mark])
"""


@pytest.fixture
def path(home):
    return home / "journal.db"


def execute_sql(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


def create_journal(path):
    with Runtime(path) as runtime:
        runtime.run(
            create_scripted_agent(create_tool_call("add", a=1, b=2), "3", tools=[add]),
            "go",
            id="kept",
        )


@requires_posix
def test_only_the_owner_can_read_the_files(tmp_path):
    directory = tmp_path / "new"
    with Runtime(directory / "runs.db") as runtime:
        runtime.run(create_scripted_agent("done"), "go")
        modes = {
            file.name: file.stat().st_mode & 0o777 for file in [directory, *directory.iterdir()]
        }
    assert modes.pop("new") == 0o700
    assert len(modes) == 5 and set(modes.values()) == {0o600}


def test_the_file_grows_linearly_with_its_content(tmp_path):
    sizes = []
    for steps in (100, 400):
        tools = [tool(lambda: "x" * 2000, name="fill")]
        with Runtime(tmp_path / f"{steps}.db") as runtime:
            calls = [create_tool_call("fill")] * steps
            runtime.run(
                create_scripted_agent(*calls, "done", tools=tools, max_steps=999, window=10**7),
                "go",
            )
        sizes.append((tmp_path / f"{steps}.db").stat().st_size)
    assert sizes[1] < 4.1 * sizes[0] and sizes[1] < 400 * 4400


@pytest.mark.exhaustive
def test_sixteen_processes_create_and_share_the_file(path):
    code = AGENT_SCRIPT + "for _ in range(5): assert agent.run('go').output == 'done'"
    processes = [start_process(sys.executable, "-c", code, 20, 3000) for _ in range(16)]
    assert [process.communicate() for process in processes] == [("", "")] * 16
    with Runtime(path) as runtime:
        assert [len(runtime.get(info.id).history()) for info in runtime.list()] == [64] * 80
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_events_are_flushed_before_a_tool_runs_and_before_the_result_returns():
    code = AGENT_SCRIPT + "agent.run('go'); open('caller-sees', 'w').close()"
    trace = [require_executable("strace"), "-f", "-y", "-s", "4096", "-o", "trace"]
    trace += ["-e", "trace=pwrite64,fdatasync,fsync,openat"]
    assert run_process(*trace, sys.executable, "-c", code, 3, 1).returncode == 0

    flushed, tool_runs, written = False, 0, ""
    for line in Path("trace").read_text().splitlines():
        if re.search(r"pwrite64\(\d+<.*-wal>", line):
            flushed, written = False, written + line
        elif re.search(r"sync\(\d+<.*-wal>\) += 0|sync resumed", line):
            flushed = True
        elif '"tool-runs"' in line:
            tool_runs += 1
            assert flushed and "tool_started" in written
            written = ""
        elif '"caller-sees"' in line:
            assert flushed and "run_finished" in written and tool_runs == 3
            return
    pytest.fail("the caller never saw the result")


async def test_runs_share_a_flush_and_a_slow_flush_does_not_block_other_runs(path, monkeypatch):
    flushes, disk_ready = [], threading.Event()
    sync_file = wal.sync_file
    monkeypatch.setattr(
        wal, "sync_file", lambda fd: flushes.append(disk_ready.wait(30)) or sync_file(fd)
    )
    flushing_agent = create_scripted_agent(create_tool_call("add", a=1, b=2), "3", tools=[add])
    retrying_agent = create_scripted_agent(
        *[create_tool_call("add", a=1, b=2)] * 5, "3", tools=[tool(add, on_crash="retry")]
    )
    async with AsyncRuntime(path) as runtime:
        runs = [runtime.run(agent, "go") for agent in [flushing_agent] * 50 + [retrying_agent]]
        results = asyncio.gather(*runs)
        async with asyncio.timeout(30):
            while len(retrying_agent.model.requests) < 6 or len(flushing_agent.model.requests) < 50:
                await asyncio.sleep(0.01)
        assert len(flushing_agent.model.requests) == 50 and not flushes
        disk_ready.set()
        await results
    assert len(flushes) <= 25


def test_a_failed_flush_prevents_the_tool_call(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    blocker = BlockingTool()
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[blocker.tool])
    with Runtime(path) as runtime:
        with monkeypatch.context() as patch, pytest.raises(JournalError, match="full or failing"):
            patch.setattr(wal, "sync_file", fail)
            runtime.run(agent, "go", id="cut")
        assert runtime.run(agent, "go", id="cut").output == "done"
    assert not blocker.calls


def test_the_wal_stays_bounded_with_many_short_lived_writers(path, monkeypatch):
    for module in (wal, connection):
        monkeypatch.setattr(module, "WAL_SIZE_LIMIT_BYTES", 500_000)
    agent = create_scripted_agent(
        create_tool_call("big"), "done", tools=[tool(lambda: "x" * 100_000, name="big")]
    )
    with Runtime(path) as idle_server:
        for _ in range(20):
            with Runtime(path) as runtime:
                runtime.run(agent, "go")
        assert Path(f"{path}-wal").stat().st_size < 1_000_000
        assert len(idle_server.list(status="completed")) == 20


async def test_only_one_run_retries_a_busy_database(path, monkeypatch):
    busy_errors, is_busy = [], connection.is_busy
    monkeypatch.setattr(connection, "is_busy", lambda e: busy_errors.append(e) or is_busy(e))
    async with AsyncRuntime(path) as runtime:
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            results = asyncio.gather(
                *(runtime.run(create_scripted_agent("done"), "go") for _ in range(100))
            )
            for _ in range(50):
                await asyncio.sleep(0)
            assert 0 < len(busy_errors) < 50
        assert {result.output for result in await results} == {"done"}


def test_migrations_run_in_order_and_keep_every_run(path, monkeypatch):
    create_journal(path)
    new_migrations = [["CREATE TABLE first (a)"], ["ALTER TABLE first ADD COLUMN b"]]
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, *new_migrations])
    with Runtime(path) as runtime:
        assert runtime.get("kept").result().output == "3"
    version = execute_sql(path, "SELECT a, b FROM first", "PRAGMA user_version")
    assert version == [(len(schema.MIGRATIONS),)]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    create_journal(path)
    with monkeypatch.context() as patch, pytest.raises(JournalError):
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["DROP TABLE runs", "?"]])
        create_journal(path)
    with Runtime(path) as runtime:
        assert runtime.get("kept").result().output == "3"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda path: execute_sql(path, "PRAGMA user_version=99"),
            "newer version.*Upgrade Outlast",
        ),
        (lambda path: execute_sql(path, "PRAGMA application_id=7"), "another program's database"),
        (lambda path: path.write_bytes(b"not a database" * 99), "damaged.*backup"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged.*backup"),
        (
            lambda path: execute_sql(path, "UPDATE events SET body = x'7b'"),
            "damaged.*event 1 of run kept",
        ),
        (
            lambda path: execute_sql(path, "DELETE FROM events WHERE key % 8 = 3"),
            "damaged.*lacks event 3",
        ),
        (lambda path: execute_sql(path, "DELETE FROM events WHERE key % 8 > 5"), "damaged.*lacks"),
    ],
)
def test_an_unreadable_journal_is_reported_and_not_modified(path, corrupt, message):
    create_journal(path)
    corrupt(path)
    before = path.read_bytes()
    assert re.search(message, run_cli("show", "kept", code=1).stderr)
    assert path.read_bytes() == before


def test_a_locked_journal_is_retried_until_the_timeout(path, monkeypatch):
    create_journal(path)
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as db:
        db.execute("BEGIN IMMEDIATE")
        with Runtime(path) as runtime:
            assert runtime.get("kept").result().output == "3"
            with monkeypatch.context() as patch, pytest.raises(JournalError, match="is locked by"):
                patch.setattr(journal, "LOCK_TIMEOUT_SECONDS", 0.1)
                runtime.run(create_scripted_agent("done"), "go", id="late")
            threading.Timer(0.2, db.rollback).start()
            assert runtime.run(create_scripted_agent("done"), "go", id="late").output == "done"


@requires_posix
def test_a_full_disk_is_reported_and_the_run_resumes_later(path):
    code = AGENT_SCRIPT + "print(agent.run('go', id='big').output)"
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))\n"
    result = run_process(sys.executable, "-c", limit + code, 50, 30_000)
    assert re.search("JournalError: .* the disk is full.*Free some space", result.stderr)
    with Runtime(path) as runtime:
        history = runtime.get("big").history()
        assert len(history) > 10 and runtime.get("big").status == "interrupted"
        assert run_python("-c", code.replace('"done")', '"done", window=10**7)'), 50, 30_000).stdout
        assert runtime.get("big").history()[: len(history)] == history
        assert runtime.get("big").status == "completed"


def test_an_invalid_location_is_reported(tmp_path):
    with pytest.raises(JournalError, match=r"can't be used.*OUTLAST_JOURNAL"), Runtime(tmp_path):
        pass
    with pytest.raises(UsageError, match="'mysql' is not supported") as raised:
        Runtime("mysql://user:hunter2@localhost/db")
    assert "hunter2" not in str(raised.value)


def test_deleting_frees_the_space(path):
    big = create_scripted_agent(
        create_tool_call("big"), "done", tools=[tool(lambda: "x" * 5_000_000, name="big")]
    )
    with Runtime(path) as runtime:
        runtime.run(big, "go", id="big")
        runtime.delete("big")
        assert sum(file.stat().st_size for file in path.parent.glob("journal.db*")) < 400_000


requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks")


@requires_linux
def test_reading_its_files_as_a_backup_would_loses_neither_runs_nor_locks(path):
    def back_up() -> str:
        for file in path.parent.glob("journal.db*"):
            file.read_bytes()
        return run_cli("runs").stdout

    agent = create_scripted_agent(create_tool_call("back_up"), "done", tools=[back_up])
    agent.run("go", id="kept")
    assert "running" in list_call_results(get_last_request(agent))[0].text
    assert "completed" in run_cli("runs").stdout


@requires_linux
def test_a_forked_child_keeps_its_runs_when_its_parent_closes_the_journal(path):
    run_python("-c", """
import multiprocessing
from outlast import Agent, Runtime
from outlast.testing import ScriptedModel
agent, fork = Agent("agent", ScriptedModel("done")), multiprocessing.get_context("fork")
barrier = fork.Barrier(2, timeout=60)
def work():
    agent.run("go", id="before"); barrier.wait(); barrier.wait(); agent.run("go", id="after")
with Runtime() as runtime:
    (child := fork.Process(target=work)).start()
    barrier.wait()
barrier.wait(); child.join()
""")  # fmt: skip
    with Runtime(path) as runtime:
        assert [info.id for info in runtime.list(status="completed")] == ["after", "before"]


@requires_posix
def test_writing_to_a_removed_journal_raises(path, home):
    create_scripted_agent("one").run("go", id="same")
    with Runtime(path) as runtime:
        shutil.rmtree(home)
        with pytest.raises(JournalError, match="removed while in use"):
            runtime.run(create_scripted_agent("lost"), "go")
    assert create_scripted_agent("two").run("go", id="same").output == "two"
    assert "same" in run_cli("runs").stdout
