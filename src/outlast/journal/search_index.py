"""A searchable copy of the journal's runs and their messages, in a temporary SQLite file.

The journal has no fast case-insensitive search for all scripts, and an in-memory copy would grow
with every run. The words come from `run_words`, so only new and changed runs' events are read.
"""

import asyncio
import glob
import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, Literal, NamedTuple, get_args

from outlast.core.errors import JournalError
from outlast.core.events import Status
from outlast.core.metadata import Metadata
from outlast.core.run_info import RunInfo
from outlast.core.text import sanitize_for_storage
from outlast.journal.base import Journal
from outlast.journal.queries import RunFilter, list_run_ids
from outlast.journal.run_words import VISIBLE_WORDS_SQL, RunVersion, RunWordCache
from outlast.system.threads import run_in_thread

Row = Sequence[Any]
RunOrder = Literal["created", "updated"]

SMALL_CACHE_PRAGMA = "PRAGMA cache_size=-300"
"""Any thread may fill a page cache, and each thread's allocator retains that memory."""

SLEEPING = "sleeping"
INDEXED_STATUSES = (*get_args(Status), SLEEPING)

_BATCH_SIZE = 2000
_TEXT_BATCH_SIZE = 200
_MAX_CLOCK_LAG_SECONDS = 15  # `updated` is set before the commit, by the writer's clock
_SCHEMA = f"""
    PRAGMA page_size=16384; {SMALL_CACHE_PRAGMA};
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY, id UNIQUE, agent, status, created, updated, is_top
    );
    CREATE INDEX by_status ON runs (status, agent, is_top);
    CREATE INDEX by_updated ON runs (updated);
    CREATE TABLE texts (number INTEGER PRIMARY KEY, words);
    CREATE TABLE stale_texts (number INTEGER PRIMARY KEY);
    CREATE TRIGGER mark_stale AFTER INSERT ON runs WHEN new.is_top
        BEGIN REPLACE INTO stale_texts VALUES (new.number); END;
    CREATE TRIGGER delete_text AFTER DELETE ON runs
        BEGIN DELETE FROM texts WHERE number = old.number; END"""
# A message does not change the row of a run that is running or queued. A queue may be long.
_MARK_UNFINISHED = f"""REPLACE INTO stale_texts
    SELECT number FROM runs WHERE status = 'running' AND is_top UNION ALL SELECT * FROM (
        SELECT number FROM runs INDEXED BY by_status WHERE status IN ('queued', 'interrupted')
        AND is_top ORDER BY updated DESC LIMIT {_TEXT_BATCH_SIZE})"""
_SELECT_STALE = f"""SELECT number, id, updated FROM stale_texts CROSS JOIN runs USING (number)
    WHERE number < ? ORDER BY number DESC LIMIT {_TEXT_BATCH_SIZE}"""
_SELECT_STALE_BY_ID = """SELECT number, id, updated FROM (SELECT value FROM json_each(?))
    CROSS JOIN runs ON id = value CROSS JOIN stale_texts USING (number)"""
_MARK_FRESH = """DELETE FROM stale_texts WHERE number = ?1
    AND EXISTS (SELECT 1 FROM runs WHERE number = ?1 AND id = ?2 AND updated = ?3)"""
_UPSERT = """REPLACE INTO runs SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7
    WHERE NOT EXISTS (SELECT 1 FROM runs WHERE number = ?1 AND created = ?5 AND updated = ?6)"""
_SELECT_NEWEST = "SELECT number, created FROM runs ORDER BY number DESC LIMIT 1"
_SELECT_VERSIONS = "SELECT number, created, updated FROM runs WHERE number > {} AND number <= {}"
_SELECT_SOURCE = f"""SELECT number, id, agent,
    CASE WHEN is_sleeping THEN '{SLEEPING}' ELSE status END, created, updated, parent IS NULL
    FROM runs"""
# Unlike GROUP BY, this needs no sort.
_STATUS_COUNTS = ", ".join(
    f"count(*) FILTER (WHERE status = '{name}')" for name in INDEXED_STATUSES
)
_SELECT_EXTENT = """SELECT (SELECT count(*) FROM runs), (SELECT coalesce(max(number), 0) FROM runs),
    (SELECT created FROM runs WHERE number = $1)"""


class SearchResult(NamedTuple):
    run_ids: list[str]
    total: int
    status_counts: Counter[str]
    """The matches for each status, regardless of `statuses` and `before_id`."""


