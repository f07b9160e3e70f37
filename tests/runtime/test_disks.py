"""The SQLite journal on real read-only and full file systems."""

import errno
import gzip
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from outlast import Runtime, tool
from outlast.journal.sqlite import deletion
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.disks import mount_disk
from tests.support.processes import OUTLAST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")

PRELUDE = """
import os, sys
from outlast import *
from outlast.testing import ScriptedModel
def read(size: int) -> str: return os.urandom(size // 2).hex()
def crash() -> None: os._exit(0)
def create_agent(*calls):
    model = ScriptedModel(*calls, "done", window=10**8)
    return Agent("agent", model, [read, crash], max_steps=9999)
def run(id, steps=1, size=10):
    return create_agent(*[ToolCall("read", {"size": size})] * steps).run("go", id=id)
"""
CRASH = 'create_agent(ToolCall("crash")).run("go", id="killed")'
FORMAT_1_JOURNAL = Path(__file__).with_name("journals") / "format-1.db.gz"


@pytest.fixture
def disk(tmp_path):
    with mount_disk(tmp_path / "disk", "6m") as disk:
        yield disk


def run_script(disk, code):
    return disk.run(sys.executable, "-c", PRELUDE + code).stdout


def list_statuses(disk):
    runs = json.loads(disk.run(*OUTLAST, "runs", "--json").stdout)
    return {run["id"]: run["status"] for run in runs}


@pytest.mark.parametrize("state", ["closed", "killed", "killed, without -shm"])
@pytest.mark.parametrize("failure", ["read-only", "full"])
def test_runs_can_be_listed_shown_and_exported(disk, state, failure):
    code = 'run("first"); print(Runtime().export("first").decode(), end="", flush=True)\n'
    exported = run_script(disk, code + ("" if state == "closed" else CRASH))
    assert (disk.path / "journal.db-wal").exists() == (state != "closed")
    if "without" in state:
        (disk.path / "journal.db-shm").unlink()
    if failure == "read-only":
        disk.remount("ro")
    else:
        disk.fill()

    expected = {"first": "completed"} | ({} if state == "closed" else {"killed": "interrupted"})
    assert list_statuses(disk) == expected
    assert disk.run(*OUTLAST, "export", "first").stdout == exported
    assert "completed · 2 steps" in disk.run(*OUTLAST, "show", "fir").stdout


def test_a_format_1_journal_is_readable_without_migrating_it(disk):
    content = gzip.decompress(FORMAT_1_JOURNAL.read_bytes())
    (disk.path / "journal.db").write_bytes(content)
    disk.remount("ro")
    Path("migrated.db").write_bytes(content)
    with Runtime("migrated.db") as runtime:
        statuses = {info.id: info.status for info in runtime.list()}
        exports = "".join(runtime.export(run_id).decode() for run_id in statuses)

    assert len(statuses) == 8 and list_statuses(disk) == statuses
    code = f'for id in {list(statuses)}: print(Runtime().export(id).decode(), end="")'
    assert run_script(disk, code) == exports
    assert "completed" in disk.run(*OUTLAST, "show", "completed").stdout
    assert (disk.path / "journal.db").read_bytes() == content


def test_a_read_only_runtime_rejects_writes_until_the_disk_is_writable(disk):
    run_script(disk, 'run("first")')
    disk.remount("ro")
    output = run_script(disk, f"""
with Runtime() as runtime:
    first = runtime.get("first")
    for write in (lambda: first.rename("new"), lambda: runtime.delete("first"), lambda: run("b")):
        try: write()
        except JournalError as error: print("read-only" in str(error).lower())
    os.system("mount -o remount,rw {disk.mount_point}")
    first.rename("new")
    print(first.result().output, runtime.list()[0].title)
""")  # fmt: skip
    assert output.split() == ["True", "True", "True", "done", "new"]


def test_a_reader_of_a_read_only_mount_follows_a_writer(disk, tmp_path):
    (view := tmp_path / "view").mkdir()
    run_script(disk, 'run("first")')
    disk.run("mount", "--bind", "-o", "ro", disk.mount_point, view)
    output = run_script(disk, f"""
import subprocess, time
writer = {PRELUDE!r} + '''
def wait() -> None: print(flush=True); input()
Agent("agent", ScriptedModel(ToolCall("wait"), "done"), [wait]).run("go", id="live")'''
with Runtime("{view}/journal.db") as runtime:
    print(len(runtime.list()))
    process = subprocess.Popen([sys.executable, "-c", writer], stdin=-1, stdout=-1)
    process.stdout.readline()
    print(runtime.get("live").status)
    process.stdin.write(b"\\n"); process.stdin.flush()
    print(runtime.get("live").result().output)
    process.wait()
    print(len(runtime.list(status="completed")))
""")  # fmt: skip
    assert output.split() == ["1", "running", "done", "2"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("final_code", ["", CRASH], ids=["closed", "killed"])
def test_deleting_frees_space_on_a_disk_that_another_program_filled(disk, final_code):
    run_script(disk, f'run("large", 100, 15_000); run("kept", 20, 15_000)\n{final_code}')
    disk.fill()
    list_statuses(disk)
    disk.fill()
    assert "Deleted 1 run" in disk.run(*OUTLAST, "delete", "large").stderr
    assert shutil.disk_usage(disk.path).free > 1_000_000
    assert "large" not in list_statuses(disk)
    code = 'print(len(Runtime().get("kept").history()), run("new").output)'
    assert run_script(disk, code).split() == ["64", "done"]


def test_deleting_frees_space_on_a_disk_that_the_journal_filled(disk):
    output = run_script(disk, """
try:
    for number in range(100): run(f"run-{number}", 10, 30_000)
except JournalError as error:
    print(number, "disk is full" in str(error))
    with Runtime() as runtime:
        for id in ("run-0", "run-1", "run-2"): runtime.delete(id)
    print(run("new", 10, 30_000).output)
""")  # fmt: skip
    run_count, is_reported, answer = output.split()
    assert int(run_count) > 12 and (is_reported, answer) == ("True", "done")
    with closing(sqlite3.connect(shutil.copy(disk.path / "journal.db", "copy.db"))) as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_an_unfinished_deletion_never_mixes_events_into_a_new_run(home, monkeypatch):
    def fail(connection, max_count):
        raise OSError(errno.ENOSPC, "No space left on device")

    large = create_scripted_agent(
        create_tool_call("read"), "old", tools=[tool(lambda: "x" * 2_000_000, name="read")]
    )
    with Runtime() as runtime:
        runtime.run(large, "go", id="same")
        with monkeypatch.context() as patch:
            patch.setattr(deletion, "purge_events", fail)
            assert runtime.delete("same") == ["same"]
        assert runtime.run(create_scripted_agent("new"), "go", id="same").output == "new"
        assert runtime.get("same").history()[-1].seq == 4
        runtime.delete("same")
    assert (home / "journal.db").stat().st_size < 100_000


def test_a_missing_journal_on_a_read_only_disk_is_reported(disk):
    disk.remount("ro")
    result = disk.run(*OUTLAST, "runs", code=1)
    assert "Read-only file system" in result.stderr and "OUTLAST_JOURNAL" in result.stderr
