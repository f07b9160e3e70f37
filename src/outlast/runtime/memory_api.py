"""The methods of `AsyncRuntime` that list and delete what agents have saved."""

from abc import ABC, abstractmethod

from outlast.core.errors import UsageError
from outlast.core.text import sanitize_for_storage
from outlast.runtime.engine import Engine
from outlast.runtime.loader import abort_if_loading
lazy from outlast.core.memory import Memory, validate_namespace
lazy from outlast.journal.memories import MemoryFilter, delete_memories, list_memories


class MemoryMethods(ABC):
    @abstractmethod
    async def engine(self) -> Engine: ...

    async def list_memories(
        self, namespace: str | None = None, *, limit: int | None = None, offset: int = 0
    ) -> list[Memory]:
        """List the memories of `namespace`, or of all namespaces, newest first."""
        if min(limit or 0, offset) < 0:
            raise UsageError(f"limit and offset must be >= 0, got {limit} and {offset}.")
        memory_filter = MemoryFilter(None if namespace is None else validate_namespace(namespace))
        journal = (await self.engine()).journal
        memories = await list_memories(journal, memory_filter, limit, offset)
        await journal.flush()
        return memories

    async def delete_memory(self, id: str, *, namespace: str | None = None) -> bool:
        """Delete a memory. Return False if there is none with `id`, or none in `namespace`."""
        if not isinstance(id, str):
            raise UsageError(f"id must be a str, got {type(id).__name__}.")
        namespace = None if namespace is None else validate_namespace(namespace)
        return bool(await self._delete_matching(MemoryFilter(namespace, sanitize_for_storage(id))))

    async def clear_memories(self, namespace: str) -> int:
        """Delete every memory of `namespace`, and return their number."""
        return await self._delete_matching(MemoryFilter(validate_namespace(namespace)))

    async def _delete_matching(self, memory_filter: MemoryFilter) -> int:
        abort_if_loading()
        journal = (await self.engine()).journal
        deleted_ids = await delete_memories(journal, memory_filter)
        await journal.flush()
        return len(deleted_ids)
