"""Kill runs at seeded random points, and check that nothing is lost or repeated. Linux only.

    python -m benchmarks.kills MODE [--kills 100] [--seed 1] [--results FILE] [--scenario NAME]

sqlite   Kills the process of a run, and starts it again until the run completes.
power    Likewise, and drops writes that the journal had not flushed. It needs strace.
cluster  Kills Temporal workers that drive many runs on PostgreSQL. It needs both programs.

A kill counts only if its victim had worked on a run that is still unfinished. With --results, the
totals are saved after each trial, and the same command continues until they reach --kills.
"""

import argparse
import gc
import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import msgspec

from .checks import ViolationKind
from .processes import Process, adopt_orphans, reap_orphans
from .scenarios import SCENARIOS
from .scenarios.base import Scenario
from .sqlite_trial import KillTrial, PowerLossTrial
from .trial import Trial

type TrialFactory = Callable[[Path, Counter[str], random.Random], Trial]


def preload_modules(scenario: Scenario) -> None:
    """Import what a run of `scenario` imports, so that no victim spends its time on that."""

    def list_modules(trial: KillTrial) -> None:
        trial.run_application("events")
        Path("modules").write_text("\n".join(sys.modules))

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        trial = KillTrial(directory, scenario, random.Random())
        if Process(partial(list_modules, trial), directory).start().wait():
            sys.exit(f"Scenario {scenario.name} fails without any kill.")
        reap_orphans()
        for module_name in (directory / "modules").read_text().split():
            with suppress(ImportError):  # an extension may register modules that have no file
                import_module(module_name)


@contextmanager
def open_mode(mode: str, scenarios: Sequence[Scenario]) -> Iterator[TrialFactory]:
    if mode != "cluster":
        trial_class = PowerLossTrial if mode == "power" else KillTrial
        yield lambda directory, totals, generator: trial_class(
            directory, min(scenarios, key=lambda item: totals[f"kills in {item.name}"]), generator
        )
        return
    from .cluster_trial import ClusterTrial, Postgres, Temporal

    for name in ("outlast.journal.postgres.journal", "outlast.models.remote.model"):
        import_module(name)
    with Postgres(fsync=True) as postgres, Temporal() as temporal:
        yield lambda directory, totals, generator: ClusterTrial(
            postgres, temporal, directory, scenarios, generator
        )


def execute_trial(create_trial: TrialFactory, name: str, totals: Counter[str]) -> Counter[str]:
    """Return the trial's counts. Its directory is retained if it has violations."""
    directory = Path(tempfile.mkdtemp(prefix="outlast-kills-")).resolve()
    index = totals["trials"]
    trial = create_trial(directory, totals, random.Random(f"{name}, trial {index}"))
    trial.execute()
    for kind, message in trial.violations:
        print(f"Trial {index} in {directory}, {kind}: {message}", file=sys.stderr)
    if trial.violations:
        (directory / "events.json").write_bytes(msgspec.json.encode(trial.snapshot.histories))
    else:
        shutil.rmtree(directory)
    return trial.counts + Counter(["trials", *(kind for kind, _ in trial.violations)])


def load_results(path: Path | None) -> dict[str, dict[str, int]]:
    return json.loads(path.read_text()) if path and path.exists() else {}


def save_totals(path: Path, name: str, totals: Counter[str]) -> None:
    temporary_path = Path(f"{path}.tmp")
    temporary_path.write_text(json.dumps(load_results(path) | {name: totals}, indent=2))
    temporary_path.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["sqlite", "power", "cluster"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="default: all")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    # The runs of a cluster trial would all share the one workspace of the agent scenario.
    default_names = [name for name in SCENARIOS if (arguments.mode, name) != ("cluster", "agent")]
    names = arguments.scenario or default_names
    scenarios = [SCENARIOS[name] for name in names]
    campaign_name = f"{arguments.mode}, seed {arguments.seed}, {' '.join(names)}"
    totals = Counter(load_results(arguments.results).get(campaign_name, {}))
    adopt_orphans()
    for scenario in scenarios:
        preload_modules(scenario)
    with open_mode(arguments.mode, scenarios) as create_trial:
        gc.freeze()  # a victim's collector would otherwise copy every page that it inherits
        while totals["kills"] < arguments.kills and not any(map(totals.get, ViolationKind)):
            totals.update(execute_trial(create_trial, campaign_name, totals))
            if arguments.results:
                save_totals(arguments.results, campaign_name, totals)
    violation_counts = {kind: totals.pop(kind, 0) for kind in ViolationKind}
    for counts in (dict(sorted(totals.items())), violation_counts):
        print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
    print(f"This invocation took {sum(os.times()[:4]):.0f} s of CPU time.")
    sys.exit(any(violation_counts.values()))


if __name__ == "__main__":
    main()
