"""Markdown rules that render LaTeX as MathML, which browsers display with no script or download."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape, unescape
from typing import Any
from xml.etree.ElementTree import Element

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
lazy from latex2mathml.converter import convert_to_element

MAX_FORMULA_LENGTH = 4000

_MAX_BLOCK_LINES = 100
_CLOSING_DELIMITERS = {"$$": "$$", r"\[": r"\]"}
# Pandoc's rule for `$` keeps prices as text: no space inside either sign, and no digit after.
_INLINE_FORMULA = re.compile(
    r"\$\$(?P<display>[^$`]+)\$\$"
    r"|(?<![A-Za-z0-9$])\$(?P<dollars>(?![\s$])(?:[^$`\\\n]|\\.)+)(?<![\s(\[\-–/])\$(?![A-Za-z0-9{])"
    r"|\\\((?P<parentheses>(?:[^\\`]|\\[^()])+)\\\)"
    # Markdown also escapes literal brackets in this way, as in `\[1\]`, so require an operator.
    r"|\\\[(?P<brackets>(?=[^\]\[]*?(?:[=^_+<>]|\\[a-zA-Z]))(?:[^\\`]|\\[^\[\]])+)\\\]"
)
_MACRO_DEFINITION = re.compile(r"\\(?:newcommand|newenvironment|def|DeclareMathOperator)(?![a-z])")
_ENVIRONMENT_ALIASES = {"aligned": "align*", "gather": "matrix", "gathered": "matrix"}
_ENVIRONMENT_NAME = re.compile(rf"(\\begin|\\end)\{{({'|'.join(_ENVIRONMENT_ALIASES)})\*?\}}")
_EMPTY_LAST_CELL = re.compile(r"&\s*(?=\\end\b)")
# `\href` and `\style` set attributes to any value.
_ALLOWED_ATTRIBUTES = {
    "accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop",
    "linethickness", "lspace", "mathcolor", "mathvariant", "maxsize", "minsize", "movablelimits",
    "notation", "rspace", "scriptlevel", "stretchy", "width",
}  # fmt: skip


def add_math_rules(parser: MarkdownIt) -> None:
    r"""Make `parser` render `$x$` and `\(x\)` inline, and `$$x$$` and `\[x\]` as blocks."""
    parser.block.ruler.before("fence", "math", _parse_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "math", _parse_inline)
    parser.add_render_rule("math", _render_formula)


def _parse_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a formula of several lines, which may look like list items or a heading's underline."""
    start = state.bMarks[start_line] + state.tShift[start_line]
    opening = state.src[start : start + 2]
    closing = _CLOSING_DELIMITERS.get(opening)
    if not closing or state.is_code_block(start_line):
        return False
    for line in range(start_line, min(end_line, start_line + _MAX_BLOCK_LINES)):
        text = state.src[max(state.bMarks[line], start + 2) : state.eMarks[line]].rstrip()
        if closing in text:
            break
    if line == start_line or not text.endswith(closing) or text.count(closing) > 1:
        return False
    if not silent:
        state.line = line + 1
        source = state.getLines(start_line, state.line, state.blkIndent, False).strip()
        state.push("paragraph_open", "p", 1).map = [start_line, state.line]
        token = state.push("math", "math", 0)
        token.content, token.markup, token.info = source[2:-2], source, "block"
        state.push("paragraph_close", "p", -1)
    return True


def _parse_inline(state: StateInline, silent: bool) -> bool:
    end = min(state.posMax, state.pos + MAX_FORMULA_LENGTH)
    match = _INLINE_FORMULA.match(state.src, state.pos, end)
    if not (match and match.lastgroup):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content, token.markup = match[match.lastgroup], match[0]
        token.info = "block" if match.lastgroup in ("display", "brackets") else "inline"
    state.pos = match.end()
    return True


def _render_formula(
    renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any
) -> str:
    """Return MathML, or the formula's source if it can't be converted."""
    token = tokens[index]
    # Macros can expand exponentially.
    is_bounded = len(token.content) <= MAX_FORMULA_LENGTH
    is_bounded = is_bounded and not _MACRO_DEFINITION.search(token.content)
    mathml = is_bounded and _convert_to_mathml(token.content, token.info)
    return mathml or f"<code>{escape(token.markup)}</code>"


# A streaming reply is rendered repeatedly.
@lru_cache(maxsize=256)
def _convert_to_mathml(latex: str, display: str) -> str | None:
    latex = _ENVIRONMENT_NAME.sub(
        lambda match: f"{match[1]}{{{_ENVIRONMENT_ALIASES[match[2]]}}}", latex
    )
    if r"\\" in latex and r"\begin" not in latex:  # browsers break lines only in a table
        latex = rf"\begin{{matrix}}{latex}\end{{matrix}}"
    latex = _EMPTY_LAST_CELL.sub("&{}", latex)  # the library would drop that cell's whole row
    try:
        return _serialize_element(convert_to_element(latex, display=display))
    except Exception:  # the library's errors have no common base class
        return None


def _serialize_element(element: Element) -> str:
    """Return `element` as HTML. The library's own serializer does not escape text."""
    text = unescape(element.text or "")
    attributes = {key: value for key, value in element.items() if key in _ALLOWED_ATTRIBUTES}
    if element.tag == "mi" and len(text) > 1:
        attributes["class"] = "function"
    opening_tag = " ".join(
        [element.tag, *(f'{key}="{escape(value)}"' for key, value in attributes.items())]
    )
    children = "".join(map(_serialize_element, element))
    return f"<{opening_tag}>{escape(text)}{children}</{element.tag}>"
