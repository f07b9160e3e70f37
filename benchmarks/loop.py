"""Time Outlast's loop beside the peer frameworks, in interleaved rounds against one scripted model.

    python benchmarks/loop.py [--only REGEX] [--scenarios cold,warm] [--rounds N] [--results FILE]

The first round of a scenario times every peer. Later rounds omit a peer that was too slow to decide
a ratio. The first round of `streamed` has a tenth of the runs, since the slower peers would take
minutes each. Each whole round is appended to `--results`, and a rerun with that file continues
after the last one; `--rounds 0` only prints its report.

The client has core 0 and the model core 1. Each peer gets its own virtual environment in the
user's cache directory on first use, and Outlast runs from this one. Linux only.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from urllib.request import urlopen

HERE = Path(__file__).resolve().parent / "peers"
CACHE = Path.home() / ".cache" / "outlast-bench"
SCENARIOS = ("cold", "warm", "long", "concurrent", "streamed", "typed")
MAX_CONTENDER_RATIO = 1.2
"""A peer is timed again if it took at most this multiple of the fastest time in its group."""
UNSUPPORTED = {
    ("typed", "smolagents"): "it has neither pydantic arguments nor a typed output",
    ("typed", "floor"): "the bare loop has no schemas",
}
PACKAGES = {
    "agno": ["agno", "openai", "sqlalchemy", "aiosqlite", "greenlet"],
    "langgraph": ["langchain", "langchain-openai", "langgraph-checkpoint-sqlite"],
    "openai_agents": ["openai-agents"],
    "pydantic_ai": ["pydantic-ai-slim[openai,dbos]"],
    "pydantic_ai_code_mode": ["pydantic-ai-slim[openai]", "pydantic-ai-harness[codemode]>=1.1"],
    "smolagents": ["smolagents[openai]"],
}
DURABLE = ("agno:sqlite-batch", "langgraph:sqlite", "pydantic_ai:dbos")
PEERS = [
    "outlast:default",
    "floor:NORMAL",
    "floor:FULL",
    "agno:plain",
    "agno:sqlite-batch",
    "langgraph:plain",
    "langgraph:sqlite",
    "openai_agents:plain",
    "pydantic_ai:plain",
    "pydantic_ai:dbos",
    "smolagents:plain",
]

Sample = dict[str, float]
Round = dict[str, Sample | None]
"""The sample of each peer that was timed, or None if it exceeded the timeout."""


def get_driver_python(driver: str) -> Path:
    """Return the interpreter of the driver's environment, made on first use."""
    if driver in ("outlast", "floor"):
        return Path(sys.executable)
    venv = CACHE / driver
    python, ready = venv / "bin/python", venv / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        uv = shutil.which("uv")
        install = (
            [uv, "pip", "install", "--compile-bytecode", "--python", python]
            if uv
            else [python, "-m", "pip", "install"]
        )
        subprocess.run([*install, "--quiet", *PACKAGES[driver]], check=True, stdout=sys.stderr)
        ready.touch()
    return python


@contextmanager
def start_scripted_model(core: str) -> Iterator[str]:
    command = ["taskset", "-c", core, get_driver_python("floor"), HERE / "scripted_model.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def fetch_stats(url: str) -> dict[str, int]:
    with urlopen(url.removesuffix("/v1") + "/stats") as response:
        return json.load(response)


def count_expected_requests(scenario: str, run_count: int) -> int:
    return {
        "cold": 2,
        "warm": 2 + 6 * 21,
        "long": 2 + 201,
        "concurrent": 2 + run_count * 6,
        "streamed": 1 + run_count,
        "typed": 2 + 6 * 21,
    }[scenario]


def measure_scenario(
    peer: str, scenario: str, url: str, directory: Path, run_count: int, timeout_seconds: float
) -> Sample | None:
    """Run one scenario in a new process, and check that it made exactly the scripted requests.

    Returns None if the process exceeds `timeout_seconds`.
    """
    driver, variant = peer.split(":")
    command = ["taskset", "-c", "0", get_driver_python(driver), HERE / "worker.py", driver, variant]
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "LANG": "C.UTF-8"}
    before, start = fetch_stats(url), time.perf_counter()
    with (
        (directory / "stderr").open("w") as stderr,
        subprocess.Popen(
            [*command, scenario, str(run_count), url, directory / "state.db"],
            env=env, cwd=directory, stdout=subprocess.PIPE, stderr=stderr, text=True,
        ) as worker,
    ):  # fmt: skip
        watchdog = threading.Timer(timeout_seconds, worker.kill)
        watchdog.daemon = True
        watchdog.start()
        line = worker.stdout.readline()
        elapsed = time.perf_counter() - start
        if scenario != "long":  # only `long` needs a cleanly closed database
            worker.kill()
    watchdog.cancel()
    if not line and elapsed >= timeout_seconds:
        return None
    usage = {key: value - before[key] for key, value in fetch_stats(url).items()}
    is_expected = usage["requests"] == count_expected_requests(scenario, run_count)
    if not line.startswith("{") or not is_expected or usage["rejected"]:
        sys.exit(f"{(directory / 'stderr').read_text()[-600:]}\n{peer} failed {scenario}: {usage}")
    result = json.loads(line)
    if scenario == "cold":
        result["wall_ms"] = elapsed * 1000
    if scenario == "long":
        result["sent_mb"] = usage["bytes_received"] / 1e6
        files = [file for file in directory.glob("state.db*") if file.is_file()]
        result["disk_mb"] = sum(file.stat().st_size for file in files) / 1e6
    return result


