"""Removal of non-text elements, obvious menus and hidden text from a page."""

import re
from functools import lru_cache
from itertools import islice

from outlast.tools.extraction.dom import Document, Element, discard_element, parse_word_set
from outlast.tools.extraction.formulas import replace_formulas
from outlast.tools.extraction.inline import is_number_separator

_NON_TEXT_ELEMENTS = (
    "script, style, template, datalist, noembed, noframes, title, rp, input[type=hidden]"
)
_WIDGETS = "svg, iframe, object, embed, video, audio, canvas, select, textarea, input"
_MAX_SHARE_BY_MENU_SELECTOR = {
    "nav:not([class*=pagina]), [role=navigation], footer:has(ul, nav)": 0.5,
    """body > header, body > footer, [role=banner], [role=complementary], [role=contentinfo],
    #footer, #sidebar, aside.sidebar, .site-header, .navbar, .mega-menu, .megamenu, .sub-menu,
    .dropdown-menu""": 0.3,
}
_SCREEN_READER_HINT = re.compile("sr-only|visually-?hidden|screen-?reader|offscreen", re.IGNORECASE)
_SCREEN_READER_CLASS = re.compile(
    r"(?<!not-)(?:sr-only|visually-?hidden|screen-?reader-(?:only|text))(?!\S)", re.I
)
_HIDING_CLASSES = parse_word_set(
    "hidden hide d-none invisible is-hidden headerlink linenos lineno line-numbers-rows"
)
# Pages often contain their content twice. The copy for wide screens is retained.
_NARROW_SCREEN_CLASSES = parse_word_set(
    """sm:hidden md:hidden lg:hidden xl:hidden d-sm-none d-md-none d-lg-none d-xl-none visible-xs
    hidden-lg mobile-only hide-desktop"""
)
_WIDE_SCREEN_CLASS = re.compile(r"\b(?:sm|md|lg|xl)[:-](?:block|flex|grid|inline|table|visible)")
_HIDING_STYLE = re.compile(
    r"(?<![\w-])(?:display\s*:\s*none|visibility\s*:\s*hidden|(?:left|top|text-indent)\s*:\s*-\d{4})",
    re.IGNORECASE,
)
# On an element with children, these styles start an animation or remove inline spacing.
_ZERO_SIZE_OR_OPACITY_STYLE = re.compile(
    r"(?<![\w-])(?:opacity|font-size)\s*:\s*0(?![.\d])", re.IGNORECASE
)
_SIMPLE_SELECTOR = re.compile(r"[.#][a-zA-Z_][\w-]*")
_MAX_STYLE_SHEET_LENGTH = 10_000
# Content that a click reveals, and the containers in which React streams a page.
_REVEALABLE_ELEMENTS = """[role=tabpanel], [role=region][aria-labelledby], [class*=faq],
    [hidden=until-found], [class*=accordion], [class*=tab_],
    [class*=tab-], [class*=slide][aria-hidden], div[hidden][id^='S:']"""
# A fast prefilter for `_is_hidden`.
_HIDDEN_CANDIDATES = """[hidden], [aria-hidden=true], dialog, [style], [class*=hid], [class*=-none],
    [class*=-only], [class*=visible], [class*=reader], [class*=linen], .line-numbers-rows,
    .headerlink"""


def _has_screen_reader_copy(element: Element) -> bool:
    """Return True if a nearby sibling is for screen readers only.

    A value such as a price may appear once visibly and once for screen readers. One copy must
    remain.
    """
    siblings = (*islice(element.previous_siblings, 2), *islice(element.next_siblings, 2))
    return any(
        type(sibling) is Element and _SCREEN_READER_HINT.search(sibling.attr("class") or "")
        for sibling in siblings
    )


