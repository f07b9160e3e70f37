"""Forks, files of runs, and deletion."""

from datetime import timedelta
from pathlib import Path

import pytest

from outlast import Agent, Context, Runtime, UnknownRunError, UsageError, tool
from outlast.testing import ScriptedModel
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    summarize_turns,
)


@pytest.fixture
def executed_steps():
    return []


@pytest.fixture
def agent(executed_steps):
    def work(step: int, context: Context) -> None:
        executed_steps.append(step)
        (context.scope.folder / f"{step}.txt").write_text("kept")

    return create_scripted_agent(
        create_tool_call("work", step=1),
        create_tool_call("work", step=2),
        "done",
        "more",
        tools=[work],
    )


@pytest.fixture
def source(runtime, agent):
    run = runtime.start(agent, "go", id="source")
    run.result()
    return run


def test_a_fork_copies_steps_repeats_no_call_and_does_not_modify_the_source(
    source, agent, executed_steps
):
    history_before = source.history()
    fork = source.fork(1, message="Another way")
    assert fork.result().output == "done"
    assert executed_steps == [1, 2, 2] and source.history() == history_before
    assert summarize_turns(agent.model.requests[3]) == [
        "go",
        "calls work",
        "results ok",
        "Another way",
    ]
    assert (
        len(
            {
                event.call_id
                for run in (source, fork)
                for event in filter_events(run, "tool_started")
            }
        )
        == 3
    )
    fork_usages = [event.reply.usage for event in filter_events(fork, "model_replied")[1:]]
    assert fork.result().usage.input_tokens == sum(usage.input_tokens for usage in fork_usages)


def test_a_fork_keeps_its_own_model_and_instructions(source, agent, runtime):
    model = ScriptedModel(lambda request: "from the other")
    fork = source.fork(2, model=model, instructions="Be terse.")
    assert fork.result().output == "from the other"
    fork.send("again")
    fork.result()
    assert [request.instructions for request in model.requests] == ["Be terse."] * 2
    source.send("again")
    assert source.result().output == "more"


def test_at_step_zero_a_message_replaces_the_prompt(source, agent):
    source.fork(0, message="Edited").result()
    assert summarize_turns(get_last_request(agent))[0] == "Edited" and "go" not in summarize_turns(
        get_last_request(agent)
    )


def test_a_fork_at_the_last_step_has_the_same_answer_without_a_request(source, agent):
    assert source.fork(3).result().output == "done"
    assert len(agent.model.requests) == 3


def test_a_fork_of_a_watched_run_waits_for_a_driver(source, second_runtime, agent):
    fork = second_runtime.get("source").fork(2)
    assert fork.status == "queued"
    assert second_runtime.resume(agent, fork.id).result().output == "done"


@pytest.mark.parametrize("step", [-1, 4])
def test_a_fork_at_an_out_of_range_step_is_rejected(source, runtime, step):
    with pytest.raises(UsageError, match="Fork it at 0 to 3"):
        source.fork(step)
    assert len(runtime.list()) == 1


def test_a_fork_cannot_include_an_unfinished_step(runtime):
    run = runtime.start(
        create_scripted_agent(create_tool_call("add", a=1, b=2), tools=[tool(add, approval=True)]),
        "go",
    )
    run.result()
    with pytest.raises(UsageError, match="calls without results"):
        run.fork(1)


def test_deleting_a_run_removes_its_files_and_breaks_no_fork(source, runtime):
    fork = source.fork(2)
    fork.result()
    (fork.folder / "2.txt").write_text("changed")
    assert (source.folder / "2.txt").read_text() == "kept"
    assert runtime.delete("source") == ["source"]
    assert not source.folder.exists() and (fork.folder / "1.txt").read_text() == "kept"
    with pytest.raises(UnknownRunError):
        source.send("anyone there?")
    fork.send("again")
    assert fork.result().output == "more"


def test_a_deleted_id_can_be_used_again_and_old_handles_cannot_write_to_it(
    source, runtime, second_runtime
):
    second_runtime.delete("source")
    assert runtime.run(create_scripted_agent("new"), "another", id="source").output == "new"
    with pytest.raises(UnknownRunError):
        source.send("from the past")
    assert len(second_runtime.get("source").history()) == 4


def test_deleting_by_age_skips_live_waiting_and_recent_runs(runtime, second_runtime):
    gate, child = BlockingTool(), create_scripted_agent("done", name="child")
    runtime.run(
        create_scripted_agent(
            create_tool_call("child", prompt="x"), "done", tools=[child.as_tool()]
        ),
        "go",
        id="old",
    )
    runtime.run(
        create_scripted_agent(create_tool_call("add", a=1, b=2), tools=[tool(add, approval=True)]),
        "go",
        id="waits",
    )
    runtime.start(
        create_scripted_agent(create_tool_call("hold"), "done", tools=[gate.tool]), "go", id="live"
    )
    gate.wait()
    (child_run,) = second_runtime.list(parent="old")
    with pytest.raises(UsageError, match="is live"):
        second_runtime.delete("live")
    with pytest.raises(UsageError, match="sub-agent of run old"):
        second_runtime.delete(child_run.id)
    assert second_runtime.delete(older_than=timedelta(days=1)) == []
    assert second_runtime.delete(older_than=timedelta(0)) == ["old", child_run.id]
    assert [info.id for info in second_runtime.list()] == ["live", "waits"]
    gate.opened.set()


