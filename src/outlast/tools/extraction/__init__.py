"""Conversion of downloaded pages and files to text for a model. It performs no network I/O."""

from outlast.tools.extraction.chunking import build_excerpt
from outlast.tools.extraction.dom import decode_text
from outlast.tools.extraction.html_outline import build_html_outline
from outlast.tools.extraction.javascript_detection import needs_browser
from outlast.tools.extraction.markdown import page_markdown
from outlast.tools.extraction.pdf import extract_pdf_text

__all__ = [
    "build_excerpt",
    "build_html_outline",
    "decode_text",
    "extract_pdf_text",
    "needs_browser",
    "page_markdown",
]
