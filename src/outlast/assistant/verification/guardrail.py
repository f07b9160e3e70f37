"""The guardrail that compares the assistant's answer with what its calls really did."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from outlast.assistant.small_model_guardrails import is_embedded_model
from outlast.core.guardrails import Evidence, Verdict, format_required_tools
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context
from outlast.runtime.scope import RunScope
from outlast.system.threads import run_in_thread
lazy from outlast.assistant.guidance.task_state import has_exhausted_guide
lazy from outlast.assistant.verification import problems, shown_output
lazy from outlast.assistant.verification.example_results import ExampleResult, evaluate_examples
lazy from outlast.assistant.verification.missing_scripts import find_missing_scripts
lazy from outlast.assistant.verification.task_analysis import TaskAnalysis, find_results_naming
lazy from outlast.assistant.verification.task_record import (
    REVISION_CODE,
    TaskRecord,
    load_conversation,
    load_current_task,
)
lazy from outlast.assistant.verification.work_state import get_changed_code_paths

MAX_REVISIONS = 6
"""The limit for a task in which every revision makes progress."""
MAX_REVISIONS_WITHOUT_PROGRESS = 2

type _RecordLoader = Callable[[], Awaitable[TaskRecord]]


async def verify_answer(answer: object, context: Context) -> Verdict:
    """Request a revision if code is missing, untested or failing, or if output is invented."""
    scope = context.scope
    assert isinstance(scope, RunScope)
    record = await load_current_task(scope.log)
    task = await run_in_thread(TaskAnalysis, record, answer if isinstance(answer, str) else "")
    if task.unseen_scripts:
        conversation = await load_conversation(scope.log)
        await run_in_thread(task.exclude_pasted_scripts, conversation.messages)
        task.missing_scripts = await find_missing_scripts(task.unseen_scripts, scope.internal)
    verdict = await build_verdict(task, partial(load_conversation, scope.log))
    # A larger model may rightly answer that it cannot do the work, so only the reason asks it to.
    is_embedded = is_embedded_model(scope.model, context.history)
    return verdict if is_embedded else replace(verdict, required_tools=())


async def build_verdict(task: TaskAnalysis, load_all_tasks: _RecordLoader) -> Verdict:
    examples = await run_in_thread(evaluate_examples, task.request.examples, task.record.results)
    problem = await _find_problem(task, examples, load_all_tasks)
    if not problem:
        return _build_pass_verdict(task, examples)
    reason = f"Not finished yet: {problem.description}\n{problem.instruction}"
    reason += format_required_tools(problem.tools)
    if not (problem.instruction and _can_revise(task, reason)):
        return Verdict("pass", problem.description, verified=False)
    return Verdict("revise", reason, required_tools=problem.tools, code=REVISION_CODE)


async def _find_problem(
    task: TaskAnalysis, examples: Sequence[ExampleResult], load_all_tasks: _RecordLoader
) -> problems.Problem | None:
    """Return the problem to resolve first. Earlier tasks are read only if they can matter."""
    problem = await run_in_thread(problems.find_missing_program, task) or problems.find_run_problem(
        task.work, examples
    )
    unused_script = problems.find_unused_script(task)
    if problem or not (unused_script or shown_output.has_output_candidates(task)):
        return problem
    conversation = await load_all_tasks()
    if line := await run_in_thread(shown_output.find_invented_line, task, conversation):
        return problems.describe_invented_output(task, line)
    if unused_script and not await run_in_thread(
        find_results_naming, unused_script, conversation.results
    ):
        return problems.describe_unused_script(unused_script)
    return None


def _build_pass_verdict(task: TaskAnalysis, examples: Sequence[ExampleResult]) -> Verdict:
    work = task.work
    if examples:
        sources = ", ".join(result.example.source for result in examples)
        return Verdict("pass", truncate_to_line(sources, 200), True, code=Evidence.EXAMPLES)
    if not work.changed_paths:
        return Verdict("pass")
    evidence = Evidence.PAGE if work.is_last_run_in_browser else Evidence.RUN
    return Verdict("pass", work.last_run, True, code=evidence)


def _can_revise(task: TaskAnalysis, reason: str) -> bool:
    revisions = task.record.revisions
    is_exhausted = len(revisions) >= MAX_REVISIONS or has_exhausted_guide(task.record.results)
    if task.work.is_denied or is_exhausted:
        return False
    # If no code changed, a failure may itself be the answer, as for "do the tests pass?"
    if len(revisions) < (MAX_REVISIONS_WITHOUT_PROGRESS if task.work.changed_paths else 1):
        return True
    new_results = task.record.results[revisions[-1].result_count :]
    is_new_problem = reason != revisions[-1].reason
    return bool(new_results) and (is_new_problem or any(map(get_changed_code_paths, new_results)))
