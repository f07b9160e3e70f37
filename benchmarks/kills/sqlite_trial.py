"""Trials on SQLite: one run, whose process is killed and started again until it completes."""

import asyncio
import random
import signal
import sqlite3
from functools import partial
from pathlib import Path

from outlast import AsyncRuntime
from outlast.journal.sqlite import connection, wal

from . import checks, effects
from .caller import WAIT_METHODS, WaitMethod, complete_run
from .checks import ViolationKind
from .disk import Disk
from .processes import KillPoint, Process, reap_orphans
from .scenarios.base import Scenario
from .snapshots import (
    JOURNAL_FILE_NAMES,
    JOURNAL_NAME,
    Snapshot,
    read_journal_files,
    read_sqlite_snapshot,
)
from .tracing import TraceReplay, trace_process
from .trial import Trial

RUN_ID = "run"
_MAX_WRITES_PER_VICTIM = 10
_MAX_VICTIM_COUNT = 200
_WAL_SIZE_LIMIT_BYTES = 600_000
"""Replaces the default of 16 MB, which no scenario reaches, so that kills also hit checkpoints."""
_LOSS_PROBABILITIES = (1, 1, 0.5, 0.1, 0.01)


class KillTrial(Trial):
    def __init__(self, directory: Path, scenario: Scenario, generator: random.Random) -> None:
        super().__init__(directory, {RUN_ID: scenario})
        self._generator = generator
        self._journal_directory = directory / "home"

    def execute(self) -> None:
        for _ in range(_MAX_VICTIM_COUNT):
            kill_point = KillPoint.draw(self._generator, _MAX_WRITES_PER_VICTIM)
            is_killed = self.execute_victim(kill_point, self._generator.choice(WAIT_METHODS))
            self.add_stray_processes(reap_orphans())
            if not is_killed or self.violations:
                return
        self.add_violation(ViolationKind.UNFINISHED, f"{_MAX_VICTIM_COUNT} victims were killed.")

    def execute_victim(self, kill_point: KillPoint | None, wait_method: WaitMethod) -> bool:
        """Continue the run in a new process, and check the outcome. Return True if it is killed."""
        previous = self.snapshot
        process = Process(partial(self.run_application, wait_method), self.directory, kill_point)
        try:
            exit_code, retained = self._wait_for_victim(process)
            all_effects = self.verify_progress(retained)
        except sqlite3.DatabaseError as error:
            self.add_violation(ViolationKind.CORRUPT, str(error))
            return False
        if exit_code != -signal.SIGKILL:
            self.verify_completion(exit_code)
            return False
        has_worked = self.snapshot != previous or any(
            effect.pid == process.pid and effect.is_work for effect in all_effects
        )
        is_unfinished = self.snapshot.statuses.get(RUN_ID) != "completed"
        self.count_kill([RUN_ID] if has_worked and is_unfinished else [])
        return True

    def run_application(self, wait_method: WaitMethod) -> None:
        async def run() -> None:
            async with AsyncRuntime(self._journal_directory / JOURNAL_NAME, "") as runtime:
                await complete_run(runtime, self.scenarios[RUN_ID], RUN_ID, wait_method)

        wal.WAL_SIZE_LIMIT_BYTES = connection.WAL_SIZE_LIMIT_BYTES = _WAL_SIZE_LIMIT_BYTES
        asyncio.run(run())

    def read_snapshot(self) -> Snapshot:
        return read_sqlite_snapshot(read_journal_files(self._journal_directory))

    def _wait_for_victim(self, process: Process) -> tuple[int, Snapshot]:
        """Start `process`. Return its exit code, and the events that the journal must retain."""
        return process.start().wait(), self.snapshot


class PowerLossTrial(KillTrial):
    """Each kill is followed by a power loss, except with `plain_kill_probability`.

    A plain kill leaves unflushed data, on which the next process must not act before it flushes.
    """

    plain_kill_probability = 0.25

    def __init__(self, directory: Path, scenario: Scenario, generator: random.Random) -> None:
        super().__init__(directory, scenario, generator)
        self._disk = Disk()
        self._is_power_lost = False

    def count_kill(self, interrupted_run_ids: list[str]) -> None:
        super().count_kill(interrupted_run_ids)
        self.counts["power losses"] += bool(interrupted_run_ids) and self._is_power_lost

    def _wait_for_victim(self, process: Process) -> tuple[int, Snapshot]:
        directory, trace_path = self._journal_directory, self.directory / "trace"
        paths = [directory / name for name in JOURNAL_FILE_NAMES]
        effects_path = self.directory / effects.FILE_NAME
        with trace_process(process.pid, [*paths, directory, effects_path], trace_path):
            exit_code = process.start().wait()
        self._replay_trace(trace_path.read_text())
        retained = self.snapshot
        self._is_power_lost = self._generator.random() >= self.plain_kill_probability
        if self._is_power_lost:
            retained = read_sqlite_snapshot(self._disk.get_flushed_files())
            loss_probability = self._generator.choice(_LOSS_PROBABILITIES)
            dropped_count = self._disk.lose_power(self._generator, loss_probability)
            self.counts["sectors dropped"] += dropped_count
        for path in paths:
            path.unlink(missing_ok=True)
        for name, content in self._disk.get_cached_files().items():
            (directory / name).write_bytes(content)
        return exit_code, retained

    def _replay_trace(self, trace: str) -> None:
        """Check each effect against what a power loss at its instant would leave, at worst."""
        replay = TraceReplay(self._disk, self._journal_directory)
        flushed, flush_count = Snapshot(), -1
        for effect in replay.replay(trace):
            if effect.kind == "request":
                continue
            if flush_count != replay.flush_count:
                flushed = read_sqlite_snapshot(self._disk.get_flushed_files())
                flush_count = replay.flush_count
            kind = ViolationKind.UNFLUSHED
            self.violations += checks.check_effects_recorded([effect], flushed, kind)
            self.counts["effects checked on the flushed image"] += 1
        real_files = read_journal_files(self._journal_directory)
        if replay.is_exact and self._disk.get_cached_files() != real_files:
            raise RuntimeError(f"The trace in {self.directory} misses a change to the journal.")
