"""Splitting of a long text into parts, and retrieval of the passages that match a question."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.tools.extraction.bm25 import score_passages

_MAX_PASSAGE_LENGTH = 900
_NOTICE_LENGTH = 160  # reserved for the lines that state the current part

_FENCE = re.compile(r"([ >]*)(?:[-*] |\d+\. )?(`{3,}(?=[^`]*$)|~{3,})")
_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_TABLE_HEADER = re.compile(r"(?:.*\n)??[^|\n]*\|.*\n[ >]*\|?(?: *:?-+:? *\|)+(?: *:?-+:? *)?\n")
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()\s]*\)")
_SEPARATORS = ("\n", ". ", "。", ", ", " ")


@dataclass(slots=True)
class _Block:
    text: str
    opening: str = ""  # The prefix of each chunk: a code fence or a table header.
    closing: str = ""
    level: int = 0  # the heading level, or 0

    @property
    def title(self) -> str:
        return truncate_to_line(_LINK.sub(r"\1", self.text[:1000]), 80)


def _parse_blocks(text: str) -> Iterator[_Block]:
    """Yield the headings, fenced code blocks and paragraphs of `text`."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    paragraph_lines: list[str] = []
    for line in lines:
        fence = _FENCE.match(line)
        heading = _HEADING.match(line)
        if not (fence or heading) and line.strip():
            paragraph_lines.append(line)
            continue
        if paragraph_lines:
            yield _build_text_block(paragraph_lines)
            paragraph_lines = []
        if heading:
            yield _Block(line, level=len(heading[1]))
        elif fence:
            code = [line]
            for code_line in lines:
                code.append(code_line)
                marker = code_line.strip(" >")
                if marker.startswith(fence[2]) and len(set(marker)) == 1:
                    break
            yield _Block("\n".join(code), f"{line}\n", f"\n{fence[1]}{fence[2]}")
    if paragraph_lines:
        yield _build_text_block(paragraph_lines)


def _build_text_block(lines: list[str]) -> _Block:
    header = _TABLE_HEADER.match("".join(f"{line[:2000]}\n" for line in lines[:3]))
    return _Block("\n".join(lines), header[0] if header else "")


def _split_block(block: _Block, first_length: int, max_length: int) -> Iterator[_Block]:
    """Split `block` at the best separators into chunks of at most `max_length` characters.

    The first chunk has at most `first_length` characters.
    """
    text = block.text
    start = 0
    opening = block.opening
    closing = block.closing
    if len(opening + closing) > max_length // 2:
        opening = closing = ""
    prefix = ""
    available_length = first_length
    while len(prefix) + len(text) - start > available_length:
        end = start + available_length - len(prefix + closing)
        earliest = start + (0 if prefix else len(opening))
        for separator in _SEPARATORS:
            is_row_boundary = separator == "\n" and opening
            search_start = earliest + 1 if is_row_boundary else (earliest + end) // 2
            if (index := text.rfind(separator, search_start, end)) >= 0:
                end = index + len(separator)
                break
        yield _Block(prefix + text[start:end].removesuffix("\n") + closing, opening, closing)
        start = end
        prefix = opening
        available_length = max_length
    yield _Block(prefix + text[start:], opening, closing)


def _group_blocks(blocks: Iterator[_Block] | list[_Block], max_length: int) -> list[list[_Block]]:
    """Group `blocks` into groups of at most `max_length`, keeping each heading with its text."""
    groups: list[list[_Block]] = [[]]
    used_length = 0
    for block in blocks:
        size = len(block.text)
        if used_length + size > max_length and (
            size <= max_length * 3 // 4 or used_length > max_length // 4
        ):
            last = groups[-1][-1]
            moves_heading = last.level and len(groups[-1]) > 1 and len(last.text) < max_length // 5
            groups.append([groups[-1].pop()] if moves_heading else [])
            used_length = len(last.text) + 2 if moves_heading else 0
        first, *other_chunks = (
            [block]
            if used_length + size <= max_length
            else _split_block(block, max_length - used_length, max_length)
        )
        groups[-1].append(first)
        groups += [[chunk] for chunk in other_chunks]
        used_length = (
            len(other_chunks[-1].text) + 2 if other_chunks else used_length + len(first.text) + 2
        )
    return groups


