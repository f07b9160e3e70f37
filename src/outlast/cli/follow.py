"""Following a run until it is idle: its events, prompts for pending calls, and a summary."""

import shlex
import sys
import time
from collections.abc import Iterator
from itertools import islice

from outlast.cli.event_printer import EventPrinter
from outlast.cli.output import format_usage, is_interactive, print_json, print_status
from outlast.core.events import Pending, Status
from outlast.core.formatting import format_pending_call, format_utc_time
from outlast.core.result import Result
from outlast.core.run_state import RunState
from outlast.core.text import sanitize_for_terminal
from outlast.runtime.sync_api import Run, Runtime
from outlast.tools.workspaces.record import get_workspace_record
lazy from outlast.core.workflow_state import WorkflowState

_MAX_SIGNAL_HINTS = 20
EXIT_CODES: dict[Status, int] = {
    "completed": 0,
    "failed": 1,
    "waiting": 3,
    "stopped": 4,
    "cancelled": 5,
    "interrupted": 6,
    "queued": 6,
}


def stream_until_idle(
    run: Run, after: int, as_json: bool = False, through_timers: bool = True
) -> int:
    """Print events and prompt for pending calls until `run` is idle. Return the last `seq`."""
    while True:
        history = run.history()[:after] if after and run.info().is_workflow else []
        with EventPrinter(stderr_only=as_json, history=history) as printer:
            for event in run.events(after, through_timers=through_timers):
                printer(event)
                after = event.seq
        if as_json or not is_interactive():
            return after
        pending = run.outcome(through_timers=False).pending
        if not pending or not _prompt_for_decision(run, pending[0]):
            return after


def follow_run(run: Run, after: int, as_json: bool, through_timers: bool = True) -> Result:
    start_time = time.monotonic()
    try:
        last_seq = stream_until_idle(run, after, as_json, through_timers)
        result = run.outcome(through_timers=False)
    except KeyboardInterrupt:
        print_status(
            f"\nInterrupted. Continue with: outlast resume {shlex.quote(run.id)}", "yellow"
        )
        raise
    state = run.state()
    # The events have shown an agent's answer, unless none was new, but never a workflow's output.
    is_unprinted = (
        result.output is not None
        if state.started.is_workflow
        else last_seq == after and result.output
    )
    if is_unprinted and state.answer and not as_json:
        print(sanitize_for_terminal(state.answer.text))
    print_summary(run, result, time.monotonic() - start_time)
    return result


def _prompt_for_decision(run: Run, pending: Pending) -> bool:
    """Prompt the user to resolve `pending`. Return False if the call is left waiting."""
    try:
        if pending.reason == "question":
            print_status(str(pending.arguments.get("question")), "bold")
            if answer := _read_input("Your answer (Enter: later): "):
                run.answer(pending.call_id, answer)
            return bool(answer)
        print_status(format_pending_call(pending), "bold yellow")
        choices = ("y", "yes", "a", "always", "n", "no", "")
        question = "Run it? [y]es, [a]lways in this run, [n]o, Enter: later: "
        while (choice := _read_input(question).lower()) not in choices:
            pass
        if choice.startswith("n"):
            question = "Reason" if run.info().is_workflow else "Tell the model why"
            run.deny(pending.call_id, _read_input(f"{question} (optional): "))
        elif choice:
            run.approve(pending.call_id, always=choice.startswith("a"))
        return bool(choice)
    except EOFError:
        return False


def _read_input(question: str) -> str:
    print(question, end="", file=sys.stderr, flush=True)
    return input().strip()


def print_summary(run: Run, result: Result, seconds: float, resume_hint: str = "") -> None:
    quoted_id = shlex.quote(run.id)
    if result.reason:
        print_status(result.reason, "red" if result.status == "failed" else "yellow")
    for pending in result.pending:
        print_status(format_pending_call(pending), "yellow")
        if pending.reason == "question":
            print_status(f'  outlast send {quoted_id} "your answer"')
        else:
            print_status(f"  outlast approve {quoted_id} {pending.call_id}    (or: deny)")
    if result.status == "waiting":
        _print_waits(run)
    if result.status not in ("completed", "waiting"):
        print_status(f"Continue with: {resume_hint or f'outlast resume {quoted_id}'}")
    workspace = get_workspace_record(run.state().notes)
    if workspace and not workspace.unmade:
        print_status(f"Files: {workspace.path}", "dim")
    print_status(
        f"{result.status} · run {run.id} · {seconds:.1f} s · {format_usage(result.usage)}", "dim"
    )


def _print_waits(run: Run) -> None:
    """Print how to send the signals that the run waits for, and what fires its next timer."""
    state = run.state()
    for run_id, name in dict.fromkeys(islice(_iterate_signal_waits(state), _MAX_SIGNAL_HINTS)):
        print_status(f"Waiting for a signal: outlast signal {shlex.join([run_id, name])} VALUE")
    if state.current_wait and (wake_at := state.current_wait.wake_at):
        print_status(
            f"Its timer is due at {format_utc_time(wake_at)}. `outlast worker`, `outlast serve` "
            "or `outlast resume` fires it."
        )


def _iterate_signal_waits(state: RunState) -> Iterator[tuple[str, str]]:
    """Yield the run id and the name of each open wait, in the run and in its child runs."""
    for call in state.open_calls:
        step = state.steps[call.id].scheduled if isinstance(state, WorkflowState) else None
        if step and step.kind == "signal":
            yield state.id, step.name
        elif call.child and call.child_wait and call.child_wait.needs_input and not call.pending:
            with Runtime() as runtime:
                child_state = runtime.get(call.child).state()
            yield from _iterate_signal_waits(child_state)


def report_result(result: Result, as_json: bool) -> int:
    if as_json:
        print_json(result)
    return EXIT_CODES[result.status]
