"""Measure an idle worker that serves many sleeping runs, and how late it fires a timer.

    python benchmarks/timers.py [--runs 100000] [--idle-seconds 30] [--timers 50]

The sleeping runs are copies of one real run's events. The worker is `outlast worker`, on SQLite.
This process sets the measured timers, of 0.15 to 0.5 s, so the worker has to discover them.
Linux only.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from outlast import AsyncRuntime, WorkflowContext, workflow
from outlast import events as e

MONTH_SECONDS = 30 * 86_400


@workflow
async def reminder(context: WorkflowContext, seconds: float) -> None:
    await context.sleep(seconds)


async def create_sleeping_runs(runtime: AsyncRuntime, run_count: int) -> None:
    run = await runtime.start(reminder, MONTH_SECONDS)
    await run.outcome(through_timers=False)
    journal = await runtime.get_journal()
    info = await run.info()
    bodies = await journal.read_encoded_events(run.id, 0, 100)
    for number in range(run_count - 1):
        await journal.append(None, replace(info, id=f"copy-{number}"), 1, bodies)
        await asyncio.sleep(0)  # for checkpoints


async def measure_lateness(runtime: AsyncRuntime) -> float:
    """Return the seconds from a timer's `wake_at` to the event that records its firing."""
    run = await runtime.start(reminder, random.uniform(0.15, 0.5))
    await run.outcome(through_timers=False)
    observer = await runtime.get(run.id)  # this handle cannot drive the run
    assert (await observer.result()).status == "completed"
    events = await observer.history()
    [wake_at] = [event.wake_at for event in events if isinstance(event, e.StepScheduled)]
    [fired_at] = [event.at for event in events if isinstance(event, e.ToolFinished)]
    return fired_at - wake_at


def read_cpu_seconds(process_id: int) -> float:
    """Return the CPU time of the whole process, including its threads that have exited."""
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_megabytes(process_id: int) -> float:
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


async def main(options: argparse.Namespace) -> None:
    async with AsyncRuntime() as runtime:
        await create_sleeping_runs(runtime, options.runs)
        command = [sys.executable, "-m", "outlast", "worker", "--agent", f"{__file__}:reminder"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
            try:
                assert (line := worker.stderr.readline()).startswith("Serving"), line
                await asyncio.sleep(1)
                start_seconds = read_cpu_seconds(worker.pid)
                await asyncio.sleep(options.idle_seconds)
                cpu_seconds = read_cpu_seconds(worker.pid) - start_seconds
                delays = [await measure_lateness(runtime) for _ in range(options.timers)]
                megabytes = read_peak_megabytes(worker.pid)
            finally:
                worker.terminate()
    print(f"{options.runs:,} sleeping runs")
    print(f"idle CPU: {cpu_seconds / options.idle_seconds:.2%} of a core")
    print(f"peak memory: {megabytes:.0f} MB")
    print(
        f"lateness of {len(delays)} timers: median {statistics.median(delays) * 1000:.0f} ms, "
        f"maximum {max(delays) * 1000:.0f} ms"
    )


if __name__ == "__main__":
    from serving import use_temporary_home

    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--timers", type=int, default=50)
    with use_temporary_home():
        asyncio.run(main(parser.parse_args()))
