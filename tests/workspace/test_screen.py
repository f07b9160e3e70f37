"""Command output that redraws itself."""

import pytest

from outlast.tools.workspaces.shell.screen import Screen
from tests.workspace.support import requires_posix


@pytest.mark.parametrize("chunk_size", [1, 3, 1 << 20])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a\r\nb\r\r\n\nc", "a\nb\n\nc"),
        ("\r 1%\r50%\r99%\r\ndone\n", "99%\ndone\n"),
        ("bar 1\r     \rwarning\nbar 2\r", "warning\nbar 2"),
        ("\x1b[?25l\x1b[1;32m1\x1b(B\x1b[m\x1b[2K\x1b[1G2\x1b[K\x1b[?25h", "2"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\nend", "a 2\nb 2\nend"),
        ("outer\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n\nend", "outer 2\ninner 2\nend"),
        ("a 1\nb 1\r\x1b[2K\x1b[1A\x1b[2Klog\na 2\nb 2", "log\na 2\nb 2"),
        ("a\nb\nc\n\x1b[3F\x1b[Jend", "end"),
        ("wait ⠋\b⠙\b⠹\bok", "wait ok"),
        ("\x1b]0;title\a\x1b]8;;https://a.example\x1b\\link\x1b]8;;\x1b\\\x1b7", "link"),
        pytest.param("line\n" * 999 + "\x1b[Alast", "line\n" * 998 + "last\n", id="many lines"),
    ],
)
def test_a_redrawn_line_appears_once(output, expected, chunk_size):
    screen, data = Screen(), output.encode()
    chunks = (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    assert (b"".join(map(screen.feed, chunks)) + screen.get_text()).decode() == expected


def test_unterminated_line_is_not_retained():
    screen = Screen()
    scrolled = b"".join(screen.feed(b"x" * 50_000) for _ in range(21))
    assert scrolled + screen.get_text() == b"x" * 1_050_000 and len(screen.get_text()) == 50_000


@requires_posix
async def test_no_output_between_progress_bars_is_dropped(tools):
    output = await tools.get_output(
        r"for part in a b c; do printf '\r\033[32m%s/5000\033[0m' $(seq 5000);"
        r" printf '\nloss %s\n' $part; done"
    )
    assert output == "\n".join(f"5000/5000\nloss {part}" for part in "abc")
