"""Location of a page's body text, and the decision whether that text is the main content."""

from collections import Counter
from typing import NamedTuple

from outlast.tools.extraction.dom import parse_word_set
from outlast.tools.extraction.genre import Genre
from outlast.tools.extraction.node_metrics import NodeMetrics, find_common_ancestor

_BODY_TEXT_TAGS = parse_word_set("p ul ol li dl dd blockquote pre table thead tbody tr span font")
_ARTICLE_TAG = parse_word_set("<article>")
_MAX_PARAGRAPH_LENGTH = 600
# Characters of prose.
_MIN_STORY_PROSE = 150
_MIN_ARTICLE_PROSE = 400
_MAX_INTRODUCTION_PROSE = 1200
_LONG_ARTICLE_PROSE = 2000


class Article(NamedTuple):
    node: NodeMetrics
    is_standalone: bool  # if False, the listings around it are content too


def _is_paragraph(node: NodeMetrics) -> bool:
    """Return True if `node` is body text, including a paragraph written as one or two <div>s."""
    if node.tag in _BODY_TEXT_TAGS:
        return True
    while (
        len(node.children) == 1
        and not node.own_prose_length
        and node.text_length < _MAX_PARAGRAPH_LENGTH
    ):
        node = node.children[0]
    return node.text_length == node.own_prose_length + node.link_length < _MAX_PARAGRAPH_LENGTH


def _measure_containers(root: NodeMetrics) -> Counter[NodeMetrics]:
    """Return each node whose children are paragraphs, with the prose length of those children."""
    containers = Counter({root: 0})
    stack = [(root, root)]
    while stack:
        node, container = stack.pop()
        containers[container] += node.own_prose_length
        for child in node.children:
            if child.prose_length and not child.is_teaser_list:
                stack.append((child, container if _is_paragraph(child) else child))
    return containers


def _count_links_between(root: NodeMetrics, first: NodeMetrics, last: NodeMetrics) -> int:
    last_ancestors = set(last.iter_ancestors())
    nodes = root.find_outermost(
        lambda node: node.order > first.order and node not in last_ancestors
    )
    return sum(node.link_length for node in nodes if node.order < last.order)


def find_article_element(root: NodeMetrics, title: NodeMetrics) -> NodeMetrics | None:
    """Return the <article> under `root` that contains `title`, if any."""
    article_elements = (node for node in title.iter_ancestors() if node.tag == "article")
    return next(
        (node for node in article_elements if node is root or root in node.iter_ancestors()), None
    )


def narrow_to_article_element(root: NodeMetrics, title: NodeMetrics, genre: Genre) -> NodeMetrics:
    """Return the <article> around `title` if it has most of the text, and otherwise `root`."""
    if not (article := find_article_element(root, title)):
        return root
    prose_length = article.prose_length
    # On a story's page, the other <article>s are other stories.
    if genre == "story" and prose_length > _MIN_ARTICLE_PROSE:
        ancestors = set(article.iter_ancestors())
        stories = root.find_outermost(lambda node: node not in ancestors, _ARTICLE_TAG)
        other_lengths = (story.prose_length for story in stories if story is not article)
        # A much longer <article> may be the body, and `article` only its introduction.
        other_prose = sum(length for length in other_lengths if length < prose_length * 4)
        if prose_length > (root.prose_length - other_prose) * 0.6:
            return article
    has_much_text = article.text_length > root.text_length * 0.4
    is_dominant = has_much_text or prose_length > _MAX_INTRODUCTION_PROSE
    return article if is_dominant and prose_length > root.prose_length * 0.6 else root


def _join_parts(containers: Counter[NodeMetrics], title: NodeMetrics) -> NodeMetrics:
    """Return the common ancestor of the largest of `containers` and those that continue it."""
    ((largest, _),) = containers.most_common(1)
    # The text may continue in nodes of the same tag and class, and may start below the title.
    tag_and_class = (
        largest.tag_and_class if largest.tag_and_class[1] or largest.tag == "section" else None
    )
    parts = [
        node
        for node, prose in containers.items()
        if prose > 150 and node.tag_and_class == tag_and_class
    ]
    introduction = [
        node
        for node, prose in containers.items()
        if prose and title.order < node.order < largest.order
    ]
    if sum(containers[node] for node in introduction) > largest.prose_length / 4:
        parts += introduction
    parts += [
        node
        for node in containers
        if node.has_code and any(child.tag == "pre" for child in node.children)
    ]
    return find_common_ancestor(largest, parts)


def find_article(root: NodeMetrics, title: NodeMetrics, genre: Genre) -> Article | None:
    """Return the body text under `root`, or None if there is none or the rest outweighs it."""
    containers = _measure_containers(root)
    prose = max(containers.values())
    if prose < (_MIN_STORY_PROSE if genre == "story" else _MIN_ARTICLE_PROSE):
        return None
    node = _join_parts(containers, title)
    is_titled = title.tag == "h1" and not title.link_length
    if (
        genre != "story"
        and is_titled
        and _count_links_between(root, title, node) > node.text_length / 4
    ):
        return None  # It is a listing, followed by text for search engines.
    other_weight = root.weight - node.weight
    # Teaser lists do not count against a real article, only against a listing's introduction.
    if genre == "story" or prose > _MAX_INTRODUCTION_PROSE:
        teasers = root.find_outermost(lambda other: other is node or other.is_teaser_list)
        other_weight -= sum(other.weight for other in teasers if other is not node)
    if genre != "unknown":
        return Article(node, True) if node.weight > other_weight * 0.75 else None
    is_body_text = node.prose_length > node.text_length * 0.8 and not root.has_code
    if is_body_text and prose > _LONG_ARTICLE_PROSE and node.weight > other_weight * 2:
        return Article(node, True)
    if node.text_length - node.link_length > root.text_length * 0.6:
        return Article(node, False)
    return None
