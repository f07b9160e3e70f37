"""A model's failed attempts are journaled, and change nothing else."""

import pytest

from outlast import Agent, Model, RunError
from outlast.cli.event_printer import EventPrinter
from outlast.core import events as e
from outlast.testing import replay
from tests.support.environment import wait_until
from tests.support.processes import run_cli


@pytest.fixture
def agent(fake_provider):
    """Its first model always fails, and its second fails once."""
    statuses = [503]

    def answer(request):
        if request["model"] == "first":
            return 401
        return statuses.pop() if statuses else "Done"

    fake_provider.script = [answer]
    names = "first", "second"
    return Agent("a", [Model(f"openai-chat/{name}", base_url=fake_provider.url) for name in names])


def list_failures(run):
    return [event for event in run.history() if isinstance(event, e.RequestFailed)]


def test_retries_and_fallbacks_are_journaled_without_a_listener(runtime, agent, fake_provider):
    assert runtime.run(agent, "Go", "r").output == "Done"
    fallback, retry = list_failures(runtime.get("r"))
    assert (fallback.model, fallback.fallback) == ("openai-chat/first", "openai-chat/second")
    assert fallback.delay is None and "HTTP 401" in fallback.reason
    assert (retry.model, retry.fallback) == ("openai-chat/second", "") and retry.delay > 0
    messages = [request["messages"] for request in fake_provider.requests]
    assert messages == [messages[0]] * 3
    runtime.run(Agent("a", agent.model[1]), "Go", "sound")
    assert list_failures(runtime.get("sound")) == []


def test_the_terminal_shows_each_failure_once(runtime, journal, agent, capsys, monkeypatch):
    monkeypatch.setenv("OUTLAST_JOURNAL", journal)
    with EventPrinter() as printer:
        runtime.run(agent, "Go", "r", on_event=printer)
    live_output = capsys.readouterr().err
    with EventPrinter() as printer:
        for event in runtime.get("r").history():
            printer(event)
    for output in (live_output, capsys.readouterr().err, run_cli("show", "r").stdout):
        assert (output.count("HTTP 401"), output.count("HTTP 503")) == (1, 1)


def test_replay_skips_failed_attempts(runtime, agent, tmp_path):
    runtime.run(agent, "Go", "r")
    path = tmp_path / "r.jsonl"
    path.write_bytes(runtime.export("r"))
    assert replay(agent, path).output == "Done"


def test_attempts_survive_a_failure_and_a_cancellation(runtime, fake_provider):
    fake_provider.script = [503]
    with pytest.raises(RunError):
        runtime.run(Agent("a", fake_provider.model(retries=1)), "Go", "failed")
    assert [event.delay is None for event in list_failures(runtime.get("failed"))] == [False, True]
    run = runtime.start(Agent("a", fake_provider.model(retries=1000)), "Go")
    wait_until(lambda: list_failures(run))
    run.cancel()
    assert run.outcome().status == "cancelled" and list_failures(run)
