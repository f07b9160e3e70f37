"""`--file` attaches a PDF or a text file to a message."""

import json
from pathlib import Path

from tests.support.processes import run_cli
from tests.tools.test_page_pdf import build_pdf


def test_run_and_send_attach_files(fake_provider):
    fake_provider.script = ["One", "Two"]
    Path("reader.py").write_text("from outlast import Agent\nagent = Agent('reader')")
    Path("q3.pdf").write_bytes(build_pdf("Revenue rose"))
    Path("notes.txt").write_bytes("a\r\nb".encode("utf-16"))
    run_cli("run", "--agent", "reader.py", "--id", "r", "--file", "q3.pdf", "Read")
    run_cli("send", "r", "--file", "notes.txt", "Compare")
    first, _, second = fake_provider.requests[-1]["messages"]
    assert "data:application/pdf;base64," in json.dumps(first)
    assert second["content"] == 'Compare\n\n<file name="notes.txt">\na\nb\n</file>'
