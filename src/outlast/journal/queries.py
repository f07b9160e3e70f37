"""Typed queries on the journal's `runs` table, for SQLite and PostgreSQL.

Statuses are the stored ones: a run whose driver has died is still `running`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Literal, NamedTuple

from outlast.core.events import Status
from outlast.core.metadata import Metadata, compute_digests
from outlast.core.run_info import RunInfo
from outlast.journal.base import Journal

_BATCH_SIZE = 500
_PROBE_ROW_COUNT = 256
# Indexes give both counts, whereas `parent IS NULL` reads every row.
_COUNT_ROOTS = """SELECT (SELECT count(*) FROM runs)
    - (SELECT count(*) FROM runs WHERE parent IS NOT NULL)"""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunFilter:
    """Conditions that a run must all meet. None matches any run, and an empty collection none."""

    ids: Collection[str] | None = None
    id_prefix: str = ""
    id_ranges: Sequence[tuple[str, str]] | None = None
    """Inclusive bounds. The id must be within at least one pair."""
    agents: Collection[str] | None = None
    statuses: Collection[Status] | None = None
    parent_id: str | None = None
    roots_only: bool = False
    """Exclude the runs of sub-agents."""
    sleeping_only: bool = False
    """Only runs that wait for nothing but a timer."""
    updated_before: float | None = None
    metadata: Metadata | None = None
    """The run's metadata must have all of these keys, with the same values."""
    before_id: str | None = None
    """Only runs that were created before this one. None match if it does not exist."""


async def list_runs(
    journal: Journal,
    run_filter: RunFilter,
    *,
    limit: int | None = None,
    offset: int = 0,
    order_by: Literal["created", "updated"] | None = "created",
) -> list[RunInfo]:
    """Return the matching runs, latest first, or unsorted if `order_by` is None."""
    limit = None if limit is None else min(max(int(limit), 0), 2**62)
    max_count = limit + int(offset) if limit is not None and order_by == "created" else None
    clauses, parameters = _build_condition(run_filter, max_count)
    if order_by:
        clauses += f" ORDER BY {'number' if order_by == 'created' else 'updated'} DESC"
    if limit is not None or offset:
        row_count = 2**63 - 1 if limit is None else limit
        clauses += f" LIMIT {row_count} OFFSET {int(offset)}"
    return await journal._select(clauses, *parameters)


async def list_run_ids(journal: Journal, run_filter: RunFilter) -> list[str]:
    """Return the ids of the matching runs, unsorted."""
    condition, parameters = _build_condition(run_filter)
    rows = await journal._query(f"SELECT id FROM runs WHERE {condition}", *parameters)
    return [run_id for (run_id,) in rows]


async def count_runs(journal: Journal, run_filter: RunFilter) -> int:
    """Return the number of matching runs."""
    condition, parameters = _build_condition(run_filter)
    sql = f"SELECT count(*) FROM runs WHERE {condition}"
    if run_filter == RunFilter(roots_only=True):
        sql = _COUNT_ROOTS
    [(count,)] = await journal._query(sql, *parameters)
    return int(count)


async def count_runs_by_status(journal: Journal, run_filter: RunFilter) -> dict[str, int]:
    """Return the number of matching runs for each status that has any."""
    condition, parameters = _build_condition(run_filter)
    sql = f"SELECT status, count(*) FROM runs WHERE {condition} GROUP BY status"
    return {row[0]: row[1] for row in await journal._query(sql, *parameters)}


class Timer(NamedTuple):
    run_id: str
    agent: str
    wake_at: float


async def list_timers(
    journal: Journal, agents: Collection[str], start: float, end: float
) -> list[Timer]:
    """Return the timers of the root runs of `agents` from `start` to `end`, earliest first."""
    placeholders = ", ".join(f"${number}" for number in range(3, len(agents) + 3)) or "NULL"
    sql = f"""SELECT id, agent, wake_at FROM runs WHERE agent IN ({placeholders})
        AND wake_at BETWEEN $1 AND $2 AND parent IS NULL ORDER BY wake_at"""
    return [Timer(*row) for row in await journal._poll(sql, start, end, *agents)]


async def list_root_agents(journal: Journal, metadata: Metadata | None = None) -> set[str]:
    """Return the names of the agents that have a root run with `metadata`."""
    condition, parameters = _build_condition(RunFilter(roots_only=True, metadata=metadata))
    rows = await journal._query(f"SELECT DISTINCT agent FROM runs WHERE {condition}", *parameters)
    return {agent for (agent,) in rows}


async def list_child_ids(journal: Journal, parent_ids: Collection[str]) -> dict[str, str]:
    """Return the ids of the direct children of `parent_ids`, each mapped to its parent's id."""
    return dict(await _select_in_batches(journal, "id, parent", "parent", parent_ids))


async def list_orphan_ids(journal: Journal) -> set[str]:
    """Return the ids of the sub-agent runs whose parent has been deleted."""
    rows = await journal._query(
        "SELECT id FROM runs WHERE parent IS NOT NULL"
        " AND NOT EXISTS (SELECT 1 FROM runs AS parents WHERE parents.id = runs.parent)"
    )
    return {run_id for (run_id,) in rows}


