"""The HTTP API for what agents have saved. Only the operator may use it."""

from typing import Annotated

from fastapi import APIRouter, Query

from outlast.core.errors import UnknownMemoryError
from outlast.core.text import truncate_to_line
from outlast.server.openapi import document_response
from outlast.server.schemas import Deletion, MemoryList, MsgspecResponse
from outlast.server.service import ServiceDependency

router = APIRouter(prefix="/api/memories", tags=["Memories"])


@router.get("", name="memories", responses=document_response(MemoryList))
async def list_memories(
    service: ServiceDependency,
    namespace: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> MsgspecResponse:
    """The memories of one namespace or of all, newest first."""
    memories = await service.runtime.list_memories(namespace, limit=limit + 1, offset=offset)
    return MsgspecResponse(MemoryList(memories[:limit], len(memories) > limit))


@router.delete("/{name}", responses=document_response(Deletion))
async def delete_memory(service: ServiceDependency, name: str) -> MsgspecResponse:
    """Delete the memory whose id is `name`."""
    if not await service.runtime.delete_memory(name):
        raise UnknownMemoryError(truncate_to_line(name))
    return MsgspecResponse(Deletion(deleted=[name]))
