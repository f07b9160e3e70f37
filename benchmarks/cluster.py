"""Measure the cluster, on a real PostgreSQL and Temporal's development server. Linux only.

    python benchmarks/cluster.py [throughput] [takeover] [chaos] [--size 0.1]

throughput  Ten-step runs a second on one worker, beside pydantic-ai on the same Temporal server.
takeover    From a signal to one worker until another has made the run's next call.
chaos       1,000 runs on three workers, one killed every three seconds, and each service once.
partition   Not run unless named, and needs root: how long a vanished machine keeps its lock.

--size scales the number of runs and trials. Each part has a time limit, and checks its results.
"""

import argparse
import asyncio
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import loop
from temporalio.client import Client

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from outlast import Agent, AsyncRuntime
from outlast.journal import open_journal
from tests.support.services import Postgres, Temporal

STEPS = 10
MAX_CONCURRENT_RUNS = 50
AGENT = Agent("bench")  # to start a run, a client needs only the name
loop.PACKAGES["pydantic_ai_temporal"] = ["pydantic-ai-slim[openai,temporal]"]


class BenchmarkCluster:
    def __init__(self, postgres, temporal, model, directory, size):
        self.postgres, self.temporal, self.model = postgres, temporal, model
        self.directory, self.size = directory, size
        self.processes = []

    @contextmanager
    def isolate_scenario(self):
        """A new database and call log. All that is spawned meanwhile is killed at the end."""
        self.url = self.postgres.new_database()
        self.log = self.directory / self.url.rpartition("/")[2]
        self.log.touch()
        try:
            yield
        finally:
            while self.processes:
                self.processes[-1].kill()
                self.processes.pop().wait()

    def scale_count(self, number):
        return max(1, round(number * self.size))

    def create_client(self):
        return AsyncRuntime(self.url, self.temporal.address)

    def spawn(self, *command, **env):
        env |= {"BENCH_MODEL": self.model, "OUTLAST_HOME": str(self.directory)}
        env |= {"OUTLAST_JOURNAL": self.url, "PATH": os.environ["PATH"]}
        with (self.directory / "stderr").open("a") as stderr:
            self.processes.append(subprocess.Popen(command, env=env, stderr=stderr))
        return self.processes[-1]

    def start_worker(self, logged=True):
        options = ["--agent", loop.HERE / "cluster_outlast.py", "--temporal", self.temporal.address]
        command = [sys.executable, "-m", "outlast", "worker", *options]
        return self.spawn(*command, BENCH_CALLS=str(self.log) if logged else "")

    def read_calls(self, run=None):
        """Return each tool call as (run id, call id, process id, time)."""
        rows = [line.split() for line in self.log.read_text().splitlines()]
        return [(r, id, int(pid), float(at)) for r, id, pid, at in rows if run in (None, r)]


@contextmanager
def start_scripted_model():
    command = [sys.executable, loop.HERE / "scripted_model.py"]
    stderr = subprocess.DEVNULL  # it logs an error for each client that is killed
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


async def async_wait_until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.02)
    return value


async def wait_for_workers(client, *workers):
    cluster = (await client.engine()).cluster
    expected_pids = {str(worker.pid) for worker in workers}
    while not expected_pids <= {
        name.partition("@")[0] for name in await cluster.list_workers("bench")
    }:
        await asyncio.sleep(0.1)


