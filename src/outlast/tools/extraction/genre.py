"""Classification of a page by its metadata and its URL."""

import re
from typing import Literal

from outlast.tools.extraction.dom import Document, parse_word_set

# A story is a news item or a blog post. Pages of all kinds call themselves articles.
type Genre = Literal["story", "article", "shop", "thread", "unknown"]

_SCHEMA_TYPE = re.compile(r'"@type"[\s:\[]+"(?:https?:[\\/]+schema\.org[\\/]+)?(\w+)"')
_META_TAGS = "meta:is([property='og:type'], [name='og:type'], [property='article:published_time'])"
_MICRODATA = "[itemtype], [itemprop=articleBody]"
# Schema.org and Open Graph types, and the classes that content management systems put on <body>.
_SIGNALS_BY_GENRE: list[tuple[Genre, frozenset[str]]] = [
    ("thread", parse_word_set("discussionforumposting qapage")),
    ("unknown", parse_word_set("liveblogposting")),  # its entries look like other stories
    ("story", parse_word_set("newsarticle reportagenewsarticle opinionnewsarticle blogposting")),
    ("story", parse_word_set(".single-post")),
    ("shop", parse_word_set("product product.group productgroup collectionpage .single-product")),
    ("unknown", parse_word_set(".archive")),
    ("article", parse_word_set("article techarticle article:published_time articlebody .article")),
]
_DATED_PATH = re.compile(r"/20\d\d[/-]\d\d?[/-].*[a-z]{3}-[a-z]")
_THREAD_URL = re.compile(
    r"forum|showthread|viewtopic|/(?:threads?|topic|discussions?|comments|questions|t)/"
)


def detect_genre(page: Document, url: str) -> Genre:
    """Return the genre that `page` declares to search engines, or else the one `url` suggests."""
    data = "".join(script.text for script in page.select("script[type='application/ld+json']"))
    signals = _SCHEMA_TYPE.findall(data)
    for element in (*page.select(_META_TAGS), *page.select(_MICRODATA)):
        values = map(element.attr, ("itemtype", "content", "property", "itemprop"))
        signals += [value.rpartition("/")[2] for value in values if value]
    if body := page.select_one("body"):
        signals += [f".{name}" for name in (body.attr("class") or "").split()]
    declared = set(map(str.lower, signals))
    default: Genre = "article" if _DATED_PATH.search(url[:500]) else "unknown"
    return next((genre for genre, names in _SIGNALS_BY_GENRE if names & declared), default)


def is_thread_url(url: str) -> bool:
    """Return True if `url` follows a convention of forum software and has a numeric id."""
    return bool(_THREAD_URL.search(url) and re.search(r"[/=.-]\d\d", url))
