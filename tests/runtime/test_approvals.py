import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast import Runtime, UsageError, ask_user, tool
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
    summarize_turns,
)
from tests.support.environment import wait_until


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool(approval=True)
    def pay(amount: int, to: str = "shop") -> str:
        payments.append(amount)
        return f"paid {amount}"

    return pay


def test_a_pending_call_and_its_siblings_results_survive_a_restart(journal, pay, payments):
    count_calls = []
    count_tool = tool(lambda: count_calls.append(1), name="count")
    agent = create_scripted_agent(
        [create_tool_call("pay", amount=5), create_tool_call("count")],
        "done",
        tools=[pay, count_tool],
    )
    with Runtime(journal) as runtime:
        waiting = runtime.run(agent, "go")
    (pending,) = waiting.pending
    assert (waiting.status, pending.name, pending.arguments) == ("waiting", "pay", {"amount": 5})
    assert (payments, count_calls) == ([], [1])

    with Runtime(journal) as runtime:
        run = runtime.resume(agent, waiting.id)
        assert run.result().pending == [pending]
        run.approve(pending.call_id, by="finance")
        assert run.result().output == "done"
        (approval,) = filter_events(run, "call_approved")
    assert (payments, count_calls) == ([5], [1])
    assert approval.by == "finance" and approval.at > 0


def test_a_denial_reaches_the_model(runtime, pay, payments):
    agent = create_scripted_agent(create_tool_call("pay", amount=5), "Understood.", tools=[pay])
    run = runtime.start(agent, "go")
    run.deny(run.result().pending[0].call_id, "Too dear")
    assert run.result().output == "Understood."
    (result,) = list_call_results(get_last_request(agent))
    assert (result.outcome, payments) == ("denied", []) and "Too dear" in result.text


def test_an_approved_call_starts_while_another_call_is_running(
    runtime, second_runtime, pay, payments
):
    gate = BlockingTool()
    agent = create_scripted_agent(
        [create_tool_call("pay", amount=5), create_tool_call("hold")],
        "done",
        tools=[pay, gate.tool],
    )
    run = runtime.start(agent, "go")
    gate.wait()
    second_runtime.get(run.id).approve(filter_events(run, "approval_requested")[0].call_id)
    wait_until(lambda: payments)
    gate.opened.set()
    assert run.result().output == "done"


def test_an_approver_can_edit_the_arguments(runtime, pay, payments):
    agent = create_scripted_agent(create_tool_call("pay", amount=500), "done", tools=[pay])
    run = runtime.start(agent, "go")
    call_id = run.result().pending[0].call_id
    with pytest.raises(UsageError, match="don't fit pay"):
        run.approve(call_id, {"amount": "plenty"})
    assert run.status == "waiting"
    run.approve(call_id, {"amount": 50})
    run.result()
    assert payments == [50]
    assert '{"amount":50}' in list_call_results(get_last_request(agent))[0].text


def test_always_covers_that_tool_in_that_run(runtime, pay, payments):
    first = [create_tool_call("pay", amount=1), create_tool_call("pay", amount=2)]
    agent = create_scripted_agent(first, create_tool_call("pay", amount=3), "done", tools=[pay])
    run = runtime.start(agent, "go")
    run.approve(run.result().pending[0].call_id, always=True)
    assert run.result().output == "done"
    assert sorted(payments) == [1, 2, 3]
    assert runtime.run(agent, "go").status == "waiting"


async def is_large_amount(amount):
    return amount > 100


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 100,
        lambda amount, to: to == "shop" and amount > 100,
        lambda **arguments: arguments["amount"] > 100,
        lambda arguments: arguments["amount"] > 100,
        is_large_amount,
    ],
)
def test_a_rule_decides_from_the_converted_arguments(runtime, pay, payments, rule):
    calls = [create_tool_call("pay", amount=5), create_tool_call("pay", amount="500")]
    result = runtime.run(
        create_scripted_agent(calls, "done", tools=[tool(pay, approval=rule)]), "go"
    )
    assert payments == [5]
    assert [pending.arguments for pending in result.pending] == [{"amount": "500"}]


