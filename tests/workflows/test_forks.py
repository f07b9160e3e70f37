"""Forks, exports, imports and deletion of workflows' runs."""

import asyncio
import json
from datetime import timedelta
from pathlib import Path

import pytest

from outlast import Context, Runtime, StepError, UnknownRunError, UsageError, tool, workflow
from outlast.testing import skip_time
from tests.support.agents import create_scripted_agent, create_tool_call, echo_last_turn
from tests.support.environment import wait_until
from tests.support.processes import run_cli
from tests.workflows.support import Recorder

helper = create_scripted_agent(echo_last_turn, name="helper")


@workflow
async def ask(context, text: str) -> str:
    return (await context.run_agent(helper, text)).output


@workflow
async def team(context, text: str) -> list[str]:
    first = await context.run_workflow(ask, text)
    await context.sleep(3600)
    return [first.output, (await context.run_agent(helper, first.output)).output]


def start_sleeping(runtime, definition=team):
    run = runtime.start(definition, "a")
    wait_until(lambda: run.status == "waiting")
    return run


def test_a_fork_redoes_the_later_steps(runtime):
    recorder = Recorder()
    step = recorder.create_step("s")

    @workflow
    async def count(context, start: int) -> list[int]:
        return [await context.run_step(step, start + index) for index in range(3)]

    run = runtime.start(count, 0)
    assert run.result().output == [1, 2, 3]
    history = run.history()
    fork = run.fork(1)
    assert fork.result().output == [1, 4, 5]
    assert fork.fork(2).result().output == [1, 4, 6]
    assert run.fork(3).result().output == [1, 2, 3]
    assert run.fork(0, "10").result().output == [7, 8, 9]
    assert recorder.calls[3:] == ["s1", "s2", "s2", "s10", "s11", "s12"]
    assert run.history() == history
    for arguments, message in [
        ((4,), "Fork it at 0 to 3"),
        ((1, "10"), "fork at step 0"),
        ((0, "ten"), "The input of workflow 'count'"),
        ((1, None, "openai/x"), "has no model"),
    ]:
        with pytest.raises(UsageError, match=message):
            run.fork(*arguments)
    with pytest.raises(UsageError, match="must be validated"):
        runtime.get(run.id).fork(0, "10")


def test_a_fork_retains_a_concurrent_step_that_finished_last(runtime):
    calls = []
    has_finished = asyncio.Event()

    async def slow() -> int:
        await has_finished.wait()
        calls.append("slow")
        return len(calls)

    async def fast(is_last: bool) -> int:
        calls.append("fast")
        if is_last:
            has_finished.set()
        return len(calls)

    @workflow
    async def both(context) -> list[int]:
        async def run_chain():
            await context.run_step(fast, False)
            return await context.run_step(fast, True)

        return await asyncio.gather(context.run_step(slow), run_chain())

    run = runtime.start(both, None)
    assert run.result().output == [3, 2]
    assert run.fork(1).result().output == [3, 5]
    assert run.fork(2).result().output == [3, 6]


def test_a_fork_has_only_the_signals_that_its_steps_consumed(runtime):
    @workflow
    async def review(context) -> list[int]:
        return [await context.wait_for_signal("vote") for _ in range(2)]

    run = runtime.start(review, None)
    run.signal("vote", 1, idempotency_key="first")
    run.signal("vote", 2, idempotency_key="second")
    assert run.result().output == [1, 2]
    fork = run.fork(1)
    assert fork.result().status == "waiting"
    fork.signal("vote", 3, idempotency_key="second")
    assert fork.result().output == [1, 3]


def test_a_fork_restarts_the_timers_that_had_not_fired(runtime):
    @workflow
    async def limited(context) -> str:
        try:
            async with asyncio.timeout(3600):
                return await context.wait_for_signal("go")
        except TimeoutError:
            return "late"

    with skip_time() as clock:
        answered, expired = runtime.start(limited, None), runtime.start(limited, None)
        answered.signal("go", "early")
        assert (answered.result().output, expired.result().status) == ("early", "waiting")
        clock.advance(timedelta(days=1))
        assert expired.result().output == "late"
        for run in (answered, expired):
            fork = run.fork(1)
            assert fork.result().status == "waiting"
            assert fork.info().wake_at > clock.now.timestamp()
            fork.signal("go", "again")
            assert fork.result().output == "again"


