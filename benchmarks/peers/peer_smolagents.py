"""smolagents ToolCallingAgent. It is synchronous and stateful: one agent and thread per run."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from common import MAX_STEPS, MODEL_NAME, RunAgent, Workload, echo_sync
from rich.console import Console
from smolagents import (
    AgentLogger,
    ChatMessageStreamDelta,
    LogLevel,
    OpenAIModel,
    Tool,
    ToolCallingAgent,
)


class Echo(Tool):
    name = "echo"
    description = "Return `size` characters."
    inputs = {key: {"type": "integer", "description": key} for key in ("step", "index", "size")}
    output_type = "string"

    def forward(self, step: int, index: int, size: int) -> str:
        return echo_sync(step, index, size)


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    model = OpenAIModel(MODEL_NAME, api_base=base_url, api_key="none")

    def run_sync(prompt: str, run_id: str) -> str:
        options = {"max_steps": MAX_STEPS, "verbosity_level": LogLevel.OFF}
        if not workload.on_delta:
            return str(ToolCallingAgent([Echo()], model, **options).run(prompt))
        # It renders a stream on its console at every verbosity level.
        logger = AgentLogger(LogLevel.OFF, Console(quiet=True))
        agent = ToolCallingAgent([Echo()], model, stream_outputs=True, logger=logger, **options)
        for event in agent.run(prompt, stream=True):
            if isinstance(event, ChatMessageStreamDelta):
                workload.on_delta(run_id, event.content)
        return str(event.output)

    with ThreadPoolExecutor(200) as pool:

        async def run(prompt: str, run_id: str) -> str:
            return await asyncio.wrap_future(pool.submit(run_sync, prompt, run_id))

        yield run
