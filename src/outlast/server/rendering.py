"""Renders Markdown and code as HTML. The pages insert no other markup."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.util import ClassNotFound

from outlast.server.math_rendering import add_math_rules

MAX_MARKDOWN_LENGTH = 200_000
MAX_HIGHLIGHT_LENGTH = 60_000

# Each unclosed bracket costs the parser up to a hundred lookaheads.
_MAX_BRACKETS = 10_000
_LONG_LINE = re.compile(r"^.{2000}", re.M)  # some lexers take quadratic time on these
_EXTERNAL_URL = re.compile(r"https?://|mailto:", re.I)
_RELATIVE_URL = re.compile(r"(?![^/?#]*:|//)")
_BARE_LINK = re.compile(r"https?://(?:[^\s<>\"()]|\(\w*\))+(?<![.,;:!?'*\]])")


def render_markdown(text: str, is_document: bool = False) -> str:
    """Render `text` with no raw HTML or images, and only http, https and mailto links.

    Each block has its first line in `data-line`, so a page can resend only a growing text's end.
    If `is_document`, a relative image becomes an `img` with its URL in `data-source` and no `src`.
    """
    parser = _get_parser(is_document)
    exceeds_limits = len(text) > MAX_MARKDOWN_LENGTH or text.count("[") > _MAX_BRACKETS
    tokens = [] if exceeds_limits else parser.parse(text)
    # The parser drops what is nested deeper than its limit.
    if exceeds_limits or any(token.level >= parser.options["maxNesting"] - 1 for token in tokens):
        return f'<p class="plain">{escape(text)}</p>'
    for token in tokens:
        if token.map and not token.level:
            token.attrSet("data-line", token.map[0])
    return str(parser.renderer.render(tokens, parser.options, {}))


def render_code(text: str, language: str) -> str:
    """Return highlighted HTML. `language` is a language name or a file name."""
    exceeds_limits = len(text) > MAX_HIGHLIGHT_LENGTH or _LONG_LINE.search(text)
    return escape(text) if exceeds_limits else _highlight_code(text, language[-100:])


# A streaming reply is rendered repeatedly.
@lru_cache(maxsize=64)
def _highlight_code(text: str, language: str) -> str:
    lexer = _find_lexer(language)
    return highlight(text, lexer, HtmlFormatter(nowrap=True)) if lexer else escape(text)


@lru_cache(maxsize=256)
def _find_lexer(language: str) -> Lexer | None:
    try:
        if "." in language or (language[:1].isupper() and language.endswith("file")):
            return get_lexer_for_filename(language, stripnl=False)
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


@cache
def _get_parser(allows_relative_urls: bool) -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "breaks": True, "tasklists": True})
    add_math_rules(parser)
    parser.validateLink = lambda url: bool(  # type: ignore[method-assign]
        _EXTERNAL_URL.match(url) or (allows_relative_urls and _RELATIVE_URL.match(url))
    )
    rules = {
        "fence": _render_code_block,
        "code_block": _render_code_block,
        "image": _render_image,
        "text": _render_text,
    }
    rules |= {
        "link_open": _render_link,
        "link_close": _render_link,
        "th_open": _render_cell,
        "td_open": _render_cell,
    }
    for name, rule in rules.items():
        parser.add_render_rule(name, rule)
    return parser


def _build_anchor_tag(url: str) -> str:
    if not _EXTERNAL_URL.match(url):  # it would resolve against the app's own address
        return "<a>"
    return f'<a href="{escape(url)}" target="_blank" rel="noopener noreferrer">'


def _render_code_block(
    renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any
) -> str:
    language = (tokens[index].info.split() or [""])[0]
    body = render_code(tokens[index].content, language)
    tokens[index].attrSet("data-language", language)
    return f'<pre{renderer.renderAttrs(tokens[index])}><code class="code">{body}</code></pre>'


def _render_link(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    env["in_link"] = tokens[index].nesting > 0
    return _build_anchor_tag(str(tokens[index].attrs["href"])) if env["in_link"] else "</a>"


def _render_image(
    renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any
) -> str:
    """Render a remote image as a link. Loading it would leak whatever the model put in its URL."""
    label = escape(tokens[index].content or "image")
    url = str(tokens[index].attrs["src"])
    if not _EXTERNAL_URL.match(url):
        return f'<img data-source="{escape(url)}" alt="{label}">'
    return label if env.get("in_link") else f"{_build_anchor_tag(url)}{label}</a>"


def _render_text(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    text = tokens[index].content
    parts = []
    end = 0
    if env.get("in_link"):
        return escape(text)
    for match in _BARE_LINK.finditer(text):
        parts += [
            escape(text[end : match.start()]),
            f"{_build_anchor_tag(match[0])}{escape(match[0])}</a>",
        ]
        end = match.end()
    return "".join([*parts, escape(text[end:])])


def _render_cell(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Render alignment as a class, since the content security policy forbids style attributes."""
    alignment = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[index].tag} class="{alignment}">' if alignment else f"<{tokens[index].tag}>"
