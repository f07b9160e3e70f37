"""Text that `read_file` does not show, and its preservation when the model rewrites a file.

The model sees a placeholder for a secret, U+FFFD for a byte that is not UTF-8, only the start of
a long line, and no line endings. None of these substitutes may be written to the file. No I/O.
"""

import codecs
import re
from collections import Counter, defaultdict

from outlast.core.errors import ToolError
from outlast.core.text import PLACEHOLDER, get_common_prefix_length, truncate_to_line
from outlast.system import redaction
from outlast.tools.workspaces.files.line_diff import split_lines
from outlast.tools.workspaces.files.replace import replace_once
from outlast.tools.workspaces.files.text_format import detect_newline

MAX_LINE_BYTES = 2_000
MAX_INSERTED_LENGTH = 64 << 20
INVALID_BYTE = re.compile("[\udc80-\udcff]")

_TRUNCATION_MARKER = re.compile(r"\[… [\d,]+ more bytes\]")
_SECRET_HINT = (
    f"{PLACEHOLDER} stands for a secret, which can't be copied or moved. Keep its line as it is, "
    "or use edit_file and quote only the text beside it."
)


def truncate_line(line: bytes, unread_byte_count: int = 0) -> str:
    """Return `line` without its ending, truncated to MAX_LINE_BYTES but never inside a secret."""
    line = line.rstrip(b"\r\n")
    text = line.decode(errors="surrogateescape")
    if len(line) <= MAX_LINE_BYTES:
        return text
    end = len(codecs.utf_8_decode(line[:MAX_LINE_BYTES], "surrogateescape", False)[0])
    visible_text = text[: widen_to_secrets(text, end, end)[0]]
    omitted_count = unread_byte_count + len(line) - len(_encode_text(visible_text))
    return f"{visible_text}[… {omitted_count:,} more bytes]"


def widen_to_secrets(text: str, start: int, end: int) -> tuple[int, int]:
    """Move `start` and `end` outward so that neither splits a secret, which would reveal it."""
    for secret_start, secret_end in redaction.find_secret_spans(text):
        start = secret_start if secret_start < start < secret_end else start
        end = secret_end if secret_start < end < secret_end else end
    return start, end


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def rewrite_text(original: str, content: str, newline: str, has_redactions: bool) -> str:
    """Return `content` with what the model could not see of `original` put back.

    Raise ToolError if a substitute can't be resolved, or if a secret would be lost.
    """
    if newline == "\r" and "\n" not in original:
        original = original.replace("\r", "\n")
        content = content.replace("\r\n", "\n")
        return rewrite_text(original, content, "\n", has_redactions).replace("\n", "\r")
    original_lines = split_lines(original)
    redacted = redaction.redact_secrets(original)
    displayed_lines = split_lines(INVALID_BYTE.sub("\ufffd", redacted))
    for index, line in enumerate(original_lines):
        if len(line) > MAX_LINE_BYTES // 4:
            visible_text = redaction.redact_secrets(truncate_line(_encode_text(line)))
            if _TRUNCATION_MARKER.search(visible_text):
                displayed_lines[index] = INVALID_BYTE.sub("\ufffd", visible_text)
    restorer = _LineRestorer(original_lines, displayed_lines, newline)
    text = restorer.restore(content, has_redactions or redacted != original)
    for start, end in redaction.find_secret_spans(original):
        if original[start:end] not in text:
            line_number = original.count("\n", 0, start) + 1
            raise ToolError(
                f"Nothing was written: line {line_number} holds a secret, which this content "
                "would remove. Keep that line as read_file shows it, or use edit_file."
            )
    return text


def edit_text(original: str, old: str, new: str, has_redactions: bool) -> str:
    """Replace `old` with `new` in the text as the model sees it, so no match probes a secret."""
    redacted = redaction.redact_secrets(original)
    edited = replace_once(redacted, old, new)
    has_secrets = redacted != original
    if PLACEHOLDER in new and (has_secrets or has_redactions):
        return _LineRestorer(split_lines(original), split_lines(redacted), "").restore(edited, True)
    if not has_secrets:
        return edited
    start = get_common_prefix_length(redacted, edited)
    suffix_length = get_common_prefix_length(reversed(redacted[start:]), reversed(edited[start:]))
    inserted_text = edited[start : len(edited) - suffix_length]
    original_start, start_in_placeholder = get_original_offset(original, start)
    original_end, end_in_placeholder = get_original_offset(original, len(redacted) - suffix_length)
    # A secret that `old` quotes may share its first or last characters with `new`.
    prefix = original[:original_start] + PLACEHOLDER[:start_in_placeholder]
    suffix = original[original_end:]
    if end_in_placeholder:
        _, secret_end = widen_to_secrets(original, original_end + 1, original_end + 1)
        suffix = PLACEHOLDER[end_in_placeholder:] + original[secret_end:]
    if (start_in_placeholder or end_in_placeholder) and PLACEHOLDER not in old:
        raise ToolError(f"Nothing was written: `old` matches inside a placeholder. {_SECRET_HINT}")
    return prefix + inserted_text + suffix


