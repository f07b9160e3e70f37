import asyncio
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from outlast.core.errors import ToolError
from outlast.tools.workspaces.snapshots import Tracker, disk, scanning, store
from outlast.tools.workspaces.snapshots.restore import restore_paths
from tests.support.environment import require_executable

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes and links")


class FakeScope:
    """A stub with the parts of `Scope` that `Tracker` uses."""

    def __init__(self, directory, notes=()):
        self.folder, self.notes, self.notices = directory, dict(notes), []

    async def note(self, key, value):
        self.notes[key] = msgspec.json.decode(msgspec.json.encode(value))

    def emit(self, event):
        self.notices.append(event.text)


def read_contents(root):
    def describe_path(path):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return str(path.readlink())
        return stat.S_IMODE(mode), path.read_bytes() if stat.S_ISREG(mode) else None

    return {str(path.relative_to(root)): describe_path(path) for path in root.rglob("*")}


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "my wörk").mkdir()
    (root / "old.txt").write_text("old")
    return root


@pytest.fixture
def scope(tmp_path):
    return FakeScope(tmp_path / "run")


@pytest.fixture
def shell(scope, root):
    tracker = Tracker(scope, root)

    async def shell(command):
        async with tracker.track_call("call") as change:
            process = await asyncio.create_subprocess_shell(command, cwd=root)
            assert await process.wait() == 0
        return change.paths

    return shell


@pytest.fixture
def fork(scope, tmp_path_factory):
    async def fork(notes):
        directory = tmp_path_factory.mktemp("fork")
        if scope.folder.exists():
            shutil.copytree(scope.folder, directory / "run", copy_function=os.link)
        await Tracker(FakeScope(directory / "run", notes), directory / "files").restore_fork()
        return read_contents(directory / "files")

    return fork


def get_stored_bytes(scope):
    return sum(path.stat().st_size for path in scope.folder.rglob("0*"))


async def test_change_lists_its_paths(shell):
    assert await shell("mkdir -p a/b empty; echo 1 > a/b/c; rm old.txt") == [
        "a/b/c",
        "empty/",
        "old.txt",
    ]
    assert await shell("touch a/b/c; cat a/b/c >/dev/null") == []
    assert await shell("chmod +x a/b/c") == ["a/b/c"]


async def test_edits_between_calls_are_not_attributed_to_a_call(shell, root):
    await shell("true")
    (root / "mine").write_text("mine")
    assert await shell("echo > new") == ["new"]


async def test_a_fork_gets_the_files_of_each_step(shell, scope, root, fork):
    steps = [({}, read_contents(root))]
    for command in (
        "mkdir -p a/b empty; printf 'x\\r\\n\\0' > a/b/c; chmod 751 a/b/c; chmod 700 empty; :>nil",
        "ln -s /nowhere dangling; ln -s a alias; head -c 700000 /dev/urandom > big",
        "rm -r a old.txt; echo file > a; mkdir old.txt; echo inner > old.txt/x; chmod 555 old.txt",
        "echo odd > 'line\nbreak'; rm alias; mkdir alias",
    ):
        await shell(command)
        steps.append((dict(scope.notes), read_contents(root)))
    for notes, files in steps:
        assert await fork(notes) == files


@pytest.mark.parametrize(("count", "flushes"), [(3, ["fsync"] * 4), (100, ["syncfs"])])
def test_restore_uses_fsync_for_few_files_and_syncfs_for_many(count, flushes):
    code = f"""if True:
        from pathlib import Path
        from outlast.tools.workspaces.snapshots.restore import Entry, restore_paths
        targets = {{str(n): Entry("file", 0o644) for n in range({count})}}
        restore_paths(Path("files").resolve(), {{}}, targets, lambda entry: [b"text"])"""
    strace_argv = [require_executable("strace"), "-qq", "-o", "trace", "-e", "fsync,syncfs"]
    subprocess.run([*strace_argv, sys.executable, "-c", code], check=True)
    assert re.findall(r"(?m)^(\w+)\(\d+\) += 0$", Path("trace").read_text()) == flushes
    assert [path.read_text() for path in Path("files").iterdir()] == ["text"] * count


async def test_a_fork_of_a_run_that_changed_nothing_copies_its_workspace(root, fork):
    assert await fork({"workspace": {"path": str(root), "run": "source"}}) == read_contents(root)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
async def test_non_utf8_file_names_are_supported(shell, scope, root, fork):
    assert await shell("echo x > \"$(printf 'caf\\351')\"") == ["caf\ufffd"]
    assert await fork(scope.notes) == read_contents(root)


async def test_change_within_one_clock_tick_is_detected(scope, root, monkeypatch):
    scan, now = scanning.scan_workspace, store.time.time_ns() // 10**9 * 10**9

    def scan_with_coarse_times(*arguments):
        return {p: (*s[:2], now, now, s[4]) for p, s in scan(*arguments).items()}

    monkeypatch.setattr(scanning, "scan_workspace", scan_with_coarse_times)
    monkeypatch.setattr(store.time, "time_ns", lambda: now + 10**9)
    async with Tracker(scope, root).track_call("call") as change:
        (root / "old.txt").write_text("new")
    assert change.paths == ["old.txt"]


