"""The definition of an agent. `outlast.Agent` adds the methods that run one."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, TypeForm

from outlast.core.builtin_tools import Handoff, read_result
from outlast.core.errors import UsageError
from outlast.core.guardrails import Guardrail
from outlast.core.messages import FINAL_ANSWER
from outlast.core.metadata import Metadata
from outlast.core.middleware import Middleware, validate_middleware
from outlast.core.model import LanguageModel
from outlast.core.output_schema import OutputSchema
from outlast.core.tool import Context, Tool, tool
from outlast.core.tool_choice import validate_tool_choice
from outlast.core.toolset import Toolset, flatten_tools

ModelChoice = str | LanguageModel | Sequence[str | LanguageModel]
ToolLike = Tool | Toolset | Callable[..., Any]
# mypy infers T from an async function only if this alias is recursive.
type MaybeAwaitable[T] = T | Awaitable[MaybeAwaitable[T]]
type DepsFactory[DepsT] = Callable[[Metadata], MaybeAwaitable[DepsT]]
type Instructions[DepsT] = str | Callable[[Context[DepsT]], str | Awaitable[str]]

_NO_OUTPUT_TYPE: Any = None
"""It is typed as Any, or pyright would infer None as the type of the output."""


@dataclass(frozen=True, eq=False)
class AgentSpec[DepsT = Any, OutputT = Any]:
    name: str
    model: ModelChoice | None = None
    tools: Sequence[ToolLike] = ()
    instructions: Instructions[DepsT] = ""
    output_type: TypeForm[OutputT] = _NO_OUTPUT_TYPE
    max_steps: int = 100
    _: KW_ONLY
    max_cost: float | None = None
    max_tokens: int | None = None
    guardrails: Sequence[Guardrail] = ()
    handoffs: Sequence[AgentSpec | Callable[[], AgentSpec]] = ()
    middleware: Sequence[Middleware] = ()
    tool_choice: str = "auto"
    description: str = ""
    deps_factory: DepsFactory[DepsT] | None = None
    factory: Callable[[], AgentSpec] | None = field(default=None, repr=False)
    file: str = field(default="", init=False, repr=False)
    """The script or module that creates this agent. `runtime/loader.py` sets it."""
    variable: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(
                f"name must be a non-empty str, as in Agent(name='helper'); got {self.name!r}."
            )
        if not (isinstance(self.instructions, str) or callable(self.instructions)):
            raise UsageError(
                f"Agent {self.name!r}: instructions must be a str or a function of the Context, "
                f"got {type(self.instructions).__name__}."
            )
        if not (self.deps_factory is None or callable(self.deps_factory)):
            raise UsageError(
                f"Agent {self.name!r}: deps_factory must be a function of the run's metadata, "
                f"got {type(self.deps_factory).__name__}."
            )
        for limit_name in ("max_steps", "max_cost", "max_tokens"):
            value = getattr(self, limit_name)
            is_unset = value is None and limit_name != "max_steps"
            if not (is_unset or (isinstance(value, int | float) and value > 0)):
                raise UsageError(f"{limit_name} must be a number > 0, got {value!r}.")
        normalized_fields = {
            "tools": coerce_to_tools(self.tools),
            "guardrails": tuple(_flatten_to_list(self.guardrails)),
            "handoffs": tuple(_flatten_to_list(self.handoffs)),
            "middleware": tuple(_flatten_to_list(self.middleware)),
        }
        vars(self).update(normalized_fields)
        for guardrail in self.guardrails:
            if not isinstance(guardrail, Guardrail):
                raise UsageError(
                    f"guardrails contains {guardrail!r}, which is not a guardrail. "
                    "Wrap it in check_prompt, check_call or check_answer."
                )
        for item in self.middleware:
            validate_middleware(item)
        tools = self.index_tools_by_name(item for item in self.tools if isinstance(item, Tool))
        # The tools of toolsets and handoffs are only known when a run starts.
        if len(tools) == len(self.tools) and not self.handoffs:
            validate_tool_choice(self.name, self.tool_choice, tools)

    @property
    def tool_name(self) -> str:
        return re.sub(r"[^\w-]", "_", self.name, flags=re.ASCII)[:64]

    @property
    def all_tools(self) -> list[ToolLike]:
        """The items of `tools`, and those that are wrapped in a toolset such as `tool_search`."""
        return list(flatten_tools(self.tools))

    @cached_property
    def output(self) -> OutputSchema | None:
        return None if self.output_type in (None, str) else OutputSchema(self.output_type)

    @cached_property
    def guardrails_by_name(self) -> dict[str, Guardrail]:
        """The guardrails by unique name. A repeated name, such as a lambda's, gets a number."""
        name_counts: Counter[str] = Counter()
        guardrails_by_name = {}
        for guardrail in self.guardrails:
            name = guardrail.name
            name_counts[name] += 1
            if name_counts[name] > 1:
                name = f"{name} {name_counts[name]}"
            guardrails_by_name[name] = guardrail
        return guardrails_by_name

    @cached_property
    def handoff_tools(self) -> list[Handoff]:
        # A function defers the lookup of an agent, so that two agents can refer to each other.
        return [
            Handoff(target if isinstance(target, AgentSpec) else target())
            for target in self.handoffs
        ]

    @property
    def withholds_answer(self) -> bool:
        """True if a guardrail must accept an answer before a watcher gets any of it."""
        return any(
            guardrail.subject == "answer" and not guardrail.allows_streaming
            for guardrail in self.guardrails
        )

    def iterate_reachable_agents(self) -> Iterator[AgentSpec]:
        """Yield this agent, then each agent that is reachable through its handoffs."""
        agents = [self]
        for agent in agents:
            yield agent
            agents += [
                handoff.agent for handoff in agent.handoff_tools if handoff.agent not in agents
            ]

    def get_agent_by_name(self, name: str) -> AgentSpec:
        """Return the agent called `name`: this one, or one that is reachable through handoffs."""
        for agent in self.iterate_reachable_agents():
            if agent.name == name:
                return agent
        raise UsageError(
            f"The run is with agent '{name}', which '{self.name}' has no handoff to. "
            "Add it to Agent(handoffs=...) and resume."
        )

    def index_tools_by_name(self, tools: Iterable[Tool]) -> dict[str, Tool]:
        """Return `tools` by name. Raise UsageError if a name is duplicated or reserved."""
        reserved_names = {read_result.name, FINAL_ANSWER if self.output else ""}
        tools_by_name: dict[str, Tool] = {}
        for item in tools:
            name = item.spec.name
            if name in tools_by_name or name in reserved_names:
                conflict = (
                    "two tools" if name in tools_by_name else "a built-in tool and another tool"
                )
                raise UsageError(
                    f"Agent '{self.name}' has {conflict} named '{name}'. "
                    "Rename one, as in tool(function, name='other_name')."
                )
            tools_by_name[name] = item
        return tools_by_name


def coerce_to_tools(items: object) -> tuple[Tool | Toolset, ...]:
    return tuple(map(coerce_to_tool, _flatten_to_list(items)))


def coerce_to_tool(item: object) -> Tool | Toolset:
    if isinstance(item, Tool | Toolset):
        return item
    if isinstance(item, AgentSpec):
        raise UsageError(f"tools contains the agent {item.name!r}. Pass `agent.as_tool()`.")
    if isinstance(item, type) and issubclass(item, Tool | Toolset):
        raise UsageError(
            f"tools contains the class {item.__name__}. Pass an instance: `{item.__name__}()`."
        )
    if not callable(item):
        raise UsageError(f"tools must contain functions, Tools or Toolsets, got {item!r}.")
    return tool(item)


def _flatten_to_list(items: Any) -> list[Any]:
    """Return `items` as a list: wrap a single value, and flatten one level of nested lists."""
    if not isinstance(items, Iterable) or isinstance(items, str):
        return [items]
    return [inner for item in items for inner in (item if isinstance(item, list) else [item])]
