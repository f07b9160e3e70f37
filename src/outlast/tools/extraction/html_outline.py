"""A condensed view of a page's HTML, for writing a scraper.

The output is accurate to the source: names are complete, a truncated value ends in "…", tags that
the parser inserted are absent, and a comment counts the omitted siblings.
"""

import heapq
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from html import escape
from itertools import count, islice

from outlast.core.errors import ToolError
from outlast.core.text import truncate_to_line
from outlast.tools.extraction.dom import (
    INLINE_TAGS,
    Document,
    Element,
    Text,
    parse_page,
    parse_word_set,
)

_MAX_MATCHES = 10

_OMITTED_TAGS = parse_word_set("script style iframe link template")
_OPAQUE_TAGS = parse_word_set("svg math")
_VOID_TAGS = parse_word_set("area base br col embed hr img input link meta source track wbr")
_SAME_LINE_TAGS = INLINE_TAGS | {"svg", "td", "th"}
_INFORMATIVE_ATTRIBUTE = re.compile(
    "href|src|name|type|value|action|method|rel|role|for|alt|title|content|property|datetime"
    "|item(?:prop|type)|(?:col|row)span|hidden|charset|aria-label|placeholder|data-(?!v-).{1,40}"
)
_SIMPLE_CLASS_NAME = re.compile(r"-?[^\W\d][\w-]{0,79}")
_PERIPHERAL_NAME = re.compile(
    r"^(?:head|aside|select) |(?<![a-z])(?:nav|menu|footer|banner|modal|dialog|cookie|filter)"
)
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class _DetailLevel:
    """The limits on what is rendered of each element."""

    text_length: int
    value_length: int
    attribute_count: int
    class_count: int
    sibling_count: int  # of similar siblings


_DETAIL_LEVELS = (
    _DetailLevel(120, 120, 8, 12, 3),
    _DetailLevel(60, 60, 4, 6, 2),
    _DetailLevel(40, 40, 3, 4, 1),
)


