"""The eval runner. Each case is an ordinary run, with a stable id that later evals reuse."""

import asyncio
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from outlast.core import events as e
from outlast.core.agent import AgentSpec, ModelChoice
from outlast.core.builtin_tools import Handoff, SubAgent
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.formatting import format_pending_call
from outlast.core.memory import EVAL_OWNER
from outlast.core.messages import NO_USAGE, ToolCall, Usage
from outlast.core.metadata import Metadata
from outlast.core.model import LanguageModel
from outlast.core.text import sanitize_for_terminal, truncate_to_line
from outlast.core.toolset import Toolset
from outlast.core.workflow import WorkflowSpec
from outlast.journal import Location
from outlast.models import choose_model
from outlast.runtime.model_selection import to_model_list
from outlast.runtime.runtime import AsyncRuntime
from outlast.runtime.validation import validate_metadata
from outlast.system.event_loop import block_on
from outlast.testing.evals.case_loader import Cases, read_cases
from outlast.testing.evals.cases import Case
from outlast.testing.evals.fingerprint import compute_fingerprint


@dataclass(frozen=True, slots=True)
class CaseResult:
    case: str
    model: str
    run_id: str
    status: e.Status
    passed: bool
    faults: list[str]
    answer: str
    seconds: float
    usage: Usage
    reused: bool
    """Whether an earlier eval had already finished the run."""

    def __str__(self) -> str:
        lines = [f"{'Passed' if self.passed else 'Failed'}: {self.case}, on {self.model}"]
        lines += self.faults
        if self.answer:
            lines.append(f"Answer: {truncate_to_line(self.answer, 200)}")
        lines.append(f"outlast show {shlex.quote(self.run_id)}")
        return sanitize_for_terminal("\n  ".join(lines))


@dataclass(frozen=True, slots=True)
class Score:
    model: str
    passed: int
    total: int
    pass_rate: float
    median_seconds: float
    seconds: float
    usage: Usage


@dataclass(frozen=True, slots=True, repr=False)
class EvalReport:
    ok: bool
    """Whether every model reached the threshold."""
    scores: list[Score]
    results: list[CaseResult]

    @property
    def failures(self) -> list[CaseResult]:
        return [result for result in self.results if not result.passed]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        scores = (f"{score.model}: {score.passed} of {score.total} passed" for score in self.scores)
        return "\n".join([*map(str, self.failures), *scores])


