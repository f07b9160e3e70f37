"""The guarantees of docs/durability.md, as comparisons of a journal with the effect log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from outlast import events as e

from .effects import Effect
from .snapshots import Snapshot
from .tools import IDEMPOTENT_NAMES, OPERATION_NAMES, refund


class ViolationKind(StrEnum):
    LOST = "lost"
    UNFLUSHED = "unflushed"
    REPEATED = "repeated"
    WRONG_RESULT = "wrong results"
    UNFINISHED = "unfinished runs"
    CORRUPT = "corrupt journals"
    STRAY_PROCESS = "stray processes"


class Violation(NamedTuple):
    kind: ViolationKind
    message: str


def check_history_retained(before: Snapshot, after: Snapshot) -> Iterator[Violation]:
    for run_id, history in before.histories.items():
        if after.histories.get(run_id, [])[: len(history)] != history:
            yield Violation(ViolationKind.LOST, f"Run {run_id} lacks events that it had.")


def check_effects_recorded(
    effects: Iterable[Effect], snapshot: Snapshot, kind: ViolationKind = ViolationKind.LOST
) -> Iterator[Violation]:
    """Check that `snapshot` has the start of each call, and all that a caller was told."""
    for effect in effects:
        if not _is_recorded(effect, snapshot):
            yield Violation(kind, f"The journal has no record of {effect}.")


def _is_recorded(effect: Effect, snapshot: Snapshot) -> bool:
    def has_call_event(event_class) -> bool:
        return any(event.call_id == effect.call_id for event in snapshot.select_events(event_class))

    history = snapshot.histories.get(effect.run_id, [])
    match effect.kind:
        case "request":
            return True  # a request without a recorded reply is simply sent again
        case "call":
            return has_call_event(e.ToolStarted)
        case "decision":
            return has_call_event(e.CallApproved | e.CallDenied)
        case "event":
            return any((event.seq, event.at) == (effect.index, effect.value) for event in history)
        case "signal":
            signals = snapshot.select_events(e.SignalSent, effect.run_id)
            return any(signal.value == str(effect.index) for signal in signals)
        case "memory":
            return effect.value in snapshot.memories or any(
                call.name == "delete_memory" and call.arguments == {"id": effect.value}
                for event in snapshot.select_events(e.ModelReplied)
                for call in event.reply.tool_calls
            )
        case "status" if effect.value != "completed":
            return bool(history)
        case "status" | "result":
            return snapshot.statuses.get(effect.run_id) == "completed"


def check_recorded_work_not_repeated(
    snapshot: Snapshot, later_effects: Iterable[Effect]
) -> Iterator[Violation]:
    finished_ids = {event.call_id for event in snapshot.select_events(e.ToolFinished)}
    for effect in later_effects:
        if effect.kind == "request":
            replies = list(snapshot.select_events(e.ModelReplied, effect.run_id))
            is_repeat = effect.index < len(replies)
        else:
            is_repeat = effect.kind == "call" and effect.call_id in finished_ids
        if is_repeat:
            yield Violation(ViolationKind.REPEATED, f"{effect} already had a recorded result.")


def check_operations(effects: Sequence[Effect], snapshot: Snapshot) -> Iterator[Violation]:
    """Check each operation's executions against its tool's options and its recorded result."""
    tool_names = {event.call_id: event.name for event in snapshot.select_events(e.ToolStarted)}
    approved_ids = {event.call_id for event in snapshot.select_events(e.CallApproved)}
    calls = [effect for effect in effects if effect.kind == "call"]
    call_ids_by_key = defaultdict(list)
    for call in calls:
        call_ids_by_key[call.key].append(call.call_id)
        if tool_names.get(call.call_id) == refund.name and call.call_id not in approved_ids:
            yield Violation(ViolationKind.WRONG_RESULT, f"{call} had no approval.")
    for key, call_ids in call_ids_by_key.items():
        is_idempotent = tool_names.get(call_ids[0]) in IDEMPOTENT_NAMES
        if len(set(call_ids) if is_idempotent else call_ids) > 1:
            yield Violation(ViolationKind.REPEATED, f"{key} was executed by {call_ids}.")

    receipts = {call.call_id: call.value for call in calls}
    results = list(snapshot.select_events(e.ToolFinished))
    for call_id, result_count in Counter(result.call_id for result in results).items():
        if result_count > 1:
            yield Violation(ViolationKind.REPEATED, f"{call_id} has {result_count} results.")
    for result in results:
        receipt = receipts.get(result.call_id)
        is_correct = result.outcome == "unknown" or (receipt and receipt in result.output)
        if result.name in OPERATION_NAMES and not is_correct:
            yield Violation(ViolationKind.WRONG_RESULT, f"Expected {receipt} in {result!r}.")
