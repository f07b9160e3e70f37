"""Selection of a page's main content, from its markup and the location of its prose.

Losing content is worse than retaining boilerplate, so no signal removes the bulk of the text.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import takewhile

from outlast.tools.extraction.article import (
    find_article,
    find_article_element,
    narrow_to_article_element,
)
from outlast.tools.extraction.discussion_threads import Post, find_posts, prune_thread
from outlast.tools.extraction.dom import HEADING_TAGS, Element, parse_word_set
from outlast.tools.extraction.genre import Genre
from outlast.tools.extraction.node_metrics import (
    NodeMetrics,
    drop_nodes,
    find_common_ancestor,
    find_node,
    measure_tree,
)
from outlast.tools.extraction.repetition import drop_controls, drop_duplicates

_OVERLAY_NAMES = parse_word_set("<dialog> @dialog @alertdialog cookie cookies consent gdpr")
_NAVIGATION_NAMES = _OVERLAY_NAMES | parse_word_set(
    """<nav> <footer> <aside> @navigation @banner @contentinfo @complementary @search @menu @menubar
    @toolbar @tooltip @listbox nav navbar navbox submenu megamenu breadcrumb breadcrumbs footer
    sidebar sphinxsidebar masthead topbar"""
)
_HEADER_FOOTER_NAMES = parse_word_set("<header> <footer> footer")
_CONTENT_NAMES = parse_word_set(
    "@note note tip warning admonition callout footnote footnotes pagination carousel"
)
_BOILERPLATE_NAMES = parse_word_set(
    """navigation menu toolbar modal popup popover tooltip dropdown drawer offcanvas share sharing
    sharedaddy social newsletter subscribe signup login related relatedposts recommended
    recommendations trending sponsored ad ads advert advertisement skip toc filter filters
    facet facets copyright disclaimer noprint editsection feedback cta reactions cloned duplicate
    sortby wishlist upsell upsells lightbox"""
)
_PROMPT_NAMES = parse_word_set("<form> modal popup")
_PRICE = re.compile(r"[$€£¥₹]|\d[.,]\d\d")
_COMMENT_NAMES = parse_word_set("comment comments commentlist disqus respond")
_ARTICLE_METADATA_NAMES = parse_word_set(
    """<figcaption> <form> caption credit credits byline author bio meta tags timestamp gallery
    slideshow pagination pager prev previous next popular promo"""
)
_POST_METADATA_NAMES = parse_word_set("signature sig flair badges controls")
_SECTION_TAGS = parse_word_set("main article section a li")
_WRAPPER_TAGS = parse_word_set("div section article main form center")

_MIN_ITEM_LINK_LENGTH = 20
_MAX_FORM_LENGTH = 600


def _is_in_section(node: NodeMetrics) -> bool:
    return any(
        ancestor.tag in _SECTION_TAGS or "@main" in ancestor.names
        for ancestor in node.iter_ancestors()
    )


def _drop_navigation(body: NodeMetrics, retained: list[NodeMetrics]) -> None:
    protected = {ancestor for node in retained for ancestor in (node, *node.iter_ancestors())}
    max_prose = max(500, body.prose_length * 0.45)

    def is_navigation(node: NodeMetrics) -> bool:
        # A <header> belongs to the site unless it is inside a section.
        if node.tag == "header":
            if _is_in_section(node):
                return False
        elif node.names.isdisjoint(_NAVIGATION_NAMES) or node.names & _CONTENT_NAMES:
            return False
        # A long cookie notice may outweigh a short page. Content about cookies is inside a section.
        is_notice = (
            node.names & _OVERLAY_NAMES
            and node.text_length < body.text_length * 0.9
            and not _is_in_section(node)
        )
        return (
            bool(node.prose_length < max_prose or is_notice)
            and not node.has_code
            and node not in protected
        )

    matches = body.find_outermost(is_navigation, _NAVIGATION_NAMES | {"<header>"})
    # A page has one header and one footer. Those that repeat belong to its items.
    edge_counts = Counter(
        node.tag_and_class
        for node in matches
        if node.names & _HEADER_FOOTER_NAMES and node.text_length < 200
    )
    matches = [node for node in matches if edge_counts[node.tag_and_class] < 3]
    # A site map may consist of navigation only.
    if sum(node.text_length for node in matches) < body.text_length:
        drop_nodes(matches)


def _is_droppable(node: NodeMetrics) -> bool:
    """Return False for code, and for table cells: a column may be named "share" or "author"."""
    return not (node.has_code or node.tag in ("tr", "td", "th"))


def _drop_by_name(root: NodeMetrics, words: frozenset[str], max_share: float) -> None:
    """Drop the nodes named by `words`, unless those of one name reach `max_share` of the text."""

    def get_share(node: NodeMetrics) -> float:
        return max(node.weight / root.weight, node.teaser_length / root.text_length)

    matches = root.find_outermost(
        lambda node: _is_droppable(node) and get_share(node) < max_share, words
    )
    totals = dict.fromkeys(words, 0.0)
    for node in matches:
        for word in words & node.names:
            totals[word] += get_share(node)
    drop_nodes(
        [node for node in matches if any(totals[word] < max_share for word in words & node.names)]
    )


def _drop_if_minor(
    root: NodeMetrics, predicate: Callable[[NodeMetrics], bool], max_share: float
) -> None:
    """Drop the nodes that match `predicate`, unless together they reach `max_share` of the text."""
    matches = root.find_outermost(lambda node: predicate(node) and not node.has_code)
    if sum(node.text_length for node in matches) < root.text_length * max_share:
        drop_nodes(matches)


def _drop_comments(root: NodeMetrics, title: NodeMetrics) -> None:
    protected = set(title.iter_ancestors())
    comments = root.find_outermost(
        lambda node: node not in protected and node.tag not in ("td", "span"), _COMMENT_NAMES
    )
    if root.prose_length - sum(node.prose_length for node in comments) > 300:
        drop_nodes(comments)


def _drop_prompts(root: NodeMetrics, title: NodeMetrics) -> None:
    """Drop small forms, except those with a price, and pop-ups, however long their text."""
    title_ancestors = set(title.iter_ancestors())

    def is_prompt(node: NodeMetrics) -> bool:
        if node in title_ancestors or node.has_code:
            return False
        if node.tag != "form":
            return title.tag == "h1"
        is_small = (
            node.text_length < min(_MAX_FORM_LENGTH, root.text_length * 0.2)
            and not node.headline_count
        )
        return is_small and not _PRICE.search(node.element.text)

    prompts = root.find_outermost(is_prompt, _PROMPT_NAMES)
    if sum(node.text_length for node in prompts) < root.text_length * 0.6:
        drop_nodes(prompts)


def _is_link_list(node: NodeMetrics) -> bool:
    is_in_item = node.parent is not None and node.parent.tag in ("td", "th", "li", "dd")
    is_block = node.tag in ("ul", "div", "p", "section")
    return is_block and not is_in_item and node.link_length > node.text_length * 0.6


def _find_core(node: NodeMetrics) -> NodeMetrics:
    """Return the innermost wrapper that contains nearly all of the text, links included."""
    min_weight = node.weight * 0.8
    min_length = node.text_length * 0.75
    while dominant_children := [
        child
        for child in node.children
        if child.weight > min_weight and child.text_length > min_length
    ]:
        if dominant_children[0].tag not in _WRAPPER_TAGS:
            break
        node = dominant_children[0]
    return node


def _is_listing(node: NodeMetrics) -> bool:
    """Return True if `node` has several similar items, with longer links than a menu has."""
    items = [child for child in node.children if child.link_length >= _MIN_ITEM_LINK_LENGTH]
    tag_counts = Counter(item.tag for item in items)
    is_repeated = max(tag_counts.values(), default=0) >= 5
    return is_repeated and sum(item.text_length for item in items) > node.text_length * 0.7


def _extend_with_details(
    root: NodeMetrics, core: NodeMetrics, title: NodeMetrics, *, include_listings: bool
) -> NodeMetrics:
    """Return `core`, extended by code, tables and the details below `title`, such as a price."""
    core_ancestors = set(core.iter_ancestors())
    start = title.order if title.text_length and root in title.iter_ancestors() else core.order

    def is_detail(node: NodeMetrics) -> bool:
        return node not in core_ancestors and (
            start <= node.order <= core.order
            or node.tag in ("pre", "table")
            or (include_listings and _is_listing(node))
        )

    if core is root:
        return root
    details = set(root.find_outermost(is_detail))
    detail_ancestors: set[NodeMetrics] = set()
    for detail in details:
        detail_ancestors.update(
            takewhile(lambda node: node not in detail_ancestors, detail.iter_ancestors())
        )
    container = find_common_ancestor(core, list(details))
    if container is not core:
        drop_nodes(
            [
                node
                for node in container.find_outermost(lambda node: node not in detail_ancestors)
                if node not in details
            ]
        )
    return container


def _extract_thread(root: NodeMetrics, title: NodeMetrics, posts: list[Post]) -> NodeMetrics:
    _drop_by_name(root, _POST_METADATA_NAMES, max_share=0.3)
    posts = [post for post in posts if post.message.is_attached_to(root)]
    if not posts:
        return _extend_with_details(root, _find_core(root), title, include_listings=False)
    prune_thread(root, posts)
    # Without a heading, the start of a differently marked-up opening post is unknown.
    if title.tag not in HEADING_TAGS:
        return root
    core = find_common_ancestor(posts[0].container, [post.container for post in posts])
    return _extend_with_details(root, core, title, include_listings=False)


def _select_content(
    root: NodeMetrics, heading: Element | None, genre: Genre, may_be_thread: bool
) -> NodeMetrics:
    mains = (find_node(root, main) for main in root.element.select("main, [role=main]")[:10])
    main = max(filter(None, mains), key=lambda node: node.weight, default=root)
    title = (heading and find_node(root, heading)) or root
    posts = find_posts(root) if genre == "thread" or (may_be_thread and genre != "story") else []
    _drop_navigation(root, [main, *(node for post in posts for node in post.attribution)])
    if main.weight > root.weight * 0.3:
        root = main
    _drop_by_name(root, _BOILERPLATE_NAMES, max_share=0.35)
    _drop_prompts(root, title)
    if posts or genre == "thread":
        return _extract_thread(root, title, posts)
    # Outside articles, comments are the content.
    if genre in ("story", "article") or (genre == "unknown" and find_article_element(root, title)):
        _drop_comments(root, title)
    root = narrow_to_article_element(root, title, genre)
    article = None if genre == "shop" else find_article(root, title, genre)
    if article and article.is_standalone:
        _drop_by_name(article.node, _ARTICLE_METADATA_NAMES, max_share=0.5)
        if genre == "unknown":  # it may be a product or a listing with a long description
            return _extend_with_details(
                root, article.node, title, include_listings=not find_article_element(root, title)
            )
        _drop_if_minor(article.node, lambda node: node.is_teaser_list, max_share=0.3)
        _drop_if_minor(article.node, _is_link_list, max_share=0.3)
        return article.node
    return _extend_with_details(
        root, article.node if article else _find_core(root), title, include_listings=True
    )


def _count_characters(element: Element) -> int:
    text = element.text
    return len(text) - sum(map(text.count, " \t\n"))


def extract_main_content(
    body: Element, heading: Element | None, genre: Genre, *, may_be_thread: bool
) -> Element:
    """Prune `body`, and return the element that holds the remaining content.

    With `may_be_thread`, a page that declares no thread is read as one if it has dated posts.
    """
    # Fast path: if one <main> has most of the text, nothing outside it needs measuring.
    mains = body.select("main, [role=main]")
    is_complete = len(mains) == 1 and (not heading or mains[0] in heading.ancestors)
    if is_complete and _count_characters(mains[0]) > _count_characters(body) * 0.6:
        body = mains[0]
    with measure_tree(body) as root:
        content = _select_content(root, heading, genre, may_be_thread)
        # These run last, so that the first copy of a link or section is one that was retained.
        drop_duplicates(content)
        drop_controls(content)
        return content.element
