"""A Pydantic AI worker on Temporal, set up as its documentation shows. Takes Temporal's address."""

import asyncio
import sys

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import cluster_pydantic_ai_agent as defined
    from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await defined.agent.run(prompt)).output


async def main() -> None:
    client = await Client.connect(sys.argv[1], plugins=[PydanticAIPlugin()])
    plugins = [AgentPlugin(defined.agent)]
    await Worker(client, task_queue="pydantic-ai", workflows=[Bench], plugins=plugins).run()


if __name__ == "__main__":
    asyncio.run(main())
