"""The agent that Outlast's workers serve in benchmarks/cluster.py."""

import os
import time

from outlast import Agent, Context, Model

LOG = os.environ.get("BENCH_CALLS")
log = LOG and os.open(LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def echo(step: int, index: int, size: int, context: Context) -> str:
    """Return `size` characters."""
    if log:
        os.write(log, f"{context.run_id} {context.call_id} {os.getpid()} {time.time()}\n".encode())
    return os.urandom(size // 2).hex()


model = Model("openai-chat/scripted", base_url=os.environ["BENCH_MODEL"], api_key="none")
agent = Agent("bench", model, [echo], max_steps=10_000)
