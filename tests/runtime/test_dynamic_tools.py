"""A toolset whose tools change during a run."""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from outlast import Kit, RunError, Toolset, tool
from outlast.testing import crash_test, replay
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)


class Billing(Toolset):
    """`open_billing` adds `unpaid`. Without `is_durable`, the next `open` loses it."""

    def __init__(self, is_durable=True, description="Count unpaid invoices.", **options):
        self.is_durable, self.description, self.options = is_durable, description, options

    @asynccontextmanager
    async def open(self, scope):
        is_open = self.is_durable and scope.notes.get("billing", False)

        async def open_billing(enabled: bool = True) -> None:
            nonlocal is_open
            is_open = enabled
            await scope.note("billing", enabled)

        def unpaid(year: int = 2026) -> str:
            return "3 invoices"

        async def build_kit():
            if not is_open:
                return Kit([open_billing], refresh=build_kit)
            added_tool = tool(unpaid, description=self.description, **self.options)
            return Kit([open_billing, added_tool], "Billing is open.", build_kit)

        yield await build_kit()


SCRIPT = (
    create_tool_call("unpaid"),
    create_tool_call("open_billing"),
    create_tool_call("unpaid", year="last"),
    create_tool_call("unpaid"),
    create_tool_call("open_billing", enabled=False),
    create_tool_call("unpaid"),
    "Done.",
)


def get_outcomes(agent):
    return [result.outcome for result in list_call_results(get_last_request(agent))]


def export_run(runtime, run):
    (path := Path("run.jsonl")).write_bytes(runtime.export(run.id))
    return path


def test_each_change_is_journaled_once_and_applies_from_the_next_request(runtime):
    agent = create_scripted_agent(*SCRIPT, tools=[Billing(), add])
    run = runtime.start(agent, "Go.")
    assert run.result().output == "Done."
    assert get_outcomes(agent) == ["invalid", "ok", "invalid", "ok", "ok", "invalid"]
    requests = agent.model.requests
    expected = [False, False, True, True, True, False, False]
    assert ["unpaid" in [spec.name for spec in r.tools] for r in requests] == expected
    assert ["Billing is open." in request.instructions for request in requests] == expected
    assert [event.setup.dynamic_tools for event in filter_events(run, "agent_set")] == [
        ["open_billing"],
        ["open_billing", "unpaid"],
        ["open_billing"],
    ]


@pytest.mark.parametrize("run_tools", [False, True])
def test_replay_follows_the_recorded_changes(runtime, run_tools):
    run = runtime.start(create_scripted_agent(*SCRIPT, tools=[Billing(approval=True)]), "Go.")
    run.approve(run.result().pending[0].call_id)
    assert run.result().output == "Done."
    agent = create_scripted_agent(tools=[Billing(approval=True)])
    assert replay(agent, export_run(runtime, run), run_tools=run_tools).output == "Done."


def test_replay_reports_differences_in_a_dynamic_toolset(runtime):
    path = export_run(
        runtime, runtime.run(create_scripted_agent(*SCRIPT, tools=[Billing()]), "Go.")
    )
    for tools, run_tools, message in [
        ([Billing(description="Other.")], True, "the tool unpaid"),
        ([Billing(approval=True)], True, "the need for approval"),
        ([Billing()], ["unpaid"], "No toolset offers 'unpaid'"),
        ([Billing(), add], False, "the tools"),
    ]:
        with pytest.raises(AssertionError, match=message):
            replay(create_scripted_agent(tools=tools), path, run_tools=run_tools)


def test_calls_to_a_tool_that_is_lost_while_they_wait_do_not_block_the_run(runtime):
    script = (
        create_tool_call("open_billing"),
        [create_tool_call("unpaid"), create_tool_call("unpaid")],
        "Done.",
    )
    agent = create_scripted_agent(*script, tools=[Billing(is_durable=False, approval=True)])
    run = runtime.start(agent, "Go.")
    for _ in range(2):  # each approval opens the toolset again
        run.approve(run.result().pending[0].call_id)
    assert run.result().output == "Done."
    assert "no tool named 'unpaid'" in list_call_results(get_last_request(agent))[-1].text
    assert replay(agent, export_run(runtime, run)).output == "Done."


def test_a_missing_static_tool_still_fails_the_resume(runtime):
    script = create_tool_call("add", a=1, b=2), "Done."
    agent = create_scripted_agent(*script, tools=[Billing(), tool(add, approval=True)])
    result = runtime.run(agent, "Go.")
    run = runtime.get(result.id, create_scripted_agent(*script, tools=[Billing()]))
    with pytest.raises(RunError, match="needs tool 'add'"):
        run.approve(result.pending[0].call_id)
        run.result()


def test_generic_tools_get_unused_names(runtime):
    class Adder(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            yield Kit([], generic_tools=[tool(add)])

    agent = create_scripted_agent(
        create_tool_call("add_3", a=1, b=2), "Done.", tools=[Adder(), Adder(), add]
    )
    runtime.run(agent, "Go.")
    assert [spec.name for spec in get_last_request(agent).tools][:3] == ["add_2", "add_3", "add"]
    assert list_call_results(get_last_request(agent))[0].text == "3"


@pytest.mark.exhaustive
def test_a_durable_change_passes_the_crash_test():
    def answer(request):
        return " ".join(spec.name for spec in request.tools)

    agent = create_scripted_agent(
        create_tool_call("open_billing"), create_tool_call("unpaid"), answer, tools=[Billing()]
    )
    report = crash_test(agent, "Go.")
    assert report.ok, report
    # A kill before open_billing had its effect leaves billing closed.
    assert [crash.answer for crash in report.crashes][-4:] == ["open_billing unpaid"] * 4
