"""Terminal rendering of events: model text goes to stdout, and everything else to stderr."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

from rich.console import Group
from rich.text import Text
lazy from rich.progress_bar import ProgressBar
lazy from rich.spinner import Spinner
lazy from rich.table import Table

from outlast.cli.live_display import LiveDisplay
from outlast.cli.markdown_stream import MarkdownBuffer, load_renderer, render_markdown
from outlast.cli.output import create_console, format_progress, highlight_diff
from outlast.cli.step_printer import StepPrinter
from outlast.core import events as e
from outlast.core.formatting import (
    STOPPED_MARKER,
    format_event,
    format_tool_call,
    format_verdict_reason,
)
from outlast.core.text import sanitize_for_terminal

_MAX_STREAMED_LINES = 20
_MAX_DIFF_LINES = 60
_HIDDEN_EVENTS = (
    e.RunStarted | e.RunQueued | e.RunWaiting | e.Noted | e.Overridden
    | e.MessageSent | e.CancelRequested | e.ChildWoke | e.Renamed | e.ReasoningDelta
    | e.ChildRunFinished | e.CallSuspended
    | e.ApprovalRequested | e.ChildWaiting | e.ToolCallDelta
)  # fmt: skip


class EventPrinter:
    """A context manager that prints the events it is called with.

    With `stderr_only`, model text also goes to stderr, so stdout stays empty. `history` is a
    workflow's earlier events, whose steps count toward its progress.
    """

    def __init__(self, stderr_only: bool = False, history: Iterable[e.Event] = ()) -> None:
        self._text_console = create_console(stderr=stderr_only)
        self._status_console = create_console(stderr=True)
        self._is_styled = self._text_console.is_terminal and not self._text_console.is_dumb_terminal
        self._live = LiveDisplay(self._text_console)
        self._step_printer = StepPrinter(self._print_line, self._is_styled, history)
        self._markdown_buffer = MarkdownBuffer()
        self._streamed_chunks: list[str] = []
        self._is_line_open = False
        self._partial_lines: dict[str, str] = {}
        self._output_line_counts: Counter[str] = Counter()
        self._progress_deciles: dict[str, int] = {}
        self._is_model_announced = False
        self._agent_and_model = "", ""
        self._live_retry_seq = 0

    def __enter__(self) -> Self:
        if self._is_styled:
            self._show_spinner("")
            self._live.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._step_printer.report_open_maps()
        self._flush_text()
        self._live.stop()

    def __call__(self, event: e.Event) -> None:
        if self._step_printer.handle_event(event):
            return
        match event:
            case e.TextDelta():
                self._print_text(event.text)
                self._streamed_chunks.append(event.text)
            case e.ModelReplied(reply=reply):
                self._print_missed_text("" if event.is_withheld else reply.text)
                self._flush_text()
                if reply.finish == "cancelled":
                    self._print_line(STOPPED_MARKER, "yellow")
                for call in reply.tool_calls:
                    self._print_line(f"→ {format_tool_call(call.name, call.arguments)}", "cyan")
            case e.ToolOutput():
                self._print_tool_output(event)
            case e.ToolFinished():
                self._print_tool_result(event)
            case e.Notice(total=0):
                self._is_model_announced |= event.kind == "default_model"
                self._print_line(event.text)
            case e.Notice():
                self._print_progress(event)
            case e.AgentSet(setup=setup):
                agent_and_model = setup.agent, setup.models[0]["spec"]
                if not self._is_model_announced and agent_and_model != self._agent_and_model:
                    self._print_line(f"Using {setup.models[0]['spec']}.")
                self._is_model_announced = False
                self._agent_and_model = agent_and_model
                if self._is_styled:
                    load_renderer()  # while the model responds, so that no request is delayed
            case e.Retrying() | e.RequestFailed():
                self._print_retry(event)
            case e.AttemptFailed() | e.RunResumed(after_crash=True):
                self._flush_text()
                self._print_line(format_event(event), "yellow")
            case e.Checked(verified=bool(verified)):
                self._print_line(format_verdict_reason(event), "green" if verified else "yellow")
            case e.RunFinished():
                self._step_printer.report_open_maps()
                self._flush_text()
            case e.Checked(action="replace"):
                self._print_line(f"{event.guardrail} replaced the {event.subject}")
            case e.Checked(action="pass") | e.ToolStarted(attempt=1) | e.RunResumed():
                pass
            case e.RunWaiting(needs_input=False):
                self._print_line(format_event(event))
            case e.ChildEvent():
                if _is_step_event(event):
                    self._print_line(format_event(event))
            case _ if not isinstance(event, _HIDDEN_EVENTS):
                self._print_line(format_event(event))

    def _print_retry(self, event: e.Retrying | e.RequestFailed) -> None:
        """Print a retry once. Its stored event follows the live one, which a watcher may lack."""
        self._flush_text()
        if isinstance(event, e.Retrying):
            self._live_retry_seq = event.seq + 1
        # The run's result reports a failure that nothing follows.
        elif event.seq == self._live_retry_seq or (event.delay is None and not event.fallback):
            return
        self._print_line(format_event(event), "yellow")

    def print_user_message(self, message: str) -> None:
        self._print_line(f"\n> {message}", "bold")

    def _show_spinner(self, label: str) -> None:
        if self._is_styled:
            self._live.update(Group(self._step_printer, Spinner("dots", Text(label), style="dim")))

    def _print_line(self, text: str | Text, style: str = "dim") -> None:
        if self._is_line_open:
            self._write_raw("\n")
        styled_text = text if isinstance(text, Text) else Text(sanitize_for_terminal(text), style)
        if self._is_styled and self._status_console.is_terminal:
            self._live.print_line(styled_text)
        else:
            self._status_console.print(styled_text, soft_wrap=True)

    def _write_raw(self, text: str) -> None:
        self._text_console.file.write(text)
        self._text_console.file.flush()
        self._is_line_open = not text.endswith("\n")

    def _print_text(self, text: str) -> None:
        if not text:
            return
        if not self._is_styled:
            self._write_raw(sanitize_for_terminal(text))
            return
        if completed_blocks := self._markdown_buffer.append(sanitize_for_terminal(text)):
            self._live.print_block(render_markdown(completed_blocks), "")
        self._live.update(self._markdown_buffer)

    def _print_missed_text(self, full_text: str) -> None:
        """Print the part of `full_text` that was not streamed.

        Text deltas are not journaled, so a subscriber that joined late or lagged has missed some.
        """
        streamed = "".join(self._streamed_chunks)
        if full_text.startswith(streamed):
            self._print_text(full_text.removeprefix(streamed))
        elif full_text.strip() not in streamed:
            self._flush_text()
            self._print_text(full_text)

    def _flush_text(self) -> None:
        self._show_spinner("")
        if (text := self._markdown_buffer.flush()).strip():
            self._live.print_block(render_markdown(text))
        if self._is_line_open:
            self._write_raw("\n")
        self._streamed_chunks.clear()

    def _print_tool_output(self, event: e.ToolOutput) -> None:
        *lines, partial_line = (self._partial_lines.get(event.call_id, "") + event.text).split("\n")
        self._partial_lines[event.call_id] = partial_line[-300:]
        for line in lines:
            self._output_line_counts[event.call_id] += 1
            if self._output_line_counts[event.call_id] <= _MAX_STREAMED_LINES:
                self._print_line(f"  {line[:300]}")
        if self._output_line_counts[event.call_id] > _MAX_STREAMED_LINES and lines:
            self._show_spinner(sanitize_for_terminal(lines[-1][:70]))

    def _print_tool_result(self, event: e.ToolFinished) -> None:
        self._show_spinner("")
        self._partial_lines.pop(event.call_id, None)
        style = "dim" if event.outcome == "ok" else "red"
        if self._output_line_counts.pop(event.call_id, 0) and event.outcome == "ok":
            # Earlier lines were already streamed.
            last_line = event.output.rstrip().rpartition("\n")[2]
            event = e.ToolFinished(event.call_id, event.name, last_line)
        self._print_line(format_event(event), style)
        diff = (event.details or {}).get("diff")
        if isinstance(diff, str) and diff:
            self._print_diff(diff)

    def _print_diff(self, diff: str) -> None:
        lines = [line for line in diff.splitlines() if not line.startswith(("--- ", "+++ "))]
        omitted_count = len(lines) - _MAX_DIFF_LINES
        if omitted_count > 0:
            lines[_MAX_DIFF_LINES:] = [f"… {omitted_count} more lines"]
        self._print_line(highlight_diff("\n".join(lines)))

    def _print_progress(self, event: e.Notice) -> None:
        amount = format_progress(event)
        decile = event.done * 10 // event.total
        if self._is_styled and event.done < event.total:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(
                Text(sanitize_for_terminal(event.text)),
                ProgressBar(event.total, event.done, 30),
                amount,
            )
            self._live.update(bar)
            return
        self._show_spinner("")
        # A prompt may be evaluated in every step, so its bar leaves no line behind.
        is_transient = self._is_styled and event.unit == "tokens"
        if not is_transient and decile != self._progress_deciles.get(event.text):
            self._progress_deciles[event.text] = decile
            self._print_line(f"{event.text}: {amount}")


def _is_step_event(event: e.Event) -> bool:
    if isinstance(event, e.ChildEvent):
        return _is_step_event(event.event)
    return isinstance(event, e.ModelReplied | e.ToolFinished | e.Retrying)
