"""A tree that mirrors a page's elements, with the names and text metrics of each."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, takewhile

from outlast.tools.extraction.dom import HEADING_TAGS, INLINE_TAGS, Element, Text, discard_element

_MIN_SENTENCE_LENGTH = 70  # a shorter run of text is a label, not prose
_MAX_TEASER_LENGTH = 600  # of a headline and its summary

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Classes such as has-sidebar, tag-social or top-[--nav] do not describe the element itself.
_MODIFIER_CLASS = re.compile(r"(?:^|[-_])(?:has|with|no|is|tag|category)[-_]|[\[:]|-enabled|-false")
_HASH = re.compile(r"(?=[a-f]{0,7}\d)[a-f\d]{4,}")  # which may spell "ad"
# On other elements, an id is a link target that is named after its subject.
_TAGS_NAMED_BY_ID = {"div", "section", "ul", "ol", "form", "table", "td"}
_PLAIN_TAGS = {"span", "b", "strong", "i", "em"}  # Without attributes, these need no node.
_NO_CHILDREN: list[NodeMetrics] = []  # Shared by all leaves, to reduce garbage collection.


@dataclass(slots=True, eq=False)
class NodeMetrics:
    """The metrics of an element. Lengths are in characters, and include all descendants."""

    element: Element
    tag: str
    parent: NodeMetrics | None
    children: list[NodeMetrics]
    names: frozenset[str] = frozenset()  # "<tag>", "@role", and the words of its classes and id
    order: int = 0  # the position in document order
    text_length: int = 0
    link_length: int = 0
    prose_length: int = 0
    teaser_length: int = 0  # text in small nodes under a headline that links to another page
    headline_count: int = 0  # the number of those headlines
    has_code: bool = False
    own_prose_length: int = 0  # prose that is in no nested block
    inline_length: int = 0  # its contribution to its parent's inline text
    inline_link_length: int = 0

    @property
    def weight(self) -> float:
        """The text length, with labels and links discounted."""
        return self.prose_length + (self.text_length - self.prose_length) * 0.2

    @property
    def tag_and_class(self) -> tuple[str, str | None]:
        return self.tag, self.element.attr("class")

    @property
    def is_teaser_list(self) -> bool:
        return self.headline_count > 1 and self.teaser_length > self.text_length * 0.8

    def iter_ancestors(self) -> Iterator[NodeMetrics]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def is_attached_to(self, root: NodeMetrics) -> bool:
        """Return True if this node is under `root`, and was not dropped with an ancestor."""
        return root in takewhile(lambda node: node.text_length, (self, *self.iter_ancestors()))

    def find_outermost(
        self, predicate: Callable[[NodeMetrics], object], names: frozenset[str] | None = None
    ) -> list[NodeMetrics]:
        """Return the descendants that satisfy `predicate`, in order, without those inside them.

        With `names`, only nodes that have one of these names are tested, which is much faster.
        """
        matches = []
        stack = self.children[::-1]
        while stack:
            node = stack.pop()
            if not node.text_length:
                continue
            if (names is None or not names.isdisjoint(node.names)) and predicate(node):
                matches.append(node)
            elif node.children:
                stack += node.children[::-1]
        return matches


def find_common_ancestor(first: NodeMetrics, others: list[NodeMetrics]) -> NodeMetrics:
    """Return the lowest node that contains `first` and all of `others`."""
    lineage = [first, *first.iter_ancestors()]
    heights = {node: height for height, node in enumerate(lineage)}
    max_height = 0
    for node in others:
        while node not in heights and node.parent:
            heights[node] = 0  # A later path through this node cannot raise the maximum.
            node = node.parent
        max_height = max(max_height, heights[node])
    return lineage[max_height]


def drop_nodes(nodes: list[NodeMetrics]) -> None:
    """Remove `nodes` from the page and from their ancestors' metrics. None may contain another."""
    ancestors: set[NodeMetrics] = set()
    for node in nodes:
        discard_element(node.element)
        parent = node.parent
        while parent and parent not in ancestors:
            ancestors.add(parent)
            parent = parent.parent
    outermost_first = sorted(ancestors, key=lambda node: node.order)
    for node in (*outermost_first, *nodes):
        _add_to_parent(node, -1)
    for node in nodes:
        node.text_length = node.link_length = node.prose_length = 0
        node.teaser_length = node.headline_count = 0
    for node in reversed(outermost_first):
        _add_to_parent(node, 1)