def test_a_step_without_a_result_cannot_be_retained(runtime):
    @workflow
    async def pay(context) -> str:
        return await context.run_step(tool(lambda: "paid", name="pay", approval=True))

    run = runtime.start(pay, None)
    [pending] = run.result().pending
    with pytest.raises(UsageError, match=r"Step 1 \('pay'\).*fork at step 0"):
        run.fork(1)
    assert run.fork(0).result().pending[0].call_id != pending.call_id


def test_a_fork_never_continues_a_child_run_of_its_source(runtime):
    recorder = Recorder(failing=["s1"])
    step = recorder.create_step("s")

    @workflow
    async def child(context) -> int:
        return await context.run_step(step, 1)

    @workflow
    async def parent(context) -> int:
        try:
            return (await context.run_workflow(child)).output
        except StepError:
            await context.run_step(step, "cleanup")
            raise

    run = runtime.start(parent, None)
    assert run.outcome().status == "failed"
    export = runtime.export(run.id)
    recorder.failing.clear()
    assert run.fork(2).result().output == 3
    assert runtime.export(run.id) == export


def test_a_fork_retries_a_step_with_child_runs_of_its_own(runtime):
    errors = [ValueError("once")]

    async def consult(context: Context) -> str:
        result = await context.run_agent(helper, "a")
        if errors:
            raise errors.pop()
        return result.id

    @workflow
    async def parent(context) -> str:
        return await context.run_step(consult)

    run = runtime.start(parent, None)
    assert run.outcome().status == "failed"
    fork = run.fork(1)
    assert runtime.get(fork.result().output).info().parent == fork.id


def test_child_runs_are_deleted_with_the_last_run_that_has_them(runtime, tmp_path):
    with skip_time():
        run = runtime.start(team, "a")
        output = run.result().output
        request_count = len(helper.model.requests)
        fork = run.fork(2)
        assert fork.result().output == output
        assert len(helper.model.requests) == request_count + 1
        assert len(runtime.delete(run.id)) == 2
        assert fork.fork(1, id="second").result().output == output
    export = runtime.export(fork.id)
    assert export.count(b'{"outlast":') == 4
    assert len(runtime.delete("second")) == 2
    assert len(runtime.delete(fork.id)) == 4
    Path("run.jsonl").write_bytes(export)
    assert runtime.get(runtime.restore("run.jsonl"), team).result().output == output


def test_a_sleeping_run_moves_to_another_journal(runtime, tmp_path):
    with skip_time() as clock, Runtime(tmp_path / "other.db") as other:
        run = start_sleeping(runtime)
        Path("run.jsonl").write_bytes(runtime.export(run.id))
        other.restore("run.jsonl")
        assert other.get(run.id).info().wake_at == run.info().wake_at
        assert runtime.delete(older_than=timedelta(0)) == []
        assert len(runtime.delete(run.id)) == 3
        with pytest.raises(UnknownRunError):
            run.result()
        fork = other.get(run.id).fork(1)
        other.serve(team)
        wait_until(lambda: fork.status == "waiting")
        clock.advance(3600)
        wait_until(lambda: fork.status == "completed")
        assert other.get(run.id).status == "waiting"
        assert other.resume(team, run.id).result().output == ["re: a", "re: re: a"]
        assert len(other.delete(older_than=timedelta(0))) == 6


def test_an_agent_whose_tool_is_a_workflow_is_forked_and_deleted(runtime):
    call = create_tool_call("team", text="a")
    agent = create_scripted_agent(call, "done", tools=[team.as_tool()])
    with skip_time():
        run = runtime.start(agent, "Go")
        assert run.result().output == "done"
        assert run.fork(1, id="late").result().output == "done"
        assert run.fork(0, id="early").result().output == "done"
    assert [len(runtime.delete(id)) for id in (run.id, "late", "early")] == [1, 5, 5]
    assert len(runtime.delete(start_sleeping(runtime, agent).id)) == 4


def test_the_terminal_forks_a_workflow():
    Path("flow.py").write_text(
        "import os\n"
        "from outlast import workflow\n"
        "@workflow\n"
        "async def flow(context, count: int) -> list[int]:\n"
        "    return [await context.run_step(os.getpid) for _ in range(count)]\n"
    )
    first = run_cli("run", "--agent", "flow.py:flow", "--id", "r", "--json", "2").stdout
    second = run_cli("fork", "r", "1", "--json").stdout
    first_pids, second_pids = json.loads(first)["output"], json.loads(second)["output"]
    assert first_pids[0] == first_pids[1] == second_pids[0] != second_pids[1]
