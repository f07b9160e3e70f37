"""Lines that are printed above the terminal's live display."""

import io
import re

from rich.console import Console
from rich.text import Text

from outlast.cli import live_display


def test_burst_of_lines_shares_redraws_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr(live_display, "_MIN_PRINT_INTERVAL_SECONDS", float("inf"))
    output = io.StringIO()
    display = live_display.LiveDisplay(Console(file=output, force_terminal=True, width=20))
    display.auto_refresh = False
    display.update("status")
    lines = [f"line{index}{'x' * 30}" for index in range(100)]
    with display:
        for line in lines[:50]:
            display.print_line(Text(line, "dim"))
        display.print_block("block")
        for line in lines[50:]:
            display.print_line(Text(line))
    assert re.findall(r"line\w+|block", output.getvalue()) == [*lines[:50], "block", *lines[50:]]
    assert output.getvalue().count("status") < 10
