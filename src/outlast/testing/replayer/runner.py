"""`replay`, which uses an exported run as a regression test of the current agent."""

import os
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outlast.core import events as e
from outlast.core.agent import AgentSpec
from outlast.core.errors import UsageError
from outlast.core.result import Result
from outlast.journal import open_journal
from outlast.runtime.engine import Engine
from outlast.runtime.export import EventsByRunId, read_export
from outlast.runtime.run_config import RunConfig
from outlast.system.event_loop import block_on
from outlast.testing.replayer.diff import Difference
from outlast.testing.replayer.driver import replay_run

File = str | os.PathLike[str]


def replay(
    agent: AgentSpec | File,
    file: File | AgentSpec,
    *,
    run_tools: bool | Collection[str] = False,
    deps: Any = None,
) -> Result:
    """Raise AssertionError at the first step where an agent or workflow differs from an export.

    Args:
        file: The output of `outlast export`, which supplies the model's replies.
        run_tools: The names of the tools and steps to execute and compare, or True for all. Others
            return their recorded results, so by default no side effect is repeated.
    """
    __tracebackhide__ = True
    if isinstance(file, AgentSpec):
        agent, file = file, agent
    if not (isinstance(agent, AgentSpec) and isinstance(file, str | os.PathLike)):
        raise UsageError(
            "replay(agent, file) requires an Agent and the path of an export, "
            f"got {type(agent).__name__} and {type(file).__name__}."
        )
    runs = read_export(Path(file))
    setups = [
        event.setup for events in runs.values() for event in events if isinstance(event, e.AgentSet)
    ]
    names = {tool.name for setup in setups for tool in setup.tools}
    names |= {
        event.name
        for events in runs.values()
        for event in events
        if isinstance(event, e.StepScheduled) and event.kind == "function"
    }
    if isinstance(run_tools, bool):
        live_tools = names if run_tools else set()
    else:
        live_tools = {run_tools} if isinstance(run_tools, str) else {*run_tools}
    if unknown := live_tools - names:
        raise UsageError(f"{file} has no tool {min(unknown)!r}. It has {sorted(names)}.")
    try:
        with TemporaryDirectory(prefix="outlast-replay-") as directory:
            return block_on(
                _replay_export(
                    RunConfig(agent, deps, is_streaming=False), runs, live_tools, Path(directory)
                )
            )
    except Difference as difference:
        raise AssertionError(f"{file}: {difference}") from difference.__cause__


async def _replay_export(
    config: RunConfig, runs: EventsByRunId, live_tools: set[str], directory: Path
) -> Result:
    engine = Engine(await open_journal(str(directory / "journal.db")))
    try:
        state = await replay_run(engine, next(iter(runs)), config, runs, live_tools)
        return Result.of(state, "interrupted" if state.is_active else state.status, config.agent)
    finally:
        await engine.close(wait=False)
