"""The text of a downloaded PDF, or an error that tells the model what to do instead."""

from outlast.core.errors import ToolError
from outlast.core.files import MAX_FILE_BYTES
from outlast.system import extras, pdf


def extract_pdf_text(data: bytes) -> str:
    """Return the text of a PDF, with a heading for each page and a notice if a limit was hit."""
    if not extras.is_installed("pdf"):  # only the reader's own process imports it
        raise ToolError(f"Reading PDFs needs the 'pdf' extra: {extras.get_install_command('pdf')}")
    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"The PDF is larger than {MAX_FILE_BYTES // 1_000_000} MB, the limit.")
    try:
        content = pdf.read_pdf(data)
    except pdf.EncryptedPdfError:
        raise ToolError(
            "The PDF is encrypted and needs a password. Look for an open copy."
        ) from None
    if text := content.format_text():
        return text
    if content.limit:
        raise ToolError(f"No page of the PDF could be read within the limit of {content.limit}.")
    if not content.pages or None in content.pages:
        raise ToolError("The PDF is damaged and can't be read. Look for another copy.")
    raise ToolError("The PDF holds no text, only images such as scans. Look for a text copy.")
