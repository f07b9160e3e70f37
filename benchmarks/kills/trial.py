"""A trial: runs on a journal of their own, which are checked after each kill and at the end."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from outlast import events as e

from . import checks, effects
from .checks import Violation, ViolationKind
from .scenarios.base import CompletedRun, Scenario
from .snapshots import Snapshot


class Trial:
    def __init__(self, directory: Path, scenarios: Mapping[str, Scenario]) -> None:
        """`scenarios` is keyed by the id of each root run."""
        self.directory = directory
        self.scenarios = scenarios
        self.counts: Counter[str] = Counter()
        self.violations: list[Violation] = []
        self.snapshot = Snapshot()
        self._effect_count = 0
        """The number of effects that were logged before `snapshot` was read."""
        (directory / "home").mkdir()
        (directory / effects.FILE_NAME).touch()

    def read_snapshot(self) -> Snapshot:
        raise NotImplementedError

    def add_violation(self, kind: ViolationKind, message: str) -> None:
        self.violations.append(Violation(kind, message))

    def add_stray_processes(self, commands: Iterable[str]) -> None:
        for command in commands:
            self.add_violation(ViolationKind.STRAY_PROCESS, command)

    def verify_progress(self, retained: Snapshot | None = None) -> list[effects.Effect]:
        """Check what has happened since the last call, and return all the effects.

        The journal must still have the events of `retained`: by default, all that it had then.
        """
        # Other workers may be running. Only an effect that precedes the snapshot must be in it,
        # and only one that follows it can repeat it.
        earlier_effects = effects.read_effects(self.directory)
        snapshot = self.read_snapshot()
        all_effects = effects.read_effects(self.directory)
        self.violations += checks.check_history_retained(retained or self.snapshot, snapshot)
        self.violations += checks.check_effects_recorded(earlier_effects, snapshot)
        self.violations += checks.check_recorded_work_not_repeated(
            self.snapshot, all_effects[self._effect_count :]
        )
        self.snapshot, self._effect_count = snapshot, len(all_effects)
        return all_effects

    def count_kill(self, interrupted_run_ids: Iterable[str]) -> None:
        """Count a kill once, and only if its victim had worked on runs that are unfinished."""
        names = {self.scenarios[run_id].name for run_id in interrupted_run_ids}
        self.counts["kills" if names else "uncounted kills"] += 1
        self.counts.update(f"kills in {name}" for name in names)

    def verify_completion(self, exit_code: int) -> None:
        """Check the runs, whose caller has exited with `exit_code` after `verify_progress`."""
        if exit_code:
            self.add_violation(ViolationKind.UNFINISHED, f"The caller's exit code is {exit_code}.")
            return
        snapshot, all_effects = self.snapshot, effects.read_effects(self.directory)
        self.violations += checks.check_operations(all_effects, snapshot)
        for run_id in snapshot.histories:
            # Starting a failed run again retries it, so its final status could hide a failure.
            endings = [event.status for event in snapshot.select_events(e.RunFinished, run_id)]
            if endings != ["completed"]:
                self.add_violation(ViolationKind.UNFINISHED, f"Run {run_id} ended as {endings}.")
        for result in (effect for effect in all_effects if effect.kind == "result"):
            run = CompletedRun(result.run_id, result.value, all_effects, snapshot, self.directory)
            for subject, actual, expected in self.scenarios[run.id].compare_results(run):
                if actual != expected:
                    message = f"Run {run.id}, {subject}: expected {expected!r}, got {actual!r}."
                    self.add_violation(ViolationKind.WRONG_RESULT, message)
        results = snapshot.select_events(e.ToolFinished)
        self.counts["runs"] += len(self.scenarios)
        self.counts["calls"] += sum(effect.kind == "call" for effect in all_effects)
        self.counts["reported in doubt"] += sum(event.outcome == "unknown" for event in results)
        self.counts["compactions"] += len(list(snapshot.select_events(e.Compacted)))
