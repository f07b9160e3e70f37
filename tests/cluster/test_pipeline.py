"""The example pipeline on worker processes, killed with SIGKILL after each journal write."""

import sys
from contextlib import suppress
from pathlib import Path

import pytest

from examples.nightly_report import publish_report
from outlast import AsyncRuntime, UsageError
from outlast.core.events import RunQueued
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_start import build_start_event
from tests.cluster.support import async_wait_until, read_events_of_type
from tests.support.processes import OUTLAST, kill_process, start_process

pytestmark = [
    pytest.mark.xdist_group("cluster"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs signals"),
    pytest.mark.timeout(400),
]

TARGET = f"{Path(__file__).with_name('freezing_worker.py')}:publish_report"
RUN_IDS = [str(write_number) for write_number in range(1, 46)]


@pytest.fixture(params=["sqlite", "cluster"])
def location(request, tmp_path):
    """Return the journal's location, and Temporal's address."""
    if request.param == "sqlite":
        return str(tmp_path / "journal.db"), ""
    return request.getfixturevalue("postgres_url"), request.getfixturevalue("temporal").address


@pytest.fixture
def spawn_worker(location):
    processes = []

    def start(**env):
        env |= {"OUTLAST_JOURNAL": location[0], "OUTLAST_TEMPORAL": location[1]}
        command = *OUTLAST, "worker", "--agent", TARGET
        processes.append(start_process(*command, env=env, stdout=None, stderr=None))
        return processes[-1]

    yield start
    for process in processes:
        kill_process(process)


def get_prompt(request):
    return request["messages"][-1]["content"]


async def queue_run(runtime, run_id):
    """Create a run that this process does not drive."""
    companies = [f"Acme-{run_id}", f"Globex-{run_id}"]
    engine = await runtime.engine()
    if not engine.drives_runs:
        await runtime.start(publish_report, companies, run_id)
        return
    start_event = await build_start_event(RunConfig(publish_report), companies, "", {})
    await engine.get_log(run_id).create(start_event, RunQueued())


async def find_completed_ids(runtime):
    return {info.id for info in await runtime.list(len(RUN_IDS), status="completed")}


async def find_answered_prompts(runtime):
    prompts = set()
    for run_id in RUN_IDS:
        for info in await runtime.list(parent=run_id):
            child = await runtime.get(info.id)
            if await read_events_of_type(child, "model_replied"):
                prompts.add((await child.history())[0].prompt)
    return prompts


async def try_delete(runtime, run_id):
    """Return the deleted ids, or None if the run's worker has yet to release its lock."""
    with suppress(UsageError):
        return await runtime.delete(run_id)


def take_sent_reports():
    """Empty the outbox, so that a second copy shows even though it has the same name."""
    reports = [file.read_text() for file in Path().glob("outbox/*")]
    for file in Path().glob("outbox/*"):
        file.unlink()
    return reports


@pytest.mark.exhaustive
async def test_the_pipeline_survives_a_kill_after_every_write(
    location, spawn_worker, fake_provider
):
    fake_provider.script = [lambda request: f"<{get_prompt(request)}>"]
    async with AsyncRuntime(*location) as runtime:

        async def is_each_run_frozen_or_completed():
            frozen_ids = {file.name.removeprefix("frozen-") for file in Path().glob("frozen-*")}
            return frozen_ids | await find_completed_ids(runtime) == set(RUN_IDS)

        async def is_each_run_completed():
            return await find_completed_ids(runtime) == set(RUN_IDS)

        for run_id in RUN_IDS:
            await queue_run(runtime, run_id)
        worker = spawn_worker(FREEZE="1")
        await async_wait_until(is_each_run_frozen_or_completed, 180)
        kill_process(worker)
        assert not Path(f"frozen-{RUN_IDS[-1]}").exists(), "a run has more writes than RUN_IDS"
        answered_prompts = await find_answered_prompts(runtime)
        assert 0 < len(answered_prompts) < 5 * len(RUN_IDS)
        reports = take_sent_reports()
        fake_provider.requests.clear()

        spawn_worker()
        await async_wait_until(is_each_run_completed, 180)
        outputs = [(await (await runtime.get(run_id)).result()).output for run_id in RUN_IDS]
    assert sorted(reports + take_sent_reports()) == sorted(outputs)
    assert (
        len({output.replace(f"-{id}>", ">") for id, output in zip(RUN_IDS, outputs, strict=True)})
        == 1
    )
    assert fake_provider.requests
    assert answered_prompts.isdisjoint(map(get_prompt, fake_provider.requests))


async def test_a_worker_continues_a_fork_whose_source_is_deleted(
    client, start_worker, fake_provider
):
    fake_provider.script = ["Text."]
    await start_worker(publish_report)
    run = await client.start(publish_report, ["Acme"])
    assert (await run.result()).status == "waiting"
    fork = await run.fork(3)
    assert (await fork.result()).status == "waiting"
    await async_wait_until(lambda: try_delete(client, run.id))
    await fork.signal("publish")
    assert (await fork.result()).output == "Text."
    assert len(fake_provider.requests) == 5 and take_sent_reports() == ["Text."]
    assert len(await async_wait_until(lambda: try_delete(client, fork.id))) == 5
