"""The metrics of many runs, aggregated incrementally from the journal.

Runs are aggregated in blocks of consecutive numbers, so that a query, a comparison and a write each
serve hundreds of runs.
"""

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import tzinfo
from itertools import batched

import msgspec

from outlast.journal import codec
from outlast.journal.base import Journal
from outlast.journal.metrics_database import MetricsDatabase, StoredBlock
from outlast.journal.run_versions import (
    BlockVersion,
    RunVersion,
    list_block_versions,
    list_versions_by_id,
    list_versions_in_block,
)
from outlast.server.metrics.aggregation import RunFold
from outlast.server.metrics.overview import Overview, SlotSeries, TimeAxis, build_overview
from outlast.server.metrics.sums import BUCKET_SECONDS, Grouping, SumTable, SumTables, create_table
from outlast.server.schemas import RunTime

_BLOCKS_PER_WRITE = 16
_CONCURRENT_BLOCK_COUNT = 2  # the database reads one block while the event loop folds another
_EVENTS_PER_QUERY = 4096
_MAX_CACHED_FOLDS = 5000
_MAX_WAIT_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 0.5
_TIME_SLICE_SECONDS = 0.001  # aggregation shares the event loop with the runs

_decode_folds = msgspec.msgpack.Decoder(dict[int, RunFold]).decode
_decode_table = msgspec.msgpack.Decoder(SumTable).decode


