import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

from outlast.core.errors import ToolError
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.shell import client
from tests.support.environment import ROOT, wait_until
from tests.workspace.support import (
    is_process_alive,
    open_workspace,
    read_pid_file,
    requires_posix,
    requires_sandbox,
)

pytestmark = requires_posix

# A daemon that detaches from its parent, its process group and its session.
DAEMON_COMMAND = """python -c "
import os, time
if not os.fork():
    os.setsid()
    if not os.fork():
        print(os.getpid(), file=open('daemon.pid', 'w'), flush=True)
        time.sleep(300)
"; until [ -s daemon.pid ]; do sleep 0.02; done"""
requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux has a subreaper for daemons"
)


@pytest.fixture(
    params=[pytest.param(False, id="confined", marks=requires_sandbox), pytest.param(True)]
)
def unconfined(request):
    return request.param


@pytest.fixture
async def tools(root, unconfined):
    async with open_workspace(root, unconfined=unconfined) as tools:
        yield tools


async def test_output_exit_codes_and_input(tools, root):
    result = await tools.run_command("pwd; echo oops >&2; touch made; exit 3")
    assert result.text == f"{root}\noops\n[exit code 3]"
    assert result.details == {
        "exit_code": 3,
        "has_output": True,
        "exit_line": "\n[exit code 3]",
        "changed": ["made"],
    }
    assert "".join(tools.emitted_output) == f"{root}\noops\n"
    assert (
        await tools.get_output("python -c 'print(input(\"Name? \"))'", input="Zoë\n") == "Name? Zoë"
    )
    assert await tools.get_output("cat") == "(no output)"
    assert await tools.get_output("true", input="unread" * 100_000) == "(no output)"
    assert (
        await tools.get_output(r"printf '\033[31mred\033[0m\r\n1%%\r99%%\n\377'") == "red\n99%\n�"
    )
    assert await tools.get_output("echo $PAGER $NO_COLOR") == "cat 1"
    assert (await tools.run_command("false | cat")).details["exit_code"] == 1
    assert await tools.get_output("yes | head -1") == "y"
    password = await tools.run_command("python -c 'import getpass; getpass.getpass()'")
    assert "EOFError" in password.text
    assert "could not be started" in (await tools.run_command("echo \0")).text
    with pytest.raises(ToolError, match="seconds"):
        await tools.run_command("true", timeout=120_000)


@pytest.mark.exhaustive(except_first=True)
async def test_long_output_is_truncated_and_logged(tools):
    text = await tools.get_output("seq 100000")
    assert text.startswith("1\n2\n") and text.endswith("\n100000") and len(text) < 13_000
    log = re.search(r"left out\. (.*) has all of it", text)[1]
    assert (await tools.read_file(log, 50_000, 1)).startswith("50000\t50000\n")
    assert re.fullmatch(r"\$OUTLAST_LOGS/\w+\.log", log)
    assert await tools.search_files("54321", log) == f"{log}:54321: 54321"

    text = await tools.get_output("head -c 500000000 /dev/zero; echo end")
    log = re.search(r"499,988,004 bytes left out\. (.*) has the first 32 MB", text)[1]
    assert text.endswith("end") and int(await tools.get_output(f'wc -c < "{log}"')) < 34 << 20
    assert sum(map(len, tools.emitted_output)) < 10_000_000


@requires_linux
async def test_timeout_kills_the_process_tree_and_returns_the_output(tools, root):
    for timeout in (1, 5, 25):  # On a loaded machine, the command may not have reached `echo`.
        result = await tools.run_command(
            f"{DAEMON_COMMAND}; echo so far; sleep 300", timeout=timeout
        )
        if "so far" in result.text:
            break
    assert result.text.startswith(f"so far\n[Killed after {timeout} s.")
    assert result.details["timed_out"]
    wait_until(lambda: not is_process_alive(read_pid_file(root / "daemon.pid")))


async def test_output_is_streamed_and_cancellation_kills_the_command(tools, root):
    task = asyncio.create_task(tools.run_command("echo $$; sleep 300"))
    pid = await run_in_thread(wait_until, lambda: "".join(tools.emitted_output))
    task.cancel()
    await asyncio.wait([task])
    wait_until(lambda: not is_process_alive(pid))
    assert await tools.get_output("echo next") == "next"


async def test_a_server_can_be_queried_opened_read_and_stopped(tools, root):
    (root / "page.txt").write_text("hello")
    server_result = await tools.run_command("python -m http.server 0; echo never", background=True)
    url, log, pid = (server_result.details[key] for key in ("url", "log", "pid"))
    assert url in server_result.text and server_result.details["exit_code"] is None
    assert await tools.get_output(f"curl -fsS {url}/page.txt") == "hello"
    assert urlopen(f"{url}/page.txt").read() == b"hello"
    assert "GET /page.txt" in await tools.get_output(f"cat {log}")
    await tools.get_output(f"kill {pid}; while curl -so /dev/null {url}; do sleep 0.02; done")
    wait_until(lambda: "ended with exit code -15" in Path(log).read_text())

    failed_result = await tools.run_command("python missing.py", background=True)
    assert failed_result.details == {
        "exit_code": 2,
        "has_output": True,
        "exit_line": "\n[exit code 2]",
    }
    assert "missing.py" in failed_result.text


