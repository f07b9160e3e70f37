"""Configuring the current agent: selecting its models, and opening and refreshing its toolsets."""

from collections.abc import Callable, Sequence
from typing import Protocol

from outlast.core.actions import AgentBinding
from outlast.core.events import AgentSet, Event
from outlast.core.model import LanguageModel
from outlast.core.run_state import RunState
from outlast.journal import codec
from outlast.runtime import control
from outlast.runtime.agent_setup import ToolRegistry, build_agent_binding
from outlast.runtime.dependencies import load_deps
from outlast.runtime.run_session import RunSession


class SetupExecutor(Protocol):
    @property
    def binding(self) -> AgentBinding | None:
        """The current agent with its open tools, or None if it has not been configured."""

    async def configure_agent(self) -> None:
        """Replace `binding`, and journal the setup if it has changed."""

    def is_evaluation_due(self) -> bool:
        """Return True if `evaluate_agent` must run before the next action."""

    async def evaluate_agent(self) -> Sequence[Event]:
        """Reload `deps`, evaluate the functions of the `Context`, and journal any change."""

    def is_refresh_due(self) -> bool:
        """Return True if `refresh_tools` must run before the next model request."""

    async def refresh_tools(self) -> None:
        """Update `binding.tools` from the dynamic toolsets, and journal any change."""


class LiveSetupExecutor:
    """Passes the selected models to `set_models` each time it configures an agent."""

    binding: AgentBinding | None = None
    _registry: ToolRegistry

    def __init__(
        self, session: RunSession, set_models: Callable[[Sequence[LanguageModel]], None]
    ) -> None:
        self._session = session
        self._set_models = set_models
        self._refreshed_step = -1
        self._evaluated_input_seq = 0

    async def configure_agent(self) -> None:
        session = self._session
        state = self._session.log.conversation
        await session.resources.aclose()
        requested_models = state.new_models
        self._evaluated_input_seq = state.last_input_seq
        self.binding, setup, models, self._registry = await build_agent_binding(session, state)
        session.config.inherited_models = models
        self._set_models(models)
        event = codec.round_trip_event(AgentSet(setup))
        has_changed = requested_models or event.setup != state.setup
        # If other models were requested in the meantime, the next action configures again.
        if has_changed and state.new_models == requested_models:
            await session.append(event)
        await self._cancel_disabled_children()

    def is_evaluation_due(self) -> bool:
        session = self._session
        if self._evaluated_input_seq == session.log.state.last_input_seq:
            return False
        return self._registry.is_conditional or session.config.loaded_deps is not None

    async def evaluate_agent(self) -> Sequence[Event]:
        session = self._session
        assert self.binding
        self._evaluated_input_seq = session.log.state.last_input_seq
        await load_deps(session.config, self.binding.agent, session.log)
        await self._update_setup()
        await self._cancel_disabled_children()
        return []

    def is_refresh_due(self) -> bool:
        # Once per step, so that a toolset that changes continually cannot delay the request.
        return self._registry.is_dynamic and self._refreshed_step != self._session.log.state.step

    async def refresh_tools(self) -> None:
        # No call is open before a model request, so no call loses its tool.
        if await self._registry.refresh():
            await self._update_setup()
        self._refreshed_step = self._session.log.state.step

    async def _update_setup(self) -> None:
        session = self._session
        state = session.log.conversation
        await self._registry.evaluate_conditions(session)
        assert self.binding and state.setup
        self.binding.tools, setup = self._registry.bind(state, state.setup)
        event = codec.round_trip_event(AgentSet(setup))

        def select_events(latest: RunState) -> list[Event]:
            session.verify_ownership(latest)
            # AgentSet would clear a pending model change, which also journals the tools.
            is_due = state.is_active and not state.new_models and event.setup != state.setup
            return [event] if is_due else []

        await session.log.commit(select_events)

    async def _cancel_disabled_children(self) -> None:
        """Cancel the idle sub-agent runs whose tool is disabled, since nothing will drive them."""
        session = self._session
        assert self.binding
        for call in session.log.state.open_calls:
            is_disabled = call.tool_call.name not in self.binding.tools
            if call.child and is_disabled and call.id not in session.active_tasks:
                await control.cancel_run(session.engine, session.engine.get_log(call.child))
