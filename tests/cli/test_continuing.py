"""Continuing a run from the terminal."""

import subprocess

import pytest

from tests.support.fake_provider import FakeProvider
from tests.support.processes import OUTLAST, run_cli, start_process

pytestmark = pytest.mark.exhaustive


def test_repeated_run_command_prints_the_answer_to_its_own_prompt(fake_provider, shop_arguments):
    fake_provider.script = ["one", "two"]
    run_cli("run", "go", "--id", "r", *shop_arguments)
    assert run_cli("send", "r", "more").stdout == "two\n"
    assert run_cli("run", "go", "--id", "r", *shop_arguments).stdout == "one\n"
    assert len(fake_provider.requests) == 2


def test_open_chat_uses_a_corrected_base_url(fake_provider, home, shop_arguments, monkeypatch):
    monkeypatch.delenv("OUTLAST_MODEL")
    monkeypatch.delenv("OUTLAST_BASE_URL")
    (home / ".env").write_text(f"OUTLAST_BASE_URL={fake_provider.url}\n")
    fake_provider.script = [404]
    command = [*OUTLAST, "chat", *shop_arguments, "--model", "groq/m"]
    with (
        FakeProvider("corrected") as corrected,
        start_process(*command, stdin=subprocess.PIPE) as chat,
    ):
        print("go", file=chat.stdin, flush=True)
        assert any(line.startswith("failed") for line in chat.stderr)
        (home / ".env").write_text(f"OUTLAST_BASE_URL={corrected.url}/\n")
        assert chat.communicate("again\n")[0] == "corrected\n"
