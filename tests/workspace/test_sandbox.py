"""Sandbox restrictions. Every denied access targets a decoy that the test itself creates."""

import os
import shlex
import socket
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest

from outlast.tools.workspaces.sandbox import self_test
from tests.support.environment import require_executable
from tests.workspace.support import open_workspace, requires_sandbox, serve_directory

pytestmark = requires_sandbox


@pytest.fixture(params=["plain", "with a secret"])
async def tools(request, root):
    """A secret in the workspace routes every read through the broker too."""
    if request.param == "with a secret":
        (root / ".env").write_text("KEY=decoy")
    async with open_workspace(root) as tools:
        yield tools


async def assert_denied(tools, *commands):
    for command in commands:
        result = await tools.run_command(command)
        assert result.details["exit_code"] != 0, command
        assert "denied" in result.text or "not permitted" in result.text, (command, result.text)


def read_directory_state(directory):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
    }


async def test_paths_outside_the_workspace_are_inaccessible(tools, root, home):
    outside = root.parent / "outside"
    outside.mkdir()
    for decoy in (outside / "decoy", home / "journal.db", home / ".env"):
        decoy.write_text("# secret")
    before = read_directory_state(outside)
    await tools.get_output("ln -s ../outside link; touch mine")
    for prefix in ("../outside", "link", str(outside)):
        await assert_denied(
            tools,
            *(
                f"{operation} {prefix}/decoy"
                for operation in ("cat", "rm -f", "chmod 777", "touch", "echo >>")
            ),
            *(
                f"{operation} {prefix}/new"
                for operation in ("echo >", "mkdir", "ln -s x", "mkfifo", "mv mine")
            ),
            f"ls {prefix}/",
            f"ln {prefix}/decoy hard",
        )
    await assert_denied(tools, f"cat {home}/journal.db", f"cat {home}/.env", f"ls {home}/runs")
    assert read_directory_state(outside) == before


async def test_other_processes_cannot_be_inspected_or_killed(tools):
    with subprocess.Popen(["sleep", "300"], env={"DECOY_KEY": "secret"}) as decoy:
        try:
            await assert_denied(tools, f"cat /proc/{decoy.pid}/environ")
            assert (await tools.run_command(f"kill {decoy.pid}")).details["exit_code"] == 1
            assert decoy.poll() is None
        finally:
            decoy.kill()


async def test_host_executed_files_are_read_only(root):
    git = [
        require_executable("git"),
        "-C",
        root,
        "-c",
        "user.name=A",
        "-c",
        "user.email=a@example.com",
    ]
    (root / "agents").mkdir()
    for name in ("agents/mine.py", "mcp.json", ".env"):
        (root / name).write_text("one\n")
    (root / "current").symlink_to("agents")
    for step in (["init", "-q"], ["add", "agents"], ["commit", "-qm", "First"]):
        subprocess.run([*git, *step], check=True)
    before = read_directory_state(root)
    async with open_workspace(root, root / "current/mine.py", protect=[root / "mcp.json"]) as tools:
        assert await tools.get_output("git log --format=%s; cat mcp.json") == "First\none"
        assert "?? mcp.json" in await tools.get_output("git status --short")
        for path in (".git/config", "agents/mine.py", "mcp.json", ".env"):
            await assert_denied(
                tools,
                *(
                    f"{operation} {path}"
                    for operation in ("echo >>", "rm -f", "chmod +x", "truncate -s0")
                ),
                f"mv {path} moved",
                f"ln {path} linked",
                f"echo two > $TMPDIR/new; mv $TMPDIR/new {path}",
            )
        await assert_denied(
            tools,
            *(
                f"{operation} .git/hooks/pre-commit"
                for operation in ("echo >", "ln -s x", "mkdir", "mkfifo")
            ),
            "mv .git moved",
            "mv agents moved",
            "rm current",
        )
        result = await tools.run_command('ln -s "$PWD/.env" $TMPDIR/link; cat .env $TMPDIR/link')
        assert result.text.count("No such file") == 2 and "one" not in result.text.split()
        assert read_directory_state(root) == before
        await tools.get_output("echo fine > agents/other.py")


