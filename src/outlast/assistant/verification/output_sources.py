"""Matching the lines that an answer shows against the text that calls and the user provided."""

import re
from collections.abc import Iterable

from outlast.assistant.parsing.file_names import is_code_file
from outlast.assistant.parsing.shell_parser import parse_commands
from outlast.assistant.verification.task_record import TaskRecord
from outlast.assistant.verification.work_state import get_command, get_command_output, get_file_text

_MIN_QUOTATION_TOKENS = 4
_MIN_SOURCE_EXCERPT_LENGTH = 8
_TOKEN = re.compile(r"(?<![\w-])-\d+(?:\.\d+)*|\d+(?:\.\d+)*|[^\W\d_]+")
_IGNORED_TEXT = re.compile(
    r"\x1b\[[\d;]*[A-Za-z]"  # a terminal's escape sequence
    r"|(?<![\w/.-])(?:/[\w.-]+)+/"  # the directory of an absolute path
)
_NUMBER = re.compile(r"-?\d[\d.]*")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}\b)")
_ELLIPSIS = re.compile(r"\.{3,}|[…⋮]")
_OMISSION_NOTE = re.compile(
    r"\s*[\[(<]?\s*(\.{3}|[…⋮]).*[^\W\d].*|\s*[\[(<].*(\.{3}|…)\s*[\])>]\s*"
)
_ANNOTATION = re.compile(r"\s(#|//|<-+|←)\s.*|\s\s\(.*\)$")


class OutputSources:
    """Compares words and numbers only, so that spacing, punctuation and wrapping may differ."""

    def __init__(self, record: TaskRecord, allows_source_excerpts: bool) -> None:
        """Without `allows_source_excerpts`, only whole lines of source files match.

        A part of such a line, like a string literal, is what a model invents in place of a run.
        """
        outputs: list[str] = []
        documents = list(record.messages)
        program_outputs: list[str] = []
        sources: list[str] = []
        for result in record.results:
            details = result.details or {}
            arguments = result.call.arguments
            if command := get_command(result):
                output = get_command_output(result)
                runs_code = any(item.runs_code for item in parse_commands(command))
                (program_outputs if runs_code else outputs).append(output)
                status = details.get("exit_line", "") if output else result.text
                documents += command, str(arguments.get("input", "")), status
            elif file_text := get_file_text(result):
                is_source = is_code_file(str(arguments.get("path")))
                (sources if is_source else documents).extend([file_text, details.get("diff", "")])
            else:
                outputs.append(result.text)
        outputs += program_outputs
        self._output_text = "\n".join(map(_join_tokens, outputs))
        self._document_text = "\n".join(map(_join_tokens, documents))
        self._source_text = "\n".join(sources) if allows_source_excerpts else ""
        self._lines = _collect_lines([*outputs, *documents, *sources])
        self._line_shapes = {_NUMBER.sub("0", line) for line in _collect_lines(program_outputs)}

    def contains_line(self, line: str) -> bool:
        """Return True if `line` is an excerpt of a source, or only marks an omission."""
        if _OMISSION_NOTE.fullmatch(line) or self._contains_excerpt(line):
            return True
        if len(line.strip()) >= _MIN_SOURCE_EXCERPT_LENGTH and line.strip() in self._source_text:
            return True
        _, separator, labelled_value = line.partition(": ")
        if separator and _join_tokens(labelled_value) in self._lines:
            return True
        variants = (pattern.sub("", line) for pattern in (_ANNOTATION, _THOUSANDS_SEPARATOR))
        return any(map(self._contains_excerpt, variants))

    def has_similar_output(self, line: str) -> bool:
        """Return True if a program printed a line that differs from `line` only in its numbers."""
        return _NUMBER.sub("0", _join_tokens(line)) in self._line_shapes

    def _contains_excerpt(self, line: str) -> bool:
        parts = _ELLIPSIS.split(line)
        for index, part in enumerate(parts):
            tokens = _join_tokens(part)
            # An ellipsis may cut a word or a number.
            if index and part[:1].isalnum():
                tokens = tokens.lstrip()
            if index < len(parts) - 1 and part[-1:].isalnum():
                tokens = tokens.rstrip()
            if tokens.strip() and not self._contains_tokens(tokens):
                return False
        return True

    def _contains_tokens(self, tokens: str) -> bool:
        # A value that merely occurs in a request or in a data file was not printed.
        is_quotation = len(tokens.split()) >= _MIN_QUOTATION_TOKENS
        return (
            tokens in self._lines
            or tokens in self._output_text
            or (is_quotation and tokens in self._document_text)
        )


def _collect_lines(texts: Iterable[str]) -> set[str]:
    lines = {line for text in texts for line in text.splitlines()}
    return {tokens for tokens in map(_join_tokens, lines) if tokens.strip()}


def _join_tokens(text: str) -> str:
    """Return the words and numbers of `text`, each between spaces."""
    return f" {' '.join(_TOKEN.findall(_IGNORED_TEXT.sub('', text)))} "
