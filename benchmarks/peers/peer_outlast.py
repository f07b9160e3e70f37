"""Outlast, with its default durability."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common import MAX_STEPS, MODEL_NAME, RunAgent, Workload

from outlast import Agent, AsyncRuntime, Model


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    # A window that holds the whole history, so that it sends as much as the peers do.
    spec = f"openai-chat/{MODEL_NAME}"
    model = Model(spec, base_url=base_url, api_key="none", context_window=10**7)
    agent = Agent(
        "bench", model, workload.tools, output_type=workload.output_type, max_steps=MAX_STEPS
    )
    async with AsyncRuntime(db) as runtime:

        async def run(prompt: str, run_id: str) -> object:
            return (await runtime.run(agent, prompt, id=run_id)).output

        async def stream(prompt: str, run_id: str) -> object:
            handle = await runtime.start(agent, prompt, id=run_id)
            async for event in handle.events():
                if event.type == "text_delta":
                    workload.on_delta(run_id, event.text)
            return (await handle.result()).output

        yield stream if workload.on_delta else run
