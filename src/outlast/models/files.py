"""Preparation of files for a model: validation, decoding of text, and extraction from PDFs."""

import json
import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import force_setattr, replace

from outlast.core.errors import ModelError, UsageError
from outlast.core.files import File, Image, detect_media_type, quote_file
from outlast.core.history import BYTES_PER_TOKEN
from outlast.core.messages import ModelTurn, Outcome, ResultsTurn, Turn, UserTurn
from outlast.core.tool import ToolResult
from outlast.system import extras
from outlast.system.threads import run_in_thread
lazy from outlast.system import pdf

_TEXT_MEDIA_TYPE = (
    r"^$|^text/|octet-stream|json|[/+]xml|ya?ml|toml|csv|script|sql|python|x-sh\b|tex\b|rfc822"
    r"|ms-excel|video/mp2t"  # the types that browsers report for .csv and .ts
)
_NO_TEXT_NOTE = (
    "[This model does not accept PDFs, and no text could be extracted from this one: it is a scan, "
    "or is damaged or encrypted. Tell the user.]"
)
_SHORTENED_NOTE = "\n[The rest of this PDF does not fit the context window. Tell the user.]"
_MAX_PDF_WINDOW_FRACTION = 0.4
# Tabs, line breaks, form feeds and the escape character occur in text.
_CONTROL_CHARACTER = r"[\x00-\x06\x0e-\x19]"


class UnreadPdfError(Exception):
    """A model needs the text of a PDF that has not been through `read_pdf_file`."""


class PreparedFiles(NamedTuple):
    text: str
    """The message's text, followed by a quotation of each text file."""
    files: list[File]
    """The images and PDFs."""
    quoted_names: list[str]


async def prepare_files(text: str, *file_lists: Sequence[File]) -> PreparedFiles:
    """Return the content of a message or a tool's result. Raise UsageError for an invalid file.

    Text files become part of the text, so guardrails, redaction and truncation apply to them.
    """
    for files in file_lists:
        if not isinstance(files, Sequence) or not all(isinstance(file, File) for file in files):
            raise UsageError(
                "files and images must be lists of File or Image, as in "
                f"files=[File.from_path(path)]; got {files!r:.100}."
            )
    blocks = [text] if text else []
    binary_files = []
    quoted_names = []
    for file in chain(*file_lists):
        file.validate_size()
        is_detected = detect_media_type(file.data)
        if is_detected and file.is_pdf:
            binary_files.append(await read_pdf_file(file))
        elif is_detected or (isinstance(file, Image) and file.is_image):
            binary_files.append(File(file.data, file.media_type, file.name))
        else:
            blocks.append(quote_file(file.name, await run_in_thread(_decode_text, file)))
            quoted_names.append(file.name or "file")
    return PreparedFiles("\n\n".join(blocks), binary_files, quoted_names)


async def prepare_result_files(result: ToolResult) -> tuple[ToolResult, Outcome]:
    """Return `result` with every image and PDF in `images`, and its text files in `text`.

    The tool has had its effect, so an invalid file adds an error to the text and loses nothing.
    """
    blocks = [result.text]
    files: list[File] = []
    outcome: Outcome = "ok"
    for file in [*result.images, *result.files]:
        try:
            prepared = await prepare_files("", [file])
        except UsageError as error:
            blocks.append(f"Error: {error}")
            outcome = "error"
        else:
            blocks.append(prepared.text)
            files += prepared.files
    return ToolResult("\n\n".join(filter(None, blocks)), files, result.details), outcome


async def read_pdf_file(file: File) -> File:
    """Return the PDF with its text and page count, or unchanged without the `pdf` extra."""
    file = File(file.data, file.media_type, file.name, file.text, file.page_count)
    if file.text is not None or not extras.is_installed("pdf"):
        return file
    try:
        content = await run_in_thread(pdf.read_pdf, file.data)
    except pdf.EncryptedPdfError:
        raise UsageError(
            f"{file.label} is an encrypted PDF. Pass a copy that opens without a password."
        ) from None
    # A provider may still read a scan, or a file that the extractor finds damaged.
    return replace(file, text=content.format_text(), page_count=content.page_count)


