"""The options that every way of starting a run accepts, and the event that records them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from outlast.core import events as e
from outlast.core.agent import ModelChoice
from outlast.core.errors import UsageError
from outlast.core.files import File
from outlast.core.metadata import Metadata
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.loader import get_factory_reference
from outlast.runtime.run_config import RunConfig
from outlast.runtime.validation import prepare_message, validate_metadata
lazy from outlast.models.chat_completions import parse_messages


class StartOptions(TypedDict, total=False):
    """The keyword arguments that `run`, `start` and `send` share."""

    files: Sequence[File]
    """PDFs, images and text files for the message."""
    images: Sequence[File]
    history: Sequence[Mapping[str, Any]] | None
    """Chat Completions messages that precede the first message. `send` uses them only then."""
    model: ModelChoice | None
    """Overrides the agent's model for this run."""
    metadata: Metadata | None
    """A JSON object that identifies the caller. It is journaled and indexed."""
    attachments: e.Attachments | None
    """The server's record of the files that it has appended to the prompt."""


class RunOptions(StartOptions, total=False):
    """The keyword arguments of a runtime's `run` and `start`, which also take a workflow."""

    input: Any
    """A workflow's input, in place of `prompt`."""


_OPTION_NAMES = StartOptions.__optional_keys__


async def build_start_event(
    config: RunConfig, prompt: Any, owner: str, options: StartOptions
) -> e.RunStarted:
    """Validate `prompt` and `options`, and return the first event of a run."""
    if isinstance(config.agent, WorkflowSpec) and prompt is None:
        options = cast(RunOptions, options.copy())
        prompt = options.pop("input", None)
    if unknown_names := options.keys() - _OPTION_NAMES:
        raise TypeError(
            f"Unexpected keyword argument {min(unknown_names)!r}. "
            f"The options of a run are: {', '.join(sorted(_OPTION_NAMES))}."
        )
    agent = config.agent
    has_deps = config.deps is not None
    factory = get_factory_reference(agent)
    origin = e.Origin(
        agent.file, agent.variable, _get_working_directory(), owner, has_deps, factory
    )
    metadata = validate_metadata(options.get("metadata"))
    if isinstance(agent, WorkflowSpec):
        if names := [name for name, value in options.items() if value and name != "metadata"]:
            raise UsageError(
                f"Workflow '{agent.name}' has no model, so it takes no `{names[0]}`. Pass the "
                "value in its input, or to the agents that it runs."
            )
        text = agent.encode_input(prompt)
        return e.RunStarted(agent.name, text, (), origin, metadata=metadata, is_workflow=True)
    prompt, files, attachments = await prepare_message(
        prompt, options.get("images", ()), options.get("files", ()), options.get("attachments")
    )
    history = options.get("history")
    return e.RunStarted(
        agent.name,
        prompt,
        files,
        origin,
        attachments=attachments,
        metadata=metadata,
        history=[] if history is None else await parse_messages(history, "history"),
    )


def _get_working_directory() -> str:
    try:
        return str(Path.cwd())
    # The working directory was removed. A run does not depend on it.
    except FileNotFoundError:
        return "."
