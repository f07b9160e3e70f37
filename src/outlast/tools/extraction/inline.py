"""Separation of words and numbers that only markup or a style sheet separates."""

import re
from collections.abc import Iterator
from unicodedata import category

from outlast.tools.extraction.dom import HEADING_TAGS, Element, Node, Text, parse_word_set

# The Markdown renderer separates these from their neighbours.
_BLOCK_TAGS = HEADING_TAGS | parse_word_set(
    """p div br hr ul ol li dl dt dd table tr td th blockquote pre section article main aside nav
    header footer figure figcaption details summary"""
)
_BLOCKS_UNKNOWN_TO_RENDERER = "center, fieldset, legend, hgroup, search, marquee, form"
_MARKED_TAGS = parse_word_set("b strong i em")
_EMPHASIS_TAGS = _MARKED_TAGS | parse_word_set("u mark wbr")
# These may cover part of a word. Any other element is rendered as a separate box.
_PHRASE_TAGS = _EMPHASIS_TAGS | parse_word_set(
    "a abbr acronym bdi bdo big cite dfn font ins nobr ruby rb small span tt var"
)
_BOX_STYLE = re.compile(
    r"(?<![a-z])(?:block|flex|grid|badge|chip|pill|btn|button|tag|label|float|m[lrxse]-[1-9])(?![a-z])"
    r"|(?:margin|padding)-(?:left|right|inline)[-a-z]*:\s*[.0]*[1-9]"
)
_DESCRIPTIVE_CLASS = re.compile(r"[a-z][a-z_ -]{2,}")
_LAYOUT_STYLE = re.compile(r"\b(?:flex|grid)\b")
_SELECTORS_BY_STYLED_TAG = {
    "sup": "[style*=super], .sup, .superscript, .align-super",
    "sub": "[style*='align:sub'], [style*='align: sub'], .subscript, .align-sub",
    "del": "[style*=line-through], [class*=line-through], [class*=strikethrough], .strike",
}
_STYLED_SPANS = (
    ":is(span, font, small, b, i, em, u)"
    f":is({', '.join(_SELECTORS_BY_STYLED_TAG.values())}):not(pre *)"
)
_HIGHLIGHT_SPANS = """span:is(.highlight, .highlighted, .hl, .hit, .match, .searchword,
    .searchmatch, .search-highlight, .search-term):not(pre *, code *)"""
_FOOTNOTE_CLASS = re.compile(r"note|(?<![a-z])(?:fn|ref|cit[ea])", re.IGNORECASE)
_CURRENCY_SIGN = re.compile(r"[$¢£¥\u20a0-\u20c0]")
# Word processors wrap arbitrary runs of text in spans with these classes or styles.
_TEXT_RUN_CLASS = re.compile(r"[csT]\d+|SpellE|GramE|.*TextRun.*")
_TEXT_RUN_STYLE = re.compile(r"font-|mso-|letter-spacing")
_NEUTRAL_DECLARATION = re.compile(r"(?:mso-[\w-]+|font-family|letter-spacing)\s*:[^;]*;?|\s")
_FOOTNOTE_LINKS = "a[href^='#']:not(pre *, sup *)"
_FOOTNOTE_SELECTOR = "a[href*='#'], [class*=note], [class*=ref], [role=doc-noteref]"
_ORDINAL_SUFFIX = re.compile(r"st|nd|rd|th|er|re|ère|ème|[ºª]|TM|SM")
_SIMPLE_SCRIPT = re.compile(r"[-−+]?\d+|\w+")
_MAX_SCRIPT_LENGTH = 30  # more than this, with no base, is small print


def _get_adjacent_text(element: Element, *, is_after: bool) -> str:
    """Return the text of the node next to `element` on its line, or a space if there is none."""
    node: Node = element
    for _ in range(8):
        sibling = node.next_sibling if is_after else node.previous_sibling
        if (adjacent := sibling or node.parent) is None:
            break
        node = adjacent
        if type(node) is Element and node.tag in _BLOCK_TAGS:
            break
        if sibling and type(node) in (Text, Element) and (text := node.text):
            return text
    return " "


def _get_adjacent_character(element: Element, *, is_after: bool) -> str:
    return _get_adjacent_text(element, is_after=is_after)[0 if is_after else -1]


def is_number_separator(element: Element) -> bool:
    """Return True if `element` is the punctuation inside a number, a time or a date."""
    return element.text in (".", ",", ":", "/", "-") and all(
        _get_adjacent_character(element, is_after=is_after).isdecimal()
        for is_after in (False, True)
    )


def _enclose_element(element: Element, prefix: str, suffix: str = "") -> None:
    element.insert_before(Text(prefix))
    if suffix:
        element.insert_after(Text(suffix))