@requires_linux
async def test_close_kills_all_processes_and_removes_the_temp_directory(root, unconfined):
    async with open_workspace(root, unconfined=unconfined) as tools:
        temporary_directory = await tools.get_output(f"{DAEMON_COMMAND}; echo $TMPDIR")
        assert (
            is_process_alive(read_pid_file(root / "daemon.pid"))
            and Path(temporary_directory).is_dir()
        )
    wait_until(lambda: not is_process_alive(read_pid_file(root / "daemon.pid")))
    assert not Path(temporary_directory).exists()


@requires_linux
def test_no_process_survives_sigkill_of_the_owner(root, unconfined):
    script = f"""
import asyncio
from tests.workspace.support import open_workspace
async def main():
    async with open_workspace({str(root)!r}, unconfined={unconfined}) as tools:
        await tools.run_command({DAEMON_COMMAND!r})
        await tools.run_command("echo $$ > busy.pid; sleep 300")
asyncio.run(main())
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script], env=env, start_new_session=True) as owner:
        try:
            pids = [
                wait_until(lambda n=n: read_pid_file(root / f"{n}.pid")) for n in ("daemon", "busy")
            ]
            assert all(map(is_process_alive, pids))
        finally:
            os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_process_alive, pids)))


@requires_sandbox
async def test_run_continues_if_a_command_kills_the_supervisor(root):
    async with open_workspace(root) as tools:
        server = await tools.run_command("python -m http.server 0", background=True)
        with pytest.raises(ToolError, match="The shell itself ended"):
            await tools.run_command("kill -9 $PPID; sleep 300")
        wait_until(lambda: not is_process_alive(server.details["pid"]))
        assert "Earlier background commands have ended" in (await tools.run_command("true")).text
        assert await tools.get_output("echo fine") == "fine"


async def test_secrets_are_removed_from_the_environment(root, unconfined, monkeypatch):
    for name in ("OPENAI_API_KEY", "OUTLAST_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "decoy-value")
    async with open_workspace(root, unconfined=unconfined) as tools:
        assert "decoy-value" not in await tools.get_output("env")


@requires_posix
@pytest.mark.parametrize("directory", [".", "app"])
async def test_python_resolves_to_a_venv_created_by_the_same_command(tools, root, directory):
    create_command = f"mkdir -p {directory} && cd {directory} && python -m venv --without-pip .venv"
    prefix = await tools.get_output(
        f"{create_command} && python -c 'import sys; print(sys.prefix)'"
    )
    assert Path(prefix) == root / directory / ".venv"


@requires_sandbox
async def test_commit_succeeds_in_a_new_repository(root):
    commit = "git init -q && touch a && git add a && git commit -qm One"
    async with open_workspace(root) as tools:
        assert await tools.get_output(f"{commit} && git log --format=%an") == "Outlast"


@requires_posix
async def test_binary_output_is_replaced_by_a_placeholder(tools, root):
    (root / "blob").write_bytes(bytes(range(256)) * 20)
    assert await tools.get_output("echo one; cat blob; echo two") == "one\n[binary data]two"
    assert "199" in await tools.get_output("seq 200 | tr '\\n' '\\0'")


def test_empty_directory_of_a_crashed_shell_is_removed(tmp_path, monkeypatch):
    (tmp_path / "outlast-shell-dead").mkdir()
    (tmp_path / "outlast-shell-live/bin").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for grace_seconds, remaining_count in ((3600, 2), (-1, 1)):
        monkeypatch.setattr(client, "_GRACE_SECONDS", grace_seconds)
        client._remove_stale_directories.__wrapped__()
        assert len(list(tmp_path.glob("outlast-shell-*"))) == remaining_count


@pytest.mark.parametrize(
    "command", ["yes | head -1 && touch ran", "set -eu\nyes | head -1\ntouch ran"]
)
async def test_commands_skipped_by_a_broken_pipe_are_reported(tools, root, command):
    result = await tools.run_command(command)
    assert not (root / "ran").exists()
    assert result.details["exit_code"] == 141 and "may not have run" in result.text
    assert await tools.get_output("false || cd . && yes | head -1") == "y"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_failed_command_start_leaks_no_descriptors(tools):
    count = "sleep 0.1; ls /proc/$PPID/fd | wc -l"
    before = await tools.get_output(count)
    for _ in range(3):
        assert "could not be started" in (await tools.run_command("echo \0")).text
    assert await tools.get_output(count) == before
