"""Replacement of a unique substring, tolerant of a model's whitespace errors. No I/O."""

import difflib
import heapq
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from unicodedata import normalize

from outlast.core.errors import ToolError
from outlast.tools.workspaces.files.line_diff import LineMatcher, split_lines


def replace_once(text: str, old: str, new: str) -> str:
    if not old:
        raise ToolError("`old` is empty. Quote the text to replace, or use write_file.")
    old = old.replace("\r\n", "\n")
    new = new.replace("\r\n", "\n")
    # Spreadsheet programs on macOS can save CR line endings.
    if "\r" in text and "\n" not in text:
        return replace_once(*(t.replace("\r", "\n") for t in (text, old, new))).replace("\n", "\r")
    lf_text = text.replace("\r\n", "\n")
    match _find_first_two(lf_text, old):
        case []:
            start, end, new = _match_loosely(lf_text, old, new)
        case [start]:
            end = start + len(old)
        case offsets:
            raise _build_ambiguity_error(
                lf_text.count("\n", 0, match_offset) for match_offset in offsets
            )
    start = _map_to_crlf_offset(text, lf_text, start)
    end = _map_to_crlf_offset(text, lf_text, end)
    line_end = text.find("\n", start)
    if line_end < 0:
        line_end = max(text.rfind("\n"), 0)
    if text[:line_end].endswith("\r"):
        new = new.replace("\n", "\r\n")
    return text[:start] + new + text[end:]


def _map_to_crlf_offset(text: str, lf_text: str, offset: int) -> int:
    """Map `offset` in `lf_text`, whose CRLFs were normalized, to the offset in `text`."""
    if len(text) == len(lf_text):
        return offset
    line_count = lf_text.count("\n", 0, offset)
    return offset + sum(line.endswith("\r") for line in text.split("\n", line_count)[:line_count])


def _find_first_two(text: str, substring: str) -> list[int]:
    """Return the offsets of the first two occurrences of `substring`, which may overlap."""
    first = text.find(substring)
    return [
        match_offset
        for match_offset in (first, text.find(substring, first + 1))
        if match_offset >= 0
    ]


def _build_ambiguity_error(line_indexes: Iterable[int]) -> ToolError:
    line_numbers = " and ".join(str(index + 1) for index in line_indexes)
    return ToolError(
        f"`old` matches more than once, at lines {line_numbers}. Quote more around it."
    )


def _match_loosely(text: str, old: str, new: str) -> tuple[int, int, str]:
    """Match complete lines, ignoring whitespace. Return the start, end and replacement text."""
    lines = split_lines(text)
    quoted = [line for line in old.split("\n") if line.strip()]
    line_indexes = [index for index, line in enumerate(lines) if line.strip()]
    normalized_text = _normalize_whitespace(lines[index] for index in line_indexes)
    offsets = _find_first_two(normalized_text, _normalize_whitespace(quoted)) if quoted else []
    matches = [
        line_indexes[normalized_text.count("\n", 0, match_offset) :][: len(quoted)]
        for match_offset in offsets
    ]
    if len(matches) > 1:
        raise _build_ambiguity_error(match[0] for match in matches)
    if not matches:
        raise ToolError(f"`old` is not in the file.{_describe_nearest_lines(lines, quoted)}")
    (match,) = matches
    start, end = (sum(map(len, lines[:index])) for index in (match[0], match[-1] + 1))
    file_lines = [lines[index].removesuffix("\n") for index in match]
    body = list(_apply_file_indentation(_strip_blank_margins(new, old), quoted, file_lines))
    if body and text[end - 1] == "\n":
        end -= 1
    return start, end, "\n".join(body)


def _strip_blank_margins(new: str, old: str) -> list[str]:
    """Return the lines of `new`, stripped of as many outer blank lines as `old` has."""

    def count_blank(lines: Iterable[str]) -> int:
        return len(list(takewhile(lambda line: not line.strip(), lines)))

    lines = new.split("\n")
    quoted = old.split("\n")
    leading_count = min(count_blank(lines), count_blank(quoted))
    lines = lines[leading_count:]
    max_trailing_count = max(count_blank(reversed(quoted)), 1)
    trailing_count = min(count_blank(reversed(lines)), max_trailing_count)
    return lines[: len(lines) - trailing_count]


def _apply_file_indentation(
    new: list[str], quoted: list[str], file_lines: list[str]
) -> Iterator[str]:
    """Yield unchanged lines as they are in the file, and other lines with its indentation."""
    pairs = [
        (_get_indent(quoted_line), _get_indent(line))
        for quoted_line, line in zip(quoted, file_lines, strict=True)
    ]
    indents = dict(pairs)
    for tag, quoted_index, quoted_end, new_start, new_end in LineMatcher(quoted, new).get_opcodes():
        if tag == "equal":
            yield from file_lines[quoted_index:quoted_end]
            continue
        for line in new[new_start:new_end]:
            # One quoted indentation may map to several, so the line at this index takes precedence.
            indents.update(pairs[quoted_index : quoted_index + 1])
            yield _reindent_line(line, indents)
            if line.strip() and quoted_index + 1 < quoted_end:
                quoted_index += 1


def _normalize_whitespace(lines: Iterable[str]) -> str:
    """Collapse whitespace and apply NFC, since a model cannot distinguish decomposed accents."""
    return normalize("NFC", "\n" + "".join(f"{' '.join(line.split())}\n" for line in lines))


def _get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _reindent_line(line: str, indents: dict[str, str]) -> str:
    if not line.strip():
        return ""
    known_indent = max(
        (indent for indent in indents if line.startswith(indent)), key=len, default=None
    )
    # The line is indented less than every quoted line.
    if known_indent is None:
        quoted = min(indents, key=len)
        indent_width = len(indents[quoted]) - len(quoted) + len(_get_indent(line))
        return indents[quoted][: max(indent_width, 0)] + line.lstrip()
    extra_indent = _get_indent(line)[len(known_indent) :]
    if "\t" in "".join(indents.values()):
        extra_indent = extra_indent.replace("    ", "\t")
    elif any(indents.values()):
        extra_indent = extra_indent.replace("\t", "    ")
    return indents[known_indent] + extra_indent + line.lstrip()


def _describe_nearest_lines(lines: list[str], quoted: list[str]) -> str:
    if not quoted:
        return ""
    anchor = max(range(len(quoted)), key=lambda index: len(quoted[index].strip()))
    words = set(re.findall(r"\w+", quoted[anchor]))

    def count_shared_words(index: int) -> int:
        return len(words.intersection(re.findall(r"\w+", lines[index][:500])))

    def compute_similarity(index: int) -> float:
        pair = lines[index].strip()[:500], quoted[anchor].strip()[:500]
        return difflib.SequenceMatcher(None, *pair, autojunk=False).ratio()

    candidates = heapq.nlargest(50, range(len(lines)), key=count_shared_words)
    best_indexes = [
        index
        for index in heapq.nlargest(2, candidates, key=compute_similarity)
        if compute_similarity(index) > 0.5
    ]
    context_ranges = (
        range(index - anchor, index - anchor + min(len(quoted), 20) + 1) for index in best_indexes
    )
    displayed_indexes = sorted(
        {index for indexes in context_ranges for index in indexes if 0 <= index < len(lines)}
    )
    listing = "\n".join(
        f"{index + 1}\t{lines[index].rstrip()[:300]}" for index in displayed_indexes
    )
    return f" The nearest lines:\n{listing}" if displayed_indexes else " Read the file again."
