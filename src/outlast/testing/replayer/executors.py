"""Executors that take their outcomes from a recorded run."""

import dataclasses
from collections.abc import Collection, Sequence
from itertools import filterfalse

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, RequestModel, ValidatedCall
from outlast.core.builtin_tools import ReadResult, SubAgent
from outlast.core.compaction import Compaction
from outlast.journal import codec
from outlast.runtime.agent_setup import ToolRegistry, build_agent_binding
from outlast.runtime.dependencies import load_deps
from outlast.runtime.executors.tool import ToolExecutor
from outlast.runtime.model_selection import describe_models
from outlast.testing.replayer.diff import diff_setups
from outlast.testing.replayer.session import ReplaySession, is_external
from outlast.testing.scripted_model import ScriptedModel


class ReplayModelExecutor:
    """Returns the recorded reply. If the recording has none, a `Notice` reports the difference."""

    def __init__(self, session: ReplaySession) -> None:
        self._session = session

    async def request_reply(self, action: RequestModel, binding: AgentBinding) -> Sequence[e.Event]:
        event = self._session.get_next_event()
        # The provider may have rejected the request as too long, or the reply as malformed.
        is_malformed = isinstance(event, e.Nudged) and event.cause == "mistake"
        is_outcome = isinstance(event, e.ModelReplied | e.Compacted) or is_malformed
        return [event if is_outcome else e.Notice("asks the model")]

    async def compact_history(self, action: Compaction, binding: AgentBinding) -> Sequence[e.Event]:
        event = self._session.get_next_event()
        return [event if isinstance(event, e.Compacted) else e.Notice("compacts the history")]


class ReplayToolExecutor:
    """Executes `read_result` and the tools in `live_tools`. Other calls get the recorded event."""

    def __init__(
        self, session: ReplaySession, live_tools: Collection[str], live_executor: ToolExecutor
    ) -> None:
        self._session = session
        self._live_tools = live_tools
        self._live_executor = live_executor

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[e.Event]:
        event = self._session.get_next_event()
        tool = validated_call.tool
        has_completed = isinstance(event, e.ToolFinished) and event.outcome in ("ok", "error")
        is_live = validated_call.call.name in self._live_tools and not isinstance(tool, SubAgent)
        if not (has_completed and (is_live or isinstance(tool, ReadResult))):
            return [event]
        # Only the recorded call's last attempt is executed, from the start of the function.
        call = dataclasses.replace(
            validated_call.call, failures=tool.retries, is_tool_suspended=False
        )
        return await self._live_executor.execute_call(
            ValidatedCall(call, tool, validated_call.arguments), binding
        )


class ReplaySetupExecutor:
    """Opens the agent's real toolsets, and compares each setup with the recorded one."""

    _registry: ToolRegistry

    def __init__(self, session: ReplaySession) -> None:
        self._session = session
        self._state = session.log.conversation
        self._binding: AgentBinding | None = None
        self._owner_seq = 0
        self._evaluated_input_seq = 0

    @property
    def binding(self) -> AgentBinding | None:
        """None after a recorded resume, since each new owner configured the agent again."""
        return self._binding if self._owner_seq == self._state.owner_seq else None

    async def configure_agent(self) -> None:
        session = self._session
        config = self._session.config
        if self._was_configured_later() and await session.apply_intervening_event():
            return
        event = session.get_next_event()
        recorded = event.setup if isinstance(event, e.AgentSet) else self._state.setup
        if not recorded:
            raise session.build_difference(f"the record has no setup before: {event}")
        name = self._state.started.agent
        if name != config.agent.name:
            raise session.build_difference(f"the record is of '{name}', not '{config.agent.name}'.")
        await session.resources.aclose()
        config.models = [ScriptedModel(window=recorded.window) for _ in recorded.models]
        # A toolset may select its tools by the models' specs.
        for model, description in zip(config.models, recorded.models, strict=True):
            model.spec = description["spec"]
        offline_state = dataclasses.replace(self._state, new_models=describe_models(config.models))
        self._binding, _, _, self._registry = await build_agent_binding(session, offline_state)
        self._owner_seq = self._state.owner_seq
        self._evaluated_input_seq = self._state.last_input_seq
        self._compare_setups(recorded)
        if isinstance(event, e.AgentSet):
            await session.advance()

    def _was_configured_later(self) -> bool:
        """Return False if the setup was unchanged, and so made at once without being journaled."""
        for event in self._session.iter_remaining_events():
            if isinstance(event, e.AgentSet | e.RunResumed | e.CancelRequested):
                return True
            if not is_external(event):
                return False
        return True

    def is_evaluation_due(self) -> bool:
        if not (self._registry.is_conditional or self._session.config.loaded_deps):
            return False
        if self._evaluated_input_seq != self._state.last_input_seq:
            return True
        # The recorded driver may have evaluated again, for an input that arrived meanwhile.
        return not (self._registry.is_dynamic or self._state.new_models) and self._is_setup_next()

    async def evaluate_agent(self) -> Sequence[e.Event]:
        """The session defers this until the next recorded event is the agent's own."""
        session = self._session
        assert self._binding and self._state.setup
        self._evaluated_input_seq = self._state.last_input_seq
        if self._state.new_models:  # the next recorded setup belongs to `configure_agent`
            return []
        await load_deps(session.config, self._binding.agent, session.log)
        event = session.get_next_event()
        if isinstance(event, e.AgentSet):
            await self.refresh_tools()
        else:
            await self._registry.evaluate_conditions(session)
            self._compare_setups(self._state.setup)
        return []

    def is_refresh_due(self) -> bool:
        # Only where the recording has a change, since a change's timing need not be repeatable.
        return self._registry.is_dynamic and self._is_setup_next()

    def _is_setup_next(self) -> bool:
        agent_events = filterfalse(is_external, self._session.iter_remaining_events())
        return isinstance(next(agent_events, None), e.AgentSet)

    async def refresh_tools(self) -> None:
        if await self._session.apply_intervening_event():
            return
        event = self._session.get_next_event()
        assert isinstance(event, e.AgentSet)
        await self._registry.refresh()
        await self._registry.evaluate_conditions(self._session)
        self._compare_setups(event.setup)
        await self._session.advance()

    def _compare_setups(self, recorded: e.Setup) -> None:
        """Bind the agent's tools, and raise `Difference` unless they fit `recorded`.

        What changed during the recorded run, such as a user's role, does not change again in a
        replay. So a function of the `Context` may give any result that it gave in that run.
        """
        assert self._binding
        registry = self._registry
        tool_changes = self._session.tool_changes
        versions = tool_changes.list_setups(recorded.agent)
        for item in registry.conditional_tools:
            name = item.spec.name
            if len({_has_tool(version, name) for version in versions}) > 1:
                registry.disabled_names.discard(name)
                if not _has_tool(recorded, name):
                    registry.disabled_names.add(name)
        self._binding.tools, setup = registry.bind(self._state, recorded)
        instructions = self._state.instructions_override
        if instructions is None:
            instructions = codec.sanitize_value(registry.instructions)
        setup = tool_changes.restore_program_tools(self._binding, setup, recorded)
        if registry.is_dynamic:
            setup = tool_changes.apply(self._binding, setup, recorded, instructions)
        message = diff_setups(recorded, setup, instructions)
        if message and callable(self._binding.agent.instructions):
            alternatives = (replace(recorded, instructions=item.instructions) for item in versions)
            if not all(diff_setups(item, setup, instructions) for item in alternatives):
                return
        if message:
            raise self._session.build_difference(message)


def _has_tool(setup: e.Setup, name: str) -> bool:
    return any(spec.name == name for spec in setup.tools)
