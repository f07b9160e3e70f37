import logging
from pathlib import Path

import pytest

from outlast import Agent, Context, RunError, UsageError
from outlast.core.messages import generate_id
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)


def emit_secret(text: str, context: Context, fail: bool = False) -> dict:
    context.emit(f"live {text}")
    if fail:
        raise ValueError(f"bad key {text}")
    return {"key": text}


@pytest.mark.parametrize("source", ["environment", "home", "directory"])
def test_a_configured_key_reaches_no_event_model_or_log(runtime, home, monkeypatch, caplog, source):
    key = f"sk-{source}-0123456789"
    if source == "environment":
        monkeypatch.setenv("SERPER_API_KEY", key)
    else:
        ((home if source == "home" else Path()) / ".env").write_text(f"OPENAI_API_KEY={key}\n")
    caplog.set_level(logging.DEBUG)

    def reveal(context: Context, fail: bool) -> dict:
        return emit_secret(key, context, fail)

    calls = [create_tool_call("reveal", fail=False), create_tool_call("reveal", fail=True)]
    agent = create_scripted_agent(calls, "done", tools=[reveal], instructions=f"Use {key}.")
    events = []
    result = runtime.run(agent, f"My key is {key}", on_event=events.append)

    result_texts = [result.text for result in list_call_results(get_last_request(agent))]
    assert result_texts == ['{"key":"[masked]"}', "Error: ValueError: bad key [masked]"]
    assert key not in f"{events!r} {agent.model.requests!r} {caplog.text} {runtime.list()}"
    assert key.encode() not in runtime.export(result.id)
    assert runtime.run(agent, f"My key is {key}", id=result.id).output == "done"


def test_a_newly_configured_secret_is_rejected_as_an_id(runtime, monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", key := f"sk-1-{generate_id()}")
    with pytest.raises(UsageError, match="must not contain a secret"):
        runtime.run(create_scripted_agent("done"), "go", id=key)


def test_model_credentials_are_redacted_from_the_journal_and_errors(fake_provider, home):
    key, header = "sk-passed-in-code-123", "Bearer header-secret-456"

    def raise_error(request):
        raise ValueError(f"{key} and {header} are wrong")

    fake_provider.script = [raise_error]
    agent = Agent("agent", fake_provider.model(api_key=key, headers={"Helicone-Auth": header}))
    with pytest.raises(RunError, match="are wrong") as failure:
        agent.run("go")
    stored = b"".join(file.read_bytes() for file in home.glob("journal.db*"))
    assert b"are wrong" in stored
    for secret in (key, "header-secret-456"):
        assert secret.encode() not in stored and secret not in str(failure.value)


@pytest.mark.parametrize(
    "placeholder",
    [
        "none",
        "EMPTY",
        "ollama",
        "lm-studio",
        "not-needed",
        "your_api_key_here",
        "sk-no-key-required",
    ],
)
def test_a_placeholder_api_key_is_not_redacted(runtime, monkeypatch, placeholder):
    monkeypatch.setenv("OPENAI_API_KEY", placeholder)
    assert (
        runtime.run(create_scripted_agent(f"It is {placeholder}."), "go").output
        == f"It is {placeholder}."
    )
