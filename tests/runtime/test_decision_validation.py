"""A decision that does not suit its pending call is refused, and nothing is written."""

from dataclasses import dataclass

import pytest

from outlast import UsageError, ask_user, tool
from outlast.core import events as e
from tests.runtime.test_attaching import interrupt_run
from tests.support.agents import (
    BlockingTool,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)


@dataclass
class Item:
    sku: str
    count: int = 1


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund_agent(refunds):
    @tool(approval=True)
    def refund(dollars: int = 500, items: list[Item] | None = None, tags: dict | None = None):
        refunds.append((dollars, items, tags))

    return create_scripted_agent(create_tool_call("refund"), "done", tools=[refund])


def assert_refused(run, decide, message):
    (pending,) = run.result().pending
    history = run.history()
    with pytest.raises(UsageError, match=message):
        decide(pending.call_id)
    assert run.history() == history
    assert run.result().pending == [pending]


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_answer_does_not_approve_a_call(runtime, refund_agent, refunds, is_nested):
    parent = create_scripted_agent(
        create_tool_call("agent", prompt="go"), "done", name="p", tools=[refund_agent.as_tool()]
    )
    run = runtime.start(parent if is_nested else refund_agent, "go")
    assert_refused(run, lambda call_id: run.answer(call_id, "No"), "Use `approve`.*or `deny`")
    assert refunds == []


def test_an_answer_does_not_repeat_a_call_in_doubt(journal, second_runtime):
    gate = BlockingTool(on_crash="ask")
    agent = create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool])
    interrupt_run(journal, agent, gate)
    run = second_runtime.resume(agent, "cut")
    assert_refused(run, lambda call_id: run.answer(call_id, "No"), "cannot be answered")
    assert gate.calls == 1


@pytest.mark.parametrize("options", [{}, {"always": True}, {"arguments": {"question": "Why?"}}])
def test_an_approval_does_not_answer_a_question(runtime, options):
    agent = create_scripted_agent(
        create_tool_call("ask_user", question="Delete it?"), "done", tools=[ask_user]
    )
    run = runtime.start(agent, "go")
    assert_refused(run, lambda call_id: run.approve(call_id, **options), "Reply with `answer`")
    run.deny(run.result().pending[0].call_id, "Not now")
    assert run.result().output == "done"
    assert list_call_results(get_last_request(agent))[0].outcome == "denied"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dolars": 5}, r"unknown argument 'dolars' \(the parameters are: dollars, items, tags\)"),
        ({"items": [{"sku": "a", "cuont": 2}]}, "unknown argument 'items.0.cuont'"),
        ({"dollars": None}, "'dollars' cannot be null"),
        ({"items": [{"sku": "a", "count": None}]}, "'items.0.count' cannot be null"),
        ([5], "not of type 'object'"),
        ("null", "not of type 'object'"),
    ],
)
def test_an_invalid_edit_is_refused(runtime, refund_agent, refunds, arguments, message):
    run = runtime.start(refund_agent, "go")
    assert_refused(run, lambda call_id: run.approve(call_id, arguments), message)
    edit = {"dollars": 5, "items": [{"sku": "a", "count": 2}], "tags": {"any": {"key": 1}}}
    run.approve(run.result().pending[0].call_id, edit)
    assert run.result().output == "done"
    assert refunds == [(5, [Item("a", 2)], {"any": {"key": 1}})]


def test_an_edit_may_keep_the_extra_keywords_that_the_tool_accepted(runtime):
    @tool(approval=True)
    def update(name: str, **fields) -> dict:
        return fields

    agent = create_scripted_agent(
        create_tool_call("update", name="a", size=1), "done", tools=[update]
    )
    run = runtime.start(agent, "go")
    run.approve(run.result().pending[0].call_id, {"name": "a", "size": 2})
    run.result()
    assert '"size":2' in list_call_results(get_last_request(agent))[0].text.splitlines()[
        -1
    ].replace(" ", "")


async def test_an_answer_stored_by_format_1_does_not_execute(async_runtime, refund_agent, refunds):
    result = await async_runtime.run(refund_agent, "go")
    log = await (await async_runtime.engine()).load_log(result.id)
    await log.append(e.CallApproved(result.pending[0].call_id, answer="No"), e.RunQueued())
    resumed = await (await async_runtime.resume(refund_agent, result.id)).result()
    assert (resumed.pending, refunds) == (result.pending, [])
