"""The `eval` command: runs test cases against one or more models, and compares the scores."""

from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from outlast import testing
from outlast.cli.options import AgentOption, JsonOption, MetadataOption, parse_metadata
from outlast.cli.output import (
    create_console,
    format_cost,
    print_json,
    print_status,
    protect_json_output,
)
from outlast.cli.resolution import create_models, resolve_agent
from outlast.core.text import truncate_to_line
from outlast.testing.evals.case_loader import read_cases


def run_evals(
    cases: Path,
    /,
    *,
    agent: AgentOption = None,
    model: list[str] | None = None,
    metadata: MetadataOption = None,
    concurrency: int = 4,
    threshold: float = 1.0,
    fresh: bool = False,
    json: JsonOption = False,
) -> int:
    """Run test cases, and compare models.

    Repeating the command resumes the eval. It exits with 1 if a model is below the threshold,
    and with 2 if the cases or options are invalid.

    Args:
        cases: JSON Lines, such as {"prompt": "What is 2 + 2?", "contains": "4"}.
        model: provider/name, or `local`. Repeat it to compare several.
        concurrency: The maximum number of concurrent runs.
        threshold: The fraction of cases, from 0 to 1, that each model must pass.
        fresh: Delete the runs that would be reused, and run their cases again.
    """
    loaded_cases = read_cases(cases)
    models = create_models(model) or []
    loaded = resolve_agent(agent)
    stderr = create_console(stderr=True)
    total = len(loaded_cases) * max(len(models), 1)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    progress_bar = Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal
    )
    task = progress_bar.add_task("", total=total)
    outcomes = []

    def update_progress(result: testing.CaseResult) -> None:
        outcomes.append(result.passed)
        done_count = len(outcomes)
        failed_count = outcomes.count(False)
        progress_bar.update(task, completed=done_count, description=f"{failed_count} failed")
        # Without a terminal, print one line for each 10% of progress.
        if progress_bar.disable and done_count * 10 // total > (done_count - 1) * 10 // total:
            print_status(f"{done_count}/{total} done, {failed_count} failed", "dim")

    try:
        with protect_json_output(json), progress_bar:
            report = testing.evaluate(
                loaded.agent,
                loaded_cases,
                models=models,
                concurrency=concurrency,
                threshold=threshold,
                fresh=fresh,
                deps=loaded.deps,
                metadata=parse_metadata(metadata),
                on_result=update_progress,
            )
    except KeyboardInterrupt:
        qualifier = " without --fresh" if fresh else ""
        print_status(f"Interrupted. To continue, repeat the command{qualifier}.", "yellow")
        raise
    if json:
        print_json(report)
    else:
        _print_report(report)
    return 0 if report.ok else 1


def _print_report(report: testing.EvalReport) -> None:
    stdout = create_console()
    for failure in report.failures:
        stdout.print(f"{failure}\n", soft_wrap=True)
    titles = "PASSED", "RATE", "MEDIAN", "TOTAL", "TOKENS", "COST"
    metric_columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(
        Column("MODEL", overflow="fold"),
        *metric_columns,
        box=None,
        pad_edge=False,
        header_style="dim",
    )
    for score in report.scores:
        cells = [f"{score.passed}/{score.total}", f"{score.passed * 100 // score.total}%"]
        cells += [f"{score.median_seconds:.1f} s", f"{score.seconds:.1f} s"]
        cells += [f"{score.usage.total_tokens:,}", format_cost(score.usage.cost)]
        table.add_row(truncate_to_line(score.model), *cells)
    stdout.print(table)
    if reused_count := sum(result.reused for result in report.results):
        total = len(report.results)
        print_status(
            f"{reused_count} of {total} runs are from an earlier eval. --fresh repeats them.", "dim"
        )