def evaluate(
    agent: AgentSpec,
    cases: Cases,
    *,
    models: Sequence[ModelChoice] = (),
    concurrency: int = 4,
    threshold: float = 1.0,
    fresh: bool = False,
    deps: Any = None,
    metadata: Metadata | None = None,
    journal: Location | None = None,
    on_result: Callable[[CaseResult], object] = lambda result: None,
) -> EvalReport:
    """Run each case on each model. A repeated call reuses or resumes the earlier runs.

    Args:
        cases: The path of a JSON Lines file, or dicts with the same fields.
        models: The models to compare. The default is the agent's model.
        threshold: The fraction of cases, from 0 to 1, that each model must pass.
        fresh: Delete the runs that would be reused, and run their cases again.
        metadata: The metadata of each run, from which the agent's `deps_factory` builds `deps`.
        on_result: Called on the event loop when a case finishes.
    """
    if not isinstance(agent, AgentSpec):
        raise UsageError(f"agent must be an Agent, got {agent!r}. Call evaluate(agent, cases).")
    if isinstance(agent, WorkflowSpec):
        raise UsageError(
            f"'{agent.name}' is a workflow, which has no model to evaluate. Evaluate the agents "
            "that it runs, and test the workflow with `replay` or `crash_test`."
        )
    if concurrency < 1:
        raise UsageError(f"concurrency must be 1 or more, got {concurrency}.")
    if not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be from 0 to 1, such as 0.9; got {threshold:g}.")
    choices = [models] if isinstance(models, str | LanguageModel) else models
    chains = [to_model_list(choice) for choice in choices] or [to_model_list(agent.model)]
    parsed_cases = read_cases(cases)
    if not chains[0]:
        chains = [[block_on(choose_model())[0]]]
    tasks = _build_tasks(agent, deps, validate_metadata(metadata), parsed_cases, chains)
    results: dict[str, CaseResult] = {}

    async def run_all() -> None:
        # Never on a cluster: its workers may have another version of the agent.
        async with AsyncRuntime(journal, temporal="", host=EVAL_OWNER) as runtime:
            for task in tasks if fresh else ():
                with suppress(UnknownRunError):
                    await runtime.delete(task.id)
            pending_tasks = iter(tasks)

            async def run_worker() -> None:
                for task in pending_tasks:
                    results[task.id] = await _run_case(runtime, agent, deps, task)
                    on_result(results[task.id])

            worker_count = 1 if _has_fixed_workspace(agent) else concurrency
            workers = [asyncio.create_task(run_worker()) for _ in tasks[:worker_count]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()

    block_on(run_all())
    ordered = [results[task.id] for task in tasks]
    scores = [_calculate_score(ordered[column :: len(chains)]) for column in range(len(chains))]
    return EvalReport(all(score.pass_rate >= threshold for score in scores), scores, ordered)


def _has_fixed_workspace(agent: AgentSpec) -> bool:
    """Return True if any reachable agent has a fixed workspace path, which runs can't share."""
    agents = [agent]
    for current_agent in agents:
        for item in (*current_agent.all_tools, *current_agent.handoff_tools):
            if isinstance(item, SubAgent | Handoff) and item.agent not in agents:
                agents.append(item.agent)
            elif isinstance(item, Toolset) and getattr(item, "root", None):
                return True
    return False


@dataclass(frozen=True, slots=True)
class _Task:
    id: str
    case: Case
    label: str
    models: list[LanguageModel]
    metadata: Metadata | None


def _build_tasks(
    agent: AgentSpec,
    deps: Any,
    metadata: Metadata | None,
    cases: list[Case],
    chains: list[list[LanguageModel]],
) -> list[_Task]:
    """Return a task for each case and model.

    A task's id excludes the checks, so a changed check is applied to the stored answer.
    """
    name_counts: Counter[str] = Counter()

    def make_unique(name: str, separator: str) -> str:
        name_counts[name] += 1
        return name if name_counts[name] == 1 else f"{name}{separator}{name_counts[name]}"

    columns = [
        (make_unique(chain[0].spec, " #"), chain, compute_fingerprint(agent, deps, metadata, chain))
        for chain in chains
    ]
    return [
        _Task(
            make_unique(f"eval-{compute_fingerprint(setup, case.prompt)}", "-"),
            case,
            label,
            chain,
            metadata,
        )
        for case in cases
        for label, chain, setup in columns
    ]


async def _run_case(runtime: AsyncRuntime, agent: AgentSpec, deps: Any, task: _Task) -> CaseResult:
    previous_info = await (await runtime.engine()).journal.get_run_info(task.id)
    run = await runtime.start(
        agent, task.case.prompt, task.id, deps, model=task.models, metadata=task.metadata
    )
    if previous_info and previous_info.status == "cancelled":
        run = await runtime.resume(agent, task.id, deps, model=task.models)
    result, events = await run.outcome(), await run.history()
    await run.close()
    state = await run.state()
    answer = state.answer.text if state.answer else ""
    # A call that waits for approval has been requested, which may be all that the case checks.
    if result.status == "completed" or (result.pending and task.case.checks_calls_only):
        failures = list(task.case.iter_failures(answer, await _collect_calls(runtime, events)))
    else:
        reason = result.reason or "; ".join(map(format_pending_call, result.pending))
        failures = [f"The run is {result.status}. {truncate_to_line(reason, 400)}".strip()]
    reused = bool(previous_info and previous_info.updated == (await run.info()).updated)
    return CaseResult(
        case=task.case.name,
        model=task.label,
        run_id=task.id,
        status=result.status,
        passed=not failures,
        faults=failures,
        answer=answer,
        seconds=state.working_time.total_seconds,
        usage=result.usage,
        reused=reused,
    )


async def _collect_calls(runtime: AsyncRuntime, events: Sequence[e.Event]) -> list[ToolCall]:
    """Return the tool calls that the model requested, including those of sub-agents."""
    journal = (await runtime.engine()).journal
    replies = [event.reply for event in events if isinstance(event, e.ModelReplied)]
    calls = [call for reply in replies for call in reply.tool_calls]
    child_ids = [
        event.child for event in events if isinstance(event, e.ToolStarted | e.ChildRunStarted)
    ]
    for child in dict.fromkeys(filter(None, child_ids)):
        calls += await _collect_calls(runtime, await journal.read(child))
    return calls


def _calculate_score(results: Sequence[CaseResult]) -> Score:
    passed = sum(result.passed for result in results)
    total = len(results)
    durations = [result.seconds for result in results]
    usage = sum((result.usage for result in results), NO_USAGE)
    return Score(
        results[0].model, passed, total, passed / total, median(durations), sum(durations), usage
    )