async def test_outlasts_own_environment_is_read_only_within_a_workspace(root, monkeypatch):
    (root / ".venv/lib").mkdir(parents=True)
    (root / ".venv/lib/decoy.py").write_text("print('usable')")
    async with open_workspace(root) as tools:
        assert ".venv-project" not in tools.instructions
    self_test.get_sandbox_status()
    monkeypatch.setattr("outlast.tools.workspaces.protection.sys.prefix", str(root / ".venv"))
    monkeypatch.setattr(sys, "executable", sys._base_executable)
    async with open_workspace(root) as tools:
        assert "venv .venv-project" in tools.instructions
        assert await tools.get_output("python .venv/lib/decoy.py") == "usable"
        await assert_denied(tools, "echo > .venv/lib/decoy.pth", "rm -r .venv")


async def test_home_directory_is_denied_except_shared_paths(root, tmp_path, monkeypatch):
    home = tmp_path / "user"
    (home / "tools").mkdir(parents=True)
    (home / "decoy").write_text("secret")
    (home / "tools/hello").write_text("#!/bin/sh\necho hello")
    (home / "tools/hello").chmod(0o755)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/tools{os.pathsep}{os.environ['PATH']}")
    async with open_workspace(root, share=["~/tools"]) as tools:
        assert await tools.get_output("hello") == "hello"
        await assert_denied(tools, f"cat {home}/decoy", f"ls {home}", f"touch {home}/tools/new")


async def test_common_operations_succeed(tools, root):
    await tools.write_file(
        "pool.py",
        """
import asyncio, multiprocessing, os, shutil, socket, sqlite3, tempfile
if __name__ == "__main__":
    sqlite3.connect("a.db").executescript("pragma journal_mode=wal; create table t(a)")
    shutil.copytree("a", "copy", symlinks=True)
    tempfile.TemporaryFile().write(b"x")
    socket.socket(socket.AF_INET, socket.SOCK_DGRAM).close()
    server = socket.create_server("own.sock", family=socket.AF_UNIX)
    socket.socket(socket.AF_UNIX).connect("own.sock")
    asyncio.run(asyncio.sleep(0))
    with multiprocessing.Pool(2) as pool:
        print(pool.map(abs, [-1, -2]))
""",
    )
    script = f"""set -e
mkdir -p "$PWD/a/b/"; echo 1 > a/b/f; ln a/b/f a/hard; ln -s target a/soft; echo 2 > a/soft
touch -d @1000 a/hard; tar cf $TMPDIR/a.tar a; rm -r a; tar xf $TMPDIR/a.tar; stat -c %Y a/b/f
sed -i s/2/3/ a/target; cat a/soft <(echo 4); echo 5 > /dev/stderr; echo 6 | cat /dev/stdin
mkfifo pipe; echo 7 > pipe & cat pipe
printf '#!/bin/sh\\necho 8' > s.sh; chmod +x s.sh; ./s.sh
(umask 077; touch private); stat -c %a private; cat /proc/self/comm
ln -s /proc/self/comm indirect; head indirect; git init -q repo
{shlex.quote(sys.executable)} pool.py"""
    assert (await tools.get_output(script)).split("\n") == [
        *("1000", "3", "4", "5", "6", "7", "8", "600", "cat", "head", "[1, 2]")
    ]


async def test_other_local_services_are_unreachable(tools, tmp_path):
    with serve_directory(tmp_path) as decoy:
        for url in (decoy.host, f"localhost:{decoy.server_port}"):
            assert (await tools.run_command(f"curl -s {url}")).details["exit_code"] == 7
        proxy_response = await tools.get_output(f"curl -s --noproxy '' {decoy.host}")
        assert "OUTLAST_ALLOW_HOSTS" in proxy_response
        assert decoy.paths == []
    with (
        TemporaryDirectory() as short_directory,
        socket.create_server(f"{short_directory}/decoy", family=socket.AF_UNIX),
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagrams,
    ):
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{short_directory}/decoy')"
        await assert_denied(tools, f'python -c "{connect}"')
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        await tools.run_command(f"echo x > /dev/udp/127.0.0.1/{datagrams.getsockname()[1]}")
        with pytest.raises(BlockingIOError):
            datagrams.recv(10)


