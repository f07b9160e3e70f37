"""The agents and workflows of benchmarks/interfaces.py."""

import os
from copy import replace
from functools import cache
from pathlib import Path

import outlast.tools
from outlast import Agent, Middleware, Model, WorkflowContext, tool, workflow

from .jobs import RESULT_END, Job, build_answer

FORMATS = {
    "chat": ("openai-chat/gpt-5.4-mini", "native"),
    "responses": ("openai/gpt-5.4-mini", "native"),
    "anthropic": ("anthropic/claude-sonnet-5-5", "native"),
    "gemini": ("gemini/gemini-3.5-flash", "native"),
    "ollama": ("ollama/qwen3", "native"),
    "react": ("openai-chat/gpt-5.4-mini", "react"),
    "react-line": ("openai-chat/gpt-5.4-mini", "react-line"),
}


async def look_up(size: int) -> str:
    """Return about that many characters."""
    return os.urandom(size // 2).hex() + RESULT_END


async def double_number(number: int) -> int:
    """Return twice the number."""
    return 2 * number


class Audit(Middleware):
    allows_streaming = True

    async def wrap_model_request(self, request, context, call_next):
        return await call_next(replace(request, instructions="Be polite."))

    async def wrap_tool_call(self, call, context, call_next):
        result = await call_next(call)
        return replace(result, text=f"audited {result.text}")


def _create_stock_tool(index):
    async def count_stock(product: str, include_reserved: bool = False) -> str:
        return f"depot{index} has {product}"

    description = f"Count the stock of a product in warehouse depot{index}."
    return tool(count_stock, name=f"count_stock_{index}", description=description)


def get_skills_directory(skill_count):
    return Path(os.environ["OUTLAST_HOME"], f"skills-{skill_count}")


def create_agent(name, tools=(look_up,), wire_format="chat", stream=True, **options):
    spec, protocol = FORMATS[wire_format]
    model = Model(
        spec,
        base_url=f"{os.environ['BENCH_PROVIDER']}/{wire_format}/v1",
        api_key="none",
        protocol=protocol,
        stream=stream,
        context_window=10**7,  # nothing is compacted, so every request has the full history
    )
    return Agent(name, model, tools, max_steps=10_000, **options)


async def run_steps(context: WorkflowContext, step_count: int) -> str:
    for number in range(step_count):
        assert await context.run_step(double_number, number) == 2 * number
    return "".join(build_answer())


async def map_agents(context: WorkflowContext, run_count: int) -> str:
    agent = get_agent("plain")
    prompts = [Job("reply", index).prompt for index in range(run_count)]
    results = await context.map(lambda prompt: context.run_agent(agent, prompt), prompts)
    (output,) = {result.output for result in results}
    return output


async def await_signal(context: WorkflowContext, step_count: int) -> str:
    await context.map(lambda number: context.run_step(double_number, number), range(step_count))
    return await context.wait_for_signal("review")


@cache
def get_agent(name):
    """Return the agent or workflow `name`. A suffix is the number of its skills or tools."""
    match name.split("_"):
        case ["plain"]:
            return create_agent(name)
        case ["audited"]:
            return create_agent(name, middleware=[Audit()])
        case ["memory"]:
            return create_agent(name, [outlast.tools.memory(lambda context: context.run_id)])
        case ["code"]:
            return create_agent(name, [outlast.tools.code_mode([double_number])])
        case ["skills", count]:
            return create_agent(name, [outlast.tools.skills(get_skills_directory(count))])
        case ["search", count]:
            tools = [_create_stock_tool(index) for index in range(int(count))]
            return create_agent(name, [outlast.tools.tool_search(tools)])
    return workflow({f.__name__: f for f in (run_steps, map_agents, await_signal)}[name])
