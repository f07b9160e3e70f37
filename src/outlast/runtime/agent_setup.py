"""Preparation of an agent for a run: selecting its models and opening its toolsets."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import count

from msgspec.structs import replace

from outlast.core.actions import AgentBinding
from outlast.core.agent import AgentSpec, coerce_to_tool
from outlast.core.builtin_tools import read_result
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import OutlastError
from outlast.core.events import Setup
from outlast.core.model import LanguageModel
from outlast.core.run_state import RunState
from outlast.core.tool import Context, Tool, tool
from outlast.core.tool_calls import require_tools
from outlast.core.tool_choice import validate_tool_choice
from outlast.core.toolset import Kit, Toolset, open_toolsets
from outlast.runtime.dependencies import load_deps
from outlast.runtime.executors.context import create_context, create_scope
from outlast.runtime.executors.user_errors import call_agent_function, format_function
from outlast.runtime.model_selection import describe_models, resolve_models, to_model_list
from outlast.runtime.run_session import RunSession
lazy from outlast.core.reply_guide import ReplyGuide


def validate_resume_agent(agent: AgentSpec, state: RunState) -> None:
    """Raise UsageError, before any write, if `agent` is known to lack a tool that the run needs."""
    agent = agent.get_agent_by_name(state.agent)
    if not any(isinstance(item, Toolset) for item in agent.tools):
        tools = [item for item in agent.tools if isinstance(item, Tool)]
        require_tools(state, agent.index_tools_by_name([*tools, *agent.handoff_tools]))


class ToolRegistry:
    """An agent's tools and the current `Kit` of each of its open toolsets, in the agent's order."""

    def __init__(self, agent: AgentSpec, entries: Iterable[Tool | Kit]) -> None:
        self._agent = agent
        flattened_entries = list(_flatten_entries(entries))
        self._entries = [entry for entry, _ in flattened_entries]
        self._deferred_indexes = [
            index for index, (_, is_deferred) in enumerate(flattened_entries) if is_deferred
        ]
        self._refreshers = {
            index: entry.refresh
            for index, entry in enumerate(self._entries)
            if isinstance(entry, Kit) and entry.refresh
        }

        self._groups = self._collect_tools()
        self.instructions = agent.instructions if isinstance(agent.instructions, str) else ""
        """The agent's own instructions. `evaluate_conditions` sets those of a function."""
        self.conditional_tools = self._find_conditional_tools()
        self.disabled_names: set[str] = set()
        """The names of the `conditional_tools` that `evaluate_conditions` found disabled."""

    @property
    def tools(self) -> list[Tool]:
        return [item for group in self._groups for item in group]

    @property
    def kit_instructions(self) -> list[str]:
        return [entry.instructions for entry in self._entries if isinstance(entry, Kit)]

    @property
    def is_conditional(self) -> bool:
        """True if the instructions or any tool's availability depends on the `Context`."""
        return bool(self.conditional_tools) or callable(self._agent.instructions)

    @property
    def guide(self) -> ReplyGuide | None:
        return next(
            (kit.guide for kit in self._entries if isinstance(kit, Kit) and kit.guide), None
        )

    @property
    def is_dynamic(self) -> bool:
        return bool(self._refreshers)

    async def refresh(self) -> bool:
        """Return True if any toolset replaced its `Kit`."""
        has_changed = False
        for index, refresh in self._refreshers.items():
            if kit := await refresh():
                self._entries[index], has_changed = kit, True
        if has_changed:
            self._groups = self._collect_tools()
            self.conditional_tools = self._find_conditional_tools()
        return has_changed

    async def evaluate_conditions(self, session: RunSession) -> None:
        """Call the agent's `instructions` function, and each tool's `enabled` function."""
        if not self.is_conditional:
            self.disabled_names = set()
            return
        state = session.log.conversation
        history = [*state.history.turns, *(message.turn for message in state.inbox)]
        context = dataclasses.replace(create_context(session, ""), history=history)
        if state.instructions_override is None:
            self.instructions = await _evaluate_instructions(self._agent, context)
        self.disabled_names = await find_disabled_names(self.conditional_tools, context)

    def bind(self, state: ConversationState, setup: Setup) -> tuple[dict[str, Tool], Setup]:
        """Return the tools by name, and `setup` with their definitions and the instructions."""
        agent = self._agent
        groups = self._groups
        tools = agent.index_tools_by_name([*self.tools, *agent.handoff_tools])
        if not (self.is_dynamic and state.setup):  # a toolset may remove the tool later
            validate_tool_choice(agent.name, agent.tool_choice, tools)
        dynamic_names = [item.spec.name for index in self._refreshers for item in groups[index]]
        if self.is_dynamic and state.setup:
            # A removed tool stays in dynamic_tools while it has an open call, for the next resume.
            removed_names = {call.tool_call.name for call in state.open_calls} - tools.keys()
            dynamic_names += [name for name in state.setup.dynamic_tools if name in removed_names]
        require_tools(state, {*tools, *dynamic_names})
        tools = {
            name: item
            for name, item in tools.items()
            if item.enabled is not False and name not in self.disabled_names
        }
        instructions = [
            self.instructions
            if state.instructions_override is None
            else state.instructions_override,
            *self.kit_instructions,
        ]
        deferred_names = {
            item.spec.name for index in self._deferred_indexes for item in groups[index]
        }
        specs = [
            replace(item.spec, kind="deferred") if name in deferred_names else item.spec
            for name, item in tools.items()
        ]
        return tools | {read_result.name: read_result}, replace(
            setup,
            instructions="\n\n".join(filter(None, instructions)),
            tools=specs + ([agent.output.spec] if agent.output else []),
            dynamic_tools=dynamic_names,
            tool_choice=agent.tool_choice,
        )

    def _find_conditional_tools(self) -> list[Tool]:
        return [item for item in self.tools if callable(item.enabled)]

    def _collect_tools(self) -> list[list[Tool]]:
        """Return the tools of each entry, with every generic tool under an unused name."""
        groups = [
            [item for item in map(coerce_to_tool, entry.tools) if isinstance(item, Tool)]
            if isinstance(entry, Kit)
            else [entry]
            for entry in self._entries
        ]
        used_names = {item.spec.name for group in groups for item in group}
        for entry, group in zip(self._entries, groups, strict=True):
            for item in entry.generic_tools if isinstance(entry, Kit) else ():
                if item.spec.name in used_names:
                    candidates = (f"{item.spec.name[:60]}_{number}" for number in count(2))
                    item = tool(item, name=next(n for n in candidates if n not in used_names))
                used_names.add(item.spec.name)
                group.append(item)
        return groups


