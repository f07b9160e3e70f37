"""Workflows. They look up the receipt of a step in doubt, so each has exactly one right output."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from outlast import Agent, StepError, Tool, ToolCall, WorkflowContext, workflow
from outlast import events as e

from ..effects import collect_receipts
from ..tools import charge, fetch, fetch_unreliably, find_receipt, refund, transfer
from .base import Comparison, CompletedRun, Scenario, create_model

ITEM_COUNT = 6
BRANCH_COUNT = 2
VOTE_COUNT = 6
SLEEP_SECONDS = 0.05
NEVER = timedelta(days=1)

type Receipts = dict[str, str]


async def run_operation(context: WorkflowContext, operation: Tool, key: str) -> Receipts:
    try:
        return {key: await context.run_step(operation, key)}
    except StepError as error:
        if error.outcome != "unknown":
            raise
        return {key: await context.run_step(find_receipt, key)}


def build_clerk_reply(request):
    if request.step == 0:
        return ToolCall(transfer.name, {"key": request.turns[0].text})
    return "Transferred."


clerk = Agent("clerk", create_model(build_clerk_reply), [transfer])


@workflow
async def settle_branch(context: WorkflowContext, prefix: str) -> dict[str, str]:
    receipts = await run_operation(context, charge, f"{prefix}/charge")
    await context.sleep(SLEEP_SECONDS)
    receipts |= await run_operation(context, refund, f"{prefix}/refund")
    key = f"{prefix}/transfer"
    await context.run_agent(clerk, key)
    if receipt := await context.run_step(find_receipt, key):
        return receipts | {key: receipt}
    # After three crashes, the clerk is told that its call is in doubt, and does not repeat it.
    return receipts | await run_operation(context, transfer, key)


@workflow
async def settle_orders(context: WorkflowContext, run_id: str) -> dict[str, str]:
    receipts = await run_operation(context, fetch_unreliably, f"{run_id}/orders")

    async def settle_item(index: int) -> None:
        receipts.update(await run_operation(context, fetch, f"{run_id}/item-{index}/fetch"))
        receipts.update(await run_operation(context, charge, f"{run_id}/item-{index}/charge"))

    async def run_branch(index: int) -> None:
        result = await context.run_workflow(settle_branch, f"{run_id}/branch-{index}")
        receipts.update(result.output)

    await context.map(settle_item, range(ITEM_COUNT), max_concurrency=3)
    await context.map(run_branch, range(BRANCH_COUNT))
    return receipts | await run_operation(context, refund, f"{run_id}/refund")


def compare_orders(run: CompletedRun):
    receipts = collect_receipts(run.effects, run.id)
    yield Comparison("output", run.output, receipts)
    yield Comparison("operation count", len(receipts), 2 + 2 * ITEM_COUNT + 3 * BRANCH_COUNT)


@workflow
async def count_votes(context: WorkflowContext, run_id: str) -> dict:
    receipts, votes = {}, []
    reminder = asyncio.create_task(context.sleep(NEVER))
    for index in range(VOTE_COUNT):
        votes.append(await context.wait_for_signal("vote", timeout=NEVER))
        receipts |= await run_operation(context, charge, f"{run_id}/{index}/before")
        await (context.sleep if index % 2 else asyncio.sleep)(SLEEP_SECONDS)
        receipts |= await run_operation(context, charge, f"{run_id}/{index}/after")
    with suppress(TimeoutError):  # only a duplicate of a signal could arrive
        votes.append(await context.wait_for_signal("vote", timeout=SLEEP_SECONDS))
    return {"receipts": receipts, "votes": votes, "is_reminded": reminder.done()}


def compare_votes(run: CompletedRun):
    receipts = collect_receipts(run.effects, run.id)
    expected = {"receipts": receipts, "votes": list(range(VOTE_COUNT)), "is_reminded": False}
    yield Comparison("output", run.output, expected)
    yield Comparison("operation count", len(receipts), 2 * VOTE_COUNT)
    steps = run.snapshot.select_events(e.StepScheduled, run.id)
    yield Comparison("timer count", sum(step.kind == "timer" for step in steps), VOTE_COUNT + 1)
    times = {effect.key: effect.at for effect in run.effects}
    for index in range(VOTE_COUNT):
        before, after = (times.get(f"{run.id}/{index}/{name}", 0) for name in ("before", "after"))
        yield Comparison(f"sleep {index} ended early", after - before < SLEEP_SECONDS, False)


WORKFLOW = Scenario("workflow", lambda: settle_orders, compare_orders)
SIGNALS = Scenario("signals", lambda: count_votes, compare_votes, signal_count=VOTE_COUNT)