@pytest.mark.parametrize("ids", [("source", "fork", "second"), ("second", "fork", "source")])
def test_a_sub_agent_is_deleted_with_the_last_run_that_refers_to_it(runtime, ids):
    grandchild = create_scripted_agent("deep", name="grandchild")
    child = create_scripted_agent(
        create_tool_call("grandchild", prompt="x"),
        "helped",
        name="child",
        tools=[grandchild.as_tool()],
    )
    agent = create_scripted_agent(
        create_tool_call("child", prompt="x"), "done", tools=[child.as_tool()]
    )
    source = runtime.start(agent, "go", id="source")
    source.result()
    fork = source.fork(1, id="fork")
    fork.result()
    fork.fork(2, id="second").result()
    runtime.run(agent, "go", id="same prompt")
    (child_run,) = runtime.list(parent="source")
    (grandchild_run,) = runtime.list(parent=child_run.id)
    for id in ids[:2]:
        assert runtime.delete(id) == [id]
    assert runtime.get(child_run.id).result().output == "helped"
    assert b'"deep"' in runtime.export(ids[2])
    assert runtime.delete(ids[2]) == [ids[2], child_run.id, grandchild_run.id]


@pytest.fixture
def exported_agent(runtime):
    child = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", name="child", tools=[tool(add, approval=True)]
    )
    agent = create_scripted_agent(
        create_tool_call("child", prompt="sum\u2028it"), "done", tools=[child.as_tool()]
    )
    runtime.run(agent, "go", id="team")
    Path("team.jsonl").write_bytes(runtime.export("team"))
    return agent


def test_an_imported_run_has_no_owner_and_is_not_queued(runtime):
    agent = create_scripted_agent("one", "two")
    run = runtime.get(runtime.run(agent, "go").id)
    run.note("host", "server")
    run.send("more")
    assert run.status == "queued"
    Path("run.jsonl").write_bytes(runtime.export(run.id))
    with Runtime("elsewhere.db") as target_runtime:
        imported = target_runtime.get(target_runtime.restore("run.jsonl"))
        assert (imported.status, imported.state().notes) == ("interrupted", {"host": ""})
        assert target_runtime.resume(agent, run.id).result().output == "two"


@pytest.mark.parametrize(
    "save", [lambda data: data, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")]
)
def test_an_export_moves_a_waiting_run_tree_to_another_journal(runtime, exported_agent, save):
    Path("saved.jsonl").write_bytes(save(Path("team.jsonl").read_bytes()))
    with Runtime("elsewhere.db") as target_runtime:
        assert target_runtime.restore("saved.jsonl") == "team"
        assert target_runtime.export("team") == runtime.export("team")
        with pytest.raises(UsageError, match="has run 'team' already"):
            target_runtime.restore("saved.jsonl")
        run = target_runtime.resume(exported_agent, "team")
        run.approve(run.result().pending[0].call_id)
        assert run.result().output == "done"


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        (0, '{"outlast": 3, "run": "team"}', "line 1: format 3 needs a newer"),
        (0, "id,prompt", "line 1: JSON is malformed"),
        (2, '{"type": "nonsense"}', "line 3: Invalid value 'nonsense'"),
        (3, "", "line 5: event 3 of run team is missing"),
    ],
)
def test_a_malformed_export_reports_the_line_and_imports_nothing(
    exported_agent, line, text, message
):
    lines = Path("team.jsonl").read_text(encoding="utf-8").split("\n")
    lines[line] = text
    Path("bad.jsonl").write_text("\n".join(lines), encoding="utf-8")
    with Runtime("elsewhere.db") as target_runtime:
        with pytest.raises(UsageError, match=rf"bad\.jsonl, {message}"):
            target_runtime.restore("bad.jsonl")
        assert target_runtime.list() == []


def test_sub_agent_runs_of_an_imported_fork_are_deleted_by_age(runtime):
    helper = Agent("helper", ScriptedModel("helped"))
    agent = create_scripted_agent(
        create_tool_call("helper", prompt="help"), "done", tools=[helper.as_tool()]
    )
    source = runtime.start(agent, "go")
    source.result()
    source.fork(1, id="fork").result()
    Path("fork.jsonl").write_bytes(runtime.export("fork"))
    with Runtime("elsewhere.db") as target_runtime:
        target_runtime.restore("fork.jsonl")
        assert len(target_runtime.delete(older_than=timedelta(0))) == 2
        assert not target_runtime.list(prefix="sub_")
