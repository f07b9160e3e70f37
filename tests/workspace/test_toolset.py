"""Workspace directory selection, locking and lifecycle, through the real runtime."""

import platform
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from urllib.request import urlopen

import pytest

from outlast import Agent, AsyncRuntime, RunError, Runtime, ToolCall, UsageError
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from outlast.tools.workspaces.locking import lock_workspace
from outlast.tools.workspaces.sandbox.self_test import SandboxStatus
from outlast.tools.workspaces.undo import undo
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.workspace.support import is_process_alive, requires_posix, requires_sandbox


def create_agent(directory, *script, name="coder", **options):
    return Agent(name, ScriptedModel(*script), [workspace(directory, **options)])


def get_last_result(request):
    return request.turns[-1].results[-1].text


def test_each_conversation_gets_a_separate_directory(home, monkeypatch):
    coder = create_agent(None, create_write_call("a.txt", "one"), "Done.")
    coder.run("Go", id="first")
    assert (home / f"projects/{date.today()}-first/a.txt").read_text() == "one"
    monkeypatch.setenv("OUTLAST_PROJECTS", "mine")
    Path(f"mine/{date.today()}-second").mkdir(parents=True)
    coder.run("Go", id="second")
    assert Path(f"mine/{date.today()}-second-2/a.txt").exists()


def test_instructions_describe_the_machine_and_project(root):
    (root / "AGENTS.md").write_bytes(b"\xef\xbb\xbfUse {tabs}.\r\nAlways.\r\n")
    instructions = create_agent(root, lambda request: request.instructions).run("Go").output
    for expected in (platform.python_version(), date.today(), "AGENTS.md:\nUse {tabs}.\nAlways."):
        assert str(expected) in instructions
    assert root.name not in instructions


@requires_sandbox
def test_changes_in_one_reply_run_in_order(root):
    edit = ToolCall("edit_file", {"path": "a", "old": "2", "new": "3"})
    calls = [
        create_write_call("a", "1"),
        create_command_call("sleep 0.1; echo 2 >> a"),
        edit,
        ToolCall("read_file", {"path": "a"}),
    ]
    assert create_agent(root, calls, get_last_result).run("Go").output == "1\t13"


def test_unsafe_workspaces_are_refused(root, home):
    (root / "file").touch()
    for path, message in [
        (Path.home(), "home directory"),
        (home, "own data"),
        (root / "file", "file"),
    ]:
        with pytest.raises(UsageError, match=message):
            workspace(path)
    with (
        Runtime(root / "runs.db") as runtime,
        pytest.raises(RunError, match="contains the journal"),
    ):
        runtime.run(create_agent(root, "Done."), "Go")


def test_workspace_lock_is_exclusive(root):
    coder = create_agent(root, create_write_call("a", "1"), "Done.")
    with lock_workspace(root), pytest.raises(RunError, match="Another run is working in"):
        coder.run("Go", id="second")
    assert coder.run("Go", id="second").output == "Done."
    with lock_workspace(root):
        assert (root / "a").exists()


@pytest.mark.parametrize(("locked", "requested"), [("a", "a/b/c"), ("a/b/c", "a")])
def test_overlapping_workspace_is_rejected_until_the_lock_owner_exits(root, locked, requested):
    code = (
        "import sys, pathlib; from outlast.tools.workspaces.locking import lock_workspace\n"
        "with lock_workspace(pathlib.Path(sys.argv[1])): input('held\\n')"
    )
    coder, pipe = create_agent(root / requested, "Done."), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code, root / locked], stdin=pipe, stdout=pipe
    ) as lock_owner:
        assert lock_owner.stdout.readline().strip() == b"held"
        with pytest.raises(RunError, match=re.escape(f"working in {root / locked}.")):
            coder.run("Go", id="r")
        assert create_agent(root / f"{locked}-2", "Beside it.").run("Go").output == "Beside it."
        lock_owner.kill()
        lock_owner.wait()
    assert coder.run("Go", id="r").output == "Done."


def test_no_project_is_created_in_a_locked_directory(home):
    with (
        lock_workspace(home / "projects"),
        pytest.raises(RunError, match="Another run is working in"),
    ):
        create_agent(None, "Done.").run("Go")
    assert not any((home / "workspaces").iterdir())


def test_sub_agent_can_use_a_subdirectory_of_the_parent_workspace(root):
    sub_agent = create_agent(
        root / "part", create_write_call("a", "by the helper"), "Done.", name="helper"
    )
    script = ToolCall("helper", {"prompt": "Write"}), "Done."
    Agent("lead", ScriptedModel(*script), [workspace(root), sub_agent.as_tool()]).run("Go")
    assert (root / "part/a").read_text() == "by the helper"


