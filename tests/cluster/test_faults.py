"""Real worker and script processes that are killed, frozen or disconnected."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from outlast import AsyncRuntime
from outlast.runtime.temporal import client as temporal_module
from tests.cluster import agent as agent_file
from tests.cluster.agent import agent
from tests.cluster.support import async_wait_until, read_events_of_type, read_outcomes
from tests.support.processes import OUTLAST, run_process
from tests.support.services import PASSWORD, Postgres, Temporal, find_free_port

pytestmark = [
    pytest.mark.xdist_group("cluster"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs signals"),
]

AGENT = f"{agent_file.__file__}:agent"


@pytest.fixture
def spawn_cli(postgres_url, monkeypatch):
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    processes = []

    def start(*arguments, **env):
        processes.append(subprocess.Popen([*OUTLAST, *arguments], env=os.environ | env))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def spawn_worker(spawn_cli, temporal):
    def start(*options, address=temporal.address, **env):
        return spawn_cli("worker", "--agent", AGENT, "--temporal", address, *options, **env)

    return start


def read_calls():
    """Return each call so far, as (number, process id)."""
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def release_calls():
    Path("go").touch()


async def run_cli(*arguments):
    return await asyncio.to_thread(run_process, *OUTLAST, *arguments)


async def stop_process(process, signal_number=signal.SIGTERM):
    process.send_signal(signal_number)
    return await asyncio.to_thread(process.wait, 60)


@pytest.mark.exhaustive
async def test_a_killed_script_is_resumed_with_another_data_directory(spawn_cli, tmp_path):
    script = spawn_cli("run", "--agent", AGENT, "--id", "r", "Count", OUTLAST_HOME=str(tmp_path))
    await async_wait_until(read_calls)
    async with AsyncRuntime() as runtime:
        run = await runtime.get("r")
        assert await run.status == "running"
        script.kill()
        assert (await run.result()).status == "interrupted"
        release_calls()
        assert (await (await runtime.resume(agent, "r")).result()).output == "done"
    assert read_calls() == [(0, script.pid), (1, os.getpid()), (2, os.getpid())]


async def test_another_worker_resumes_a_killed_workers_run(client, spawn_worker):
    first = spawn_worker()
    run = await client.start(agent, "Count")
    await async_wait_until(read_calls)
    second = spawn_worker()
    await stop_process(first, signal.SIGKILL)
    assert await run.status == "running"
    release_calls()
    assert (await run.result()).output == "done"
    assert read_calls() == [(0, first.pid), (1, second.pid), (2, second.pid)]
    assert await read_outcomes(run) == ["unknown", "ok", "ok"]


@pytest.mark.exhaustive
async def test_sigterm_drains_and_a_second_signal_does_not_wait(client, spawn_worker, capfd):
    stderr_chunks = []

    def is_draining():
        stderr_chunks.append(capfd.readouterr().err)
        return "Handing the runs over" in "".join(stderr_chunks)

    first = spawn_worker()
    run = await client.start(agent, "Count")
    await async_wait_until(read_calls)
    first.terminate()
    await async_wait_until(is_draining)
    release_calls()
    assert await asyncio.to_thread(first.wait, 60) == 0
    assert read_calls() == [(0, first.pid)] and await read_outcomes(run) == ["ok"]
    assert "Traceback" not in "".join(stderr_chunks) + capfd.readouterr().err

    Path("go").unlink()
    stderr_chunks.clear()
    second = spawn_worker()
    await async_wait_until(lambda: read_calls()[1:])
    second.terminate()
    await async_wait_until(is_draining)
    assert await stop_process(second) == -signal.SIGTERM


@pytest.mark.exhaustive
@pytest.mark.parametrize("when", ["in a call", "before the call"])
async def test_a_frozen_worker_writes_nothing_and_starts_nothing(client, spawn_worker, when):
    if when == "in a call":
        frozen = spawn_worker("--concurrency", "2")  # its one open poll receives a retry
    else:
        frozen = spawn_worker("--concurrency", "1", FREEZE_BEFORE_CALL="yes")
    run = await client.start(agent, "Count")
    await async_wait_until(lambda: read_events_of_type(run, "tool_started"))
    if when == "in a call":
        await async_wait_until(read_calls)
        frozen.send_signal(signal.SIGSTOP)
    _, status = await asyncio.to_thread(os.waitpid, frozen.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status)
    other = spawn_worker()
    await async_wait_until(lambda: (1, other.pid) in read_calls())

    # It resumes during the other worker's run, with the retries that it received while frozen.
    journal = (await client.engine()).journal
    holder_query = "SELECT pid FROM pg_locks WHERE locktype = 'advisory'"
    previous_holders = await journal._query(holder_query)
    frozen.send_signal(signal.SIGCONT)

    async def has_lock_moved():
        return await journal._query(holder_query) not in ([], previous_holders)

    await async_wait_until(has_lock_moved)
    release_calls()
    assert (await run.result()).output == "done"
    assert await stop_process(frozen) == 0
    frozen_calls = [(0, frozen.pid)] if when == "in a call" else []
    assert read_calls() == [*frozen_calls, (1, other.pid), (2, other.pid)]
    assert await read_outcomes(run) == ["unknown", "ok", "ok"]
    assert len(await read_events_of_type(run, "run_resumed")) == 2


@pytest.mark.exhaustive
async def test_runs_survive_restarts_of_both_services(spawn_worker, monkeypatch):
    with Postgres() as postgres, Temporal() as temporal:
        workers = [
            spawn_worker(address=temporal.address, OUTLAST_JOURNAL=postgres.url()) for _ in "ab"
        ]
        async with AsyncRuntime(postgres.url(), temporal.address) as client:
            run = await client.start(agent, "Count")
            result = asyncio.create_task(run.result())
            await async_wait_until(read_calls)
            cluster = (await client.engine()).cluster

            async def has_two_workers():
                return len(await cluster.list_workers("counter")) == 2

            await async_wait_until(has_two_workers)
            temporal.stop()
            # The outage lasts longer than the heartbeat timeout.
            monkeypatch.setattr(temporal_module, "_RPC_TIMEOUT", timedelta(seconds=7))
            late = await client.start(agent, "Started while Temporal is down")
            await asyncio.to_thread(temporal.start)
            await async_wait_until(lambda: read_calls()[1:])
            postgres.stop()
            release_calls()
            await asyncio.to_thread(postgres.start)
            assert (await result).output == (await late.result()).output == "done"
            assert await read_outcomes(run) == await read_outcomes(late) == ["ok"] * 3
        assert sorted(number for number, _ in read_calls()) == [0, 0, 1, 1, 2, 2]
    assert await asyncio.gather(*map(stop_process, workers)) == [0, 0]  # with both services stopped


@pytest.mark.exhaustive
async def test_the_cli_submits_runs_to_a_worker(spawn_worker, temporal, monkeypatch):
    release_calls()
    worker = spawn_worker()
    monkeypatch.setenv("OUTLAST_TEMPORAL", temporal.address)
    result = await run_cli("run", "--agent", AGENT, "--json", "Count")
    assert json.loads(result.stdout)["output"] == "done"
    assert {pid for _, pid in read_calls()} == {worker.pid}


@pytest.mark.exhaustive
async def test_doctor_checks_both_services(postgres_url, temporal, fake_provider, monkeypatch):
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    for address, mark in [(temporal.address, "✓"), (f"127.0.0.1:{find_free_port()}", "✗")]:
        monkeypatch.setenv("OUTLAST_TEMPORAL", address)
        report = (await run_cli("doctor")).stdout
        assert "✓ Journal" in report and f"{mark} Temporal" in report and PASSWORD not in report


@pytest.mark.exhaustive
async def test_the_worker_reports_missing_configuration(postgres_url, monkeypatch):
    assert "--temporal HOST:PORT" in (await run_cli("worker")).stderr
    monkeypatch.setenv("OUTLAST_JOURNAL", postgres_url)
    result = await run_cli(
        "worker", "--agent", AGENT, "--temporal", f"127.0.0.1:{find_free_port()}"
    )
    assert result.returncode == 1 and "that the server is running" in result.stderr
    assert PASSWORD not in result.stderr and "Traceback" not in result.stderr
