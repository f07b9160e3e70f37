"""The `run`, `resume`, `send`, `signal` and `fork` commands."""

import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from outlast.cli.follow import follow_run, report_result
from outlast.cli.options import (
    DEFAULT_ASSISTANT_OPTIONS,
    AgentOption,
    AgentOverrideOption,
    AssistantOptions,
    FileOption,
    ImageOption,
    JsonOption,
    MetadataOption,
    ModelOption,
    RunId,
    parse_metadata,
)
from outlast.cli.output import print_status, protect_json_output
from outlast.cli.resolution import (
    apply_run_command,
    create_models,
    find_run,
    get_root_run,
    load_run_agent,
    resolve_agent,
)
from outlast.core.agent import AgentSpec
from outlast.core.errors import UnknownRunError, UsageError
from outlast.core.files import File
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.sync_api import Run, Runtime
from outlast.runtime.validation import MAX_PROMPT_LENGTH


def run_agent(
    *prompt: str,
    agent: AgentOption = None,
    model: ModelOption = None,
    assistant: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
    id: str | None = None,
    metadata: MetadataOption = None,
    file: FileOption = None,
    image: ImageOption = None,
    json: JsonOption = False,
) -> int:
    """Run an agent on a prompt.

    Args:
        prompt: What to do, or a workflow's input as JSON or text.
            With none, or with `-` as an argument, standard input is read.
        id: The run's id. Repeating a command that has one continues that run.
    """
    models = create_models(model)
    files = _read_files(file, image)
    loaded = resolve_agent(agent, assistant, can_prompt=not json)
    run_input = _read_input(loaded.agent, prompt)
    with protect_json_output(json), Runtime() as runtime:
        last_seq = _get_last_seq(runtime, id)
        run = runtime.start(
            loaded.agent,
            run_input,
            id,
            loaded.deps,
            files=files,
            model=models,
            metadata=parse_metadata(metadata),
            replay=False,
        )
        result = follow_run(run, last_seq, json)
    return report_result(result, json)


def resume_run(
    id: str | None = None,
    /,
    *,
    agent: AgentOverrideOption = None,
    model: ModelOption = None,
    json: JsonOption = False,
) -> int:
    """Continue a run.

    Args:
        id: The run's id, or a unique prefix. The default is the latest interrupted run.
    """
    models = create_models(model)
    with protect_json_output(json), Runtime() as runtime:
        run = get_root_run(
            runtime, _find_latest_interrupted_run(runtime) if id is None else find_run(runtime, id)
        )
        last_seq = run.state().seq
        if run.status != "completed":
            loaded = load_run_agent(run, agent)
            run = runtime.resume(loaded.agent, run.id, loaded.deps, model=models)
        result = follow_run(run, last_seq, json)
    return report_result(result, json)


def send_message(
    id: RunId,
    /,
    *text: str,
    agent: AgentOverrideOption = None,
    model: ModelOption = None,
    file: FileOption = None,
    image: ImageOption = None,
    json: JsonOption = False,
) -> int:
    """Send a run a message.

    Args:
        text: The message. With none, or with `-` as an argument, standard input is read.
    """
    message = _read_text(text)
    models = create_models(model)
    files = _read_files(file, image)
    with protect_json_output(json), Runtime() as runtime:
        run = get_root_run(runtime, find_run(runtime, id))
        last_seq = run.state().seq
        run = apply_run_command(
            runtime, run, agent, lambda run: run.send(message, files=files, model=models)
        )
        result = follow_run(run, last_seq, json)
    return report_result(result, json)


