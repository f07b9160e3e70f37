"""Agno. Variants: `plain`; `sqlite` (SqliteDb, by default written when the run ends);
`sqlite-batch` (checkpoint="tool-batch": written after each batch of tool calls).
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent
from common import MODEL_NAME, RunAgent, Workload


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    options: dict[str, Any] = {}
    if variant != "plain":
        from agno.db.sqlite import SqliteDb

        options["db"] = SqliteDb(db_file=db)
    if variant == "sqlite-batch":
        options["checkpoint"] = "tool-batch"
    model = OpenAIChat(id=MODEL_NAME, base_url=base_url, api_key="none")
    agent = Agent(
        id="bench",
        model=model,
        tools=workload.tools,
        output_schema=workload.output_type,
        telemetry=False,  # on by default
        **options,
    )

    async def run(prompt: str, run_id: str) -> object:
        return (await agent.arun(prompt, session_id=run_id, run_id=run_id)).content

    async def stream(prompt: str, run_id: str) -> object:
        async for event in agent.arun(
            prompt, session_id=run_id, run_id=run_id, stream=True, yield_run_output=True
        ):
            if isinstance(event, RunContentEvent):
                workload.on_delta(run_id, event.content)
        return event.content

    yield stream if workload.on_delta else run
    if options:
        options["db"].db_engine.dispose()
