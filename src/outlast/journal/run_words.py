"""The searchable words of each run, cached in the journal's `run_words` table.

Only a search writes the table, so an append costs nothing more. A row is valid while the run's
`updated` equals its own, and is deleted with its run.
"""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from outlast.core.errors import JournalError
from outlast.journal.base import Journal
from outlast.journal.chat_text import read_chat_texts

logger = logging.getLogger(__name__)

VISIBLE_WORDS_SQL = "substr(words, 1, instr(words, char(10)))"
"""A run's words without those of its imported history, which follow a newline."""

_WRITE_RETRY_DELAY_SECONDS = 60
_SELECT_WORDS = "SELECT run, id, updated, words FROM run_words WHERE run IN ({})"
_SELECT_LABELS = "SELECT id, agent, model, title FROM runs WHERE number IN ({})"
_VALUES_ROW = "(CAST(${} AS bigint), CAST(${} AS text), CAST(${} AS float8), CAST(${} AS text))"
# A run that is running or queued can receive a message without a change to its `updated`.
_UPSERT_WORDS = """WITH new (run, id, updated, words) AS (VALUES {})
    INSERT INTO run_words SELECT new.* FROM new CROSS JOIN runs
    WHERE number = run AND runs.id = new.id AND runs.updated = new.updated
    AND status NOT IN ('running', 'queued') ORDER BY run
    ON CONFLICT (run) DO UPDATE SET updated = excluded.updated, words = excluded.words"""


class RunVersion(NamedTuple):
    number: int
    id: str
    updated: float


class RunWordCache:
    """Works without the table too, as in a read-only journal, by reading the runs' events."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._next_write_time = 0.0

    async def is_empty(self) -> bool:
        with suppress(JournalError):
            return not await self._journal._query("SELECT 1 FROM run_words LIMIT 1")
        return True

    async def load_words(self, runs: Sequence[RunVersion]) -> dict[RunVersion, str]:
        """Return the distinct case-folded words of each run, and store those that were missing."""
        stored_words = await self._read_stored_words(runs)
        words_by_run = {run: stored_words[run] for run in runs if run in stored_words}
        if missing_runs := [run for run in runs if run not in stored_words]:
            extracted_words = await self._extract_words(missing_runs)
            await self._store_words(extracted_words)
            words_by_run |= extracted_words
        return words_by_run

    async def _read_stored_words(self, runs: Sequence[RunVersion]) -> dict[tuple[object, ...], str]:
        with suppress(JournalError):  # a read-only journal of an earlier format lacks the table
            rows = await self._journal._query(_SELECT_WORDS.format(_join_numbers(runs)))
            return {(number, id, updated): words for number, id, updated, words in rows}
        return {}

    async def _extract_words(self, runs: Sequence[RunVersion]) -> dict[RunVersion, str]:
        texts = await read_chat_texts(self._journal, [run.id for run in runs])
        for labels in await self._journal._query(_SELECT_LABELS.format(_join_numbers(runs))):
            if run_texts := texts.get(labels[0]):
                run_texts.messages.extend(labels)
        return {run: "\n".join(map(_join_distinct_words, texts[run.id])) for run in runs}

    async def _store_words(self, words_by_run: Mapping[RunVersion, str]) -> None:
        if time.monotonic() < self._next_write_time:
            return
        values = [value for run, words in words_by_run.items() for value in (*run, words)]
        rows = ", ".join([_VALUES_ROW] * len(words_by_run)).format(*range(1, len(values) + 1))
        try:
            await self._journal._write(_UPSERT_WORDS.format(rows), *values)
        except JournalError as error:
            logger.debug("The search's words were not stored. %s", error)
            self._next_write_time = time.monotonic() + _WRITE_RETRY_DELAY_SECONDS


def _join_numbers(runs: Iterable[RunVersion]) -> str:
    return ", ".join(str(run.number) for run in runs)


def _join_distinct_words(texts: Iterable[str]) -> str:
    """A search term has no whitespace, so it matches the result if it matches one of `texts`."""
    return " ".join(dict.fromkeys(" ".join(texts).casefold().split()))
