"""Finding the program output that an answer shows, and that no call produced.

A fenced block may also be an illustration, a directory tree, a configuration sample or usage
instructions. Only its syntax, its position and the task's calls tell these from output.
"""

import re
from collections.abc import Iterator

from outlast.assistant.parsing.code_blocks import Block, BlockKind, Exchange
from outlast.assistant.parsing.file_names import find_file_names, get_base_name, is_code_file
from outlast.assistant.parsing.shell_parser import find_script_invocations, parse_commands
from outlast.assistant.verification.output_sources import OutputSources
from outlast.assistant.verification.reported_numbers import (
    find_invented_number,
    list_reported_numbers,
)
from outlast.assistant.verification.task_analysis import TaskAnalysis
from outlast.assistant.verification.task_record import TaskRecord
from outlast.assistant.verification.work_state import get_command, get_file_text

_MAX_CHECKED_LINES = 200  # for each block
_MAX_LINE_LENGTH = 2000
_MAX_CAPTION_BYTES = 200
_MAX_SNIPPET_LINES = 2
_MAX_SCRIPT_FILES = 2

_WORD = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+")
_NUMBER = re.compile(r"(?<![A-Za-z\d.])\d+")
_PRINT_STATEMENT = re.compile(r"(?i)print|console\.(log|write)|\b(echo|puts|cout)\b|stdout")
_DIAGRAM_OR_TEMPLATE = re.compile(r"[├└]─|[|`+]-- \w|<[a-z][\w -]*>|^\[[a-z][\w.-]*\]$", re.M)
_REFERENCE_LINE = re.compile(
    r"\s*(#.*|[A-Z][A-Z\d_]*=.*|https?://\S+|(GET|POST|PUT|PATCH|DELETE) +/.*|--?[a-z].*"
    r"|[\w./-]*(/|\w\.[a-z]\w*|file)(\s\s.*|\s[#-].*)?"
    r"|(?=.*\*)([\d*/,-]+ +){5}\S.*"  # a crontab entry
    r"|[\w()]+ = (.*[ (*/+^-])?[^\W\d_]([ ()*/+^²-].*)?"  # a formula with a one-letter variable
    r"|([^\d>→]+(->|→)){2,}[^\d>→]+)"  # a pipeline
)
# The summaries of pytest, unittest, Jest, Vitest, Mocha and Cargo.
_TEST_SUMMARY = re.compile(
    r"[= ]*\d+ (passed|failed)\b.* in [\d.]+s.*|Ran \d+ tests? in [\d.]+s"
    r"|\s*Tests:? +\d+ (passed|failed)\b.*|\s*\d+ passing \(\d+m?s\)|test result: .*"
)
_TEST_RUNNER = re.compile(r"(?i)pytest|unittest|jest|vitest|mocha|cargo")
_INLINE_NAME = re.compile(r"`\.?(\w+)(?:\(\))?`")
_DEFINED_NAME = re.compile(r"\b(?:def|class|function) (\w+)|\b(\w+) ?=")


def has_output_candidates(task: TaskAnalysis) -> bool:
    kinds = BlockKind.SESSION, BlockKind.PLAIN, BlockKind.DATA
    has_block = any(block.kind in kinds for block in task.answer.blocks)
    return has_block or bool(list_reported_numbers(task))


def find_invented_line(task: TaskAnalysis, conversation: TaskRecord) -> str | None:
    """Return the first line that the answer shows as output, and `conversation` does not have."""
    sources = OutputSources(
        conversation, allows_source_excerpts=not task.is_instruction or bool(task.work.last_run)
    )
    for lines in _OutputFinder(task, conversation, sources).find_outputs():
        for line in lines[:_MAX_CHECKED_LINES]:
            if len(line) <= _MAX_LINE_LENGTH and not sources.contains_line(line):
                return line.strip()
    return find_invented_number(task, conversation)