class SearchIndex:
    """Reflects the journal as of the last call of `synchronize`."""

    def __init__(self, journal: Journal) -> None:
        self.version = 0
        """Increases whenever an indexed run changes."""
        self._journal = journal
        self._word_cache = RunWordCache(journal)
        self._counts: dict[tuple[str, str], int] = {}
        self._counts_version = 0
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._lock = threading.Lock()
        self._text_lock = asyncio.Lock()

    async def synchronize(self, since: float) -> None:
        """Copy the journal's changes. `since` is when the last complete call began, or 0."""
        rows = await self._query(_SELECT_NEWEST) if since else []
        indexed_number, indexed_created = rows[0] if rows else (0, None)
        extent = await self._journal._query(_SELECT_EXTENT, indexed_number)
        [(run_count, last_number, stored_created)] = extent
        if indexed_number:
            updated_after = since - _MAX_CLOCK_LAG_SECONDS
            await self._copy_rows("updated > $1 AND number <= $2", updated_after, indexed_number)
        await self._reconcile_range(indexed_number, last_number)
        # After the newest run is deleted, its number and lower ones may be reused.
        if stored_created != indexed_created or await self.count_runs() != run_count:
            await self._reconcile_range(0, indexed_number)

    async def preload_texts(self) -> None:
        """Prepare for the first search, unless the journal has never been searched."""
        if not await self._word_cache.is_empty():
            await self.synchronize_texts()

    async def synchronize_texts(self, run_ids: Sequence[str] | None = None) -> None:
        """Load the words of the runs that `synchronize` found changed. Only searches need it.

        With `run_ids`, only those are read, between the batches of any concurrent call.
        """
        async with self._text_lock:
            await self._query(_MARK_UNFINISHED)
        if run_ids is None:
            end_number = 2**63 - 1
            while rows := await self._copy_stale_batch(_SELECT_STALE, end_number):
                end_number = rows[-1][0]
        else:
            rows = await self._query(_SELECT_STALE_BY_ID, json.dumps(run_ids))
            for batch in batched((run_id for _, run_id, _ in rows), _TEXT_BATCH_SIZE, strict=False):
                await self._copy_stale_batch(_SELECT_STALE_BY_ID, json.dumps(batch))

    async def _copy_stale_batch(self, sql: str, parameter: int | str) -> list[Row]:
        """Copy the texts of the runs that `sql` selects, and return its rows."""
        async with self._text_lock:
            if rows := await self._query(sql, parameter):
                await self._copy_texts(rows)
            return rows

    async def _copy_texts(self, rows: Sequence[Row]) -> None:
        words_by_run = await self._word_cache.load_words([RunVersion(*row) for row in rows])

        def store_texts(db: sqlite3.Connection) -> None:
            text_rows = ((run.number, words) for run, words in words_by_run.items())
            db.executemany("REPLACE INTO texts VALUES (?, ?)", text_rows)
            db.executemany(_MARK_FRESH, rows)

        await self._run_transaction(store_texts)

    async def update_statuses(self, infos: Iterable[RunInfo]) -> None:
        """Override the indexed status of each run, until its row in the journal changes."""
        rows = [(info.status, info.id) for info in infos]
        await self._modify("UPDATE runs SET status = ? WHERE id = ?", rows)

    async def remove_runs(self, run_ids: Iterable[str]) -> None:
        """Remove deleted runs, which saves the next `synchronize` a full comparison."""
        await self._modify("DELETE FROM runs WHERE id = ?", zip(run_ids))

    async def list_running_ids(self) -> list[str]:
        rows = await self._query("SELECT id FROM runs WHERE status = 'running'")
        return [run_id for (run_id,) in rows]

    async def count_runs(self) -> int:
        return await self._count("FROM runs")

    async def count_root_runs(self) -> Mapping[tuple[str, str], int]:
        """Return the number of root runs by status and agent."""
        version = self.version
        if self._counts_version != version:
            sql = "SELECT status, agent, count(*) FROM runs WHERE is_top GROUP BY 1, 2"
            rows = await self._query(sql)
            self._counts = {(status, agent): count for status, agent, count in rows}
            self._counts_version = version
        return self._counts

    async def search_runs(
        self,
        text: str,
        statuses: Collection[str],
        agents: Collection[str],
        offset: int,
        limit: int,
        metadata: Metadata | None = None,
        before_id: str | None = None,
        order: RunOrder = "created",
        includes_imported: bool = False,
    ) -> SearchResult:
        """Return a page of root run ids, latest in `order` first, and the numbers of matches.

        Every term of `text` must occur, and the run must have `metadata` and be older than the run
        `before_id`. A run that waits only for a timer has the status SLEEPING. A term may
        match a message of the run's imported history only with `includes_imported`.
        """
        terms = set(text.casefold().split())
        # GLOB is faster than `instr`.
        patterns = [f"*{glob.escape(sanitize_for_storage(term))}*" for term in terms]
        patterns.sort(key=len, reverse=True)
        words = "words" if includes_imported else VISIBLE_WORDS_SQL
        conditions = [f"{words} GLOB ?"] * len(patterns)
        conditions += ["is_top", f"agent IN ({_build_placeholders(agents)})"]
        parameters = [*patterns, *agents]
        table = "runs NOT INDEXED" if order == "created" else "runs INDEXED BY by_updated"
        allowed_ids = None
        if metadata:
            allowed_ids = await list_run_ids(self._journal, RunFilter(metadata=metadata))
            table = "(SELECT value FROM json_each(?)) CROSS JOIN runs ON id = value"
            parameters.insert(0, json.dumps(allowed_ids))
        if patterns:
            await self.synchronize_texts(allowed_ids)
            table += " CROSS JOIN texts USING (number)"
        source = f"FROM {table} WHERE {' AND '.join(conditions)}"
        if patterns or metadata:
            [row] = await self._query(f"SELECT {_STATUS_COUNTS} {source}", *parameters)
            counts = Counter(dict(zip(INDEXED_STATUSES, row, strict=True)))
        else:
            counts = await self._count_by_status(agents)
        total = sum(counts[status] for status in statuses)
        source += f" AND status IN ({_build_placeholders(statuses)})"
        parameters += statuses
        if before_id:
            source += " AND number < (SELECT number FROM runs WHERE id = ?)"
            parameters.append(before_id)
            total = await self._count(source, *parameters)
        if offset >= total:
            return SearchResult([], total, counts)
        key = "number DESC" if order == "created" else "updated DESC, number DESC"
        # With the exact limit, the scan ends at the last match.
        page_clause = f"ORDER BY {key} LIMIT {min(limit, total - offset)} OFFSET {offset}"
        rows = await self._query(f"SELECT id {source} {page_clause}", *parameters)
        return SearchResult([run_id for (run_id,) in rows], total, counts)

    async def _count_by_status(self, agents: Collection[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (status, agent), count in (await self.count_root_runs()).items():
            counts[status] += count if agent in agents else 0
        return counts

    def close(self) -> None:
        with self._lock:
            self._db.close()

    async def _reconcile_range(self, after_number: int, last_number: int) -> None:
        """Make the index equal the journal for `after_number < number <= last_number`."""
        for start in range(after_number, last_number, _BATCH_SIZE):
            sql = _SELECT_VERSIONS.format(start, min(start + _BATCH_SIZE, last_number))
            indexed = set(await self._query(sql))
            stored = set(map(tuple, await self._journal._query(sql)))
            deleted = {number for number, *_ in indexed} - {number for number, *_ in stored}
            await self._modify("DELETE FROM runs WHERE number = ?", zip(deleted))
            if stale := [number for number, *_ in stored - indexed]:
                await self._copy_rows("number BETWEEN $1 AND $2", min(stale), max(stale))

    async def _copy_rows(self, condition: str, *parameters: Any) -> None:
        rows = await self._journal._query(f"{_SELECT_SOURCE} WHERE {condition}", *parameters)
        await self._modify(_UPSERT, rows)

    async def _count(self, source: str, *parameters: Any) -> int:
        [(count,)] = await self._query(f"SELECT count(*) {source}", *parameters)
        return int(count)

    async def _query(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._run_transaction(lambda db: db.execute(sql, parameters).fetchall())

    async def _modify(self, sql: str, rows: Iterable[Row]) -> None:
        def execute(db: sqlite3.Connection) -> None:
            self.version += db.executemany(sql, rows).rowcount

        await self._run_transaction(execute)

    async def _run_transaction[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        def run_locked() -> T:
            with self._lock, self._db:
                return operation(self._db)

        try:
            return await run_in_thread(run_locked)
        except sqlite3.Error as error:
            raise JournalError(
                f"The server's index of runs, a temporary file, can't be used ({error}). "
                "Free some disk space, or set TMPDIR to a directory that has some."
            ) from None


def _build_placeholders(values: Collection[str]) -> str:
    return ", ".join("?" * len(values))
