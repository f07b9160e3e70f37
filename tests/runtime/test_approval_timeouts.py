from datetime import timedelta

import pytest

from outlast import Agent, UsageError, tool
from outlast.testing import replay, skip_time
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.support.environment import wait_until


@pytest.fixture
def clock():
    with skip_time() as clock:
        yield clock


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool(approval=True, approval_timeout=timedelta(hours=1))
    def pay(amount: int) -> str:
        payments.append(amount)
        return "paid"

    return pay


@pytest.fixture
def agent(pay):
    return create_scripted_agent(create_tool_call("pay", amount=5), "done", tools=[pay])


def test_an_approval_in_time_runs_the_call(runtime, clock, agent, payments):
    run = runtime.start(agent, "Pay")
    [pending] = run.result().pending
    assert run.info().wake_at == pending.expires_at
    assert pending.expires_at == pytest.approx(clock.now.timestamp() + 3600, abs=120)
    clock.advance(timedelta(minutes=30))
    run.approve(pending.call_id)
    assert (run.result().status, payments, run.info().wake_at) == ("completed", [5], None)


def test_a_serving_runtime_denies_an_expired_approval(
    runtime, second_runtime, clock, agent, payments
):
    run = runtime.get(runtime.run(agent, "Pay").id)
    second_runtime.serve(agent)
    clock.advance(timedelta(hours=1))
    wait_until(lambda: run.status == "completed")
    [result] = list_call_results(get_last_request(agent))
    assert (result.outcome, payments) == ("denied", [])
    assert "Nobody approved this call in time" in result.text


def test_a_late_approval_is_refused_though_no_process_served_the_run(
    runtime, clock, agent, payments
):
    run = runtime.start(agent, "Pay")
    [pending] = run.result().pending
    clock.advance(timedelta(hours=1))
    with pytest.raises(UsageError, match="expired at"):
        runtime.get(run.id).approve(pending.call_id)
    assert (run.result().status, payments) == ("completed", [])


def test_an_approval_expires_while_another_call_runs(runtime, clock, pay):
    blocker = BlockingTool()
    calls = [create_tool_call("pay", amount=5), create_tool_call("hold")]
    run = runtime.start(create_scripted_agent(calls, "done", tools=[pay, blocker.tool]), "Pay")
    blocker.wait()
    clock.advance(timedelta(hours=1))
    [denial] = wait_until(lambda: filter_events(run, "call_denied"))
    blocker.opened.set()
    assert denial.expired and run.result().status == "completed"


def test_the_approval_of_a_sub_agent_expires(runtime, clock, agent, payments):
    call = create_tool_call("agent", prompt="Pay")
    lead = create_scripted_agent(call, "finished", name="lead", tools=[agent.as_tool()])
    run = runtime.start(lead, "Go")
    [pending] = run.result().pending
    assert run.info().wake_at == pending.expires_at
    runtime.serve(lead)
    clock.advance(timedelta(hours=1))
    wait_until(lambda: run.status == "completed")
    assert payments == []


def test_a_run_with_an_expired_approval_replays(runtime, clock, agent, tmp_path):
    run = runtime.start(agent, "Pay")
    run.result()
    clock.advance(timedelta(hours=1))
    run.result()
    (file := tmp_path / "run.jsonl").write_bytes(runtime.export(run.id))
    assert replay(agent, file).output == "done"


@pytest.mark.parametrize(
    "options",
    [{"approval_timeout": 5}, *({"approval": True, "approval_timeout": t} for t in (0, "1h"))],
)
def test_an_invalid_timeout_is_refused(options):
    with pytest.raises(UsageError, match="approval_timeout"):
        Agent("agent", tools=[tool(lambda: "", name="pay", **options)])
