"""Time forks and resumes of a long run, a wide team, and the hook of tracing while it is off.

    python benchmarks/teams.py [--rounds N]

The model is scripted in this process and the tool does nothing, so all the time is Outlast's own.
"""

import argparse
import asyncio
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from outlast import Agent, AsyncRuntime, Reply, ToolCall, Usage
from outlast.core.model import LanguageModel
from outlast.runtime import run_session, tracing

LONG_STEPS = 3333  # three events each
CHILDREN = 100


class Stepper(LanguageModel):
    """Calls `tick` so many times, then answers. It never reads the history, as a script would."""

    spec = "stepper"

    def __init__(self, steps: int, calls: int = 1, name: str = "tick") -> None:
        self.steps, self.calls, self.name = steps, calls, name

    async def get_context_window(self) -> int:
        return 10**9

    async def complete(self, request, emit=None) -> Reply:
        done = len(request.turns) // 2 >= self.steps
        calls = [ToolCall(self.name, {"prompt": "Go on."}) for _ in range(self.calls)]
        return Reply("Done." if done else "", [] if done else calls, Usage(1, 1, cost=0.0))


def tick(prompt: str) -> str:
    return "A result of ordinary length. " * 7


def create_ticker(steps: int) -> Agent:
    return Agent("ticker", Stepper(steps), [tick], max_steps=10**6)


async def measure_ms(work) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    await work
    return (time.perf_counter() - wall) * 1000, (time.process_time() - cpu) * 1000


def compute_medians(samples) -> tuple[float, ...]:
    return tuple(map(median, zip(*samples, strict=True)))


async def measure_long_run(journal: Path, rounds: int) -> None:
    agent = create_ticker(LONG_STEPS)
    async with AsyncRuntime(journal) as runtime:
        await runtime.run(agent, "Go.", "long")
        run = await runtime.get("long")
        events = len(await run.history())
        for number in range(rounds):  # forks that nobody drives are runs to resume
            await run.fork(LONG_STEPS, id=f"idle-{number}")

    async def resume(runtime: AsyncRuntime, number: int) -> None:
        result = await (await runtime.resume(agent, f"idle-{number}")).result()
        assert result.output == "Done."

    async def fork(runtime: AsyncRuntime, number: int) -> None:
        result = await (await (await runtime.get("long", agent)).fork(LONG_STEPS)).result()
        assert result.output == "Done."

    print(f"A run of {events:,} events, from a newly opened journal to the answer:")
    for action in (resume, fork):
        samples = []
        for number in range(rounds):
            async with AsyncRuntime(journal) as runtime:
                samples.append(await measure_ms(action(runtime, number)))
        print("  {:<7}{:.0f} ms ({:.0f} ms CPU)".format(action.__name__, *compute_medians(samples)))


async def measure_parallel_children(runtime: AsyncRuntime, rounds: int, steps: int) -> None:
    child = create_ticker(steps - 1)
    parent = Agent("parent", Stepper(1, CHILDREN, "ticker"), [child.as_tool()])

    async def run_sequentially() -> None:
        for _ in range(CHILDREN):
            await runtime.run(child, "Go.")

    sequential_samples, parallel_samples = [], []
    for _ in range(rounds):
        sequential_samples.append(
            [ms / (CHILDREN * steps) for ms in await measure_ms(run_sequentially())]
        )
        parallel_samples.append(
            [ms / (CHILDREN * steps + 2) for ms in await measure_ms(runtime.run(parent, "Go."))]
        )
    print(f"{CHILDREN} parallel children against lone runs, of {steps} steps each, for one step:")
    for clock, sequential_ms, parallel_ms in zip(
        ("wall", "CPU"),
        compute_medians(sequential_samples),
        compute_medians(parallel_samples),
        strict=True,
    ):
        print(
            f"  {clock:<7}{parallel_ms:.3f} ms against {sequential_ms:.3f} ms: "
            f"{parallel_ms / sequential_ms:.2f}x"
        )


async def measure_disabled_tracing(runtime: AsyncRuntime, rounds: int) -> None:
    agent, hooks = (
        create_ticker(1),
        {"off": tracing.trace_run, "removed": lambda log: nullcontext()},
    )
    samples = {name: [] for name in hooks}
    for index in range(rounds * 100):
        for name in sorted(hooks, reverse=index % 2):
            run_session.trace_run = hooks[name]
            samples[name].append(await measure_ms(runtime.run(agent, "Go.")))

    async def run_hook() -> None:
        for _ in range(1000):
            async with tracing.trace_run(None):
                pass

    off, removed = (compute_medians(samples[name])[1] for name in hooks)
    print("Tracing off against the hook removed, for a run of two steps:")
    print(f"  CPU    {off:.3f} ms against {removed:.3f} ms: {off / removed:.3f}x")
    print(f"  the hook alone takes {(await measure_ms(run_hook()))[1]:.1f} µs of CPU, once a drive")


async def main(rounds: int) -> None:
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as directory:
        await measure_long_run(Path(directory, "long.db"), rounds)
        async with AsyncRuntime(Path(directory, "teams.db")) as runtime:
            for steps in (2, 10):
                await measure_parallel_children(runtime, rounds, steps)
            await measure_disabled_tracing(runtime, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(parser.parse_args().rounds))
