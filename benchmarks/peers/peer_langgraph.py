"""LangChain `create_agent` on LangGraph. Variants: `plain`; `sqlite` (durability="sync");
`sqlite-delta` (the same with the beta DeltaChannel holding the messages).
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

from common import MAX_STEPS, MODEL_NAME, RunAgent, Workload
from langchain.agents import AgentState, create_agent
from langchain.messages import AIMessageChunk
from langchain_openai import ChatOpenAI


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    model = ChatOpenAI(model=MODEL_NAME, base_url=base_url, api_key="none", use_responses_api=False)
    async with AsyncExitStack() as stack:
        options: dict[str, Any] = {}
        if variant != "plain":
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = AsyncSqliteSaver.from_conn_string(db)
            options["checkpointer"] = await stack.enter_async_context(saver)
        if variant == "sqlite-delta":
            from langgraph.channels.delta import DeltaChannel
            from langgraph.graph.message import _messages_delta_reducer

            class DeltaState(AgentState):
                messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

            options["state_schema"] = DeltaState
        agent = create_agent(model, workload.tools, response_format=workload.output_type, **options)

        def build_arguments(prompt: str, run_id: str) -> dict[str, Any]:
            return {
                "input": {"messages": [("user", prompt)]},
                "config": {"configurable": {"thread_id": run_id}, "recursion_limit": 2 * MAX_STEPS},
                "durability": "sync" if options else None,
            }

        async def run(prompt: str, run_id: str) -> object:
            state = await agent.ainvoke(**build_arguments(prompt, run_id))
            return state.get("structured_response") or state["messages"][-1].content

        async def stream(prompt: str, run_id: str) -> object:
            arguments = build_arguments(prompt, run_id)
            async for mode, data in agent.astream(**arguments, stream_mode=["messages", "values"]):
                if mode == "values":
                    state = data
                elif isinstance(data[0], AIMessageChunk):
                    workload.on_delta(run_id, data[0].content)
            return state["messages"][-1].content

        yield stream if workload.on_delta else run
