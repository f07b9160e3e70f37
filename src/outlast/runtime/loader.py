"""An agent's identity, and loading that agent in another process.

`Agent(factory=)` and `--agent file.py:name` state the identity. Without them, the call stack gives
the agent's file. A file is loaded without letting it start a run.
"""

import importlib.util
import inspect
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import OutlastError, UsageError
from outlast.core.events import Origin
from outlast.core.run_state import RunState
lazy from outlast.runtime.schedules.schedule import Schedule

ASSISTANT_FACTORY = "outlast.assistant:assistant"
"""The `Origin.factory` of the bundled assistant."""


@dataclass(frozen=True, slots=True)
class LoadedAgent:
    agent: AgentSpec
    deps: Any = None
    """The `deps` with which the script was about to run the agent, unless that has a factory."""


@dataclass(slots=True)
class _LoadState:
    agents: list[LoadedAgent] = field(default_factory=list)
    # The annotation is quoted, or the dataclass would import its module for every agent.
    schedules: "list[Schedule]" = field(default_factory=list)  # noqa: UP037
    is_aborted: bool = False


class _LoadAborted(BaseException):
    """Aborts a script before it writes to a journal. `except Exception` does not catch it."""


_current_load: _LoadState | None = None


def register_loaded_agent(agent: AgentSpec) -> None:
    """Set the `file` of a new agent, and report the agent to the load in progress, if any."""
    if agent.factory is None or get_factory_reference(agent) == ASSISTANT_FACTORY:
        file = _find_defining_file()  # a file that calls `assistant` may pass it arguments
    else:
        file = _get_factory_file(agent.factory)
    vars(agent).update(file=file)
    if _current_load:
        _current_load.agents.append(LoadedAgent(agent))


def register_loaded_schedule(schedule: Schedule) -> str:
    """Report a new schedule to the load in progress, if any, and return its file."""
    if _current_load:
        _current_load.schedules.append(schedule)
    return _find_defining_file()


def get_factory_reference(agent: AgentSpec) -> str:
    """Return the `Origin.factory` of the runs that `agent` starts."""
    factory = agent.factory
    return f"{factory.__module__}:{factory.__name__}" if isinstance(factory, FunctionType) else ""


def _get_factory_file(factory: object) -> str:
    if isinstance(factory, FunctionType) and factory.__qualname__.isidentifier():
        file = Path(inspect.unwrap(factory).__code__.co_filename)
        if file.is_file():
            return str(file.absolute())
    raise UsageError(
        f"`factory` must be a function defined at the top level of a file, got {factory!r}."
    )


