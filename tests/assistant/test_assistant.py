"""The assistant through the real runtime. Only the model is scripted."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from outlast import Agent, AsyncRuntime, Runtime, ToolCall
from outlast.assistant import assistant
from outlast.core.messages import Reply
from outlast.testing import ScriptedModel
from outlast.tools.loop_detection import stop_repeats
from outlast.tools.workspaces.undo import undo
from tests.assistant import scenarios
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.workspace.support import requires_sandbox, serve_directory


def run_scenario(name, crash_at="", url=""):
    def run_script(crash_at):
        command = [sys.executable, scenarios.__file__, name, crash_at, url]
        return subprocess.run(command, capture_output=True, text=True)

    if crash_at:
        killed = run_script(crash_at)
        assert killed.returncode == -signal.SIGKILL, killed.stdout + killed.stderr
    finished = run_script("")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def snapshot_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    project_files = (path for path in files if not {".venv", "__pycache__"} & set(path.parts))
    return {path: (path.read_bytes(), path.stat().st_mode) for path in project_files}


@pytest.mark.exhaustive
@requires_sandbox
@pytest.mark.timeout(600)
@pytest.mark.parametrize("crash_at", ["", "shortened"])
async def test_assistant_builds_and_fixes_a_link_shortener(crash_at):
    (project := Path("project")).mkdir()
    (project / "README.md").write_bytes(b"\xef\xbb\xbfMine\r\n")
    before = snapshot_files(project)

    status, verified, answer = run_scenario("shortener", crash_at)
    assert (status, verified) == ("completed", True)
    assert answer.startswith("shortened\nhttps://example.com/long\n")
    assert list(project.glob(".venv/lib/*/site-packages/bottle.py"))

    async with AsyncRuntime() as runtime:
        finished = await runtime.get("shortener")
        results = [event for event in await finished.history() if event.type == "tool_finished"]
        assert sum("no such table" in result.output for result in results) == 1
        assert sum(result.outcome == "unknown" for result in results) == bool(crash_at)
        await undo(finished)
    assert snapshot_files(project) == before


@pytest.mark.exhaustive
@requires_sandbox
@pytest.mark.parametrize("crash_at", ["", "fetched"])
def test_assistant_inspects_a_page_and_scrapes_it(crash_at, tmp_path, monkeypatch):
    book = '<li><h3 class="t-9f2">{}</h3><span class="price">{}</span></li>'
    books = book.format("Emma", "£5") + book.format("Walden", "£7")
    (tmp_path / "index.html").write_text(f"<meta charset=utf-8><ul>{books}</ul>", encoding="utf-8")
    with serve_directory(tmp_path) as site:
        monkeypatch.setenv("OUTLAST_ALLOW_HOSTS", site.host)
        status, verified, answer = run_scenario("scraper", crash_at, f"http://{site.host}/")
    assert (status, verified) == ("completed", True) and "2 books" in answer
    assert Path("project/books.csv").read_text(encoding="utf-8") == "Emma,£5\nWalden,£7\n"


def test_plain_question_creates_no_directory_or_process(home, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", None)
    calls = [ToolCall("calculate", {"expression": "6 * 7"}), ToolCall("list_files")]
    model = ScriptedModel(calls, lambda request: request.turns[-1].results[0].text)
    result = assistant(model=model).run("What is six times seven?")
    assert (result.output, result.verified) == ("42", None)
    assert not (home / "projects").exists()


@requires_sandbox
def test_revision_is_requested_until_the_code_has_run():
    fix = ToolCall("edit_file", {"path": "a.py", "old": "/ 0", "new": "/ 2"})
    script = (
        create_write_call("a.py", "print(1 / 0)"),
        "Done.",
        create_command_call("python a.py"),
        "Done!",
    )
    model = ScriptedModel(*script, [fix, create_command_call("python a.py")], "It prints 0.5.")
    result = assistant(model=model).run("Write a script")
    assert (result.output, result.verified) == ("It prints 0.5.", True)
    assert "nothing has run since" in model.requests[2].turns[-1].text
    assert "the last run failed: python a.py" in model.requests[4].turns[-1].text


@pytest.mark.parametrize(
    ("is_enabled", "request_count", "verified"), [(True, 4, False), (False, 2, None)]
)
def test_verification_reports_failure_after_max_revisions_and_can_be_disabled(
    is_enabled, request_count, verified
):
    model = ScriptedModel(create_write_call("a.py", "print(1)"), lambda request: "It works.")
    result = assistant(model=model, self_check=is_enabled).run("Write a script")
    assert (result.status, len(model.requests), result.verified) == (
        "completed",
        request_count,
        verified,
    )


def test_repeated_calls_warn_then_stop_and_a_message_resets_the_count():
    lookups = []

    def look(at: str):
        lookups.append(at)
        return "nothing"

    model = ScriptedModel(lambda request: ToolCall("look", {"at": "ab"[len(model.requests) % 2]}))
    agent = Agent("stuck", model, [look], guardrails=[stop_repeats()])
    with Runtime() as runtime:
        agent_run = runtime.start(agent, "Find it")
        result = agent_run.result()
        assert result.status == "stopped" and "keeps calling look" in result.reason
        assert "same call twice" in model.requests[-1].turns[-1].results[0].text
        assert len(lookups) == 5
        agent_run.send("Try again")
        agent_run.result()
        assert len(lookups) == 10


@pytest.mark.parametrize("name", ["job_status", "peek", "count"])
def test_polling_and_changing_results_are_not_repeats(name):
    calls = []

    def poll():
        calls.append(1)
        return len(calls) if name == "count" else "pending"

    poll.__name__ = name
    model = ScriptedModel(*[ToolCall(name)] * 8, "Done.")
    agent = Agent("patient", model, [poll], guardrails=[stop_repeats(polling=["peek"])])
    assert agent.run("Wait for it").output == "Done." and len(calls) == 8


def test_untested_code_is_tracked_across_compaction():
    def ponder(thought: str):
        return "Noted."

    thoughts = (ToolCall("ponder", {"thought": f"{n} " * 4000}) for n in range(20))
    replies = iter([create_write_call("a.py", "print(1)"), *thoughts])
    model = ScriptedModel(
        lambda request: next(replies, "Done.") if request.tools else "A summary.",
        window=20_000,
    )
    with Runtime() as runtime:
        agent_run = runtime.start(assistant(model=model, tools=[ponder]), "Write a script")
        assert agent_run.result().verified is False
        assert "write_file" not in repr(model.requests[-1].turns)
        agent_run.send("What is 2 + 2?")
        assert agent_run.result().verified is None


@requires_sandbox
def test_repository_created_by_the_run_is_writable_but_the_users_is_protected():
    Path("project/theirs/.git").mkdir(parents=True)
    first = create_command_call("git init -q app && touch app/a theirs/a")
    second = create_command_call(
        "git -C app add a && git -C app commit -qm One; touch theirs/.git/hook"
    )
    with Runtime() as runtime:
        agent_run = runtime.start(
            assistant("project", model=ScriptedModel(first, "A", second, "B")), "Go"
        )
        agent_run.result()
        agent_run.send("Commit it")
        agent_run.result()
    assert list(Path("project/app/.git/refs/heads").iterdir())
    assert not Path("project/theirs/.git/hook").exists()


@pytest.mark.parametrize(
    "text",
    ["1 failed in 0.{}s", "[… 9 bytes left out. logs/call_a{}.log has all of it …]", "x" * 50_000],
    ids=["duration", "log", "clipped"],
)
def test_incidental_output_differences_do_not_hide_a_repeat(text):
    def test():
        return text.format(len(model.requests))

    model = ScriptedModel(lambda request: ToolCall("test"))
    agent = Agent("stuck", model, [test], guardrails=[stop_repeats()], max_steps=8)
    assert "keeps calling test" in agent.run("Test it").reason


def test_embedded_model_must_read_before_overwriting():
    (notes := Path("project/notes.txt")).parent.mkdir()
    notes.write_text("mine")
    calls = [
        create_write_call("new.txt", "a"),
        create_write_call("new.txt", "b"),
        create_write_call("notes.txt", "c"),
        ToolCall("read_file", {"path": "notes.txt"}),
        create_write_call("notes.txt", "d"),
    ]
    model = ScriptedModel(*calls, "Done.")
    model.spec = "local/m"
    events = []
    assistant("project", model=model).run("Go", on_event=events.append)
    finished = [event for event in events if event.type == "tool_finished"]
    assert [event.outcome for event in finished] == ["ok", "ok", "denied", "ok", "ok"]
    assert ("mine" in finished[3].output, notes.read_text()) == (True, "d")


@pytest.mark.parametrize(("spec", "is_guarded"), [("local/small", True), ("openai/large", False)])
def test_file_guardrails_apply_only_to_the_embedded_model(spec, is_guarded):
    (project := Path("project")).mkdir()
    for path in project / "a.csv", project / "b.txt", Path("outside.txt"):
        path.write_text("mine")
    model = ScriptedModel(create_write_call("b.txt", "new"), "Done.")
    model.spec = spec
    assistant(project, model=model).run("Sum a.csv, ../outside.txt and none.csv. Show a.csv.")
    user_turn, _, results = model.requests[-1].turns
    assert user_turn.text.endswith("\n\n(In the workspace: a.csv)") == is_guarded
    assert ("exists already" in results.results[0].text) == is_guarded
    assert (project / "b.txt").read_text() == ("mine" if is_guarded else "new")


def test_partial_read_does_not_permit_an_overwrite_by_a_fallback_model():
    (notes := Path("project/notes.txt")).parent.mkdir()
    notes.write_text("mine\n" * 3)
    calls = (
        ToolCall("read_file", {"path": "notes.txt", "lines": 2}),
        create_write_call("notes.txt", "new"),
    )
    model = ScriptedModel(*(Reply(tool_calls=[call], model="local/m") for call in calls), "Done.")
    assistant("project", model=model).run("Go")
    assert notes.read_text() == "mine\n" * 3
