"""Reducing a command's output to what a terminal would end up showing. No I/O."""

import re

_MAX_EDITABLE_LINES = 200
_MAX_LINE_BYTES = 1 << 16

_STYLE = re.compile(rb"\x1b\[[0-9;:]*m")
_CONTROL = re.compile(
    rb"(?P<text>[^\r\n\x08\x1b]+)|[\r\n]|\x08+"
    rb"|\x1b\[(?P<parameter>[0-?]*)[ -/]*(?P<command>[@-~])"
    rb"|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)|\x1b[ -/]*[0-~]|\x1b"
)
_INCOMPLETE_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}|\][^\a\x1b\n]{0,2048}\x1b?)?[ -/]{0,4}\Z")
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Screen:
    """The last lines of the output, which cursor movements can still redraw.

    Text that is written at the start of a line replaces that whole line.
    """

    def __init__(self) -> None:
        self._lines = [b""]
        self._row = 0
        self._is_at_line_start = True
        self._incomplete_escape = b""

    def get_text(self) -> bytes:
        """Return the output that `feed` has not returned yet."""
        return b"\n".join(self._lines)

    def feed(self, data: bytes) -> bytes:
        """Apply `data`, and return the output that has scrolled out of the editable lines."""
        data = self._incomplete_escape + data
        self._incomplete_escape = b""
        if incomplete := _INCOMPLETE_ESCAPE.search(data, max(len(data) - 2100, 0)):
            data = data[: incomplete.start()]
            self._incomplete_escape = incomplete[0]
        data = _STYLE.sub(b"", data).replace(b"\r\n", b"\n")
        if self._row == len(self._lines) - 1 and not any(byte in data for byte in b"\r\x08\x1b"):
            first_line, newline, remainder = data.partition(b"\n")
            self._write_text(first_line)
            if newline:  # the lines that scroll away at once stay joined
                self._lines += remainder.rsplit(b"\n", _MAX_EDITABLE_LINES)
                self._row, self._is_at_line_start = len(self._lines) - 1, not self._lines[-1]
        else:
            for match in _CONTROL.finditer(data):
                self._apply_token(match)
        return self._scroll_lines()

    def _apply_token(self, match: re.Match[bytes]) -> None:
        token = match[0]
        parameter = match["parameter"]
        command = match["command"]
        if match["text"]:
            self._write_text(token)
        elif token == b"\n":
            self._move_cursor(1)
        elif token == b"\r" or (command == b"G" and parameter in (b"", b"0", b"1")):
            self._is_at_line_start = True
        elif token[0] == 8:
            self._erase_characters(len(token))
        elif command in (b"A", b"F", b"B", b"E"):
            distance = int(parameter[:4]) if parameter.isdigit() else 1
            self._move_cursor(-distance if command in (b"A", b"F") else distance)
        elif command == b"K" and parameter == b"2":
            self._lines[self._row] = b""
        elif command == b"J" and parameter in (b"", b"0"):
            del self._lines[self._row + 1 :]

    def _write_text(self, text: bytes) -> None:
        if text:
            prefix = b"" if self._is_at_line_start else self._lines[self._row]
            self._lines[self._row], self._is_at_line_start = prefix + text, False

    def _move_cursor(self, distance: int) -> None:
        self._row = min(max(self._row + distance, 0), len(self._lines))
        self._is_at_line_start = True
        if self._row == len(self._lines):
            self._lines.append(b"")

    def _erase_characters(self, count: int) -> None:
        line = self._lines[self._row]
        for _ in range(0 if self._is_at_line_start else min(count, len(line))):
            line = line.rstrip(_UTF8_CONTINUATION_BYTES)[:-1]
        self._lines[self._row] = line

    def _scroll_lines(self) -> bytes:
        is_too_long = len(self._lines[self._row]) > _MAX_LINE_BYTES
        line_count = self._row if is_too_long else max(self._row - _MAX_EDITABLE_LINES + 1, 0)
        output = b"\n".join([*self._lines[:line_count], b""])
        del self._lines[:line_count]
        self._row -= line_count
        if is_too_long:
            output, self._lines[0] = output + self._lines[0], b""
        return output
