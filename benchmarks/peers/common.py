"""The interface of a driver, and the tool of the untyped scenarios.

A driver is a module `peer_NAME.py` with an async context manager

    open_peer(base_url: str, db: str, variant: str, workload: Workload) -> RunAgent

`db` is a path for its SQLite file. It yields a function of a prompt and a run id, which returns the
run's output.
"""

import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

MAX_STEPS = 1000
MODEL_NAME = "gpt-4.1-mini"  # a real name, so that price and profile lookups are timed too

ticks: list[tuple[float, float]] = []
"""(wall, CPU) seconds at each tool call."""

RunAgent = Callable[[str, str], Awaitable[object]]


class Workload(NamedTuple):
    tools: list[Callable]
    output_type: type | None = None
    on_delta: Callable[[str, str], None] | None = None
    """If set, the driver streams, and calls this with the run id and each text delta."""


def build_tokens(count: int) -> list[str]:
    """Return the deltas of a streamed answer. They differ, so a check detects any reordering."""
    return [f"w{index}" if index == 0 else f" w{index}" for index in range(count)]


def echo_sync(step: int, index: int, size: int) -> str:
    ticks.append((time.perf_counter(), time.process_time()))
    return os.urandom(size // 2).hex()


async def echo(step: int, index: int, size: int) -> str:
    """Return `size` characters."""
    return echo_sync(step, index, size)


ECHO_SCHEMA = {
    "type": "function",
    "function": {
        "name": "echo",
        "description": "Return `size` characters.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": "integer"} for name in ("step", "index", "size")},
            "required": ["step", "index", "size"],
        },
    },
}