def get_cpu_seconds(pid):
    """Return the CPU time of a process and of its live and exited children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    process_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return process_seconds + sum(map(get_cpu_seconds, children))


async def measure_runs(benchmark, run, count, worker):
    """Return runs per second, and the CPU milliseconds that a run costs each process."""
    slots = asyncio.Semaphore(MAX_CONCURRENT_RUNS)

    async def execute_run():
        async with slots:
            assert await run(f"steps={STEPS} size=200") == "done"

    def sample_cpu():
        processes = {"worker": worker, "temporal": benchmark.temporal.process}
        processes["postgres"] = benchmark.postgres.process
        return {name: get_cpu_seconds(process.pid) for name, process in processes.items()}

    requests, before, start = (
        loop.fetch_stats(benchmark.model)["requests"],
        sample_cpu(),
        time.perf_counter(),
    )
    await asyncio.gather(*(execute_run() for _ in range(count)))
    row = {"runs/s": count / (time.perf_counter() - start)}
    assert loop.fetch_stats(benchmark.model)["requests"] - requests >= count * (STEPS + 1)
    return row | {
        f"{name} ms": (now - before[name]) * 1000 / count for name, now in sample_cpu().items()
    }


async def throughput(benchmark):
    python = loop.get_driver_python("pydantic_ai_temporal")
    peer = benchmark.spawn(python, loop.HERE / "cluster_pydantic_ai.py", benchmark.temporal.address)
    temporal, numbers = await Client.connect(benchmark.temporal.address), itertools.count()
    async with asyncio.timeout(600), benchmark.create_client() as client:

        async def run_outlast(prompt):
            return (await client.run(AGENT, prompt)).output

        async def run_peer(prompt):
            id = f"peer-{next(numbers)}"
            return await temporal.execute_workflow("Bench", prompt, id=id, task_queue="pydantic-ai")

        # The slower gets fewer runs, but each has two waves at the least.
        contenders = {
            "outlast": (run_outlast, 300, benchmark.start_worker(False)),
            "pydantic-ai": (run_peer, 100, peer),
        }
        await wait_for_workers(client, contenders["outlast"][2])
        for run, _, worker in contenders.values():
            await measure_runs(benchmark, run, 3, worker)
        rows = {name: [] for name in contenders}
        for _, (name, (run, count, worker)) in itertools.product(range(3), contenders.items()):
            rows[name].append(
                await measure_runs(benchmark, run, benchmark.scale_count(count), worker)
            )
        sizes = "pg_total_relation_size('runs') + pg_total_relation_size('events')"
        journal = (await client.engine()).journal
        ((size,),) = await journal._query(f"SELECT ({sizes}) / count(*) FROM runs")
    rows = {name: loop.compute_medians(rounds) for name, rounds in rows.items()}
    for name, row in rows.items():
        print(f"  {name:12}", "  ".join(f"{value:7.1f} {unit}" for unit, value in row.items()))
    ratio = rows["outlast"]["runs/s"] / rows["pydantic-ai"]["runs/s"]
    print(f"  {ratio:.1f} times the runs a second; a run takes {size / 1000:.1f} kB in PostgreSQL")


async def measure_one_takeover(benchmark, client, workers, signal_number):
    await wait_for_workers(client, *workers)
    run = await client.start(AGENT, "steps=10000 delay_ms=50")
    pid = (await async_wait_until(lambda: benchmark.read_calls(run.id)[3:]))[-1][2]
    target_worker = next(worker for worker in workers if worker.pid == pid)
    signalled = time.time()
    target_worker.send_signal(signal_number)
    later_calls = await async_wait_until(
        lambda: [call for call in benchmark.read_calls(run.id) if call[2] != pid]
    )
    await run.cancel()
    target_worker.kill()
    workers[workers.index(target_worker)] = benchmark.start_worker()
    return later_calls[0][3] - signalled


async def takeover(benchmark):
    workers = [benchmark.start_worker(), benchmark.start_worker()]
    async with asyncio.timeout(600), benchmark.create_client() as client:
        for signal_number, trials in [
            (signal.SIGTERM, 10),
            (signal.SIGKILL, 5),
            (signal.SIGSTOP, 2),
        ]:
            times = [
                await measure_one_takeover(benchmark, client, workers, signal_number)
                for _ in range(benchmark.scale_count(trials))
            ]
            spread = f"median {median(times):.2f} s, worst {max(times):.2f} s of {len(times)}"
            print(f"  {signal_number.name}: {spread}", flush=True)


async def chaos(benchmark):
    count, workers, outputs, kills = (
        benchmark.scale_count(1000),
        [benchmark.start_worker() for _ in range(3)],
        [],
        [],
    )

    async def kill_workers():
        for index in itertools.cycle(range(3)):
            await asyncio.sleep(3)
            workers[index].kill()
            kills.append(index)
            workers[index] = benchmark.start_worker()

    async def restart(service, after):
        await async_wait_until(lambda: len(outputs) >= after)
        await asyncio.to_thread(service.stop)
        await asyncio.to_thread(service.start)
        return count - len(outputs)

    async def execute_run(number):
        result = await client.run(AGENT, f"steps={STEPS} delay_ms=200", id=f"run-{number}")
        outputs.append(result.output)

    async with asyncio.timeout(900), benchmark.create_client() as client:
        await wait_for_workers(client, *workers)
        start, kill_task = time.perf_counter(), asyncio.create_task(kill_workers())
        restarts = [restart(benchmark.postgres, count / 5), restart(benchmark.temporal, count / 2)]
        unfinished_counts = (await asyncio.gather(*restarts, *map(execute_run, range(count))))[:2]
        kill_task.cancel()
        seconds = time.perf_counter() - start
        histories = [await (await client.get(f"run-{n}")).history() for n in range(count)]
    call_counts = Counter(id for _, id, _, _ in benchmark.read_calls())
    results = [event for history in histories for event in history if event.type == "tool_finished"]
    takeovers = sum(event.type == "run_resumed" for event in itertools.chain(*histories)) - count
    assert outputs == ["done"] * count and len(results) == count * STEPS
    assert all([event.seq for event in h] == [*range(1, len(h) + 1)] for h in histories), "a gap"
    assert max(call_counts.values()) == 1, "a call ran twice"
    assert all(result.call_id in call_counts for result in results if result.outcome == "ok")
    print(
        f"  {count:,} runs completed in {seconds:.0f} s, through {len(kills)} kills and "
        f"{takeovers} takeovers, with {unfinished_counts[0]} and {unfinished_counts[1]} "
        "unfinished after the restarts.\n"
        f"  No gap, and no call twice. Calls: {dict(Counter(r.outcome for r in results))}"
    )


LOCK_HOLDER_SCRIPT = """
import asyncio, sys
from outlast.journal import open_journal
async def hold():
    await (await open_journal(sys.argv[1])).try_acquire_lock("run")
    await asyncio.Event().wait()