def _mark_fraction(numerator: Element) -> bool:
    """Write `<sup>1</sup>/<sub>2</sub>` as 1/2. Return False if `numerator` starts no fraction."""
    slash = numerator.next_sibling
    denominator = slash and slash.next_sibling
    if not (slash and type(denominator) is Element and denominator.tag == "sub"):
        return False
    if slash.text.strip() not in ("/", "\N{FRACTION SLASH}", "\N{DIVISION SLASH}"):
        return False
    if _get_adjacent_character(numerator, is_after=False).isalnum():
        _enclose_element(numerator, " ")
    for part in (numerator, denominator):
        part.tag = "span"
        if not part.text.strip().isalnum():
            _enclose_element(part, "(", ")")
    return True


def _mark_script(script: Element) -> None:
    """Write a superscript as `^4` or `^{n+1}`, a subscript with `_`, and a footnote as `[2]`."""
    operator = "^" if script.tag == "sup" else "_"
    text = script.text.strip()
    script.tag = "span"
    base = _get_adjacent_character(script, is_after=False)
    if len(text) > _MAX_SCRIPT_LENGTH and not text.startswith("["):
        if not base.isspace():
            _enclose_element(script, f"{operator}{{", "}")
        return
    is_delimited = text.startswith("[") or (text.startswith("(") and base.isspace())
    is_sign = not any(map(str.isalnum, text)) and text not in ("+", "-", "\N{MINUS SIGN}")
    if is_sign or is_delimited:
        return
    if operator == "^" and _ORDINAL_SUFFIX.fullmatch(text):
        if base.isdecimal():
            script.tag = "u"  # part of the word
        else:
            _enclose_element(script, " ")
        return
    is_linked = script.select_one(_FOOTNOTE_SELECTOR) or script.closest("a[href^='#']")
    if operator == "^" and (is_linked or script.matches(_FOOTNOTE_SELECTOR)):
        _enclose_element(script, "[", "]")
    elif _SIMPLE_SCRIPT.fullmatch(script.text) and not (
        _get_adjacent_character(script, is_after=True).isalnum() or script.find()
    ):
        _enclose_element(script, operator)
    else:
        _enclose_element(script, f"{operator}{{", "}")


def _mark_annotations(root: Element) -> None:
    """Write out what is shown by position alone: scripts, footnotes and ruby readings."""
    for span in root.select(_STYLED_SPANS):
        span.tag = next(t for t, css in _SELECTORS_BY_STYLED_TAG.items() if span.matches(css))
        span.attrs.clear()
    for link in root.select(_FOOTNOTE_LINKS):
        is_number = len(link) == 1 and type(link[0]) is Text and link.text.isdecimal()
        if is_number and _get_adjacent_character(link, is_after=False).strip(" \n\t\xa0[(#"):
            _enclose_element(link, "[", "]")
    for script in root.select("sup, sub"):
        if script.tag == "sub" or (script.tag == "sup" and not _mark_fraction(script)):
            _mark_script(script)
    for ruby in root.select("ruby:not(ruby *)"):
        if reading := " ".join(rt.extract().text.strip() for rt in ruby.select("rt")).strip():
            ruby.insert_after(Text(f"({reading})"))


def _iter_junctions(root: Element) -> Iterator[tuple[Text, Text, list[Element], list[Element]]]:
    """Yield each two text nodes that touch, with the elements closed and opened between them."""
    previous: Text | None = None
    closed: list[Element] = []
    opened: list[Element] = []
    stack = [(root, root.tag, iter(root))]
    while stack:
        for node in stack[-1][2]:
            if type(node) is Text and (data := node.data):
                if closed or opened:
                    if previous is not None and not data[0].isspace():
                        yield previous, node, closed, opened
                    closed = []
                    opened = []
                previous = None if data[-1].isspace() else node
            elif type(node) is Element:
                if (tag := node.tag) in _BLOCK_TAGS:
                    previous = None
                elif previous is not None:
                    opened.append(node)
                if tag != "pre":
                    stack.append((node, tag, iter(node)))
                    break
        else:
            element, tag, _ = stack.pop()
            if tag in _BLOCK_TAGS:
                previous = None
            elif previous is not None:
                closed.append(element)


def _get_style(element: Node | None) -> str:
    if type(element) is not Element:
        return ""
    return f"{element.attr('class') or ''} {element.attr('style') or ''}"[:300].strip()


def _is_box(element: Element) -> bool:
    """Return True if `element` is laid out apart from its neighbours, or is an icon."""
    if element.tag not in _PHRASE_TAGS:
        return True
    if (style := _get_style(element)) and (_BOX_STYLE.search(style) or not len(element)):
        return True
    return bool(_LAYOUT_STYLE.search(_get_style(element.parent)))


def _is_footnote_marker(element: Element) -> bool:
    """Return True if the digits in `element` are a footnote marker, not the end of a number."""
    if _FOOTNOTE_CLASS.search(f"{element.attr('class') or ''} {element.attr('role') or ''}"[:300]):
        return True
    if element.tag not in ("small", "cite"):
        return False
    # Prices often have their cents in small print.
    text = element.text
    before = _get_adjacent_text(element, is_after=False)[-12:]
    after = _get_adjacent_text(element, is_after=True)[:2]
    is_cents = re.match(r"\d\d(?!\d)", text) and _CURRENCY_SIGN.search(before + text[:4] + after)
    return not is_cents


