"""A run in a real workspace, driven one turn at a time, with concurrent edits by a user."""

import asyncio
import shutil
from pathlib import Path

from outlast import Agent, ToolCall
from outlast.core.attachments import ATTACHMENTS_DIRECTORY, append_attachment_names
from outlast.testing import ScriptedModel
from outlast.tools import workspace

SIGNAL_DIRECTORY = "__pycache__"
"""Snapshots exclude this directory, so commands and tests can signal each other through it."""
PAUSE_COMMAND = (
    f"mkdir -p {SIGNAL_DIRECTORY}; : > {SIGNAL_DIRECTORY}/paused; "
    f"until [ -e {SIGNAL_DIRECTORY}/go ]; do sleep 0.01; done; "
    f"rm -r {SIGNAL_DIRECTORY}"
)
"""Makes a command wait for `resume_after`."""


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def read_files(root):
    return {
        path.relative_to(root).as_posix(): path.read_text()
        for path in root.rglob("*")
        if path.is_file() and SIGNAL_DIRECTORY not in path.parts
    }


async def async_wait_until(condition, timeout_seconds=60):
    async with asyncio.timeout(timeout_seconds):
        while not condition():
            await asyncio.sleep(0.01)


async def resume_after(root, action):
    """Wait for a command to reach `PAUSE_COMMAND`, call `action`, and let the command continue."""
    await async_wait_until((root / SIGNAL_DIRECTORY / "paused").exists)
    action()
    (root / SIGNAL_DIRECTORY / "go").touch()


class Conversation:
    def __init__(self, runtime, root, **workspace_options):
        self.runtime, self.root, self.run = runtime, root, None
        self.model = ScriptedModel(self._get_reply)
        self.agent = Agent("coder", self.model, [workspace(root, **workspace_options)])
        self._replies = []

    def _get_reply(self, request):
        return self._replies.pop(0) if self._replies else "Done."

    async def send(self, *calls, attachments=None):
        """Run a turn with one step for each of `calls`. A string is a command."""
        self._replies = [
            ToolCall("run_command", {"command": call}) if isinstance(call, str) else call
            for call in calls
        ]
        text, record = "Work", None
        if attachments:
            directory = (await self.runtime.engine()).journal.get_run_directory("source")
            write_files(directory / ATTACHMENTS_DIRECTORY, attachments)
            text, record = append_attachment_names(text, list(attachments))
        if self.run:
            await self.run.send(text, attachments=record)
        else:
            self.run = await self.runtime.start(self.agent, text, "source", attachments=record)
        return await self.run.result()

    async def send_and_edit(self, command, action):
        """Run `command`, and call `action` while it is at its `PAUSE_COMMAND`."""
        await asyncio.gather(self.send(command), resume_after(self.root, action))

    async def read_fork_files(self, step, message=None):
        fork = await self.run.fork(step, message)
        await fork.result()
        root = Path((await fork.state()).notes["workspace"]["path"])
        files = read_files(root)
        shutil.rmtree(root, ignore_errors=True)
        return files
