import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from outlast import Agent, AsyncRuntime, ToolCall
from outlast.core.errors import UsageError
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from outlast.tools.workspaces import undo
from outlast.tools.workspaces.snapshots import disk, restore, store
from tests.support.environment import require_executable, wait_until
from tests.workspace.support import requires_posix, requires_sandbox
from tests.workspace.test_snapshots import read_contents

pytestmark = [requires_posix, requires_sandbox]

STEPS = (
    "mkdir -p app/empty; printf 'one\\r\\n\\0' > app/data; echo 1 > app/main.py; ln -s app alias",
    "echo 2 >> app/main.py; chmod 755 app/main.py; rm notes.txt; mkdir notes.txt; :> notes.txt/x",
    "rm -r app alias docs; echo file > app; mkdir alias; echo ro > alias/ro; chmod 555 alias",
)


def build_command_call(command):
    return ToolCall("run_command", {"command": command})


def create_agent(root, *script, tools=()):
    model = ScriptedModel(*script, lambda request: "Done.")
    return Agent("coder", model, [workspace(root), *tools])


@pytest.fixture
def root(root):
    (root / "notes.txt").write_text("notes\n")
    (root / "docs").mkdir(mode=0o750)
    (root / "docs" / "guide.md").write_text("guide\n")
    return root


@pytest.fixture
async def runtime(isolated_environment):
    async with AsyncRuntime() as runtime:
        yield runtime


@pytest.fixture
def states():
    """The files before the run and after each step."""
    return []


@pytest.fixture
def run_steps(runtime, root, states):
    """Run one command per step. A callable among them simulates a user edit between steps."""

    async def run_steps(*commands):
        script, user_edits = [], []
        for command in (*commands, None):
            if callable(command):
                user_edits.append(command)
                continue

            def reply(request, command=command, user_edits=user_edits):
                states.append(read_contents(root))
                for user_edit in user_edits:
                    user_edit()
                return build_command_call(command) if command else "Done."

            script.append(reply)
            user_edits = []
        run = await runtime.start(create_agent(root, *script), "Work")
        await run.result()
        return run

    return run_steps


async def get_workspace_root(run):
    await run.result()
    return Path((await run.state()).notes["workspace"]["path"])


@pytest.mark.parametrize("descriptors", [True, False], ids=["by descriptor", "by path"])
async def test_undo_restores_any_step_in_any_order(
    run_steps, root, states, descriptors, monkeypatch
):
    monkeypatch.setattr(disk, "_HAS_DESCRIPTORS", descriptors)
    run = await run_steps(*STEPS)
    for step in (2, 0, 3, 1, 0, 2):
        await undo.undo(run, step)
        assert read_contents(root) == states[step]
    assert (await undo.undo(run, 2)).number is None


async def test_an_undo_can_be_undone(run_steps, root, states):
    run = await run_steps(*STEPS)
    with pytest.raises(UsageError, match="no undo to revert"):
        await undo.redo(run)
    assert (await undo.undo(run)).number == 1
    await undo.redo(run)
    assert read_contents(root) == states[3]
    with pytest.raises(UsageError, match="no undo to revert"):
        await undo.redo(run)
    await undo.redo(run, 2)
    assert read_contents(root) == states[0]
    with pytest.raises(UsageError, match="Choose 1 to 3"):
        await undo.redo(run, 4)
    await undo.redo(run, 1)
    assert read_contents(root) == states[3]


async def test_steps_lists_only_those_that_changed_files(run_steps):
    run = await run_steps("echo > a", "ls", "rm a; echo > docs/b")
    assert await undo.steps(run) == [undo.Step(1, ["a"]), undo.Step(3, ["a", "docs/b"])]


async def test_out_of_range_step_is_rejected(run_steps, root, states):
    run = await run_steps("echo > a")
    for step in (-1, 3):
        with pytest.raises(UsageError, match="Choose 0 to 2"):
            await undo.undo(run, step)
    assert read_contents(root) == states[1]


async def test_user_edits_after_the_run_are_never_lost(run_steps, root, states):
    run = await run_steps(
        "echo run >> notes.txt; echo run > new; echo run > other; rm docs/guide.md"
    )
    for name in ("notes.txt", "new", "docs/guide.md"):
        (root / name).write_text("mine")
    edited = read_contents(root)
    with pytest.raises(undo.ConflictError, match=r"docs/guide.md, new, notes.txt .*--force"):
        await undo.undo(run)
    assert read_contents(root) == edited
    await undo.undo(run, force=True)
    assert read_contents(root) == states[0]
    await undo.redo(run)
    assert read_contents(root) == edited
    with pytest.raises(undo.ConflictError):
        await undo.undo(run)


