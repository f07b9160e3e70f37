"""Time workflows of plain Python steps beside DBOS and LangGraph, in interleaved rounds.

    python benchmarks/workflows.py [--only REGEX] [--steps N] [--workflows N] [--resume N,N]

Each engine uses SQLite at its default durability. `step_ms` is one step of a sequential workflow,
and `workflows_per_s` is for five-step workflows that all start at once. `resume` is the time from
opening the journal to the result of a run with that many recorded steps. The peers use the
environments of loop.py, which are created on first use.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from loop import CACHE, HERE, compute_medians, get_driver_python

TIMEOUT_S = 300
ENVIRONMENTS = {"outlast": "outlast", "dbos": "pydantic_ai", "langgraph": "langgraph"}


def run_worker(python: Path, name: str, *sizes: int) -> dict[str, float]:
    command = [python, HERE / "workflow_worker.py", name, *map(str, sizes)]
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    if not process.stdout.startswith("{"):
        sys.exit(f"{process.stderr[-600:]}\n{name} failed")
    return json.loads(process.stdout)


def print_report(rows: dict[str, dict[str, float]]) -> None:
    for name, row in rows.items():
        print(f"{name:<14}", "  ".join(f"{key} {value:g}" for key, value in row.items()))
    if baseline := rows.get("outlast"):
        for peer in (name for name in ENVIRONMENTS if name in rows and name != "outlast"):
            step_ratio = rows[peer]["step_ms"] / baseline["step_ms"]
            throughput_ratio = baseline["workflows_per_s"] / rows[peer]["workflows_per_s"]
            print(f"{peer}: {step_ratio:.1f}x per step, {throughput_ratio:.1f}x concurrently")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that picks engines")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workflows", type=int, default=200)
    parser.add_argument("--resume", default="10000,20000", help="step counts, or '' for none")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    pythons = {
        engine: get_driver_python(environment)
        for engine, environment in ENVIRONMENTS.items()
        if re.search(args.only, engine)
    }
    samples = defaultdict(list)
    for _ in range(args.rounds):
        for engine, python in pythons.items():
            samples[engine].append(run_worker(python, engine, args.steps, args.workflows))
        for size in filter(None, args.resume.split(",")):
            samples[f"resume {size}"].append(run_worker(Path(sys.executable), "resume", int(size)))
    print_report({name: compute_medians(rows) for name, rows in samples.items()})


if __name__ == "__main__":
    main()
