"""OpenAI Agents SDK on chat completions. Variants: `plain`, `sqlite` (SQLiteSession)."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from common import MAX_STEPS, MODEL_NAME, RunAgent, Workload
from openai import AsyncOpenAI

set_tracing_disabled(True)  # on by default, and exports to api.openai.com


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        model = OpenAIChatCompletionsModel(MODEL_NAME, client)
        tools = [function_tool(tool) for tool in workload.tools]
        agent = Agent(name="bench", model=model, tools=tools, output_type=workload.output_type)

        async def run(prompt: str, run_id: str) -> object:
            with (
                nullcontext()
                if variant == "plain"
                else closing(SQLiteSession(run_id, db)) as session
            ):
                options = {"max_turns": MAX_STEPS, "session": session}
                if not workload.on_delta:
                    return (await Runner.run(agent, prompt, **options)).final_output
                result = Runner.run_streamed(agent, prompt, **options)
                async for event in result.stream_events():
                    is_raw = event.type == "raw_response_event"
                    if is_raw and event.data.type == "response.output_text.delta":
                        workload.on_delta(run_id, event.data.delta)
                return result.final_output

        yield run
