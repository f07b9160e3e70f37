"""The `outlast` entry point. Each command's module is imported only when the command runs."""

import io
import os
import re
import sys
from pathlib import Path

from cyclopts import App, CycloptsError, Group, Parameter

from outlast.cli import process_tuning
from outlast.cli.log_formatting import configure_log_redaction
from outlast.core.errors import OutlastError, UsageError
from outlast.core.text import sanitize_for_terminal
from outlast.system.redaction import redact_secrets

COMMANDS = {
    "Start": {
        "run": ("run:run_agent", "Run an agent on a prompt."),
        "chat": ("chat:run_chat", "Chat with an agent in the terminal."),
        "serve": ("serve:run_server", "Serve the web chat, the dashboard and the HTTP API."),
    },
    "Control a run": {
        "resume": ("run:resume_run", "Continue a run."),
        "send": ("run:send_message", "Send a run a message."),
        "signal": ("run:send_signal", "Send a workflow a signal."),
        "approve": ("approvals:approve_calls", "Approve a pending call."),
        "deny": ("approvals:deny_calls", "Deny a pending call."),
        "cancel": ("approvals:cancel_run", "Stop a run mid-step."),
        "fork": ("run:fork_run", "Continue from an earlier step, as a new run."),
        "undo": ("undo:undo_run", "Revert a run's file changes."),
    },
    "Journal": {
        "runs": ("journal:list_runs", "List runs."),
        "show": ("journal:show_run", "Show what happened in a run."),
        "export": ("journal:export_run", "Write a run to a file."),
        "import": ("journal:import_run", "Read an exported run into this journal."),
        "delete": ("journal:delete_runs", "Delete runs, and free their space."),
        "memory": ("memory:app", "List or delete what agents have saved."),
    },
    "Other": {
        "eval": ("evals:run_evals", "Run test cases, and compare models."),
        "worker": ("worker:run_worker", "Drive runs, timers and schedules, alone or in a cluster."),
        "schedules": ("schedules:app", "List, pause, resume, run or delete schedules."),
        "mcp": ("mcp:app", "Serve an agent as an MCP tool, or sign in to an MCP server."),
        "doctor": ("doctor:run_doctor", "Check the installation, and suggest fixes."),
    },
}


def create_app(lists_commands: bool = False) -> App:
    """Create the parser. The list of commands has no markup, so it needs no Markdown library."""
    app = App(
        "outlast",
        help="LLM agents that finish their work. With no command, it opens the web chat.",
        default_parameter=Parameter(negative=()),
        exit_on_error=False,
        help_format="plaintext" if lists_commands else "markdown",
    )
    for group_index, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=group_index)
        for command_index, (name, (target, summary)) in enumerate(commands.items()):
            app.command(
                f"outlast.cli.commands.{target}",
                name,
                group=group,
                help=summary,
                sort_key=command_index,
            )
    return app


def _escape_leading_dashes(argv: list[str]) -> list[str]:
    """Prefix a space to a sentence that starts with a dash, so it is not parsed as an option.

    An argument after `--` is never an option, and may be an id, so it is unchanged.
    """
    end = argv.index("--") if "--" in argv else len(argv)
    escaped = [f" {item}" if re.match(r"-[^=\s]*\s", item) else item for item in argv[:end]]
    return escaped + argv[end:]


def _add_default_command(argv: list[str]) -> list[str]:
    """Prepend `serve --open` if `argv` has no command, as in `outlast --model ...`."""
    if argv and (not argv[0].startswith("--") or argv[0] in ("--help", "--version")):
        return argv
    return ["serve", "--open", *argv]


def main() -> None:
    """Run the command in `sys.argv` and exit with its return value, where None means 0."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    # Make these paths absolute, because resuming a run changes the working directory.
    for name in ("OUTLAST_HOME", "OUTLAST_JOURNAL"):
        location = os.environ.get(name)
        if location and not re.search("://|^:memory:$", location):
            os.environ[name] = str(Path(location).expanduser().absolute())
    configure_log_redaction()
    try:
        with process_tuning.suspend_collection():
            argv = _add_default_command(_escape_leading_dashes(sys.argv[1:]))
            app = create_app(lists_commands=argv in (["--help"], ["-h"]))
            command, bound_arguments, _ = app.parse_args(argv)
        exit_code = command(*bound_arguments.args, **bound_arguments.kwargs)
        sys.stdout.flush()
    except CycloptsError:  # cyclopts has already printed the error
        exit_code = 2
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 141
    except (OutlastError, OSError) as error:
        print(f"outlast: {sanitize_for_terminal(redact_secrets(str(error)))}", file=sys.stderr)
        exit_code = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        exit_code = 130
    sys.exit(exit_code)
