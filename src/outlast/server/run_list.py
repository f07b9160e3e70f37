"""Listing, searching and watching runs. The search index is synchronized only on demand."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, replace
from typing import get_args

from outlast.core.errors import JournalError
from outlast.core.events import Status
from outlast.core.metadata import NO_METADATA, Metadata
from outlast.core.run_info import RunInfo
from outlast.journal import queries
from outlast.journal.base import Journal
from outlast.journal.chat_text import ForkInfo, read_fork_infos
from outlast.journal.queries import RunFilter
from outlast.journal.search_index import SLEEPING, RunOrder, SearchIndex
from outlast.runtime.runtime import AsyncRuntime
from outlast.server.schemas import Page

_POLL_INTERVAL_SECONDS = 0.7
_MAX_INDEX_AGE_SECONDS = 3
_MAX_CACHED_FORKS = 5000
_OTHER_STATUSES = [status for status in get_args(Status) if status not in ("completed", "running")]


@dataclass(frozen=True, slots=True, kw_only=True)
class PageQuery:
    """The conditions on a page's runs. An empty one matches every run."""

    text: str = ""
    """Every term must occur."""
    includes_imported: bool = False
    """Whether `text` may match the messages of an imported history."""
    statuses: Collection[str] = ()
    is_sleeping: bool | None = None
    agents: Collection[str] = ()
    metadata: Metadata = NO_METADATA
    before_id: str | None = None
    order: RunOrder = "created"
    offset: int = 0
    limit: int = 50

    @property
    def indexed_statuses(self) -> set[str]:
        """The index distinguishes the `waiting` runs that are sleeping."""
        statuses = set(self.statuses or get_args(Status))
        sleeping = {SLEEPING} if "waiting" in statuses else set()
        if self.is_sleeping is None:
            return statuses | sleeping
        return sleeping if self.is_sleeping else statuses


