"""A ReAct agent whose actions are JSON, for a model with no tool calling of its own.

    python examples/react_json.py "How many days are there from 2024-02-01 to 2024-12-25?"

The model writes a thought and an action, and is given the result:

    Thought: I need the days between the two dates.
    Action: {"function_name": "days_between", "function_parms": {"start": ..., "end": ...}}
    PAUSE
"""

import os
import sys
from datetime import date

from outlast import Agent, Model, tool


@tool
def days_between(start: date, end: date) -> int:
    """Count the days from one date to another."""
    return (end - start).days


model = Model(os.environ.get("OUTLAST_MODEL", "local"), protocol="react")
agent = Agent(name="calendar", model=model, tools=[days_between], max_steps=5)

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "How many days are there from 2024-02-01 to 2024-12-25?"
    print(agent.run(question, on_event=print).output)