def _is_text_run(element: Element) -> bool:
    """Return True if `element` is a span of the kind that word processors generate."""
    if element.tag not in ("span", "font"):
        return False
    if classes := element.attr("class"):
        return bool(_TEXT_RUN_CLASS.fullmatch(classes[:300]))
    has_run_style = _TEXT_RUN_STYLE.search(element.attr("style") or "")
    return bool(has_run_style or element.attr("lang") or element.attr("face"))


def _get_formatting(elements: list[Element]) -> set[str]:
    """Return the classes, styles and sizes that could set the text of `elements` apart."""
    styles = {_NEUTRAL_DECLARATION.sub("", _get_style(element)) for element in elements}
    sizes = {element.attr("size") or "" for element in elements}
    return (styles | sizes) - {"", "SpellE", "GramE"}


def _is_split_text_run(closed: list[Element], opened: list[Element]) -> bool:
    """Return True if only word-processor spans with the same formatting meet at a junction."""
    are_runs = all(map(_is_text_run, (*closed, *opened)))
    return are_runs and _get_formatting(closed) == _get_formatting(opened)


def _needs_space(left: str, right: str, closed: list[Element], opened: list[Element]) -> bool:
    """Return True if the texts `left` and `right` belong to different words or numbers."""
    last = left[-1]
    first = right[0]
    is_prefix = category(last) in ("Ps", "Pi", "Pd") or last in "/#@"
    is_prefix |= category(last) == "Sc" and not left[:-1].rstrip()[-1:].isdecimal()
    is_signed_number = first in "+-\N{MINUS SIGN}(" and right[1:2].isdecimal()
    is_amount = category(first) == "Sc" and (len(right.strip()) > 1 or not last.isdecimal())
    if is_prefix or not (first.isalnum() or is_amount or is_signed_number):
        return False
    if last in ".," and first.isdecimal() and (len(left) == 1 or left[-2].isdecimal()):
        return any(map(_is_footnote_marker, opened))  # otherwise a decimal or thousands separator
    elements = [*closed, *opened]
    tags = {element.tag for element in elements}
    if len(left) == 1 and left.isalpha() and first.islower() and tags <= {"span", *_EMPHASIS_TAGS}:
        return False  # a drop cap, or letters that are animated one by one
    if tags == {"code"} and not opened and first.islower():
        return False  # a suffix, as in `int`s
    if any(map(_is_box, elements)):
        return True
    if last.isdecimal() and first.isalnum() and _is_split_text_run(closed, opened):
        return False
    are_siblings = bool(closed and opened) and closed[-1] not in opened
    if tags <= _EMPHASIS_TAGS:
        is_separate = are_siblings or any(map(_is_footnote_marker, opened))
        return is_separate and last.isdecimal() and first.isdecimal()
    if is_amount or (last.isdecimal() and first.isdecimal()):
        return True
    is_word_continued = (
        last.isalpha() and first.isalpha() and not (last.islower() and first.isupper())
    )
    if not are_siblings:
        return not is_word_continued and last.isalnum() and any(map(_get_style, elements))
    if closed[-1].tag == opened[0].tag == "a":
        return closed[-1].attr("href") != opened[0].attr("href") or not is_word_continued
    # Word processors split the words of a paragraph over spans, with generated class names.
    is_label = _DESCRIPTIVE_CLASS.fullmatch(opened[0].attr("class") or "")
    return not (is_word_continued and len(left) > 1 and not is_label and closed[-1].closest("p"))


def separate_inline_text(root: Element) -> None:
    """Edit `root` so that its text has no words or numbers that markup alone kept apart."""
    _mark_annotations(root)
    for highlight in root.select(_HIGHLIGHT_SPANS):
        highlight.tag = "mark"
    for block in root.select(_BLOCKS_UNKNOWN_TO_RENDERER):
        block.tag = "div"
    for emphasis in root.select("b, strong, i, em"):
        if not any(emphasis.stripped_strings):  # the renderer would drop its white space
            emphasis.tag = "span"
    for left, right, closed, opened in list(_iter_junctions(root)):
        outermost = opened[0] if opened else closed[-1]
        if type(outermost.parent) is Element and outermost.parent.closest("code, kbd, samp"):
            continue
        last = left.data[-1]
        first = right.data[0]
        if _needs_space(left.data, right.data, closed, opened):
            insert = outermost.insert_before if opened else outermost.insert_after
            insert(Text(" "))
        elif last.isalpha() and (first.islower() or (last.isupper() and first.isupper())):
            for element in (*closed, *opened):
                if element.tag in _MARKED_TAGS:  # asterisks would split the word
                    element.tag = "u"