@lru_cache(maxsize=1024)
def _has_hiding_class(classes: str) -> bool:
    names = classes.split()
    if not _NARROW_SCREEN_CLASSES.isdisjoint(names):
        return True
    is_hiding = not _HIDING_CLASSES.isdisjoint(names) or _SCREEN_READER_CLASS.search(classes)
    return bool(is_hiding and not _WIDE_SCREEN_CLASS.search(classes))


def _is_decorative(element: Element) -> bool:
    """Return True if `element` is aria-hidden and the text around it is complete without it."""
    if element.attr("aria-hidden") != "true":
        return False
    return not (_has_screen_reader_copy(element) or is_number_separator(element))


def _is_hidden(element: Element) -> bool:
    classes = element.attr("class") or ""
    style = element.attr("style")
    if style and _HIDING_STYLE.search(style):
        return True
    if (
        style
        and _ZERO_SIZE_OR_OPACITY_STYLE.search(style)
        and "transform" not in style
        and not element.find()
    ):
        return True
    return (
        _has_hiding_class(classes[:1000])
        or element.attr("hidden") is not None
        or _is_decorative(element)
        or (element.tag == "dialog" and "open" not in element.attrs)
    )


def _find_hidden_by_style_sheet(page: Document) -> list[Element]:
    """Return the elements that a small inline style sheet hides unconditionally.

    Only class and id selectors that occur in no other rule count.
    """
    sheet = "".join(style.text for style in page.select("style:not([media], noscript *)"))
    if len(sheet) > _MAX_STYLE_SHEET_LENGTH:
        return []
    selectors = [
        name
        for rule in sheet.partition("@media")[0].split("}")
        for names, _, style in [rule.partition("{")]
        if _HIDING_STYLE.search(style)
        for name in map(str.strip, names.split(","))
        if _SIMPLE_SELECTOR.fullmatch(name) and sheet.count(name) == 1
    ]
    # A second class may make the element visible.
    matches = page.select(",".join(selectors[:50])) if selectors else []
    return [element for element in matches if " " not in (element.attr("class") or "")]


def _drop_menus(body: Element) -> None:
    """Remove obvious menus early. They contain a third of all elements and need no analysis."""
    page_length = len(body.text)
    for selector, max_share in _MAX_SHARE_BY_MENU_SELECTOR.items():
        for menu in body.select(selector)[:30]:
            is_minor = len(menu.text) < page_length * max_share
            if is_minor and not menu.select_one("main, [role=main], h1, pre"):
                menu.extract()


def drop_hidden_elements(page: Document, body: Element) -> None:
    hidden = _find_hidden_by_style_sheet(page)
    replace_formulas(body)
    body.remove(_NON_TEXT_ELEMENTS)
    _drop_menus(body)
    for widget in body.select(_WIDGETS):
        discard_element(widget)
    # A page may hide its entire content until its scripts have run, or behind a dialog.
    main_elements = body.select("main, [role=main]") or body.select("h1") or body.select("article")
    protected = (
        {body, main_elements[0], *main_elements[0].ancestors} if len(main_elements) == 1 else {body}
    )
    for element in (*hidden, *filter(_is_hidden, body.select(_HIDDEN_CANDIDATES))):
        if element not in protected and not element.matches(_REVEALABLE_ELEMENTS):
            is_for_screen_readers = _SCREEN_READER_HINT.search(element.attr("class") or "")
            if is_for_screen_readers and (link := element.closest("a")):
                # The link may have no other text.
                link.attrs["aria-label"] = element.text.strip()
            discard_element(
                element, is_visible=bool(is_for_screen_readers or element.attr("aria-hidden"))
            )
    for button in body.select("button"):
        if not (button.closest("h2, h3, h4, h5, th, dt") or len(button.text.strip()) > 30):
            discard_element(button)
    # A <noscript> contains either the entire page or a request to enable JavaScript.
    for fallback in body.select("noscript"):
        if len(fallback.text.strip()) < 300 and "javascript" in fallback.text.lower():
            fallback.extract()