def test_resumed_run_uses_its_recorded_directory_and_fails_if_it_is_missing(root, tmp_path):
    script = (
        create_write_call("a", "1"),
        "One.",
        create_write_call("b", "2"),
        "Two.",
        create_write_call("c", "3"),
        "Three.",
    )
    create_agent(root, *script).run("Go", id="r")
    with Runtime() as runtime:
        resumed = runtime.resume(create_agent(tmp_path / "other", *script), "r")
        resumed.send("More")
        assert resumed.result().output == "Two." and (root / "b").exists()
        shutil.rmtree(root)
        resumed.send("More")
        with pytest.raises(RunError, match="is gone"):
            resumed.result()
    assert not root.exists() and not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "script", [[], [create_write_call("b", "2")]], ids=["unchanged", "changed"]
)
def test_emptied_workspace_is_rejected(root, script):
    (root / "a").touch()
    with Runtime() as runtime:
        started_run = runtime.start(create_agent(root, *script, "One.", "Two."), "Go")
        started_run.result()
        shutil.rmtree(root)
        root.mkdir()
        started_run.send("More")
        with pytest.raises(RunError, match="is empty on this machine"):
            started_run.result()


async def test_run_continues_after_an_undo_empties_its_workspace(root):
    async with AsyncRuntime() as runtime:
        started_run = await runtime.start(
            create_agent(root, create_write_call("a", "1"), "One.", "Two."), "Go"
        )
        await started_run.result()
        await undo(started_run)
        await started_run.send("More")
        assert (await started_run.result()).output == "Two." and not any(root.iterdir())


def test_a_fork_gets_the_files_of_its_step_and_no_secrets(root, home):
    (root / ".env").write_text("KEY=decoy")
    reads = [ToolCall("read_file", {"path": path}) for path in ("a", ".env")]

    def choose_second_reply(request):
        return (
            reads
            if getattr(request.turns[-1], "text", "") == "Read"
            else create_write_call("a", "2")
        )

    def join_results(request):
        return " ".join(result.text for result in request.turns[-1].results)

    with Runtime() as runtime:
        original = runtime.start(
            create_agent(root, create_write_call("a", "1"), choose_second_reply, join_results), "Go"
        )
        original.result()
        assert original.fork(1, message="Read").result().output.startswith("1\t1 Error: .env is")
    assert (root / "a").read_text() == "2"
    assert [path.read_text() for path in home.glob("projects/*/a")] == ["1"]


def test_attachments_are_copied_once(home):
    read = ToolCall("read_file", {"path": "data.csv"})
    with Runtime() as runtime:
        started_run = runtime.start(
            create_agent(None, "Hello.", *[read, get_last_result] * 2), "Hello"
        )
        started_run.result()
        (attached := started_run.folder / "attached").mkdir(parents=True)
        for name in ("data.csv", ".partial-1"):
            (attached / name).write_text("a,b")
        started_run.send("See data.csv")
        assert started_run.result().output == "1\ta,b"
        (delivered,) = home.glob("projects/*/*")
        delivered.unlink()
        started_run.send("Again")
        assert "does not exist" in started_run.result().output


@pytest.mark.parametrize("is_explicit", [True, False])
def test_sub_agent_shares_the_parent_workspace(root, is_explicit):
    directory = root if is_explicit else None
    sub_agent = create_agent(
        directory, create_write_call("a", "by the helper"), "Done.", name="helper"
    )
    script = ToolCall("helper", {"prompt": "Write"}), ToolCall("read_file", {"path": "a"})
    parent_agent = Agent(
        "lead", ScriptedModel(*script, get_last_result), [workspace(directory), sub_agent.as_tool()]
    )
    assert parent_agent.run("Go").output == "1\tby the helper"


@requires_sandbox
def test_servers_and_model_written_files_persist_across_turns(root):
    start = [
        create_command_call("git init -q; echo A=1 > .env"),
        create_command_call("python -m http.server 0", background=True),
    ]
    second_call = create_command_call("git add .env && cat .env users.txt && cat .env.local")
    with Runtime() as runtime:
        started_run = runtime.start(
            create_agent(root, start, get_last_result, second_call, get_last_result), "Go"
        )
        url = next(
            w for w in started_run.result().output.split() if w.startswith("http://localhost")
        )
        assert urlopen(url.rstrip(".")).status == 200
        (root / "users.txt").write_text("B=2\n")
        (root / ".env.local").write_text("KEY=decoy")
        started_run.send("More")
        assert started_run.result().output.startswith("A=1\nB=2\ncat: .env.local: No such file")
    with pytest.raises(OSError):
        urlopen(url.rstrip("."))


