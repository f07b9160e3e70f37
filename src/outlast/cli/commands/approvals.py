"""The `approve`, `deny` and `cancel` commands."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from cyclopts import Parameter

from outlast.cli.follow import follow_run, report_result
from outlast.cli.options import AgentOverrideOption, JsonOption, RunId
from outlast.cli.output import print_status, protect_json_output
from outlast.cli.resolution import apply_run_command, find_run, get_root_run
from outlast.core.errors import UsageError
from outlast.core.events import Pending
from outlast.core.formatting import format_pending_call
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.runtime.sync_api import Run, Runtime

CallId = Annotated[
    str | None,
    Parameter(help="The call's id, or a unique prefix. Optional if only one is pending."),
]
AllOption = Annotated[bool, Parameter(help="Every pending call.")]


def approve_calls(
    id: RunId,
    call: CallId = None,
    /,
    *,
    all: AllOption = False,
    always: bool = False,
    arguments: str | None = None,
    agent: AgentOverrideOption = None,
    json: JsonOption = False,
) -> int:
    """Approve a pending call.

    Args:
        always: Approve this tool's later calls in this run too.
        arguments: A JSON object to use in place of the model's arguments.
    """
    try:
        edited_arguments = None if arguments is None else msgspec.json.decode(arguments, type=Json)
    except ValueError as error:
        raise UsageError(f"--arguments must be a JSON object: {error}.") from None

    def approve_call(run: Run, call_id: str) -> None:
        run.approve(call_id, edited_arguments, always=always)

    return _decide_calls(id, call, all, agent, json, approve_call, skip_questions=True)


def deny_calls(
    id: RunId,
    call: CallId = None,
    /,
    reason: str = "",
    *,
    all: AllOption = False,
    agent: AgentOverrideOption = None,
    json: JsonOption = False,
) -> int:
    """Deny a pending call.

    Args:
        reason: What the model is told.
    """
    return _decide_calls(id, call, all, agent, json, lambda run, call: run.deny(call, reason))


def cancel_run(id: RunId, /) -> None:
    """Stop a run mid-step."""
    with Runtime() as runtime:
        run = find_run(runtime, id)
        previous_status = run.status
        run.cancel()
        status = run.outcome().status
    if previous_status in ("queued", "running", "waiting", "interrupted"):
        print_status(f"Run {run.id} is {status}.")
    else:
        print_status(f"Run {run.id} had already ended: {previous_status}.")


def _decide_calls(
    id_prefix: str,
    call_prefix: str | None,
    select_all: bool,
    agent_reference: str | None,
    as_json: bool,
    apply_decision: Callable[[Run, str], None],
    skip_questions: bool = False,
) -> int:
    with protect_json_output(as_json), Runtime() as runtime:
        target_run = find_run(runtime, id_prefix)
        call_ids = _select_call_ids(runtime, target_run, call_prefix, select_all, skip_questions)
        root_run = get_root_run(runtime, target_run)
        last_seq = root_run.state().seq

        def apply_decisions(run: Run) -> None:
            apply_decision(run, call_ids[0])
            # `--always` may already have approved the remaining calls.
            for call_id in call_ids[1:]:
                if any(
                    pending.call_id == call_id
                    for pending in _list_pending_calls(runtime, target_run)
                ):
                    apply_decision(run, call_id)

        result = follow_run(
            apply_run_command(runtime, root_run, agent_reference, apply_decisions),
            last_seq,
            as_json,
        )
    return report_result(result, as_json)


def _list_pending_calls(runtime: Runtime, run: Run) -> list[Pending]:
    """Return the pending calls of `run`, including those of sub-agents that are still running."""
    state = run.state()
    direct_calls = [pending for pending in state.pending if pending.run_id == run.id]
    child_ids = [info.id for info in runtime.list(parent=run.id) if info.status != "completed"]
    return direct_calls + [
        call
        for child_id in child_ids
        for call in _list_pending_calls(runtime, runtime.get(child_id))
    ]


def _select_call_ids(
    runtime: Runtime, run: Run, call_prefix: str | None, select_all: bool, skip_questions: bool
) -> list[str]:
    pending_calls = _list_pending_calls(runtime, run)
    # If only questions are pending, keep them: the runtime's error then names the fix.
    approvals = [pending for pending in pending_calls if pending.reason != "question"]
    if skip_questions and approvals and not call_prefix:
        pending_calls = approvals
    call_ids = [
        pending.call_id
        for pending in pending_calls
        if pending.call_id.startswith(call_prefix or "")
    ]
    if len(call_ids) == 1 or (call_ids and select_all):
        return call_ids
    call_listing = "".join(f"\n  {format_pending_call(pending)}" for pending in pending_calls)
    if call_ids:
        raise UsageError(f"Several calls are pending. Pass one's id, or use --all:{call_listing}")
    call_label = f"call '{truncate_to_line(call_prefix)}'" if call_prefix else "call"
    hint = (
        f"Pending calls:{call_listing}"
        if pending_calls
        else "See `outlast show` for the run's status."
    )
    raise UsageError(
        f"Run {run.id} has no pending {call_label}: it is unknown or already decided. {hint}"
    )
