"""Deciding from a task's calls whether a request's examples were run, and gave their results."""

import re
import shlex
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from outlast.assistant.parsing.example_parser import Example
from outlast.assistant.parsing.file_names import get_base_name
from outlast.assistant.parsing.shell_parser import find_script_invocations, parse_commands
from outlast.assistant.verification.work_state import (
    get_changed_code_paths,
    get_command,
    get_command_output,
    get_file_text,
)
from outlast.core.messages import CallResult

_TEST_RUNNER = re.compile(r"\b(pytest|unittest|doctest|jest|vitest|mocha|test)\b")
_ASSERTION = re.compile(r"\b(assert|expect)", re.IGNORECASE)
_PRINT_CALL = re.compile(r"\b(print|console\.log)\(")


class ExampleStatus(Enum):
    PASSED = auto()
    MISMATCHED = auto()
    NOT_RUN = auto()


class ExampleResult(NamedTuple):
    example: Example
    status: ExampleStatus
    command: str
    """A command that runs the example, or "" if its language has no such one-liner."""
    may_describe_bug: bool
    """True if the program existed before the task, so that `expected` may be its old result."""


class _Run(NamedTuple):
    command: str
    """The command line and its standard input."""
    output: str
    is_successful: bool
    invocations: list[tuple[str, ...]]
    source: str
    """The known content of the files that it ran."""


class _Task(NamedTuple):
    sources: dict[str, str]
    """By path, what is known of each file's content."""
    changed_paths: set[str]
    created_paths: set[str]
    baseline_runs: list[_Run]
    """The runs before the first change."""
    current_runs: list[_Run]
    """The runs since the last change to the program."""


def evaluate_examples(
    examples: Sequence[Example], results: Sequence[CallResult]
) -> list[ExampleResult]:
    """Return the result of each example that concerns the code that `results` changed."""
    if not examples:
        return []
    task = _replay_results(results)
    evaluations = (_evaluate_example(example, task) for example in examples)
    return [evaluation for evaluation in evaluations if evaluation and task.changed_paths]


def _replay_results(results: Sequence[CallResult]) -> _Task:
    task = _Task({}, set(), set(), [], [])
    for result in results:
        details = result.details or {}
        command = get_command(result)
        paths = get_changed_code_paths(result)
        if text := get_file_text(result):
            path = str(details.get("path") or result.call.arguments.get("path")).removeprefix("./")
            if details.get("diff", "").startswith("--- /dev/null"):
                task.created_paths.add(path)
            task.sources[path] = _update_source(task.sources.get(path, ""), text, result)
        for path in paths:
            if command:  # it may contain the file, as a here-document
                task.sources[path] = f"{task.sources.get(path, '')}\n{command}"
            # A new test or driver script does not invalidate the earlier runs.
            if path in task.changed_paths or path not in task.created_paths:
                task.current_runs.clear()
        task.changed_paths.update(paths)
        if "exit_code" in details and any(item.runs_code for item in parse_commands(command)):
            runs = task.current_runs if task.changed_paths else task.baseline_runs
            runs.append(_build_run(result, task.sources))
    return task


def _update_source(source: str, text: str, result: CallResult) -> str:
    if result.call.name == "write_file":
        return text
    old_text = str(result.call.arguments.get("old", ""))
    is_known_edit = old_text and old_text in source
    return source.replace(old_text, text) if is_known_edit else f"{source}\n{text}"


def _build_run(result: CallResult, sources: dict[str, str]) -> _Run:
    command = get_command(result)
    invocations = find_script_invocations(command)
    names = {word for invocation in invocations for word in map(get_base_name, invocation)}
    is_test_run = not names and _TEST_RUNNER.search(command)
    source = "\n".join(
        text
        for path, text in sources.items()
        if get_base_name(path) in names or (is_test_run and re.search("test|spec", path))
    )
    return _Run(
        f"{command}\n{result.call.arguments.get('input', '')}",
        get_command_output(result),
        (result.details or {})["exit_code"] == 0,
        invocations,
        source,
    )


def _evaluate_example(example: Example, task: _Task) -> ExampleResult | None:
    path = _find_program(example, task)
    if path is None:
        return None
    may_describe_bug = path not in task.created_paths
    values = [example.expected]
    if may_describe_bug:
        # A value that the program gave before any change describes the bug.
        old_outputs = [run.output for run in task.baseline_runs if _is_direct_run(example, run)]
        values = [
            value
            for value in (example.expected, *example.other_values)
            if not any(_contains_value(output, value) for output in old_outputs)
        ]
        if not values:
            return None
        example = Example(example.source, values[0], example.function, example.is_explicit)
    runs = task.current_runs
    if any(_confirms_value(example, run, value) for run in runs for value in values):
        status = ExampleStatus.PASSED
    elif not example.is_explicit and any(_has_other_meaning(example, run) for run in runs):
        return None
    elif any(_is_direct_run(example, run) for run in runs):
        status = ExampleStatus.MISMATCHED
    else:
        status = ExampleStatus.NOT_RUN
    return ExampleResult(example, status, _build_command(example, path), may_describe_bug)


