"""The `chat` command: an interactive conversation in the terminal."""

import asyncio
import shlex
import time
from collections.abc import Awaitable, Callable
from functools import partial

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.history import FileHistory
lazy from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from outlast.cli.event_printer import EventPrinter
from outlast.cli.follow import print_summary, stream_until_idle
from outlast.cli.options import (
    ASSISTANT_FLAGS,
    DEFAULT_ASSISTANT_OPTIONS,
    AgentOption,
    AssistantOptions,
    MetadataOption,
    ModelOption,
    parse_metadata,
)
from outlast.cli.output import format_progress, is_interactive, print_status
from outlast.cli.resolution import (
    create_models,
    find_run,
    get_root_run,
    load_run_agent,
    resolve_agent,
)
from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.model import EmitCallback
from outlast.core.text import sanitize_for_terminal
from outlast.runtime.sync_api import Run, Runtime
from outlast.runtime.warm_up import warm_up_agent
from outlast.system import redaction
from outlast.system.event_loop import block_on
from outlast.system.settings import get_data_directory
lazy from outlast.cli.commands.undo import show_diff, undo_run

_HELP = (
    "Enter sends, and Alt-Enter or a \\ at the end adds a line. Ctrl-C stops a step.\n"
    "/resume continues a stopped run, /diff shows what changed, /undo reverts it, /exit quits."
)

_WarmUp = Callable[[EmitCallback], Awaitable[None]]
_warm_up_tasks: set[asyncio.Task[None]] = set()  # the event loop references tasks weakly


def run_chat(
    id: str | None = None,
    /,
    *,
    agent: AgentOption = None,
    model: ModelOption = None,
    metadata: MetadataOption = None,
    assistant: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
) -> None:
    """Chat with an agent in the terminal.

    Args:
        id: An earlier run to reopen: its id, or a unique prefix.
    """
    models = create_models(model)
    if id and assistant != DEFAULT_ASSISTANT_OPTIONS:
        raise UsageError(f"A run keeps its workspace. Omit {ASSISTANT_FLAGS}.")
    if id and metadata:
        raise UsageError("A run keeps its metadata. Omit --metadata.")
    run_metadata = parse_metadata(metadata)
    with Runtime() as runtime:
        run = None if id is None else get_root_run(runtime, find_run(runtime, id))
        loaded = (
            load_run_agent(run, agent, can_prompt=True)
            if run
            else resolve_agent(agent, assistant, can_prompt=True)
        )
        print_status(f"Chatting with {loaded.agent.name}. {_HELP}", "dim")
        last_seq = 0
        # A reopened run has its own model and instructions, and its saved state includes those.
        warm_up = None if run else partial(warm_up_agent, runtime.inner, loaded.agent, models)
        read_message = _create_message_reader(warm_up)
        if run:
            run = runtime.get(run.id, loaded.agent, loaded.deps)
            last_seq = _print_history(run)
            if run.status in ("interrupted", "queued", "running", "waiting"):
                run = runtime.resume(loaded.agent, run.id, loaded.deps, model=models)
                last_seq = _follow_turn(run, last_seq)
        while (text := read_message()) not in ("/exit", "/quit"):
            try:
                if text in ("/help", "/diff", "/undo") or (text == "/resume" and not run):
                    _run_slash_command(text, run)
                    continue
                if not run:
                    run = runtime.start(
                        loaded.agent, text, deps=loaded.deps, model=models, metadata=run_metadata
                    )
                elif text == "/resume":
                    run = runtime.resume(loaded.agent, run.id, loaded.deps, model=models)
                else:
                    run.send(text, model=models)
                last_seq = _follow_turn(run, last_seq)
                models = None
            except UsageError as error:
                print_status(str(error), "red")
        if run:
            print_status(f"Reopen this with: outlast chat {shlex.quote(run.id)}", "dim")


def _follow_turn(run: Run, last_seq: int) -> int:
    start_time = time.monotonic()
    try:
        stream_until_idle(run, last_seq)
    except KeyboardInterrupt:
        run.cancel()
    print_summary(
        run, run.outcome(), time.monotonic() - start_time, resume_hint="/resume, or say what to do"
    )
    return run.state().seq


def _print_history(run: Run) -> int:
    events = run.history()
    with EventPrinter() as printer:
        for event in events:
            if isinstance(event, e.RunStarted | e.MessageSent):
                printer.print_user_message(
                    event.prompt if isinstance(event, e.RunStarted) else event.text
                )
            else:
                printer(event)
    return events[-1].seq


def _run_slash_command(text: str, run: Run | None) -> None:
    if text == "/help":
        print_status(_HELP, "dim")
    elif not run:
        print_status("Nothing has happened yet.", "dim")
    elif text == "/diff":
        show_diff(run)
    else:
        undo_run(run.id)


def _create_message_reader(warm_up: _WarmUp | None) -> Callable[[], str]:
    """Return a function that reads the next non-empty message, or /exit at end of input."""
    prompt = _create_prompt(warm_up) if is_interactive() else input

    def read_message() -> str:
        while True:
            try:
                if text := prompt().strip():
                    return text
            except KeyboardInterrupt:
                print_status("Ctrl-D or /exit quits.", "dim")
            except EOFError:
                return "/exit"

    return read_message


def _create_prompt(warm_up: _WarmUp | None) -> Callable[[], str]:
    class RedactingHistory(FileHistory):
        def store_string(self, string: str) -> None:
            super().store_string(redaction.redact_secrets(string))

    bindings = KeyBindings()

    @bindings.add("enter")
    def submit_or_continue_line(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    redaction.register_configured_secrets()
    get_data_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    history_path = get_data_directory() / "chat-history"
    history_path.touch(mode=0o600)
    session: PromptSession[str] = PromptSession(
        [("bold ansicyan", "\n> ")],
        multiline=True,
        history=RedactingHistory(history_path),
        key_bindings=bindings,
        prompt_continuation="  ",
    )
    if warm_up:
        block_on(_start_warm_up(warm_up, session))
    return session.prompt


async def _start_warm_up(warm_up: _WarmUp, session: PromptSession[str]) -> None:
    """Run `warm_up` in the background, with its progress in the toolbar below the input."""

    def show_progress(event: e.LiveEvent | None) -> None:
        session.bottom_toolbar = None
        if isinstance(event, e.Notice) and event.done < event.total:
            session.bottom_toolbar = (
                f"{sanitize_for_terminal(event.text)}: {format_progress(event)}"
            )
        session.app.invalidate()

    task = asyncio.ensure_future(warm_up(show_progress))
    _warm_up_tasks.add(task)
    task.add_done_callback(lambda _: show_progress(None))
