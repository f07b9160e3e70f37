"""Attribution of file changes during a call to either the user or the run."""

import asyncio
import sys
from pathlib import Path

import pytest

from outlast import ToolCall
from outlast.tools.workspaces import undo
from outlast.tools.workspaces.files import operations
from outlast.tools.workspaces.write_log import has_live_writer
from tests.support.processes import kill_process, run_cli, start_process
from tests.workspace.conversation import (
    PAUSE_COMMAND,
    SIGNAL_DIRECTORY,
    Conversation,
    async_wait_until,
    read_files,
    resume_after,
    write_files,
)
from tests.workspace.support import requires_posix, requires_sandbox

pytestmark = requires_posix

ORIGINAL_FILES = {"notes.txt": "notes\n", "docs/guide.md": "guide\n"}


@pytest.fixture(autouse=True)
def original_files(root):
    write_files(root, ORIGINAL_FILES)


def save_by_rename(path, content):
    (temporary_path := path.with_name("saving")).write_text(content)
    temporary_path.replace(path)


@requires_sandbox
async def test_files_saved_during_a_command_survive_its_undo(conversation, root):
    user_files = {"thesis.md": "mine", "docs/guide.md": "mine", "out/mine.md": "mine"}
    command = f"mkdir out; echo 1 > out/a; {PAUSE_COMMAND}; echo 2 >> notes.txt"
    await conversation.send_and_edit(command, lambda: write_files(root, user_files))
    assert await undo.steps(conversation.run) == [undo.Step(1, ["notes.txt", "out/a"])]
    assert "mine" not in await undo.diff(conversation.run)
    assert (await conversation.read_fork_files(1)).items() >= user_files.items()
    await undo.undo(conversation.run)
    assert read_files(root) == ORIGINAL_FILES | user_files


@requires_sandbox
@pytest.mark.parametrize(
    ("command", "save"),
    [
        (f"{PAUSE_COMMAND}; echo run >> notes.txt", Path.write_text),
        (f"{PAUSE_COMMAND}; sed -i s/i/I/ notes.txt", Path.write_text),
        (f"echo run > notes.txt; {PAUSE_COMMAND}", Path.write_text),
        (f"echo run > notes.txt; {PAUSE_COMMAND}", save_by_rename),
        (f"(exec 3>>notes.txt 4>>notes.txt; echo run >&3); {PAUSE_COMMAND}", Path.write_text),
        (f"exec 3>>notes.txt; echo run >&3; {PAUSE_COMMAND}", Path.write_text),
    ],
    ids=["before", "before a replacement", "after", "after, by rename", "after two opens", "open"],
)
async def test_a_file_written_by_both_run_and_user_is_a_conflict(conversation, root, command, save):
    await conversation.send_and_edit(command, lambda: save(root / "notes.txt", "mine"))
    user_files = read_files(root)
    with pytest.raises(undo.ConflictError) as conflict:
        await undo.undo(conversation.run)
    assert (conflict.value.reason, conflict.value.paths) == ("edits", ["notes.txt"])
    await undo.undo(conversation.run, force=True)
    assert read_files(root) == ORIGINAL_FILES
    await undo.redo(conversation.run)
    assert read_files(root) == user_files


@requires_sandbox
async def test_every_kind_of_write_is_attributed_to_the_run(conversation, root):
    (root / "link.txt").hardlink_to(root / "notes.txt")
    original = read_files(root)
    mapping = "import mmap; f = open('mapped', 'r+b'); mmap.mmap(f.fileno(), 0)[:1] = b'M'"
    await conversation.send(
        "echo 1 >> notes.txt; mv docs manual; echo 1 >> manual/guide.md; cp -a manual copy;"
        'mkdir -p "$TMPDIR/d/e"; echo 1 > "$TMPDIR/d/e/f"; mv "$TMPDIR/d" built;'
        "exec 3> open; mv open renamed; echo 1 >&3; tar cf - copy | tar xf - -C built;"
        f'echo m > mapped; {sys.executable} -c "{mapping}"; truncate -s 1 copy/guide.md;'
        "for n in 1 2 3 4; do echo $n >> shared & done; wait; touch -d 2001-01-01 shared"
    )
    assert read_files(root)["mapped"] == "M\n"
    await undo.undo(conversation.run)
    assert read_files(root) == original


@requires_sandbox
async def test_a_file_saved_into_a_renamed_directory_survives(conversation, root):
    await conversation.send_and_edit(
        f"mv docs manual; {PAUSE_COMMAND}", lambda: write_files(root, {"manual/mine.md": "mine"})
    )
    await undo.undo(conversation.run)
    assert read_files(root) == ORIGINAL_FILES | {"manual/mine.md": "mine"}


