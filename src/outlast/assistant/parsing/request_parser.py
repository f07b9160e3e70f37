"""The structure of a user's request: file names, punctuation and code, in any language."""

import re
from dataclasses import dataclass

from outlast.assistant.parsing.code_blocks import BlockKind, parse_document
from outlast.assistant.parsing.example_parser import Example, parse_examples
from outlast.assistant.parsing.file_names import find_file_names, find_script_names

MAX_REQUEST_LENGTH = 50_000
"""The number of leading characters of a request that are parsed."""

_INLINE_CODE = re.compile(r"`[^`\n]*`|\"[^\"\n]*\"|(?<!\w)'[^'\n]*'(?!\w)|https?://\S+")
# Latin, Spanish, full-width, Arabic and Greek marks, and Japanese and Chinese final particles.
_QUESTION_MARK = re.compile(r"\?(?![A-Za-z0-9])|[¿\uff1f\u061f\u037e]|[か吗嗎](?:。|$)")
_STACK_FRAME = re.compile(r'^[ \t]*(File ".*", line \d+|at .*:\d+:\d+\)?$).*', re.MULTILINE)
_UNFENCED_SOURCE = re.compile(r"^(def \w+\(.*:|import [\w.]+|function \w+\(.*\{)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    prose: str
    """The text outside fenced blocks and stack traces."""
    file_names: list[str]
    script_names: list[str]
    """The `file_names` that are source files."""
    examples: list[Example]
    is_question: bool
    has_pasted_code: bool
    """True if it quotes source code or a stack trace, whose files may be on another machine."""


def parse_request(text: str) -> ParsedRequest:
    document = parse_document(text[:MAX_REQUEST_LENGTH])
    prose = _STACK_FRAME.sub("", document.prose)
    has_source_block = any(block.kind is BlockKind.SOURCE for block in document.blocks)
    has_stack_trace = _STACK_FRAME.search(text[:MAX_REQUEST_LENGTH]) is not None
    return ParsedRequest(
        prose,
        find_file_names(prose),
        find_script_names(prose),
        parse_examples(document),
        is_question=_QUESTION_MARK.search(_INLINE_CODE.sub("", prose)) is not None,
        has_pasted_code=has_source_block or has_stack_trace or bool(_UNFENCED_SOURCE.search(prose)),
    )
