"""BM25 scoring for any language. Terms are counted as substrings, so text is not tokenized."""

import math
import re
import unicodedata
from itertools import pairwise

_MAX_TERMS = 100
_SATURATION = 1.2
_LENGTH_WEIGHT = 0.6

_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")
_NUMERIC_SUBSCRIPT = re.compile(r"_(?<=[A-Za-z]_)(?:\{(\d+)\}|(\d+))")  # CO_2 must match CO2
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
# \W would treat the vowel signs of Indic scripts as punctuation.
_WORD_SEPARATORS = re.compile(
    r"[\s!-/:-@\[-`{-\xbf\u060c\u061f\u0964\u2000-\u206f\u3000-\u3003\u3008-\u301f\ufffd]+"
)
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, where spaces don't mark each word.
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+"
)
_IDEOGRAPH = re.compile("[\u3400-\u9fff]")


def _normalize_text(text: str) -> str:
    """Return `text` case-folded, without accents, and with one space around every word."""
    text = _NUMERIC_SUBSCRIPT.sub(r"\1\2", text)
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
        text = _UNSPACED_SCRIPTS.sub(r" \g<0> ", text)
    return _WORD_SEPARATORS.sub(" ", f" {text.casefold()} ")


def _extract_terms(question: str) -> list[str]:
    words = _normalize_text(question).split()
    terms = []
    for word in words:
        if _UNSPACED_SCRIPTS.match(word):
            terms += [first + second for first, second in pairwise(word)] or [word]
        else:
            terms.append(f" {word} ")
            # Add the stem, which may occur inside a compound word.
            if len(word) > 3 and word.isalpha():
                stem = word[: max(4, len(word) - 3)]
                terms.append(stem if len(stem) > 4 else f" {stem}")
    terms += [f" {first} {second} " for first, second in pairwise(words)]
    return list(dict.fromkeys(terms))[:_MAX_TERMS]


def _extract_fragments(question: str) -> list[str]:
    text = _normalize_text(question)
    words = [word for word in text.split() if len(word) >= 3 and word.isalpha()]
    prefixes = [f" {word[: min(5, max(3, len(word) - 1))]}" for word in words]
    return list(dict.fromkeys([*_IDEOGRAPH.findall(text), *prefixes]))[:_MAX_TERMS]


def score_passages(
    question: str, passages: list[str], *, match_fragments: bool = False
) -> list[float]:
    """Return a score for each passage: zero if it shares no term with `question`.

    With `match_fragments`, the terms are single ideographs and short prefixes of words.
    """
    texts = [_normalize_text(_LINK_TARGET.sub(" ", passage)) for passage in passages]
    mean_length = sum(map(len, texts)) / max(1, len(texts))
    scores = [0.0] * len(texts)
    for term in (_extract_fragments if match_fragments else _extract_terms)(question):
        counts = {i: count for i, text in enumerate(texts) if (count := text.count(term))}
        inverse_frequency = math.log(1 + (len(texts) - len(counts) + 0.5) / (len(counts) + 0.5))
        for i, count in counts.items():
            length_factor = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(texts[i]) / mean_length
            scores[i] += inverse_frequency * count / (count + _SATURATION * length_factor)
    return scores
