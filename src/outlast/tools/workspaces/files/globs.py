"""Glob compilation, including the syntax extensions that models use. No I/O."""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterable
from unicodedata import normalize

from outlast.core.errors import ToolError

_MAX_ALTERNATIVES = 256
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_ESCAPED_CHARACTER = re.compile(r"\\([][()])")


def compile_glob(glob: str) -> re.Pattern[str]:
    """Compile `glob` as fnmatch reads it, for matching NFC-normalized paths.

    `{a,b}` matches either, and `**/` any directories or none. Square brackets match both as a
    character class and literally, since web frameworks name directories like `[orderId]`.
    """
    glob = _ESCAPED_CHARACTER.sub(r"\1", normalize("NFC", glob)).removeprefix("./") or "*"
    globs = _expand_braces(glob)
    globs = _flatten_expansions(
        _expand_braces(pattern.replace("**/", "{,*/}")) for pattern in globs
    )
    globs = _flatten_expansions(map(_expand_brackets, globs))
    return re.compile("|".join(map(fnmatch.translate, globs)), re.I if os.name == "nt" else 0)


def _expand_braces(glob: str) -> list[str]:
    chunks = enumerate(_BRACES.split(glob))
    return _join_combinations(
        [chunk.split(",") if index % 2 else [chunk] for index, chunk in chunks]
    )


def _expand_brackets(glob: str) -> list[str]:
    segments = re.split("(/)", glob)
    return _join_combinations(
        [list({segment, segment.replace("[", "[[]")}) for segment in segments]
    )


def _join_combinations(choices: list[list[str]]) -> list[str]:
    _check_alternative_count(math.prod(map(len, choices)))
    return list(map("".join, itertools.product(*choices)))


def _flatten_expansions(expansions: Iterable[list[str]]) -> list[str]:
    globs: list[str] = []
    for expansion in expansions:
        globs += expansion
        _check_alternative_count(len(globs))
    return globs


def _check_alternative_count(count: int) -> None:
    if count > _MAX_ALTERNATIVES:
        raise ToolError("`glob` has too many alternatives. Give a simpler one.")