async def test_edits_between_steps_are_never_lost(run_steps, root):
    notes = root / "notes.txt"
    run = await run_steps(
        "echo 1 >> notes.txt", lambda: notes.write_text("mine\n"), "echo 2 >> notes.txt"
    )
    with pytest.raises(undo.ConflictError, match=r"notes\.txt"):
        await undo.undo(run)
    await undo.undo(run, 1)
    assert notes.read_text() == "mine\n"
    with pytest.raises(undo.ConflictError):
        await undo.undo(run)
    assert "+mine" not in await undo.diff(run)


async def test_unrelated_files_are_unchanged(run_steps, root):
    run = await run_steps("mkdir app; echo > app/a", (root / "between").touch, "echo > app/b")
    (root / "app" / "mine").touch()
    (root / "notes.txt").write_text("mine")
    (root / "docs" / "guide.md").unlink()
    assert (await undo.undo(run)).removed == ["app/a", "app/b"]
    assert sorted(read_contents(root)) == ["app", "app/mine", "between", "docs", "notes.txt"]
    assert (root / "notes.txt").read_text() == "mine"


async def test_user_file_in_a_replaced_directory_is_a_conflict(run_steps, root, states):
    run = await run_steps("rm notes.txt; mkdir notes.txt")
    (root / "notes.txt" / "mine").touch()
    with pytest.raises(undo.ConflictError, match=r"notes\.txt/mine"):
        await undo.undo(run)
    await undo.undo(run, force=True)
    assert read_contents(root) == states[0]
    await undo.redo(run)
    assert (root / "notes.txt" / "mine").exists()


async def test_nothing_is_written_through_a_link(run_steps, root, states, tmp_path):
    (decoy := tmp_path / "decoy").mkdir()
    (decoy / "guide.md").write_text("decoy")
    untouched = read_contents(decoy)
    run = await run_steps("echo 1 > docs/guide.md; echo 1 > notes.txt")
    (root / "notes.txt").unlink()
    (root / "notes.txt").hardlink_to(decoy / "guide.md")
    shutil.rmtree(root / "docs")
    (root / "docs").symlink_to(decoy)
    with pytest.raises(undo.ConflictError, match="docs"):
        await undo.undo(run)
    await undo.undo(run, force=True)
    assert read_contents(decoy) == untouched
    assert (root / "docs" / "guide.md").read_text() == "guide\n"
    assert read_contents(root)["notes.txt"] == states[0]["notes.txt"]


async def test_excluded_paths_are_unchanged(run_steps, root, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 100)
    (root / "shrinks").write_bytes(bytes(200))
    (root / "env").mkdir()
    (root / "env" / "pyvenv.cfg").write_text("home = /usr")
    (root / "env" / "python").touch()
    run = await run_steps(
        "echo > shrinks; head -c 200 /dev/zero > notes.txt; rm env/pyvenv.cfg;"
        "mkdir -p app/node_modules; touch app/main.js app/node_modules/x;"
        "rm -r docs; mkdir docs; touch docs/pyvenv.cfg"
    )
    files_before_undo = read_contents(root)
    with pytest.raises(undo.ConflictError) as conflict:
        await undo.undo(run)
    assert conflict.value.paths == ["env/pyvenv.cfg", "shrinks"]
    result = await undo.undo(run, force=True)
    assert result.left == [
        "app/node_modules",
        "docs/pyvenv.cfg",
        "env/pyvenv.cfg",
        "notes.txt",
        "shrinks",
    ]
    assert (result.restored, result.removed) == (["docs/guide.md"], ["app/main.js"])
    assert all(
        read_contents(root)[p] == files_before_undo[p]
        for p in files_before_undo
        if p not in ("app/main.js", "docs")
    )