@requires_sandbox
def test_repository_created_in_an_existing_directory_stays_writable(root):
    script = (
        create_write_call("app/a", "1"),
        create_command_call("git init -q app"),
        "One.",
        create_command_call("git -C app add a"),
    )
    with Runtime() as runtime:
        started_run = runtime.start(create_agent(root, *script, get_last_result), "Go")
        started_run.result()
        started_run.send("More")
        assert started_run.result().output == "(no output)\n[exit code 0]"


@requires_sandbox
def test_supervisor_exits_after_sub_agent_commands(root):
    sub_agent = create_agent(
        root, create_command_call("echo $PPID"), get_last_result, name="helper"
    )
    script = ToolCall("helper", {"prompt": "Run"}), get_last_result
    parent_agent = Agent("lead", ScriptedModel(*script), [workspace(root), sub_agent.as_tool()])
    with Runtime() as runtime:
        assert not is_process_alive(runtime.run(parent_agent, "Go").output.split()[0])


@requires_sandbox
def test_idle_supervisor_exits_at_the_end_of_the_turn(root):
    with Runtime() as runtime:
        supervisor_pid = runtime.run(
            create_agent(root, create_command_call("echo $PPID"), get_last_result), "Go"
        ).output.split()[0]
        assert not is_process_alive(supervisor_pid)


@requires_sandbox
def test_finished_conversations_do_not_evict_one_with_a_server(root, monkeypatch):
    monkeypatch.setattr("outlast.runtime.engine.MAX_OPEN_CONVERSATIONS", 1)
    serve = ToolCall("run_command", {"command": "echo $$; exec sleep 300", "background": True})
    with Runtime() as runtime:
        server = runtime.run(create_agent(root, serve, get_last_result), "Go").output.split()[0]
        for call in (create_command_call("true"), create_write_call("a", "1")):
            assert runtime.run(create_agent(root, call, "Done."), "Go").output == "Done."
        assert is_process_alive(server)


@requires_sandbox
def test_a_script_in_its_own_workspace_and_its_mcp_file_cannot_be_changed(root):
    (root / "helpers.py").touch()
    (root / "later.py").touch()
    (root / "mcp.json").write_text('{"mcpServers": {"a": {"command": "true"}}}')
    (root / "main.py").write_text("""
import helpers
lazy from later import something
from outlast import Agent, AsyncRuntime, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import mcp, workspace

mcp("mcp.json")
command = "for f in *.py mcp.json new.py; do echo >> $f && echo $f; done 2>/dev/null"
call = ToolCall("run_command", {"command": command})
model = ScriptedModel(call, lambda request: request.turns[-1].results[0].text)
print(Agent("coder", model, [workspace(".")]).run("Go").output)
""")
    output = subprocess.check_output([sys.executable, "main.py"], cwd=root, text=True)
    assert output == "new.py\n[exit code 0]\n"


@requires_posix
def test_commands_require_approval_without_a_sandbox_unless_unconfined(root, monkeypatch):
    disabled_status = SandboxStatus(False, "There is none.")
    monkeypatch.setattr(
        "outlast.tools.workspaces.session.get_sandbox_status", lambda: disabled_status
    )
    script = (
        [create_write_call("a", "1"), create_command_call("cp a b")],
        "One.",
        create_command_call("cp a c"),
        "Two.",
    )
    with Runtime() as runtime:
        started_run = runtime.start(create_agent(root, *script), "Go")
        (pending,) = started_run.result().pending
        assert pending.name == "run_command" and not (root / "b").exists()
        started_run.approve(pending.call_id)
        assert started_run.result().output == "One." and (root / "b").exists()

        runtime.run(create_agent(root, *script, unconfined=True), "Go", id="trusted")
        resumed = runtime.resume(create_agent(root, *script), "trusted")
        resumed.send("More")
        assert resumed.result().output == "Two." and (root / "c").exists()


def test_locking_skips_the_marker_files_of_sibling_directories(tmp_path, monkeypatch):
    read_paths, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path)
    )
    deep = tmp_path.joinpath(*"abcdefghijklmnopqrstuvwxyz")
    with ExitStack() as exit_stack:
        for number in range(50):
            exit_stack.enter_context(lock_workspace(tmp_path / str(number)))
        assert len(read_paths) <= 50
        exit_stack.enter_context(lock_workspace(deep))
        for directory in (tmp_path, tmp_path / "7/inner", deep.parent, deep / "inner"):
            with pytest.raises(UsageError, match="Another run"), lock_workspace(directory):
                pass
        exit_stack.enter_context(lock_workspace(deep.with_name("beside")))
