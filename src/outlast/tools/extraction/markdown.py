"""Conversion of a page's main content to Markdown."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from urllib.parse import unquote

from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.tools.extraction.dom import (
    HEADING_TAGS,
    Document,
    Element,
    Text,
    get_line,
    parse_page,
    to_markdown,
)
from outlast.tools.extraction.genre import detect_genre, is_thread_url
from outlast.tools.extraction.hidden_elements import drop_hidden_elements
from outlast.tools.extraction.inline import separate_inline_text
from outlast.tools.extraction.main_content import extract_main_content
from outlast.tools.extraction.tables import normalize_tables

_LANGUAGE = re.compile(
    r"(?:^| )(?:language-|lang-|highlight-(?:source-)?|brush: ?)(?!default|none)([\w+#]+)"
)
_ICON_BETWEEN_WORDS = re.compile(r"[\ue000-\uf8ff](?<=\w.)(?=\w)")
# Icon font glyphs, and zero-width characters, which can encode hidden text.
_INVISIBLE = re.compile("[\xad\u200b\u2060\ufeff\ue000-\uf8ff\U000e0000-\U000e007f]")
_HEADING_SELECTOR = ", ".join(sorted(HEADING_TAGS))
_BLOCK_SELECTOR = f"{_HEADING_SELECTOR}, pre, table, ul, p + p"
_IMAGE_OR_FRAGMENT_URL = re.compile(r"^#|\.(?:jpe?g|png|gif|webp|avif|svg)\b", re.IGNORECASE)
_HOME_LINK = "a[href='/'] > *, :has(> a[href='/'])"
_MAX_CARD_ELEMENTS = 40
_MAX_REDIRECT_PAGE_BYTES = 5_000
_MAX_RESOLVED_LENGTH = 50_000_000  # characters that a long base address may add to a page's links


def _move_links_out_of_code(content: Element) -> None:
    """Move links out of code, where Markdown would lose them: linked names, directory indexes."""
    for link in content.select("code:not(pre *) > a[href]:only-child"):
        if isinstance(code := link.parent, Element) and code.text == link.text:
            code.tag = "a"
            link.tag = "code"
            code.attrs["href"] = link.attrs.pop("href")
    for block in content.select("pre:not(pre *):has(> a[href])"):
        links = block.select("a[href]")
        file_link_count = sum(unquote(link.attr("href") or "") == link.text for link in links)
        if file_link_count > max(len(links) / 2, block.text.count("\n") / 3):
            block.tag = "p"
            for node in list(block):
                if type(node) is Text and "\n" in node.data:
                    node.insert_after(Element("br"))


def _normalize_code_blocks(content: Element) -> None:
    for variant in content.select("pre > code + code"):
        if type(variant.previous_sibling) is Element:
            variant.insert_before(Text("\n"))
    for link in content.select("pre a[href^='#']"):
        if link.text.strip().isdecimal():  # a line number
            link.extract()
    for block in content.select("pre"):
        parent = block.parent
        for element in (block.select_one("code"), block, parent, parent and parent.parent):
            if isinstance(element, Element):
                match = _LANGUAGE.search(element.attr("class") or "")
                language = match[1] if match else element.attr("data-language")
                if language:
                    block.attrs["class"] = f"language-{language}"
                    break


def _move_card_link(card: Element, target: str) -> None:
    """Move the link of `card` to its heading, or else to its first text.

    A Markdown link can contain only one line of text.
    """
    card.tag = "div"
    link = Element("a", {"href": target})
    if (heading := card.select_one(_HEADING_SELECTOR)) and any(heading.stripped_strings):
        heading.wrap_children(link)
        return
    texts = (node for node in card.descendants if type(node) is Text and node.data.strip())
    if first_text := next(texts, None):
        first_text.wrap(link)


def _label_links(content: Element) -> None:
    """Add text to each image or empty overlay link that is the only link to its item."""
    links = content.select("a[href]")
    empty_links = [link for link in links if not any(link.stripped_strings)]
    text_links = set(links).difference(empty_links)
    linked_targets = {link.attr("href") for link in text_links}
    linked_items = {ancestor for link in text_links for ancestor in islice(link.ancestors, 6)}
    for link in empty_links:
        target = link.attr("href") or ""
        image = link.select_one("img[alt]")
        label = link.attr("aria-label") or link.attr("title") or (image and image.attr("alt"))
        ancestors = islice(link.ancestors, 3)
        item = next((ancestor for ancestor in ancestors if any(ancestor.stripped_strings)), None)
        if (
            not isinstance(item, Element)
            or target in linked_targets
            or _IMAGE_OR_FRAGMENT_URL.search(target)
        ):
            continue
        if label and item not in linked_items:
            linked_targets.add(target)
            link.text = truncate_to_line(label, 100)
        elif heading := _find_unlinked_heading(item):
            linked_targets.add(target)
            heading.wrap_children(Element("a", {"href": target}))


def _find_unlinked_heading(item: Element) -> Element | None:
    """Return the only heading of the card `item`, or None if it is already linked."""
    elements = list(islice(item.iter_elements(), _MAX_CARD_ELEMENTS + 1))
    match [element for element in elements if element.tag in HEADING_TAGS]:
        case [heading] if len(elements) <= _MAX_CARD_ELEMENTS and heading.tag != "h1":
            return None if heading.select_one("a") or heading.closest("a") else heading
    return None


def _normalize_links(content: Element, base_url: str) -> None:
    for heading in content.select(_HEADING_SELECTOR):
        # It is an API signature, which the links would make unreadable.
        if len(heading.find_all("a", limit=4)) > 3:
            heading.strip_tags("a")
    for link in content.select("a"):
        target = (link.attr("href") or "#").strip()
        label = next(link.stripped_strings, "")
        if target.startswith("#") and label in ("#", "§", "¶", "🔗"):
            link.extract()
        elif not label or target.lower().startswith(("#", "javascript:", "data:")):
            link.tag = "span"
        elif link.select_one(_BLOCK_SELECTOR):
            _move_card_link(link, target)
        elif link.attr("title"):
            del link.attrs["title"]
    for link in content.select("a")[: _MAX_RESOLVED_LENGTH // (len(base_url) + 1)]:
        try:
            link.resolve_links(base_url)
        except ValueError:  # an invalid URL, such as http://[name]
            link.tag = "span"


def _render_content(content: Element, base_url: str) -> str:
    if content.tag in ("td", "th", "li"):
        content.tag = "div"
    page = Element("div", children=[content])
    page.strip_tags(":is(b, strong) :is(b, strong), :is(i, em) :is(i, em)")
    _move_links_out_of_code(page)
    _normalize_code_blocks(page)
    separate_inline_text(page)
    normalize_tables(page)
    _normalize_links(page, base_url)
    for item in page.select(f"ul > li, {_HEADING_SELECTOR}"):
        if not any(item.stripped_strings):  # It contained only an image.
            item.extract()
    return to_markdown(page)


def _get_short_text(element: Element | None) -> str:
    return truncate_to_line(element.text.strip(), 300) if element else ""


def _find_title_heading(
    body: Element, headings: dict[Element, str], document_title: str
) -> Element | None:
    """Return the longest of `headings` that `document_title` repeats, or else a lower heading.

    A heading that only ends `document_title`, or that links to the home page, is the site's name.
    """
    candidates = [
        heading
        for heading, text in headings.items()
        if text == document_title
        or not (document_title.endswith(text) or heading.matches(_HOME_LINK))
    ]
    if repeated := [heading for heading in candidates if headings[heading] in document_title]:
        return max(repeated, key=lambda heading: len(headings[heading]))
    for heading in body.select("h2, h3")[:20]:
        if len(text := _get_short_text(heading)) > len(
            document_title
        ) * 0.4 and document_title.startswith(text):
            return heading
    return next(iter(candidates), None)


def _format_title(heading: Element) -> str:
    duplicate = deepcopy(heading)
    separate_inline_text(duplicate)
    return truncate_to_line(get_line(duplicate), 300)


def _iter_redirect_links(page: Document, url: str) -> Iterator[Element]:
    """Yield links to the targets of the page's frames and of its meta refresh."""
    targets = [frame.attr("src") for frame in page.select("frame[src]")[:20]]
    with suppress(ValueError):  # The target is not a valid URL.
        if (refresh := page.meta_refresh(url)) and refresh[0] < 10 and refresh[1] != url:
            targets.append(refresh[1])
    for target in targets:
        yield Element("p", children=[Element("a", {"href": target}, [Text("The content is here")])])


