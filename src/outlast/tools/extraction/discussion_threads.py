"""Reduction of a discussion thread to each post's author, date and message."""

import re
from collections import Counter, defaultdict
from itertools import islice, takewhile
from typing import NamedTuple

from outlast.core.text import truncate_to_line
from outlast.tools.extraction.dom import INLINE_TAGS, get_line, parse_word_set
from outlast.tools.extraction.node_metrics import NodeMetrics, drop_nodes

_MESSAGE_TAGS = parse_word_set("div article section blockquote td")
_AUTHOR_NAMES = parse_word_set("author username user creator poster name nickname")
_DATE_NAMES = parse_word_set("<time> date time timeago timestamp postdate relativetime")
_RETAINED_NAMES = parse_word_set("score vote accepted solution attachment attachments pagination")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\d \w+ ago")
_NUMBER = re.compile(r"[\s#]*[\d,.]+\s*")
_MAX_LABEL_LENGTH = 60
_MAX_QUOTE_LENGTH = 60


class Post(NamedTuple):
    container: NodeMetrics
    message: NodeMetrics
    attribution: list[NodeMetrics]  # authors and dates; empty if no author was recognized


def _find_messages(root: NodeMetrics) -> list[NodeMetrics]:
    """Return the innermost nodes of one tag and class that together contain most of the prose."""
    groups: defaultdict[tuple[str, str], list[NodeMetrics]] = defaultdict(list)
    stack = [root]
    while stack:
        node = stack.pop()
        if node.tag in _MESSAGE_TAGS and (classes := (node.element.attr("class") or "").split()):
            group = groups[node.tag, classes[0]]
            if not group or group[-1] not in node.iter_ancestors():
                group.append(node)
        stack += [child for child in reversed(node.children) if child.tag not in INLINE_TAGS]
    candidates = [group for group in groups.values() if len(group) > 1]
    totals = [sum(node.prose_length for node in group) for group in candidates]
    threshold = max(root.prose_length * 0.4, max(totals, default=0) * 0.8, 1)
    return min(
        (group for group, total in zip(candidates, totals, strict=True) if total >= threshold),
        key=lambda group: sum(node.text_length for node in group),
        default=[],
    )


def _find_labels(container: NodeMetrics, message: NodeMetrics) -> list[NodeMetrics]:
    """Return the short nodes of a post, except those in `message` or in comments on it."""
    ancestors = set(message.iter_ancestors())
    labels = []
    stack = [container]
    while stack:
        node = stack.pop()
        if node in ancestors or (
            node.text_length and node is not message and not _is_discussion(node)
        ):
            if node.text_length < _MAX_LABEL_LENGTH and node not in ancestors:
                labels.append(node)
            stack += reversed(node.children)
    return labels


def _is_discussion(node: NodeMetrics) -> bool:
    """Return True if `node` contains user-written text, such as comments on a post."""
    return node.has_code or node.prose_length > 0 or "comments" in node.names


def _find_dates(labels: list[NodeMetrics]) -> list[NodeMetrics]:
    """Return the timestamps among `labels`. A date with no time may be the author's join date."""
    timestamps = [node for node in labels if node.tag == "time" or node.names & _DATE_NAMES]
    if linked := [node for node in timestamps if node.tag == "time" and node.element.closest("a")]:
        return linked[:1]
    timed = [node for node in labels if _TIME_OF_DAY.search(node.element.text)]
    return [node for node in timed if node.tag == "time"] or timed or timestamps


def _find_authors(labels: list[NodeMetrics]) -> list[NodeMetrics]:
    """Return the user names among `labels`: a post may name its editor too."""
    leaves = [
        node for node in labels if node.text_length > 1 and (node.tag == "a" or not node.children)
    ]
    candidates = [
        node
        for node in leaves
        if any(
            ancestor.names & _AUTHOR_NAMES for ancestor in (node, *islice(node.iter_ancestors(), 2))
        )
    ]
    links = [
        node for node in candidates if node.tag == "a" and not _NUMBER.fullmatch(node.element.text)
    ]
    return list({node.element.attr("href"): node for node in reversed(links)}.values())


def find_posts(root: NodeMetrics) -> list[Post]:
    """Return the posts under `root` in page order, or [] if it has no dated, repeated messages."""
    messages = _find_messages(root)
    counts = Counter(ancestor for message in messages for ancestor in message.iter_ancestors())
    posts = []
    dated_count = 0
    headline_count = 0
    for message in messages:
        container = message
        while container.parent and counts[container.parent] == 1:
            container = container.parent
        labels = _find_labels(container, message)
        authors = _find_authors(labels)
        dates = _find_dates(labels)
        posts.append(Post(container, message, authors + dates if authors else []))
        dated_count += bool(dates or container.element.select_one("time"))
        headlines = container.element.select(":is(h2, h3, h4) a[href]:not([href*='#'])")
        headline_count += any(len(link.text.split()) > 2 for link in headlines)
    return posts if dated_count > len(posts) / 2 >= headline_count else []


def _prune_post(post: Post) -> None:
    """Drop the author's profile, the counters and the actions of `post`."""

    def is_retained(node: NodeMetrics) -> bool:
        is_named = node.names & _RETAINED_NAMES and node.text_length < _MAX_LABEL_LENGTH
        return node is post.message or node.tag == "h1" or bool(is_named)

    retained = {post.message, *post.attribution, *post.container.find_outermost(is_retained)}
    ancestors = set(post.message.iter_ancestors())
    for node in retained:
        ancestors.update(
            takewhile(lambda ancestor: not _is_discussion(ancestor), node.iter_ancestors())
        )
    others = post.container.find_outermost(lambda node: node in retained or node not in ancestors)
    drop_nodes([node for node in others if node not in retained and not _is_discussion(node)])


def _shorten_quotes(posts: list[Post]) -> None:
    """Truncate each quotation of an earlier post to its first words."""
    seen: set[str] = set()
    for post in posts:
        for quote in post.message.find_outermost(lambda node: node.tag == "blockquote"):
            strings = list(quote.element.stripped_strings)
            repeated_length = sum(len(string) for string in strings if string in seen)
            if repeated_length > max(_MAX_QUOTE_LENGTH, quote.text_length * 0.6):
                quote.element.text = truncate_to_line(get_line(quote.element), _MAX_QUOTE_LENGTH)
        seen.update(post.message.element.stripped_strings)


def prune_thread(root: NodeMetrics, posts: list[Post]) -> None:
    """Prune each of `posts`, and drop the link lists and forms that follow the last one."""
    for post in posts:
        if post.attribution:
            _prune_post(post)
    _shorten_quotes(posts)
    last = posts[-1].container
    ancestors = set(last.iter_ancestors())
    others = root.find_outermost(lambda node: node not in ancestors)
    following = [
        node
        for node in others
        if node.order > last.order and node.prose_length < node.text_length / 2
    ]
    drop_nodes([node for node in following if not (node.has_code or node.names & _RETAINED_NAMES)])
