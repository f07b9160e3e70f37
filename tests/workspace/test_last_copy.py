"""Content that snapshots exclude is never lost to an undo or a file tool."""

import pytest

from outlast import ToolCall
from outlast.tools.workspaces import undo
from outlast.tools.workspaces.snapshots import disk, store
from tests.workspace.conversation import Conversation, read_files, write_files
from tests.workspace.support import requires_posix, requires_sandbox

pytestmark = requires_posix

LARGE_CONTENT = "large" * 100
ORIGINAL_FILES = {
    "notes.txt": "notes",
    "big.csv": LARGE_CONTENT,
    ".cache/model.bin": "weights",
    "node_modules/a/patched.js": "patched",
    "app/__pycache__/a.pyc": "bytecode",
}


@pytest.fixture(autouse=True)
def original_files(root, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 100)
    write_files(root, ORIGINAL_FILES)


@pytest.fixture(
    params=[pytest.param(False, marks=requires_sandbox), True], ids=["sandboxed", "unconfined"]
)
def conversation(async_runtime, root, request):
    return Conversation(async_runtime, root, unconfined=request.param)


def build_write_call(path, content="new"):
    return ToolCall("write_file", {"path": path, "content": content})


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("commands", "lost_path", "retained"),
    [
        (["head -c 9 big.csv > small", "rm big.csv"], "big.csv", {"small": "largelarg"}),
        (["mv .cache/model.bin .", "mv model.bin m"], ".cache/model.bin", {"m": "weights"}),
        (["cp .cache/model.bin m; : > .cache/model.bin"], ".cache/model.bin", {"m": "weights"}),
        (["mv node_modules/a/patched.js p"], "node_modules/a/patched.js", {"p": "patched"}),
        (["mv .cache cache"], ".cache", {"cache/model.bin": "weights"}),
        (
            ["mv .cache/model.bin notes.txt"],
            ".cache/model.bin",
            {"notes.txt.before-undo": "weights"},
        ),
    ],
    ids=["large", "moved twice", "truncated", "package", "directory", "over a file"],
)
async def test_an_undo_keeps_the_last_copy(conversation, root, commands, lost_path, retained):
    await conversation.send(build_write_call("written"), *commands)
    files = read_files(root)
    with pytest.raises(undo.ConflictError) as conflict:
        await undo.undo(conversation.run, confirmed=list(files))
    assert (conflict.value.reason, conflict.value.paths) == ("last_copy", [lost_path])
    assert read_files(root) == files
    result = await undo.undo(conversation.run, force=True)
    assert (result.kept, result.removed) == (list(retained), ["written"])
    assert lost_path in result.left
    assert read_files(root).items() >= (retained | {"notes.txt": "notes"}).items()
    await undo.redo(conversation.run)
    assert read_files(root) == files


async def test_caches_and_installed_packages_do_not_block_an_undo(conversation, root):
    await conversation.send(
        "rm -r app/__pycache__; echo 1 > .cache/new; echo 1 > node_modules/new; cp big.csv copy;"
        "mkdir -p env/lib; echo 1 > env/pyvenv.cfg; echo 1 > env/lib/a",
        "rm env/lib/a copy; echo 2 > notes.txt",
    )
    assert (await undo.undo(conversation.run, confirmed=["notes.txt"])).restored == ["notes.txt"]


async def test_a_loss_before_the_undone_steps_does_not_block_them(conversation, root):
    await conversation.send("mv .cache/model.bin .", build_write_call("written"))
    assert (await undo.undo(conversation.run, 1)).removed == ["written"]


@pytest.mark.parametrize(
    "call",
    [
        build_write_call("big.csv"),
        build_write_call("app/../.cache/model.bin"),
        ToolCall("edit_file", {"path": "node_modules/a/patched.js", "old": "patched", "new": "x"}),
    ],
    ids=["large", "cache", "package"],
)
async def test_overwriting_excluded_content_requires_approval(async_runtime, root, call):
    conversation = Conversation(async_runtime, root)
    result = await conversation.send(
        build_write_call("notes.txt", "notes"), build_write_call(".cache/new"), call
    )
    assert [pending.arguments for pending in result.pending] == [call.arguments]
    assert (
        read_files(root).items()
        >= {k: v for k, v in ORIGINAL_FILES.items() if "pyc" not in k}.items()
    )
    await conversation.run.approve(result.pending[0].call_id)
    await conversation.run.result()
    with pytest.raises(undo.ConflictError, match=call.arguments["path"].rpartition("/")[2]):
        await undo.undo(conversation.run)


async def test_source_beside_an_environment_or_bulk_data_is_snapshotted(
    async_runtime, root, monkeypatch
):
    monkeypatch.setattr(disk, "MAX_DIRECTORY_ENTRIES", 30)
    sources = dict.fromkeys(
        [
            *["tool/main.py", "tool/data.txt", "tool/bin/run.sh", "tool/lib/pkg/a.py"],
            *["tagged/main.rs", "data/load.py", "data/scripts/clean.R"],
        ],
        "mine",
    )
    excluded = [
        *["tool/pyvenv.cfg", "tool/bin/activate", "tool/lib/python3.15/site-packages/a.py"],
        *[".venv/pyvenv.cfg", ".venv/bin/tool.py", "tagged/CACHEDIR.TAG"],
        *(f"data/{directory}{number}.jpg" for directory in ("", "raw/") for number in range(20)),
    ]
    write_files(root, sources | dict.fromkeys(excluded, "excluded"))
    conversation = Conversation(async_runtime, root)
    assert (await conversation.send(*map(build_write_call, sources))).status == "completed"
    assert await conversation.read_fork_files(0, "Other") == sources | {"notes.txt": "notes"}
    assert (await undo.undo(conversation.run)).restored == sorted(sources)
    assert read_files(root).items() >= sources.items()
    assert (await conversation.send(build_write_call("data/raw/1.jpg"))).status == "waiting"
