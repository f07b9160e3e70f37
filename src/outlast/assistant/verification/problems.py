"""The reasons for which an answer is not verified, each with the instruction that resolves it."""

from collections.abc import Sequence
from typing import NamedTuple

from outlast.assistant.parsing.file_names import get_base_name, may_be_product_name
from outlast.assistant.verification.example_results import ExampleResult, ExampleStatus
from outlast.assistant.verification.task_analysis import TaskAnalysis, find_results_naming
from outlast.assistant.verification.work_state import WorkState, get_file_text
from outlast.core.text import truncate_to_line

_WRITE_TOOLS = ("write_file",)
_CHANGE_TOOLS = "write_file", "edit_file"
_RUN_TOOLS = ("run_command",)


class Problem(NamedTuple):
    description: str
    instruction: str
    """Empty if the user asked for nothing that a revision could do."""
    tools: tuple[str, ...] = ()
    """The tools of which the embedded model must call one next."""


def find_missing_program(task: TaskAnalysis) -> Problem | None:
    """Report a program that the request asks for, and that no call wrote or changed."""
    results = task.record.results
    is_unchanged = not task.work.changed_paths
    if _asks_user(task) or not task.is_instruction:
        return None
    for name in task.missing_scripts:
        attempts = find_results_naming(name, results)
        if any(result.outcome == "denied" for result in attempts):
            return Problem(f"{name} was not written.", "") if task.source_blocks else None
        # After a failed lookup, an answer that names the file reports that it is missing.
        is_claimed = not attempts and not may_be_product_name(name) and _reports_on(task, name)
        if is_claimed or (is_unchanged and task.shows_source_for(name)):
            return Problem(f"{name} does not exist.", _format_write_instruction(name), _WRITE_TOOLS)
    if not is_unchanged:
        return None
    for name in task.request.script_names:
        if _shows_new_version(task, name):
            instruction = "If the user asked for a change, make it in the file, then run it."
            return Problem(f"{name} was not changed.", instruction, _CHANGE_TOOLS)
    return None


def _format_write_instruction(name: str) -> str:
    return f"Write {name} with write_file and run it, unless the user said not to."


def _reports_on(task: TaskAnalysis, name: str) -> bool:
    return task.is_brief and get_base_name(name) in task.answer.prose


def _asks_user(task: TaskAnalysis) -> bool:
    return not task.answer.blocks and task.answer.prose.rstrip().endswith(("?", "\uff1f", "\u061f"))


def _shows_new_version(task: TaskAnalysis, name: str) -> bool:
    """Return True if the answer repeats at least half of the file `name`, with other lines."""
    reads = find_results_naming(name, task.record.results)
    file_lines = _collect_statements("\n".join(map(get_file_text, reads)))
    for block in task.source_blocks:
        block_lines = _collect_statements(block.text)
        if block_lines - file_lines and 2 * len(block_lines & file_lines) >= len(file_lines) > 0:
            return True
    return False


def _collect_statements(source: str) -> set[str]:
    lines = (line.partition("#")[0].partition(" // ")[0] for line in source.splitlines())
    return {"".join(line.split()) for line in lines} - {"", "..."}


def find_run_problem(work: WorkState, examples: Sequence[ExampleResult]) -> Problem | None:
    """Report changed code that has not run, has failed, or does not give an example's result."""
    unrun_examples = [item for item in examples if item.status is ExampleStatus.NOT_RUN]
    if work.untested_path and not unrun_examples:
        return Problem(
            f"{work.untested_path} changed, and nothing has run since.",
            "Run it (no `|| true`), and report what it really printed.",
            _RUN_TOOLS,
        )
    if work.has_failed and not work.untested_path:
        location = " in the browser" if work.is_last_run_in_browser else ""
        return Problem(
            f"the last run failed: {work.last_run}{location}",
            "Fix the cause and run it again. If you can't, say plainly that it failed.",
            _CHANGE_TOOLS if work.changed_paths else (),
        )
    for item in examples:
        if item.status is ExampleStatus.MISMATCHED:
            return _describe_mismatch(item)
    if unrun_examples:
        commands = (item.command or f"print {item.example.source}" for item in unrun_examples)
        return Problem(
            f"the request's example has not been run: {unrun_examples[0].example.source}",
            "Run:\n" + "\n".join(commands),
            _RUN_TOOLS,
        )
    if work.changed_paths and not (work.has_effect or examples):
        return Problem(  # as when a function is defined and never called
            f"the last run printed nothing and wrote nothing: {work.last_run}",
            "Make a script call the code and print its result, and run that.",
            _WRITE_TOOLS,
        )
    return None


def _describe_mismatch(result: ExampleResult) -> Problem:
    expected = truncate_to_line(result.example.expected, 200)
    description = f"`{result.example.source}` did not give `{expected}`, as in the request."
    instruction = "Fix the code, then run the example again."
    if result.may_describe_bug:
        return Problem(description, f"Unless that value is the reported bug: {instruction}")
    return Problem(description, instruction, _CHANGE_TOOLS)


def describe_invented_output(task: TaskAnalysis, line: str) -> Problem:
    description = f"the answer shows output that no call produced: {truncate_to_line(line, 80)}"
    if task.work.last_run:
        return Problem(description, "Answer again, and copy only what was really printed.")
    scripts = task.named_scripts or list(filter(task.shows_source_for, task.missing_scripts))
    if not (task.is_instruction or scripts):
        return Problem(description, "")
    missing_scripts = [name for name in scripts if name in task.missing_scripts]
    if missing_scripts or (task.source_blocks and not scripts):
        name = next(iter(missing_scripts), "the program")
        return Problem(description, _format_write_instruction(name), _WRITE_TOOLS)
    return Problem(description, "Run it, and report what it really printed.", _RUN_TOOLS)


def find_unused_script(task: TaskAnalysis) -> str | None:
    """Return a script that the request and the answer are about, though the task made no call."""
    if task.record.results or not task.is_instruction or _asks_user(task):
        return None
    names = (name for name in task.unseen_scripts if name not in task.missing_scripts)
    return next((n for n in names if task.shows_source_for(n) or _reports_on(task, n)), None)


def describe_unused_script(name: str) -> Problem:
    instruction = f"Read {name}, do what the user asked, and report the real result."
    return Problem(f"no call has read, changed or run {name}.", instruction, ("read_file",))
