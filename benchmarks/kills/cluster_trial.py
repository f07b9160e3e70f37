"""Trials on the cluster: many runs at once, on workers that are killed and replaced."""

import asyncio
import random
import signal
from collections.abc import Sequence
from pathlib import Path

from outlast import AsyncRuntime
from outlast.journal import open_journal
from outlast.runtime.serving import Targets
from outlast.runtime.temporal.client import Cluster
from outlast.runtime.temporal.worker import Worker
from tests.support.services import Postgres, Temporal

from .caller import complete_run
from .checks import ViolationKind
from .effects import Effect
from .processes import TIMEOUT_SECONDS, KillPoint, Process, reap_orphans, wait_for_any
from .scenarios.base import Scenario
from .snapshots import Snapshot, read_postgres_snapshot
from .trial import Trial

_WORKER_COUNT = 2
_RUNS_PER_SCENARIO = 2
_MAX_WRITES_PER_VICTIM = 60


class ClusterTrial(Trial):
    def __init__(
        self,
        postgres: Postgres,
        temporal: Temporal,
        directory: Path,
        scenarios: Sequence[Scenario],
        generator: random.Random,
    ) -> None:
        indexes = range(_RUNS_PER_SCENARIO)
        runs = {f"{item.name}-{index}": item for item in scenarios for index in indexes}
        super().__init__(directory, runs)
        self._postgres, self._temporal, self._generator = postgres, temporal, generator
        self._url = postgres.new_database()

    def execute(self) -> None:
        if Process(self._create_tables, self.directory).start().wait():
            raise RuntimeError("The journal could not be created.")
        caller = Process(self._run_caller, self.directory).start()
        processes = [caller, *(self._start_worker() for _ in range(_WORKER_COUNT))]
        try:
            while not self.violations:
                process = wait_for_any(processes)
                self._require_temporal()
                if process is None:
                    message = f"No process has exited for {TIMEOUT_SECONDS} s."
                    self.add_violation(ViolationKind.UNFINISHED, message)
                    break
                processes.remove(process)
                exit_code = process.wait()
                all_effects = self.verify_progress()
                if process is caller:
                    self.verify_completion(exit_code)
                    break
                if exit_code != -signal.SIGKILL:
                    raise RuntimeError(f"A worker exited with code {exit_code}.")
                self.count_kill(self._list_interrupted_runs(process.pid, all_effects))
                processes.append(self._start_worker())
        finally:
            for process in processes:
                process.kill()
        service_pids = [self._postgres.process.pid, self._temporal.process.pid]
        self.add_stray_processes(reap_orphans(service_pids))

    def read_snapshot(self) -> Snapshot:
        return read_postgres_snapshot(self._postgres, self._url)

    def _require_temporal(self) -> None:
        """The development server exits if it gets too little CPU time to finish its start."""
        if self._temporal.process.poll() is not None:
            log = (self._temporal.directory / "log").read_text()
            raise RuntimeError(f"Temporal has exited, so this trial is void: {log[-1000:]}")

    def _list_interrupted_runs(self, pid: int, all_effects: Sequence[Effect]) -> list[str]:
        """Return the root runs that are `running`, and whose latest work was done by `pid`."""
        latest_pids = {
            effect.key.partition("/")[0] or effect.run_id: effect.pid
            for effect in all_effects
            if effect.is_work
        }
        return [
            run_id
            for run_id in self.scenarios
            if latest_pids.get(run_id) == pid and self.snapshot.statuses[run_id] == "running"
        ]

    def _start_worker(self) -> Process:
        kill_point = KillPoint.draw(self._generator, _MAX_WRITES_PER_VICTIM)
        return Process(self._run_worker, self.directory, kill_point).start()

    def _create_tables(self) -> None:
        async def create() -> None:
            await (await open_journal(self._url)).close()

        asyncio.run(create())

    def _run_worker(self) -> None:
        async def serve() -> None:
            cluster = await Cluster.connect(await open_journal(self._url), self._temporal.address)
            scenarios = dict.fromkeys(self.scenarios.values())
            targets = Targets.collect([scenario.create_target() for scenario in scenarios])
            await Worker(cluster, targets, concurrency=100, grace=0).run()

        asyncio.run(serve())

    def _run_caller(self) -> None:
        async def complete_runs() -> None:
            async with (
                AsyncRuntime(self._url, self._temporal.address) as runtime,
                asyncio.TaskGroup() as tasks,
            ):
                for index, (run_id, scenario) in enumerate(self.scenarios.items()):
                    wait_method = "events" if index % 2 else "result"
                    tasks.create_task(complete_run(runtime, scenario, run_id, wait_method))

        asyncio.run(complete_runs())
