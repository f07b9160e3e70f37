"""Matching and formatting for `search_files`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple
from unicodedata import normalize

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage
from outlast.system import redaction
from outlast.tools.workspaces.files import regex_worker
from outlast.tools.workspaces.files.hidden_text import (
    INVALID_BYTE,
    get_original_offset,
    widen_to_secrets,
)

MAX_MATCHES = 100
MAX_CONTEXT_LINES = 20
MAX_SKIPPED_NAMES = 10

SkipReason = Literal["secrets", "link", "binary", "not UTF-8", "too large", "unreadable"]
_Matcher = Callable[[str, int], list[tuple[int, int]]]
"""Takes a text and a maximum count, and returns the line index and column of each match."""


class SearchQuery(NamedTuple):
    text: str
    is_regex: bool = False
    context_lines: int = 0


@dataclass(slots=True)
class Search:
    """The result of one query, accumulated file by file."""

    query: SearchQuery
    find_matches: _Matcher
    rows: list[str] = field(default_factory=list)
    match_count: int = 0
    skipped_files: dict[str, SkipReason] = field(default_factory=dict)
    stop_notice: str = ""
    """Why the remaining files must not be searched."""

    def add_file(self, name: str, content: str) -> None:
        if not self.query.text.isascii() and INVALID_BYTE.search(content):
            self.skipped_files[name] = "not UTF-8"
        content = content.removesuffix("\n")
        remaining_count = MAX_MATCHES - self.match_count
        try:
            matches = self.find_matches(content, remaining_count + 1)
        except regex_worker.MatchTimeoutError:
            self.stop_notice = (
                f"[The search stopped in {name} after {regex_worker.MAX_MATCH_SECONDS:g} s. "
                "Use a simpler pattern, without nested repetition, or narrow the search.]"
            )
            return
        if len(matches) > remaining_count:
            self.stop_notice = "[There is more. Narrow the search.]"
        if columns := dict(matches[:remaining_count]):
            self.match_count += len(columns)
            self._add_rows(name, content.split("\n"), columns)

    def _add_rows(self, name: str, lines: list[str], columns: dict[int, int]) -> None:
        """Add each match as `name:7: text`, and each context line as `name-8- text`."""
        margin = self.query.context_lines
        indexes = {
            index
            for match_index in columns
            for index in range(max(match_index - margin, 0), match_index + margin + 1)
            if index < len(lines)
        }
        for index in sorted(indexes):
            if margin and self.rows and index - 1 not in indexes:
                self.rows.append("--")
            line = lines[index]
            column, _ = get_original_offset(line, columns.get(index, 0))
            start, end = widen_to_secrets(line, max(column - 100, 0), column + 200)
            excerpt = line[start:end].rstrip() if margin else line[start:end].strip()
            mark = ":" if index in columns else "-"
            self.rows.append(f"{name}{mark}{index + 1}{mark} {sanitize_for_storage(excerpt)}")

    def format_result(self) -> str:
        no_match = (
            "No match." if self.query.is_regex else "No match. `text` is literal, not a regex."
        )
        rows = [*self.rows, self.stop_notice] if self.stop_notice else self.rows or [no_match]
        labels = [
            f"{name} ({reason})"
            for name, reason in self.skipped_files.items()
            # Credential files and links would otherwise be listed after every result.
            if not (self.rows and reason in ("secrets", "link"))
        ]
        if labels:
            names = ", ".join(labels[:MAX_SKIPPED_NAMES])
            if (unnamed_count := len(labels) - MAX_SKIPPED_NAMES) > 0:
                names += f" and {unnamed_count:,} more"
            rows = [*rows, f"[Not searched: {names}]"]
        return "\n".join(rows)


@contextmanager
def start_search(query: SearchQuery) -> Iterator[Search]:
    """Yield a search of redacted text: a match inside a secret would let the model guess it."""
    if not query.text:
        raise ToolError("`text` is empty. Give the text to find.")
    if not 0 <= query.context_lines <= MAX_CONTEXT_LINES:
        raise ToolError(
            f"`context_lines` must be 0 to {MAX_CONTEXT_LINES}, got {query.context_lines}."
        )
    if not query.is_regex:
        folded_text = _fold_case(query.text)
        yield Search(query, lambda text, count: [*islice(_find_literal(folded_text, text), count)])
        return
    with regex_worker.start_regex_worker(normalize("NFC", query.text)) as worker:

        def find_matches(text: str, max_count: int) -> list[tuple[int, int]]:
            return worker.find_matches(normalize("NFC", redaction.redact_secrets(text)), max_count)

        yield Search(query, find_matches)


def _fold_case(text: str) -> str:
    return normalize("NFC", text).lower()


def _find_literal(folded_text: str, content: str) -> Iterator[tuple[int, int]]:
    if folded_text in _fold_case(content):
        lines = _fold_case(redaction.redact_secrets(content)).split("\n")
        for index, line in enumerate(lines):
            if (column := line.find(folded_text)) >= 0:
                yield index, column
