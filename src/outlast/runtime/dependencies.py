"""Building a run's `deps` from its metadata, with `Agent(deps_factory=)`."""

from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.metadata import Metadata
from outlast.runtime.executors.user_errors import call_agent_function
from outlast.runtime.run_config import LoadedDeps, RunConfig
from outlast.runtime.run_log import RunLog


def get_factory_owner(config: RunConfig, agent: AgentSpec) -> AgentSpec | None:
    """Return the agent whose `deps_factory` supplies `agent`, or None if `config.deps` does.

    After a handoff, an agent without a factory uses that of the run's first agent.
    """
    owner = agent if agent.deps_factory else config.agent
    is_replaced = config.deps is not None and owner.deps_factory == config.replaced_factory
    return None if is_replaced or not owner.deps_factory else owner


async def load_deps(config: RunConfig, agent: AgentSpec, log: RunLog) -> None:
    """Update `config.active_deps` for `agent`. A factory is called once per drive and input."""
    owner = get_factory_owner(config, agent)
    if owner is None:
        config.loaded_deps = None
        return
    version = log.id, log.state.owner_seq, log.state.last_input_seq
    loaded = config.loaded_deps
    if not (loaded and loaded.factory == owner.deps_factory and loaded.version == version):
        value = await call_deps_factory(owner, log.info.metadata)
        config.loaded_deps = LoadedDeps(value, owner.deps_factory, version)


async def call_deps_factory(agent: AgentSpec, metadata: Metadata) -> Any:
    """Return the result of the agent's `deps_factory`, or None if it has none."""
    if agent.deps_factory is None:
        return None
    role = f"the deps_factory of agent '{agent.name}'"
    return await call_agent_function(role, agent.deps_factory, metadata)
