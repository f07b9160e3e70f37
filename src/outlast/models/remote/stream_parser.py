"""Incremental parsing of a response body into JSON values. The framing is auto-detected."""

from typing import Any

from outlast.core.errors import ModelError
from outlast.core.text import truncate_to_line
from outlast.models.json_codec import decode
from outlast.system.redaction import redact_secrets

DONE_MARKER = object()
"""The marker that ends a Chat Completions stream."""

_LEADING_WHITESPACE = b" \t\r\n\xef\xbb\xbf"  # This includes the byte order mark.


class StreamParser:
    """Parses a JSON document, JSON lines or server-sent events from chunks of any size."""

    def __init__(self, json_lines: bool = False) -> None:
        self.first_chunk = b""
        """The first chunk, which error messages quote."""
        self._json_lines = json_lines
        self._pending: list[bytes] = []
        self.is_document = self._after_cr = False
        self._event = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Any]:
        if not self.first_chunk:
            self.first_chunk = chunk = chunk.lstrip(_LEADING_WHITESPACE)
            self.is_document = chunk.startswith((b"{", b"[")) and not self._json_lines
        if self.is_document or not chunk:
            self._pending.append(chunk)
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        self._pending.append(chunk)
        if not (b"\n" in chunk or b"\r" in chunk):
            return []
        lines = b"".join(self._pending).splitlines()
        self._pending = [] if chunk.endswith((b"\n", b"\r")) else [lines.pop()]
        return [value for line in lines for value in self._read_line(line)]

    def close(self) -> list[Any]:
        remainder = b"".join(self._pending)
        if self.is_document:
            values = _decode_values(remainder)
            # Unlike a document, JSON lines can be truncated and still be valid.
            self.is_document = len(values) == 1 or remainder.startswith(b"[")
            return values
        try:
            return self._read_line(remainder) + self._read_line(b"")
        # The last event is truncated. The caller decides whether the reply is complete.
        except ModelError:
            return []

    def _read_line(self, line: bytes) -> list[Any]:
        if self._json_lines:
            return _decode_values(line) if line else []
        if not line:
            return self._dispatch_event()
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._event = value.strip()
        elif field == b"error":  # This field is specific to llama.cpp.
            self._event = field
            self._data = [value]
        return []

    def _dispatch_event(self) -> list[Any]:
        event = self._event
        data = b"\n".join(self._data).strip()
        self._event = b""
        self._data = []
        is_json = data.startswith(b"{")
        if event == b"error":
            error = _decode_values(data)[0] if is_json else data.decode(errors="replace") or "?"
            return [{"error": error}]
        if data == b"[DONE]":
            return [DONE_MARKER]
        return _decode_values(data) if is_json else []


def _decode_values(data: bytes) -> list[Any]:
    try:
        value = decode(data)
    except ValueError:
        # Try JSON lines with another Content-Type, or events without blank lines between them.
        try:
            lines = filter(None, map(bytes.strip, data.splitlines()))
            return [DONE_MARKER if line == b"[DONE]" else decode(line) for line in lines]
        except ValueError:
            raise build_unreadable_error(data) from None
    return value if isinstance(value, list) else [value]


def build_unreadable_error(data: bytes) -> ModelError:
    excerpt = truncate_to_line(redact_secrets(data[:2000].decode(errors="replace")), 80)
    return ModelError(
        f"the reply is truncated or has an unexpected format: '{excerpt}'", "unavailable"
    )