def compute_medians(rows: list[Sample]) -> Sample:
    return {key: round(median(row[key] for row in rows), 3) for key in rows[0]}


def get_wall_time(sample: Sample) -> float:
    """Return the wall time of a cold start, a step, or one of the concurrent runs."""
    return sample.get("wall_ms") or sample["wall_s"] / sample["runs"]


def group_peer_times(samples: Round) -> dict[str, dict[str, float]]:
    """Return the wall times of the groups with which Outlast is compared."""
    times = {
        peer: get_wall_time(sample)
        for peer, sample in samples.items()
        if sample and not peer.startswith(("outlast", "floor"))
    }
    return {"peer": times, "durable peer": {peer: times[peer] for peer in DURABLE if peer in times}}


def select_peers(scenario: str, rounds: list[Round], pattern: str) -> list[str]:
    """Return the peers to time in the round of `scenario` that follows `rounds`."""
    peers = [
        peer
        for peer in PEERS
        if re.search(pattern, peer) and (scenario, peer.split(":")[0]) not in UNSUPPORTED
    ]
    if not rounds:
        return peers
    contenders = {
        peer
        for times in group_peer_times(rounds[0]).values()
        for peer in times
        if times[peer] <= MAX_CONTENDER_RATIO * min(times.values())
    }
    return [peer for peer in peers if peer in contenders or peer.startswith(("outlast", "floor"))]


def print_report(scenario: str, rounds: list[Round]) -> None:
    print(f"\n{scenario}")
    medians: Round = {}
    for peer in PEERS:
        samples = [samples[peer] for samples in rounds if samples.get(peer)]
        max_run_count = max((sample.get("runs", 1) for sample in samples), default=1)
        samples = [sample for sample in samples if sample.get("runs", 1) == max_run_count]
        if reason := UNSUPPORTED.get((scenario, peer.split(":")[0])):
            print(f"  {peer:<22} omitted: {reason}")
        elif samples:
            medians[peer] = compute_medians(samples)
            metrics = "  ".join(f"{key} {value:g}" for key, value in medians[peer].items())
            print(f"  {peer:<22} {metrics}  samples {len(samples)}")
        if any(peer in samples and not samples[peer] for samples in rounds):
            print(f"  {peer:<22} exceeded the timeout")
    for group, times in group_peer_times(medians).items():
        if times and "outlast:default" in medians:
            fastest = min(times, key=times.get)
            ratio = times[fastest] / get_wall_time(medians["outlast:default"])
            print(f"  {ratio:.1f}x the fastest {group}, {fastest}")


def measure_round(scenario: str, rounds: list[Round], url: str, args: argparse.Namespace) -> Round:
    """Measure the round of `scenario` that follows `rounds`."""
    run_count = max(args.runs // 10, 1) if scenario == "streamed" and not rounds else args.runs
    samples: Round = {}
    for peer in select_peers(scenario, rounds, args.only):
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            samples[peer] = measure_scenario(
                peer, scenario, url, Path(directory), run_count, args.timeout
            )
        print(scenario, peer, samples[peer] or "exceeded the timeout", file=sys.stderr)
    return samples


def read_rounds(path: Path, run_count: int) -> dict[str, list[Round]]:
    """Return each scenario's stored rounds that were measured with `run_count` concurrent runs."""
    rounds: dict[str, list[Round]] = {scenario: [] for scenario in SCENARIOS}
    for record in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if record["runs"] == run_count:
            rounds[record["scenario"]].append(record["samples"])
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that picks peers")
    parser.add_argument("--scenarios", default=",".join(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path(os.devnull), help="a JSON lines file")
    parser.add_argument("--runs", type=int, default=200, help="the number of concurrent runs")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one sample")
    parser.add_argument("--model-core", default="1")
    args = parser.parse_args()
    scenarios = args.scenarios.split(",")
    if not set(scenarios) <= set(SCENARIOS):
        parser.error(f"--scenarios takes {','.join(SCENARIOS)}; got {args.scenarios}")
    CACHE.mkdir(parents=True, exist_ok=True)
    rounds = read_rounds(args.results, args.runs)
    with start_scripted_model(args.model_core) as url, args.results.open("a") as results:
        for round_index, scenario in product(range(args.rounds), scenarios):
            if round_index < len(rounds[scenario]):
                continue
            samples = measure_round(scenario, rounds[scenario], url, args)
            rounds[scenario].append(samples)
            record = {"scenario": scenario, "runs": args.runs, "samples": samples}
            print(json.dumps(record), file=results, flush=True)
    for scenario in scenarios:
        print_report(scenario, rounds[scenario])


if __name__ == "__main__":
    main()