def replace_every(original: str, old: str, new: str, has_redactions: bool) -> tuple[str, int]:
    """Replace each `old` that is outside the secrets of `original`. Return the text and the count.

    A line ending in `old` matches any, and those in `new` become the file's.
    """
    secret_spans = redaction.find_secret_spans(original)
    if PLACEHOLDER in old + new and (secret_spans or has_redactions):
        raise ToolError(f"Nothing was written. {_SECRET_HINT}")
    is_cr_only = "\r" in original and "\n" not in original
    new = new.replace("\r\n", "\n").replace("\n", "\r" if is_cr_only else detect_newline(original))
    old_lines = map(re.escape, old.replace("\r\n", "\n").split("\n"))
    pattern = re.compile(("\r" if is_cr_only else r"\r?\n").join(old_lines))
    pieces = [""]  # the text between the matches
    position = 0
    for start, end in [*secret_spans, (len(original), len(original))]:
        first, *others = pattern.split(original[position:start])
        pieces[-1] += first
        pieces += others
        pieces[-1] += original[start:end]
        position = end
    count = len(pieces) - 1
    if count * len(new) > MAX_INSERTED_LENGTH:
        raise ToolError(
            f"Nothing was written: {count:,} replacements would insert more than "
            f"{MAX_INSERTED_LENGTH:,} characters."
        )
    return new.join(pieces), count


def get_original_offset(original: str, redacted_offset: int) -> tuple[int, int]:
    """Map an offset in the redacted text to `original`.

    Inside a placeholder, return the secret's start and the offset within the placeholder.
    """
    offset = redacted_offset
    for start, end in redaction.find_secret_spans(original):
        if offset <= start:
            break
        if offset < start + len(PLACEHOLDER):
            return start, offset - start
        offset += end - start - len(PLACEHOLDER)
    return offset, 0


class _LineRestorer:
    """Maps each line that the model repeats, as it was displayed, back to the original line."""

    def __init__(self, original_lines: list[str], displayed_lines: list[str], newline: str) -> None:
        """`newline` ends the new lines. If it is empty, they keep the endings that they have."""
        self._original_lines = original_lines
        self._displayed_lines = [line.rstrip("\r\n") for line in displayed_lines]
        self._newline = newline
        self._has_invalid_bytes = any(map(INVALID_BYTE.search, original_lines))

    def restore(self, content: str, is_placeholder_reserved: bool) -> str:
        new_lines = split_lines(content)
        self._reject_reordering([line.strip() for line in new_lines])
        restored_lines = []
        for number, (line, original_line) in enumerate(self._align_lines(new_lines), 1):
            if original_line is None:
                self._reject_substitutes(line, number, is_placeholder_reserved)
            restored_lines.append(self._merge_line(line, original_line))
        return "".join(restored_lines)

    def _reject_reordering(self, new_texts: list[str]) -> None:
        """Lines that differ but are displayed alike, such as two keys, are matched by their order.

        That is sound only if none of them is added or removed, and no other line has moved.
        """
        old_texts = [line.strip() for line in self._displayed_lines]
        versions: defaultdict[str, set[str]] = defaultdict(set)
        for text, original_line in zip(old_texts, self._original_lines, strict=True):
            if text != original_line.strip():
                versions[text].add(original_line.strip())
        old_counts = Counter(old_texts)
        new_counts = Counter(new_texts)
        ambiguous_texts = {
            text for text in versions if len(versions[text]) > 1 and new_counts[text]
        }
        if not ambiguous_texts:
            return
        anchors = ambiguous_texts | {t for t in old_counts if old_counts[t] == new_counts[t] == 1}
        if [t for t in old_texts if t in anchors] != [t for t in new_texts if t in anchors]:
            raise ToolError(
                f"Nothing was written: different lines read "
                f"{truncate_to_line(min(ambiguous_texts))}"
                " and could be swapped. Keep the order of the lines, or use edit_file."
            )

    def _align_lines(self, new_lines: list[str]) -> list[tuple[str, str | None]]:
        """Pair each new line with its original, or with None if it is new."""
        originals = self._original_lines
        displayed = self._displayed_lines
        bodies = [line.rstrip("\r\n") for line in new_lines]
        start = get_common_prefix_length(displayed, bodies)
        suffix_length = get_common_prefix_length(
            reversed(displayed[start:]), reversed(bodies[start:])
        )
        end = len(originals) - suffix_length
        candidates: defaultdict[str, list[str]] = defaultdict(list)
        for index in reversed(range(start, end)):
            candidates[displayed[index].strip()].append(originals[index])
        middle = [
            candidates[body.strip()].pop() if candidates.get(body.strip()) else None
            for body in bodies[start : len(bodies) - suffix_length]
        ]
        return list(zip(new_lines, [*originals[:start], *middle, *originals[end:]], strict=True))

    def _merge_line(self, line: str, original_line: str | None) -> str:
        """Keep the spacing of `line`, and take its text and its ending from `original_line`."""
        newline = self._newline
        if original_line is not None:
            if line.strip() != original_line.strip():
                line = line.replace(line.strip(), original_line.strip(), 1)
            if newline and original_line.endswith("\n"):
                newline = "\r\n" if original_line.endswith("\r\n") else "\n"
        if newline == "\r\n" and line.endswith("\n") and not line.endswith("\r\n"):
            return line[:-1] + newline
        return line

    def _reject_substitutes(self, line: str, number: int, is_placeholder_reserved: bool) -> None:
        if is_placeholder_reserved and PLACEHOLDER in line:
            hint = _SECRET_HINT
        elif self._has_invalid_bytes and "\ufffd" in line:
            hint = "\ufffd stands for a byte that is not UTF-8. Convert the file with iconv first."
        elif _TRUNCATION_MARKER.search(line) and any(
            map(_TRUNCATION_MARKER.search, self._displayed_lines)
        ):
            hint = "read_file showed only the start of that line. Use edit_file."
        else:
            return
        raise ToolError(
            f"Nothing was written, because of line {number}: {truncate_to_line(line)}\n{hint}"
        )