def _add_to_parent(node: NodeMetrics, sign: int) -> None:
    if parent := node.parent:
        parent.text_length += sign * node.text_length
        parent.link_length += sign * node.link_length
        parent.prose_length += sign * node.prose_length
        parent.teaser_length += sign * node.teaser_length
        parent.headline_count += sign * node.headline_count


@lru_cache(maxsize=4096)
def _split_name(name: str) -> list[str]:
    if name.isalpha() and name.islower():
        return [name]
    if _MODIFIER_CLASS.search(name):
        return []
    return [word.lower() for word in _WORD.findall(_HASH.sub(" ", name))]


@lru_cache(maxsize=4096)
def _build_names(tag: str, role: str | None, names: str) -> frozenset[str]:
    return frozenset((f"<{tag}>", f"@{role}")).union(*map(_split_name, names.split()))


def _get_names(element: Element, tag: str, children: list[NodeMetrics]) -> frozenset[str]:
    names = element.attr("class") or ""
    if tag in _TAGS_NAMED_BY_ID and (element_id := element.attr("id")):
        headings = [
            child.element.text
            for child in children[:2]
            if child.tag in HEADING_TAGS and child.text_length < 200
        ]
        # A manual's section on cookies has an id that only repeats its heading.
        if not any(
            _WORD.findall(element_id.lower()) == _WORD.findall(text.lower()) for text in headings
        ):
            names = f"{element_id} {names}"
    return _build_names(tag, element.attr("role"), names[:300])


def _measure_element(element: Element, counter: Iterator[int]) -> NodeMetrics | None:
    """Return the metrics of `element`, or None if it has no text.

    The parser limits the recursion depth to 512. This is the hottest function of page extraction,
    so it accumulates in local variables.
    """
    tag = element.tag
    order = next(counter)
    children: list[NodeMetrics] = []
    own_text = text = links = prose = teasers = headlines = inline_text = inline_links = 0
    has_code = tag == "pre"
    if has_code or tag == "code":  # a highlighter's classes, such as comment, would mislead
        own_text = len(element.text.strip())
    else:
        for dom_node in element:
            if type(dom_node) is Text:
                own_text += len(dom_node.data.strip())
            elif type(dom_node) is not Element or not (child_count := len(dom_node)):
                continue
            elif (
                child_count == 1
                and dom_node.tag in _PLAIN_TAGS
                and not dom_node.attrs
                and type(dom_node[0]) is Text
            ):
                own_text += len(dom_node.text.strip())
            elif child := _measure_element(dom_node, counter):
                children.append(child)
                text += child.text_length
                links += child.link_length
                prose += child.prose_length
                teasers += child.teaser_length
                headlines += child.headline_count
                inline_text += child.inline_length
                inline_links += child.inline_link_length
                has_code |= child.has_code
    text += own_text
    if not text:
        return None
    inline_text += own_text
    own_prose = 0
    if tag == "a":
        if text < 2 * _MAX_TEASER_LENGTH and not (element.attr("href") or "#").startswith("#"):
            links = text
            inline_links = inline_text
            prose = 0
            headlines = int(bool(children and element.select_one("h2, h3, h4, h5")))
    elif tag not in INLINE_TAGS:
        is_sentence = inline_text >= _MIN_SENTENCE_LENGTH and inline_text >= inline_links * 2
        if is_sentence or tag in ("pre", "td", "th"):
            own_prose = inline_text - inline_links
            prose += own_prose
        inline_text = inline_links = 0
        if tag in HEADING_TAGS:
            headlines = int(links > text * 0.9)
    if headlines == 1 and text < _MAX_TEASER_LENGTH and not has_code:
        teasers = text
    names = _get_names(element, tag, children)
    node = NodeMetrics(
        element, tag, None, children or _NO_CHILDREN, names, order, text, links, prose, teasers,
        headlines, has_code, own_prose, inline_text, inline_links,
    )  # fmt: skip
    for child in children:
        child.parent = node
    return node


@contextmanager
def measure_tree(element: Element) -> Iterator[NodeMetrics]:
    """Yield the metrics of `element`, with a descendant for every element that has text."""
    root = _measure_element(element, count()) or NodeMetrics(element, element.tag, None, [])
    yield root
    # Without reference cycles the nodes are freed immediately, which is cheaper than a garbage
    # collection.
    nodes = [root]
    for node in nodes:
        node.parent = None
        nodes += node.children


def find_node(root: NodeMetrics, element: Element) -> NodeMetrics | None:
    """Return the node of `element`, or None if it has no text or is not under `root`."""
    path = {element, *element.ancestors}
    node: NodeMetrics | None = root
    while node and node.element != element:
        node = next((child for child in node.children if child.element in path), None)
    return node
