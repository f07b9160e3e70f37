"""`outlast chat`, in a real terminal."""

import shlex
import subprocess
from pathlib import Path

import pytest

from outlast import Runtime
from tests.support.agents import create_tool_call
from tests.support.environment import require_executable, wait_until
from tests.support.processes import OUTLAST, run_cli


class Terminal:
    def __init__(self, socket):
        self.tmux = [require_executable("tmux"), "-u", "-S", str(socket), "-f", "/dev/null"]

    def run_tmux(self, *arguments):
        return subprocess.run(
            [*self.tmux, *arguments], capture_output=True, encoding="utf-8"
        ).stdout

    def start_command(self, *arguments):
        command = f"{shlex.join([*OUTLAST, *arguments])}; echo exit code $?; sleep 600"
        self.run_tmux(
            "new-session", "-d", "-x", "120", "-y", "100", "sh", "-c", f"trap : INT; {command}"
        )

    def capture_screen(self):
        return self.run_tmux("capture-pane", "-p").rstrip()

    def wait_for_text(self, text):
        wait_until(lambda: text in self.capture_screen())

    def send_keys(self, *keys, prompt=">"):
        wait_until(lambda: prompt in self.capture_screen().rpartition("\n")[2])
        self.run_tmux("send-keys", *keys)


@pytest.fixture
def terminal(tmp_path_factory):
    terminal = Terminal(tmp_path_factory.mktemp("tty") / "s")
    yield terminal
    print(terminal.capture_screen())
    terminal.run_tmux("kill-server")


def test_chat_supports_markdown_approval_ctrl_c_and_history(
    fake_provider, shop_arguments, terminal
):
    fake_provider.script = [
        "# Prices\n\nTea is **cheap**.\n\n```python\nprint(1)\n```",
        create_tool_call("pay", amount=5),
        "Paid.",
        create_tool_call("hold"),
        "Going on.",
    ]
    terminal.start_command("chat", *shop_arguments)
    terminal.send_keys("one\\", "Enter", "two", "M-Enter", "three", "Enter")
    terminal.wait_for_text("Tea is cheap.")
    assert fake_provider.requests[0]["messages"][-1]["content"] == "one\ntwo\nthree"
    assert "```" not in terminal.capture_screen()

    terminal.send_keys("Buy it", "Enter")
    terminal.send_keys("y", "Enter", prompt="Run it?")
    terminal.wait_for_text("Paid.")
    assert Path("paid").read_text() == "5\n"

    terminal.send_keys("Wait", "Enter")
    wait_until(Path("holding").exists)
    terminal.run_tmux("send-keys", "C-c")
    terminal.wait_for_text("cancelled · run")
    terminal.send_keys("Up", "Enter")
    terminal.wait_for_text("Going on.")
    assert fake_provider.requests[-1]["messages"][-1]["content"] == "Wait"
    terminal.send_keys("C-d")
    terminal.wait_for_text("exit code 0")


def test_chat_shows_diffs_and_undoes_changes(fake_provider, terminal, tmp_path):
    (tmp_path / "notes.txt").write_text("old line\n")
    fake_provider.script = [
        create_tool_call("edit_file", path="notes.txt", old="old", new="new"),
        "Edited.",
    ]
    terminal.start_command("chat", "--workspace", str(tmp_path))
    terminal.send_keys("Edit it", "Enter")
    terminal.wait_for_text("Edited.")
    assert "-old line\n+new line" in terminal.capture_screen()
    terminal.send_keys("/undo", "Enter")
    terminal.wait_for_text("Restored: notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "old line\n"


@pytest.mark.exhaustive
def test_chat_reopens_an_earlier_run(fake_provider, shop_arguments):
    fake_provider.script = ["First answer.", "Second answer."]
    run_cli("run", *shop_arguments, "--id", "earlier", "First question")
    process = run_cli("chat", "earl", input="Second question\n")
    assert (
        process.stdout == "First answer.\nSecond answer.\n" and "> First question" in process.stderr
    )
    with Runtime() as runtime:
        assert [(info.id, info.steps) for info in runtime.list()] == [("earlier", 2)]


@pytest.mark.exhaustive
def test_relative_journal_path_survives_a_working_directory_change(fake_provider):
    fake_provider.script = [create_tool_call("write_file", path="a.txt", content="A"), "Done"]
    Path("began/work").mkdir(parents=True)
    environment = {"OUTLAST_JOURNAL": str(Path("runs.db").absolute())}
    run_cli("run", "--id", "r", "--workspace", "work", "Write", cwd="began", env=environment)
    process = run_cli("chat", "r", input="/undo\n", env={"OUTLAST_JOURNAL": "runs.db"})
    assert "Removed: a.txt" in process.stderr and not Path("began/runs.db").exists()
