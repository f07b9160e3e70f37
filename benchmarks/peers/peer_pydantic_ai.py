"""Pydantic AI. Variants: `plain`; `dbos` (SQLite, the tool marked as a DBOS step);
`dbos-wal` (the same on a file switched to WAL first); `dbos-unmarked` (the tool left unmarked).
"""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, closing

from common import MAX_STEPS, MODEL_NAME, RunAgent, Workload
from pydantic_ai import Agent, RunContext, UsageLimits
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    model = OpenAIChatModel(MODEL_NAME, provider=OpenAIProvider(base_url=base_url, api_key="none"))
    limits = UsageLimits(request_limit=MAX_STEPS)
    options = {"name": "bench", "deps_type": str, "output_type": workload.output_type or str}

    async def forward_deltas(context: RunContext[str], events: AsyncIterable[object]) -> None:
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                workload.on_delta(context.deps, event.delta.content_delta)
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                workload.on_delta(context.deps, event.part.content)

    handler = forward_deltas if workload.on_delta else None
    if variant == "plain":
        agent = Agent(model, tools=workload.tools, **options)

        async def run_plain(prompt: str, run_id: str) -> object:
            result = await agent.run(
                prompt, deps=run_id, usage_limits=limits, event_stream_handler=handler
            )
            return result.output

        yield run_plain
        return

    import sqlite3

    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    if variant == "dbos-wal":
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{db}", "enable_otlp": False})
    tools = [tool if variant == "dbos-unmarked" else DBOS.step()(tool) for tool in workload.tools]
    durability = DBOSDurability(event_stream_handler=handler)
    agent = Agent(model, tools=tools, capabilities=[durability], **options)

    @DBOS.workflow()
    async def workflow(prompt: str, run_id: str) -> object:
        return (await agent.run(prompt, deps=run_id, usage_limits=limits)).output

    async def run(prompt: str, run_id: str) -> object:
        with SetWorkflowID(run_id):
            return await workflow(prompt, run_id)

    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
