"""A function becomes a tool.

python examples/weather_bot.py "Do I need a coat in Lisbon?"
"""

import sys

from outlast import Agent, tool
from outlast.tools import weather


@tool(on_crash="retry")  # it only reads, so after a crash it may simply run again
async def get_weather(city: str) -> str:
    """Current weather in a city."""
    return await weather(city, days=1)


agent = Agent(name="weather", tools=[get_weather], instructions="Answer in one sentence.")

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What is the weather in New York?"
    agent.run(question, on_event=print)
