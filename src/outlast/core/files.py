"""`File`: an image, a PDF or a text file in a message or a tool's result."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
lazy import mimetypes

from msgspec import Struct
from msgspec.structs import force_setattr

from outlast.core.errors import UsageError

MAX_FILE_BYTES = 50_000_000
PDF_MEDIA_TYPE = "application/pdf"

_MEDIA_TYPES_BY_SIGNATURE = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"(?s)RIFF....WEBP": "image/webp",
    rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-": PDF_MEDIA_TYPE,
}


def detect_media_type(data: bytes) -> str | None:
    """Return the media type of a supported image or a PDF, from the signature of `data`."""
    signatures = _MEDIA_TYPES_BY_SIGNATURE.items()
    return next((media_type for pattern, media_type in signatures if re.match(pattern, data)), None)


class File(Struct, frozen=True, eq=False, omit_defaults=True):
    """A PDF, an image (PNG, JPEG, GIF or WebP) or text. A signature overrides `media_type`."""

    data: bytes
    media_type: str = ""
    name: str = ""
    text: str | None = None
    """A PDF's extracted text: empty if it has none, and None until Outlast has read it."""
    page_count: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.data, bytearray | memoryview):
            force_setattr(self, "data", bytes(self.data))
        if not isinstance(self.data, bytes):
            raise UsageError(
                f"data must be bytes, got {type(self.data).__name__}. For a path, use "
                "File.from_path(path)."
            )
        if not (isinstance(self.media_type, str) and isinstance(self.name, str)):
            raise UsageError(
                f"media_type and name must be str, got {self.media_type!r} and {self.name!r}."
            )
        if media_type := detect_media_type(self.data):
            force_setattr(self, "media_type", media_type)

    @staticmethod
    def from_path(path: str | os.PathLike[str]) -> File:
        """Read the file at `path`, or raise UsageError. Only its base name is sent or stored."""
        name = Path(path).name
        try:
            with Path(path).expanduser().open("rb") as stream:
                data = stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UsageError(f"The file {path} cannot be read: {error.strerror}.") from error
        # Other extensions are unreliable: .ts, for example, is registered as video.
        guessed_type = mimetypes.guess_file_type(name)[0] or ""
        file = File(data, guessed_type if guessed_type.startswith("text/") else "", name)
        file.validate_size()
        return file

    @property
    def is_pdf(self) -> bool:
        return self.media_type == PDF_MEDIA_TYPE

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def label(self) -> str:
        """The subject of an error message about this file."""
        return f"The file {self.name!r}" if self.name else "The file"

    def validate_size(self) -> None:
        if not self.data:
            raise UsageError(f"{self.label} is empty (0 bytes). Pass a file that has content.")
        if len(self.data) > MAX_FILE_BYTES:
            raise UsageError(
                f"{self.label} is larger than the limit of {MAX_FILE_BYTES // 1_000_000} MB. "
                "Split it, or give the agent a tool that reads it in parts."
            )

    # The extracted fields are derived from `data`, and a stored `Image` is decoded as a `File`.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())

    def _get_identity(self) -> tuple[bytes, str, str]:
        return self.data, self.media_type, self.name

    def __repr__(self) -> str:
        details = filter(None, [self.name, self.media_type, f"{len(self.data)} bytes"])
        return f"{type(self).__name__}({', '.join(details)})"


class Image(File, frozen=True, eq=False, omit_defaults=False):
    """An image. Unlike a `File`, it may have a format that only the provider knows."""

    media_type: str = "image/png"


def quote_file(name: str, text: str) -> str:
    """Return `text` between tags that give the model the file's name and extent."""
    safe_name = re.sub(r'["<>\s]+', " ", name)
    attribute = f' name="{safe_name}"' if name else ""
    return f"<file{attribute}>\n{text}\n</file>"


def quote_pdf_texts(files: Iterable[File]) -> str:
    """Return the extracted text of the PDFs in `files`, to append to their message's text."""
    return "".join(f"\n\n{quote_file(file.name, file.text)}" for file in files if file.text)
