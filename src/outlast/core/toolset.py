"""Toolsets: tools that share a per-run resource, such as a workspace or a connection."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from outlast.core.events import LiveEvent
from outlast.core.metadata import Metadata
from outlast.core.tool import Tool
lazy from outlast.core.reply_guide import ReplyGuide


class Scope(Protocol):
    """A run, as its tools see it. Use it on the run's event loop only."""

    @property
    def run_id(self) -> str: ...

    @property
    def root_id(self) -> str:
        """The id of the root run: `run_id` itself, unless this is a sub-agent."""

    @property
    def deps(self) -> Any:
        """As `Context.deps`."""

    @property
    def metadata(self) -> Metadata:
        """As `Context.metadata`."""

    @property
    def model(self) -> str:
        """The spec of the primary model. Empty while a new run's toolsets are opened."""

    @property
    def model_specs(self) -> Sequence[str]:
        """The specs of the primary model and its fallbacks. It is always set."""

    @property
    def is_started_by_client(self) -> bool:
        """True if the web chat or another client of the server started the run."""

    @property
    def step(self) -> int:
        """The number of model replies so far."""

    @property
    def folder(self) -> Path:
        """The run's directory, created on first use. A fork copies it; deletion removes it."""

    @property
    def private_paths(self) -> Sequence[Path]:
        """The paths that a model must not read or write: the journal and all run directories."""

    @property
    def agent_file(self) -> Path | None:
        """The file that `outlast resume` would load."""

    @property
    def internal(self) -> Scope:
        """This scope with access to internal notes, for Outlast's own tools and guardrails."""

    @property
    def notes(self) -> Mapping[str, Any]:
        """The latest note under each key. A fork has those of its source at that step."""

    def note(self, key: str, value: object) -> Awaitable[None]:
        """Journal a JSON value."""

    def add_system_message(self, text: str) -> Awaitable[None]:
        """Journal `text` for the model's next request. The user sees it too."""

    def emit(self, event: LiveEvent) -> None: ...

    def keep[T](self, key: str, open: Callable[[], AbstractAsyncContextManager[T]]) -> Awaitable[T]:
        """Open a resource on first use, and retain it until the run or the runtime closes."""

    def release(self, key: str) -> Awaitable[None]:
        """Close the resource under `key`, if any. The next `keep` reopens it."""


@dataclass(frozen=True, slots=True)
class Kit:
    tools: Sequence[Tool | Callable[..., Any]]
    instructions: str = ""
    """Appended to the agent's instructions."""
    refresh: Callable[[], Awaitable[Kit | None]] | None = None
    """Awaited before each model request. Returns a replacement `Kit`, or None if nothing changed.

    The run keeps the `refresh` of the `Kit` that `Toolset.open` yielded.
    """
    generic_tools: Sequence[Tool] = ()
    """Tools with names that other toolsets may also use. A name in use gets `_2`, `_3`, ..."""
    deferred: Sequence[Tool | Kit] = ()
    """The open members of `tool_search`, whose definitions the model has to search for."""
    guide: ReplyGuide | None = None
    """Becomes `Request.guide`."""


class Toolset(ABC):
    """An item of `Agent(tools=...)`. It is shared by many runs, so keep per-run state in `open`."""

    @abstractmethod
    def open(self, scope: Scope) -> AbstractAsyncContextManager[Kit]:
        """Return a context manager that is open from a driver's start until the run is idle.

        An `OutlastError` from here fails the run, which can be resumed.
        """

    def open_preview(self, scope: Scope) -> AbstractAsyncContextManager[Kit] | None:
        """Like `open` for a new run, but without side effects. None if that is not possible.

        The embedded model evaluates the `Kit` before the first message. No tool is called, and the
        notes of `scope` are not journaled.
        """
        return None


class CompositeToolset(Toolset):
    """A toolset that changes how other tools and toolsets are offered to the model."""

    def __init__(self, members: Sequence[Tool | Toolset]) -> None:
        self.members = members


async def open_toolsets(
    items: Iterable[object], scope: Scope, resources: AsyncExitStack
) -> list[Tool | Kit]:
    """Return the tools in `items`, with each toolset's `Kit`, open until `resources` closes."""
    return [
        await resources.enter_async_context(item.open(scope)) if isinstance(item, Toolset) else item
        for item in items
        if isinstance(item, Tool | Toolset)
    ]


def flatten_tools[T](items: Iterable[T]) -> Iterator[T | Tool | Toolset]:
    """Yield `items`, each composite toolset followed by its members at any depth."""
    for item in items:
        yield item
        if isinstance(item, CompositeToolset):
            yield from flatten_tools(item.members)
