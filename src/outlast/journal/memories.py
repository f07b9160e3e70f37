"""Typed queries on the journal's `memories` table, for SQLite and PostgreSQL."""

from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from outlast.core.memory import Memory
from outlast.journal.base import Journal
from outlast.system import clock

_INSERT = "INSERT INTO memories VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id) DO NOTHING"


@dataclass(frozen=True, slots=True)
class MemoryFilter:
    """Conditions that a memory must all meet."""

    namespace: str | None = None
    """None matches every namespace."""
    id: str | None = None
    eval_run_id: str | None = None
    """Selects the memories of that run of an eval. None selects those outside evals."""


def compute_memory_id(partition: MemoryFilter, text: str) -> str:
    """Return an id that depends only on the content, which makes a repeated save a no-op."""
    content = msgspec.json.encode((partition.namespace, partition.eval_run_id, text))
    return f"mem_{blake2b(content, digest_size=8).hexdigest()}"


async def insert_memory(journal: Journal, partition: MemoryFilter, text: str, run_id: str) -> None:
    """Store `text` under the namespace and eval run of `partition`, unless it is there already."""
    id = compute_memory_id(partition, text)
    row = id, partition.namespace, text, clock.get_time(), run_id, partition.eval_run_id
    await journal._write(_INSERT, *row)


async def list_memories(
    journal: Journal, memory_filter: MemoryFilter, limit: int | None = None, offset: int = 0
) -> list[Memory]:
    """Return the matching memories, newest first."""
    condition, parameters = _build_condition(memory_filter)
    row_count = 2**62 if limit is None else min(int(limit), 2**62)
    sql = f"""SELECT {", ".join(Memory.__struct_fields__)} FROM memories WHERE {condition}
        ORDER BY created DESC, id LIMIT {row_count} OFFSET {min(int(offset), 2**62)}"""
    return [Memory(*row) for row in await journal._query(sql, *parameters)]


async def count_memories(journal: Journal, memory_filter: MemoryFilter) -> int:
    condition, parameters = _build_condition(memory_filter)
    sql = f"SELECT count(*) FROM memories WHERE {condition}"
    [(count,)] = await journal._query(sql, *parameters)
    return int(count)


async def delete_memories(journal: Journal, memory_filter: MemoryFilter) -> list[str]:
    """Delete the matching memories, and return their ids."""
    condition, parameters = _build_condition(memory_filter)
    sql = f"DELETE FROM memories WHERE {condition} RETURNING id"
    return [id for (id,) in await journal._write(sql, *parameters)]


def _build_condition(memory_filter: MemoryFilter) -> tuple[str, list[str]]:
    values = {
        column: value
        for column in ("namespace", "id", "eval_run_id")
        if (value := getattr(memory_filter, column)) is not None
    }
    terms = [f"{column} = ${number}" for number, column in enumerate(values, 1)]
    if memory_filter.eval_run_id is None:
        terms.append("eval_run_id IS NULL")
    return " AND ".join(terms), list(values.values())
