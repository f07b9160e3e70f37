"""The assistant's built-in memory and skills."""

import json
from pathlib import Path

import pytest

from outlast import Runtime, tool
from outlast.assistant import assistant
from outlast.core.history import estimate_text_tokens
from outlast.testing import ScriptedModel
from outlast.testing.evals.fingerprint import compute_fingerprint
from outlast.tools import memory
from outlast.tools.workspaces.sandbox.self_test import get_sandbox_status
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
)

SAVE = create_tool_call("save_memory", text="Likes tea.")
FETCH = create_tool_call("fetch")


@tool
def fetch() -> str:
    return "A page."


@pytest.fixture
def runtime():
    with Runtime() as runtime:
        yield runtime


def create_assistant(*script, window=120_000, **options):
    return assistant(model=ScriptedModel(*script, window=window), self_check=False, **options)


def list_pending_names(run):
    return [pending.name for pending in run.result().pending]


def write_skill(directory, instructions):
    directory.mkdir(parents=True)
    (directory / "SKILL.md").write_text(f"---\ndescription: About it.\n---\n{instructions}")


def test_a_save_needs_approval_only_after_reading_the_web(runtime):
    calculation = create_tool_call("calculate", expression="1+1")
    deletion = create_tool_call("delete_memory", id="mem_0")
    script = calculation, SAVE, "Saved.", FETCH, "Read.", create_tool_call("save_memory", text="x")
    agent = create_assistant(*script, deletion, "Done.", tools=[fetch])
    run = runtime.start(agent, "Remember it.")
    assert run.result().output == "Saved."
    for message in ("Read it.", "Save it."):
        run.send(message)
        run.result()
    assert list_pending_names(run) == ["save_memory"]
    run.deny(run.result().pending[0].call_id)
    assert list_pending_names(run) == ["delete_memory"]
    assert [item.text for item in runtime.list_memories("assistant")] == ["Likes tea."]
    assert list_pending_names(run.fork(5, "Save it.")) == ["save_memory"]
    assert list_pending_names(run.fork(1)) == []


@pytest.mark.parametrize("reads_web", [True, False])
def test_the_whole_run_tree_counts(runtime, reads_web):
    reading = [FETCH] if reads_web else []
    expected = ["save_memory"] if reads_web else []
    delegation = create_tool_call("child", prompt="Go.")
    reader = create_scripted_agent(*reading, "Read.", name="child", tools=[fetch])
    parent = create_assistant(delegation, SAVE, "Done.", tools=[reader.as_tool()])
    run = runtime.start(parent, "Go.")
    assert list_pending_names(run) == list_pending_names(run.fork(1)) == expected

    saver = create_assistant(SAVE, "Saved.", name="child")
    parent = create_scripted_agent(*reading, delegation, "Done.", tools=[fetch, saver.as_tool()])
    assert list_pending_names(runtime.start(parent, "Go.")) == expected


def test_compaction_does_not_hide_a_page(runtime):
    replies = iter([FETCH, *["word " * 3000] * 6, SAVE])

    def reply(request):
        return next(replies) if request.tools and request.may_call else "A summary."

    run = runtime.start(create_assistant(reply, window=16_000, tools=[fetch]), "Read it.")
    while run.result().status == "completed":
        run.send("Go on.")
    assert any(event.summary for event in filter_events(run, "compacted"))
    assert list_pending_names(run) == ["save_memory"]


def test_each_caller_has_their_own_memory(runtime):
    search = create_tool_call("search_memory", query="tea")
    agent = create_assistant(search, SAVE, "Done.")

    def finds_memory(metadata):
        run = runtime.start(agent, "Go.", metadata=metadata)
        assert run.result().output == "Done."
        return "Likes tea." in filter_events(run, "tool_finished")[0].output

    callers = [None, {"user": 1}, {"user": "1"}, {"user": 1, "org": 2}, {"user": "x" * 600}]
    assert not any(map(finds_memory, callers))
    assert all(map(finds_memory, [*callers, {"org": 2, "user": 1}]))


def test_the_users_own_memory_replaces_the_built_in_one(runtime):
    runtime.run(create_assistant(SAVE, "Done.", tools=[memory("team")]), "Go.")
    assert [item.namespace for item in runtime.list_memories()] == ["team"]


def test_the_prompt_stays_small(runtime, home):
    class EmbeddedModel(ScriptedModel):
        spec = "local"

    def list_additions(model):
        agent = assistant(model=model, self_check=False)
        runtime.run(agent, "Hi.")
        request = get_last_request(agent)
        specs = [spec for spec in request.tools if spec.name.endswith(("_memory", "_skill"))]
        lines = [line for line in request.instructions.splitlines() if "skill" in line]
        return lines + [json.dumps([s.name, s.description, s.parameters]) for s in specs]

    assert list_additions(EmbeddedModel("Hi.")) == []
    write_skill(home / "skills" / "pdf", "Steps.")
    assert len(list_additions(EmbeddedModel("Hi."))) == 2
    additions = list_additions(ScriptedModel("Hi."))
    assert len(additions) == 5 and estimate_text_tokens("".join(additions)) < 300


def test_skills_load_from_both_directories_and_run_in_the_sandbox(runtime, home, tmp_path):
    if not get_sandbox_status().is_enabled:
        pytest.skip("needs the sandbox")
    project_skills = Path("project/.agents/skills")
    write_skill(project_skills / "style", "The project's.")
    write_skill(home / "skills" / "style", "The user's.")
    write_skill(tmp_path / "outside", "Private.")
    (project_skills / "outside").symlink_to(tmp_path / "outside")
    directory = home / "skills" / "greet"
    write_skill(directory, "Run greet.sh.")
    (directory / "greet.sh").write_text(
        f"echo Hello; touch {directory}/new || echo Read-only; cat {home}/journal.db || echo Hidden"
    )
    agent = create_assistant(
        *(create_tool_call("load_skill", name=name) for name in ("style", "outside", "greet")),
        create_tool_call("run_command", command=f"sh {directory}/greet.sh 2>/dev/null"),
        SAVE,
        workspace="project",
    )
    run = runtime.start(agent, "Go.")
    assert list_pending_names(run) == ["save_memory"]
    style, outside, greet, command = (item.output for item in filter_events(run, "tool_finished"))
    assert style == "The project's."
    assert "leaves the workspace" in outside
    assert str(directory) in greet
    assert command.startswith("Hello\nRead-only\nHidden\n")


def test_an_evals_fingerprint_covers_the_files_of_a_workspaces_skill():
    write_skill(directory := Path("project/.agents/skills/style"), "Steps.")
    agent = create_assistant(workspace="project")
    fingerprints = [compute_fingerprint(agent)]
    for name in ("SKILL.md", "reference.md", "reference.md"):
        with (directory / name).open("a") as file:
            file.write("More.")
        fingerprints.append(compute_fingerprint(agent))
    assert len(set(fingerprints)) == 4 and compute_fingerprint(agent) == fingerprints[-1]
