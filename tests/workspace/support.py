"""Helpers that call a workspace's tools directly, with no model and no journal."""

import os
import sys
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from outlast.core.messages import generate_id
from outlast.core.tool import Context
from outlast.system.settings import get_data_directory
from outlast.tools import workspace
from outlast.tools.workspaces.sandbox.self_test import get_sandbox_status

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="the commands are for bash")
requires_sandbox = pytest.mark.skipif(
    not os.environ.get("CI") and not get_sandbox_status().is_enabled,
    reason="no sandbox on this machine",
)


class FakeScope:
    step = 0
    model_specs = ("scripted",)

    def __init__(self, agent_file=None):
        self.run_id = self.root_id = generate_id()
        self.folder = get_data_directory() / "runs" / self.run_id
        self.folder.mkdir(parents=True)
        self.private_paths = [get_data_directory() / "journal.db", get_data_directory() / "runs"]
        self.agent_file = agent_file
        self.notes, self.resources, self.exit_stack = {}, {}, AsyncExitStack()

    @property
    def internal(self):
        return self

    async def note(self, key, value):
        self.notes[key] = value

    def emit(self, event):
        pass

    async def keep(self, key, open):
        if key not in self.resources:
            self.resources[key] = await self.exit_stack.enter_async_context(open())
        return self.resources[key]

    async def release(self, key):
        self.resources.pop(key, None)


class WorkspaceTools:
    def __init__(self, kit):
        self.instructions = kit.instructions
        self.by_name = {tool.name: tool for tool in kit.tools}
        self.emitted_output = []

    def __getattr__(self, name):
        tool = self.by_name[name]
        context = Context("run", generate_id(), emit=self.emitted_output.append)
        return partial(tool, context) if tool.signature.context_parameter else tool

    async def read_file(self, *args, **options):
        return (await self.by_name["read_file"](*args, **options)).text

    async def get_output(self, command, **options):
        """Run `command`, assert that it succeeds, and return its output."""
        result = await self.run_command(command, **options)
        assert result.details["exit_code"] == 0, result.text
        return result.text.removesuffix("\n[exit code 0]")


@asynccontextmanager
async def open_workspace(root, agent_file=None, **options):
    scope = FakeScope(agent_file)
    async with scope.exit_stack, workspace(root, **options).open(scope) as kit:
        yield WorkspaceTools(kit)


@contextmanager
def serve_directory(directory):
    """Serve `directory` on loopback, and record the requested paths in `server.paths`."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def is_process_alive(pid):
    from outlast.tools.workspaces.shell.processes import list_process_tree

    return any(process.pid == int(pid) for process in list_process_tree(int(pid)))


def read_pid_file(path):
    return Path(path).exists() and Path(path).read_text().strip()