async def test_unreadable_directory_is_unchanged(run_steps, root, monkeypatch):
    enter = disk.DirectoryHandle.open_child

    def enter_as_non_root(directory, name):
        if not os.stat(name, dir_fd=directory.fd).st_mode & 0o400:
            raise PermissionError(name)
        return enter(directory, name)

    monkeypatch.setattr(
        disk.DirectoryHandle,
        "open_child",
        lambda f, n: (enter_as_non_root if f.fd else enter)(f, n),
    )
    (root / "docs").chmod(0)
    run = await run_steps("chmod 700 docs")
    assert (await undo.undo(run)).left == ["docs"]
    assert (root / "docs" / "guide.md").exists()


async def test_git_directory_is_unchanged(run_steps, root):
    subprocess.run([require_executable("git"), "init", "-q", root], check=True)
    (root / ".gitignore").write_text("notes.txt\n")
    before = read_contents(root)
    await undo.undo(await run_steps("rm notes.txt"))
    assert read_contents(root) == before


async def test_undo_is_rejected_while_the_workspace_is_locked(run_steps, runtime, root, states):
    run, requested, released = await run_steps("echo > a"), asyncio.Event(), asyncio.Event()

    async def reply_when_released(request):
        requested.set()
        await released.wait()
        return "Done."

    other = await runtime.start(create_agent(root, reply_when_released), "Think")
    await requested.wait()
    with pytest.raises(UsageError, match="Another run is working"):
        await undo.undo(run)
    released.set()
    await other.result()
    await undo.undo(run)
    assert read_contents(root) == states[0]


async def test_conversation_continues_after_an_undo(runtime, root):
    agent = create_agent(
        root, build_command_call("echo 1 > a; echo 1 > b"), "One.", build_command_call("echo 2 > a")
    )
    run = await runtime.start(agent, "Work")
    await run.result()
    await undo.undo(await runtime.get(run.id))
    assert (await run.result()).output == "One."
    await run.send("Again")
    await run.result()
    assert "before this conversation. Changed: a, b." in str(agent.model.requests[2].turns)
    await undo.undo(run, 1)
    assert [(root / name).read_text() for name in "ab"] == ["1\n", "1\n"]
    await undo.undo(run, 3)
    assert ((root / "a").read_text(), (root / "b").exists()) == ("2\n", False)


async def test_an_undo_that_fails_midway_can_be_finished(run_steps, root, states, monkeypatch):
    run = await run_steps(*STEPS)
    with monkeypatch.context() as patch:
        patch.setattr(restore, "_replace_entry", lambda *_: (root / "no" / "space").touch())
        with pytest.raises(store.SnapshotError, match="try again"):
            await undo.undo(run)
    await undo.undo(run)
    assert read_contents(root) == states[0]


async def test_a_fork_has_its_own_files_and_outlives_its_source(runtime, root):
    states = []

    def build_reply(command):
        return lambda request: (
            "Forked."
            if "Stop" in str(request.turns)
            else states.append(read_contents(root)) or command
        )

    run = await runtime.start(
        create_agent(
            root, *(build_reply(build_command_call(c)) for c in STEPS), build_reply("Done.")
        ),
        "Work",
    )
    await run.result()
    forks = [await run.fork(step, "Stop") for step in range(4)]
    assert [read_contents(await get_workspace_root(fork)) for fork in forks] == states
    await runtime.delete(run.id)
    await undo.undo(forks[2])
    assert read_contents(await get_workspace_root(forks[2])) == states[0]
    assert read_contents(await get_workspace_root(await forks[3].fork(1, "Stop"))) == states[1]
    assert read_contents(root) == states[3]


async def test_a_fork_of_a_run_that_only_read(run_steps, states, root):
    run = await run_steps()
    assert read_contents(await get_workspace_root(await run.fork(1, "More"))) == read_contents(root)
    assert (await undo.undo(run)).number is None


async def test_sub_agent_changes_are_attributed_to_the_parent(runtime, root):
    before, child = read_contents(root), create_agent(root, build_command_call("echo > child"))
    script = ScriptedModel(ToolCall("coder", {"prompt": "Go"}), "Done.")
    run = await runtime.start(Agent("lead", script, [workspace(root), child.as_tool()]), "Work")
    await run.result()
    assert await undo.steps(run) == [undo.Step(1, ["child"])]
    await undo.undo(run)
    assert read_contents(root) == before


KILLED_RUN_SCRIPT = """
import sys
from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace

command = "rm notes.txt; sleep 0.6; echo half > docs/guide.md; echo half > new; sleep 100"
model = ScriptedModel(ToolCall("run_command", {"command": command}))
Agent("coder", model, [workspace(sys.argv[1], unconfined=True)]).run("Work", id="killed")
"""