class MetricsStore:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._database = MetricsDatabase(journal.name)
        self._outdated_blocks: dict[int, BlockVersion] = {}
        self._aggregation: asyncio.Task[None] | None = None
        self._block_semaphore = asyncio.Semaphore(_CONCURRENT_BLOCK_COUNT)
        self._listed_folds: dict[int, RunFold] = {}
        self._listing_lock = asyncio.Lock()
        self._yield_deadline = 0.0
        self._pause_count = 0
        self._pause_deadline = 0.0
        self._resumed = asyncio.Event()

    async def read_overview(self, grouping: Grouping, days: int, zone: tzinfo) -> Overview:
        """Return the metrics of the last `days`, without waiting for a large backlog.

        Recent runs are aggregated first, so a short period is complete before the whole journal is.
        """
        aggregation = await self._start_aggregation()
        done, _ = await asyncio.wait([aggregation], timeout=_MAX_WAIT_SECONDS)
        if done:
            aggregation.result()
        axis = TimeAxis(days, zone)
        outdated = self._outdated_blocks.values()
        uncounted = sum(version.run_count for version in outdated if version.updated >= axis.start)
        overall, grouped = SlotSeries(axis), SlotSeries(axis)
        for overall_table, table in await self._database.read_tables(grouping, axis.start):
            overall.add_table(_decode_table(overall_table))
            grouped.add_table(_decode_table(table))
            await self._yield_if_due()
        return build_overview(axis, overall, grouping, grouped, uncounted)

    async def read_working_times(self, run_ids: Collection[str]) -> dict[str, RunTime]:
        """Return the working time of each of `run_ids` that exists."""
        versions = await list_versions_by_id(self._journal, run_ids)
        async with self._listing_lock:
            folds = self._listed_folds
            if len(folds) > _MAX_CACHED_FOLDS:
                folds.clear()
            await self._fold_runs([*versions.values()], folds, SumTables())
            times = {id: folds[run.number].working_time for id, run in versions.items()}
        return {id: RunTime(item.total_seconds, item.counted_until) for id, item in times.items()}

    async def synchronize(self) -> None:
        """Aggregate every change in the journal."""
        await asyncio.shield(await self._start_aggregation())

    @contextmanager
    def pause_aggregation(self) -> Iterator[None]:
        """Leave the database and the CPU to a request, whose every query would otherwise queue.

        Overlapping pauses share one limit of _MAX_PAUSE_SECONDS, so they can't stop aggregation.
        """
        if not self._pause_count:
            self._pause_deadline = time.monotonic() + _MAX_PAUSE_SECONDS
            self._resumed.clear()
        self._pause_count += 1
        try:
            yield
        finally:
            self._pause_count -= 1
            if not self._pause_count:
                self._resumed.set()

    async def close(self) -> None:
        if self._aggregation:
            self._aggregation.cancel()
            await asyncio.gather(self._aggregation, return_exceptions=True)

    async def _start_aggregation(self) -> asyncio.Task[None]:
        """Find the blocks that have changed, and return the task that aggregates them."""
        versions = await list_block_versions(self._journal)
        checksums = await self._database.read_checksums()
        if deleted_blocks := checksums.keys() - versions.keys():
            await self._database.delete_blocks(deleted_blocks)
        self._outdated_blocks = {
            block: version
            for block, version in versions.items()
            if checksums.get(block) != version.checksum
        }
        if not self._aggregation or self._aggregation.done():
            self._aggregation = asyncio.create_task(self._aggregate_outdated_blocks())
        return self._aggregation

    async def _aggregate_outdated_blocks(self) -> None:
        while self._outdated_blocks:
            latest_first = sorted(self._outdated_blocks.values(), key=lambda item: -item.updated)
            for versions in batched(latest_first, _BLOCKS_PER_WRITE, strict=False):
                await self._aggregate_blocks(versions)
                for version in versions:
                    if self._outdated_blocks.get(version.block) == version:
                        del self._outdated_blocks[version.block]

    async def _aggregate_blocks(self, versions: Sequence[BlockVersion]) -> None:
        stored = await self._database.read_blocks([version.block for version in versions])
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._aggregate_block(version, stored.get(version.block)))
                    for version in versions
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self._database.replace_blocks([task.result() for task in tasks])

    async def _aggregate_block(
        self, version: BlockVersion, stored: StoredBlock | None
    ) -> StoredBlock:
        """Return `stored` with the new events of its runs added."""
        async with self._block_semaphore:
            runs = await list_versions_in_block(self._journal, version.block)
            folds, tables = _decode_block(stored, runs)
            changed_runs = [
                run
                for run in runs
                if run.number not in folds or folds[run.number].updated != run.updated
            ]
            await self._fold_runs(changed_runs, folds, tables)
        sum_tables = msgspec.structs.astuple(tables)
        last_bucket = max((max(table)[0] for table in sum_tables if table), default=0)
        return StoredBlock(
            version.block,
            version.checksum,
            (last_bucket + 1) * BUCKET_SECONDS,
            *map(msgspec.msgpack.encode, (*sum_tables, folds)),
        )

    async def _fold_runs(
        self, runs: Sequence[RunVersion], folds: dict[int, RunFold], tables: SumTables
    ) -> None:
        """Apply the new events of `runs` to their `folds`, which are created if necessary."""
        for number, created, updated in runs:
            fold = folds.get(number)
            if fold is None or fold.created != created:
                fold = folds[number] = RunFold(created)
            fold.updated = updated
        numbers = [number for number, _, _ in runs]
        while numbers:
            limit = _EVENTS_PER_QUERY // len(numbers)
            cursors = [(number, folds[number].seq) for number in numbers]
            arrays = await self._journal.read_abridged_events(cursors, limit)
            numbers = []
            for (number, seq), array in zip(cursors, arrays, strict=True):
                try:
                    events = codec.decode_array(array)
                except TypeError, ValueError:  # one corrupt run must not hide the others
                    continue
                folds[number].apply_events(events, tables)
                if folds[number].seq == seq + limit:
                    numbers.append(number)
                await self._yield_if_due()

    async def _yield_if_due(self) -> None:
        if self._pause_count and (timeout := self._pause_deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._resumed.wait(), timeout)
        if time.monotonic() > self._yield_deadline:
            await asyncio.sleep(0)
            self._yield_deadline = time.monotonic() + _TIME_SLICE_SECONDS


def _decode_block(
    stored: StoredBlock | None, runs: Sequence[RunVersion]
) -> tuple[dict[int, RunFold], SumTables]:
    """Return the folds and sums of `stored`, or empty ones if any of its runs was deleted."""
    if stored:
        folds = _decode_folds(stored.folds)
        creation_times = {run.number: run.created for run in runs}
        if all(creation_times.get(number) == fold.created for number, fold in folds.items()):
            encoded_tables = stored.overall, stored.agent, stored.model, stored.tool
            return folds, SumTables(*map(create_table, map(_decode_table, encoded_tables)))
    return {}, SumTables()
