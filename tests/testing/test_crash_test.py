import os
from collections import Counter
from pathlib import Path

import pytest

from outlast import Agent, Context, ModelError, OutlastError, ask_user, tool
from outlast.testing import crash_test
from tests.support.agents import add, create_scripted_agent, create_tool_call, list_call_results

INSIDE_CALL_POINT = "inside call to charge (agent, step 1)"


def record_effect(line):
    with Path("effects").open("a") as file:
        file.write(f"{line}\n")


def count_effects():
    return Counter(Path("effects").read_text().split())


def charge(context: Context, cents: int):
    record_effect(context.call_id)


def create_charging_agent(**options):
    return create_scripted_agent(
        create_tool_call("charge", cents=5), "Paid.", tools=[tool(charge, **options)]
    )


def test_processes_are_killed_and_calls_in_doubt_are_reported(home):
    memory = []

    def note():
        memory.append(1)
        record_effect(os.getpid())

    report = crash_test(
        create_scripted_agent(create_tool_call("note"), "Done.", tools=[note]), "Go"
    )
    assert (report.ok, report.killed, report.repeated) == (True, True, [])
    assert [crash.answer for crash in report.crashes] == ["Done."] * 7
    assert str(report).splitlines() == [
        "Killed at 7 points; 7 resumes completed.",
        "Repeated: none.",
        "Left in doubt:",
        "  note(), at 2 points, the first after tool_started of call to note (agent, step 1)",
    ]
    assert str(os.getpid()) not in count_effects()
    assert not memory
    assert not list(home.iterdir())


@pytest.mark.exhaustive
@pytest.mark.parametrize("fork", [True, False])
@pytest.mark.parametrize(("on_crash", "repeats"), [("retry", 1), ("report", 0), ("ask", 0)])
def test_the_report_matches_the_side_effects(on_crash, repeats, fork, monkeypatch):
    if not fork:
        monkeypatch.delattr(os, "fork")
    report = crash_test(create_charging_agent(on_crash=on_crash), "Pay")
    assert (report.killed, "no process died" in str(report)) == (fork, not fork)
    assert sum(count > 1 for count in count_effects().values()) == repeats
    assert [crash.point for crash in report.crashes if crash.repeated] == repeats * [
        INSIDE_CALL_POINT
    ]
    assert sum(len(crash.in_doubt) for crash in report.crashes) == (0 if repeats else 2)
    assert bool(report) == (not repeats)
    assert not report.unfinished


@pytest.mark.exhaustive
def test_a_call_that_the_model_requests_again_is_a_repeat():
    def reply(request):
        is_paid = any(result.outcome == "ok" for result in list_call_results(request))
        return "Paid." if is_paid else create_tool_call("charge", cents=5)

    report = crash_test(create_scripted_agent(reply, tools=[charge]), "Pay")
    assert [crash.point for crash in report.crashes if crash.repeated] == [INSIDE_CALL_POINT]


@pytest.mark.exhaustive
def test_a_retry_after_an_exception_is_not_a_repeat():
    @tool(retries=1)
    def flaky():
        if not Path("tried").exists():
            Path("tried").touch()
            raise OSError("once")

    agent = create_scripted_agent(create_tool_call("flaky"), "Done.", tools=[flaky])
    report = crash_test(agent, "Go", reset=lambda: Path("tried").unlink(missing_ok=True))
    assert any("attempt_failed" in crash.point for crash in report.crashes)
    assert report.ok, report


@pytest.mark.exhaustive
def test_a_resume_with_another_status_is_reported():
    def reply(request):
        return "Paid." if list_call_results(request)[0].outcome == "ok" else ModelError("confused")

    report = crash_test(
        create_scripted_agent(create_tool_call("charge", cents=5), reply, tools=[charge]), "Pay"
    )
    assert (report.ok, len(report.unfinished)) == (False, 2)
    assert f"Ended failed when killed {INSIDE_CALL_POINT}: confused" in str(report)


def test_a_failing_baseline_run_is_an_error():
    with pytest.raises(OutlastError, match="even without a crash: down"):
        crash_test(create_scripted_agent(ModelError("down")), "Go")


@pytest.mark.exhaustive
def test_three_agent_levels_with_user_decisions():
    tools = [tool(charge, approval=True), ask_user]
    script = (
        [create_tool_call("charge", cents=5), create_tool_call("ask_user", question="Sure?")],
        "Paid.",
    )
    clerk = create_scripted_agent(*script, name="clerk", tools=tools)
    boss = create_scripted_agent(
        create_tool_call("clerk", prompt="Pay"), "Done.", name="boss", tools=[clerk.as_tool()]
    )
    root_agent = create_scripted_agent(
        create_tool_call("boss", prompt="See to it"), "All done.", tools=[boss.as_tool()]
    )
    report = crash_test(root_agent, "Go")
    assert report.ok, report
    assert report.in_doubt == ["charge"]
    assert {crash.answer for crash in report.crashes} == {"All done."}
    assert any("after call_approved" in crash.point for crash in report.crashes)
    assert set(count_effects().values()) == {1}


@pytest.mark.exhaustive
def test_a_real_models_replies_are_reused(fake_provider):
    def reply(request):
        if request["tools"][0]["function"]["name"] == "helper":
            return create_tool_call("helper", prompt="Add")
        return create_tool_call("add", a=1, b=2)

    fake_provider.script = reply, "Done."
    report = crash_test(Agent("lead", tools=[Agent("helper", tools=[add]).as_tool()]), "Go")
    assert (report.ok, report.in_doubt, len(fake_provider.requests)) == (True, ["add"], 4)


@pytest.mark.exhaustive
def test_a_real_models_calls_are_denied_by_default(fake_provider):
    fake_provider.script = create_tool_call("charge", cents=5), "Paid."
    agent = Agent("payer", tools=[tool(charge, approval=True)])
    assert "not tested: charge" in str(crash_test(agent, "Pay"))
    assert not Path("effects").exists()
    assert crash_test(agent, "Pay", approve=lambda call: call.arguments["cents"] < 9).ok
    assert set(count_effects().values()) == {1}, "each run has call ids of its own"


@pytest.mark.exhaustive
def test_live_calls_the_model_in_every_run(fake_provider):
    fake_provider.script = ["Hello."]
    report = crash_test(Agent("greeter"), "Hi", live=True)
    assert len(fake_provider.requests) == 1 + len(report.crashes) > 2


@pytest.mark.exhaustive
def test_a_sub_agents_real_model_replies_are_reused(fake_provider):
    fake_provider.script = [lambda request: request["messages"][-1]["content"]]
    tasks = [create_tool_call("helper", prompt="One"), create_tool_call("helper", prompt="Two")]

    def join_results(request):
        return " ".join(result.text for result in list_call_results(request))

    root_agent = create_scripted_agent(
        tasks, join_results, tools=[Agent("helper", fake_provider.model()).as_tool()]
    )
    report = crash_test(root_agent, "Go")
    assert report.ok, report
    assert ({crash.answer for crash in report.crashes}, len(fake_provider.requests)) == (
        {"One Two"},
        2,
    )
