"""The cost of a step, counted in operations."""

import gc
import weakref

from outlast import AsyncRuntime, workflow
from outlast.journal.sqlite import wal
from outlast.journal.sqlite.journal import SQLiteJournal


async def increment(value: int) -> int:
    return value + 1


@workflow
async def count(context, step_count: int) -> int:
    value = 0
    for _ in range(step_count):
        value = await context.run_step(increment, value)
    return value


async def test_a_sequential_step_takes_two_writes_and_one_flush(tmp_path, monkeypatch):
    operations, append, sync_file = [], SQLiteJournal.append, wal.sync_file
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        monkeypatch.setattr(
            SQLiteJournal, "append", lambda *args: operations.append("write") or append(*args)
        )
        monkeypatch.setattr(
            wal, "sync_file", lambda *args: operations.append("flush") or sync_file(*args)
        )
        assert (await runtime.run(count, 5)).output == 5
        assert operations == ["write", *["write", "flush", "write"] * 5, "write", "flush"]


async def test_a_finished_run_is_freed_without_a_garbage_collection(tmp_path):
    schedulers = weakref.WeakSet()

    @workflow
    async def record_scheduler(context) -> int:
        schedulers.add(context._replay.scheduler)
        return await context.run_step(increment, len(schedulers))

    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        gc.disable()
        try:
            assert (await runtime.run(record_scheduler)).output == 2
            assert not schedulers
        finally:
            gc.enable()
