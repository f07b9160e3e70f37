import asyncio
from pathlib import Path

import pytest

from outlast import Context, Runtime, StepError, tool, workflow
from outlast.testing import replay, skip_time
from tests.support.agents import create_scripted_agent, create_tool_call, echo_last_turn
from tests.workflows.support import Recorder

FILE = Path("run.jsonl")


@pytest.fixture
def record(tmp_path):
    """Return a function that exports a run, whose approvals and `go` signal it has supplied."""
    with skip_time(), Runtime(tmp_path / "journal.db") as runtime:

        def record_run(definition, value=None, is_continued=True):
            run = runtime.start(definition, value)
            while (result := run.outcome()).status == "waiting" and is_continued:
                if result.pending:
                    run.approve(result.pending[0].call_id)
                else:
                    run.signal("go", "now")
            FILE.write_bytes(runtime.export(run.id))
            return run

        record_run.runtime = runtime
        yield record_run


def create_pipeline(
    recorder, instructions="Help.", names="ab", value=1, suffix="", approval=True, has_wait=True
):
    helper = create_scripted_agent(echo_last_turn, name="helper", instructions=instructions)
    send = tool(recorder.create_step("send"), approval=approval)

    @workflow
    async def inner(context, text: str) -> str:
        await context.sleep(86_400)
        return (await context.run_agent(helper, text)).output

    @workflow
    async def pipeline(context, items: list[str]) -> str:
        results = await context.map(lambda item: context.run_workflow(inner, item), items)
        for name in names:
            await context.run_step(recorder.create_step(name), value)
        await asyncio.to_thread(int)
        if has_wait:
            await context.wait_for_signal("go")
        await context.run_step(send, 0)
        return ", ".join(result.output for result in results) + suffix

    return pipeline, helper


def test_a_replay_executes_no_step_model_or_timer(record):
    record(create_pipeline(Recorder())[0], ["x", "y"])
    recorder = Recorder()
    pipeline, helper = create_pipeline(recorder)
    assert replay(pipeline, FILE).output == "re: x, re: y"
    assert recorder.calls == helper.model.requests == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": 2}, "at step 3: the step (- recorded, + today)\n- a(value=1)\n+ a(value=2)"),
        ({"names": "ba"}, "at step 3: the step (- recorded, + today)\n- a(value=1)\n+ b(value=1)"),
        ({"names": "acb"}, "- b(value=1)\n+ c(value=1)"),
        ({"names": "a"}, "- b(value=1)\n+ wait_for_signal('go')"),
        ({"has_wait": False}, "- wait_for_signal('go')\n+ send(value=0)"),
        ({"suffix": "!"}, '- returns "re: x, re: y"\n+ returns "re: x, re: y!"'),
        ({"suffix": 1}, "+ raises TypeError"),
        ({"approval": False}, "- waits for approval of send(value=0)\n+ runs send(value=0)"),
        ({"instructions": "Hinder."}, "'inner' differs at step 2: sub-agent 'helper' differs"),
    ],
)
def test_a_changed_workflow_is_reported(record, change, message):
    record(create_pipeline(Recorder())[0], ["x", "y"])
    with pytest.raises(AssertionError, match="workflow 'pipeline' differs") as error:
        replay(create_pipeline(Recorder(), **change)[0], FILE)
    assert message in str(error.value)


def test_an_argument_that_became_a_keyword_is_the_same_step(record):
    step = Recorder().create_step("s")

    def create_workflow(*args, **kwargs):
        @workflow
        async def single(context) -> int:
            return await context.run_step(step, *args, **kwargs)

        return single

    record(create_workflow(1))
    replay(create_workflow(value=1), FILE)
    with pytest.raises(AssertionError, match="value=2"):
        replay(create_workflow(value=2), FILE)


def test_named_steps_are_executed_and_compared(record):
    record(create_pipeline(Recorder())[0], [])
    recorder = Recorder()
    pipeline, _ = create_pipeline(recorder)
    replay(pipeline, FILE, run_tools=["a", "b"])
    assert recorder.calls == ["a1", "b1"]
    with pytest.raises(AssertionError, match=r"the result of a \(.*\n- 1\n\+ 3"):
        replay(pipeline, FILE, run_tools="a")


def test_a_waiting_run_and_its_fork_are_replayed(record):
    pipeline, _ = create_pipeline(Recorder())
    run = record(pipeline, ["x"], is_continued=False)
    assert replay(pipeline, FILE).status == "waiting"
    FILE.write_bytes(record.runtime.export(record.runtime.get(run.id).fork(2).id))
    assert replay(pipeline, FILE).status == "interrupted"
    with pytest.raises(AssertionError, match="of the workflow 'pipeline', not the agent"):
        replay(create_scripted_agent(name="pipeline"), FILE)


def test_a_failure_its_retry_and_a_race_are_replayed(record):
    recorder = Recorder(failing=["s1"])
    step = recorder.create_step("s")

    @workflow
    async def fragile(context) -> int:
        async with asyncio.timeout(60):
            try:
                return await context.run_step(step, 1)
            except StepError:
                await context.run_step(step, "cleanup")
                raise

    run = record(fragile)
    assert replay(fragile, FILE).status == "failed"
    recorder.failing.clear()
    assert record.runtime.resume(fragile, run.id).result().output == 3
    FILE.write_bytes(record.runtime.export(run.id))
    assert replay(fragile, FILE).output == 3


def test_an_agent_whose_tool_is_a_workflow_is_replayed(record):
    def create_agent(**change):
        pipeline, _ = create_pipeline(Recorder(), has_wait=False, **change)
        call = create_tool_call("pipeline", items=["x"])
        return create_scripted_agent(call, "done", tools=[pipeline.as_tool()])

    record(create_agent(), "Go")
    assert replay(create_agent(), FILE).output == "done"
    with pytest.raises(AssertionError, match="workflow 'pipeline' differs at step 2"):
        replay(create_agent(value=2), FILE)


def test_child_runs_have_their_recorded_budget_and_a_step_runs_its_own(record):
    call = create_tool_call("look")
    looper = create_scripted_agent(lambda _: call, tools=[tool(lambda: "x" * 400, name="look")])
    helper = create_scripted_agent(echo_last_turn, name="helper")

    async def consult(context: Context) -> str:
        return (await context.run_agent(helper, "x")).output

    @workflow(max_tokens=1000)
    async def limited(context) -> list[str]:
        answer = await context.run_step(consult)
        results = await context.map(lambda text: context.run_agent(looper, text), "ab")
        return [answer, *(result.status for result in results)]

    record(limited)
    assert replay(limited, FILE, run_tools=True).output == ["re: x", "stopped", "stopped"]