def _find_program(example: Example, task: _Task) -> str | None:
    """Return the path of the example's script or function, or None if the task has neither."""
    if not example.function:
        name = find_script_invocations(example.source)[0][0]
        return next((path for path in task.changed_paths if get_base_name(path) == name), name)
    name = example.function
    definition = re.compile(rf"\b(def|function|func|fn|const|let) {name}\b|\b{name} = lambda")
    paths = (path for path, text in task.sources.items() if definition.search(text))
    return next((path for path in paths if path in task.changed_paths), None)


def _build_command(example: Example, path: str) -> str:
    if not example.function:
        return example.source
    module = path.removesuffix(".py").replace("/", ".")
    if not (path.endswith(".py") and all(map(str.isidentifier, module.split(".")))):
        return ""
    program = f"from {module} import {example.function}; print({example.source})"
    if "'" in program and not re.search(r'["$`\\!]', program):
        return f'python -c "{program}"'
    return f"python -c {shlex.quote(program)}"


def _is_direct_run(example: Example, run: _Run) -> bool:
    """Return True if `run` has certainly printed the result of `example`."""
    if not example.function:
        return find_script_invocations(example.source)[0] in run.invocations
    lines = f"{run.command}\n{run.source}".splitlines()
    call = _normalize_text(example.source)
    return any(_PRINT_CALL.search(line) and call in _normalize_text(line) for line in lines)


def _confirms_value(example: Example, run: _Run, value: str) -> bool:
    if not example.function:
        name, *arguments = find_script_invocations(example.source)[0]
        has_script = any(invocation[0] == name for invocation in run.invocations)
        has_arguments = all(_contains_value(run.command, argument) for argument in arguments)
        return has_script and has_arguments and _contains_value(run.output, value)
    arguments_text = example.source.removeprefix(example.function)[1:-1]
    lines = list(_find_lines_with(arguments_text, f"{run.command}\n{run.source}"))
    if lines and _contains_value(run.output, value):
        return True
    # A passing assertion prints nothing. A doctest has its result in the next line.
    is_test_run = _TEST_RUNNER.search(run.command) is not None
    return run.is_successful and any(
        _contains_value(line, value)
        if _ASSERTION.search(line)
        else is_test_run and _contains_value(f"{line}\n{next_line}", value)
        for line, next_line in lines
    )


def _find_lines_with(value: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield each line of `text` that contains `value`, with the line after it."""
    lines = text.splitlines()
    for line, next_line in zip(lines, [*lines[1:], ""], strict=True):
        if _contains_value(line, value):
            yield line, next_line


def _has_other_meaning(example: Example, run: _Run) -> bool:
    """Return True if `run` shows that `expected` is an input, or the number of printed items."""
    if _contains_value(run.command, example.expected) and not _ASSERTION.search(run.command):
        return True
    counts = len(run.output.splitlines()), len(run.output.split())
    return _is_direct_run(example, run) and example.expected in (str(n) for n in counts if n > 1)


def _contains_value(text: str, value: str) -> bool:
    """Return True if `value` is in `text`, and not as part of a longer word or number."""
    pattern = re.escape(_normalize_text(value))
    if value.lower() in ("true", "false"):
        pattern = f"(?i:{pattern})"
    elif re.fullmatch(r"-?\d+(,? -?\d+)+", value):  # a sequence may have any separator
        pattern = "[, ]".join(re.findall(r"-?\d+", value))
    elif re.fullmatch(r"-?\d+(\.\d+)?", value):
        pattern += "0*" if "." in value else r"(\.0+)?"
    bounded_pattern = rf"(?<![A-Za-z0-9_.-]){pattern}(?![A-Za-z0-9_-]|\.\d)"
    return re.search(bounded_pattern, _normalize_text(text)) is not None


def _normalize_text(text: str) -> str:
    """Remove the differences in quoting and spacing between equal literals."""
    text = " ".join(text.replace('\\"', '"').replace("'", '"').split())
    return re.sub(r"(?<=[,:\[({]) | (?=[\])}])", "", text).replace('"', " ").strip()
