"""Output helpers for all commands. They interpret no markup and emit no control characters."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from outlast.core.events import Notice
from outlast.core.messages import Usage
from outlast.core.text import sanitize_for_terminal
from outlast.core.tool import convert_to_json_values

_STATUS_STYLES = {
    "completed": "green",
    "failed": "red",
    "running": "cyan",
    "sleeping": "magenta",
    "cancelled": "dim",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def create_console(stderr: bool = False) -> Console:
    # Detect the terminal once. Rich would otherwise make several system calls for each line.
    is_terminal = Console(stderr=stderr).is_terminal
    return Console(
        stderr=stderr, force_terminal=is_terminal, markup=False, emoji=False, highlight=False
    )


def print_status(text: str, style: str = "") -> None:
    """Print `text` to stderr, so that it reaches the user and not a pipe."""
    create_console(stderr=True).print(
        sanitize_for_terminal(text), style=style or None, soft_wrap=True
    )


def highlight_diff(diff: str) -> Text:
    lines = sanitize_for_terminal(diff).splitlines()
    return Text("\n").join(Text(line, _DIFF_STYLES.get(line[:1], "")) for line in lines)


def format_cost(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.4f}" if 0 < cost < 1 else f"${cost:,.2f}"


def format_usage(usage: Usage) -> str:
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    cost_label = "cost " if usage.cost is None else ""
    return f"{tokens} · {cost_label}{format_cost(usage.cost)}"


def format_progress(notice: Notice) -> str:
    """Return the amount that `notice` reports as done, and the estimated time left."""
    divisor, unit = (1e6, "MB") if notice.unit == "bytes" else (1, notice.unit)
    amount = f"{notice.done / divisor:,.0f} of {notice.total / divisor:,.0f} {unit}"
    if notice.remaining_seconds is None:
        return amount
    seconds = math.ceil(notice.remaining_seconds)
    return f"{amount}, about {f'{seconds} s' if seconds < 90 else f'{seconds / 60:.0f} min'} left"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(
    titles: Sequence[str], body: Sequence[Sequence[str]], numeric_titles: Sequence[str]
) -> None:
    """Print rows cropped at the terminal width, so that only the last column is truncated.

    `rich.table.Table` is not used, because it takes 1 to 2 ms per row.
    """
    rows = [titles, *body]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    stdout = create_console()
    for row in rows:
        line = Text(style="dim" if row is titles else "")
        for title, width, cell in zip(titles, widths, row, strict=True):
            padding = " " * (width - cell_len(cell))
            style = (
                _STATUS_STYLES.get(cell.partition(" ")[0], "yellow")
                if title == "STATUS" and cell != title
                else None
            )
            line.append(
                f"{padding}{cell}  " if title in numeric_titles else f"{cell}{padding}  ", style
            )
        line.rstrip()
        if stdout.is_terminal:
            line.truncate(stdout.width, overflow="ellipsis")
        stdout.print(line, soft_wrap=True)


def print_json(value: object) -> None:
    # ASCII output is independent of the terminal's encoding, and has no control characters.
    print(json.dumps(convert_to_json_values(value), indent=2))


@contextmanager
def protect_json_output(as_json: bool) -> Iterator[None]:
    """If `as_json`, redirect stdout to stderr, so tools and subprocesses cannot corrupt it."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    if as_json:
        os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
