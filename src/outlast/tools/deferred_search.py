"""The `tool_search(tools)` toolset: tools whose definitions the model has to search for."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import override

from outlast.core.agent import ToolLike, coerce_to_tools
from outlast.core.deferred_tools import FOUND_TOOLS_KEY, format_definitions
from outlast.core.errors import ToolError, UsageError
from outlast.core.messages import Json, ToolSpec
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, Tool, ToolResult
from outlast.core.toolset import CompositeToolset, Kit, Scope, open_toolsets
from outlast.runtime.scope import RunScope
from outlast.system.threads import run_in_thread
lazy from outlast.tools.extraction.bm25 import score_passages

MAX_RESULT_COUNT = 5
MAX_QUERY_LENGTH = 2000

_IDENTIFIER = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def tool_search(tools: Sequence[ToolLike] | ToolLike) -> ToolSearch:
    """Return a toolset that keeps the definitions of `tools` out of the request until a search.

    Args:
        tools: As for `Agent`: functions, tools and toolsets.
    """
    members = coerce_to_tools(tools)
    if not members:
        raise UsageError("tool_search(tools) requires at least one function, Tool or Toolset.")
    return ToolSearch(members)


class ToolSearch(CompositeToolset):
    @override
    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        async with AsyncExitStack() as resources:
            entries = await open_toolsets(self.members, scope, resources)
            yield Kit((), generic_tools=_SEARCH_TOOLS, deferred=entries)


class _SearchTools(Tool):
    """Find more tools. Most of your tools are not listed here, so search before you conclude
    that you cannot do something. Returns the definitions of the best matches.
    """

    name = "search_tools"
    on_crash = "retry"

    async def run(self, context: Context, query: str) -> ToolResult:
        """
        Args:
            query: English keywords for one task, or exact tool names. "" lists all names.
        """
        specs = _list_deferred_tools(context)
        if not specs:
            return ToolResult("There are no more tools.")
        matches = await run_in_thread(find_tools, query, specs)
        if matches:
            found_names = [spec.name for spec in matches]
            return ToolResult(format_definitions(matches), details={FOUND_TOOLS_KEY: found_names})
        preamble = "No tool matches. " if query.strip() else ""
        names = ", ".join(spec.name for spec in specs)
        return ToolResult(f"{preamble}Search for one of these names to get its definition: {names}")


class _CallTool(Tool):
    """Call a tool that a search has returned."""

    name = "call_tool"
    on_crash = "retry"

    @override
    @cached_property
    def spec(self) -> ToolSpec:
        spec = super().spec
        # Without `additionalProperties`, constrained decoding may allow only an empty object.
        arguments = {"type": "object", "additionalProperties": True}
        properties = spec.parameters["properties"] | {"arguments": arguments}
        parameters = spec.parameters | {"properties": properties, "required": [*properties]}
        return ToolSpec(spec.name, spec.description, parameters, "dispatcher")

    async def run(self, context: Context, name: str, arguments: Json | None = None) -> None:
        # A call that names an available tool has been replaced by a call of that tool.
        matches = await run_in_thread(find_tools, name, _list_deferred_tools(context))
        similar_names = ", ".join(spec.name for spec in matches)
        hint = f"Similar names: {similar_names}." if matches else "Search for the tool first."
        raise ToolError(f"there is no tool named '{truncate_to_line(name)}'. {hint}")


_SEARCH_TOOLS = (_SearchTools(), _CallTool())


def _list_deferred_tools(context: Context) -> list[ToolSpec]:
    """Return the enabled tools of every `tool_search` of the agent, as the journal has them."""
    assert isinstance(context.scope, RunScope)
    setup = context.scope.log.conversation.setup
    assert setup
    return [spec for spec in setup.tools if spec.kind == "deferred"]


def find_tools(query: str, specs: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Return the tools that `query` names, then its best matches, up to MAX_RESULT_COUNT in all.

    A query that consists of names gets exactly those tools.
    """
    query = query[:MAX_QUERY_LENGTH]
    specs_by_name = {spec.name: spec for spec in specs}
    words = _IDENTIFIER.findall(query)
    # A name that is an ordinary word, such as "search", may not be meant as a name.
    names = [word for word in words if word in specs_by_name]
    has_only_names = len(names) == len(words)
    identifiers = [name for name in names if not (name.isalpha() and name.islower())]
    matches = {name: specs_by_name[name] for name in (names if has_only_names else identifiers)}
    if not (has_only_names and identifiers == names):
        for spec in _rank_tools(query, specs):
            if len(matches) >= MAX_RESULT_COUNT:
                break
            matches.setdefault(spec.name, spec)
    return list(matches.values())


def _rank_tools(query: str, specs: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Return the tools that share a term with `query`, best first."""
    query = _split_camel_case(query)
    # The fields are scored separately, or a long schema would dilute a match of the name.
    fields = [
        [spec.name for spec in specs],
        [f"{spec.name} {spec.description}" for spec in specs],
        [" ".join([spec.description, *_iterate_terms(spec.parameters)]) for spec in specs],
    ]
    field_scores = [score_passages(query, list(map(_split_camel_case, texts))) for texts in fields]
    scores = list(map(sum, zip(*field_scores, strict=True)))
    ranking = sorted(range(len(specs)), key=lambda index: -scores[index])
    return [specs[index] for index in ranking if scores[index]]


def _split_camel_case(text: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", text)


def _iterate_terms(schema: object) -> Iterator[str]:
    """Yield the property names, descriptions and enum values of `schema`, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from _iterate_terms(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            match key, value:
                case "description", str():
                    yield value
                case "enum", list():
                    yield from map(str, value)
                case "properties", dict():
                    yield from value
                    yield from _iterate_terms(list(value.values()))
                case _:
                    yield from _iterate_terms(value)
