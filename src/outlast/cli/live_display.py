"""A live display that prints a burst of lines with one redraw."""

import time

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

_MIN_PRINT_INTERVAL_SECONDS = 0.05


class LiveDisplay(Live):
    """Rich redraws a live display after each print, which costs far more than the line itself."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, transient=True)
        self._queued_lines: list[Text] = []
        self._last_print_time = 0.0

    def print_line(self, line: Text) -> None:
        """Print `line` above the display. In a burst, it waits for a later line or a refresh."""
        with self._lock:
            self._queued_lines.append(line)
            if time.monotonic() - self._last_print_time >= _MIN_PRINT_INTERVAL_SECONDS:
                self._flush_lines()

    def print_block(self, *renderables: RenderableType) -> None:
        self._flush_lines()
        self.console.print(*renderables)

    def refresh(self) -> None:
        self._flush_lines()
        super().refresh()

    def stop(self) -> None:
        self._flush_lines()
        super().stop()

    def _flush_lines(self) -> None:
        with self._lock:
            if self._queued_lines:
                lines, self._queued_lines = self._queued_lines, []
                self.console.print(*lines, sep="\n", soft_wrap=True)
                self._last_print_time = time.monotonic()
