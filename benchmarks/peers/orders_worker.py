"""One framework's agent for the task of `benchmarks/code_mode.py`. Prints each run's times.

python orders_worker.py FRAMEWORK MODE BASE_URL RECORD_COUNT ROUNDS
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypedDict

FRAMEWORK, MODE, BASE_URL = sys.argv[1:4]
RECORD_COUNT, ROUNDS = map(int, sys.argv[4:])
PROMPT = "Flag each order that is over 7 days late. How many are there, and what is their total?"

flagged_ids: list[int] = []


class Order(TypedDict):
    id: int
    customer: str
    email: str
    address: str
    status: str
    ordered_on: str
    items: list[str]
    total_cents: int
    days_late: int


async def list_orders() -> list[int]:
    """List the ids of the open orders."""
    return list(range(1000, 1000 + RECORD_COUNT))


async def get_order(id: int) -> Order:
    """Get one order."""
    return {
        "id": id,
        "customer": f"Customer {id}",
        "email": f"customer{id}@example.com",
        "address": f"{id % 97} Station Road, Springfield",
        "status": "shipped",
        "ordered_on": f"2026-11-{id % 28 + 1:02}",
        "items": ["Desk lamp, black", "Extension cord, 3 m"],
        "total_cents": 1500 + id * 37 % 9000,
        "days_late": 9 if id % 10 == 0 else id % 5,
    }


async def flag_order(id: int) -> str:
    """Flag an order for review."""
    flagged_ids.append(id)
    return "flagged"


TOOLS = [list_orders, get_order, flag_order]


def create_outlast_runner() -> Callable[[], Awaitable[object]]:
    from outlast import Agent, Model, tools

    model = Model("openai-chat/scripted", base_url=BASE_URL, context_window=128_000, stream=False)
    agent = Agent("orders", model, [tools.code_mode(TOOLS)] if MODE == "code" else TOOLS)
    return lambda: agent.arun(PROMPT)


def create_pydantic_ai_runner() -> Callable[[], Awaitable[object]]:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai_harness import CodeMode

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=BASE_URL, api_key="none"))
    # The default limit of 100 calls would stop the program.
    capabilities = [CodeMode(max_tool_calls=2 * RECORD_COUNT)] if MODE == "code" else []
    agent = Agent(model, tools=TOOLS, capabilities=capabilities)
    return lambda: agent.run(PROMPT)


async def main() -> None:
    run = create_outlast_runner() if FRAMEWORK == "outlast" else create_pydantic_ai_runner()
    late_orders = [await get_order(id) for id in await list_orders() if id % 10 == 0]
    total_cents = sum(order["total_cents"] for order in late_orders)
    for _ in range(ROUNDS):
        flagged_ids.clear()
        started_at, initial_cpu_seconds = time.perf_counter(), time.process_time()
        result = await run()
        print(time.perf_counter() - started_at, time.process_time() - initial_cpu_seconds)
        assert sorted(flagged_ids) == [order["id"] for order in late_orders], result.output
        assert f"{len(late_orders)} orders, {total_cents} cents" in result.output, result.output


if __name__ == "__main__":
    asyncio.run(main())
