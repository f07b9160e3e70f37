"""Seeded random workflows, interrupted at random. WORKFLOW_SEEDS sets the number of seeds."""

import asyncio
import os
import random
from collections import Counter
from itertools import count

import pytest

from outlast import AsyncRuntime, Context, StepError, tool, workflow
from outlast.system import clock

SEED_COUNT = int(os.environ.get("WORKFLOW_SEEDS", "25"))
LEAF_KINDS = ["step", "step", "step", "retry", "error", "approval", "sleep", "signal", "timeout"]
BRANCH_KINDS = ["sequence", "gather", "group", "race", "semaphore", "map", "deadline", "child"]


def generate_program(generator, depth, numbers):
    """Return a tree of [kind, number, children]."""
    if not depth or (depth < 3 and generator.random() < 0.2):
        return [generator.choice(LEAF_KINDS), next(numbers), []]
    children = [
        generate_program(generator, depth - 1, numbers) for _ in range(generator.randint(2, 3))
    ]
    return [generator.choice(BRANCH_KINDS), next(numbers), children]


class Scenario:
    def __init__(self, seed, journal_path):
        self.generator = random.Random(seed)
        self.program = generate_program(self.generator, 3, count())
        self.journal_path = journal_path
        self.executions = Counter()
        self.traces = []
        """For each execution of a workflow's function: its run, and the values that it saw."""
        self.definition = workflow(self.execute)

    async def compute(self, context: Context, number: int) -> str:
        self.executions[context.call_id] += 1
        for _ in range(self.generator.randrange(6)):
            await asyncio.sleep(0)
        if number < 0:
            raise ValueError(context.call_id)
        return f"{context.call_id}/{self.executions[context.call_id]}"

    async def execute(self, context, program: list) -> list:
        trace = []
        self.traces.append((context.run_id, trace))

        async def evaluate(node):
            value = await self.evaluate(context, node, evaluate)
            trace.append([node[1], value])
            return value

        return [await evaluate(program), list(trace)]

    async def evaluate(self, context, node, evaluate):
        kind, number, children = node
        # Few distinct arguments, so that concurrent branches make identical calls.
        argument = number % 3
        match kind:
            case "step":
                return await context.run_step(self.compute, argument)
            case "retry":
                return await context.run_step(tool(self.compute, on_crash="retry"), argument)
            case "approval":
                return await context.run_step(tool(self.compute, approval=True), argument)
            case "error":
                with pytest.raises(StepError) as raised:
                    await context.run_step(self.compute, -1)
                return raised.value.message
            case "sleep":
                return await context.sleep(1000 * argument)
            case "signal" | "timeout":
                try:
                    return await context.wait_for_signal(
                        "item", 1500 if kind == "timeout" else None
                    )
                except TimeoutError:
                    return "timeout"
            case "sequence":
                return [await evaluate(child) for child in children]
            case "gather":
                return await asyncio.gather(*map(evaluate, children))
            case "group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(evaluate(child)) for child in children]
                return [task.result() for task in tasks]
            case "race":
                tasks = [asyncio.create_task(evaluate(child)) for child in children]
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    return [task.result() if task.done() else "lost" for task in tasks]
                finally:
                    for task in tasks:
                        task.cancel()
            case "semaphore":
                semaphore = asyncio.Semaphore(1 + number % 2)

                async def evaluate_limited(child):
                    async with semaphore:
                        return await evaluate(child)

                return await asyncio.gather(*map(evaluate_limited, children))
            case "map":
                return await context.map(evaluate, children, max_concurrency=2)
            case "deadline":
                try:
                    async with asyncio.timeout(1200):
                        return [await evaluate(child) for child in children]
                except TimeoutError:
                    return "deadline"
            case "child":
                program = ["gather", number, children]
                return (await context.run_workflow(self.definition, program)).output[0]

    async def drive_until_interrupted(self, runtime):
        """Drive the run, and stop its driver as a crash would once it has made enough writes."""
        engine = await runtime.engine()
        append, write_limit = engine.journal.append, self.generator.randrange(2, 25)
        write_numbers, crashed = count(), asyncio.Event()

        async def append_or_crash(*arguments):
            if next(write_numbers) >= write_limit:
                crashed.set()
                await asyncio.Event().wait()
            return await append(*arguments)

        run = await runtime.start(self.definition, self.program, id="root", replay=False)
        engine.journal.append = append_or_crash
        waits = [
            asyncio.create_task(item) for item in (crashed.wait(), engine.wait_until_idle(run.id))
        ]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()

    async def provide_input(self, runtime, signal_numbers):
        """Give the run one random thing that it waits for. Return False once it has completed."""
        engine = await runtime.engine()
        log = await engine.load_log("root")
        assert log.state.status != "failed", log.state.reason
        if log.state.status != "waiting":
            return log.state.status != "completed"
        if log.state.pending and self.generator.random() < 0.7:
            pending = self.generator.choice(log.state.pending)
            await (await runtime.get("root")).approve(pending.call_id)
        elif log.state.last_wait.wake_at and self.generator.random() < 0.5:
            clock.advance(log.state.last_wait.wake_at - clock.get_time() + 1)
        else:
            infos = [log.info, *await runtime.list(prefix="sub_", status="waiting")]
            run = await runtime.get(self.generator.choice(infos).id)
            await run.signal("item", next(signal_numbers))
        return True