def _flatten_entries(entries: Iterable[Tool | Kit]) -> Iterator[tuple[Tool | Kit, bool]]:
    """Yield each entry and then its deferred entries, with whether it is deferred."""
    has_search_tools = False
    for entry in entries:
        if not (isinstance(entry, Kit) and entry.deferred):
            yield entry, False
            continue
        # One search covers all deferred tools, so only the first such kit adds its own tools.
        if not has_search_tools:
            yield entry, False
        has_search_tools = True
        for member, _ in _flatten_entries(entry.deferred):
            if not (isinstance(member, Kit) and member.deferred):
                yield member, True


async def _evaluate_instructions(agent: AgentSpec, context: Context) -> str:
    if isinstance(agent.instructions, str):
        return agent.instructions
    role = f"the instructions function of agent '{agent.name}'"
    instructions = await call_agent_function(role, agent.instructions, context)
    if not isinstance(instructions, str):
        raise OutlastError(
            f"{format_function(role, agent.instructions)} must return a str, "
            f"got {type(instructions).__name__}. Fix it and resume."
        )
    return str.__str__(instructions)


async def find_disabled_names(tools: Iterable[Tool], context: Context) -> set[str]:
    """Return the names of the disabled `tools`. A function that several share is called once."""
    results: dict[int, bool] = {}
    disabled_names = set()
    for item in tools:
        is_enabled = item.enabled
        if callable(is_enabled):
            key = id(vars(item).get("enabled", item))  # a method depends on its tool
            if key not in results:
                role = f"the enabled function of tool '{item.spec.name}'"
                results[key] = bool(await call_agent_function(role, is_enabled, context))
            is_enabled = results[key]
        if not is_enabled:
            disabled_names.add(item.spec.name)
    return disabled_names


async def build_agent_binding(
    session: RunSession, state: ConversationState
) -> tuple[AgentBinding, Setup, list[LanguageModel], ToolRegistry]:
    """Open the toolsets of the agent that `state` names, in `session.resources`."""
    config = session.config
    scope = create_scope(session)
    agent = config.agent.get_agent_by_name(state.agent)
    await load_deps(config, agent, session.log)
    agent_models = to_model_list(agent.model)
    models = await resolve_models(config, state, scope, agent_models)
    scope = replace(scope, selected_specs=[model.spec for model in models])
    entries = await open_toolsets(agent.tools, scope, session.resources)
    registry = ToolRegistry(agent, entries)
    await registry.evaluate_conditions(session)
    context_window = min([await model.get_context_window() for model in models])
    descriptions = describe_models(models)
    setup = Setup(
        agent.name,
        descriptions,
        descriptions if agent_models == models else describe_models(agent_models),
    )
    tools, setup = registry.bind(state, replace(setup, window=context_window))
    budget = config.budget.apply_limits(agent.max_tokens, agent.max_cost)
    return (
        AgentBinding(agent, tools, context_window, budget, registry.guide),
        setup,
        models,
        registry,
    )