async def test_unchanged_files_are_not_reread_but_a_forged_mtime_is_detected(
    shell, scope, root, monkeypatch
):
    await asyncio.sleep(0.06)
    await shell("true")
    opened_names, open = [], disk.DirectoryHandle.open
    monkeypatch.setattr(
        disk.DirectoryHandle, "open", lambda *a: opened_names.append(a[1]) or open(*a)
    )
    async with Tracker(scope, root).track_call("after a resume"):
        pass
    assert opened_names == []
    forge_command = "cp -p old.txt ../time; printf new > old.txt; touch -r ../time old.txt"
    assert await shell(forge_command) == ["old.txt"]


async def test_storage_grows_with_the_changes(shell, scope, root):
    for number in range(300):
        (root / f"{number}.txt").write_text(f"{number}" * 100)
    (root / "log").write_bytes(os.urandom(20 * 256 * 1024))
    await asyncio.sleep(0.06)
    await shell("true")
    size = get_stored_bytes(scope)
    for command in ("echo 1 > 1.txt", "echo more >> log", "cp log copy", "mv copy moved", "true"):
        await shell(command)
    assert get_stored_bytes(scope) - size < 8000


async def test_environments_and_caches_are_excluded(shell, scope, fork):
    assert await shell(
        "mkdir -p .git any/lib app/node_modules app/__pycache__ target; echo > app/main.py;"
        "touch .git/config any/pyvenv.cfg any/lib/x app/node_modules/x target/CACHEDIR.TAG"
    ) == ["app/main.py"]
    assert sorted(await fork(scope.notes)) == ["app", "app/main.py", "old.txt"]
    assert scope.notices == []


async def test_environment_created_in_a_project_does_not_hide_it(shell):
    await shell("mkdir -p app/bin; echo > app/main.py")
    assert await shell("cd app; mkdir lib; touch pyvenv.cfg lib/x bin/y; echo 2 > main.py") == [
        "app/bin/y",
        "app/main.py",
    ]


async def test_links_are_never_followed(shell, scope, tmp_path):
    (tmp_path / "decoy").mkdir()
    (tmp_path / "decoy" / "key").write_text("the decoy's words")
    assert await shell("ln -s ../decoy in; ln -s ../decoy/key key; ln -s . loop") == [
        "in",
        "key",
        "loop",
    ]
    assert not any(b"decoy's words" in p.read_bytes() for p in scope.folder.rglob("0*"))


def test_restore_never_follows_a_symlink(root, tmp_path):
    (tmp_path / "decoy").mkdir()
    (root / "swapped").symlink_to(tmp_path / "decoy")
    file = disk.Entry("file", 0o644)
    with pytest.raises(OSError):
        restore_paths(root, {"swapped": disk.Entry("folder", 0o755)}, {"swapped/x": file}, list)
    assert read_contents(tmp_path / "decoy") == {}


async def test_excluded_paths_are_reported(shell, scope, fork, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(store, "MAX_TOTAL_BYTES", 1500)
    monkeypatch.setattr(disk, "MAX_DIRECTORY_ENTRIES", 150)
    await shell("mkfifo pipe")
    await shell("head -c 1001 /dev/zero > huge")
    await shell("head -c 800 /dev/zero > fits; head -c 900 /dev/zero > over")
    await shell("mkdir many; cd many; touch $(seq 151)")
    await shell(f"mkdir -p {'d/' * 120}")
    assert [notice.split()[3][:4] for notice in scope.notices] == [
        "pipe",
        "huge",
        "over",
        "many",
        "d/d/",
    ]
    assert {Path(p).parts[0] for p in await fork(scope.notes)} == {"old.txt", "fits", "d"}


async def test_a_failed_or_cancelled_call_is_recorded(scope, root, fork):
    tracker, written = Tracker(scope, root), asyncio.Event()
    with pytest.raises(KeyError):
        async with tracker.track_call("fails") as change:
            (root / "failed").touch()
            raise KeyError
    assert change.paths == ["failed"]

    async def block_forever():
        async with tracker.track_call("hangs"):
            (root / "cancelled").touch()
            written.set()
            await asyncio.Future()

    task = asyncio.create_task(block_forever())
    await written.wait()
    task.cancel()
    await asyncio.wait([task])
    assert sorted(await fork(scope.notes)) == ["cancelled", "failed", "old.txt"]


async def test_a_call_that_could_not_be_undone_does_not_run(shell, scope, root):
    scope.folder.write_text("in the way")
    with pytest.raises(ToolError, match="Nothing was done"):
        await shell("rm old.txt")
    scope.folder.unlink()
    assert await shell("rm old.txt") == ["old.txt"]


@pytest.mark.parametrize("corrupt", [lambda data: data[:-5], lambda data: b"X" + data[1:]])
async def test_corrupt_snapshot_is_never_restored(shell, scope, fork, corrupt):
    await shell("true")
    (pack,) = scope.folder.rglob("0*")
    pack.write_bytes(corrupt(pack.read_bytes()))
    with pytest.raises(store.SnapshotError, match="damaged"):
        await fork(scope.notes)
