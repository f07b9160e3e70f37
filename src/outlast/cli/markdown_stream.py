"""Incremental rendering of streamed Markdown, with no rescan of earlier text."""

import re
from copy import copy
from functools import cache

from rich.console import RenderableType
lazy from markdown_it import MarkdownIt
lazy from rich.markdown import Markdown

from outlast.core.text import sanitize_for_terminal
from outlast.system.imports import import_without_collection

_FENCE_PATTERN = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
_MAX_VISIBLE_LINES = 20
_MAX_VISIBLE_LINE_LENGTH = 2000


class MarkdownBuffer:
    """The streamed text that is not yet complete enough to be rendered permanently."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, str]] = []
        """Each complete line, with the opening fence of the code block that precedes it, if open.
        """
        self._fence = ""
        self._partial_line = ""

    def append(self, text: str) -> str:
        """Add `text`, and return the completed blocks: those before a blank line outside code."""
        *lines, remainder = text.split("\n")
        completed_blocks = ""
        for line_end in lines:
            line = f"{self._partial_line}{line_end}\n"
            self._partial_line = ""
            follows_blank_line = self._lines and self._lines[-1][0].isspace()
            # A line with any other first character may be a list item, or continue one.
            if follows_blank_line and not self._fence and (line[0].isalpha() or line[0] in "#`"):
                completed_blocks += self.flush()
            self._lines.append((line, self._fence))
            self._fence = _get_open_fence(line, self._fence)
        self._partial_line += remainder
        return completed_blocks

    def flush(self) -> str:
        text = "".join(line for line, _ in self._lines) + self._partial_line
        self._lines = []
        self._fence = ""
        self._partial_line = ""
        return text

    def __rich__(self) -> RenderableType:
        """Render the buffer's tail. Rich calls this on each redraw, not on each token."""
        visible_lines = [*self._lines[-_MAX_VISIBLE_LINES:], (self._partial_line, self._fence)]
        return render_markdown(
            visible_lines[0][1]
            + "".join(line[-_MAX_VISIBLE_LINE_LENGTH:] for line, _ in visible_lines)
        )


def _get_open_fence(line: str, fence: str) -> str:
    """Return the fence that is open after `line`, or "" if there is none.

    Only a bare fence that matches the opening one closes a block, so a block can contain a README
    with its own fences.
    """
    line_match = _FENCE_PATTERN.match(line)
    opening_match = _FENCE_PATTERN.match(fence)
    if not opening_match:
        return line if line_match else ""
    is_closing = line_match and line_match[1] == line.strip() and opening_match[1] in line_match[1]
    return "" if is_closing else fence


@cache
def load_renderer() -> tuple[MarkdownIt, Markdown]:
    """Return a parser and an empty renderable. Creating either costs more than a paragraph does."""
    import_without_collection("rich.markdown")
    # HTML is disabled, since Rich would drop tag-like text such as <your-key>.
    parser = MarkdownIt("js-default", {"html": False})
    parser.parse("text")  # The first parse compiles the rules, which is not thread-safe.
    return parser, Markdown("", hyperlinks=False, code_theme="ansi_dark")


def render_markdown(text: str) -> RenderableType:
    parser, empty_renderable = load_renderer()
    renderable = copy(empty_renderable)
    renderable.parsed = parser.parse(text)
    tokens = list(renderable.parsed)
    while tokens:
        token = tokens.pop()
        # Sanitize again, because the parser decodes character references such as &#x202e;.
        token.content = sanitize_for_terminal(token.content)
        if token.type == "softbreak":  # preserve line breaks, as the web chat does
            token.type = "hardbreak"
        tokens += token.children or ()
    return renderable
