"""The `code_mode(...)` toolset."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import lru_cache
from pathlib import Path
from typing import Unpack

from outlast.core.agent import ToolLike, coerce_to_tools
from outlast.core.builtin_tools import ProgramTool
from outlast.core.errors import UsageError
from outlast.core.tool import Context, Tool
from outlast.core.toolset import CompositeToolset, Kit, Scope, flatten_tools, open_toolsets
from outlast.runtime.agent_setup import ToolRegistry, find_disabled_names
from outlast.runtime.programs.limits import LimitOptions, ProgramLimits
from outlast.runtime.programs.monty import load_monty
from outlast.runtime.programs.names import assign_identifiers
from outlast.runtime.programs.program import Program
from outlast.tools.programs.stubs import format_stubs

_INSTRUCTIONS_PATH = Path(__file__).with_name("instructions.md")

type _Describe = Callable[[tuple[tuple[str, Tool], ...]], str]


class CodeMode(CompositeToolset):
    def __init__(
        self,
        tools: Sequence[ToolLike] | ToolLike,
        *,
        name: str = "run_code",
        **limits: Unpack[LimitOptions],
    ) -> None:
        """Give an agent one tool, whose argument is a Python program that calls `tools`.

        Args:
            tools: Anything that `Agent(tools=)` accepts.
            name: The name of that one tool.
            max_calls: The limit on a program's calls and sleeps.
            max_concurrency: The number of its calls that may execute at a time.
            max_cpu_seconds: The limit on its own execution time, without calls and waits.
            max_sleep_seconds: The limit on the sum of its sleeps.
            max_memory_bytes: The limit on its memory.
            max_output_length: The number of characters of its output that are retained.
        """
        if unknown_names := limits.keys() - LimitOptions.__optional_keys__:
            raise UsageError(
                f"code_mode has no option '{min(unknown_names)}'. "
                "See help(outlast.tools.code_mode)."
            )
        load_monty()
        members = flatten_tools(coerce_to_tools(tools))
        super().__init__([item for item in members if not isinstance(item, CompositeToolset)])
        self._program = Program(name, limits=ProgramLimits(**limits))
        # Schemas are slow to generate, and most runs have the same tools.
        self._describe: _Describe = lru_cache(maxsize=8)(self._format_description)
        self._build_kit([item for item in self.members if isinstance(item, Tool)])  # to validate

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        async with AsyncExitStack() as resources:
            entries = await open_toolsets(self.members, scope, resources)
            registry = ToolRegistry(self._program, entries)

            def build_kit() -> Kit:
                return self._build_kit(registry.tools, registry.kit_instructions)

            async def refresh() -> Kit | None:
                return build_kit() if await registry.refresh() else None

            yield dataclasses.replace(build_kit(), refresh=refresh if registry.is_dynamic else None)

    def _build_kit(self, tools: Sequence[Tool], instructions: Sequence[str] = ()) -> Kit:
        # A final tool ends the agent's run, so the model calls it directly.
        final_tools = [item for item in tools if item.final]
        functions = self._program.index_tools_by_name(item for item in tools if not item.final)
        run_code = _RunCode(dataclasses.replace(self._program, functions=functions), self._describe)
        return Kit([run_code, *final_tools], "\n\n".join(filter(None, instructions)))

    def _format_description(self, functions: tuple[tuple[str, Tool], ...]) -> str:
        limits = self._program.limits
        instructions = _INSTRUCTIONS_PATH.read_text(encoding="utf-8").format(
            max_memory_megabytes=limits.max_memory_bytes / (1 << 20), **dataclasses.asdict(limits)
        )
        return f"{instructions}\n```python\n{format_stubs(dict(functions))}\n```"


class _RunCode(ProgramTool):
    """Each run has its own instance, whose description lists the functions enabled for that run."""

    agent: Program

    def __init__(self, program: Program, describe: _Describe) -> None:
        super().__init__(program)
        self.name = program.name
        self._describe = describe
        functions: Mapping[str, Tool] = program.functions
        self.in_order = any(item.in_order for item in functions.values())
        if any(callable(item.enabled) for item in functions.values()):
            self.enabled = self._evaluate_functions
        self._disable_functions({name for name, item in functions.items() if not item.enabled})

    async def _evaluate_functions(self, context: Context) -> bool:
        """As `enabled`, this is called whenever the agent's own tools are evaluated."""
        self._disable_functions(await find_disabled_names(self.agent.functions.values(), context))
        return True

    def _disable_functions(self, names: set[str]) -> None:
        self.agent = dataclasses.replace(self.agent, disabled_names=frozenset(names))
        identifiers = assign_identifiers(self.agent.functions)
        functions = self.agent.enabled_functions.items()
        description = self._describe(tuple((identifiers[name], item) for name, item in functions))
        self._set_options({"description": description})
        self.spec  # noqa: B018  # accessing it validates the name


code_mode = CodeMode