def _join_blocks(blocks: list[_Block]) -> str:
    return "\n\n".join(block.text for block in blocks)


def _format_outline(parts: list[list[_Block]], max_length: int) -> str:
    """Return the headings with their part numbers, within `max_length` characters.

    If not all headings fit, the highest-level heading of each part has priority.
    """
    entries = []
    for number, blocks in enumerate(parts, 1):
        headings = sorted((block.level, i) for i, block in enumerate(blocks) if block.level)
        for rank, (level, i) in enumerate(headings):
            # Ranking by trailing zero bits spreads the selection evenly over many parts.
            entries.append(((rank > 0, level, rank, -(number & -number)), number, i))
    selected = []
    for _, number, i in sorted(entries):
        line = f"{parts[number - 1][i].title} (part {number})"
        max_length -= len(line) + 1
        if max_length < 0:
            break
        selected.append((number, i, line))
    if not selected:
        return ""
    label = "Outline" if len(selected) == len(entries) else "Outline, shortened"
    return f"\n\n[{label}]\n" + "\n".join(line for *_, line in sorted(selected))


def _iter_passages(parts: list[list[_Block]], size: int) -> Iterator[tuple[int, str, str]]:
    """Yield (part number, heading, text) for each short passage. None spans two sections."""
    heading = ""
    for number, blocks in enumerate(parts, 1):
        for is_heading, run in groupby(blocks, lambda block: block.level > 0):
            if is_heading:
                *empty_headings, heading = (block.title for block in run)
                yield from ((number, title, "") for title in empty_headings)
            else:
                yield from (
                    (number, heading, _join_blocks(group))
                    for group in _group_blocks(list(run), size)
                )


def _format_best_passages(parts: list[list[_Block]], question: str, max_length: int) -> str:
    passages = list(_iter_passages(parts, min(_MAX_PASSAGE_LENGTH, max_length // 2)))
    scores = score_passages(question, [f"{title} {title} {text}" for _, title, text in passages])
    best_score = max(scores, default=0)
    matches = []
    for i in sorted(range(len(scores)), key=lambda i: -scores[i]):
        number, title, text = passages[i]
        entry = f"[part {number}] {title.lstrip('# ')}".rstrip() + f"\n{text}"
        max_length -= len(entry) + 2
        if scores[i] <= best_score / 4 or max_length < 0:
            break
        matches.append(entry)
    return "\n\n".join(matches)


def build_excerpt(
    text: str, *, part: int = 1, question: str | None = None, size: int = 8_000
) -> str:
    """Return a part of `text` with its outline, or the passages that match `question`.

    The result has at most `size` characters. A `text` within that limit is returned unchanged.
    """
    max_length = size * 5 // 6 - _NOTICE_LENGTH
    parts = _group_blocks(_parse_blocks(text), max_length) if len(text) > size else [[_Block(text)]]
    part_count = len(parts)
    if not 1 <= part <= part_count:
        valid_parts = "only part 1" if part_count == 1 else f"parts 1 to {part_count}"
        raise ToolError(f"There is no part {part}: the text has {valid_parts}.")
    if len(text) <= size:
        return text
    notice = ""
    if question and question.strip():
        if passages := _format_best_passages(parts, question, size - _NOTICE_LENGTH):
            return (
                f"[The passages that match best, from a text of {part_count} parts]\n\n{passages}"
            )
        notice = "[No passage matches the question.]\n"
    next_step = (
        f"Ask for part {part + 1}, or ask a question" if part < part_count else "This is the end"
    )
    body = f"{notice}[part {part} of {part_count}]\n\n{_join_blocks(parts[part - 1])}"
    footer = f"\n\n[End of part {part} of {part_count}. {next_step}.]"
    return body + _format_outline(parts, size - len(body + footer) - 24) + footer
