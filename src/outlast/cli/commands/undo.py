"""The `undo` command, and the diff output of `outlast show --diff`."""

import shlex
import sys
from collections.abc import Sequence

from outlast.cli.options import JsonOption, RunId
from outlast.cli.output import (
    create_console,
    highlight_diff,
    is_interactive,
    print_json,
    print_status,
)
from outlast.cli.resolution import find_run
from outlast.core.errors import UsageError
from outlast.core.text import sanitize_for_terminal, truncate_to_line
from outlast.runtime.sync_api import Run, Runtime
from outlast.system.event_loop import block_on
from outlast.tools.workspaces import undo as changes
from outlast.tools.workspaces.snapshots.tracker import format_paths


def undo_run(
    id: RunId,
    /,
    *,
    to: int | None = None,
    force: bool = False,
    yes: bool = False,
    list: bool = False,
    redo: bool = False,
    number: int | None = None,
    json: JsonOption = False,
) -> None:
    """Revert a run's file changes.

    Args:
        to: Restore the state at the end of this step. The default is the state before the run.
        force: Proceed even over edits that the run did not make. They are saved first.
            Files that may be the last copy of something are kept.
        yes: Do not ask before removing or overwriting files that changed with no sandbox.
        list: Change nothing, and list the steps that changed files.
        redo: Revert the latest undo. Repeat it to revert earlier ones.
        number: With --redo, revert this undo instead.
    """
    modes = [list, redo, to is not None]
    if modes.count(True) > 1:
        raise UsageError("Pass only one of --to, --list and --redo.")
    if number is not None and not redo:
        raise UsageError("--number selects an undo, and requires --redo. For a step, use --to.")
    with Runtime() as runtime:
        run = find_run(runtime, id)
        if list:
            _print_steps(block_on(changes.steps(run.inner)), json)
            return
        if redo:
            result = block_on(changes.redo(run.inner, number, force))
        else:
            result = _undo_with_confirmation(run, to or 0, force, yes)
    if json:
        print_json(result)
    else:
        _print_result(run.id, result)


def _undo_with_confirmation(run: Run, step: int, force: bool, assume_yes: bool) -> changes.Undone:
    try:
        return block_on(changes.undo(run.inner, step, force))
    except changes.ConflictError as error:
        if error.reason != "unconfirmed" or not (assume_yes or is_interactive()):
            raise
        paths = error.paths
    if not (assume_yes or _confirm_paths(paths)):
        raise UsageError("Nothing was changed.")
    return block_on(changes.undo(run.inner, step, confirmed=paths))


def _confirm_paths(paths: Sequence[str]) -> bool:
    print_status(
        "These files changed while a command ran with no sandbox, so some may be yours:", "yellow"
    )
    print_status("\n".join(f"  {truncate_to_line(path, 1000)}" for path in paths))
    try:
        answer = create_console(stderr=True).input("Remove or overwrite them? [y/N] ", markup=False)
    except EOFError:
        return False
    return answer.strip().lower() in ("y", "yes")


def show_diff(run: Run) -> None:
    diff = block_on(changes.diff(run.inner))
    if not diff:
        print_status("This run has changed no files.", "dim")
    elif (stdout := create_console()).is_terminal:
        stdout.print(highlight_diff(diff), soft_wrap=True)
    else:  # preserve line endings, so that the patch applies
        sys.stdout.buffer.write(
            "\r\n".join(map(sanitize_for_terminal, diff.split("\r\n"))).encode()
        )


def _print_steps(steps: list[changes.Step], as_json: bool) -> None:
    if as_json:
        print_json(steps)
    elif not steps:
        print_status("This run has changed no files.", "dim")
    else:
        for step in steps:
            print(f"step {step.step}: {format_paths(step.paths)}")


def _print_result(run_id: str, result: changes.Undone) -> None:
    print_status(
        f"In {result.folder}"
        if result.number
        else f"There is nothing to restore in {result.folder}."
    )
    for label, paths, style in (
        ("Restored", result.restored, "green"),
        ("Removed", result.removed, "red"),
        ("Not undone, since snapshots exclude it", result.left, "yellow"),
        ("Kept, since it may be the last copy", result.kept, "yellow"),
    ):
        if paths:
            print_status(f"{label}: {format_paths(paths)}", style)
    if result.number:
        print_status(
            f"Revert this with: outlast undo {shlex.quote(run_id)} --redo --number {result.number}"
        )
