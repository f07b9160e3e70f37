"""Truncation and sanitization of text for a model, a database or a terminal."""

import re
from collections.abc import Iterable
from itertools import takewhile
from operator import eq

PLACEHOLDER = "[masked]"
"""Replaces a secret in the journal, and so in what a model reads."""
PLACEHOLDER_ERROR = (
    f"Error: this call did not run. {PLACEHOLDER} stands for a secret that you can't read or pass "
    "on. Leave it out, have code read it from the environment, or ask the user to fill it in."
)

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
# All control characters but tab and newline, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_for_storage(text: str) -> str:
    """Replace NUL and lone surrogates, which databases and providers reject."""
    return _UNSTORABLE.sub("\ufffd", text)


def sanitize_for_terminal(text: str) -> str:
    """Replace control characters, so that `text` cannot send escape sequences to a terminal."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r", ""))


def get_common_prefix_length(first: Iterable[str], second: Iterable[str]) -> int:
    """Return the number of characters, or lines, before the first difference."""
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def truncate_to_line(text: str, max_length: int = 120) -> str:
    """Return `text` as one sanitized line of at most `max_length` characters."""
    scan_length = max_length * 4
    line = " ".join(sanitize_for_terminal(text[:scan_length]).split())
    if len(line) <= max_length and len(text) <= scan_length:
        return line
    return line[: max_length - 1] + "…"


def truncate_middle(text: str, max_length: int, hint: str = "") -> str:
    """Replace the middle of a `text` over `max_length` with the omitted length and `hint`."""
    if len(text) <= max_length:
        return text
    head_length = max_length * 2 // 3
    tail_length = max_length // 3
    omission_note = f"{len(text) - head_length - tail_length:,} characters left out{hint}"
    return f"{text[:head_length]}\n[… {omission_note} …]\n{text[-tail_length:]}"
