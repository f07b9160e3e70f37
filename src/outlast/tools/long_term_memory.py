"""The `memory(namespace)` toolset: texts that an agent saves in one run and finds in another."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

from outlast.core.errors import ToolError, UsageError
from outlast.core.memory import EVAL_OWNER, Memory, validate_namespace
from outlast.core.notes import INTERNAL_PREFIX
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.core.tool import Approval, Context, Tool, tool
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.journal import memories
from outlast.journal.memories import MemoryFilter
from outlast.runtime.scope import RunScope
from outlast.system.redaction import find_secret_spans
from outlast.system.secret_detection import find_secrets_in_text, is_secret_variable
from outlast.system.threads import call_user_function, run_in_thread
from outlast.tools.web.untrusted_text import quote_untrusted_text
lazy from outlast.tools.extraction.bm25 import score_passages

MAX_TEXT_LENGTH = 4000
MAX_MEMORY_COUNT = 10_000
MAX_RESULT_COUNT = 10

type Namespace = str | Callable[[Context], str | Awaitable[str]]

_DELETING_CALL_NOTE = f"{INTERNAL_PREFIX}deleting memory"


def memory(namespace: Namespace, *, approval: Approval = False) -> MemoryToolset:
    """Return the tools `save_memory`, `search_memory` and `delete_memory`.

    Args:
        namespace: Whose memories they reach: a string, or a sync or async function of the
            `Context`, which is called for each tool call.
        approval: As for `tool`, applied to saving and deleting.
    """
    if not callable(namespace):
        validate_namespace(namespace)
    return MemoryToolset(namespace, approval)


class MemoryToolset(Toolset):
    def __init__(self, namespace: Namespace, approval: Approval) -> None:
        self._namespace = namespace
        self._approval = approval

    def open_preview(self, scope: Scope) -> AbstractAsyncContextManager[Kit]:
        return self.open(scope)

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        yield Kit(self.build_tools(scope))

    def build_tools(self, scope: Scope) -> list[Tool]:
        assert isinstance(scope, RunScope)
        session = _MemorySession(scope, self._namespace)
        return [
            tool(session.save_memory, on_crash="retry", in_order=True, approval=self._approval),
            tool(session.search_memory, on_crash="retry"),
            tool(session.delete_memory, on_crash="retry", in_order=True, approval=self._approval),
        ]


class _MemorySession:
    """One run's tools. The model reads their docstrings."""

    def __init__(self, scope: RunScope, namespace: Namespace) -> None:
        self._scope = scope.internal
        self._journal = scope.log.journal
        self._namespace = namespace

    async def save_memory(self, context: Context, text: str) -> str:
        """Save one lasting fact or preference for later conversations. Never a secret."""
        partition = await self._resolve_partition(context)
        text = _validate_text(text)
        id = memories.compute_memory_id(partition, text)
        if not await memories.count_memories(self._journal, replace(partition, id=id)):
            if await memories.count_memories(self._journal, partition) >= MAX_MEMORY_COUNT:
                raise ToolError(
                    f"Not saved: the limit is {MAX_MEMORY_COUNT:,} memories. Delete some first."
                )
            await memories.insert_memory(self._journal, partition, text, self._scope.root_id)
        return f"Saved as {id}."

    async def search_memory(self, context: Context, query: str) -> str:
        """Search what earlier conversations saved, by keywords. "" lists the newest."""
        partition = await self._resolve_partition(context)
        matches = stored = await memories.list_memories(self._journal, partition)
        if not stored:
            return "No memories are saved."
        if query.strip():
            matches = await run_in_thread(_rank_memories, query[:MAX_TEXT_LENGTH], stored)
        if not matches:
            return "No memory matches. Try other words, or an empty query for the newest."
        return _format_memories(matches)

    async def delete_memory(self, context: Context, id: str) -> str:
        """Delete a wrong or outdated memory."""
        selection = replace(await self._resolve_partition(context), id=id.strip())
        # The note tells a retry after a crash that this call may have deleted it already.
        if self._scope.notes.get(_DELETING_CALL_NOTE) != context.call_id:
            if not await memories.count_memories(self._journal, selection):
                raise ToolError(f"No memory has the id '{truncate_to_line(id)}'. Search for it.")
            await self._scope.note(_DELETING_CALL_NOTE, context.call_id)
        await memories.delete_memories(self._journal, selection)
        return f"Deleted {selection.id}."

    async def _resolve_partition(self, context: Context) -> MemoryFilter:
        """Return the filter for the memories that this call may reach."""
        source = self._namespace
        namespace = validate_namespace(
            await call_user_function(source, context) if callable(source) else source
        )
        if find_secret_spans(namespace):
            raise UsageError("namespace contains a secret, which the journal can't store.")
        is_eval = self._scope.log.info.host == EVAL_OWNER
        return MemoryFilter(namespace, eval_run_id=self._scope.root_id if is_eval else None)


def _validate_text(text: str) -> str:
    text = sanitize_for_storage(text).strip()
    if not text:
        raise ToolError("Not saved: text is empty.")
    if len(text) > MAX_TEXT_LENGTH:
        raise ToolError(
            f"Not saved: text has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}. "
            "Save each fact separately."
        )
    if _contains_secret(text):
        raise ToolError("Not saved: text contains a credential. Save where it is stored instead.")
    return text


def _contains_secret(text: str) -> bool:
    """Also detect unregistered credentials, since a memory reaches every later conversation."""
    words = (word.strip("\"'`.,;:()<>") for word in text.split())
    return bool(
        find_secret_spans(text)
        or any(find_secrets_in_text(text))
        or any(is_secret_variable("", word) for word in words)
    )


def _rank_memories(query: str, stored: Sequence[Memory]) -> list[Memory]:
    """Return the matches, best first. Equal scores retain the order of `stored`."""
    texts = [item.text for item in stored]
    scores = score_passages(query, texts)
    if not any(scores):
        scores = score_passages(query, texts, match_fragments=True)
    indexes = sorted(range(len(stored)), key=lambda index: -scores[index])
    return [stored[index] for index in indexes if scores[index]]


def _format_memories(matches: Sequence[Memory]) -> str:
    # Continuation lines are indented, so that a text can't imitate another entry.
    entries = (
        f"{item.id}: " + "\n  ".join(item.text.splitlines()) for item in matches[:MAX_RESULT_COUNT]
    )
    text = quote_untrusted_text("\n".join(entries), "memory")
    omitted_count = len(matches) - MAX_RESULT_COUNT
    return f"{text}\n{omitted_count:,} more are not shown." if omitted_count > 0 else text