@pytest.mark.parametrize("resumed", [False, True])
async def test_call_and_user_edits_are_distinguished_after_a_kill(runtime, root, resumed):
    before = read_contents(root)
    with subprocess.Popen([sys.executable, "-c", KILLED_RUN_SCRIPT, root]) as process:
        wait_until(lambda: (root / "new").exists() and (root / "new").read_text())
        (heartbeat_path,) = (await runtime.get("killed")).folder.rglob("pulse")
        wait_until(lambda: heartbeat_path.stat().st_mtime > (root / "new").stat().st_ctime)
        process.kill()
    wait_until(lambda: time.time() > heartbeat_path.stat().st_mtime + 0.4)
    (root / "mine").write_text("mine")
    run = await runtime.get("killed")
    if resumed:
        run = await runtime.resume(create_agent(root, "never asked"), "killed")
        await run.result()
        assert "new" in read_contents(await get_workspace_root(await run.fork(1, "More")))
    assert "+half" in await undo.diff(run)
    await undo.undo(run, confirmed=["docs/guide.md", "new"])
    (root / "mine").unlink()
    assert read_contents(root) == before


async def test_diff_describes_each_kind_of_change(run_steps, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-decoy-0123456789")
    run = await run_steps(
        "printf more >> notes.txt; printf '\\0' > bin; echo > gone; chmod 700 docs/guide.md",
        "rm gone; ln -s bin link; touch nil; echo sk-decoy-$(seq -s '' 0 9) > 'a\nb'",
    )
    assert (await undo.diff(run)).splitlines() == [
        *["--- /dev/null", '+++ "b/a\\nb"', "@@ -0,0 +1,1 @@", "+[masked]"],
        "Binary or large files /dev/null and b/bin differ",
        "Mode of b/docs/guide.md changed from 644 to 700",
        *["--- /dev/null", "+++ b/link", "@@ -0,0 +1,1 @@", "+A link to bin"],
        "Empty file b/nil was made",
        *["--- a/notes.txt", "+++ b/notes.txt", "@@ -1,1 +1,2 @@", " notes", "+more"],
        "\\ No newline at end of file",
    ]
    assert "--- a/gone" in await undo.diff(run, 2)
    assert "notes" not in await undo.diff(run, 2)


async def test_git_can_apply_the_diff(run_steps, root, states):
    (root / "long").write_text("".join(f"{n % 700}\r\n" for n in range(9000)))
    run = await run_steps(
        "sed -i.bak '1~50s/1/x/;3000,3900d' long; rm *.bak notes.txt; echo é > 'a b'"
    )
    patch = await undo.diff(run)
    await undo.undo(run)
    subprocess.run(
        [require_executable("git"), "apply"], input=patch.encode(), cwd=root, capture_output=True
    )
    assert read_contents(root) == states[1]


def run_outlast(*arguments, code=0):
    process_result = subprocess.run(
        [sys.executable, "-m", "outlast", *arguments], capture_output=True
    )
    assert process_result.returncode == code, process_result.stderr
    return (process_result.stdout + process_result.stderr).decode()


async def test_cli_diff_undo_and_redo(run_steps, root, states):
    run = await run_steps("printf 'one\\033[2J\\r\\n' > a", "echo 2 >> notes.txt")
    assert run_outlast("show", run.id, "--diff").startswith(
        "--- /dev/null\n+++ b/a\n@@ -0,0 +1,1 @@\n+one\ufffd[2J\r\n"
    )
    assert run_outlast("undo", run.id, "--list") == "step 1: a\nstep 2: notes.txt\n"
    assert "only one of" in run_outlast("undo", run.id, "--redo", "--to", "1", code=2)
    (root / "notes.txt").write_text("mine")
    assert "notes.txt" in run_outlast("undo", run.id, code=2)
    assert "--redo --number 1" in run_outlast("undo", run.id[:8], "--to", "1", "--force")
    assert read_contents(root) == states[1]
    assert json.loads(run_outlast("undo", run.id, "--json"))["removed"] == ["a"]
    assert read_contents(root) == states[0]
    run_outlast("undo", run.id, "--redo", "--number", "1")
    assert (root / "notes.txt").read_text() == "mine"
