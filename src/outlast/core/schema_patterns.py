r"""Matching the regular expressions of a JSON Schema.

The standard specifies JavaScript's syntax, where `\w` is ASCII and a string may be a sequence of
UTF-16 code units. Schemas that Python generates assume Unicode classes and code points. A schema
does not say which it assumes, so a value matches if it matches under either interpretation.
"""

import re
from collections.abc import Callable
from functools import lru_cache

lazy import pydantic_core

Search = Callable[[str], object]

_TOKEN = re.compile(r"\[(?:\\.|[^\]\\])*\]|\\k<\w+>|\\u\{[0-9a-fA-F]+\}|\\.|\(\?<(?=\w)", re.DOTALL)
_CLASS_TOKEN = re.compile(r"\\u\{[0-9a-fA-F]+\}|-?\\[wWdDsS]-?|\\.|\[", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
_WHITESPACE = r"\s\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_PYTHON_TOKENS = {
    "[^]": "(?s:.)",
    "[]": "(?!)",
    "(?<": "(?P<",
    r"\s": f"[{_WHITESPACE}]",
    r"\S": f"[^{_WHITESPACE}]",
}
_RUST_ASCII_CLASSES = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\D": "[^0-9]"}


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Search | None:
    r"""Return a search function, or None if no available engine can compile `pattern`.

    `re` supports lookaround and backreferences. pydantic's Rust engine supports `\p{L}`.
    """
    candidates = [_compile_with_re(pattern), _compile_as_javascript(pattern)]
    if not any(candidates):
        ascii_pattern = _ESCAPE.sub(lambda m: _RUST_ASCII_CLASSES.get(m[0], m[0]), pattern)
        candidates = [_compile_with_pydantic(pattern), _compile_with_pydantic(ascii_pattern)]
    searches = [search for search in candidates if search]
    if not searches:
        return None
    return lambda value: any(search(value) for search in searches)


def _compile_with_re(pattern: str, flags: re.RegexFlag = re.NOFLAG) -> Search | None:
    try:
        return re.compile(pattern, flags).search
    except re.PatternError, ValueError, OverflowError:
        return None


def _compile_with_pydantic(pattern: str) -> Search | None:
    try:
        schema = pydantic_core.core_schema.str_schema(pattern=pattern)
        return pydantic_core.SchemaValidator(schema).isinstance_python
    except pydantic_core.SchemaError:
        return None


def _compile_as_javascript(pattern: str) -> Search | None:
    """Return a search by code point, as with the `u` flag, or by code unit, as without it."""
    translated = _TOKEN.sub(_translate_token, pattern)
    search_code_points = _compile_with_re(translated, re.ASCII)
    search_code_units = _compile_with_re(_split_surrogates(translated), re.ASCII)
    if not (search_code_points and search_code_units):
        return search_code_points
    return lambda value: search_code_points(value) or search_code_units(_split_surrogates(value))


def _translate_token(match: re.Match[str]) -> str:
    """Return the `re` equivalent of a JavaScript character class, escape or group opener."""
    token = match[0]
    if token in _PYTHON_TOKENS:
        return _PYTHON_TOKENS[token]
    if token.startswith("["):
        return f"[{_CLASS_TOKEN.sub(_translate_class_token, token[1:])}"
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    return _translate_code_point(token)


def _translate_class_token(match: re.Match[str]) -> str:
    # In JavaScript, "[" inside a class is a literal, and so is "-" next to an escape such as \w.
    token = match[0]
    if token == "[":
        return r"\["
    if token.strip("-")[1:].lower() in ("w", "d", "s"):
        return token.replace("-", r"\-").replace(r"\s", _WHITESPACE)
    return _translate_code_point(token)


def _translate_code_point(token: str) -> str:
    return rf"\U{token[3:-1]:0>8}" if token.startswith(r"\u{") else token


def _split_surrogates(text: str) -> str:
    """Return `text` with each character above U+FFFF replaced by its UTF-16 surrogate pair."""

    def split_character(match: re.Match[str]) -> str:
        high_bits, low_bits = divmod(ord(match[0]) - 0x10000, 0x400)
        return chr(0xD800 + high_bits) + chr(0xDC00 + low_bits)

    return _ASTRAL_CHARACTER.sub(split_character, text)
