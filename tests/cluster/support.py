import asyncio
import inspect

from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel


async def async_wait_until(condition, timeout_seconds=60):
    """Poll `condition`, which may be async, until it returns a truthy value, and return that."""
    async with asyncio.timeout(timeout_seconds):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.02)


class AsyncBlockingTool:
    """A tool that records its calls, and blocks each until `released` is set."""

    def __init__(self, is_released=False):
        self.calls = []
        self.entered, self.released = asyncio.Event(), asyncio.Event()
        if is_released:
            self.released.set()

        async def step(number: int) -> int:
            self.calls.append(number)
            self.entered.set()
            await self.released.wait()
            return number

        self.tool = step


def create_counter_agent(tool, steps=3, name="counter"):
    """Return an agent that calls `tool` with 0, 1 and so on, and then answers "done"."""
    calls = [ToolCall("step", {"number": number}) for number in range(steps)]
    return Agent(name, ScriptedModel(*calls, "done"), [tool])


async def read_events_of_type(run, event_type):
    return [event for event in await run.history() if event.type == event_type]


async def read_outcomes(run):
    return [event.outcome for event in await read_events_of_type(run, "tool_finished")]