class RunList:
    def __init__(self, runtime: AsyncRuntime, journal: Journal) -> None:
        self.index = SearchIndex(journal)
        self._runtime = runtime
        self._journal = journal
        self._synchronized_at = 0.0
        self._lock = asyncio.Lock()
        self._forks: dict[tuple[str, float], ForkInfo | None] = {}
        """By a run's `id` and `created`. None if it is not a fork."""

    async def synchronize(self, max_age_seconds: float = 0) -> None:
        """Update the index with every process's changes. Concurrent callers share one update."""
        requested_at = time.time()
        async with self._lock:
            if requested_at - max_age_seconds < self._synchronized_at <= time.time():
                return
            started_at = time.time()
            await self.index.synchronize(since=min(self._synchronized_at, started_at))
            await self._mark_interrupted_runs()
            self._synchronized_at = started_at

    async def watch_changes(self, metadata: Metadata = NO_METADATA) -> AsyncGenerator[None]:
        """Yield immediately, and then whenever the list of the runs with `metadata` has changed."""
        index_version = None
        version: object = None
        reported_version: object = None
        while True:
            try:
                await self.synchronize(_POLL_INTERVAL_SECONDS)
                if index_version != self.index.version:
                    index_version = self.index.version
                    version = await self._summarize_runs(metadata) if metadata else index_version
            except JournalError:  # the start and the end of an outage count as changes
                index_version = version = -1
            if version != reported_version:
                reported_version = version
                yield
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _summarize_runs(self, metadata: Metadata) -> object:
        """Return a value that changes with the runs that have `metadata`, and with no others."""
        roots = RunFilter(roots_only=True, metadata=metadata)
        latest = await queries.list_runs(self._journal, roots, limit=1, order_by="updated")
        return latest, await self._count_by_status(roots)

    async def get_page(self, query: PageQuery) -> Page:
        """Return a page of root runs, latest first. Its counts ignore the conditions on status."""
        is_index_recent = time.time() - self._synchronized_at < _MAX_INDEX_AGE_SECONDS
        is_journal_wide = not (query.metadata or query.before_id)
        needs_index = query.text or query.statuses or query.is_sleeping is not None
        if needs_index or (is_index_recent and is_journal_wide):
            return await self._read_page_from_index(query)
        return await self._read_page_from_journal(query)

    async def _read_page_from_index(self, query: PageQuery) -> Page:
        await self.synchronize()
        if query.metadata:
            known_agents = await queries.list_root_agents(self._journal, query.metadata)
        else:
            known_agents = {agent for _, agent in await self.index.count_root_runs()}
        run_ids, total, counts = await self.index.search_runs(
            query.text,
            query.indexed_statuses,
            known_agents.intersection(query.agents or known_agents),
            query.offset,
            query.limit,
            query.metadata,
            query.before_id,
            query.order,
            query.includes_imported,
        )
        matches = RunFilter(ids=run_ids, metadata=query.metadata)
        runs = await self._list_runs(matches, order=query.order)
        sleeping_count = counts.pop(SLEEPING, 0)
        counts["waiting"] += sleeping_count
        return Page(runs, total, dict(+counts), sleeping_count, sorted(known_agents))

    async def _read_page_from_journal(self, query: PageQuery) -> Page:
        roots = RunFilter(roots_only=True, metadata=query.metadata)
        known_agents = await queries.list_root_agents(self._journal, query.metadata)
        if query.agents:
            roots = replace(roots, agents=known_agents.intersection(query.agents))
        counts = await self._count_by_status(roots)
        sleeping = replace(roots, statuses=["waiting"], sleeping_only=True)
        sleeping_count = counts["waiting"] and await queries.count_runs(self._journal, sleeping)
        total = counts.total()
        if query.before_id:
            roots = replace(roots, before_id=query.before_id)
            total = await queries.count_runs(self._journal, roots)
        runs = await self._list_runs(roots, query.limit, min(query.offset, total), query.order)
        return Page(runs, total, dict(+counts), sleeping_count, sorted(known_agents))

    async def find_forks(self, runs: Collection[RunInfo]) -> dict[str, ForkInfo]:
        """Return by id the fork point of each of `runs` that is a fork."""
        keys = {run.id: (run.id, run.created) for run in runs}
        forks = {run_id: self._forks[key] for run_id, key in keys.items() if key in self._forks}
        if missing_ids := [run_id for run_id in keys if run_id not in forks]:
            forks |= await read_fork_infos(self._journal, missing_ids)
        if len(self._forks) > _MAX_CACHED_FORKS:
            self._forks.clear()
        # A fork that has no message yet may still receive one.
        self._forks |= {
            keys[run_id]: fork for run_id, fork in forks.items() if not fork or fork.message
        }
        return {run_id: fork for run_id, fork in forks.items() if fork}

    async def _count_by_status(self, run_filter: RunFilter) -> Counter[str]:
        # Completed runs are counted by subtraction. Grouping all rows is slower, and each thread
        # that sorts retains the memory.
        others = replace(run_filter, statuses=_OTHER_STATUSES)
        counts = Counter(await queries.count_runs_by_status(self._journal, others))
        running = await self._list_runs(replace(run_filter, statuses=["running"]))
        counts.update(info.status for info in running)
        counts["completed"] += await queries.count_runs(self._journal, run_filter) - counts.total()
        return counts

    async def _list_runs(
        self,
        run_filter: RunFilter,
        limit: int | None = None,
        offset: int = 0,
        order: RunOrder = "created",
    ) -> list[RunInfo]:
        infos = await queries.list_runs(
            self._journal, run_filter, limit=limit, offset=offset, order_by=order
        )
        return await self._runtime.resolve_statuses(infos)

    async def _mark_interrupted_runs(self) -> None:
        """Index the runs whose driver has died, since that changes no row in the journal."""
        running_ids = await self.index.list_running_ids()
        run_ids = {run_id for run_id in running_ids if not self._runtime.has_active_task(run_id)}
        if not run_ids:
            return
        running = RunFilter(statuses=["running"])
        infos = await queries.list_runs(self._journal, running, order_by=None)
        infos = await self._runtime.resolve_statuses([info for info in infos if info.id in run_ids])
        if changed := [info for info in infos if info.status != "running"]:
            await self.index.update_statuses(changed)
