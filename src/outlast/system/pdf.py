"""Extraction of a PDF's text in a subprocess."""

import json
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE, TimeoutExpired, run
from typing import NamedTuple

from outlast.core.text import sanitize_for_storage

MAX_CHARACTERS = 5_000_000
MAX_SECONDS = 30.0

_READER_SCRIPT = Path(__file__).with_name("pdf_process.py")


class EncryptedPdfError(Exception):
    """The PDF cannot be opened without a password."""


class PdfContent(NamedTuple):
    page_count: int
    pages: list[str | None]
    """The text of each page that was read. None stands for a damaged page."""
    limit: str
    """The limit that ended the extraction early, or ""."""

    def format_text(self) -> str:
        """Return the pages under headings, or "" if none has text."""
        if not any(text and text.strip() for text in self.pages):
            return ""
        blocks = [_format_page(number, text) for number, text in enumerate(self.pages, 1)]
        if self.limit:
            counts = f"{len(self.pages)} of {self.page_count}"
            blocks.insert(0, f"[Only {counts} pages were read: the limit is {self.limit}.]")
        return sanitize_for_storage("\n\n".join(blocks))


def _run_reader(data: bytes) -> tuple[list[bytes], bool]:
    """Return the complete output lines of the reader process, and whether it timed out.

    A small file can occupy pypdf for hours, and only a process can be killed.
    """
    command = [sys.executable, "-P", str(_READER_SCRIPT), str(MAX_CHARACTERS), str(MAX_SECONDS * 2)]
    try:
        process = run(command, input=data, stdout=PIPE, stderr=DEVNULL, timeout=MAX_SECONDS)
    except TimeoutExpired as error:
        return (error.stdout or b"").split(b"\n")[:-1], True
    return process.stdout.split(b"\n")[:-1], False


def _format_page(number: int, text: str | None) -> str:
    if text is None:
        text = "[damaged]"
    return f"## Page {number}\n\n{text.strip() or '[no text]'}"


def read_pdf(data: bytes) -> PdfContent:
    """Extract the pages of a PDF, or raise `EncryptedPdfError`. It needs the `pdf` extra."""
    lines, timed_out = _run_reader(data)
    page_count, *pages = [json.loads(line) for line in lines] or [0]
    if page_count == "encrypted":
        raise EncryptedPdfError
    if timed_out:
        return PdfContent(page_count, pages, f"{MAX_SECONDS:g} seconds")
    is_truncated = len(pages) < page_count
    return PdfContent(page_count, pages, f"{MAX_CHARACTERS:,} characters" if is_truncated else "")
