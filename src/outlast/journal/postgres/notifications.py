"""Transport of live events between processes, in chunks that fit a NOTIFY payload."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from outlast.core.events import AnyEvent, LiveEvent
from outlast.journal import codec

_MAX_EVENT_BYTES = 1_000_000
_CHUNK_BYTES = 7900

_decode: Callable[[str], list[Any]] = msgspec.json.Decoder(list[AnyEvent]).decode


class Outbox:
    def __init__(self) -> None:
        self._bodies: dict[str, list[bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._bodies)

    def add(self, id: str, event: LiveEvent) -> None:
        """Queue `event`, or drop it if it is too large: delivery of live events is best-effort."""
        if len(body := codec.encode(event)) < _MAX_EVENT_BYTES:
            self._bodies.setdefault(id, []).append(body)

    def drain_chunks(self) -> Iterator[tuple[str, str]]:
        """Yield each queued chunk with its run's id, and empty the queue.

        Send the chunks in one transaction, so that they arrive consecutively.
        """
        bodies_by_run = self._bodies
        self._bodies = {}
        for id, bodies in bodies_by_run.items():
            text = (b"[%b]" % b",".join(bodies)).decode()
            size = _CHUNK_BYTES if text.isascii() else _CHUNK_BYTES // 4
            for start in range(0, len(text), size):
                yield id, f"{start} {len(text)} {text[start : start + size]}"


class Inbox:
    def __init__(self) -> None:
        self._chunks: list[str] = []

    def add(self, chunk: str) -> list[LiveEvent]:
        """Add `chunk`, and return the events that it completes."""
        start, length, text = chunk.split(" ", 2)
        if not int(start):
            self._chunks.clear()
        self._chunks.append(text)
        return _decode("".join(self._chunks)) if int(start) + len(text) == int(length) else []
