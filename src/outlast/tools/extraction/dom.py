"""HTML parsing, decoding and Markdown rendering. No other module imports the HTML parser."""

import re
from collections.abc import Callable

from turbohtml import Document, Element, Markdown, Node, Text, parse
from turbohtml.detect import detect

__all__ = ["Document", "Element", "Node", "Text"]


def parse_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HEADING_TAGS = parse_word_set("h1 h2 h3 h4 h5 h6")
INLINE_TAGS = parse_word_set(
    """a abbr b bdi big br cite code del em font i img ins kbd label mark q s samp small span strong
    sub sup time tt u var wbr"""
)
# An XML declaration that names an encoding, or the start of one in UTF-16 without a BOM.
_XML_DECLARATION = re.compile(rb"\s*(<\?xml\s[^>]*encoding[^>]*>|<\0\?\0x\0|\0<\0\?\0x)")
_CODE_BLOCK = re.compile(r"((```+).*?(?:\n[ >]*+\2|\Z))", re.DOTALL)
_BLANK_LINES = re.compile(r"\n(?: *+(?:\\|<!---->)?\n)+")
_EMPTY_ITEM_START = re.compile(r"(\n( *+)(?:[-*+]|\d+\.) )(?:<!---->)?\n+\2  +")


def _create_emphasis_converter(marker: str) -> Callable[[Element, str], str]:
    """Return a converter that wraps text in `marker`.

    Next to punctuation, turbohtml's own converter would emit <strong> to satisfy CommonMark.
    """
    return lambda _, text: text if "\n" in text or not text.strip() else f"{marker}{text}{marker}"


# Escaping is disabled: a model does not need the backslash in snake\_case.
_MARKDOWN_OPTIONS = Markdown(
    escaping=Markdown.Escaping(mode="none", asterisks=False, underscores=False),
    images=Markdown.Images(mode="ignore"),
    tables=Markdown.Tables(cell_blocks="text"),
    converters={
        "b": _create_emphasis_converter("**"),
        "strong": _create_emphasis_converter("**"),
        "em": _create_emphasis_converter("*"),
        "i": _create_emphasis_converter("*"),
    },
)


def parse_page(
    html: bytes, charset: str | None = None, *, with_locations: bool = False
) -> Document:
    """Parse `html` as a browser does, into a tree at most 512 levels deep.

    If `with_locations` is True, each element records the source positions of its tags.
    """
    try:
        return parse(
            html,
            encoding=charset or None,
            detect_encoding=True,
            positions=with_locations,
            source_locations=with_locations,
            allow_declarative_shadow_roots=False,
        )
    except LookupError:  # Browsers also ignore an unknown charset.
        return parse_page(html, with_locations=with_locations)


def decode_text(data: bytes, charset: str | None = None) -> str:
    """Decode `data` as a browser does.

    Only WHATWG encodings are used: some of Python's other codecs, such as punycode, can hang.
    """
    if not charset and (declaration := _XML_DECLARATION.match(data)):
        charset = detect(declaration[1]).encoding
    try:
        codec = f"whatwg-{parse(data[:3], encoding=charset or 'utf-8').encoding}"
    except LookupError:
        codec = detect(data).codec or "utf-8"
    return data.decode(codec, errors="replace").removeprefix("\ufeff")


def discard_element(element: Element, *, is_visible: bool = True) -> None:
    """Remove `element`. A table cell is only emptied, so that the next one keeps its column.

    If `is_visible`, an empty placeholder remains, which keeps the adjacent texts apart.
    """
    if element.tag in ("td", "th"):
        element.clear()
    elif is_visible:
        element.clear()
        element.tag = "placeholder"
    else:
        element.extract()


def get_line(element: Element) -> str:
    """Return the text of `element` on one line, with a space for each line break."""
    return " ".join(element.to_text().split())


def to_markdown(element: Element) -> str:
    """Render `element` without the blank lines that images and repeated <br>s leave."""
    parts = _CODE_BLOCK.split(f"\n{element.to_markdown(_MARKDOWN_OPTIONS)}")
    texts = (_BLANK_LINES.sub("\n\n", text) for text in parts[::3])
    parts[::3] = [_EMPTY_ITEM_START.sub(r"\1", text) for text in texts]
    del parts[2::3]  # the captured fences
    return "".join(parts).strip()
