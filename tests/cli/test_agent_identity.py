"""User-chosen agent names and note keys do not collide with the built-in assistant's."""

import subprocess
import sys
from pathlib import Path

import pytest

from outlast import Runtime
from tests.support.agents import create_scripted_agent

pytestmark = pytest.mark.exhaustive

NOTE_WRITING_AGENT_SOURCE = """
from contextlib import asynccontextmanager
from outlast import Agent, Kit, Toolset
from outlast.testing import ScriptedModel

class Chat(Toolset):
    @asynccontextmanager
    async def open(self, scope):
        await scope.note("workspace", "acme")
        yield Kit([])

agent = Agent("noter", ScriptedModel("Hello"), tools=[Chat()])
"""


def run_command(*arguments):
    command = [sys.executable, "-m", "outlast", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_toolset_can_use_workspace_as_a_note_key():
    Path("noter.py").write_text(NOTE_WRITING_AGENT_SOURCE)
    process = run_command("run", "--agent", "noter.py", "Hi")
    assert (process.returncode, process.stdout.strip()) == (0, "Hello"), process.stderr


def test_user_agent_named_assistant_is_not_resumed_as_the_builtin():
    with Runtime() as runtime:
        runtime.run(create_scripted_agent("One", name="assistant"), "Hi", id="own")
        process = run_command("send", "own", "More")
        assert process.returncode and "--agent" in process.stderr
        assert runtime.get("own").history()[-1].type == "run_finished"
