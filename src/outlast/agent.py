"""`Agent`: the definition of an agent, with methods that run it on the default runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, TypeForm, Unpack, overload

from outlast.core.agent import AgentSpec, DepsFactory, Instructions, ModelChoice, ToolLike
from outlast.core.builtin_tools import SubAgent
from outlast.core.guardrails import Guardrail
from outlast.core.middleware import Middleware
from outlast.core.result import Result
from outlast.core.tool import Enabled, Tool
from outlast.runtime import default_runtime
from outlast.runtime.event_stream import OnEvent
from outlast.runtime.loader import register_loaded_agent
from outlast.runtime.model_selection import to_model_list
from outlast.runtime.run_start import StartOptions
from outlast.runtime.sync_api import run_blocking
from outlast.system.event_loop import block_on

if TYPE_CHECKING:
    _ANY_FUNCTION: Callable[..., Any] = print
    """As a default value, it makes pyright infer Any for an unconstrained `DepsT`."""

    class _AgentOptions(TypedDict, total=False):
        max_cost: float | None
        max_tokens: int | None
        guardrails: Sequence[Guardrail]
        middleware: Sequence[Middleware]
        tool_choice: str
        description: str
        factory: Callable[[], AgentSpec] | None


@dataclass(frozen=True, eq=False)
class Agent[DepsT = Any, OutputT = Any](AgentSpec[DepsT, OutputT]):
    """An immutable agent definition, which any number of runs can share.

    Args:
        name: Runs record it, and a resume must use an agent of the same name.
        model: "provider/name", a `Model`, or a list of those in fallback order. If None,
            the first available of: OUTLAST_MODEL, a provider with an API key, Ollama, embedded.
        tools: Functions, `Tool`s and toolsets.
        instructions: The system prompt, or a sync or async function of the `Context` that returns
            it, which is evaluated for each message.
        output_type: The type of `Result.output`: a dataclass, a pydantic model, a list and so on.
        max_steps: The limit on replies per message, after which it gives a final answer and stops.
        max_cost: The limit on the run's total cost, in US dollars.
        max_tokens: The limit on the run's total input and output tokens.
        guardrails: Functions wrapped in `check_prompt`, `check_call` or `check_answer`.
        handoffs: Agents that it may pass the conversation to, or functions that return them.
        middleware: `Middleware` around its model requests and tool calls, the first outermost.
        tool_choice: "auto", "required" or a tool's name, for the first reply to each message.
        description: The description that other agents see in a handoff or sub-agent tool.
        deps_factory: A sync or async function that returns the `deps` for a run's metadata. A
            process that drives a run without `deps=` calls it.
        factory: The module-level function that returns this agent, which the command line calls
            to continue its runs. The default is to execute the file that created the agent.
    """

    if TYPE_CHECKING:
        # The dataclass's own signature cannot say that a plain agent's output is a str.
        @overload
        def __init__(
            self: Agent[DepsT, str],
            name: str,
            model: ModelChoice | None = ...,
            tools: Sequence[ToolLike] = ...,
            instructions: Instructions[DepsT] = ...,
            output_type: None = ...,
            max_steps: int = ...,
            *,
            deps_factory: DepsFactory[DepsT] | None = _ANY_FUNCTION,
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self,
            name: str,
            model: ModelChoice | None = ...,
            tools: Sequence[ToolLike] = ...,
            instructions: Instructions[DepsT] = ...,
            output_type: TypeForm[OutputT] = ...,
            max_steps: int = ...,
            *,
            handoffs: Sequence[AgentSpec | Callable[[], AgentSpec]] = ...,
            deps_factory: DepsFactory[DepsT] | None = ...,
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        def __init__(self, *arguments: Any, **options: Any) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        # Report an invalid provider or output type now, before any run starts.
        to_model_list(self.model)
        _ = self.output
        register_loaded_agent(self)

    def run(
        self,
        prompt: str,
        id: str | None = None,
        deps: DepsT | None = None,
        on_event: OnEvent | None = None,
        **options: Unpack[StartOptions],
    ) -> Result[OutputT]:
        """Run on the default journal. With an `id`, calling this again continues that run."""
        runtime = block_on(default_runtime.acquire_runtime())
        try:
            return run_blocking(runtime, self, prompt, id, deps, on_event, options)
        finally:
            block_on(default_runtime.release_runtime(runtime))

    async def arun(
        self,
        prompt: str,
        id: str | None = None,
        deps: DepsT | None = None,
        on_event: OnEvent | None = None,
        **options: Unpack[StartOptions],
    ) -> Result[OutputT]:
        """Run like `run`, but on the caller's event loop."""
        runtime = await default_runtime.acquire_runtime()
        try:
            return await runtime.run(self, prompt, id, deps, on_event, **options)
        finally:
            await default_runtime.release_runtime(runtime)

    def as_tool(self, *, enabled: Enabled = True) -> Tool:
        """Return a tool that runs this agent, with the agent's name and one argument, `prompt`.

        `enabled` is as in `tool`.
        """
        agent_tool = _AgentTool(self)
        agent_tool.enabled = enabled
        return agent_tool


class _AgentTool(SubAgent):
    agent: Agent

    def run(self, prompt: str) -> Any:
        """Start a separate run. Inside a run, the driver starts a child run instead.

        Args:
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        return self.agent.run(prompt).output
