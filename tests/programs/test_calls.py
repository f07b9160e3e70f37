"""A program's calls have the checks, options and `Context` of the agent's own."""

import copy
import dataclasses
from pathlib import Path

import pytest

from outlast import (
    Context,
    Middleware,
    RunError,
    Runtime,
    ToolResult,
    Verdict,
    ask_user,
    check_call,
    tool,
)
from outlast.testing import replay, skip_time
from tests.programs.support import create_agent, list_child_ids, run_program
from tests.support.agents import add, create_scripted_agent, create_tool_call, get_last_request


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool(approval=lambda amount: amount > 10)
    def pay(amount: float) -> float:
        payments.append(amount)
        return amount

    return pay


def test_a_program_waits_with_its_clock_and_entropy_journaled(journal, pay, payments):
    code = """
        import datetime, os, random, time
        values = [random.random(), time.time() / 1e10, os.urandom(1)[0] / 256]
        stamp = datetime.datetime.now().microsecond / 1e6
        print("before")
        await asyncio.gather(*[pay(value) for value in [*values, stamp]])
        await pay(100) + await pay(1)
    """
    with Runtime(journal) as runtime:
        (pending,) = runtime.run(create_agent(code, tools=[pay]), "Go", id="r").pending
    assert (pending.name, pending.arguments, len(payments)) == ("pay", {"amount": 100}, 4)
    with Runtime(journal) as runtime:
        runtime.get("r").approve(pending.call_id)
    with Runtime(journal) as runtime:
        result = runtime.resume(create_agent(code, tools=[pay]), "r").result()
    assert (result.output, payments[4:]) == ("before\n101.0", [100, 1])


def test_each_program_has_its_own_entropy():
    code = "import random\nrandom.random()"
    assert run_program(code) != run_program(code)


def test_calls_are_denied_edited_and_expire(runtime, pay, payments):
    code = "await asyncio.gather(pay(20), pay(30), pay(40), return_exceptions=True)"
    with skip_time() as clock:
        agent = create_agent(code, tools=[tool(pay, approval_timeout=3600)])
        run = runtime.start(agent, "Go")
        by_amount = {item.arguments["amount"]: item.call_id for item in run.result().pending}
        run.deny(by_amount[20], "Too much")
        run.approve(by_amount[30], arguments={"amount": 3})
        assert len(run.result().pending) == 1
        clock.advance(3601)
        output = runtime.resume(agent, run.id).result().output
    assert payments == [3]
    assert output.count("PermissionError") == 2 and "Too much" in output and "in time" in output
    assert "A person changed the call pay(amount=30) to pay(amount=3)." in output


def test_always_covers_later_programs_of_the_run(runtime, pay, payments):
    agent = create_agent("await pay(20) + await pay(30)", "await pay(40)", tools=[pay])
    run = runtime.start(agent, "Go")
    run.approve(run.result().pending[0].call_id, always=True)
    assert (run.result().output, payments) == ("40.0", [20, 30, 40])
    assert runtime.run(agent, "Go").status == "waiting"


def test_a_question_and_a_sub_agent_wait_through_the_agent(runtime, pay, payments):
    script = create_tool_call("pay", amount=50), "Paid"
    clerk = create_scripted_agent(*script, name="clerk", tools=[pay])
    code = "[await ask_user('How many?'), await clerk('Pay')]"
    run = runtime.start(create_agent(code, tools=[ask_user, clerk.as_tool()]), "Go")
    assert run.result().pending[0].reason == "question"
    run.send("5")
    run.approve(run.result().pending[0].call_id)
    assert (run.result().output, payments) == ('["5","Paid"]', [50])


def test_a_call_gets_the_context_of_the_agent(runtime):
    def describe(context: Context) -> list:
        first_text = context.history[0].text
        names = [context.run_id, context.scope.run_id, context.agent_name]
        return [*names, context.deps, context.metadata["user"], first_text]

    agent = create_agent("await describe()", tools=[describe], deps_factory=lambda metadata: "db")
    result = runtime.run(agent, "Go", id="r", metadata={"user": "ana"})
    assert result.output == '["r","r","agent","db","ana","Go"]'


