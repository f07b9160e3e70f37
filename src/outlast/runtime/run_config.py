"""The configuration of a run that is held in memory and not journaled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outlast.core.actions import Budget
from outlast.core.agent import AgentSpec
from outlast.core.model import LanguageModel
from outlast.runtime.model_registry import ModelRegistry
from outlast.system import redaction
lazy from outlast.runtime.run_session import RunSession

# An alias is evaluated lazily, whereas a dataclass resolves the names in its annotations.
type _OptionalSession = RunSession | None

WITHOUT_DEPS = object()
"""As `deps`: the user has chosen to continue a run without the `deps` that it was started with."""


class LoadedDeps(NamedTuple):
    value: Any
    factory: object
    version: tuple[str, int, int]
    """The run's id, `owner_seq` and `last_input_seq` when `factory` was called."""


@dataclass(slots=True)
class RunConfig:
    agent: AgentSpec
    deps: Any = None
    """The caller's or the parent run's `deps`. User code receives `active_deps`."""
    models: Sequence[LanguageModel] = ()
    """The caller's models for this run. Instances retain their API keys; the journal does not."""
    inherited_models: Sequence[LanguageModel] = ()
    """A parent's models, or those in use before a handoff, for an agent that names none."""
    is_streaming: bool = True
    """False if the run cannot have a watcher, so replies need not be streamed."""
    root_id: str | None = None
    """For a sub-agent, the id of the root run."""
    fencing_token: tuple[float, int] | None = None
    budget: Budget = field(default_factory=Budget)
    """A sub-agent's share of its parent's budget."""
    error: BaseException | None = None
    """The exception that ended the latest drive, if any."""
    instance_id: str = ""
    """The `Overridden.instance_id` that `models` belong to, if any."""
    registry: ModelRegistry = field(default_factory=ModelRegistry)
    """The engine replaces it with its own."""
    is_deps_waived: bool = False
    replaced_factory: object = None
    """The `deps_factory` that is not called if `deps` is set: the agent's, or the parent run's."""
    loaded_deps: LoadedDeps | None = None
    agent_session: _OptionalSession = None
    """For a program, the session of the agent that wrote it."""

    @property
    def active_deps(self) -> Any:
        return self.loaded_deps.value if self.loaded_deps else self.deps

    @property
    def active_factory(self) -> object:
        """The `deps_factory` that `active_deps` came from, or replaces."""
        return self.loaded_deps.factory if self.loaded_deps else self.replaced_factory

    def __post_init__(self) -> None:
        if self.deps is WITHOUT_DEPS:
            self.deps = None
            self.is_deps_waived = True
        if self.root_id is None:
            self.replaced_factory = self.agent.deps_factory
            # Register secrets for redaction before any run is driven.
            redaction.register_configured_secrets()