def _find_defining_file() -> str:
    """Return the file whose top level is executing, or "" if it cannot create the agent again."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module_globals = frame.f_globals if frame else {}
    file = module_globals.get("__file__") or "<none>"
    # A program that only hosts the agent, such as a web server or pytest, cannot recreate it.
    is_host = module_globals.get("__name__") == "__main__" and (
        module_globals.get("__package__") == "outlast" or _is_installed(Path(file))
    )
    return "" if is_host or file.startswith("<") else str(Path(file).absolute())


def _is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or file.parent == Path(sys.executable).parent


def is_assistant_run(state: RunState) -> bool:
    """Return True if `assistant()` created the agent that started the run."""
    started = state.started
    setup = state.setup if isinstance(state, ConversationState) else None
    if started.origin.factory != ASSISTANT_FACTORY:
        return False
    if setup is None or setup.agent != started.agent:
        return True
    # The upgrade from format 1 infers `factory` from the agent's name, which any agent may have.
    return any(tool.name == "run_command" for tool in setup.tools)


def is_assistant_substitute(agent: AgentSpec, state: RunState) -> bool:
    """Return True if `agent` is the bundled assistant, and the run is that of another agent.

    An assistant that has a `file` is the user's own choice, and never counts.
    """
    is_bundled = get_factory_reference(agent) == ASSISTANT_FACTORY and not agent.file
    return is_bundled and not is_assistant_run(state)


def find_origin_agent(origin: Origin, agent_name: str) -> LoadedAgent:
    """Load the agent that started a run from `origin.file`."""
    has_own_factory = origin.factory != ASSISTANT_FACTORY
    variable = origin.variable or (origin.factory.partition(":")[2] if has_own_factory else "")
    return find_agent(Path(origin.file), variable or agent_name, by_variable=bool(variable))


def abort_if_loading(agent: AgentSpec | None = None, deps: Any = None) -> None:
    if _current_load:
        if agent:
            # The script's deps may be one user's, while a factory builds each run's own.
            _current_load.agents.append(LoadedAgent(agent, None if agent.deps_factory else deps))
        _current_load.is_aborted = True
        raise _LoadAborted


def load_agent(reference: str) -> LoadedAgent:
    """Load `file.py:name`, where `name` is that of a variable, a function or an agent.

    Call it before this process starts any run: all journal writes are aborted during the load.
    """
    path, name = _parse_reference(reference)
    return _record_reference(find_agent(path, name, by_variable=True), path, name)


def load_targets(reference: str, only_schedules: bool = False) -> list[LoadedAgent | Schedule]:
    """Load `reference` like `load_agent`, with the schedules that its file defines or imports.

    A file that has schedules need not have a single agent, and `name` may be a schedule's variable.
    """
    path, name = _parse_reference(reference)
    module, load = _execute_file(path)
    variables = vars(module)
    schedules = [
        schedule
        for schedule in load.schedules
        if (schedule.file and path.samefile(schedule.file))
        or any(value is schedule for value in variables.values())
    ]
    names_schedule = any(variables.get(name) is schedule for schedule in schedules)
    has_several_agents = len({item.agent.name for item in load.agents}) != 1
    if only_schedules or names_schedule or (schedules and not name and has_several_agents):
        return [*schedules]
    loaded = _select_agent(path, module, load, name, by_variable=True)
    return [_record_reference(loaded, path, name), *schedules]


def _parse_reference(reference: str) -> tuple[Path, str]:
    file, separator, name = reference.rpartition(":")
    if not separator or Path(reference).is_file():
        file = reference
        name = ""
    return Path(file).expanduser().absolute(), name


def _record_reference(loaded: LoadedAgent, path: Path, name: str) -> LoadedAgent:
    """Record the reference in the agent, so that a resume loads it the same way."""
    vars(loaded.agent).update(file=str(path), variable=name)
    return loaded


def find_agent(file: Path, name: str, by_variable: bool = False) -> LoadedAgent:
    return _select_agent(file, *_execute_file(file), name, by_variable)


def _execute_file(file: Path) -> tuple[ModuleType, _LoadState]:
    if not file.is_file():
        raise UsageError(f"There is no file {file}. Specify the agent with --agent file.py:name.")
    with _capture_agents(file) as load:
        module = _create_module(file.resolve())
        assert module.__spec__ and module.__spec__.loader
        module.__spec__.loader.exec_module(module)
    return module, load


def _select_agent(
    file: Path, module: ModuleType, load: _LoadState, name: str, by_variable: bool
) -> LoadedAgent:
    target = getattr(module, name, None) if by_variable else None
    if callable(target) and not any(item.agent.name == name for item in load.agents):
        with _capture_agents(file, load):
            target = target()
    matches = [item for item in load.agents if item.agent is target]
    if not matches:
        matches = [item for item in load.agents if item.agent.name == name or not name]
    if isinstance(target, AgentSpec) and not matches:
        return LoadedAgent(target)
    if len({item.agent.name for item in matches}) == 1:
        return matches[-1]
    names = ", ".join(dict.fromkeys(item.agent.name for item in load.agents)) or "none"
    hint = "above its first run" if load.is_aborted else "outside any function or main guard"
    expected = f"agent {name!r}" if name else "single agent"
    raise UsageError(
        f"{file} has no {expected} (it has: {names}). "
        f"Define it {hint}, or specify it with --agent file.py:name."
    )


def _create_module(file: Path) -> ModuleType:
    """Create the module for `file`, with its sibling modules and its package importable."""
    root = file.parent
    parts = [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [
        str(directory) for directory in {file.parent, root} if str(directory) not in sys.path
    ]
    name = ".".join(parts)
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_agent"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)  # type: ignore[arg-type]
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


@contextmanager
def _capture_agents(file: Path, load: _LoadState | None = None) -> Iterator[_LoadState]:
    global _current_load
    _current_load = load = load or _LoadState()
    argv = sys.argv
    stdin = sys.stdin
    sys.argv, sys.stdin = [str(file)], io.StringIO()
    try:
        with redirect_stdout(sys.stderr):
            yield load
    except _LoadAborted:
        pass
    except (Exception, SystemExit) as error:
        # A script without a main guard may go on to read arguments or input, which the load does
        # not provide.
        requires_input = isinstance(error, SystemExit | EOFError) or _reads_argv(error)
        if not (load.is_aborted or (load.agents and requires_input)):
            raise UsageError(_format_load_error(file, error)) from error
    finally:
        _current_load = None
        sys.argv = argv
        sys.stdin = stdin


def _reads_argv(error: BaseException) -> bool:
    return "argv" in (traceback.extract_tb(error.__traceback__)[-1].line or "")


def _format_load_error(file: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if Path(frame.filename) == file.resolve()]
    location = f"{file}, line {line_numbers[-1]}" if line_numbers else file
    type_prefix = "" if isinstance(error, OutlastError) else f"{type(error).__name__}: "
    hint = "Fix the file, or specify another with --agent file.py:name."
    return f"{location}: {type_prefix}{error}\n{hint}"