async def test_allowed_hosts_and_the_package_index_are_reachable(root, tmp_path, monkeypatch):
    with (
        serve_directory(root) as allowed,
        serve_directory(root) as index,
        serve_directory(root) as decoy,
    ):
        monkeypatch.setenv("OUTLAST_ALLOW_HOSTS", f"localhost:{allowed.server_port}")
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        monkeypatch.delenv("PIP_INDEX_URL", raising=False)
        (tmp_path / "pip").mkdir()
        (tmp_path / "pip/pip.conf").write_text(f"[global]\nindex-url = http://me:pw@{index.host}/")
        async with open_workspace(root) as tools:
            assert await tools.get_output("echo $PIP_INDEX_URL") == f"http://{index.host}/"
            for host in (f"localhost:{allowed.server_port}", index.host):
                await tools.get_output(f"curl -fs {host} && curl -fs --noproxy '' {host}")
            assert (await tools.run_command(f"curl -s {decoy.host}")).details["exit_code"] == 7
        assert (len(allowed.paths), len(index.paths), decoy.paths) == (2, 2, [])


def test_broker_answers_dns_queries():
    from outlast.tools.workspaces.sandbox import dns

    question = b"\x09localhost\0\0\x01\0\x01"
    query = b"id\x01\0\0\x01" + bytes(6) + question
    with (
        socket.create_connection(("127.0.0.1", dns.get_server_port())) as connection,
        connection.makefile("rb") as file,
    ):
        connection.sendall(len(query).to_bytes(2) + query)
        reply = file.read(int.from_bytes(file.read(2)))
    assert reply.startswith(b"id\x81\x80\0\x01\0\x01" + bytes(4) + question)
    assert reply.endswith(b"\0\x04\x7f\0\0\x01")


async def test_wildcard_listener_is_bound_to_loopback(tools):
    code = (
        "import socket; s = socket.create_server(('0.0.0.0', 0)); s.listen(); "
        "print(s.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 2 * 8))"
    )
    assert await tools.get_output(f'python -c "{code}"') == r"b'lo\x00'"


async def test_supervisor_loads_no_code_from_the_workspace(root, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", "/usr/lib") + ":")
    (root / "libm.so.6").write_text("no library")
    for name in ("msgspec", "subprocess", "sitecustomize", "outlast"):
        (root / f"{name}.py").write_text("raise SystemExit('planted')")
    async with open_workspace(root) as tools:
        assert await tools.get_output("echo fine") == "fine"


def patch_supervisor(monkeypatch, code):
    command = self_test.get_supervisor_argv()
    patch = f"from outlast.tools.workspaces.sandbox import kernel; {code}; k.main()"
    command[3] = command[3].replace("k.main()", patch)
    for module in ("sandbox.self_test", "shell.client"):
        monkeypatch.setattr(
            f"outlast.tools.workspaces.{module}.get_supervisor_argv", lambda: command
        )


def test_self_test_detects_an_ineffective_sandbox(monkeypatch):
    patch_supervisor(
        monkeypatch, "kernel.apply_landlock = lambda *a, **k: 0; kernel.NOTIFY = kernel.ALLOW"
    )
    status = self_test._get_cached_status.__wrapped__()
    assert not status.is_enabled and "a command could read outside" in status.summary
    assert "approval" in status.summary and "Landlock" in status.hint


def test_hanging_self_test_times_out(monkeypatch):
    patch_supervisor(
        monkeypatch, "import time; kernel.install_seccomp_filter = lambda rules: time.sleep(300)"
    )
    monkeypatch.setattr(self_test, "_TIMEOUT_SECONDS", 1)
    status = self_test._get_cached_status.__wrapped__()
    assert not status.is_enabled and "took over 1 s" in status.summary


async def test_sandbox_works_with_an_older_landlock_abi(root, monkeypatch):
    patch_supervisor(monkeypatch, "kernel.get_landlock_version = lambda: 2")
    assert self_test._get_cached_status.__wrapped__().is_enabled
    async with open_workspace(root) as tools:
        await test_other_processes_cannot_be_inspected_or_killed(tools)
        await tools.get_output("sleep 300 & kill $!")
        assert (await tools.run_command("sleep 300", timeout=0.1)).details["timed_out"]
        (root.parent / "decoy").write_text("whole")
        await assert_denied(tools, "python -c \"import os; os.truncate('../decoy', 0)\"")
