"""A ReAct agent whose actions are lines, which is the least that can be asked of a model.

    python examples/react_line.py "What is twice the mass of Mars?"

The model writes a thought and an action, and is given the result:

    Thought: I need the mass of Mars.
    Action: planet_mass: Mars
    PAUSE
"""

import os
import sys

from outlast import Agent, Model, ToolError, tool
from outlast.tools import calculate

EARTH_MASSES = {"Mercury": 0.055, "Venus": 0.815, "Earth": 1, "Mars": 0.107, "Jupiter": 317.8}


@tool
def planet_mass(planet: str) -> str:
    """The mass of a planet."""
    if (mass := EARTH_MASSES.get(planet.title())) is None:
        raise ToolError(f"The planets that I know are {', '.join(EARTH_MASSES)}.")
    return f"{mass} Earth masses"


model = Model(os.environ.get("OUTLAST_MODEL", "local"), protocol="react-line")
agent = Agent(name="planets", model=model, tools=[planet_mass, calculate], max_steps=5)

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What is twice the mass of Mars?"
    print(agent.run(question, on_event=print).output)