def send_signal(
    id: RunId,
    name: str,
    value: str = "null",
    /,
    *,
    idempotency_key: str | None = None,
    agent: AgentOverrideOption = None,
    json: JsonOption = False,
) -> int:
    """Send a workflow a signal, and continue the run if it waits for that signal.

    Args:
        name: The name that the workflow passes to `wait_for_signal`.
        value: JSON, or else text. With `-`, standard input is read.
        idempotency_key: A repeat with the same name and key adds nothing.
    """
    signal_value = _parse_signal_value(_read_text((value,)))
    with protect_json_output(json), Runtime() as runtime:
        target_run = find_run(runtime, id)
        run = get_root_run(runtime, target_run)
        last_seq = run.state().seq
        target_run.signal(name, signal_value, idempotency_key=idempotency_key)
        print_status(f"Run {target_run.id} has signal {name}.")
        if run.status == "queued" and not runtime.temporal:
            try:
                loaded = load_run_agent(run, agent)
                run = runtime.resume(loaded.agent, run.id, loaded.deps)
            except UsageError as error:
                print_status(f"It stays queued for a process that serves it. {error}", "yellow")
        result = follow_run(run, last_seq, json, through_timers=False)
    exit_code = report_result(result, json)
    return 0 if result.status == "queued" else exit_code


def fork_run(
    id: RunId,
    /,
    step: int,
    message: str | None = None,
    *,
    model: ModelOption = None,
    instructions: str | None = None,
    agent: AgentOverrideOption = None,
    json: JsonOption = False,
) -> int:
    """Continue from an earlier step, as a new run.

    Args:
        step: How many steps to keep. `outlast show` numbers them.
        message: A message to continue with. At step 0 it replaces the prompt or the input.
        instructions: Instructions that replace the agent's.
    """
    models = create_models(model)
    with protect_json_output(json), Runtime() as runtime:
        source_run = find_run(runtime, id)
        loaded = load_run_agent(source_run, agent)
        forked_run = runtime.get(source_run.id, loaded.agent, loaded.deps).fork(
            step, message, models, instructions
        )
        fork_seq = max(event.seq for event in forked_run.history() if event.type == "run_forked")
        result = follow_run(forked_run, fork_seq - 1, json)
    return report_result(result, json)


def _parse_signal_value(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except ValueError as error:
        if text.startswith(("{", "[")):
            raise UsageError(
                f"The signal's value is not valid JSON ({error}). Correct it."
            ) from None
        return text


def _read_input(agent: AgentSpec, arguments: tuple[str, ...]) -> object:
    if not isinstance(agent, WorkflowSpec):
        return _read_text(arguments)
    if not arguments:
        with suppress(UsageError):
            agent.encode_input(None)
            return None  # its input is optional, so standard input is read only for `-`
    return agent.parse_input(_read_text(arguments))


def _read_text(arguments: tuple[str, ...]) -> str:
    def read_stdin() -> str:
        text = sys.stdin.read(MAX_PROMPT_LENGTH + 1)
        if len(text) > MAX_PROMPT_LENGTH:
            raise UsageError(
                f"Standard input has over {MAX_PROMPT_LENGTH:,} characters. Name a file instead."
            )
        return text.removeprefix("\ufeff").strip()

    if not arguments and sys.stdin.isatty():
        raise UsageError("No text was provided. Pass it as an argument, or on standard input.")
    return " ".join(
        read_stdin() if argument == "-" else argument for argument in arguments or ["-"]
    ).strip()


def _read_files(paths: list[Path] | None, image_paths: list[Path] | None) -> list[File]:
    files = [File.from_path(path) for path in paths or ()]
    for path in image_paths or ():
        image = File(File.from_path(path).data) if path.is_file() else None
        if not (image and image.is_image):
            raise UsageError(f"--image {path} is not an image file. Pass a PNG, JPEG, GIF or WebP.")
        files.append(image)
    return files


def _get_last_seq(runtime: Runtime, run_id: str | None) -> int:
    try:
        return runtime.get(run_id).state().seq if run_id else 0
    except UnknownRunError:
        return 0


def _find_latest_interrupted_run(runtime: Runtime) -> Run:
    candidates = runtime.list(status="interrupted") or runtime.list(status="queued")
    if not candidates:
        raise UsageError("No run is interrupted. To resume another, pass its id: `outlast runs`.")
    return runtime.get(max(candidates, key=lambda info: info.updated).id)