def _truncate(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _get_classes(element: Element) -> list[str]:
    return (element.attr("class") or "").split()


def _get_similarity_key(element: Element) -> str:
    """Return the key shared by repeated siblings. Classes after the first mostly denote state."""
    names = _get_classes(element) or [element.attr("id") or element.attr("property") or ""]
    return f"{element.tag} {_DIGITS.sub('', names[0])}"


def _get_importance(element: Element) -> float:
    names = f"{element.tag} {element.attr('role')} {element.attr('id')} {element.attr('class')}"
    return 0.2 if element.tag != "body" and _PERIPHERAL_NAME.search(names[:200]) else 1


def _format_text(text: str, limit: int) -> str:
    line = escape(truncate_to_line(text.strip(), limit), quote=False)
    if not line:
        return ""
    prefix = " " if text[0].isspace() else ""
    suffix = " " if text[-1].isspace() else ""
    return f"{prefix}{line}{suffix}"


def _format_start_tag(element: Element, detail: _DetailLevel) -> str:
    values = {}
    if element_id := element.attr("id"):
        values["id"] = element_id
    if classes := _get_classes(element):
        # A name such as md:w-1/2 needs escaping in a selector, so simple names are preferred.
        names = (list(filter(_SIMPLE_CLASS_NAME.fullmatch, classes)) or classes)[
            : detail.class_count
        ]
        values["class"] = " ".join(names if names == classes else [*names, "…"])
    attribute_names = sorted(
        filter(_INFORMATIVE_ATTRIBUTE.fullmatch, element.attrs),
        key=lambda name: name.startswith("data-"),
    )
    for name in attribute_names[: detail.attribute_count]:
        values[name] = _truncate(
            element.attr(name) or "", detail.value_length * (2 if name == "href" else 1)
        )
    quoted = {name: value.replace('"', "&quot;") for name, value in values.items()}
    return f"<{element.tag}" + "".join(f' {name}="{value}"' for name, value in quoted.items()) + ">"


def _select_examples(siblings: list[Element], detail: _DetailLevel) -> list[Element]:
    """Return the first few `siblings`, the last (often "next page"), and any with new structure."""
    # Each table column has its own meaning, so more cells are rendered.
    example_count = 20 if siblings[0].tag in ("td", "th") else detail.sibling_count
    if len(siblings) <= example_count + 2:
        return siblings
    examples: list[Element] = []
    seen_keys: set[str] = set()
    for element in islice(siblings, min(len(siblings) - 1, 500)):
        keys = set(map(_get_similarity_key, islice(element.iter_elements(), 30)))
        keys.add(_DIGITS.sub("", f"#{element.attr('id')} {element.attr('name')}"))
        if len(examples) < example_count + 2:
            keys.add(_DIGITS.sub("", element.attr("class") or ""))
        if len(examples) < example_count or not keys <= seen_keys:
            examples.append(element)
            seen_keys |= keys
    return [*examples[: example_count + 10], siblings[-1]]


def _format_omission(elements: list[Element], next_position: int | None) -> str:
    counts = Counter(
        "unshown"
        if element.tag in _OMITTED_TAGS
        else "more " + ".".join([element.tag, *_get_classes(element)[:1]])
        for element in elements
    )
    summary = ", ".join(f"{omitted_count} {name}" for name, omitted_count in counts.items())
    if len(summary) > 80 or "-->" in summary:
        summary = f"{len(elements)} more"
    if next_position:
        summary += f"; next is :nth-child({next_position})"
    return f"<!-- {summary} -->"


class _OutlineRenderer:
    """A renderer that expands elements in order of their text length, up to a length limit."""

    def __init__(self, sizes: dict[Element, int], detail: _DetailLevel) -> None:
        self.sizes = sizes
        self.detail = detail
        self.expanded: dict[Element, list[str | Element]] = {}
        self.is_complete = True

    def render(self, root: Element, max_length: int) -> str:
        max_length -= len(self._render_collapsed(root))
        order = count()
        queue = [(0.0, next(order), root, 1.0)]
        while queue:
            _, _, element, weight = heapq.heappop(queue)
            for max_children in (max(8, max_length // 150), 3):
                contents, weights = self._expand_element(element, max_children)
                cost = sum(
                    len(item if isinstance(item, str) else self._render_collapsed(item))
                    for item in contents
                )
                if cost <= max_length:
                    max_length -= cost
                    self.expanded[element] = contents
                    for child, share in weights.items():
                        # Small elements contain names and prices, so size has a sublinear effect.
                        priority = self.sizes[child] ** 0.5 * weight * share
                        if child.find():
                            heapq.heappush(queue, (-priority, next(order), child, weight * share))
                    break
                self.is_complete = False
        return self._serialize_tree(root)

    def _format_tags(self, element: Element) -> tuple[str, str]:
        if element.position is None:  # an <html> or <body> that the source lacks
            return "", ""
        start = ("" if element.tag in _SAME_LINE_TAGS else "\n") + _format_start_tag(
            element, self.detail
        )
        return start, "" if element.tag in _VOID_TAGS else f"</{element.tag}>"

    def _render_collapsed(self, element: Element) -> str:
        start, end = self._format_tags(element)
        if element.find() is None:
            return start + _format_text(element.text, self.detail.text_length) + end
        return f"{start}…{end}"

    def _select_children(self, children: list[Element], max_children: int) -> dict[Element, float]:
        """Select the children to render, each weighted by the number of siblings it represents."""
        siblings_by_key = defaultdict(list)
        for child in children:
            if child.tag not in _OMITTED_TAGS:
                siblings_by_key[_get_similarity_key(child)].append(child)
        weights: dict[Element, float] = {}
        for siblings in siblings_by_key.values():
            examples = _select_examples(siblings, self.detail)
            weights |= {element: _get_importance(element) for element in examples}
            # One complete example is more useful than many partial ones.
            if len(examples) < len(siblings):
                weights |= {element: weights[element] / 2 for element in examples[1:]}
                weights[examples[0]] *= len(siblings)
        largest = heapq.nlargest(
            max_children, weights, key=lambda child: self.sizes[child] * weights[child]
        )
        return {element: weights[element] for element in largest}

    def _expand_element(
        self, element: Element, max_children: int
    ) -> tuple[list[str | Element], dict[Element, float]]:
        if element.tag in _OPAQUE_TAGS:
            return [], {}
        nodes = list(element)
        weights = self._select_children(
            [node for node in nodes if isinstance(node, Element)], max_children
        )
        contents: list[str | Element] = []
        skipped: list[Element] = []
        position = 0
        for node in nodes:
            if isinstance(node, Element):
                position += 1
                if node not in weights:
                    skipped.append(node)
                    continue
                contents += [_format_omission(skipped, position), node] if skipped else [node]
                skipped = []
            elif isinstance(node, Text) and len(contents) < max_children * 3 and len(skipped) < 2:
                contents.append(_format_text(node.data, self.detail.text_length))
        if skipped:
            contents.append(_format_omission(skipped, None))
        return contents, weights

    def _serialize_tree(self, root: Element) -> str:
        chunks = []
        stack: list[str | Element] = [root]
        while stack:
            item = stack.pop()
            if isinstance(item, str):
                chunks.append(item)
            elif item in self.expanded:
                start, end = self._format_tags(item)
                stack += [end, *reversed(self.expanded[item]), start]
            else:
                chunks.append(self._render_collapsed(item))
        return "".join(chunks).strip()


def _render_outline(root: Element, max_length: int) -> str:
    # Only a selector reaches a script. Pages often store their data in one.
    if root.tag == "script":
        return _truncate(
            f"{_format_start_tag(root, _DETAIL_LEVELS[0])}{root.text.strip()}</script>", max_length
        )
    sizes: dict[Element, int] = {}
    for element in reversed(list(root.iter_elements(include_self=True))):
        size = 0 if element.tag in _OMITTED_TAGS or element.tag in _OPAQUE_TAGS else 10
        for node in element if size else ():
            if isinstance(node, Element):
                size += sizes[node]
            elif isinstance(node, Text):
                size += min(len(node.data.strip()), 200)
        sizes[element] = size
    for detail in _DETAIL_LEVELS:
        renderer = _OutlineRenderer(sizes, detail)
        text = renderer.render(root, max_length)
        if renderer.is_complete:
            break
    return _truncate(text, max_length)  # A single tag can exceed the limit.


def _remove_implied_elements(page: Document) -> str:
    """Remove the elements that the parser inserted into `page`.

    Return a warning if other parsers could build a different tree, and otherwise "".
    """
    is_malformed = False
    for element in list(page.iter_elements()):
        if (location := element.source_location) is None:
            if element.tag not in ("html", "head", "body"):
                is_malformed |= element.tag not in ("tbody", "colgroup")
                element.unwrap()
        elif location.end_tag is None and element.tag in ("p", "li", "td", "tr", "dd", "option"):
            is_malformed = True
    if is_malformed:
        return "Tags are left open, which parsers mend differently: avoid > + and :nth-child."
    return ""


def _render_matches(page: Document, selector: str, max_length: int) -> str:
    try:
        matches = page.select(selector)
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"`{truncate_to_line(selector)}` is not a CSS selector: "
            f"{truncate_to_line(str(error))}. "
            "Write one such as `div.item > a[href]`."
        ) from None
    quoted = f"`{truncate_to_line(selector)}`"
    if not matches:
        hint = " The source may have no <tbody>: browsers add it." if "tbody" in selector else ""
        return f"0 elements match {quoted}.{hint} Leave the selector out to see the structure."
    rendered_matches = matches[: max(1, min(_MAX_MATCHES, max_length // 800))]
    lines = [
        f"1 element matches {quoted}."
        if len(matches) == 1
        else f"{len(matches)} elements match {quoted}."
    ]
    if len(rendered_matches) < len(matches):
        lines[0] += f" The first {len(rendered_matches)}:"
    max_length -= len(lines[0])
    for number, match in enumerate(rendered_matches, 1):
        label = f"\n\n<!-- match {number} -->\n"
        match_length = max_length // (len(rendered_matches) - number + 1) - len(label)
        lines.append(label + _render_outline(match, match_length))
        max_length -= len(lines[-1])
    return "".join(lines)


def build_html_outline(
    html: bytes,
    url: str,
    selector: str | None = None,
    charset: str | None = None,
    limit: int = 20_000,
) -> str:
    """Return the page's HTML, or the matches of `selector`, within `limit` characters."""
    page = parse_page(html, charset, with_locations=True)
    warning = _remove_implied_elements(page)
    legend = (
        f'Links are relative to {truncate_to_line(page.base_url(url), 200)} and "…" marks a cut.'
    )
    note = f"<!-- {legend} {warning}".rstrip() + " -->"
    max_length = limit - len(note) - 1
    if selector and selector.strip():
        return f"{_render_matches(page, selector, max_length)}\n{note}"
    return f"{note}\n{_render_outline(page.root, max_length) if page.root else ''}"