@requires_sandbox
async def test_a_file_that_is_saved_and_then_moved_by_the_command_survives(conversation, root):
    await conversation.send_and_edit(
        f"{PAUSE_COMMAND}; mv docs manual", lambda: write_files(root, {"docs/mine.md": "mine"})
    )
    with pytest.raises(undo.ConflictError, match=r"docs/mine\.md"):
        await undo.undo(conversation.run)
    await undo.undo(conversation.run, force=True)
    assert read_files(root) == ORIGINAL_FILES | {"manual/mine.md": "mine"}


@requires_sandbox
async def test_background_writes_between_calls_are_attributed_to_the_run(conversation, root):
    command = f"exec 3> log; {PAUSE_COMMAND}; echo late >&3; echo late > result; sleep 100"
    start = ToolCall("run_command", {"command": command, "background": True, "timeout": 0.3})
    await conversation.send(start, "true")
    await resume_after(root, lambda: write_files(root, {"mine": "mine"}))
    await async_wait_until(lambda: read_files(root).get("result"))
    assert (await undo.undo(conversation.run)).removed == ["log", "result"]
    assert read_files(root) == ORIGINAL_FILES | {"mine": "mine"}


KILLED_RUN_SCRIPT = """
import sys
from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace

model = ScriptedModel(ToolCall("run_command", {"command": sys.argv[2]}))
Agent("coder", model, [workspace(sys.argv[1])]).run("Work", id="killed")
"""


@requires_sandbox
async def test_attribution_survives_kill_9(async_runtime, root):
    command = f"rm notes.txt; exec 3> open; echo half >&3; {PAUSE_COMMAND}"
    process = start_process(sys.executable, "-c", KILLED_RUN_SCRIPT, root, command)
    await async_wait_until((root / SIGNAL_DIRECTORY / "paused").exists)
    write_files(root, {"during": "mine"})
    kill_process(process)
    run = await async_runtime.get("killed")
    await async_wait_until(lambda: not has_live_writer(run.folder / "snapshots/writes"))
    (root / "docs/guide.md").unlink()
    assert await undo.steps(run) == [undo.Step(1, ["notes.txt", "open"])]
    await undo.undo(run)
    assert read_files(root) == {"notes.txt": "notes\n", "during": "mine"}


async def test_a_file_tool_changes_only_its_own_path(async_runtime, root, monkeypatch):
    write = operations.FileOperations.write_file

    def write_while_the_user_saves(*arguments):
        write_files(root, {"mine": "mine"})
        return write(*arguments)

    monkeypatch.setattr(operations.FileOperations, "write_file", write_while_the_user_saves)
    (root / "alias").symlink_to("docs")
    conversation = Conversation(async_runtime, root, unconfined=True)
    await conversation.send(ToolCall("write_file", {"path": "alias/new/a", "content": "run"}))
    assert (await undo.undo(conversation.run)).removed == ["docs/new/a"]
    assert (
        read_files(root) == ORIGINAL_FILES | {"mine": "mine"} and not (root / "docs/new").exists()
    )


@pytest.mark.exhaustive
async def test_unconfined_undo_lists_the_files_and_requires_confirmation(async_runtime, root):
    conversation = Conversation(async_runtime, root, unconfined=True)
    await conversation.send_and_edit(
        f"echo run > made; rm docs/guide.md; {PAUSE_COMMAND}",
        lambda: write_files(root, {"mine": "mine", "notes.txt": "mine"}),
    )
    user_files = read_files(root)
    with pytest.raises(undo.ConflictError) as conflict:
        await undo.undo(conversation.run, confirmed=["made"])
    assert conflict.value.reason == "unconfirmed"
    assert conflict.value.paths == ["made", "mine", "notes.txt"]
    cli_result = await asyncio.to_thread(run_cli, "undo", "source", code=2)
    assert "made, mine, notes.txt" in cli_result.stderr and "--yes" in cli_result.stderr
    assert read_files(root) == user_files
    await asyncio.to_thread(run_cli, "undo", "source", "--yes")
    assert read_files(root) == ORIGINAL_FILES
    await undo.redo(conversation.run)
    assert read_files(root) == user_files


@requires_sandbox
async def test_user_edit_keeps_its_attribution_after_a_command_moves_the_file(conversation, root):
    await conversation.send("echo draft > draft.md")
    (root / "draft.md").write_text("mine")
    await conversation.send("mv draft.md final.md", "mv final.md report.md")
    with pytest.raises(undo.ConflictError) as conflict:
        await undo.undo(conversation.run)
    assert conflict.value.paths == ["report.md"]
    assert (root / "report.md").read_text() == "mine"
