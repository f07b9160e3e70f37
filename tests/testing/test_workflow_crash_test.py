import os
from contextlib import suppress
from pathlib import Path

import pytest

from outlast import Agent, OutlastError, UsageError, tool, workflow
from outlast.testing import crash_test, evaluate
from outlast.testing.crash import scenario
from outlast.testing.evals.fingerprint import compute_fingerprint
from tests.support.agents import create_scripted_agent, create_tool_call


def send(text: str) -> str:
    with Path("sent").open("a") as file:
        file.write(f"{text}\n")
    return text


@workflow
async def vote(context) -> list[str]:
    await context.sleep(86_400)
    votes = [await context.wait_for_signal("vote") for _ in range(2)]
    with suppress(TimeoutError):
        votes.append(await context.wait_for_signal("veto", timeout=3600))
    return votes


@workflow
async def announce(context, text: str) -> str:
    return await context.run_step(tool(send, approval=True), text)


@pytest.mark.exhaustive
def test_timers_and_signals_of_an_agents_workflow_survive_every_kill():
    def repeat_result(request):
        return request.turns[-1].results[0].text

    agent = create_scripted_agent(create_tool_call("vote"), repeat_result, tools=[vote.as_tool()])
    report = crash_test(agent, "Go", signals=[("vote", "a"), ("vote", "b")])
    assert report.ok, report
    assert {crash.answer for crash in report.crashes} == {'["a","b"]'}
    points = {crash.point for crash in report.crashes}
    assert {"after signal_sent of vote (vote) #2", "after tool_finished of sleep (vote)"} <= points


@pytest.mark.exhaustive
@pytest.mark.parametrize("can_fork", [True, False])
def test_a_step_in_doubt_waits_for_a_decision(can_fork, monkeypatch):
    if not can_fork:
        monkeypatch.delattr(os, "fork", raising=False)
    report = crash_test(announce, "hello")
    assert report.ok and report.in_doubt == ["send"], report
    assert [crash.point for crash in report.crashes if crash.status == "waiting"] == [
        "after tool_started of send (announce)",
        "inside send (announce)",
    ]
    assert "and 2 wait for a decision" in str(report)
    # The baseline sends, and so does every scenario but the one killed before the step began.
    assert len(Path("sent").read_text().split()) == len(report.crashes)


def test_a_step_that_runs_twice_is_reported():
    report = crash_test(announce, "hello", approve=lambda pending: True)
    assert not report.ok and report.repeated == ["send"] and not report.unfinished


@pytest.mark.exhaustive
def test_a_real_models_output_needs_explicit_approval(fake_provider):
    fake_provider.script = ["hello"]
    writer = Agent("writer", fake_provider.model())

    @workflow
    async def publish(context) -> str:
        return (
            await context.run_workflow(announce, (await context.run_agent(writer, "Go")).output)
        ).output

    with pytest.raises(OutlastError, match="pass approve=True"):
        crash_test(publish)
    assert not Path("sent").exists()


@pytest.mark.exhaustive
def test_a_missing_signal_and_an_endless_loop_are_reported(monkeypatch):
    report = crash_test(vote)
    assert report.status == "waiting" and "waiting for signals: vote" in str(report)
    with pytest.raises(UsageError, match="signals must be"):
        crash_test(vote, signals="vote")

    @workflow
    async def poll(context) -> None:
        while True:
            await context.sleep(60)

    monkeypatch.setattr(scenario, "MAX_WAIT_COUNT", 3)
    with pytest.raises(OutlastError, match="may never end"):
        crash_test(poll)


def test_evaluate_takes_a_workflow_only_as_a_tool():
    with pytest.raises(UsageError, match="'vote' is a workflow"):
        evaluate(vote, [{"prompt": "Go"}])

    def create_agent(answer):
        @workflow
        async def look_up(context) -> str:
            return await context.run_step(send, answer)

        return create_scripted_agent(create_tool_call("look_up"), "ok", tools=[look_up.as_tool()])

    agent = create_agent("a")
    fingerprint = compute_fingerprint(agent)
    assert evaluate(agent, [{"prompt": "Go", "tools": "look_up"}]).ok
    assert compute_fingerprint(create_agent("a")) == fingerprint
    assert compute_fingerprint(create_agent("b")) != fingerprint


@pytest.mark.exhaustive
def test_concurrent_child_agents_reuse_the_baselines_replies(fake_provider, monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)  # a fork for each of the points is slower
    fake_provider.script = [lambda request: request["messages"][-1]["content"].upper()]
    shouter = Agent("shouter", fake_provider.model())

    @workflow
    async def shout(context, words: list[str]) -> str:
        results = await context.map(lambda word: context.run_agent(shouter, word), words)
        return " ".join(result.output for result in results)

    report = crash_test(shout, ["a", "b"])
    assert report.ok and {crash.answer for crash in report.crashes} == {"A B"}, report
    assert "after model_replied (shouter, step 1) #2" in [crash.point for crash in report.crashes]
    assert len(fake_provider.requests) == 2