async def list_ids_with_same_prompt(journal: Journal, run_ids: Collection[str]) -> list[str]:
    """Return the ids of the runs whose prompt is that of one of `run_ids`, including those."""
    prompts = {prompt for (prompt,) in await _select_in_batches(journal, "prompt", "id", run_ids)}
    return [run_id for (run_id,) in await _select_in_batches(journal, "id", "prompt", prompts)]


async def _select_in_batches(
    journal: Journal, columns: str, key_column: str, keys: Collection[str]
) -> list[Any]:
    rows: list[Any] = []
    for batch in batched(keys, _BATCH_SIZE, strict=False):
        placeholders = ", ".join(f"${number}" for number in range(1, len(batch) + 1))
        sql = f"SELECT {columns} FROM runs WHERE {key_column} IN ({placeholders})"
        rows += await journal._query(sql, *batch)
    return rows


def _build_condition(
    run_filter: RunFilter, max_count: int | None = None
) -> tuple[str, list[object]]:
    """Return the SQL condition for `run_filter`, and the values of its placeholders.

    With `max_count`, the condition may exclude all but that many of the newest matches.
    """
    terms: list[str] = []
    parameters: list[object] = []

    def bind(value: object) -> str:
        parameters.append(value)
        return f"${len(parameters)}"

    allowed_values = {
        "id": run_filter.ids,
        "agent": run_filter.agents,
        "status": run_filter.statuses,
    }
    for column, values in allowed_values.items():
        if values is not None:
            terms.append(f"{column} IN ({', '.join(map(bind, values)) or 'NULL'})")
    if run_filter.statuses is not None and "completed" not in run_filter.statuses:
        terms.append("status <> 'completed'")  # selects the partial index `unfinished_runs`
    if prefix := run_filter.id_prefix:
        terms.append(f"substr(id, 1, {len(prefix)}) = {bind(prefix)}")
    if run_filter.id_ranges is not None:
        ranges = [f"id BETWEEN {bind(low)} AND {bind(high)}" for low, high in run_filter.id_ranges]
        terms.append(f"({' OR '.join(ranges) or 'FALSE'})")
    if run_filter.parent_id is not None:
        terms.append(f"parent = {bind(run_filter.parent_id)}")
    if run_filter.roots_only:
        terms.append("parent IS NULL")
    if run_filter.sleeping_only:
        terms.append("is_sleeping")
    if run_filter.updated_before is not None:
        terms.append(f"updated < {bind(run_filter.updated_before)}")
    end_number = None
    if run_filter.before_id is not None:
        end_number = f"(SELECT number FROM runs WHERE id = {bind(run_filter.before_id)})"
        terms.append(f"number < {end_number}")
    if not run_filter.metadata:
        return " AND ".join(terms) or "TRUE", parameters
    digests = list(map(bind, compute_digests(run_filter.metadata)))
    if run_filter.ids is not None or run_filter.parent_id is not None:  # these are more selective
        return " AND ".join([*terms, _build_digest_check("number", digests)]), parameters
    return f"number IN ({_build_index_scan(digests, terms, end_number, max_count)})", parameters


def _build_digest_check(run_number: str, digests: Sequence[str]) -> str:
    """Return the condition that the run has all of `digests`. The arguments are SQL expressions."""
    return f"""{len(digests)} = (SELECT count(*) FROM run_metadata AS other
        WHERE other.run = {run_number} AND other.digest IN ({", ".join(digests)}))"""


def _build_index_scan(
    digests: Sequence[str], run_terms: Sequence[str], end_number: str | None, max_count: int | None
) -> str:
    """Return a query for the numbers of the runs that have all `digests` and meet `run_terms`.

    It reads the rarest digest's index entries from the newest down. Its plan must not depend on
    table statistics, which cannot describe every user. So it has scalar subqueries instead of
    joins, and a subquery as each LIMIT or OFFSET, for which PostgreSQL prefers an ordered scan.
    """
    upper_bound = f"AND run < {end_number}" if end_number else ""
    terms = []
    rarest_digest = digests[0]
    if len(digests) > 1:
        terms.append(_build_digest_check("entry.run", digests))
        # The further back a digest's Nth newest entry lies, the rarer it is.
        candidates = " UNION ALL ".join(f"SELECT {digest} AS value" for digest in digests)
        rarest_digest = f"""(SELECT value FROM ({candidates}) AS candidate ORDER BY coalesce((
            SELECT run FROM run_metadata WHERE digest = candidate.value {upper_bound}
            ORDER BY run DESC LIMIT 1 OFFSET (SELECT {_PROBE_ROW_COUNT})), 0) LIMIT 1)"""
    if run_terms:
        terms.append(f"(SELECT {' AND '.join(run_terms)} FROM runs WHERE number = entry.run)")
    scan = f"""SELECT run FROM run_metadata AS entry
        WHERE digest = {rarest_digest} {upper_bound} AND {" AND ".join(terms) or "TRUE"}"""
    if max_count is None:
        return scan
    # The outer, constant LIMIT gives the planner the row count.
    page = f"{scan} ORDER BY run DESC LIMIT (SELECT {max_count})"
    return f"SELECT run FROM ({page}) AS page LIMIT {max_count}"
