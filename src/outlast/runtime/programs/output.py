"""What a program printed and returned, and the report of it that the model reads."""

from collections import deque

import msgspec

from outlast.core.formatting import format_tool_call
from outlast.core.text import truncate_to_line
from outlast.core.workflow_state import Step, WorkflowState

_MAX_CALLS_WITH_RESULTS = 50


class ProgramOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    """The output of a program's run. A program that raises completes its run too."""

    printed: str = ""
    value: str | None = None
    error: str = ""
    unawaited: list[str] = []
    """The functions that the program called and never awaited, so that they did not run."""
    has_open_calls: bool = False
    """True if the program ended before it had received the result of every call."""


class BoundedText:
    """Retains the first and the last characters of a stream, `max_length` in all."""

    def __init__(self, max_length: int) -> None:
        self._head_length = max_length // 2
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=max_length - self._head_length)
        self._max_length = max_length
        self._length = 0

    def append(self, text: str) -> None:
        free_length = max(self._head_length - self._length, 0)
        if free_length:
            self._head.append(text[:free_length])
        self._tail.extend(text[max(free_length, len(text) - self._max_length) :])
        self._length += len(text)

    def get_text(self) -> str:
        omitted_length = self._length - self._max_length
        note = f"\n[… {omitted_length:,} characters left out …]\n" if omitted_length > 0 else ""
        return "".join([*self._head, note, *self._tail])


def format_report(output: ProgramOutput, state: WorkflowState) -> str:
    """Return the result of the call that executed the program of `state`."""
    steps = [step for step in state.steps.values() if step.scheduled.kind == "function"]
    printed = output.printed.removesuffix("\n")
    if output.error:
        sections = [f"Error: {output.error}", printed and f"It printed:\n{printed}"]
    else:
        parts = [part for part in (printed or None, output.value) if part is not None]
        sections = ["\n".join(parts) if parts else "The program printed and returned nothing."]
    if output.unawaited and not output.error:
        names = ", ".join(output.unawaited)
        sections.append(f"Calls of {names} were never awaited, so they did not run.")
    elif output.value and output.value.startswith("<coroutine "):
        sections.append("That coroutine was never awaited, so it did not run.")
    sections += [
        f"A person changed the call {format_tool_call(step.call.name, step.scheduled.arguments)} "
        f"to {format_tool_call(step.call.name, step.call.edited_arguments, 1000)}."
        for step in steps
        if step.call.edited_arguments is not None
    ]
    if output.has_open_calls and not output.error:
        sections.append("The program ended before it had the results of all of its calls.")
    if output.error or output.has_open_calls:
        sections.append(_format_calls(steps))
    return "\n\n".join(filter(None, sections))


def _format_calls(steps: list[Step]) -> str:
    # A call that was cancelled before its first attempt has had no effect.
    made = [step for step in steps if step.call.attempts or not step.is_cancelled]
    if not made:
        return "No tool was called."
    lines = [f"Calls already made ({len(made)}), which a new program would repeat:"]
    for step in made:
        line = format_tool_call(step.call.name, step.call.arguments)
        if (result := step.finished) and result.outcome != "ok":
            line += f" [{result.outcome}] {truncate_to_line(result.output)}"
        elif result and len(made) <= _MAX_CALLS_WITH_RESULTS:
            line += f" -> {truncate_to_line(result.output)}"
        lines.append(line)
    return "\n".join(lines)
