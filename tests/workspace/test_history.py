"""Forks, redos and storage, across turns, runs and formats."""

import asyncio
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from outlast import Agent, ToolCall, UsageError
from outlast.core.attachments import append_attachment_names
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from outlast.tools.workspaces import undo
from tests.workspace.conversation import Conversation, read_files, write_files
from tests.workspace.support import requires_posix

pytestmark = requires_posix


def build_write_call(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


async def test_an_edited_message_has_the_edits_and_undos_before_it(conversation, root):
    await conversation.send(build_write_call("a", "1"), build_write_call("b", "1"))
    await undo.undo(conversation.run, 1)
    write_files(root, {"mine": "mine"})
    await conversation.send(build_write_call("a", "2"))
    write_files(root, {"later": "later"})
    assert await conversation.read_fork_files(3) == {"a": "1", "b": "1"}
    assert await conversation.read_fork_files(3, "Edited") == {"a": "1", "mine": "mine"}
    undo_message, edited = conversation.model.requests[-1].turns[-2:]
    assert "The user put the files back" in undo_message.text and edited.text == "Edited"


async def test_a_fork_of_a_run_that_changed_nothing_lacks_later_edits(conversation, root):
    def edit_and_answer(request):
        write_files(root, {"a": "during the answer"})
        return "Done."

    write_files(root, {"a": "first"})
    conversation.model.script = [ToolCall("list_files"), edit_and_answer, lambda request: "Done."]
    await conversation.send()
    write_files(root, {"a": "later"})
    assert await conversation.read_fork_files(2) == {"a": "during the answer"}
    assert await conversation.read_fork_files(0, "Edited") == {"a": "first"}


@pytest.mark.parametrize("has_directory", [True, False])
async def test_fork_gets_only_attachments_up_to_the_fork_point(async_runtime, root, has_directory):
    conversation = Conversation(async_runtime, root if has_directory else None)
    await conversation.send(
        build_write_call("own", "1"), attachments={"moved": "m", "deleted": "d"}
    )
    root = Path((await conversation.run.state()).notes["workspace"]["path"])
    (root / "moved").rename(root / "renamed")
    (root / "deleted").unlink()
    await conversation.send(attachments={"later": "l"})
    assert await conversation.read_fork_files(0, "Edited") == {}
    assert await conversation.read_fork_files(2) == {"own": "1", "moved": "m", "deleted": "d"}
    expected = {"own": "1", "renamed": "m"}
    assert await conversation.read_fork_files(2, "Edited") == expected
    with_attachment, _ = append_attachment_names("Edited", ["later"])
    assert await conversation.read_fork_files(2, with_attachment) == expected | {"later": "l"}
    assert await conversation.read_fork_files(3) == expected | {"later": "l"}


async def test_fork_reports_excluded_paths_to_user_and_model(conversation, root):
    write_files(root, dict.fromkeys([".git/HEAD", ".venv/pyvenv.cfg", "__pycache__/a", "a"], "1"))
    await conversation.send()
    fork = await conversation.run.fork(1, "More")
    await fork.result()
    (message,) = [event.text for event in await fork.history() if event.type == "nudged"]
    assert "exclude: .git, .venv. " in message
    assert message in [turn.text for turn in conversation.model.requests[-1].turns[-2:]]


async def test_redo_reverts_undos_in_reverse_order(conversation, root):
    await conversation.send(*(build_write_call("a", content) for content in "123"))
    for step in (2, 1, 0):
        await undo.undo(conversation.run, step)
    await undo.redo(conversation.run)
    await undo.undo(conversation.run)
    for content in "123":
        await undo.redo(conversation.run)
        assert read_files(root) == {"a": content}
    with pytest.raises(UsageError, match="no undo to revert"):
        await undo.redo(conversation.run)


async def test_a_diff_never_shows_a_credential_file(async_runtime, root):
    write_files(root, {".env": "MODE=hidden-1\n", "app/.npmrc": "fund=hidden-2\n"})
    conversation = Conversation(async_runtime, root, unconfined=True)
    await conversation.send("mv .env moved; echo more >> app/.npmrc; echo visible > plain")
    diff = await undo.diff(conversation.run)
    assert "hidden" not in diff and "+visible" in diff
    assert "Credential files a/app/.npmrc and b/app/.npmrc differ" in diff


def measure_stored_bytes(home):
    stats = (path.stat() for path in (home / "journal.db-files").rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


@pytest.fixture
def data(root):
    generator = random.Random(0)
    for number, size in enumerate([3_000_000, *[30_000] * 100]):
        (root / f"{number}.bin").write_bytes(generator.randbytes(size))
    return {path.name: path.read_bytes() for path in root.iterdir()}


async def run_overwrite(runtime, root, id):
    agent = Agent("coder", ScriptedModel(build_write_call("new", id), "Done."), [workspace(root)])
    run = await runtime.start(agent, "Work", id)
    await run.result()
    return run


async def read_first_snapshot(run):
    fork = await run.fork(0)
    await fork.result()
    root = Path((await fork.state()).notes["workspace"]["path"])
    return {path.name: path.read_bytes() for path in root.glob("*.bin")}


async def test_runs_share_content_and_the_last_deletion_frees_it(async_runtime, root, home, data):
    runs = [await run_overwrite(async_runtime, root, id) for id in "abcd"]
    assert await read_first_snapshot(runs[0]) == data
    assert 6_000_000 < measure_stored_bytes(home) < 8_000_000  # five copies would take 30 MB
    for id in "abc":
        await async_runtime.delete(id)
    assert await read_first_snapshot(runs[3]) == data
    for info in await async_runtime.list():
        await async_runtime.delete(info.id)
    assert measure_stored_bytes(home) == 0


async def test_deletion_is_safe_for_concurrent_runs_that_share_content(async_runtime, root, data):
    await run_overwrite(async_runtime, root, "0")
    for number in range(1, 4):
        run, _ = await asyncio.gather(
            run_overwrite(async_runtime, root, str(number)), async_runtime.delete(str(number - 1))
        )
    assert await read_first_snapshot(run) == data


async def test_a_corrupt_pack_is_not_shared(async_runtime, root, home, data):
    await run_overwrite(async_runtime, root, "a")
    for pack in (home / "journal.db-files/shared").iterdir():
        pack.write_bytes(bytes(pack.stat().st_size))
    assert await read_first_snapshot(await run_overwrite(async_runtime, root, "b")) == data


@pytest.fixture
async def format_1_run(async_runtime, tmp_path):
    """A run recorded by the release that used format 1. Never rewrite the archive.

    Its steps 1, 2 and 4 changed files, and `data.csv` was attached after step 3. It was undone to
    step 3 and then to 0, and the second undo was reverted.
    """
    with tarfile.open(Path(__file__).with_name("fixtures") / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    export = tmp_path / "run.jsonl"
    export.write_text(export.read_text().replace("WORKSPACE", str(tmp_path / "workspace")))
    id = await async_runtime.restore(export)
    agent = Agent("coder", ScriptedModel(lambda request: "Done."), [workspace()])
    run = await async_runtime.get(id, agent)
    shutil.copytree(tmp_path / "run", run.folder)
    return run


async def test_format_1_snapshots_can_be_diffed_undone_and_redone(format_1_run, tmp_path):
    root = tmp_path / "workspace"
    assert [step.step for step in await undo.steps(format_1_run)] == [1, 2, 4]
    assert "-one\n+two\n" in await undo.diff(format_1_run)
    assert (await undo.redo(format_1_run)).restored == ["last.txt"]
    await undo.undo(format_1_run)
    untouched = {"data.csv": "a,b\n", "node_modules/x.js": "x"}
    assert read_files(root) == {"notes.txt": "one\n", "old.txt": "old\n"} | untouched


async def test_format_1_snapshots_can_be_forked_and_continued(format_1_run, async_runtime):
    conversation = Conversation(async_runtime, None)
    conversation.run = format_1_run
    assert await conversation.read_fork_files(0) == {"notes.txt": "one\n", "old.txt": "old\n"}
    expected = {"notes.txt": "two\n", "app/main.py": "main\n"}
    assert await conversation.read_fork_files(3) == expected
    await conversation.send()
    assert await conversation.read_fork_files(6) == expected | {"data.csv": "a,b\n"}