def list_leaves(value):
    return (
        [leaf for item in value for leaf in list_leaves(item)]
        if isinstance(value, list)
        else [value]
    )


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_an_interrupted_workflow_agrees_with_its_journal(seed, tmp_path):
    scenario = Scenario(seed, tmp_path / "journal.db")
    signal_numbers = count()
    async with AsyncRuntime(scenario.journal_path) as client:
        while True:
            runtime = AsyncRuntime(scenario.journal_path)
            await scenario.drive_until_interrupted(runtime)
            await runtime.close(wait=False)
            if not await scenario.provide_input(client, signal_numbers):
                break
        run_ids = ["root", *(info.id for info in await client.list(prefix="sub_"))]
        histories = {id: await (await client.get(id)).history() for id in run_ids}
        output, trace = (await (await client.get("root")).result()).output

    # Every execution saw a prefix of the values of the last one, in the same order.
    final_traces = dict(scenario.traces)
    assert final_traces["root"][: len(trace)] == trace
    for run_id, values in scenario.traces:
        longest = max((item for id, item in scenario.traces if id == run_id), key=len)
        assert values == longest[: len(values)]
    recorded_values = {None, "lost", "timeout", "deadline"}
    for events in histories.values():
        finished_ids, start_counts = set(), Counter()
        for event in events:
            if event.type in ("tool_started", "tool_finished"):
                assert event.call_id not in finished_ids
            if event.type == "tool_started":
                start_counts[event.call_id] += 1
            elif event.type == "tool_finished":
                finished_ids.add(event.call_id)
                recorded_values |= {event.output.strip('"'), (event.details or {}).get("message")}
        assert all(scenario.executions.pop(id, 0) <= limit for id, limit in start_counts.items())
        sent = [event.value for event in events if event.type == "signal_sent"]
        results = [event for event in events if event.type == "tool_finished"]
        consumed = [item.output for item in results if (item.name, item.outcome) == ("item", "ok")]
        assert consumed == sent[: len(consumed)]
    assert not scenario.executions, "a step executed without a journaled start"
    leaves = list_leaves(output)
    assert {str(leaf) if isinstance(leaf, int) else leaf for leaf in leaves} <= recorded_values
    unique_leaves = [leaf for leaf in leaves if leaf not in (None, "lost", "timeout", "deadline")]
    assert len(unique_leaves) == len(set(unique_leaves))
