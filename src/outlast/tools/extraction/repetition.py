"""Removal of what a page repeats: the controls on each item, and second copies of a section."""

import re
from collections import Counter

from outlast.tools.extraction.dom import parse_word_set
from outlast.tools.extraction.node_metrics import NodeMetrics, drop_nodes

_BUTTON_NAMES = parse_word_set("btn button <button> @button")
_CONTROL_NAMES = _BUTTON_NAMES | parse_word_set("<a> <label>")
_ACTION_URL = re.compile(r"^#$|^javascript:|add[-_]to[-_]cart")
_DIGIT = re.compile(r"\d")
_TEXT_CONTEXTS = "p, td, th, dt, h1, h2, h3, h4"
_MAX_LABEL_LENGTH = 30
_MIN_REPEAT_COUNT = 3
_SECTION_TAGS = parse_word_set("div section article ul li")
_MIN_DUPLICATE_LENGTH = 60
_MAX_DUPLICATE_LENGTH = 10_000
_MIN_DUPLICATE_PROSE = 300


def _get_target(control: NodeMetrics) -> str | None:
    """Return the URL of the page that `control` leads to, or None if it only runs an action."""
    link = control.element if control.tag == "a" else control.element.select_one("a[href]")
    target = (link and link.attr("href")) or "#"
    return None if _ACTION_URL.search(target) else target


def drop_controls(root: NodeMetrics) -> None:
    """Drop buttons and repeated links, such as "Reply", unless they lead to a new page."""
    controls = [
        (
            node,
            node.element.text.strip() if node.text_length < _MAX_LABEL_LENGTH else "",
            _get_target(node),
        )
        for node in root.find_outermost(lambda node: not node.has_code, _CONTROL_NAMES)
        if node.tag != "label" or node.element.attr("for")
    ]
    # A user's name repeats with one target. A generic label has a different one each time.
    distinct = {(label, target or node) for node, label, target in controls if label}
    label_counts = Counter(label for label, _ in distinct)
    seen_targets: set[str | None] = {None}
    redundant = []
    for node, label, target in controls:
        if target in seen_targets:
            is_generic = label_counts[label] >= _MIN_REPEAT_COUNT and not _DIGIT.search(label)
            is_button_link = node.tag == "a" and node.names & _BUTTON_NAMES
            if is_button_link or (is_generic and not node.element.closest(_TEXT_CONTEXTS)):
                redundant.append(node)
        seen_targets.add(target)
    drop_nodes(redundant)


def drop_duplicates(root: NodeMetrics) -> None:
    """Drop each node that repeats an earlier one, as carousels and responsive layouts do."""
    texts: set[str] = set()
    duplicates = []
    stack = [root]
    while stack:
        node = stack.pop()
        is_wrapped = node.parent and node.parent.text_length == node.text_length
        is_candidate = node.tag in _SECTION_TAGS and node.text_length < _MAX_DUPLICATE_LENGTH
        if is_candidate and not (is_wrapped or node.has_code):
            link = node.element.find("a")
            text = f"{link and link.attr('href')} {node.element.text.strip()}"
            if text in texts:
                duplicates.append(node)
                continue
            texts.add(text)
        # Items may share a short description, so only complete cards and long texts count.
        stack += [
            child
            for child in reversed(node.children)
            if child.text_length > _MIN_DUPLICATE_LENGTH
            and (child.headline_count or child.prose_length > _MIN_DUPLICATE_PROSE)
        ]
    drop_nodes(duplicates)