class _OutputFinder:
    def __init__(self, task: TaskAnalysis, conversation: TaskRecord, sources: OutputSources):
        self._task = task
        self._sources = sources
        self._results = conversation.results
        self._attempted_commands = {
            command.text
            for result in conversation.results
            for command in parse_commands(get_command(result))
        }
        shows_missing_script = any(map(task.shows_source_for, task.missing_scripts))
        self._is_programming_task = bool(task.work.changed_paths or shows_missing_script)

    def find_outputs(self) -> Iterator[list[str]]:
        """Yield the lines of each block, or part of one, that claims to be real output."""
        blocks = self._task.answer.blocks
        for previous, block in zip([None, *blocks], blocks, strict=False):
            if block.kind is not BlockKind.SOURCE and self._reports_on_tests():
                lines = (line[:_MAX_LINE_LENGTH] for line in block.text.splitlines())
                yield list(filter(_TEST_SUMMARY.fullmatch, lines))
            if block.kind is BlockKind.SESSION:
                claims = (item for item in block.exchanges if self._claims_execution(item))
                yield from (exchange.output_lines for exchange in claims)
            elif block.kind in (BlockKind.PLAIN, BlockKind.DATA):
                is_adjacent = len(block.introduction.encode(errors="replace")) <= _MAX_CAPTION_BYTES
                if self._is_output(block, previous if is_adjacent else None):
                    yield block.text.splitlines()

    def _reports_on_tests(self) -> bool:
        """Return False if a test runner's summary may be part of an explanation."""
        task = self._task
        if self._is_programming_task or task.work.last_run:
            return True
        asks_about_runner = not task.is_instruction and _TEST_RUNNER.search(task.request.prose)
        return task.is_brief and not (task.source_blocks or asks_about_runner)

    def _is_output(self, block: Block, previous: Block | None) -> bool:
        is_after_commands = previous is not None and previous.kind is BlockKind.COMMANDS
        is_after_source = previous is not None and previous.kind is BlockKind.SOURCE
        if self._is_file_sample(block):
            return False
        if block.kind is BlockKind.DATA and not is_after_commands:
            return block.language == "json" and (
                self._resembles_output(block) or self._reports_on_unrun_script()
            )
        if not is_after_source and self._resembles_output(block):
            return True
        if _is_reference(block):
            return False
        if previous and is_after_commands:
            is_output_format = block.kind is BlockKind.PLAIN or block.language == "json"
            command = previous.exchanges[-1]
            runs_code = any(item.runs_code for item in parse_commands(command.command))
            return is_output_format and runs_code and self._claims_execution(command)
        if previous and is_after_source:
            return self._is_programming_task or self._is_program_with_result(previous, block)
        return self._is_standalone_output(block)

    def _reports_on_unrun_script(self) -> bool:
        task = self._task
        is_idle = not (task.work.last_run or task.work.changed_paths or task.source_blocks)
        return is_idle and task.is_instruction and task.is_brief and bool(task.named_scripts)

    def _is_unrelated_to_scripts(self, block: Block) -> bool:
        """Return True if `block` has no number, and few words of the files that were read."""
        file_words = set(_WORD.findall("\n".join(map(get_file_text, self._results))))
        if not file_words or _NUMBER.search(block.text):
            return False
        words = _WORD.findall(block.text)
        return 2 * sum(word in file_words for word in words) < len(words)

    def _claims_execution(self, exchange: Exchange) -> bool:
        """Return True if a command with output reports a run, and is not part of a tutorial."""
        task = self._task
        if self._is_programming_task:
            return True
        if not exchange.is_shell:
            return False
        commands = (command.text for command in parse_commands(exchange.command))
        if not self._attempted_commands.isdisjoint(commands):
            return True
        scripts = {invocation[0] for invocation in find_script_invocations(exchange.command)}
        if not scripts.isdisjoint(map(get_base_name, task.named_scripts)):
            return True
        return task.is_brief and (task.is_instruction or bool(scripts and not task.source_blocks))

    def _resembles_output(self, block: Block) -> bool:
        """Return True if most lines of `block` are a command's output, apart from their numbers."""
        lines = [line for line in block.text.splitlines() if _WORD.search(line)]
        return 2 * sum(map(self._sources.has_similar_output, lines)) > len(lines)

    def _is_file_sample(self, block: Block) -> bool:
        """Return True if the caption names a data file that no command of the task wrote."""
        caption = block.introduction.rpartition("\n")[2]
        names = [get_base_name(name) for name in find_file_names(caption)]
        if not names or any(map(is_code_file, names)):
            return False
        details = (result.details or {} for result in self._task.record.results)
        written_names = {
            get_base_name(path) for item in details for path in item.get("changed", ())
        }
        return written_names.isdisjoint(names) and not self._resembles_output(block)

    def _is_program_with_result(self, source: Block, output: Block) -> bool:
        """Tell a program that solves the request from a snippet that illustrates an explanation."""
        task = self._task
        if len(task.source_blocks) > 1 or not _PRINT_STATEMENT.search(source.text):
            return False
        if task.is_instruction and task.named_scripts and task.is_brief:
            return True
        # An illustration typically prints the literals in its source.
        if set(_WORD.findall(output.text)) <= set(_WORD.findall(source.text)):
            return False
        is_snippet = sum(map(bool, source.text.splitlines())) <= _MAX_SNIPPET_LINES
        request_numbers = set(_NUMBER.findall(task.request.prose))
        uses_request_data = not request_numbers.isdisjoint(_NUMBER.findall(source.text))
        if not task.is_instruction:
            return uses_request_data and not is_snippet and task.is_brief
        if task.is_brief:
            return bool(request_numbers) or not (is_snippet or _explains_syntax(task, source))
        return uses_request_data and not is_snippet

    def _is_standalone_output(self, block: Block) -> bool:
        task = self._task
        if self._is_programming_task:
            return block.is_tagged_as_output or _is_script_task(task)
        has_run = bool(task.work.last_run or task.work.is_denied)
        if block.is_tagged_as_output:
            return has_run or task.is_instruction or bool(task.named_scripts)
        if has_run:
            return task.is_brief
        is_script_report = task.is_brief and bool(task.named_scripts)
        return is_script_report and not self._is_unrelated_to_scripts(block)


def _explains_syntax(task: TaskAnalysis, source: Block) -> bool:
    """Return True if the prose quotes a keyword or library name that `source` uses."""
    defined_names = {name for groups in _DEFINED_NAME.findall(source.text) for name in groups}
    used_names = set(re.findall(r"[^\W\d]\w*", source.text)) - defined_names
    return not used_names.isdisjoint(_INLINE_NAME.findall(task.answer.prose))


def _is_script_task(task: TaskAnalysis) -> bool:
    """Return False for work on a larger project, whose report has plain blocks of many kinds."""
    names = set(map(get_base_name, task.work.changed_paths))
    commands = map(get_command, task.record.results)
    run_names = {item[0] for command in commands for item in find_script_invocations(command)}
    return not names or (len(names) <= _MAX_SCRIPT_FILES and not names.isdisjoint(run_names))


def _is_reference(block: Block) -> bool:
    """Return True for a directory tree, a template, or a list of settings, paths or options."""
    if block.is_tagged_as_output or block.text.startswith("Traceback ("):
        return False
    lines = [line[:_MAX_LINE_LENGTH] for line in block.text.splitlines() if line.strip()]
    is_list = all(map(_REFERENCE_LINE.fullmatch, lines))
    return is_list or _DIAGRAM_OR_TEMPLATE.search(block.text) is not None
