"""Time each feature through each interface, and each wire format, at two sizes. Linux only.

    python benchmarks/interfaces.py [--only REGEX] [--samples 7] [--results FILE]

--only selects cells by "ROW/COLUMN", as in "Code mode/", "/HTTP" or "gemini, streamed/".
--results keeps each finished cell in a file, from which a later command continues.

The large input is ten times the usual one. In "Agent run" that applies to the steps, to the results
of 2 kB and to the answer of 300 tokens, so it stores 100 times the bytes, and sends 1,000 times as
many. The provider answers at once, and checks each request. Each sample checks its answer.
Wall times are medians, and include the provider's. CPU times are means, of every process but the
provider, which the system counts in ticks of 10 ms.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import time
from contextlib import aclosing
from functools import partial
from pathlib import Path
from statistics import median

import clients
from cluster import get_cpu_seconds
from features import AGENT_RUN, FEATURES
from scripted.agents import FORMATS, create_agent
from scripted.jobs import extract_words
from serving import use_temporary_home

SAMPLING_SECONDS = 1.0
"""No further sample of a cell starts after this time."""
TIMEOUT_SECONDS = 120

INTERFACES = {
    "Async": clients.open_async_python,
    "Blocking": clients.open_blocking_python,
    "HTTP": partial(clients.open_server, clients.HttpClient),
    "WebSocket": partial(clients.open_server, clients.WebSocketClient),
    "AG-UI": partial(clients.open_server, clients.AgUiClient),
    "AI SDK": partial(clients.open_server, clients.AiSdkClient),
    "PostgreSQL": clients.open_postgres,
    "Temporal": clients.open_cluster,
    "Terminal": clients.open_terminal,
}
FORMAT_OPTIONS = {
    f"{name}, {'streamed' if stream else 'not streamed'}": {"wire_format": name, "stream": stream}
    for name in FORMATS
    for stream in (False, True)
}


class Benchmark:
    def __init__(self, arguments, provider_pid):
        self._pattern = arguments.only
        self._max_samples = arguments.samples
        self._results_path = arguments.results
        self._provider_pid = provider_pid
        is_resumed = self._results_path and self._results_path.exists()
        self.results = json.loads(self._results_path.read_text()) if is_resumed else {}
        """By "ROW/COLUMN", the `wall_ms` and `cpu_ms` of the usual and of the large input."""

    async def measure_cells(self, open_client, features_by_cell):
        """Start an interface once, and measure those of its cells that have no result."""
        features_by_cell = {
            cell: feature
            for cell, feature in features_by_cell.items()
            if re.search(self._pattern, cell) and cell not in self.results
        }
        if not features_by_cell:
            return
        features = features_by_cell.values()
        agent_names = {item.agent.format(size) for item in features for size in item.sizes}
        os.environ["BENCH_AGENTS"] = " ".join(sorted(agent_names))
        async with open_client() as client:
            for cell, feature in features_by_cell.items():
                if hasattr(client, feature.required_method):
                    await self._measure_cell(client, feature, cell)

    async def _measure_cell(self, client, feature, cell):
        await self._take_samples(client, feature, feature.usual_size, 1)  # to warm up
        self.results[cell] = [
            await self._take_samples(client, feature, size, self._max_samples)
            for size in feature.sizes
        ]
        print(cell, self.results[cell], file=sys.stderr)
        if self._results_path:
            self._results_path.write_text(json.dumps(self.results))

    async def _take_samples(self, client, feature, size, max_samples):
        expected_words = extract_words(feature.get_answer(size))
        wall_times, cpu_seconds, deadline = [], 0, None
        async with aclosing(feature.prepare_samples(client, size)) as operations:
            async for operation in operations:
                start_cpu_seconds, start_time = self._get_cpu_seconds(), time.perf_counter()
                output = await asyncio.wait_for(operation(), TIMEOUT_SECONDS)
                wall_times.append(time.perf_counter() - start_time)
                cpu_seconds += self._get_cpu_seconds() - start_cpu_seconds
                assert extract_words(output) == expected_words, f"{feature.name}: {output[:200]}"
                deadline = deadline or start_time + SAMPLING_SECONDS
                if len(wall_times) == max_samples or time.perf_counter() > deadline:
                    break
        return {
            "wall_ms": round(median(wall_times) * 1000),
            "cpu_ms": round(cpu_seconds / len(wall_times) * 1000),
        }

    def _get_cpu_seconds(self):
        return get_cpu_seconds(os.getpid()) - get_cpu_seconds(self._provider_pid)


def open_format(options):
    agent = create_agent("plain", **options)
    return clients.open_async_python(get_agent=lambda name: agent)


async def measure_all(benchmark):
    for column, open_client in INTERFACES.items():
        cells = {f"{feature.name}/{column}": feature for feature in FEATURES}
        await benchmark.measure_cells(open_client, cells)
    for row, options in FORMAT_OPTIONS.items():
        await benchmark.measure_cells(partial(open_format, options), {f"{row}/Async": AGENT_RUN})


def print_table(title, labels_by_row, results, metric):
    """Print as Markdown the rows and the columns that have a result."""
    rows = [row for row in labels_by_row if any(f"{row}/{name}" in results for name in INTERFACES)]
    columns = [name for name in INTERFACES if any(f"{row}/{name}" in results for row in rows)]
    if not rows:
        return
    print(f"\n| {' | '.join([title, *columns])} |\n{'|---' * (len(columns) + 1)}|")
    for row in rows:
        cells = (results.get(f"{row}/{column}", ()) for column in columns)
        texts = (" / ".join(f"{times[metric]:,}" for times in cell) for cell in cells)
        print(f"| {' | '.join([labels_by_row[row], *texts])} |")


def print_tables(results):
    feature_labels = {
        item.name: "{}: {:,} / {:,} {}".format(item.name, *item.sizes, item.unit)
        for item in FEATURES
    }
    format_labels = {row: row for row in FORMAT_OPTIONS}
    for metric, unit in {"wall_ms": "ms", "cpu_ms": "ms of CPU"}.items():
        print_table(f"Usual / large, {unit}", feature_labels, results, metric)
        print_table(f"Agent run by format, {unit}", format_labels, results, metric)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", default="")
    parser.add_argument("--samples", type=int, default=7, help="the maximum for a cell and size")
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    command = [sys.executable, Path(__file__).resolve().parent / "scripted" / "provider.py"]
    with use_temporary_home(), clients.spawn_process(*command) as provider:
        os.environ["BENCH_PROVIDER"] = provider.stdout.readline().strip()
        benchmark = Benchmark(arguments, provider.pid)
        asyncio.run(measure_all(benchmark))
    print_tables(benchmark.results)


if __name__ == "__main__":
    main()