asyncio.run(hold())
"""


async def partition(benchmark):
    """The machine is a network namespace, whose packets are dropped without a FIN."""
    name, local_address, remote_address = (
        f"outlast{os.getpid() % 100_000}",
        "198.18.77.1",
        "198.18.77.2",
    )

    def run_ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    run_ip(f"netns add {name}")
    try:
        run_ip(f"link add {name} type veth peer name far netns {name}")
        run_ip(f"address add {local_address}/30 dev {name}")
        run_ip(f"link set {name} up")
        run_ip(f"-n {name} address add {remote_address}/30 dev far")
        run_ip(f"-n {name} link set far up")
        with Postgres(also_on=local_address) as server:
            url = server.url().replace("127.0.0.1", local_address)
            journal = await open_journal(server.url())
            benchmark.spawn(
                "ip", "netns", "exec", name, sys.executable, "-c", LOCK_HOLDER_SCRIPT, url
            )
            async with asyncio.timeout(120):
                while not await journal.is_locked("run"):
                    await asyncio.sleep(0.1)
                run_ip(f"-n {name} address flush dev far")
                start = time.perf_counter()
                while not await journal.try_acquire_lock("run"):
                    await asyncio.sleep(0.1)
            print(f"  The lock was free after {time.perf_counter() - start:.1f} s")
            await journal.close()
    finally:
        run_ip(f"link delete {name}")
        run_ip(f"netns delete {name}")


def main():
    parts = {part.__name__: part for part in (throughput, takeover, chaos, partition)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["throughput", "takeover", "chaos"])
    parser.add_argument("--size", type=float, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    with (
        Postgres(fsync=True) as postgres,
        Temporal() as temporal,
        start_scripted_model() as model,
        tempfile.TemporaryDirectory() as directory,
    ):
        benchmark = BenchmarkCluster(postgres, temporal, model, Path(directory), arguments.size)
        for name in arguments.parts:
            print(name, flush=True)
            try:
                with benchmark.isolate_scenario():
                    asyncio.run(parts[name](benchmark))
            except BaseException:
                print((benchmark.directory / "stderr").read_text()[-5000:], file=sys.stderr)
                raise


if __name__ == "__main__":
    main()
