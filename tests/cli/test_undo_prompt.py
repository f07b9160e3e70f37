"""The confirmation prompt of `outlast undo`, in a real terminal."""

import pytest

from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.cli.test_chat import terminal  # noqa: F401


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(("answer", "exit_code"), [("y", 0), ("n", 2)])
def test_undo_confirms_unsandboxed_changes(terminal, tmp_path, answer, exit_code):  # noqa: F811
    model = ScriptedModel(ToolCall("run_command", {"command": "echo 1 > made.txt"}), "Done.")
    Agent("a", model, [workspace(tmp_path, unconfined=True)]).run("Work", id="r")
    terminal.start_command("undo", "r")
    terminal.wait_for_text("\n  made.txt\n")
    terminal.send_keys(answer, "Enter", prompt="[y/N]")
    terminal.wait_for_text(f"exit code {exit_code}")
    assert (tmp_path / "made.txt").exists() == (answer == "n")
