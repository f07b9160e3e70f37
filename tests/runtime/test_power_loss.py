"""Simulated power loss, with the kill campaign's model of a disk."""

import os
import random

import pytest

from benchmarks.kills.checks import ViolationKind
from benchmarks.kills.disk import SECTOR_BYTES, Inode, Write
from benchmarks.kills.processes import KillPoint
from benchmarks.kills.scenarios import SCENARIOS
from benchmarks.kills.sqlite_trial import PowerLossTrial
from outlast import AsyncRuntime
from outlast.journal.memories import MemoryFilter, insert_memory
from outlast.journal.sqlite import wal
from tests.support.agents import create_scripted_agent
from tests.support.environment import require_executable

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def create_trial(directory, scenario_name):
    require_executable("strace")
    trial = PowerLossTrial(directory.resolve(), SCENARIOS[scenario_name], random.Random(1))
    trial.plain_kill_probability = 0
    return trial


@pytest.mark.parametrize("scenario_name", ["signals", "memory"])
def test_a_run_completes_after_power_losses_with_nothing_lost_or_repeated(tmp_path, scenario_name):
    trial = create_trial(tmp_path, scenario_name)
    assert trial.execute_victim(KillPoint(write_count=12), "events")
    assert trial.execute_victim(KillPoint(write_count=12), "result")
    assert not trial.execute_victim(None, "info")
    assert trial.violations == []
    assert (trial.counts["power losses"], trial.counts["runs"]) == (2, 1)


def test_the_simulation_detects_a_journal_that_does_not_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "sync_file", os.fstat)
    trial = create_trial(tmp_path, "signals")
    trial.execute_victim(KillPoint(write_count=12), "result")
    messages = [text for kind, text in trial.violations if kind == ViolationKind.UNFLUSHED]
    for effect_kind in ("status", "signal", "call"):
        assert any(f"kind='{effect_kind}'" in message for message in messages)


def test_a_flush_covers_only_the_writes_that_preceded_it_and_later_ones_can_tear():
    file = Inode(bytearray())
    file.apply_change(Write(0, b"first"))
    complete_flush = file.start_flush()
    file.apply_change(Write(5, b"x" * 20 * SECTOR_BYTES))
    complete_flush()
    assert file.flushed == b"first"
    assert 0 < file.lose_power(random.Random(1), 0.5) < 21
    assert file.cached.startswith(b"first") and set(file.cached[5:]) == {0, ord("x")}


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda runtime, run: run.info(), id="info"),
        pytest.param(lambda runtime, run: run.state(), id="state"),
        pytest.param(lambda runtime, run: runtime.list(), id="list"),
        pytest.param(lambda runtime, run: runtime.list_memories(), id="list_memories"),
        pytest.param(lambda runtime, run: runtime.export(run.id), id="export"),
    ],
)
async def test_a_reader_flushes_what_another_connection_has_not(read, monkeypatch):
    async with AsyncRuntime() as writer, AsyncRuntime() as reader:
        await writer.run(create_scripted_agent("Done."), "go", id="run")
        run = await reader.get("run")
        await (await reader.get_journal()).flush()
        await insert_memory(await writer.get_journal(), MemoryFilter("ana"), "Likes tea.", "run")
        flushes, sync_file = [], wal.sync_file
        monkeypatch.setattr(wal, "sync_file", lambda fd: flushes.append(fd) or sync_file(fd))
        await read(reader, run)
        assert len(flushes) == 1
        await read(reader, run)
        assert len(flushes) == 1