def test_a_disabled_tool_is_hidden_and_its_recorded_calls_replay(runtime, pay, payments):
    roles = {"is_staff": True}
    tools = [
        tool(pay, enabled=lambda context: context.deps["is_staff"]),
        tool(add, enabled=False),
    ]
    agent = create_agent("await pay(1)\nawait pay(20)", "await pay(2)", tools=tools)
    run = runtime.start(agent, "Go", deps=roles)
    (pending,) = run.result().pending
    description = get_last_request(agent).tools[0].description
    assert "def pay(" in description and "def add(" not in description
    roles["is_staff"] = False
    run.approve(pending.call_id)
    assert "no tool named 'pay'" in run.result().output and payments == [1]
    assert "def pay(" not in get_last_request(agent).tools[0].description
    Path("run.jsonl").write_bytes(runtime.export(run.id))
    assert replay(agent, "run.jsonl", deps={"is_staff": True}).output == run.result().output


def test_a_call_is_retried():
    attempts = []

    @tool(retries=1)
    def connect() -> int:
        attempts.append(1)
        return 1 // (len(attempts) - 1)

    assert run_program("await connect()", [connect]) == "1"


def test_guardrails_reject_a_call_or_stop_the_agent(runtime, pay, payments):
    @check_call
    def limit(call):
        amount = call.arguments.get("amount")
        return {2: "Not two.", 3: Verdict("stop", "Never three.")}.get(amount)

    code = """
        try:
            await pay(await pay(1) + 1)
        except PermissionError as error:
            print(error)
    """
    assert "Not two." in run_program(code, [pay], guardrails=[limit])
    agent = create_agent("await pay(3)\nawait pay(4)", tools=[pay], guardrails=[limit])
    result = runtime.run(agent, "Go")
    assert result.status == "stopped"
    assert result.reason == "Guardrail limit stopped the run. Never three."
    assert (payments, len(agent.model.requests)) == ([1], 1)


def test_a_guardrail_that_raises_fails_the_run_until_it_is_fixed(runtime, pay, payments):
    broken_amounts = {2}

    @check_call
    def check(call):
        assert call.arguments.get("amount") not in broken_amounts

    agent = create_agent("await pay(1) + await pay(2)", tools=[pay], guardrails=[check])
    with pytest.raises(RunError, match="Guardrail check raised"):
        runtime.run(agent, "Go", id="r")
    broken_amounts.clear()
    assert (runtime.resume(agent, "r").result().output, payments) == ("3.0", [1, 2])


def test_middleware_rewrites_calls_and_results(runtime, pay, payments):
    names = []

    class Rewriter(Middleware):
        async def wrap_tool_call(self, call, context, call_next):
            names.append(call.name)
            if call.name == "add":
                return ToolResult("[9]")
            if call.name == "pay":
                call = copy.replace(call, arguments={"amount": 50})
            result = await call_next(call)
            return dataclasses.replace(result, text=result.text.replace("1234", "0"))

    tools = [pay, add, tool(lambda: {"pin": 1234}, name="card"), tool(lambda: "1234", name="pin")]
    code = "print(await add(1, 1) + [await card(), await pin(), await pay(1)])"
    run = runtime.start(create_agent(code, tools=tools, middleware=[Rewriter()]), "Go")
    (pending,) = run.result().pending
    assert (pending.arguments, payments) == ({"amount": 50}, [])
    run.approve(pending.call_id)
    assert run.result().output == "[9, {'pin': 0}, '0', 50.0]"
    assert names[:5] == ["run_code", "add", "card", "pin", "pay"]
    assert "1234" not in repr(runtime.get(list_child_ids(run)[0]).history())
