"""Resolution of command-line arguments to runs, agents and models."""

import os
from collections.abc import Callable
from pathlib import Path

from outlast.cli import process_tuning
from outlast.cli.options import ASSISTANT_FLAGS, DEFAULT_ASSISTANT_OPTIONS, AssistantOptions
from outlast.cli.output import is_interactive, print_status
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.text import truncate_to_line
from outlast.models import Model
from outlast.runtime.configured_model import create_configured_model
from outlast.runtime.loader import (
    LoadedAgent,
    find_origin_agent,
    is_assistant_run,
    load_agent,
    load_targets,
)
from outlast.runtime.run_config import WITHOUT_DEPS
from outlast.runtime.schedules.schedule import Schedule
from outlast.runtime.sync_api import Run, Runtime
from outlast.system import import_guard
from outlast.system.imports import import_without_collection
from outlast.tools.workspaces.record import get_workspace_record
lazy from outlast.assistant import assistant
lazy from outlast.runtime.serving import Target, Targets


def find_run(runtime: Runtime, reference: str) -> Run:
    """Return the run whose id is `reference`, or the only one whose id starts with it."""
    try:
        return runtime.get(reference)
    except UnknownRunError:
        matching_ids = [info.id for info in runtime.list(6, prefix=reference)] if reference else []
        if not matching_ids:
            raise
    if len(matching_ids) > 1:
        raise UsageError(
            f"Several runs start with '{truncate_to_line(reference)}': {', '.join(matching_ids)}. "
            "Use a longer prefix."
        )
    return runtime.get(matching_ids[0])


def get_root_run(runtime: Runtime, run: Run) -> Run:
    """Return the root of `run`'s tree, through which a sub-agent's run is driven."""
    while parent := run.info().parent:
        run = runtime.get(parent)
    return run


def create_models(specs: list[str] | None) -> list[Model] | None:
    return [create_configured_model(spec) for spec in specs] if specs else None


def resolve_agent(
    reference: str | None,
    options: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
    can_prompt: bool = False,
) -> LoadedAgent:
    """Load the agent that `reference` names, or create the assistant if it is None.

    `can_prompt` means that the command asks for the answer to a question, given a terminal.
    """
    if reference is None:
        share = options.share or ()
        for path in share:
            if not path.expanduser().exists():
                raise UsageError(f"--share {path} does not exist. Pass a file or a directory.")
        interactive = True if can_prompt and is_interactive() else None
        import_without_collection("outlast.assistant")
        return LoadedAgent(
            assistant(
                options.workspace,
                share=share,
                unconfined=options.unconfined,
                interactive=interactive,
            )
        )
    _prepare_user_code(options)
    return load_agent(reference)


def _prepare_user_code(options: AssistantOptions) -> None:
    if options != DEFAULT_ASSISTANT_OPTIONS:
        raise UsageError(
            f"{ASSISTANT_FLAGS} are for the assistant. "
            "For your own agent, add `outlast.tools.workspace(path)` to its tools."
        )
    process_tuning.enable_collection_at_exit()


def resolve_targets(references: list[str] | None, options: AssistantOptions) -> list[Target]:
    """Load the agents that `references` name, and their files' schedules, or else the assistant."""
    if not references:
        return [resolve_agent(None, options)]
    _prepare_user_code(options)
    targets: dict[object, Target] = {}
    for reference in dict.fromkeys(references):
        loaded_keys = set(targets)
        for target in load_targets(reference):
            # A file that has two references is loaded twice, and so defines its schedules twice.
            key = (target.file, target.name) if isinstance(target, Schedule) else id(target)
            if key not in loaded_keys:
                targets[id(target) if key in targets else key] = target
    return list(targets.values())


def format_targets(targets: Targets) -> str:
    return ", ".join([*targets.agents, *(f"schedule {name}" for name in targets.schedules)])


def load_run_agent(run: Run, reference: str | None, can_prompt: bool = False) -> LoadedAgent:
    """Load the agent of `run`, and change to the directory in which the run started."""
    state = run.state()
    started = state.started
    origin = started.origin
    workspace = get_workspace_record(state.notes)
    if reference:
        reference = str(Path(reference).expanduser().absolute())
    elif not origin.file and is_assistant_run(state):
        shared_paths = [
            path for path in map(Path, workspace.share if workspace else ()) if path.exists()
        ]
        return resolve_agent(None, AssistantOptions(share=shared_paths), can_prompt)
    elif not origin.file:
        raise UsageError(
            f"The agent '{started.agent}' of run {run.id} was not defined in a file that can be "
            "loaded. Name it with --agent file.py:name, or resume the run from Python."
        )
    if Path(origin.folder).is_dir():
        os.chdir(origin.folder)
    elif not reference:
        raise UsageError(
            f"Run {run.id} started in {origin.folder}, which no longer exists. "
            "Restore it, or continue in the current directory with --agent file.py:name."
        )
    if workspace:
        import_guard.block_imports_from(workspace.root, additional_paths=[reference or origin.file])
    if reference:
        loaded = resolve_agent(reference)
        if origin.has_deps and loaded.deps is None and not loaded.agent.deps_factory:
            print_status(
                f"Run {run.id} was started with `deps`. --agent continues without them.", "yellow"
            )
            return LoadedAgent(loaded.agent, WITHOUT_DEPS)
        return loaded
    process_tuning.enable_collection_at_exit()
    loaded = find_origin_agent(origin, started.agent)
    if origin.has_deps and loaded.deps is None and not loaded.agent.deps_factory:
        raise UsageError(
            f"Run {run.id} was started with `deps`, which only your own code can provide. "
            "Continue it from Python, with runtime.resume(agent, id, deps=...), "
            "or continue without them with --agent file.py:name."
        )
    return loaded


def apply_run_command(
    runtime: Runtime, run: Run, reference: str | None, command: Callable[[Run], None]
) -> Run:
    """Apply `command` to `run`, and ensure that the run has a driver.

    The agent is not loaded if another process drives the run.
    """
    if not reference and (runtime.temporal or run.status == "running"):
        command(run)
        if runtime.temporal or run.status != "queued":
            return run
        loaded = load_run_agent(run, None)  # its driver exited before it saw the command
        return runtime.resume(loaded.agent, run.id, loaded.deps)
    loaded = load_run_agent(run, reference)
    run = runtime.get(run.id, loaded.agent, loaded.deps)
    command(run)
    return run