def test_a_rule_that_raises_requires_approval(runtime, pay, payments):
    agent = create_scripted_agent(
        create_tool_call("pay", amount=5), "done", tools=[tool(pay, approval=lambda a: 1 / 0)]
    )
    assert (runtime.run(agent, "go").status, payments) == ("waiting", [])


def test_invalid_arguments_do_not_request_approval(runtime, pay):
    assert (
        runtime.run(
            create_scripted_agent(create_tool_call("pay"), "Sorry.", tools=[pay]), "go"
        ).output
        == "Sorry."
    )


def test_deciding_an_unknown_or_decided_call_raises_and_writes_nothing(runtime, pay):
    run = runtime.start(
        create_scripted_agent(create_tool_call("pay", amount=5), "done", tools=[pay]), "go"
    )
    call_id = run.result().pending[0].call_id
    with pytest.raises(UsageError, match=f"Pending calls: {call_id}"):
        run.approve("call_unknown")
    run.approve(call_id)
    run.result()
    history_before = run.history()
    with pytest.raises(UsageError, match="already decided"):
        run.deny(call_id, "too late")
    assert run.history() == history_before


def test_exactly_one_of_two_concurrent_decisions_succeeds(runtime, second_runtime, pay, payments):
    agent = create_scripted_agent(create_tool_call("pay", amount=5), "done", tools=[pay])
    barrier = threading.Barrier(2, timeout=30)

    def decide(submit_decision, call_id):
        barrier.wait()
        try:
            submit_decision(call_id)
        except UsageError:
            return False
        return True

    for _ in range(5):
        payments.clear()
        run = runtime.start(agent, "go")
        call_id = run.result().pending[0].call_id
        second_handle = second_runtime.resume(agent, run.id)
        with ThreadPoolExecutor(2) as pool:
            approved, denied = pool.map(decide, [run.approve, second_handle.deny], [call_id] * 2)
        assert approved != denied
        assert (run if approved else second_handle).result().output == "done"
        assert payments == ([5] if approved else [])


def test_a_message_is_queued_until_the_pending_approval(runtime, pay):
    agent = create_scripted_agent(create_tool_call("pay", amount=5), "done", tools=[pay])
    run = runtime.start(agent, "go")
    call_id = run.result().pending[0].call_id
    run.send("Hurry")
    assert run.result().status == "waiting"
    run.approve(call_id)
    run.result()
    assert summarize_turns(get_last_request(agent)) == ["go", "calls pay", "results ok", "Hurry"]


def test_cancelling_a_waiting_run_closes_its_calls(runtime, pay, payments):
    run = runtime.start(
        create_scripted_agent(create_tool_call("pay", amount=5), "done", tools=[pay]), "go"
    )
    call_id = run.result().pending[0].call_id
    run.cancel()
    assert (run.result().status, run.result().pending) == ("cancelled", [])
    with pytest.raises(UsageError):
        run.approve(call_id)
    assert payments == []


def test_ask_user_waits_for_an_answer(runtime):
    agent = create_scripted_agent(
        create_tool_call("ask_user", question="Which city?"), "Sunny.", tools=[ask_user, add]
    )
    run = runtime.start(agent, "Weather?")
    (pending,) = run.result().pending
    assert (pending.reason, pending.arguments) == ("question", {"question": "Which city?"})
    run.send("Lima")
    assert run.result().output == "Sunny."
    assert list_call_results(get_last_request(agent))[0].text == "Lima"


def test_events_continue_when_the_watcher_approves_while_iterating(runtime, pay, payments):
    run = runtime.start(
        create_scripted_agent(
            create_tool_call("pay", amount=1),
            create_tool_call("pay", amount=2),
            "done",
            tools=[pay],
        ),
        "go",
    )
    run.result()
    for event in run.events():
        if event.type == "approval_requested":
            run.approve(event.call_id)
    assert (event.type, payments) == ("run_finished", [1, 2])
