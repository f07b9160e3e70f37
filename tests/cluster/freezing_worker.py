"""The example pipeline, for a worker process that is killed after a chosen write of each run.

With FREEZE set, the run with the id N and its child runs stop for good at their Nth journal write,
which is then marked by the file `frozen-N`. One SIGKILL thus ends each run at another write.
"""

import asyncio
import os
from collections import Counter
from datetime import timedelta
from pathlib import Path

from examples import nightly_report
from outlast.journal.postgres.journal import PostgresJournal
from outlast.journal.sqlite.journal import SQLiteJournal
from outlast.runtime.recovery import LocalRecovery

nightly_report.timedelta = lambda hours: timedelta(seconds=1)
publish_report = nightly_report.publish_report
write_counts = Counter()
background_tasks = []


def add_freezing(append):
    async def append_or_freeze(journal, before, after, seq, bodies):
        run_id = after.parent or after.id
        write_counts[run_id] += 1
        write_number = write_counts[run_id]
        if write_number <= int(run_id):
            is_stored = await append(journal, before, after, seq, bodies)
            if write_number < int(run_id):
                return is_stored
            Path(f"frozen-{run_id}").touch()
        return await asyncio.Future()

    return append_or_freeze


def run_in_background(recover_run):
    """Keep a frozen run from blocking the recovery of the others, which is sequential."""

    async def start_recovery(recovery, run_id):
        background_tasks.append(asyncio.create_task(recover_run(recovery, run_id)))

    return start_recovery


if os.environ.get("FREEZE"):
    SQLiteJournal.append = add_freezing(SQLiteJournal.append)
    PostgresJournal.append = add_freezing(PostgresJournal.append)
    LocalRecovery.recover_run = run_in_background(LocalRecovery.recover_run)
