"""The agent for tests whose workers run in separate processes.

Each call appends its number and process id to the file `calls`, and waits for the file `go`.
"""

import os
import signal
import time
from pathlib import Path

from outlast import Agent, ToolCall
from outlast.journal.postgres.journal import PostgresJournal
from outlast.testing import ScriptedModel


def step(number: int) -> int:
    with Path("calls").open("a") as calls:
        calls.write(f"{number} {os.getpid()}\n")
    while not Path("go").exists():
        time.sleep(0.02)
    return number


agent = Agent(
    "counter", ScriptedModel(*[ToolCall("step", {"number": n}) for n in range(3)], "done"), [step]
)

if os.environ.get("FREEZE_BEFORE_CALL"):

    async def flush(self):  # the driver's last step between committing a start and the call
        os.kill(os.getpid(), signal.SIGSTOP)

    PostgresJournal.flush = flush
