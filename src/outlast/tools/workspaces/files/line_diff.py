"""Line-based diffs that avoid difflib's quadratic running time. No I/O."""

import io
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

from outlast.core.text import get_common_prefix_length

NO_NEWLINE_MARKER = "\n\\ No newline at end of file\n"

_CHUNK_LINES = 500


def split_lines(text: str) -> list[str]:
    """Split `text` at LF only, unlike `str.splitlines`, and keep the line endings."""
    return io.StringIO(text, newline="\n").readlines()


def format_hunks(a: list[str], b: list[str]) -> Iterator[str]:
    """Yield the lines of a unified diff from `a` to `b`, without the file header."""

    def format_range(start: int, end: int) -> str:
        first_line_number = start + 1 if end > start else start
        return f"{first_line_number},{end - start}"

    def prefix_lines(prefix: str, lines: list[str]) -> Iterator[str]:
        for line in lines:
            yield prefix + line + ("" if line.endswith("\n") else NO_NEWLINE_MARKER)

    for group in LineMatcher(a, b).get_grouped_opcodes():
        a_range = format_range(group[0][1], group[-1][2])
        b_range = format_range(group[0][3], group[-1][4])
        yield f"@@ -{a_range} +{b_range} @@\n"
        for tag, a_start, a_end, b_start, b_end in group:
            yield from prefix_lines(" " if tag == "equal" else "-", a[a_start:a_end])
            if tag != "equal":
                yield from prefix_lines("+", b[b_start:b_end])


class LineMatcher(SequenceMatcher[str]):
    """A matcher that splits its input at anchor lines, because difflib takes quadratic time."""

    def __init__(self, a: list[str], b: list[str]) -> None:
        super().__init__()
        self.a = a
        self.b = b

    def get_matching_blocks(self) -> list[Match]:
        prefix_length = get_common_prefix_length(self.a, self.b)
        a = self.a[prefix_length:]
        b = self.b[prefix_length:]
        suffix_length = get_common_prefix_length(reversed(a), reversed(b))
        a = a[: len(a) - suffix_length]
        b = b[: len(b) - suffix_length]
        blocks = [Match(0, 0, prefix_length)]
        for i, j in _match_lines(a, b):
            last = blocks[-1]
            if prefix_length + i - last.a == prefix_length + j - last.b == last.size:
                blocks[-1] = Match(last.a, last.b, last.size + 1)
            else:
                blocks.append(Match(prefix_length + i, prefix_length + j, 1))
        return [*blocks, Match(prefix_length + len(a), prefix_length + len(b), suffix_length)]


def _match_lines(a: list[str], b: list[str]) -> Iterator[tuple[int, int]]:
    i = j = 0
    for a_end, b_end in [*_find_anchors(a, b), (len(a), len(b))]:
        while i < a_end and j < b_end:
            if a[i] == b[j]:
                matches = [(0, 0)]
            else:
                chunks = a[i : min(a_end, i + _CHUNK_LINES)], b[j : min(b_end, j + _CHUNK_LINES)]
                blocks = SequenceMatcher(None, *chunks).get_matching_blocks()
                matches = [(x + n, y + n) for x, y, size in blocks for n in range(size)]
            yield from ((i + x, j + y) for x, y in matches)
            x, y = matches[-1] if matches else (_CHUNK_LINES, _CHUNK_LINES)
            i = i + x + 1
            j = j + y + 1
        if a_end < len(a):
            yield a_end, b_end
        i = a_end + 1
        j = b_end + 1


def _find_anchors(a: list[str], b: list[str]) -> list[tuple[int, int]]:
    """Return the index pairs of the longest common subsequence of lines unique on both sides."""
    a_counts = Counter(a)
    b_counts = Counter(b)
    b_index_by_line = {line: j for j, line in enumerate(b) if a_counts[line] == b_counts[line] == 1}
    # `tails[n]` is the last pair of the best subsequence of length n + 1.
    tails: list[tuple[int, int]] = []
    predecessors: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((i, b_index_by_line[line]) for i, line in enumerate(a) if line in b_index_by_line):
        length = bisect(tails, pair[1], key=lambda end: end[1])
        predecessors[pair] = tails[length - 1] if length else None
        tails[length : length + 1] = [pair]
    anchors = []
    last = tails[-1] if tails else None
    while last:
        anchors.append(last)
        last = predecessors[last]
    return anchors[::-1]
