"""The encoding, byte order mark and line ending of a text file. No I/O."""

import codecs
from dataclasses import dataclass

# The UTF-32 mark begins with the UTF-16 one, so it comes first.
_ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}


def detect_newline(text: str) -> str:
    """Return CRLF if most lines of `text` end in it, and otherwise LF."""
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


@dataclass(frozen=True, slots=True)
class TextFormat:
    """How a file stores its text. The model is shown none of this, so a rewrite must keep it."""

    bom: bytes = b""
    newline: str = "\n"
    """The file's most frequent line ending."""
    is_binary: bool = False

    @classmethod
    def from_sample(cls, sample: bytes) -> TextFormat:
        """Return the format of the file that begins with `sample`."""
        bom = next(filter(sample.startswith, _ENCODING_BY_BOM))
        text = sample.removeprefix(bom).decode(_ENCODING_BY_BOM[bom], "replace")
        is_cr_only = "\n" not in text and "\r" in text[:-1]
        newline = "\r" if is_cr_only else detect_newline(text)
        return cls(bom, newline, "\0" in text)

    @property
    def encoding(self) -> str:
        return _ENCODING_BY_BOM[self.bom]

    def decode(self, data: bytes) -> str:
        """Return the text without its mark. Invalid UTF-8 bytes survive, as surrogates."""
        return data.removeprefix(self.bom).decode(self.encoding, "surrogateescape")

    def encode(self, text: str) -> bytes:
        return self.bom + text.encode(self.encoding, "surrogateescape")
