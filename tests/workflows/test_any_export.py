"""The random workflows of test_any_workflow.py, replayed at each interruption and forked."""

import asyncio
import os
from itertools import count
from pathlib import Path

import pytest

from outlast import AsyncRuntime
from outlast.testing import replay
from tests.workflows.test_any_workflow import Scenario

SEED_COUNT = int(os.environ.get("WORKFLOW_SEEDS", "8"))


async def drive_to_completion(scenario, client):
    """Drive the run `root`, and replay its export each time that its driver has stopped."""
    signal_numbers = count()
    while True:
        runtime = AsyncRuntime(scenario.journal_path)
        await scenario.drive_until_interrupted(runtime)
        await runtime.close(wait=False)
        Path("run.jsonl").write_bytes(await client.export("root"))
        executions = scenario.executions.copy()
        result = await asyncio.to_thread(replay, scenario.definition, "run.jsonl")
        assert scenario.executions == executions
        if not await scenario.provide_input(client, signal_numbers):
            assert result.output == (await (await client.get("root")).result()).output
            return


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_any_run_is_replayed_and_forked(seed, tmp_path):
    scenario = Scenario(seed, tmp_path / "journal.db")
    async with AsyncRuntime(scenario.journal_path) as client:
        await drive_to_completion(scenario, client)
        run = await client.get("root")
        steps = (await run.state()).steps
        step_count = scenario.generator.randint(0, len(steps))
        retained = [step for step in list(steps.values())[:step_count] if not step.is_cancelled]
        Path("fork.jsonl").write_bytes(
            await client.export((await run.fork(step_count, id="fork")).id)
        )
    # A scenario drives the run `root`, so the fork gets that id in a journal without its source.
    export = Path("fork.jsonl").read_bytes()
    Path("fork.jsonl").write_bytes(export.replace(b'"run":"fork"', b'"run":"root"'))
    scenario.journal_path = tmp_path / "other.db"
    scenario.executions.clear()
    async with AsyncRuntime(scenario.journal_path) as client:
        await client.restore("fork.jsonl")
        await drive_to_completion(scenario, client)
    assert scenario.executions.keys().isdisjoint(step.id for step in retained)
