"""Measure `runtime.list(50, metadata=...)` in a large journal, on SQLite and PostgreSQL.

    python benchmarks/applications.py [sqlite] [postgres] [--runs 1000000]

The summary rows and their index entries are bulk-loaded, without events, which a listing never
reads. Each user has 100 runs, and one tenant has 90% of all runs. Each page is checked against the
expected ids. PostgreSQL is measured before and after it has statistics.
"""

import argparse
import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from functools import cache
from itertools import batched, islice
from pathlib import Path
from statistics import median

import asyncpg

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from outlast import Runtime
from outlast.core.metadata import compute_digests
from outlast.core.run_info import RunInfo
from outlast.journal.base import COLUMNS, encode_run_row
from tests.support.services import Postgres

PAGE_SIZE = 50
RUNS_PER_USER = 100
SAMPLE_COUNT = 30


def build_metadata(number, run_count):
    user_index = number % max(run_count // RUNS_PER_USER, 10)
    user = "inactive" if number <= RUNS_PER_USER else f"user-{user_index}"
    tenant = "small" if user_index % 10 == 9 else "large"
    return {"tenant": tenant, "user": user}


@cache
def compute_digest(key, value):
    return compute_digests({key: value})[0]


def iterate_batches(run_count):
    """Yield rows for the tables `runs` and `run_metadata`."""
    for numbers in batched(range(1, run_count + 1), 20_000, strict=False):
        run_rows, digest_rows = [], []
        for number in numbers:
            metadata = build_metadata(number, run_count)
            info = RunInfo(
                f"run-{number}", "support", "Where is my order?", "", "completed", metadata=metadata
            )
            run_rows.append((number, *encode_run_row(info)))
            digest_rows += [(number, compute_digest(*item)) for item in metadata.items()]
        yield run_rows, digest_rows


def load_sqlite(path, run_count):
    insert_run = f"INSERT INTO runs (number, {', '.join(COLUMNS)}) VALUES (?{', ?' * len(COLUMNS)})"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA cache_size=-300000")
        for run_rows, digest_rows in iterate_batches(run_count):
            db.executemany(insert_run, run_rows)
            db.executemany("INSERT INTO run_metadata VALUES (?, ?)", digest_rows)


async def load_postgres(url, run_count):
    db = await asyncpg.connect(url)
    try:
        for table in "runs", "run_metadata":
            await db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
        await db.execute("SET session_replication_role = replica")  # skips the foreign key checks
        for run_rows, digest_rows in iterate_batches(run_count):
            records = [(0, *row) for row in run_rows]
            columns = "seq", "number", *COLUMNS
            await db.copy_records_to_table("runs", records=records, columns=columns)
            await db.copy_records_to_table("run_metadata", records=digest_rows)
    finally:
        await db.close()


def list_expected_ids(metadata, end_number, run_count):
    numbers = (
        number
        for number in range(end_number - 1, 0, -1)
        if metadata.items() <= build_metadata(number, run_count).items()
    )
    return [f"run-{number}" for number in islice(numbers, PAGE_SIZE)]


def measure_listings(title, location, run_count):
    cases = {
        "one user": ({"user": "user-3"}, None),
        "a user with only old runs": ({"user": "inactive"}, None),
        "tenant and user": ({"tenant": "large", "user": "user-3"}, None),
        "tenant and user, from the middle": ({"tenant": "large", "user": "user-3"}, run_count // 2),
        "tenant and an unknown user": ({"tenant": "large", "user": "unknown"}, None),
        "the large tenant": ({"tenant": "large"}, None),
    }
    print(f"{title}, {run_count:,} runs (ms: first, median and maximum of {SAMPLE_COUNT})")
    with Runtime(location) as runtime:
        runtime.list(1)  # opens the connection for queries
        for name, (metadata, end_number) in cases.items():
            expected_ids = list_expected_ids(metadata, end_number or run_count + 1, run_count)
            before = end_number and f"run-{end_number}"
            times = []
            for _ in range(SAMPLE_COUNT):
                start_time = time.perf_counter()
                page = runtime.list(PAGE_SIZE, metadata=metadata, before=before)
                times.append((time.perf_counter() - start_time) * 1000)
                assert [info.id for info in page] == expected_ids, name
            print(f"  {name:34}{times[0]:8.2f}{median(times):8.2f}{max(times):8.2f}", flush=True)


def create_tables(location):
    with Runtime(location):
        pass


def measure_sqlite(run_count):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "journal.db"
        create_tables(path)
        load_sqlite(path, run_count)
        measure_listings("SQLite", path, run_count)


def measure_postgres(run_count):
    with Postgres() as postgres:
        url = postgres.new_database()
        create_tables(url)
        asyncio.run(load_postgres(url, run_count))
        measure_listings("PostgreSQL without statistics", url, run_count)
        postgres.sql("VACUUM ANALYZE", url)
        measure_listings("PostgreSQL", url, run_count)


def main():
    parts = {"sqlite": measure_sqlite, "postgres": measure_postgres}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("databases", nargs="*", choices=parts)
    parser.add_argument("--runs", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for name in arguments.databases or parts:
        parts[name](arguments.runs)


if __name__ == "__main__":
    main()
