"""Sending a signal to a workflow's run, from any process."""

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.run_state import RunState
from outlast.core.workflow_state import WorkflowState
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.run_log import RunLog
from outlast.runtime.validation import MAX_PROMPT_LENGTH, validate_id
from outlast.runtime.workflows.values import JSON_CODEC
from outlast.system import clock


def build_signal(name: str, value: object, idempotency_key: str | None) -> e.SignalSent:
    name = validate_id("name", name)
    text = JSON_CODEC.encode(value, f"The value of signal {name!r}")
    if len(text) > MAX_PROMPT_LENGTH:
        raise UsageError(
            f"The value of signal {name!r} has over {MAX_PROMPT_LENGTH:,} characters. Save it to "
            "a file, and send the path."
        )
    if idempotency_key is None:
        return e.SignalSent(name, text)
    key = validate_id("idempotency_key", idempotency_key)
    return e.SignalSent(name, text, input_id=f"signal({name!r}, {key!r})")


async def send_signal(engine: Engine, log: RunLog, signal: e.SignalSent) -> None:
    """Append `signal`, unless the run has its `input_id`, and queue a run that waits for it."""

    def select_events(state: RunState) -> list[e.Event]:
        if not isinstance(state, WorkflowState):
            raise UsageError.from_template(
                t"Run {log.id:run} belongs to the agent '{state.started.agent}', and only a "
                t"workflow receives signals, so {signal.name!r} was not sent. Use `send` for a "
                t"message."
            )
        if signal.input_id in state.inputs.seqs:
            return []
        if not (state.is_active or state.status == "waiting"):
            hint = "Start a new run" if state.status == "completed" else "Resume the run first"
            raise UsageError.from_template(
                t"Run {log.id:run} has finished ({state.status}), so signal {signal.name!r} was "
                t"not sent. {hint}."
            )
        # The time is compared with the deadlines of timers, so it comes from their clock.
        events: list[e.Event] = [replace(signal, at=clock.get_time())]
        if state.status == "waiting" and state.is_waiting_for_signal(signal.name):
            events.append(e.RunQueued())
        return events

    await log.catch_up()
    await log.commit(select_events)
    # This also follows a repeat, in case the first sender was killed at this point.
    if log.state.is_active:
        await control.wake_parents(engine, log)