def page_markdown(html: bytes, url: str, charset: str | None = None) -> str:
    """Return a page's main content as Markdown, with its title, code, tables and absolute links.

    Args:
        html: The page as it was downloaded.
        url: The page's URL, after any redirects.
        charset: The charset in the Content-Type header, if any.
    """
    page = parse_page(html, charset)
    base_url = page.base_url(url)
    genre = detect_genre(page, url)
    document_title = _get_short_text(page.select_one("title:not(svg *)"))
    body = page.select_one("body") or Element("body")
    drop_hidden_elements(page, body)
    headings = {
        candidate: text
        for candidate in body.select("h1")[:10]
        if (text := _get_short_text(candidate))
    }
    if heading := _find_title_heading(body, headings, document_title):
        headings[heading] = _get_short_text(heading)
    title = _format_title(heading) if heading else document_title
    content = extract_main_content(body, heading, genre, may_be_thread=is_thread_url(url))
    content_headings = [
        candidate for candidate in headings if len(candidate) and content in candidate.ancestors
    ]
    is_titled = any(
        candidate == heading or headings[candidate] in document_title
        for candidate in content_headings
    )
    if len(html) < _MAX_REDIRECT_PAGE_BYTES:
        content.extend(_iter_redirect_links(page, url))
    if genre != "story":
        _label_links(content)
    text = _render_content(content, base_url)
    if title and not is_titled:
        text = f"# {title}\n\n{text}"
    text = _ICON_BETWEEN_WORDS.sub(" ", text)
    return sanitize_for_storage(_INVISIBLE.sub("", text).replace("\xa0", " ")).strip()
