"""The overview's sums, in a SQLite file that is rebuilt from the journal if it is deleted."""

import json
import sqlite3
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from hashlib import blake2b
from typing import Literal, NamedTuple

from outlast.core.errors import JournalError
from outlast.journal.search_index import SMALL_CACHE_PRAGMA
from outlast.system.settings import get_data_directory
from outlast.system.threads import run_in_thread

_FILE_VERSION = 2
"""Increase it when a metric's definition or encoding changes."""


class StoredBlock(NamedTuple):
    """The aggregate of one block of runs. The `bytes` fields are MessagePack."""

    block: int
    checksum: int
    """That of the block's `BlockVersion` when it was aggregated."""
    ended_at: int
    """The sums have nothing from this Unix time on."""
    overall: bytes
    agent: bytes
    model: bytes
    tool: bytes
    folds: bytes


_SCHEMA = f"""
    PRAGMA page_size=16384; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;
    {SMALL_CACHE_PRAGMA};
    CREATE TABLE IF NOT EXISTS blocks (
        block INTEGER PRIMARY KEY, {", ".join(StoredBlock._fields[1:])}
    )"""
_REPLACE_BLOCK = f"REPLACE INTO blocks VALUES ({', '.join('?' * len(StoredBlock._fields))})"
_IS_LISTED = "block IN (SELECT value FROM json_each(?))"


class MetricsDatabase:
    """Each row is complete in itself, so servers may share the file."""

    def __init__(self, journal_name: str) -> None:
        digest = blake2b(journal_name.encode(), digest_size=8).hexdigest()
        self._path = get_data_directory() / f"overview-{digest}-{_FILE_VERSION}.db"

    async def read_checksums(self) -> dict[int, int]:
        sql = "SELECT json_group_array(json_array(block, checksum)) FROM blocks"
        [text] = await self._run_transaction(lambda db: db.execute(sql).fetchone())
        return dict(json.loads(text))

    async def read_blocks(self, blocks: Sequence[int]) -> dict[int, StoredBlock]:
        sql = f"SELECT * FROM blocks WHERE {_IS_LISTED}"
        rows = await self._run_transaction(
            lambda db: db.execute(sql, [json.dumps(blocks)]).fetchall()
        )
        return {row[0]: StoredBlock(*row) for row in rows}

    async def read_tables(
        self, column: Literal["agent", "model", "tool"], start: int
    ) -> list[tuple[bytes, bytes]]:
        """Return `overall` and `column` of each block that has sums from the Unix time `start`."""
        sql = f"SELECT overall, {column} FROM blocks WHERE ended_at > ?"
        return await self._run_transaction(lambda db: db.execute(sql, [start]).fetchall())

    async def replace_blocks(self, blocks: Sequence[StoredBlock]) -> None:
        await self._run_transaction(lambda db: db.executemany(_REPLACE_BLOCK, blocks))

    async def delete_blocks(self, blocks: Collection[int]) -> None:
        sql = f"DELETE FROM blocks WHERE {_IS_LISTED}"
        await self._run_transaction(lambda db: db.execute(sql, [json.dumps([*blocks])]))

    async def _run_transaction[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        def run_connected() -> T:
            if not self._path.exists():
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
            with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
                db.executescript(_SCHEMA)
                return operation(db)

        try:
            return await run_in_thread(run_connected)
        except (sqlite3.Error, OSError) as error:
            raise JournalError(
                f"The overview's file {self._path} can't be used ({error}). Delete it."
            ) from None