async def read_unread_pdfs(turns: Sequence[Turn]) -> None:
    """Extract, in place, the text of PDFs that reached `turns` without it.

    They come from middleware, an imported history, or a process without the `pdf` extra.
    """
    if not extras.is_installed("pdf"):
        raise ModelError(
            "This model does not accept PDFs, and extracting their text needs the 'pdf' extra. "
            f"Install it, and resume the run: {extras.get_install_command('pdf')}"
        )
    for turn in turns:
        for file in list_files(turn):
            if file.is_pdf and file.text is None:
                try:
                    text = (await read_pdf_file(file)).text
                except UsageError:  # An error would fail every later request of the run.
                    text = ""
                force_setattr(file, "text", text)


def list_files(turn: Turn) -> Sequence[File]:
    if isinstance(turn, ResultsTurn):
        return [file for result in turn.results for file in result.images]
    return () if isinstance(turn, ModelTurn) else turn.images


def format_pdf_text(file: File) -> str:
    if file.text is None:
        raise UnreadPdfError
    return "\n\n" + quote_file(file.name, file.text or _NO_TEXT_NOTE)


def convert_pdfs_to_text(text: str, files: Sequence[File]) -> tuple[str, list[File]]:
    """Return `text` followed by the text of the PDFs in `files`, and the remaining files."""
    pdf_texts = [format_pdf_text(file) for file in files if file.is_pdf]
    return "".join([text, *pdf_texts]), [file for file in files if not file.is_pdf]


def shorten_earlier_pdfs(turns: Sequence[Turn], context_window: int) -> list[Turn] | None:
    """Return `turns` with the start of each earlier message's PDFs, if they fill the window.

    Compaction retains messages, so one oversized PDF would fail every later message. The latest
    message is never shortened: an answer from a part of its PDF could be wrong.
    """
    messages = [turn for turn in turns if isinstance(turn, UserTurn) and turn.from_person][:-1]
    lengths = [len(file.text) for turn in messages for file in turn.images if file.text]
    budget = int(context_window * BYTES_PER_TOKEN * _MAX_PDF_WINDOW_FRACTION)
    if sum(lengths) <= budget:
        return None
    max_length = budget // len(lengths)
    shortened: dict[Turn, Turn] = {
        turn: _shorten_pdfs(turn, max_length) for turn in messages if turn.images
    }
    return [shortened.get(turn, turn) for turn in turns]


def _shorten_pdfs(turn: UserTurn, max_length: int) -> UserTurn:
    blocks = [turn.text]
    for file in turn.images:
        if text := file.text:
            note = _SHORTENED_NOTE if len(text) > max_length else ""
            blocks.append(quote_file(file.name, text[:max_length] + note))
    files = [file for file in turn.images if not file.text]
    return UserTurn("\n\n".join(blocks), files)


def _decode_text(file: File) -> str:
    """Return the text of `file`, with LF line endings and no byte order mark."""
    media_type, _, parameters = file.media_type.lower().partition(";")
    supported = "Pass a PDF, an image (PNG, JPEG, GIF or WebP) or text in UTF-8 or UTF-16."
    if not re.search(_TEXT_MEDIA_TYPE, media_type):
        if file.is_pdf or re.fullmatch(r"image/(png|jpe?g|gif|webp)", media_type):
            raise UsageError(f"{file.label} is not valid {media_type} data. {supported}")
        raise UsageError(f"{file.label} has the unsupported type {media_type}. {supported}")
    encoding = json.detect_encoding(file.data)
    charset = re.search(r'charset="?([\w-]+)', parameters)
    try:
        text = file.data.decode(charset[1] if charset and encoding == "utf-8" else encoding)
    except UnicodeError, LookupError:
        text = None
    if text is None or re.search(_CONTROL_CHARACTER, text):
        raise UsageError(f"{file.label} has an unsupported type or text encoding. {supported}")
    if not text.strip():
        raise UsageError(f"{file.label} is empty, apart from whitespace.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
