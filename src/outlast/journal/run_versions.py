"""Queries that tell which runs have changed, without reading their events."""

from collections.abc import Collection
from typing import NamedTuple

from outlast.journal.base import Journal

BLOCK_SIZE = 512
"""A block is this many consecutive run numbers."""

# The checksum is an integer, since a sum of floats depends on the order of the rows.
_SELECT_BLOCKS = """SELECT number / {}, count(*), max(updated),
    CAST(sum(CAST(updated * 1000000 AS BIGINT) % 1000000000039) AS BIGINT) FROM runs GROUP BY 1"""


class RunVersion(NamedTuple):
    number: int
    created: float
    """Distinguishes the run from a deleted one that had its number."""
    updated: float


class BlockVersion(NamedTuple):
    block: int
    run_count: int
    updated: float
    """The latest `updated` of its runs."""
    checksum: int
    """Changes when one of its runs is created, updated or deleted."""


async def list_block_versions(journal: Journal) -> dict[int, BlockVersion]:
    rows = await journal._query(_SELECT_BLOCKS.format(BLOCK_SIZE))
    return {row[0]: BlockVersion(*row) for row in rows}


async def list_versions_in_block(journal: Journal, block: int) -> list[RunVersion]:
    sql = "SELECT number, created, updated FROM runs WHERE number >= $1 AND number < $2"
    rows = await journal._poll(sql, block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
    return [*map(RunVersion._make, rows)]


async def list_versions_by_id(journal: Journal, run_ids: Collection[str]) -> dict[str, RunVersion]:
    placeholders = ", ".join(f"${number}" for number in range(1, len(run_ids) + 1)) or "NULL"
    sql = f"SELECT id, number, created, updated FROM runs WHERE id IN ({placeholders})"
    return {run_id: RunVersion(*row) for run_id, *row in await journal._poll(sql, *run_ids)}
