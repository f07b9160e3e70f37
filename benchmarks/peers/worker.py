"""Run one scenario with one driver, in that driver's venv, and print one line of JSON.

python worker.py DRIVER VARIANT SCENARIO RUN_COUNT BASE_URL DB
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import common

STREAMED_TOKEN_COUNT = 500

# Before any peer is imported: no telemetry, tracing export or banner.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", AGNO_TELEMETRY="false", LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1",
    OTEL_SDK_DISABLED="true", DO_NOT_TRACK="1", PYDANTIC_AI_NO_BANNER="1",
)  # fmt: skip


def read_proc_field(file: str, name: str) -> int:
    with Path("/proc/self", file).open() as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(name))


class Benchmark:
    """One scenario's workload, and the checks of what a driver returns for it."""

    def __init__(self, scenario: str) -> None:
        self.workload = common.Workload([common.echo])
        self._settings = ""
        self._expected_output: object = "done"
        self._expected_deltas: list[str] = []
        self._deltas: dict[str, list[str]] = {}
        if scenario == "typed":
            import typed_workload

            self.workload = typed_workload.WORKLOAD
            self._settings = "typed=true"
            self._expected_output = typed_workload.EXPECTED_OUTPUT
        elif scenario == "streamed":
            self.workload = common.Workload([common.echo], on_delta=self._record_delta)
            self._settings = f"tokens={STREAMED_TOKEN_COUNT}"
            self._expected_deltas = common.build_tokens(STREAMED_TOKEN_COUNT)
            self._expected_output = "".join(self._expected_deltas)

    def _record_delta(self, run_id: str, text: str | None) -> None:
        if text:
            self._deltas[run_id].append(text)

    async def time_runs(
        self, run: common.RunAgent, steps: int, settings: str = "", run_count: int = 1
    ) -> tuple[float, float]:
        """Return the wall and CPU seconds of concurrent runs, after checking each of them."""
        common.ticks.clear()
        self._deltas = {os.urandom(8).hex(): [] for _ in range(run_count)}
        prompt = f"steps={steps} {self._settings} {settings}"
        wall, cpu = time.perf_counter(), time.process_time()
        outputs = await asyncio.gather(*(run(prompt, run_id) for run_id in self._deltas))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        assert len(common.ticks) == steps * run_count, len(common.ticks)
        for output, deltas in zip(outputs, self._deltas.values(), strict=True):
            assert output == self._expected_output, output
            assert deltas == self._expected_deltas, deltas
        return wall, cpu


async def measure(time_runs: Callable, scenario: str, run_count: int) -> dict[str, float]:
    await time_runs(0 if scenario == "streamed" else 1)
    if scenario == "cold":  # loop.py times the launch
        return {"cpu_ms": time.process_time() * 1000}
    if scenario in ("warm", "typed"):  # a run's whole cost, divided by its 20 steps
        await time_runs(20)
        walls, cpus = zip(*[await time_runs(20) for _ in range(5)], strict=True)
        return {"wall_ms": sorted(walls)[2] * 50, "cpu_ms": sorted(cpus)[2] * 50}
    if scenario == "long":
        written = read_proc_field("io", "write_bytes")
        wall, cpu = await time_runs(200, "size=2048")
        at = [cpu for _, cpu in common.ticks]
        return {
            "wall_ms": wall * 5,
            "cpu_ms": cpu * 5,
            "first20_cpu_ms": (at[20] - at[0]) * 50,
            "last20_cpu_ms": (at[-1] - at[-21]) * 50,
            "written_mb": (read_proc_field("io", "write_bytes") - written) / 1e6,
        }
    wall, cpu = await time_runs(0 if scenario == "streamed" else 5, "delay_ms=50", run_count)
    return {"runs": run_count, "runs_per_s": run_count / wall, "wall_s": wall, "cpu_s": cpu}


async def main(
    driver: str, variant: str, scenario: str, run_count: str, base_url: str, db: str
) -> None:
    benchmark = Benchmark(scenario)
    open_peer = import_module(f"peer_{driver}").open_peer
    async with open_peer(base_url, db, variant, benchmark.workload) as run:
        result = await measure(partial(benchmark.time_runs, run), scenario, int(run_count))
        result["rss_mb"] = read_proc_field("status", "VmHWM") * 1024 / 1e6
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
