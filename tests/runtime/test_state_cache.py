"""`get(id, agent).send()` reads only new events, and never acts on a stale state."""

import gc
from pathlib import Path

import pytest

from outlast import UnknownRunError
from outlast.core.conversation_state import ConversationState
from outlast.runtime import state_cache
from tests.support.agents import create_scripted_agent, summarize_turns

echo_agent = create_scripted_agent(lambda request: " ".join(summarize_turns(request)[::2])[-100:])


def send_turn(runtime, text, run_id="r"):
    run = runtime.get(run_id, echo_agent)
    run.send(text)
    return run.result().output


def test_each_event_is_folded_once_however_many_turns_there_are(
    runtime, second_runtime, monkeypatch
):
    second_runtime.run(echo_agent, "go", id="r")
    applied_seqs, apply = [], ConversationState.apply
    monkeypatch.setattr(
        ConversationState,
        "apply",
        lambda state, event: applied_seqs.append(event.seq) or apply(state, event),
    )
    for _ in range(20):
        send_turn(runtime, "more")
    assert applied_seqs == [event.seq for event in runtime.get("r").history()]


def test_the_turns_of_another_runtime_are_seen(runtime, second_runtime):
    runtime.run(echo_agent, "a", id="r")
    outputs = [
        send_turn(each_runtime, text)
        for each_runtime, text in zip([runtime, second_runtime] * 2, "bcde", strict=True)
    ]
    assert outputs == ["a b", "a b c", "a b c d", "a b c d e"]


def test_a_run_that_another_runtime_deleted_or_replaced_is_read_again(runtime, second_runtime):
    runtime.run(echo_agent, "a", id="r")
    Path("export").write_bytes(runtime.export("r"))
    send_turn(runtime, "b")
    for texts in ("", "xy"):  # the restored run is shorter than the cached one, then longer
        second_runtime.delete("r")
        second_runtime.restore("export")
        for text in texts:
            send_turn(second_runtime, text)
        assert send_turn(runtime, "c") == " ".join(f"a{texts}c")
    second_runtime.delete("r")
    second_runtime.run(echo_agent, "new", id="r")
    assert send_turn(runtime, "d") == "new d"
    second_runtime.delete("r")
    with pytest.raises(UnknownRunError):
        send_turn(runtime, "e")


@pytest.mark.parametrize(("limit", "value"), [("MAX_CACHED_RUNS", 2), ("MAX_CACHED_BYTES", 25_000)])
def test_the_cache_is_bounded(runtime, monkeypatch, limit, value):
    monkeypatch.setattr(state_cache, limit, value)
    agent = create_scripted_agent(lambda request: "ok")
    prefix = f"{limit}-{id(runtime)}-"
    for index in range(5):
        run = runtime.get(runtime.run(agent, "go", id=f"{prefix}{index}").id, agent)
        run.send("x" * 10_000)
        run.result()
    del run
    gc.collect()
    run_ids = sorted(item.id for item in gc.get_objects() if type(item) is ConversationState)
    assert {id for id in run_ids if id.startswith(prefix)} == {f"{prefix}3", f"{prefix}4"}
