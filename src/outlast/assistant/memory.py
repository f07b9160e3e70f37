"""The assistant's memory: one namespace for each caller, and approval after reading the web."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from hashlib import blake2b

import msgspec

from outlast.core import events as e
from outlast.core.history import READ_RESULT
from outlast.core.memory import MAX_NAMESPACE_LENGTH
from outlast.core.tool import Context, tool
from outlast.core.toolset import Kit, Scope
from outlast.journal.base import Journal
from outlast.runtime.scope import RunScope
from outlast.tools.long_term_memory import MemoryToolset
from outlast.tools.workspaces.model_profile import has_embedded_model

NAMESPACE = "assistant"

OFFLINE_TOOLS = frozenset(
    {"read_file", "list_files", "search_files", "write_file", "edit_file", "calculate"}
    | {"save_memory", "search_memory", "delete_memory", "load_skill", "ask_user", READ_RESULT}
    | {"update_tasks", "git_commit", "git_branch"}
)
"""Any other tool may have read the web: a command can run `curl`, and an MCP tool is unknown."""


class AssistantMemory(MemoryToolset):
    def __init__(self) -> None:
        super().__init__(get_namespace, approval=may_have_read_web)

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        # They are disabled and not omitted, so that a waiting call survives a change of model.
        is_enabled = not has_embedded_model(scope)
        tools = [tool(item, enabled=is_enabled) for item in self.build_tools(scope)]
        yield Kit((), generic_tools=tools)


def get_namespace(context: Context) -> str:
    """Return a namespace for the run's metadata, which identifies the caller of a shared server."""
    if not context.metadata:
        return NAMESPACE
    identity = msgspec.json.encode(context.metadata, order="sorted")
    namespace = f"{NAMESPACE}:{identity.decode()}"
    if len(namespace) <= MAX_NAMESPACE_LENGTH:
        return namespace
    return f"{NAMESPACE}:{blake2b(identity, digest_size=16).hexdigest()}"


async def may_have_read_web(context: Context) -> bool:
    """Return True if a run in this run's tree has started a tool that is not in OFFLINE_TOOLS.

    It reads the journal, since compaction removes calls from the history.
    """
    assert isinstance(context.scope, RunScope)
    journal = context.scope.log.journal
    pending_ids = [context.run_id]
    visited_ids = set()
    while pending_ids:
        run_id = pending_ids.pop()
        if run_id in visited_ids:
            continue
        visited_ids.add(run_id)
        events = await journal.read(run_id)
        # A run that was deleted may have read anything.
        if not events or not OFFLINE_TOOLS.issuperset(_iter_tool_names(events)):
            return True
        pending_ids += await _list_related_ids(journal, events)
    return False


def _iter_tool_names(events: Sequence[e.Event]) -> Iterator[str]:
    for event in events:
        match event:
            case e.ToolStarted(child=None) | e.CallRewritten():
                yield event.name
            case e.RunStarted():
                yield from (call.name for message in event.history for call in message.tool_calls)


async def _list_related_ids(journal: Journal, events: Sequence[e.Event]) -> list[str]:
    """Return the ids of the runs that wrote text in `events`: the parent and the children."""
    run_ids = []
    for event in events:
        match event:
            case e.RunStarted():
                run_ids.append(event.parent)
            case e.ToolStarted() | e.ChildRunStarted():
                run_ids.append(event.child)
            # The fork of a sub-agent has no parent, but its prompt came from one.
            case e.RunForked() if source := await journal.get_run_info(event.source):
                run_ids.append(source.parent)
    return [run_id for run_id in run_ids if run_id]
