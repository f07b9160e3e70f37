"""Conversion between files and the content parts of Chat Completions messages."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from outlast.core.errors import UsageError
from outlast.core.files import File
from outlast.core.messages import Json


def encode_base64(file: File) -> str:
    return b64encode(file.data).decode()


def build_data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{encode_base64(file)}"


def get_pdf_name(file: File) -> str:
    """Return a name that ends in `.pdf`, because OpenAI infers the type from the extension."""
    return file.name if file.name.endswith(".pdf") else f"{file.name or 'document'}.pdf"


def encode_file_part(file: File) -> Json:
    url = build_data_url(file)
    if file.is_pdf:
        return {"type": "file", "file": {"filename": get_pdf_name(file), "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def decode_file_part(part: Mapping[str, Any]) -> File:
    """Return the file in an `image_url` or `file` part. Raise UsageError unless it is inline."""
    kind = part.get("type")
    field = "url" if kind == "image_url" else "file_data"
    fields = part.get(str(kind))
    value = fields.get(field) if isinstance(fields, Mapping) else None
    error = UsageError(
        f"{kind}.{field} must be a base64 data: URL. Outlast fetches no image or file."
    )
    if not (isinstance(fields, Mapping) and isinstance(value, str)):
        raise error
    # `file_data` may also be base64 without a URL.
    header, _, encoded_data = value.rpartition(";base64,")
    if not header.startswith("data:") and (header or kind == "image_url"):
        raise error
    try:
        data = b64decode("".join(encoded_data.split()), validate=True)
    except ValueError:
        raise error from None
    return File(data, header.removeprefix("data:"), fields.get("filename") or "")
