"""Guardrails that make the embedded model read a file first, and run no forbidden program."""

import os
from collections.abc import Sequence
from pathlib import Path

from outlast.assistant.guidance.task_state import is_forbidden_call
from outlast.assistant.parsing.file_names import find_file_names
from outlast.core.guardrails import Verdict
from outlast.core.messages import ModelTurn, ToolCall, Turn, collect_call_results
from outlast.core.tool import Context
from outlast.models.model import is_embedded_spec
from outlast.tools.workspaces.record import get_workspace_record

_MAX_LISTED_FILES = 3


def list_mentioned_files(message: str, context: Context) -> Verdict | None:
    """Tell the embedded model which of the files mentioned in `message` exist."""
    names = find_file_names(message)
    if paths := [name for name in names if _is_guarded_file(name, context)][:_MAX_LISTED_FILES]:
        return Verdict("revise", f"In the workspace: {', '.join(paths)}", paths=paths)
    return None


def check_embedded_call(call: ToolCall, context: Context) -> str | None:
    """Reject a run that the user forbade, and the first attempt to overwrite an unread file."""
    if is_forbidden_call(call):
        return "The user asked not to run it."
    name = str(call.arguments.get("path", ""))
    if (
        call.name != "write_file"
        or not _is_guarded_file(name, context)
        or _has_seen_file(context.history, name)
    ):
        return None
    return f"{name} exists already. Read all of it with read_file before you replace it."


def _is_guarded_file(name: str, context: Context) -> bool:
    """Return True if `name` is a workspace file and the model is the embedded one.

    Other models read files without being prompted.
    """
    if not context.scope or not is_embedded_model(context.scope.model, context.history):
        return False
    workspace = get_workspace_record(context.scope.internal.notes)
    if not workspace:
        return False
    path = Path(os.path.normpath(workspace.root / name))
    return path.is_relative_to(workspace.root) and os.path.isfile(path)  # noqa: PTH113 (it never raises)


def is_embedded_model(primary_spec: str, history: Sequence[Turn]) -> bool:
    """Return True if the embedded model is the primary model, or replied last as a fallback."""
    reply_models = (turn.reply.model for turn in reversed(history) if isinstance(turn, ModelTurn))
    return is_embedded_spec(primary_spec) or is_embedded_spec(next(reply_models, ""))


def _has_seen_file(history: Sequence[Turn], path: str) -> bool:
    """Return True if an earlier call named or created `path`. A partial read does not count."""
    name = Path(path).name
    for result in collect_call_results(history):
        details = result.details or {}
        changes = [details[key] for key in ("path", "changed", "diff") if key in details]
        if "next_line" not in details and name in f"{result.call.arguments}{changes}":
            return True
    return False
